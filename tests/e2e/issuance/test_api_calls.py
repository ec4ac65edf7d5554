"""Records and the API: what is written, and what happens when a call goes wrong."""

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


def test_sends_exactly_the_documented_fields(lab, host):
    host.present(NAME, VALUE, FREENS_TTL=120).ends(0)
    [request] = lab.api.calls("POST")
    assert request.body == {"name": "_acme-challenge", "type": "TXT", "content": VALUE, "ttl": 120}


@pytest.mark.parametrize("quotes_txt", [False, True])
def test_repeats_are_harmless_and_cleanup_takes_only_its_own(lab, host, quotes_txt):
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
def test_a_create_that_was_stored_despite_its_answer_is_not_repeated(lab, host, how):
    lab.api.fail("POST", how, stored=True)
    host.present(NAME, VALUE, FREENS_HTTP_TIMEOUT=6).ends(0)
    assert lab.account.txt() == [STORED]
    assert [request.method for request in lab.api.requests] == ["GET", "GET", "POST", "GET"]


@pytest.mark.parametrize("how", [429, 503, "reset", "hang"])
@pytest.mark.on_old_libraries
def test_each_kind_of_call_is_retried(lab, host, how):
    for method in ("GET", "POST", "DELETE"):
        lab.api.fail(method, how, times=1)
    host.present(NAME, VALUE, FREENS_HTTP_TIMEOUT=6).ends(0)
    assert lab.account.txt() == [STORED]
    host.cleanup(NAME, VALUE, FREENS_HTTP_TIMEOUT=6).ends(0)
    assert lab.account.txt() == []
    assert [fault.times for fault in lab.api.faults] == [0, 0, 0]


def test_a_delete_whose_answer_was_lost_is_done(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.api.fail("DELETE", "reset", times=1, stored=True)
    host.cleanup(NAME, VALUE).ends(0, "Removed 1")
    assert len(lab.api.calls("DELETE")) == 2


@pytest.mark.slow
def test_retries_back_off_and_end(lab, host):
    lab.api.fail("POST", 500)
    run = host.present(NAME, VALUE, FREENS_RETRY_TIMEOUT=8)
    run.ends(1, "HTTP 500: injected fault", "Gave up after 8 s")
    times = [request.time for request in lab.api.calls("POST")]
    pauses = [later - earlier for earlier, later in zip(times, times[1:])]
    assert 2 <= len(pauses) <= 6
    assert all(pause >= least for pause, least in zip(pauses, [0.4, 0.8, 1.6, 3.2]))


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(lab, host, as_date):
    not_before = time.monotonic() + 3
    value = email.utils.formatdate(time.time() + 4, usegmt=True) if as_date else "3"
    lab.api.fail("POST", 429, times=1, headers={"Retry-After": value})
    host.present(NAME, VALUE).ends(0)
    assert lab.api.calls("POST")[1].time >= not_before


def test_an_unreadable_retry_after_falls_back_on_the_usual_pause(lab, host):
    for value in ["soon", "-5"]:
        lab.api.fail("GET", 503, times=1, headers={"Retry-After": value})
    host.present(NAME, VALUE).ends(0)


def test_retry_after_past_the_cap_is_an_error(lab, host):
    lab.api.fail("GET", 429, headers={"Retry-After": "3600"})
    host.present(NAME, VALUE).ends(1, "over the limit of 60 s")
    assert len(lab.api.requests) == 1


@pytest.mark.parametrize(("status", "path", "calls"), [(401, "", 1), (403, "/records", 2)])
def test_a_refused_key_is_not_retried_and_is_blamed(lab, host, status, path, calls):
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
def test_an_answer_of_the_wrong_shape_is_a_clear_error(lab, host, path, body):
    lab.api.fail("GET", 200, path=path, body=body)
    host.present(NAME, VALUE).ends(1, "is not a JSON list of", "api_url")
    assert lab.api.calls("POST") == []


@pytest.mark.parametrize("zipped", [False, True])
def test_a_huge_answer_is_refused(lab, host, zipped):
    body = b" " * (17 * 1024 * 1024)
    options = {"body": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}}
    lab.api.fail("GET", 200, **options if zipped else {"body": body})
    host.present(NAME, VALUE).ends(1, "over the limit of 16 MiB")
    assert len(lab.api.requests) == 1


