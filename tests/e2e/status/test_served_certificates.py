"""`status` checks the certificates that are served on local ports and on other TLS endpoints."""

import ipaddress
import json
import signal
import socket
import socketserver
import ssl
import threading

import pytest

from ...lab import network, pki
from ...lab.certbot_directory import add
from ...lab.daemons import wait_until
from ...lab.host import BIN
from ...lab.world import ZONE
from ..common import status

SITE = "site.example.net"


def live(host, name="site"):
    return [host.directory / f"etc/live/{name}/{kind}.pem" for kind in ("fullchain", "privkey")]


def test_status_warns_after_renewal_until_nginx_is_reloaded(lab, host, nginx):
    host.issue([f"*.{ZONE}"]).ends(0)
    server = nginx(("127.0.0.1:443", f"*.{ZONE}", *live(host, "lab")))
    status(host, "--all").ends(0, "This host serves the certificate on port 443.", "0 warnings")
    lab.time_passes()
    host.renew().ends(0)
    status(host, "-q").ends(0, "still serves an older certificate", "reload hook", "1 warning")
    server.send_signal(signal.SIGHUP)
    server.await_output("exited with code 0")
    assert status(host, "-q").ends(0) == ""


@pytest.mark.parametrize(
    ("listen", "old_names", "days_left", "code"),
    [
        ("127.0.0.1:443", [ZONE, f"www.{ZONE}"], 20, 1),
        ("[::1]:443", [ZONE, f"www.{ZONE}"], 29, 0),
        ("192.0.2.77:443", [ZONE, f"www.{ZONE}"], 29, 0),
        ("127.0.0.1:443", [f"www.{ZONE}"], 80, 0),
    ],
    ids=["overdue", "IPv6", "one address", "a name was added"],
)
def test_status_reports_older_certificate_that_is_served_for_one_name(
    lab, host, nginx, listen, old_names, days_left, code
):
    network.run("ip", "address", "replace", "192.0.2.77/32", "dev", "lo")
    add(host, names=old_names, days=(90, days_left))
    nginx((listen, "_", lab.certificate, lab.certificate), (listen, f"www.{ZONE}", *live(host)))
    add(host, names=[ZONE, f"www.{ZONE}"], days=(90, 89))
    status(host, "-q").ends(code, f"older certificate for www.{ZONE}")
    network.run("ip", "address", "del", "192.0.2.77/32", "dev", "lo")


def test_status_does_not_warn_about_default_site_or_second_certificate_for_a_name(lab, host, nginx):
    add(host, "rsa", [f"www.{ZONE}"], (90, 60))
    add(host, "ecdsa", [f"www.{ZONE}"])
    add(host, "unserved", [ZONE])
    default = ("127.0.0.1:443", "_", lab.certificate, lab.certificate)
    nginx(default, ("127.0.0.1:443", f"www.{ZONE}", *live(host, "rsa")))
    assert status(host, "--all").ends(0, "0 warnings").count("serves the certificate") == 1


def test_status_stops_connecting_to_a_port_that_does_not_answer(host):
    for number in range(40):
        add(host, f"n{number}", [f"n{number}.{ZONE}"])
    with socket.create_server(("127.0.0.1", 443), backlog=99) as silent:
        assert status(host, "-q").ends(0) == ""
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            [silent.accept()[0].close() for _ in range(9)]


def served(host, *endpoints, **env):
    flags = [f"--served={endpoint}" for endpoint in endpoints]
    return host.start(BIN / "freens-acme", "status", *flags, "--json", env=env)


@pytest.mark.parametrize(
    ("names", "days", "is_trusted", "expected_status", "phrase"),
    [
        ([SITE], (90, 40), True, "ok", "expires"),
        (["*.example.net"], (6, 2), True, "ok", "expires"),
        ([SITE], (398, 40), True, "ok", "expires"),
        ([SITE], (90, 20), True, "failure", "overdue"),
        ([SITE], (90, -1), True, "failure", "expired on"),
        ([SITE], (90, 91), True, "failure", "not valid yet"),
        (["*.net", "example.net"], (90, 40), True, "failure", f"not valid for {SITE}"),
        (["a b", "x\x1b[2J\nok"], (90, 40), True, "failure", "lists no DNS names"),
        ([SITE], (90, 40), False, "warning", "does not trust"),
    ],
)
def test_served_flag_checks_endpoint_without_an_api_key(
    lab, host, nginx, names, days, is_trusted, expected_status, phrase
):
    lab.registrar["example.net."] += [f"site A {network.SPARE}"]
    lab.publish()
    authority, pem = pki.write_certificates(host.directory, names, *days)
    nginx((f"{network.SPARE}:443", SITE, pem, pem))
    run = served(host, SITE.upper(), **({"SSL_CERT_FILE": authority} if is_trusted else {}))
    report = json.loads(run.ends(int(expected_status == "failure"), phrase))
    assert report["status"] == expected_status
    assert lab.api.requests == []


def test_served_flag_matches_ip_address_against_addresses_in_certificate(host, nginx):
    authority, pem = pki.write_certificates(host.directory, [ipaddress.ip_address("::1")], 90, 80)
    nginx(("[::1]:8443", "_", pem, pem), ("127.0.0.1:8443", "_", pem, pem))
    run = served(host, "[::1]:8443", "127.0.0.1:8443", SSL_CERT_FILE=authority)
    report = json.loads(run.ends(1))
    assert [each["status"] for each in report["certificates"]] == ["ok", "failure"]


def test_unresponsive_endpoints_are_checked_in_parallel_and_fail(lab, host):
    silent = [socket.create_server(("127.0.0.1", 0)) for _ in range(20)]
    endpoints = [f"127.0.0.1:{sock.getsockname()[1]}" for sock in silent]
    run = served(host, *endpoints, "127.0.0.1:1", "none.example.net", f"{network.ROOT}:53")
    for sock in silent:
        sock.setblocking(False)
    accepted = []
    for sock in silent:  # `status` connects to all of them while it still waits for the first.
        wait_until(lambda sock=sock: accepted.append(sock.accept()[0]) or True, "a connection")
    assert run.poll() is None
    report = json.loads(run.ends(1, "did not answer in time", "Connection refused"))
    assert [each["status"] for each in report["certificates"]] == ["failure"] * 23
    for sock in silent + accepted:
        sock.close()


@pytest.mark.parametrize("port", [25, 587])
def test_status_uses_starttls_on_mail_ports(host, port):
    add(host, days=(90, 40))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*live(host))
    offer = [b"220 go on"]

    class Smtp(socketserver.StreamRequestHandler):
        def handle(self):
            for reply in (b"220 mail", b"250-mail\r\n250 STARTTLS"):
                self.wfile.write(reply + b"\r\n")
                command = self.rfile.readline()
            self.wfile.write(offer[0] + b"\r\n")
            if command.upper() == b"STARTTLS\r\n" and offer[0].startswith(b"220"):
                context.wrap_socket(self.request, server_side=True).close()

    with socketserver.ThreadingTCPServer(("127.0.0.1", port), Smtp) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            add(host, days=(90, 89))
            status(host, "-q").ends(
                0,
                f"On port {port}, this host still serves an older",
                "The served certificate expires on",
                'Certificate "site" (stored on this host, with expiry date',
            )
            served(host, f"127.0.0.1:{port}").ends(
                1, f"not valid for 127.0.0.1. Its names include {ZONE}"
            )
            offer[0] = b"454 no"
            served(host, f"127.0.0.1:{port}").ends(1, 'refused STARTTLS with \\"454 no')
        finally:
            server.shutdown()
