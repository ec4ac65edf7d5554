"""A fake of the FreeNS REST API, served over HTTPS. Tests can make chosen requests fail."""

import http.server
import json
import random
import re
import socket
import ssl
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from . import network
from .daemons import Pebble

KEY = "fns_Lab7Secret9Key%(x)s+Zq/4w="

# These response headers delay the client's retry. They are for tests that remove a fault while the
# client is running, where an immediate retry could succeed before the test is ready.
NO_RETRY_SOON = {"Retry-After": "8"}


class Request(NamedTuple):
    method: str
    path: str
    body: object
    connection: int
    time: float
    headers: dict


@dataclass
class Fault:
    """A rule that makes the fake API fail the requests that match it.

    `how` is an HTTP status to return, or one of these strings: "reset" resets the connection,
    "hang" never answers, "late" answers correctly after a delay, and "cut" and
    "cut, with no length" send a truncated body.
    """

    method: str
    how: object
    times: float = float("inf")
    path: str = ""
    body: object = field(default_factory=lambda: {"error": "injected fault"})
    headers: dict = field(default_factory=dict)
    stored: bool = False  # if True, the request changes the account before it fails
    chance: float = 1
    name: str = ""  # if set, match only requests that create a record with this name
    after: int = 0  # how many requests of any kind to let through first
    seconds: float = 2  # the delay of a "late" answer
    lasts: float = float("inf")  # how many seconds the fault lasts after its first match
    ends: float = float("inf")


class Api:
    def __init__(self, account, certificate):
        self._account = account
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate)
        self.reset()
        server = _Server((network.API, network.HTTPS_PORT), _Handler)
        server.api = self
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.key = KEY
        self.requests = []
        self.faults = []
        self.in_flight = set()
        self.most_at_once = 0
        self.latency = 0
        self.random = random.Random(1)
        # These behaviours of the real service are unknown, so tests can choose them.
        self.quotes_txt = self.refuses_twins = self.apex_is_empty = False
        self.page_size = self.calls_per_second = None
        self.over_the_limit = Fault("*", 429, headers={"Retry-After": "1"})
        # A test can set this callback to simulate another client that changes the zone.
        self.before_answering = lambda request: None
        self._last_served = 0

    def fail(self, *arguments, **options):
        self.faults.append(Fault(*arguments, **options))

    def calls(self, method):
        return [request for request in self.requests if request.method == method]

    def begin(self, request):
        """Record a request, and return the Fault that applies to it, or None."""
        with self._account.lock:
            self.requests.append(request)
            self.in_flight.add(request.connection)
            self.most_at_once = max(self.most_at_once, len(self.in_flight))
            if self.calls_per_second:
                if request.time - self._last_served < 1 / self.calls_per_second:
                    return self.over_the_limit
                self._last_served = request.time
            for fault in self.faults:
                fits = fault.method in ("*", request.method) and request.path.endswith(fault.path)
                if fault.name:
                    fits = fits and request.body["name"] == fault.name
                is_on = (
                    fault.times and request.time < fault.ends and len(self.requests) > fault.after
                )
                if fits and is_on and self.random.random() < fault.chance:
                    fault.ends = min(fault.ends, request.time + fault.lasts)
                    fault.times -= 1
                    return fault
        return None

    def answer(self, request, key):
        if key != self.key:
            return 401, {"error": f"invalid API key {key}"}
        with self._account.lock:
            self.before_answering(request)
            zones = {zone.id: zone for zone in self._account.zones.values() if zone.listed}
            if (request.method, request.path) == ("GET", "/api/v1/domains"):
                return 200, {"domains": [_listed_zone(zone) for zone in zones.values()]}
            route = re.fullmatch(r"/api/v1/domains/(\d+)/records(?:/(\d+))?", request.path)
            zone = route and zones.get(int(route[1]))
            if zone and request.method == "GET" and not route[2]:
                records = zone.records()[: self.page_size]
                return 200, {"records": [self._listed_record(zone, each) for each in records]}
            if zone and request.method == "POST" and not route[2]:
                return self._create(zone, request.body)
            for record in zone.records() if zone and request.method == "DELETE" else []:
                if str(record.id) == route[2]:
                    self._account.delete(record)
                    return 204, b""
        return 404, {"error": "not found"}

    def _create(self, zone, body):
        if set(body or {}) != {"name", "type", "content", "ttl"}:
            return 400, {"error": "send exactly name, type, content and ttl"}
        if not 60 <= body["ttl"] <= 86400 or not body["name"] or '"' in body["content"]:
            return 400, {"error": "bad record"}
        twin = (body["name"], body["type"], body["content"])
        if self.refuses_twins and any((r.name, r.type, r.content) == twin for r in zone.records()):
            return 409, {"error": "the record exists"}
        self._account.create(zone, **body)
        # The real response body is undocumented, so return nothing that a client could rely on.
        return 201, b"created"

    def _listed_record(self, zone, record):
        quoted = self.quotes_txt and record.type == "TXT"
        return {
            "id": record.id,
            "domain_id": zone.id,
            "name": "" if self.apex_is_empty and record.name == "@" else record.name,
            "type": record.type,
            "content": f'"{record.content}"' if quoted else record.content,
            "ttl": record.ttl,
            "priority": None,
        }


def _listed_zone(zone):
    return {"id": zone.id, "name": zone.name, "user_id": 1, "is_active": zone.active}


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def finish_request(self, request, client_address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), self.api._tls.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, client_address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.headers["Host"].endswith(".letsencrypt.org"):
            # Redirect Let's Encrypt to Pebble, so that the manual's commands run unchanged.
            self._send(307, b"", {"Location": Pebble.DIRECTORY})
            return
        api = self.server.api
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        request = Request(
            self.command,
            self.path,
            body,
            self.client_address[1],
            time.monotonic(),
            dict(self.headers),
        )
        fault = api.begin(request)
        time.sleep(fault.seconds if fault and fault.how == "late" else api.latency)
        if not fault or fault.stored or fault.how == "late":
            answer = api.answer(request, self.headers["X-API-Key"])
        api.in_flight.discard(request.connection)
        if not fault or fault.how == "late":
            self._send(*answer)
        elif isinstance(fault.how, int):
            self._send(fault.how, fault.body, fault.headers)
        else:
            self._misbehave(fault.how)

    do_POST = do_DELETE = do_GET

    def _send(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def _misbehave(self, how):
        self.close_connection = True
        if how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif how == "cut":
            self.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n["domains')
        elif how == "cut, with no length":
            self.wfile.write(b'HTTP/1.1 200 OK\r\n\r\n{"domains": [')
        else:
            self.connection.recv(1)

    def log_message(self, *_):
        pass