@pytest.mark.parametrize("status", [302, 307])
def test_no_redirect_is_followed(lab, host, status):
    lab.api.fail("GET", status, times=1, headers={"Location": f"/api/v1/domains?key={KEY}"})
    host.present(NAME, VALUE).ends(1, "Redirects are not followed")
    assert len(lab.api.requests) == 1


@pytest.mark.parametrize("wrap", [str, lambda text: {"detail": text}])
def test_error_text_is_shown_short_clean_and_without_the_key(lab, host, wrap):
    text = "\x1b[2J\r\nforged\u202e" + "x" * 150 + KEY * 9
    lab.api.fail("GET", 400, body={"error": wrap(text)})
    [line] = host.present(NAME, VALUE).ends(1, "forged", "[key]").splitlines()
    assert line.isprintable()
    assert len(line) < 350


def test_an_untrusted_certificate_stops_the_key(lab, host):
    stranger, _ = pki.write_certificates(host.directory, ["freens.ru"])
    host.present(NAME, VALUE, REQUESTS_CA_BUNDLE=stranger).ends(1, "certificate verify failed")
    host.present(NAME, VALUE, REQUESTS_CA_BUNDLE="/none").ends(1, "REQUESTS_CA_BUNDLE")
    assert lab.api.requests == []


@contextmanager
def tunnel(before_tunnel=0, before_handshake=0):
    """Run a proxy that pauses for so many seconds. Yields its URL, and the requests it gets."""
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
def test_an_https_proxy_carries_the_calls_even_slowly_and_sees_no_key(lab, host, pauses):
    with tunnel(*pauses) as (url, heads):
        host.present(NAME, VALUE, HTTPS_PROXY=url, FREENS_RETRY_TIMEOUT=0).ends(0)
    assert lab.account.txt() == [STORED]
    assert re.match(rb"CONNECT freens.ru:443 ", heads[0])
    assert KEY.encode() not in b"".join(heads)


@pytest.mark.on_old_libraries
def test_a_timeouts_message_gives_the_real_wait(host):
    limits = {"FREENS_HTTP_TIMEOUT": 4, "FREENS_RETRY_TIMEOUT": 0}
    with tunnel(before_handshake=9) as (url, _):
        started = time.monotonic()
        run = host.present(NAME, VALUE, HTTPS_PROXY=url, **limits)
        output = run.ends(1, "HTTP timeout with the environment variable FREENS_HTTP_TIMEOUT")
        assert 4 <= int(re.search(r"within (\d+) s", output)[1]) <= time.monotonic() - started


