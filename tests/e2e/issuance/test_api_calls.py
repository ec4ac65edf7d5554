"""Tests of the requests that are sent to the FreeNS API, and of how failed requests are handled."""

import email.utils
import gzip
import re
import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from ...lab import network, pki
from ...lab.api import KEY
from ...lab.world import ZONE
from ..common import NAME, NO_WAIT, OTHER, STORED, VALUE


def test_present_sends_exactly_the_documented_fields(lab, host):
    host.present(NAME, VALUE, FREENS_TTL=120).ends(0)
    [request] = lab.api.calls("POST")
    assert request.body == {"name": "_acme-challenge", "type": "TXT", "content": VALUE, "ttl": 120}


@pytest.mark.parametrize("quotes_txt", [False, True])
def test_repeated_calls_are_harmless_and_cleanup_deletes_only_matching_records(
    lab, host, quotes_txt
):
    lab.api.quotes_txt = quotes_txt
    lab.account.add(
        ZONE,
        f"_acme-challenge TXT {OTHER}",
        f"_acme-challenge TXT {VALUE.lower()}",
        f"_acme-challenge TXT {VALUE}x",
        f"_acme-challenge.www TXT {VALUE}",
        f"_acme-challenge SPF {VALUE}",
    )
    before = lab.account.contents()
    for _ in range(2):
        host.present(NAME, VALUE, **NO_WAIT).ends(0)
    assert lab.account.contents() == sorted([*before, STORED])
    lab.account.add(ZONE, f"_ACME-challenge TXT {VALUE}")
    for message in ["Removed 2 TXT records", "Nothing to remove"]:
        host.cleanup(NAME, VALUE).ends(0, message)
    assert lab.account.contents() == before


@pytest.mark.parametrize("how", [502, 409, "reset", "hang"])
def test_create_is_not_repeated_when_record_was_stored_despite_an_error(lab, host, how):
    lab.api.fail("POST", how, stored=True)
    host.present(NAME, VALUE, FREENS_HTTP_TIMEOUT=6).ends(0)
    assert lab.account.txt() == [STORED]
    assert [request.method for request in lab.api.requests] == ["GET", "GET", "POST", "GET"]


@pytest.mark.parametrize("how", [429, 503, "reset", "hang"])
@pytest.mark.on_old_libraries
def test_get_post_and_delete_are_retried_after_temporary_failures(lab, host, how):
    for method in ("GET", "POST", "DELETE"):
        lab.api.fail(method, how, times=1)
    host.present(NAME, VALUE, FREENS_HTTP_TIMEOUT=6).ends(0)
    assert lab.account.txt() == [STORED]
    host.cleanup(NAME, VALUE, FREENS_HTTP_TIMEOUT=6).ends(0)
    assert lab.account.txt() == []
    assert [fault.times for fault in lab.api.faults] == [0, 0, 0]


