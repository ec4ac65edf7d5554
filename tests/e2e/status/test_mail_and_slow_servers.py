"""`status` follows the SMTP protocol with mail servers, and no server can make it hang."""

import itertools
import signal
import socket
import socketserver
import ssl
import threading
import time
from contextlib import suppress

import pytest

from ...lab.certbot_directory import add
from ...lab.daemons import wait_until
from ...lab.world import ZONE
from ..common import status, store_certbot_certificate

# The start of a ServerHello that announces 16 KiB, so that the client keeps waiting for the rest.
UNFINISHED_HANDSHAKE = b"\x16\x03\x03\x40\x00"
# Handshake records that hold only HelloRequest messages, which a client skips.
ENDLESS_HANDSHAKE = b"\x16\x03\x03\x04\x00" + bytes(1024)


@pytest.fixture
def listen(host):
    """Return a function that serves a port, by calling `handle` with each connection."""
    servers = []

    def start(port, handle, address="127.0.0.1"):
        accepted = []

        class Server(socketserver.ThreadingTCPServer):
            address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
            allow_reuse_address = daemon_threads = True

            def finish_request(self, request, client_address):
                accepted.append(client_address)
                with suppress(OSError):
                    handle(request)

        servers.append(Server((address, port), None))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return accepted

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def tarpit(first_bytes):
    def handle(connection):
        connection.sendall(first_bytes)
        while True:
            connection.sendall(b"2")
            time.sleep(1)

    return handle


def flood(data):
    def handle(connection):
        for chunk in itertools.repeat(data):
            connection.sendall(chunk)

    return handle


def mail_server(files, sessions, *, implicit_tls=False, refusals=None):
    """Return a handler that, like a strict Postfix, rejects a bare host name in EHLO.

    The commands of each finished session are appended to `sessions`.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*files)
    replies = {"": "220-mail\r\n220 ESMTP", "EHLO": "250-mail\r\n250 STARTTLS"}
    replies |= {"STARTTLS": "220 Ready", "QUIT": "221 Bye", **(refusals or {})}

    def handle(connection):
        commands = []
        try:
            if implicit_tls:
                connection = context.wrap_socket(connection, server_side=True)
            connection.sendall(f"{replies['']}\r\n".encode())
            while command := connection.recv(1024).decode().strip():
                commands.append(command)
                verb, _, argument = command.partition(" ")
                reply = replies[verb.upper()]
                if argument.isalnum():
                    reply = "504 5.5.2 Helo command rejected: need fully-qualified hostname"
                connection.sendall(f"{reply}\r\n".encode())
                if verb == "STARTTLS" and reply.startswith("220"):
                    connection = context.wrap_socket(connection, server_side=True)
        finally:
            connection.close()
            sessions.append(commands)

    return handle


@pytest.mark.parametrize(
    ("address", "port", "commands"),
    [
        ("127.0.0.1", 25, ["EHLO [127.0.0.1]", "STARTTLS", "QUIT"]),
        ("::1", 587, ["EHLO [IPv6:::1]", "STARTTLS", "QUIT"]),
        ("127.0.0.1", 465, ["QUIT"]),
    ],
)
def test_status_sends_address_literal_and_quit(host, listen, address, port, commands):
    sessions = []
    files = store_certbot_certificate(host, ZONE, 80, True)
    listen(port, mail_server(files, sessions, implicit_tls=port == 465), address)
    output = status(host).ends(0)
    wait_until(lambda: sessions, "the end of the session")
    assert sessions == [commands]
    assert f"served on port {port}" in output


@pytest.mark.parametrize(
    ("command", "reply", "reason"),
    [
        ("", "554 Go away", 'refused the connection with "554 Go away"'),
        ("EHLO", "550 No\x1b[2J", 'refused EHLO with "550 No?[2J"'),
        ("STARTTLS", "502 Unknown", 'refused STARTTLS with "502 Unknown"'),
    ],
)
def test_status_quotes_the_mail_servers_refusal_and_quits(host, listen, command, reply, reason):
    sessions = []
    files = store_certbot_certificate(host, ZONE, 80, True)
    listen(25, mail_server(files, sessions, refusals={command: reply}))
    host.command("freens-acme", "status", "--served=127.0.0.1:25").ends(1, reason)
    wait_until(lambda: sessions, "the end of the session")
    assert sessions[0][-1:] == ["QUIT"]


@pytest.mark.slow
def test_status_reports_other_findings_when_local_ports_are_tarpits(host, listen):
    add(host, days=(90, 10))
    listen(25, tarpit(b""))
    listen(443, tarpit(UNFINISHED_HANDSHAKE))
    status(host, "-q").ends(1, "overdue", "1 failure", seconds=90)


@pytest.mark.parametrize(
    ("port", "handle", "reason"),
    [
        (25, flood(b"220-more\r\n" * 100), "sent more than 128 KiB"),
        (25, flood(b"2" * 1000), "sent more than 128 KiB"),
        (443, flood(ENDLESS_HANDSHAKE), "sent more than 128 KiB"),
        (25, lambda connection: None, "closed the connection before STARTTLS"),
    ],
    ids=["endless reply", "endless line", "endless handshake", "no greeting"],
)
def test_status_reports_the_cause_when_endpoint_misbehaves(host, listen, port, handle, reason):
    listen(port, handle)
    host.command("freens-acme", "status", f"--served=127.0.0.1:{port}").ends(1, reason, seconds=60)


@pytest.mark.parametrize("flags", [[], ["--served=127.0.0.1:25"]], ids=["local port", "endpoint"])
def test_sigterm_stops_status_during_a_probe(host, listen, flags):
    """The limit for the greeting is 20 s, so `status` has not simply waited for that limit."""
    add(host)
    accepted = listen(25, tarpit(b""))
    run = status(host, *flags)
    wait_until(lambda: accepted, "the probe")
    run.send_signal(signal.SIGTERM)
    run.ends(1, "Interrupted", seconds=15)
