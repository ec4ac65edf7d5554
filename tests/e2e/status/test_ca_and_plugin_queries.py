"""`status` fetches a CA's CAA names from the ACME directory, and asks certbot for its plugins."""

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
    """Serve another CA's ACME directory, which answers with `body` and counts its `requests`."""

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


def set_up(lab, host, *records, count=1, days_left=80):
    options = f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}"
    for number in range(count):
        add(host, f"n{number}", days=(90, days_left), options=f"{options}\nserver = {DIRECTORY}")
    lab.account.add(ZONE, *records)
    lab.publish()


@pytest.mark.parametrize(("record", "asked"), [('@ CAA 0 issue "second.test"', 1), ("@ TXT x", 0)])
def test_status_queries_acme_directory_and_certbot_at_most_once(lab, host, ca, record, asked):
    set_up(lab, host, record, count=5)
    env = install_certbot(host)
    (host.directory / "etc/cli.ini").write_text("max-log-backups = 0\n")
    assert json.loads(status(host, "--json", **env).ends(0))["status"] == "ok"
    assert (ca.requests, (host.directory / "bin/starts").read_text()) == (asked, "\n")


def test_caa_check_uses_names_from_acme_directory_unless_ca_flag_is_given(lab, host, ca):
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
def test_status_gives_a_notice_when_acme_directory_has_no_caa_names(lab, host, ca, body):
    ca.body = body
    set_up(lab, host, '@ CAA 0 issue "letsencrypt.org"')
    assert "ok  " not in status(host).ends(0, "Cannot tell whether the CAA records", "--ca")
    assert status(host, "-q").ends(0) == ""


def trickle(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nX: ")
    for _ in range(200):  # This lasts longer than the test waits.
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
def test_status_limits_time_and_size_of_acme_directory_response(lab, host, ca, misbehave):
    ca.misbehave, ca.was_read = misbehave, False
    set_up(lab, host, '@ CAA 0 issue "letsencrypt.org"')
    status(host).ends(0, "Cannot tell whether the CAA records", seconds=80)
    assert (ca.requests, ca.was_read) == (1, False)


def test_unanswered_acme_directory_stays_a_notice_when_renewal_is_near(lab, host, ca):
    ca.body = None
    set_up(lab, host, '@ CAA 0 issue "first.test"', days_left=33)
    status(host).ends(0, "did not answer", "1 warning")
    assert status(host, "-q").ends(0) == ""


def test_status_suggests_replacing_cname_when_third_party_caa_forbids_the_ca(lab, host):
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
def test_status_suggests_caa_record_when_cname_target_belongs_to_the_user(lab, host, target):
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
        ("certbot", f"/bin/sh\n{SANDBOXED}", 0, "or did not list its plugins"),
        ("snap", "/bin/sh\nexit 1", 1, "cannot load the plugin"),
    ],
    ids=["traceback", "no Python", "sandbox", "snap"],
)
def test_status_fails_when_certbot_does_not_start_unless_sandbox_is_the_cause(
    host, program, script, code, phrase
):
    add(host)
    env = install_certbot(host, is_snap=program == "snap")
    (host.directory / "etc/cli.ini").write_text("max-log-backups = 0\n")
    (host.directory / "bin/certbot").write_text(f"#!{script}\n")
    assert "ok  " not in status(host, **env).ends(code, phrase)
    assert bool(status(host, "-q", **env).ends(code)) == bool(code)


@pytest.mark.slow
def test_status_does_not_fail_when_certbot_times_out(host):
    add(host)
    env = install_certbot(host)
    (host.directory / "etc/cli.ini").write_text("max-log-backups = 0\n")
    (host.directory / "bin/certbot").write_text('#!/bin/sh\n[ "$1" != plugins ] || exec sleep 99\n')
    status(host, **env).ends(0, "or did not list its plugins", "0 failures")
