"""A proxy in front of Pebble that simulates a slow, rate-limiting or otherwise unusual CA.

A test sets attributes of `CaProxy` to change the CA's answers, and uses `CaProxy.DIRECTORY` as the
ACME directory URL.
"""

import datetime
import http.server
import json
import ssl
import threading
import time
from contextlib import suppress

import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from . import network
from .daemons import Pebble
from .pki import PEM

ORIGIN = "https://proxy.example.net"
LIMIT_LINK = "https://ca.example.net/docs/rate-limits"
WRONG_TXT = "Incorrect TXT record found"
PAST = {"suggestedWindow": {"start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z"}}


class CaProxy(http.server.ThreadingHTTPServer):
    DIRECTORY = f"{ORIGIN}/dir"

    def __init__(self, lab):
        lab.registrar["example.net."] += [f"proxy A {network.SPARE}"]
        lab.publish()
        super().__init__((network.SPARE, 443), _Handler)
        self.retry_after = None  # If set, each new order gets HTTP 429 with this Retry-After.
        self.holds_orders = False  # If set, orders and ARI requests get no answer.
        self.validation_seconds = 0  # How long each challenge stays pending.
        self.validated_at = 0
        self.fails_validation = False  # If set, each authorization ends as invalid.
        self.holds_signing = False  # If set, a finalized order stays in the state "processing".
        self.refuses_next_order = False
        self.refuses_downloads = False  # If set, a certificate is issued but cannot be downloaded.
        self.added_name = None  # A domain that is added to each certificate.
        self.backdating = datetime.timedelta()
        self.always_wants_renewal = False
        self.has_seen_an_order, self.is_closing = threading.Event(), threading.Event()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(lab.certificate)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def close(self):
        self.is_closing.set()
        self.shutdown()
        self.server_close()

    def reissue(self, chain):
        """Return the chain with `added_name` and `backdating` applied to its first certificate.

        The certificate is signed with a random key, which works because no client checks the
        signature.
        """
        old = x509.load_pem_x509_certificate(chain)
        dates = old.not_valid_before_utc - self.backdating, old.not_valid_after_utc
        new = x509.CertificateBuilder(
            old.issuer, old.subject, old.public_key(), old.serial_number, *dates
        )
        for each in old.extensions:
            value = each.value
            if self.added_name and isinstance(value, x509.SubjectAlternativeName):
                value = x509.SubjectAlternativeName([*value, x509.DNSName(self.added_name)])
            new = new.add_extension(value, each.critical)
        signed = new.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
        return chain.replace(old.public_bytes(PEM), signed.public_bytes(PEM))

    def change_status(self, path, resource):
        """Return an order, authorization or challenge with the status that the test asked for."""
        if path.startswith("/chalZ/"):
            self.validated_at = time.monotonic() + self.validation_seconds
        if resource.get("status") != "valid":
            return resource
        if path.startswith(("/chalZ/", "/authZ/")):
            if time.monotonic() < self.validated_at:
                return resource | {"status": "pending"}
            if self.fails_validation:
                invalid = {"status": "invalid", "error": problem("unauthorized", 403, WRONG_TXT)}
                challenges = [each | invalid for each in resource.get("challenges", [])]
                return resource | invalid | {"challenges": challenges}
        if self.holds_signing and path.startswith(("/finalize-order/", "/my-order/")):
            return resource | {"status": "processing", "certificate": ""}
        return resource


def problem(kind, status, detail):
    """Return an ACME problem document (RFC 8555, section 6.7)."""
    return {"type": f"urn:ietf:params:acme:error:{kind}", "status": status, "detail": detail}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/past/"):
            if proxy.holds_orders:
                proxy.is_closing.wait()
            self._send(200, {}, json.dumps(PAST).encode())
            return
        # Pebble builds its URLs from the request's Host header, so they point to this proxy.
        url = Pebble.DIRECTORY.removesuffix("/dir") + self.path
        answer = requests.request(self.command, url, data=body, headers=self.headers, timeout=60)
        status, headers, content = answer.status_code, answer.raw.headers, answer.content
        refusal = 400, json.dumps(problem("malformed", 400, "Refused by the test")).encode()
        if self.path == "/order-plz" and proxy.refuses_next_order and status == 201:
            proxy.refuses_next_order = False
            status, content = refusal
        elif self.path.startswith("/certZ/") and proxy.refuses_downloads:
            status, content = refusal
        elif self.path == "/order-plz":
            proxy.has_seen_an_order.set()
            if proxy.holds_orders:
                proxy.is_closing.wait()
            # The request went to Pebble first, so its nonce is used up, as it would be at a real
            # CA.
            if proxy.retry_after and status == 201:
                detail = f"too many certificates already issued: see {LIMIT_LINK}"
                status, content = 429, json.dumps(problem("rateLimited", 429, detail)).encode()
                headers["Retry-After"] = str(proxy.retry_after)
        elif content.startswith(b"-----BEGIN CERTIFICATE"):
            content = proxy.reissue(content)
        elif self.path == "/dir" and proxy.always_wants_renewal:
            content = json.dumps(answer.json() | {"renewalInfo": f"{ORIGIN}/past"}).encode()
        elif self.path.startswith(("/chalZ/", "/authZ/", "/finalize-order/", "/my-order/")):
            content = json.dumps(proxy.change_status(self.path, answer.json())).encode()
            if proxy.validation_seconds:
                headers["Retry-After"] = "1"
        self._send(status, headers, content)

    do_HEAD = do_POST = do_GET

    def _send(self, status, headers, content):
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                if name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