def test_cleanup_succeeds_when_delete_response_is_lost(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.api.fail("DELETE", "reset", times=1, stored=True)
    host.cleanup(NAME, VALUE).ends(0, "Removed 1")
    assert len(lab.api.calls("DELETE")) == 2


@pytest.mark.slow
def test_retries_back_off_and_stop_at_the_retry_timeout(lab, host):
    lab.api.fail("POST", 500)
    run = host.present(NAME, VALUE, FREENS_RETRY_TIMEOUT=12)
    run.ends(1, "HTTP 500: injected fault", "retries (12 s) has run out")
    times = [request.time for request in lab.api.calls("POST")]
    pauses = [later - earlier for earlier, later in zip(times, times[1:])]
    assert 2 <= len(pauses) <= 6
    # The timeout is long enough that it does not cut any of the first four pauses short.
    assert all(pause >= least for pause, least in zip(pauses, [0.4, 0.8, 1.6, 3.2]))


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_waits_for_the_retry_after_header(lab, host, as_date):
    not_before = time.monotonic() + 3
    value = email.utils.formatdate(time.time() + 4, usegmt=True) if as_date else "3"
    lab.api.fail("POST", 429, times=1, headers={"Retry-After": value})
    host.present(NAME, VALUE).ends(0)
    assert lab.api.calls("POST")[1].time >= not_before


def test_invalid_retry_after_header_falls_back_to_default_backoff(lab, host):
    for value in ["soon", "-5"]:
        lab.api.fail("GET", 503, times=1, headers={"Retry-After": value})
    host.present(NAME, VALUE).ends(0)


def test_present_fails_at_once_when_retry_after_exceeds_the_limit(lab, host):
    lab.api.fail("GET", 429, headers={"Retry-After": "3600"})
    host.present(NAME, VALUE).ends(1, "exceed the retry limit of 60 s")
    assert len(lab.api.requests) == 1


@pytest.mark.parametrize(("status", "path", "calls"), [(401, "", 1), (403, "/records", 2)])
def test_rejected_api_key_is_reported_and_not_retried(lab, host, status, path, calls):
    lab.api.fail("GET", status, path=path)
    assert "zone" not in host.present(NAME, VALUE).ends(1, "rejected the API key")
    assert len(lab.api.requests) == calls


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/domains", b"<html>Maintenance</html>"),
        ("/domains", b"\xff\xfe\xfd"),
        ("/domains", b"[" * 100_000),
        ("/domains", [{"id": 1, "name": ZONE}]),
        ("/domains", {"domains": {}}),
        ("/domains", {"domains": [ZONE]}),
        ("/domains", {"domains": [{"id": "1/../../x", "name": ZONE}]}),
        ("/records", {"data": []}),
        ("/records", {"records": [{"id": 1, "name": "x", "value": "y"}]}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_present_fails_clearly_when_response_has_unexpected_structure(lab, host, path, body):
    lab.api.fail("GET", 200, path=path, body=body)
    host.present(NAME, VALUE).ends(1, "is not a JSON list of", "api_url")
    assert lab.api.calls("POST") == []


@pytest.mark.parametrize("zipped", [False, True])
def test_present_fails_when_response_exceeds_the_size_limit(lab, host, zipped):
    body = b" " * (17 * 1024 * 1024)
    options = {"body": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}}
    lab.api.fail("GET", 200, **options if zipped else {"body": body})
    host.present(NAME, VALUE).ends(1, "over the limit of 16 MiB")
    assert len(lab.api.requests) == 1


@pytest.mark.parametrize("status", [302, 307])
def test_redirects_are_not_followed(lab, host, status):
    lab.api.fail("GET", status, times=1, headers={"Location": f"/api/v1/domains?key={KEY}"})
    host.present(NAME, VALUE).ends(1, "Redirects are not followed")
    assert len(lab.api.requests) == 1


@pytest.mark.parametrize("wrap", [str, lambda text: {"detail": text}])
def test_api_error_text_is_truncated_sanitized_and_redacted(lab, host, wrap):
    text = "\x1b[2J\r\nforged\u202e" + "x" * 150 + KEY * 9
    lab.api.fail("GET", 400, body={"error": wrap(text)})
    [line] = host.present(NAME, VALUE).ends(1, "forged", "[hidden]").splitlines()
    assert line.isprintable()
    assert len(line) < 350


def test_api_key_is_not_sent_when_server_certificate_is_untrusted(lab, host):
    untrusted_ca, _ = pki.write_certificates(host.directory, ["freens.ru"])
    host.present(NAME, VALUE, REQUESTS_CA_BUNDLE=untrusted_ca).ends(1, "certificate verify failed")
    host.present(NAME, VALUE, REQUESTS_CA_BUNDLE="/none").ends(1, "REQUESTS_CA_BUNDLE")
    assert lab.api.requests == []


@contextmanager
def tunnel(before_tunnel=0, before_handshake=0):
    """Run an HTTPS proxy, and yield its URL and a list of the CONNECT requests that it receives.

    The arguments are the seconds that the proxy pauses before it opens the tunnel, and before it
    forwards the TLS handshake.
    """
    heads = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            head = b""
            while b"\r\n\r\n" not in head:
                head += self.request.recv(4096)
            heads.append(head)
            time.sleep(before_tunnel)
            with suppress(OSError), socket.create_connection((network.API, 443)) as api:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                time.sleep(before_handshake)
                peers = {api: self.request, self.request: api}
                while data := (source := select.select(peers, [], [])[0][0]).recv(65536):
                    peers[source].sendall(data)

    with socketserver.ThreadingTCPServer((network.SPARE, 0), Tunnel) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield "http://{}:{}".format(*proxy.server_address), heads
        finally:
            proxy.shutdown()


@pytest.mark.on_old_libraries
@pytest.mark.parametrize("pauses", [(0, 0), (4, 0), (0, 4)])
def test_present_works_through_slow_https_proxy_without_revealing_the_api_key(lab, host, pauses):
    with tunnel(*pauses) as (url, heads):
        host.present(NAME, VALUE, HTTPS_PROXY=url, FREENS_RETRY_TIMEOUT=0).ends(0)
    assert lab.account.txt() == [STORED]
    assert re.match(rb"CONNECT freens.ru:443 ", heads[0])
    assert KEY.encode() not in b"".join(heads)


@pytest.mark.on_old_libraries
def test_http_timeout_error_reports_the_time_waited_and_the_option(host):
    limits = {"FREENS_HTTP_TIMEOUT": 4, "FREENS_RETRY_TIMEOUT": 0}
    with tunnel(before_handshake=9) as (url, _):
        started = time.monotonic()
        run = host.present(NAME, VALUE, HTTPS_PROXY=url, **limits)
        output = run.ends(1, "HTTP timeout with the environment variable FREENS_HTTP_TIMEOUT")
        assert 4 <= int(re.search(r"within (\d+) s", output)[1]) <= time.monotonic() - started


def test_failed_cleanup_lists_the_remaining_record(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.api.fail("GET", 400, path="/records")
    host.cleanup(NAME, VALUE).ends(1, "error: Clean-up failed", f'{NAME}. TXT "{VALUE}"')


def test_present_and_cleanup_work_in_a_zone_with_ten_thousand_records(lab, host):
    lab.account.add(ZONE, *(f"host{number} A 192.0.2.1" for number in range(10_000)))
    lab.publish()
    before = lab.account.contents()
    host.present(NAME, VALUE).ends(0, "b.freens.ru is up to date")
    host.cleanup(NAME, VALUE).ends(0, "Removed 1")
    assert lab.account.contents() == before


@pytest.mark.parametrize("refuses_twins", [False, True])
def test_concurrent_runs_at_one_name_survive_random_api_failures(lab, host, refuses_twins):
    lab.api.refuses_twins = refuses_twins
    lab.account.add(ZONE, f"_acme-challenge TXT {OTHER}")
    before = lab.account.contents()
    for how, stored in [(502, True), ("reset", True), (500, False), (429, False)]:
        lab.api.fail("*", how, stored=stored, chance=0.03, times=4)
    values = [f"{number:043}" for number in range(12)]

    def held():
        return sorted(line.split()[-1] for line in lab.account.txt())

    def all_at_once(present=(), cleanup=()):
        runs = [host.present(NAME, value, **NO_WAIT) for value in present]
        for run in runs + [host.cleanup(NAME, value) for value in cleanup]:
            run.ends(0)

    all_at_once(present=values[:8])
    assert held() == [OTHER, *values[:8]]
    all_at_once(present=values[8:], cleanup=values[:4])
    assert held() == [OTHER, *values[4:]]
    all_at_once(cleanup=values[4:])
    assert lab.account.contents() == before
    assert sum(4 - fault.times for fault in lab.api.faults) >= 5


def test_failed_create_is_retried_when_the_name_has_only_another_value(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {OTHER}")
    lab.api.fail("POST", 500, times=1)
    host.present(NAME, VALUE, **NO_WAIT).ends(0)
    assert STORED in lab.account.txt()


@pytest.mark.parametrize("how", ["cut", "cut, with no length"])
@pytest.mark.on_old_libraries
def test_truncated_response_is_retried(lab, host, how):
    lab.api.fail("GET", how, times=1)
    lab.api.fail("GET", how, times=1, path="/records")
    host.present(NAME, VALUE).ends(0)
    assert lab.account.txt() == [STORED]


@pytest.mark.parametrize(
    ("method", "status"), [("GET", 403), ("GET", 401), ("DELETE", 404), ("DELETE", 200)]
)
def test_firewall_page_is_not_treated_as_an_api_response(lab, host, method, status):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.api.fail(method, status, body=b"\n<!DOCTYPE html><h1>Access denied</h1>")
    assert "rejected" not in host.cleanup(NAME, VALUE).ends(1, "not an API response", "firewall")


@pytest.mark.on_old_libraries
def test_netrc_login_is_not_sent_to_the_api(lab, host):
    host.write_secret(".netrc", "default login me password hunter2\n")
    host.present(NAME, VALUE, HOME=host.directory).ends(0)
    assert [request for request in lab.api.requests if "Authorization" in request.headers] == []


@pytest.mark.on_old_libraries
def test_present_falls_back_to_ipv4_when_ipv6_drops_packets(lab, host):
    lab.registrar["freens.ru."] += ["@ AAAA ::1"]
    lab.publish()
    lab.network.drop_ipv6_https()
    assert socket.getaddrinfo("freens.ru", 443)[0][0] == socket.AF_INET6
    assert "retrying" not in host.present(NAME, VALUE).ends(0)


def test_huge_record_is_truncated_in_error_message(lab, host):
    huge = {"id": 1, "name": "*", "type": "TXT", "content": "x" * 1_000_000}
    lab.api.fail("GET", 200, path="/records", body={"records": [huge]})
    output = host.present(f"_acme-challenge.app.{ZONE}", VALUE, **NO_WAIT).ends(1, "would stop app")
    assert [len(line) < 350 for line in output.splitlines() if "xxx" in line] == [True, True]
    assert len(output) < 1500


@pytest.mark.parametrize("way", ["flag", "variable", "certbot"])
def test_debug_log_contains_every_api_request_and_dns_query(lab, host, way):
    lab.api.fail("POST", 500, times=1, body={"error": KEY})
    if way == "certbot":
        assert "API GET" not in host.issue([ZONE]).ends(0)
        log = (host.directory / "logs/letsencrypt.log").read_text()
    elif way == "flag":
        log = host.command("freens-acme", "check", ZONE, "--verbose").ends(0)
    else:
        log = host.present(NAME, VALUE, FREENS_DEBUG=1).ends(0)
    calls = re.findall(r"API (GET|POST|DELETE) (/\S*?)[, ].* ms: HTTP", log)
    assert calls == [(r.method, r.path.removeprefix("/api/v1")) for r in lab.api.requests]
    assert f"DNS query for {NAME}. TXT, sent to {network.SERVER_B} over UDP: NOERROR" in log
    assert f"DNS query for . NS, sent to {network.RESOLVER}" in log


@pytest.mark.parametrize("stored", [False, True])
def test_create_answered_by_web_page_succeeds_only_if_record_exists(lab, host, stored):
    lab.api.fail("POST", 200, body=b"<html>Welcome</html>", stored=stored)
    host.present(NAME, VALUE, **NO_WAIT).ends(int(not stored))
    assert lab.account.txt() == [STORED] * stored


@pytest.mark.on_old_libraries
@pytest.mark.parametrize(
    "url", ["http://me:hunter2@proxy:99999", "ftp://me:hunter2@proxy", "http://me:hunter2@.x"]
)
def test_proxy_password_is_never_printed(host, url):
    run = host.present(NAME, VALUE, HTTPS_PROXY=url, FREENS_DEBUG=1, FREENS_RETRY_TIMEOUT=0)
    assert "hunter2" not in run.ends(1)


def test_cleanup_removes_valid_challenge_when_another_is_malformed(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    run = host.command("lego-freens", "cleanup", "a..b", OTHER, NAME, VALUE)
    run.ends(1, "Removed 1", "is not a domain name")
    assert lab.account.txt() == []
