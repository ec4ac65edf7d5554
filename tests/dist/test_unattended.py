"""Follow the manual's recipes for hosts that are set up by a script, or are behind a proxy."""

import select
import socket
import socketserver
import threading
from contextlib import suppress

import pytest

from ..lab import network, pki
from ..lab.api import KEY
from ..lab.world import ZONE
from . import recipes
from .common import BOTH, CERTIFICATE, DUE, INSTALL, LEGO, with_certificate

pytestmark = pytest.mark.slow

PAGE = "docs/unattended.md"
SET_KEY = 'export API_KEY="$(cut -d" " -f3 /key)"'
PROXY = "127.0.5.3"


@pytest.mark.parametrize(
    ("client", "certificate"),
    [("certbot", CERTIFICATE), ("lego", f"var/lib/lego/certificates/{ZONE}.crt")],
    ids=["certbot", "lego"],
)
def test_script_can_run_twice_and_fails_without_a_working_key_or_domains(
    lab, boot, client, certificate
):
    machine = boot()
    [script] = recipes.blocks(PAGE, f"With {client}")
    machine.write("provision", script)
    machine.follow(PAGE, f"With {client}", variables=SET_KEY)
    assert pki.names_in(machine.root / certificate) == BOTH
    machine.shell(f"{SET_KEY}\n/provision")
    assert lab.ca.orders() == 1
    assert machine.run_job(f"{client}-freens") == machine.run_job("freens-status") == []

    assert "Set API_KEY" in machine.shell("API_KEY= /provision", status=2)
    machine.shell("cmp /key /etc/freens/credentials.ini")

    # The install script has been run twice already, and takes most of the time.
    script = script.replace("packaging/install\n", "")
    lab.api.key = f"{KEY}2"
    output = machine.shell(f"{SET_KEY}\n{script}", status=1)
    assert "rejected the API key" in " ".join(output.split())
    lab.api.reset()
    if client == "lego":
        blank = script.replace(f'DOMAINS="{ZONE} *.{ZONE}"', 'DOMAINS=""')
        assert "does not set DOMAINS" in machine.shell(f"{SET_KEY}\n{blank}", status=1)


class Tunnel(socketserver.StreamRequestHandler):
    """Handle one CONNECT request to an HTTP proxy."""

    def handle(self):
        name, port = self.rfile.readline().split()[1].decode().split(":")
        while self.rfile.readline().strip():
            pass
        with suppress(OSError), socket.create_connection((name, port), 30, (PROXY, 0)) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {server: self.connection, self.connection: server}
            while True:
                source = select.select(list(peers), [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                peers[source].sendall(data)


@pytest.fixture
def require_proxy(lab):
    """Run proxy.example.net:3128, and return a function that blocks direct HTTPS in the lab."""

    def block_direct_connections():
        rule = f"ip saddr != {PROXY} ip daddr 127.0.3.0/24 tcp dport {network.HTTPS_PORT}"
        network.run("nft", "add chain ip lab proxy { type filter hook input priority 0; }")
        network.run("nft", f"add rule ip lab proxy {rule} reject with tcp reset")

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    lab.registrar["example.net."] += [f"proxy A {PROXY}"]
    lab.publish()
    with Server((PROXY, 3128), Tunnel) as server:
        threading.Thread(target=server.serve_forever).start()
        yield block_direct_connections
        server.shutdown()


def test_proxy_recipe_lets_every_job_reach_freens_and_the_ca(lab, boot, require_proxy):
    def assert_all_jobs_work(new_name):
        """Make both certificates need a new order, and run all three jobs."""
        orders = lab.ca.orders()
        machine.shell(f"sed -i 's/^DOMAINS=.*/DOMAINS={new_name}.{ZONE}/' /etc/freens/lego.conf")
        assert machine.run_job("lego-freens") == machine.run_job("certbot-freens") == []
        assert lab.ca.orders() == orders + 2
        machine.shell("cp /renewal.conf /etc/letsencrypt/renewal/*.conf")
        assert machine.run_job("freens-status") == []
        # An unreachable API is only a notice, so a quiet daily check does not prove enough.
        lab.api.key = f"{KEY}2"
        [mail] = machine.run_job("freens-status", 1)
        assert "rejected the API key" in mail
        lab.api.reset()

    machine = with_certificate(boot(is_installed=True))
    machine.follow(LEGO, "Get a certificate")
    machine.shell("cp /etc/letsencrypt/renewal/*.conf /renewal.conf")
    require_proxy()
    machine.shell(f"FREENS_RETRY_TIMEOUT=0 freens-acme check {ZONE}", status=1)
    machine.follow(INSTALL, "Behind a proxy")
    machine.shell(DUE)
    assert_all_jobs_work("first")

    machine.hide_systemd()
    machine.shell(f"""
        for job in certbot-freens lego-freens freens-status; do
            cat /etc/freens/proxy.env packaging/cron/$job >/etc/cron.d/$job
        done
        {DUE}""")
    assert_all_jobs_work("second")
