"""`status` asks the CA for its names in CAA, and certbot for its plugins, once each."""

import http.server
import json
import ssl
import threading

import pytest

from ..lab import network
from ..lab.certbot_folder import add
from ..lab.stored import install_certbot
from ..lab.world import ZONE
from .common import status

DIRECTORY = "https://other.example.net/dir"


@pytest.fixture
def ca(lab):
    """Another CA's directory, which answers with `body` and counts its `requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        body = {"meta": {"caaIdentities": ["first.test", "Second.test"]}}  # noqa: RUF012
        requests = 0

        def do_GET(self):
            Handler.requests += 1
            self.send_response(200 if self.body is not None else 503)
            self.end_headers()
            self.wfile.write(json.dumps(self.body).encode())

    lab.registrar["example.net."] += [f"other A {network.SPARE}"]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(lab.certificate)
    with http.server.HTTPServer((network.SPARE, 443), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield Handler
        server.shutdown()


def set_up(lab, host, *records, count=1, left=80):
    options = f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}"
    for number in range(count):
        add(host, f"n{number}", days=(90, left), options=f"{options}\nserver = {DIRECTORY}")
    lab.account.add(ZONE, *records)
    lab.publish()


@pytest.mark.parametrize(("record", "asked"), [('@ CAA 0 issue "second.test"', 1), ("@ TXT x", 0)])
def test_a_healthy_host_is_silent_and_each_source_is_asked_once_at_most(
    lab, host, ca, record, asked
):
    set_up(lab, host, record, count=5)
    env = install_certbot(host)
    (host.directory / "etc/cli.ini").write_text("max-log-backups = 0\n")
    assert json.loads(status(host, "--json", **env).ends(0))["status"] == "ok"
    assert (ca.requests, (host.directory / "bin/starts").read_text()) == (asked, "\n")


def test_caa_is_judged_by_the_cas_own_names_unless_the_flag_gives_one(lab, host, ca):
    set_up(lab, host, '@ CAA 0 issue "letsencrypt.org"')
    assert status(host, "-q", "--ca", "letsencrypt.org").ends(0) == ""
    assert ca.requests == 0
    output = status(host, "-q").ends(1, "does not let first.test issue")
    fixes = {line.split(maxsplit=1)[1] for line in output.splitlines() if " CAA 0 " in line}
    lab.account.add(ZONE, *(f"@ {fix}" for fix in fixes))
    lab.publish()
    assert status(host, "-q").ends(0) == ""


@pytest.mark.parametrize(
    "body",
    [None, {}, [], {"meta": {"caaIdentities": "a.test"}}, {"meta": {"caaIdentities": [7, "a b"]}}],
    ids=str,
)
def test_a_directory_with_no_answer_or_no_names_is_neither_ok_nor_a_failure(lab, host, ca, body):
    ca.body = body
    set_up(lab, host, '@ CAA 0 issue "letsencrypt.org"')
    assert "ok  " not in status(host).ends(0, "Cannot tell whether CAA", "--ca")
    assert status(host, "-q").ends(0) == ""


def test_a_directory_that_is_still_silent_as_renewal_nears_is_a_warning(lab, host, ca):
    ca.body = None
    set_up(lab, host, '@ CAA 0 issue "first.test"', left=33)
    status(host, "-q").ends(0, "did not answer", "1 warning")


def test_caa_at_a_platform_names_the_cname(lab, host):
    shop = f"shop.{ZONE}"
    lab.registrar["example.net."] += ["pages A 192.0.2.7", 'pages CAA 0 issue "other.test"']
    lab.account.add(ZONE, "shop CNAME pages.example.net")
    lab.publish()
    add(host, names=[shop])
    output = status(host, "-q").ends(1, f"{shop} is a CNAME", "Replace that CNAME with address")
    assert " CAA 0 " not in output
    lab.account.delete(lab.account.zones[ZONE].records()[-1])
    lab.account.add(ZONE, "shop A 192.0.2.7")
    lab.time_passes()
    assert status(host, "-q").ends(0) == ""


@pytest.mark.parametrize(("program", "code"), [("certbot", 0), ("snap", 1)])
def test_a_certbot_that_does_not_start_is_not_ok_and_a_snap_still_lacks_our_plugin(
    host, program, code
):
    add(host)
    env = install_certbot(host, is_snap=program == "snap")
    (host.directory / "bin/certbot").write_text("#!/bin/sh\nexit 1\n")
    phrase = "cannot load the plugin" if code else "Cannot tell which plugins"
    assert "ok  " not in status(host, **env).ends(code, phrase)
    assert bool(status(host, "-q", **env).ends(code)) == bool(code)
