"""`status` asks the CA for its names in CAA, and certbot for its plugins, once each."""

import http.server
import json
import ssl
import threading
import time
from contextlib import suppress

import pytest

from ...lab import network
from ...lab.certbot_directory import add
from ...lab.stored import install_certbot
from ...lab.world import ZONE
from ..common import status

DIRECTORY = "https://other.example.net/dir"


@pytest.fixture
def ca(lab):
    """Another CA's directory, which answers with `body` and counts its `requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        body = {"meta": {"caaIdentities": ["first.test", "Second.test"]}}  # noqa: RUF012
        requests = 0
        misbehave = None

        def do_GET(self):
            Handler.requests += 1
            if self.misbehave:
                with suppress(OSError):
                    self.misbehave()
                return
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


def trickle(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nX: ")
    for _ in range(200):  # for longer than the test waits
        handler.wfile.write(b"x")
        time.sleep(0.5)


def redirect_with_a_huge_body(handler):
    handler.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: /dir\r\n\r\n")
    for _ in range(200):
        handler.wfile.write(b"x" * 2**20)
    type(handler).was_read = True


def nest_deeply(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + b"[" * 60_000)


@pytest.mark.on_old_libraries
@pytest.mark.parametrize("misbehave", [trickle, redirect_with_a_huge_body, nest_deeply])
def test_a_directory_is_read_within_its_limits(lab, host, ca, misbehave):
    ca.misbehave, ca.was_read = misbehave, False
    set_up(lab, host, '@ CAA 0 issue "letsencrypt.org"')
    status(host).ends(0, "Cannot tell whether CAA", seconds=80)
    assert (ca.requests, ca.was_read) == (1, False)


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


@pytest.mark.parametrize("target", [ZONE, f"web.{ZONE}", "web.other.example.com"])
def test_caa_at_a_name_of_the_owners_gives_the_record_to_add(lab, host, target):
    other = "other.example.com"
    lab.account.add_zone(other, "web A 192.0.2.7")
    lab.delegate(other)
    zone = other if target.endswith(other) else ZONE
    lab.account.add(zone, f'{"@" if target == ZONE else "web"} CAA 0 issue "other.test"')
    lab.account.add(ZONE, f"shop CNAME {target}")
    lab.publish()
    add(host, names=[f"shop.{ZONE}"])
    output = status(host, "-q").ends(1, f'{target}. CAA 0 issue "letsencrypt.org"')
    assert "CNAME" not in output


SANDBOXED = "echo 'cannot create /var/log/x: Read-only file system' >&2; exit 1"


@pytest.mark.parametrize(
    ("program", "script", "code", "phrase"),
    [
        ("certbot", "/bin/sh\necho Traceback >&2; exit 1", 1, "certbot fails to start"),
        ("certbot", "/python/that/has/gone", 1, "certbot fails to start"),
        ("certbot", f"/bin/sh\n{SANDBOXED}", 0, "Cannot tell which plugins"),
        ("snap", "/bin/sh\nexit 1", 1, "cannot load the plugin"),
    ],
    ids=["traceback", "no Python", "sandbox", "snap"],
)
def test_a_certbot_that_does_not_start_needs_a_person_unless_our_sandbox_stops_it(
    host, program, script, code, phrase
):
    add(host)
    env = install_certbot(host, is_snap=program == "snap")
    (host.directory / "etc/cli.ini").write_text("max-log-backups = 0\n")
    (host.directory / "bin/certbot").write_text(f"#!{script}\n")
    assert "ok  " not in status(host, **env).ends(code, phrase)
    assert bool(status(host, "-q", **env).ends(code)) == bool(code)


@pytest.mark.slow
def test_a_certbot_that_is_only_slow_is_not_said_to_refuse_cli_ini(host):
    add(host)
    env = install_certbot(host)
    (host.directory / "etc/cli.ini").write_text("max-log-backups = 0\n")
    (host.directory / "bin/certbot").write_text('#!/bin/sh\n[ "$1" != plugins ] || exec sleep 99\n')
    status(host, **env).ends(0, "Cannot tell which plugins", "0 failures")
