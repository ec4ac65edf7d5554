"""Runs the relay in the lab, and sends requests to it in each of its protocols."""

import base64
import json
import socket
import subprocess
from contextlib import contextmanager

import dns.query
import dns.rcode
import dns.tsig
import dns.update
import requests

from . import network

URL = "https://relay.example.net:8443"
PLAIN, DNS_PORT = 8080, 5300


class Relay:
    def __init__(self, lab, host):
        self.lab, self.host = lab, host
        self.hosts = host.write_secret("hosts.ini", "")
        self.secrets = {}
        self.process = None

    def command(self, *arguments, **options):
        return self.host.command("freens-acme", *arguments, "--hosts", self.hosts, **options)

    def grant(self, name, *domains, **options):
        flags = ["--replace"] if name in self.secrets else []
        return self._take_secret(name, "grant", *domains, *flags, **options)

    def rotate(self, name, *flags):
        return self._take_secret(name, "rotate", *flags)

    def _take_secret(self, name, command, *arguments, **options):
        run = self.command(command, name, *arguments, stdout=subprocess.PIPE, text=True, **options)
        [self.secrets[name]] = run.stdout.read().splitlines()
        self.host.secrets.append(self.secrets[name][:16])
        return run.ends(0)

    def start(self, certificate=None, flags=(), **env):
        pem = certificate or self.lab.certificate
        flags = [*flags, "--https", f"{network.RELAY}:8443", "--cert", pem, "--key", pem]
        flags += ["--http", f"{network.RELAY}:{PLAIN}", "--dns", f"{network.RELAY}:{DNS_PORT}"]
        self.process = self.command("serve", *flags, env=env)
        self.process.await_output("Serving")
        return self

    def stop(self):
        self.process.terminate()
        self.process.ends(0, "Stopped")

    def health(self):
        reply = self.http("GET", "/healthz")
        return reply.status_code, reply.json().get("error", "")

    @contextmanager
    def using(self, name, secret):
        """Use another secret for the host `name` inside the `with` block."""
        self.secrets[name], original = secret, self.secrets[name]
        yield
        self.secrets[name] = original

    def credentials(self, name):
        """Write a credentials file with the relay's URL and the secret of the host `name`."""
        text = f"dns_freens_api_url = {URL}/api/v1\ndns_freens_api_key = {self.secrets[name]}\n"
        self.host.write_secret("freens.ini", text)

    def http(self, method, path, **options):
        return requests.request(
            method, f"http://{network.RELAY}:{PLAIN}{path}", timeout=60, **options
        )

    def rest(self, name, method, path, body=None):
        headers = {"X-API-Key": self.secrets[name]}
        return self.http(method, f"/api/v1{path}", json=body, headers=headers)

    def httpreq(self, name, action, body):
        return self.http("POST", f"/{action}", json=body, auth=(name, self.secrets[name]))

    def start_present(self, name, fqdn, value):
        """Send an httpreq `present` request, and return the socket without reading the reply."""
        login = base64.b64encode(f"{name}:{self.secrets[name]}".encode()).decode()
        body = json.dumps({"fqdn": fqdn, "value": value})
        head = f"POST /present HTTP/1.1\r\nHost: r\r\nAuthorization: Basic {login}\r\n"
        sock = socket.create_connection((network.RELAY, PLAIN), timeout=30)
        sock.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        return sock

    def update(self, name, zone="example.com", algorithm="hmac-sha256"):
        key = dns.tsig.Key(name, self.secrets[name], algorithm)
        return dns.update.UpdateMessage(zone, keyring=key)

    def send(self, message, send_query=dns.query.udp):
        """Send a DNS message, and return the reply's RCODE or the name of the TSIG error.

        dnspython verifies the reply's signature.
        """
        try:
            reply = send_query(message, network.RELAY, 30, DNS_PORT)
        except dns.tsig.PeerError as error:
            return type(error).__name__
        assert reply.had_tsig == message.had_tsig
        return dns.rcode.to_text(reply.rcode())

    def change(self, protocol, name, adds, fqdn, value, kind="TXT"):
        """Add or remove one record as the host `name`. Return True if the relay accepted that."""
        if protocol == "httpreq":
            body = {"fqdn": f"{fqdn}.", "value": value}
            reply = self.httpreq(name, "present" if adds else "cleanup", body)
            # acme.sh detects success only by finding the value in the reply.
            assert (f'"{value}"' in reply.text) == reply.ok
        elif protocol == "rfc2136":
            update, data = self.update(name, "."), f'"{value}"' if kind == "TXT" else value
            update.add(f"{fqdn}.", 5, kind, data) if adds else update.delete(f"{fqdn}.", kind, data)
            code = self.send(update)
            assert code in ("NOERROR", "REFUSED", "PeerBadKey", "PeerBadSignature")
            return code == "NOERROR"
        else:
            zone = next(z for z in self.lab.account.zones.values() if fqdn.endswith(z.name))
            relative, path = fqdn.removesuffix(f".{zone.name}"), f"/domains/{zone.id}/records"
            if adds:
                body = {"name": relative, "type": kind, "content": value, "ttl": 3600}
                reply = self.rest(name, "POST", path, body)
            else:
                ids = [r.id for r in zone.records() if (r.name, r.content) == (relative, value)]
                if not ids:
                    return None
                reply = self.rest(name, "DELETE", f"{path}/{ids[0]}")
        assert reply.status_code in (200, 401, 403), reply.text
        return reply.ok
