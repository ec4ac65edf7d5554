"""The relay as a server: limits, misbehaving clients, its TLS certificate, start and shutdown."""

import contextlib
import shutil
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from ..e2e.common import NAME, STORED, VALUE
from ..lab import network, pki
from ..lab.account import NEVER
from ..lab.daemons import wait_until
from ..lab.relay import DNS_PORT, PLAIN, URL
from ..lab.world import ZONE
from .common import connect


def exchange(port, data):
    """Send `data` on a new connection, and return the reply, or b"" if the relay sends none."""
    with connect(port) as sock, sock.makefile("rb") as stream:
        sock.sendall(data)
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        return stream.read1(65536)


@pytest.mark.parametrize(
    ("head", "status"),
    [
        ("Content-Length: 1000000000", 413),
        (f"X-Long: {'x' * 17000}", 413),
        ("Transfer-Encoding: chunked", 411),
        ("Content-Length: -1", 411),
    ],
    ids=["body", "header", "chunked", "negative"],
)
def test_oversized_or_unbounded_request_is_refused_without_reading_it(relay, head, status):
    with connect(PLAIN) as sock:
        sock.sendall(f"POST /present HTTP/1.1\r\nHost: relay\r\n{head}\r\n\r\n".encode())
        assert sock.recv(100).startswith(f"HTTP/1.1 {status}".encode())
    assert f"at 127.0.0.1: HTTP {status}" in relay.process.output


def test_idle_connections_over_the_limit_are_closed_and_block_no_client(lab, relay):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(port)) for port in [8443, PLAIN, DNS_PORT] * 180]
        for sock in silent[-3:]:
            sock.sendall(b"\x16")
        assert requests.get(f"{URL}/healthz", timeout=8).ok
        assert relay.change("httpreq", "web1", True, NAME, VALUE)
        for sock in silent[:3] + silent[-3:]:
            with sock.makefile("rb") as stream, contextlib.suppress(ConnectionError):
                stream.read()  # This returns when the relay closes the connection.
    assert lab.account.txt() == [STORED]


def test_sending_single_bytes_does_not_keep_a_connection_open(relay):
    with connect(PLAIN) as sock:
        sock.settimeout(1)
        for _ in range(25):
            with contextlib.suppress(TimeoutError, socket.timeout):
                sock.sendall(b"G")
                sock.recv(100)
                return
    pytest.fail("the relay did not close the connection")


def test_busy_host_reaches_its_limits_without_blocking_another_host(lab, relay):
    def present(number):
        return relay.httpreq("web1", "present", {"fqdn": NAME, "value": f"{number:043}"})

    relay.grant("web2", ZONE)
    lab.account.lag.update(a=NEVER, b=NEVER)
    # The API does not answer until the queue is full, so the machine's speed does not matter.
    queue_is_full = threading.Event()
    lab.api.before_answering = lambda request: queue_is_full.wait(30)
    lab.api.latency = 0.05
    with contextlib.ExitStack() as stack:
        sockets = [relay.start_present("web1", NAME, f"{number:043}") for number in range(150)]
        replies = [stack.enter_context(sock) for sock in sockets]
        wait_until(lambda: "100 requests in progress" in relay.process.output, "the refusal")
        other_host_request = stack.enter_context(relay.start_present("web2", NAME, VALUE))
        queue_is_full.set()
        assert other_host_request.recv(99).split()[1] == b"200"
        assert {reply.recv(99).split()[1] for reply in replies} == {b"200", b"429"}
    assert [call.body["content"] for call in lab.api.calls("POST")].index(VALUE) < 30
    assert lab.api.most_at_once <= 4

    room = 251 - len(lab.account.txt())
    lab.api.latency = 0
    for first in range(0, room, 25):
        update = relay.update("web1")
        for number in range(room)[first : first + 25]:
            update.add(f"{NAME}.", 60, "TXT", f"x{number:042}")
        assert relay.send(update) == "NOERROR"
    assert "already has 250 TXT records" in present(999).text
    assert relay.change("httpreq", "web1", False, NAME, f"x{0:042}")
    assert present(999).ok


