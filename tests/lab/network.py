"""The lab's isolated network: IP addresses, private copies of files in /etc, and DNS faults."""

import os
import socketserver
import subprocess
import threading
from pathlib import Path

import dns.message
import dns.query
import dns.rcode

ROOT, TLD, REGISTRAR, OLD_PROVIDER = "127.0.1.1", "127.0.1.2", "127.0.1.3", "127.0.1.4"
SERVER_A, SERVER_B = "127.0.2.1", "127.0.2.2"
API, CA, RELAY = "127.0.3.1", "127.0.3.2", "127.0.3.3"
RESOLVER = "127.0.0.53"
# This is the same resolver. The CA uses a second address, so that its queries can be identified.
RESOLVER_FOR_CA = "127.0.0.54"
ROUTER = "127.0.4.1"
SPARE = "127.0.5.1"
UNFILTERED_DNS_PORT = (
    5353  # Each DNS server also listens on this port, which no simulated fault affects.
)
# In tests on a booted system, web servers such as nginx listen on port 443 of every address. So the
# lab's HTTPS servers use another port there, and a NAT rule redirects to it.
HTTPS_PORT = 4443 if os.environ.get("LAB_REAL_ROOT") else 443

HOSTS_CERTBOTS = ["/usr/bin/certbot", "/usr/local/bin/certbot", "/snap/bin/certbot"]
SEAL = Path(__file__).with_name("seal")


def is_sealed():
    outer = os.environ.get("LAB_OUTER_NETWORK")
    return bool(outer) and outer != os.readlink("/proc/self/ns/net")


def why_unavailable():
    """Return the reason why the lab cannot run on this machine, or None if it can."""
    script = "for name in mount nsd unbound pebble lego nft; do command -v $name || exit; done"
    try:
        trial = subprocess.run([SEAL, "sh", "-c", script], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    if trial.returncode:
        return trial.stderr.strip() or "the lab's programs are not installed: run `make lab`"
    return None


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, text=True, **options)


class Network:
    def __init__(self, directory):
        assert is_sealed(), "the lab must be started through tests/lab/seal"
        self._responders = []
        self.resolv_conf = directory / "resolv.conf"
        # Hide /run: its sockets, such as systemd-resolved's and nscd's, reach the real network.
        run("mount", "-t", "tmpfs", "lab", "/run")
        # Hide the developer's own API key and certificates.
        for path in filter(os.path.isdir, ["/etc/freens", "/var/lib/freens"]):
            run("mount", "-t", "tmpfs", "lab", path)
        # Hide any certbot that is installed on this machine, because `status` would run it.
        for program in filter(os.path.exists, HOSTS_CERTBOTS):
            run("mount", "--bind", "/dev/null", program)
        target = Path("/etc/resolv.conf").resolve()
        if target.is_relative_to("/run"):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
        for name, text in [("resolv.conf", ""), ("hosts", ""), ("nsswitch.conf", "hosts: dns\n")]:
            (directory / name).write_text(text)
            if name == "resolv.conf" or Path("/etc", name).exists():
                run("mount", "--bind", directory / name, f"/etc/{name}")
        run("ip", "address", "add", f"{RESOLVER_FOR_CA}/32", "dev", "lo")
        self.reset()

    def reset(self):
        while self._responders:
            server = self._responders.pop()
            server.shutdown()
            server.server_close()
        self.resolv_conf.write_text(f"nameserver {RESOLVER}\n")
        # A chain is created only with its first rule, so most tests need no NAT support.
        run("nft", "flush ruleset; add table ip lab")
        if HTTPS_PORT != 443:
            run("nft", "add chain ip lab https { type nat hook output priority -100; }")
            rule = f"ip daddr 127.0.3.0/24 tcp dport 443 dnat to :{HTTPS_PORT}"
            run("nft", f"add rule ip lab https {rule}")

    def drop(self, match):
        """Drop the test host's DNS queries that match the nftables expression `match`."""
        self._rule("filter hook input priority 0", match, "drop")

    def drop_ipv6_https(self):
        """Drop all IPv6 packets to TCP port 443, as on a host with broken IPv6."""
        chain = "chain input { type filter hook input priority 0; tcp dport 443 drop; }"
        run("nft", f"add table ip6 lab {{ {chain}; }}")

    def deny(self, is_denied):
        """Give the test host a resolver that answers NXDOMAIN if `is_denied(name)` is true."""

        def answer(query):
            is_known = not is_denied(query.question[0].name.to_text())
            return forward(query, RESOLVER) if is_known else denial(query)

        self.respond(ROUTER, answer)
        self.resolv_conf.write_text(f"nameserver {ROUTER}\n")

    def redirect(self, match, destination):
        self._rule("nat hook output priority -100", match, f"dnat to {destination}")

    def _rule(self, kind, match, verdict):
        chain = kind.split()[0] + "s"
        # The faults simulate problems on the test host only, so the resolver's queries are exempt.
        outsiders = f"{{ {RESOLVER}, {RESOLVER_FOR_CA} }}"
        queries = f"ip saddr != {outsiders} meta l4proto {{ tcp, udp }} th dport 53"
        run("nft", f"add chain ip lab {chain} {{ type {kind}; }}")
        run("nft", f"add rule ip lab {chain} {queries} {match} {verdict}")

    def impersonate(self, address, answer):
        """Intercept the test host's DNS queries to `address`, and reply with `answer(query)`."""
        stand_in = f"127.0.7.{len(self._responders) + 1}"
        self.respond(stand_in, answer)
        self.redirect(f"ip daddr {address}", stand_in)

    def respond(self, address, answer):
        """Run a DNS server at `address`. `answer(query)` returns the response, or None for none."""

        class Udp(socketserver.BaseRequestHandler):
            def handle(self):
                wire, sock = self.request
                if response := answer(dns.message.from_wire(wire)):
                    sock.sendto(response.to_wire(max_size=65535), self.client_address)

        class Tcp(socketserver.BaseRequestHandler):
            def handle(self):
                if response := answer(dns.query.receive_tcp(self.request)[0]):
                    dns.query.send_tcp(self.request, response.to_wire())

        for base, handler in [(socketserver.UDPServer, Udp), (socketserver.TCPServer, Tcp)]:

            class Server(socketserver.ThreadingMixIn, base):
                allow_reuse_address = daemon_threads = True

            server = Server((address, 53), handler)
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            self._responders.append(server)


def denial(query):
    response = dns.message.make_response(query, recursion_available=True)
    response.set_rcode(dns.rcode.NXDOMAIN)
    return response


def ask(address, name, kind="TXT"):
    return forward(dns.message.make_query(name, kind), address)


def forward(query, address):
    # Try UDP first, because NSD resets its TCP connections whenever it reloads.
    return dns.query.udp_with_fallback(query, address, timeout=5, port=UNFILTERED_DNS_PORT)[0]