def test_a_failed_cleanup_names_the_record(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.api.fail("GET", 400, path="/records")
    host.cleanup(NAME, VALUE).ends(1, "error: Clean-up failed", f'{NAME}. TXT "{VALUE}"')


def test_a_zone_of_ten_thousand_records(lab, host):
    lab.account.add(ZONE, *(f"host{number} A 192.0.2.1" for number in range(10_000)))
    lab.publish()
    before = lab.account.contents()
    host.present(NAME, VALUE).ends(0, "b.freens.ru is ready")
    host.cleanup(NAME, VALUE).ends(0, "Removed 1")
    assert lab.account.contents() == before


@pytest.mark.parametrize("refuses_twins", [False, True])
def test_eight_hosts_at_one_name_while_the_api_fails_at_random(lab, host, refuses_twins):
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


def test_a_failed_create_is_not_excused_by_another_value_at_the_name(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {OTHER}")
    lab.api.fail("POST", 500, times=1)
    host.present(NAME, VALUE, **NO_WAIT).ends(0)
    assert STORED in lab.account.txt()


@pytest.mark.parametrize("how", ["cut", "cut, with no length"])
@pytest.mark.on_old_libraries
def test_a_listing_that_is_cut_short_is_retried(lab, host, how):
    lab.api.fail("GET", how, times=1)
    lab.api.fail("GET", how, times=1, path="/records")
    host.present(NAME, VALUE).ends(0)
    assert lab.account.txt() == [STORED]


@pytest.mark.parametrize(
    ("method", "status"), [("GET", 403), ("GET", 401), ("DELETE", 404), ("DELETE", 200)]
)
def test_a_firewalls_page_is_not_taken_for_the_apis_word(lab, host, method, status):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.api.fail(method, status, body=b"\n<!DOCTYPE html><h1>Access denied</h1>")
    assert "rejected" not in host.cleanup(NAME, VALUE).ends(1, "is not the API's", "firewall")


@pytest.mark.on_old_libraries
def test_a_login_in_netrc_stays_at_home(lab, host):
    host.write_secret(".netrc", "default login me password hunter2\n")
    host.present(NAME, VALUE, HOME=host.directory).ends(0)
    assert [request for request in lab.api.requests if "Authorization" in request.headers] == []


@pytest.mark.on_old_libraries
def test_an_ipv6_address_that_swallows_packets_gives_way_to_ipv4(lab, host):
    lab.registrar["freens.ru."] += ["@ AAAA ::1"]
    lab.publish()
    lab.network.swallow_ipv6()
    assert socket.getaddrinfo("freens.ru", 443)[0][0] == socket.AF_INET6
    assert "retrying" not in host.present(NAME, VALUE).ends(0)


def test_a_huge_record_is_shown_clipped(lab, host):
    huge = {"id": 1, "name": "*", "type": "TXT", "content": "x" * 1_000_000}
    lab.api.fail("GET", 200, path="/records", body={"records": [huge]})
    output = host.present(f"_acme-challenge.app.{ZONE}", VALUE, **NO_WAIT).ends(1, "hide app")
    assert len(output) < 1500


@pytest.mark.parametrize("way", ["flag", "variable", "certbot"])
def test_the_debug_trail_has_each_call_and_question(lab, host, way):
    lab.api.fail("POST", 500, times=1, body={"error": KEY})
    if way == "certbot":
        assert "API GET" not in host.issue([ZONE]).ends(0)
        trail = (host.directory / "logs/letsencrypt.log").read_text()
    elif way == "flag":
        trail = host.command("freens-acme", "check", ZONE, "--verbose").ends(0)
    else:
        trail = host.present(NAME, VALUE, FREENS_DEBUG=1).ends(0)
    calls = re.findall(r"API (GET|POST|DELETE) (/\S*?)[, ].* ms: HTTP", trail)
    assert calls == [(r.method, r.path.removeprefix("/api/v1")) for r in lab.api.requests]
    assert f"DNS {NAME}. TXT at {network.SERVER_B} over UDP: NOERROR" in trail
    assert f"DNS . NS at {network.RESOLVER}" in trail


@pytest.mark.parametrize("stored", [False, True])
def test_a_create_that_is_answered_by_a_web_page_counts_only_if_it_is_listed(lab, host, stored):
    lab.api.fail("POST", 200, body=b"<html>Welcome</html>", stored=stored)
    host.present(NAME, VALUE, **NO_WAIT).ends(int(not stored))
    assert lab.account.txt() == [STORED] * stored


@pytest.mark.on_old_libraries
@pytest.mark.parametrize(
    "url", ["http://me:hunter2@proxy:99999", "ftp://me:hunter2@proxy", "http://me:hunter2@.x"]
)
def test_a_proxys_password_is_never_printed(host, url):
    run = host.present(NAME, VALUE, HTTPS_PROXY=url, FREENS_DEBUG=1, FREENS_RETRY_TIMEOUT=0)
    assert "hunter2" not in run.ends(1)


def test_cleanup_removes_the_good_pair_beside_a_malformed_one(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    run = host.command("lego-freens", "cleanup", "a..b", OTHER, NAME, VALUE)
    run.ends(1, "Removed 1", "is not a domain name")
    assert lab.account.txt() == []