def damaged(message):
    """Return a strategy that replaces some bytes of a message, and may truncate the message."""
    edits = st.lists(st.tuples(st.integers(0, len(message) - 1), st.binary(max_size=2)), max_size=3)

    def apply(changes, keep):
        data = bytearray(message)
        for place, new in changes:
            data[place : place + 1] = new
        return bytes(data[:keep])

    return st.builds(apply, edits, st.none() | st.integers(12, len(message)))


def test_malformed_requests_are_refused_cleanly_in_each_protocol(lab, relay):
    path = f"/api/v1/domains/{lab.account.zones[ZONE].id}/records"
    request = f"POST {path} HTTP/1.1\r\nHost: r\r\nAuthorization: Basic eDp5\r\n"
    request += 'Content-Length: 7\r\n\r\n{"a":1}'
    update = relay.update("web1")
    update.add(f"_acme-challenge.shop.{ZONE}.", 60, "TXT", VALUE)
    unsigned = relay.update("web1")
    unsigned.tsig = None
    unsigned.delete(f"{NAME}.")
    keys = st.sampled_from(["fqdn", "VALUE", "domain", "keyAuth", "name", "type", "content"])
    odd = ["TXT", NAME, "_acme-challenge", "\ud800", "\\999", "x" * 300, "a\nwarning: forged"]
    values = st.sampled_from([None, 7, [], {}, *odd]) | st.text(max_size=5)

    @settings(max_examples=150)
    @given(
        damaged(request.encode()),
        damaged(update.to_wire()) | damaged(unsigned.to_wire()),
        st.dictionaries(keys, values) | values,
    )
    def step(http, wire, body):
        assert exchange(PLAIN, http)[:10] in (b"HTTP/1.1 4", b"") or b" 505 " in exchange(
            PLAIN, http
        )
        reply = exchange(DNS_PORT, len(wire).to_bytes(2, "big") + wire)
        assert len(wire) < 12 or wire[2] & 0x80 or (reply[2:4] == wire[:2] and reply[5] & 15)
        assert relay.httpreq("web1", "cleanup", body).status_code in (200, 400, 403)
        assert relay.rest("web1", "POST", path.removeprefix("/api/v1"), body).status_code in (
            400,
            403,
        )

    step()
    assert {request.method for request in lab.api.requests} == {"GET"}
    lines = relay.process.output.splitlines()
    assert [line for line in lines if "internal error" in line or "forged" in line[:16]] == []


def test_relay_reloads_a_renewed_certificate_but_not_a_broken_file(lab, host, stopped_relay):
    def served():
        return ssl.get_server_certificate((network.RELAY, 8443))

    pem = host.directory / "relay.pem"
    shutil.copy(lab.certificate, pem)
    stopped_relay.start(pem)
    first = served()
    pem.write_text("half written")
    assert served() == first
    pki.write_certificates(host.directory, ["relay.example.net"])[1].rename(pem)
    assert first != served() in pem.read_text()


def test_sigterm_lets_a_change_in_progress_finish(lab, relay):
    lab.api.fail("POST", "late")
    with ThreadPoolExecutor() as pool:
        change = pool.submit(relay.change, "httpreq", "web1", True, NAME, VALUE)
        wait_until(lambda: lab.api.calls("POST"), "the create")
        relay.process.terminate()
    assert change.result()
    relay.process.ends(0, f'Host web1 at 127.0.0.1 added the record {NAME}. TXT "{VALUE}"')


def test_serve_reports_why_it_cannot_start(host, relay):
    relay.command("serve", "--http", "0.0.0.0:8081").ends(2, "only a loopback address")
    relay.command("serve", "--https", ":8444").ends(2, "must be used together")
    relay.command("serve", "--dns", f"{network.RELAY}:{DNS_PORT}").ends(1, "Cannot listen")
    relay.command("serve", "--https=:1", "--cert=/none", "--key=/none").ends(1, "Cannot read /none")
    (host.directory / "cheroot.py").write_text("raise ImportError")
    run = relay.command("serve", "--http", "127.0.0.1:8081", env={"PYTHONPATH": host.directory})
    run.ends(1, "pip install '.[relay]'")
