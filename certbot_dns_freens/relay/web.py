"""The relay over HTTP: FreeNS's own API, and lego's httpreq. Only this file needs the extra."""

from __future__ import annotations

import base64
import json
import logging
import re
import socket
from collections.abc import Iterable
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, Callable

from cheroot import server, wsgi

from ..files import stamp
from ..freens.errors import FreensError
from ..freens.http import RELAY_REALM
from ..freens.names import (
    Endpoint,
    challenge_name,
    digest_of,
    parse_domain,
    parse_name,
    read_name,
    show,
)
from ..freens.records import Record, Zone
from ..key_pair import load_pair
from .decision import Change
from .permissions import Grant
from .refusals import OVERLAP_ENDED, STRANGER, Refusal
from .relay import Caller, HostRequest, Relay
from .sockets import IDLE_SECONDS, MAX_CONNECTIONS, Peers

logger = logging.getLogger(__name__)

API_PREFIX = "/api/v1/"
API_ROUTE = re.compile(rf"{API_PREFIX}domains(?:/([0-9]{{1,20}})/records(?:/([0-9]{{1,20}}))?)?")
HTTPREQ_PATHS = ("/present", "/cleanup")
MAX_BODY_BYTES = 16 * 1024
UNKNOWN_PATH = "The relay has no endpoint at this URL path."

Json = dict[str, Any]


class HttpServer(wsgi.Server):
    """Serves each connection on a thread of its own.

    cheroot's own pool has a fixed size, and its own TLS shakes hands on the accepting thread.
    Either would let a few silent peers block everyone.
    """

    max_request_header_size = max_request_body_size = MAX_BODY_BYTES
    keep_alive_conn_limit = MAX_CONNECTIONS

    def __init__(self, at: Endpoint, relay: Relay, peers: Peers, tls: Tls | None) -> None:
        super().__init__(
            tuple(at),
            self._application,
            numthreads=1,
            server_name="freens-acme",
            request_queue_size=MAX_CONNECTIONS,
            timeout=2 * IDLE_SECONDS,
        )
        self.ConnectionClass = _Connection
        self.tls = tls
        self._relay = relay
        self._peers = peers
        self.prepare()

    def process_conn(self, conn: Any) -> None:
        def serve() -> None:
            with closing(conn):
                while conn.communicate():
                    self._peers.rest()

        self._peers.admit(conn.socket, conn.remote_addr, serve)

    def error_log(self, msg: Any = "", level: int = 0, traceback: bool = False) -> None:
        """Log nothing: these messages are about broken connections, and may quote the peer."""

    def _application(self, environ: Json, start: Callable[..., object]) -> Iterable[bytes]:
        content = environ["wsgi.input"].read()  # the server has seen to its size
        path = environ["PATH_INFO"]
        status, reply = self._health() if path == "/healthz" else self._answer(environ, content)
        text = json.dumps(reply).encode()
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(text)))]
        if status == HTTPStatus.UNAUTHORIZED:
            scheme = "Basic" if path in HTTPREQ_PATHS else "X-API-Key"
            headers.append(("WWW-Authenticate", f"{scheme} {RELAY_REALM}"))
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            headers.append(("Retry-After", "2"))
        start(f"{status.value} {status.phrase}", headers)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [text]

    def _health(self) -> tuple[HTTPStatus, Json]:
        if problems := " ".join(self._relay.problems()):
            return HTTPStatus.SERVICE_UNAVAILABLE, {"status": "failure", "error": problems}
        return HTTPStatus.OK, {"status": "ok"}

    def _answer(self, environ: Json, content: bytes) -> tuple[HTTPStatus, Json]:
        path = environ["PATH_INFO"]
        peer = environ["REMOTE_ADDR"]
        host = STRANGER
        try:
            if path.startswith(API_PREFIX):
                answer = _answer_api
                secret = environ.get("HTTP_X_API_KEY", "")
                grant = self._relay.hosts.current().holder_of(secret)
                if grant is None:
                    raise Refusal(
                        HTTPStatus.UNAUTHORIZED,
                        "The secret does not belong to any host of this relay.",
                    )
            elif path in HTTPREQ_PATHS:
                answer = _answer_httpreq
                user, secret = _basic_login(environ.get("HTTP_AUTHORIZATION", ""))
                grants = self._relay.hosts.current()
                # An unknown user is not logged: it may be a secret, in the wrong field.
                host = user if user in grants.by_host else STRANGER
                grant = grants.holder_of(secret)
                if grant is None or grant.host != user:
                    raise Refusal(
                        HTTPStatus.UNAUTHORIZED,
                        "The user name or the password is wrong. Use the host's name as the user "
                        "name, and the host's secret as the password.",
                    )
            else:
                raise Refusal(HTTPStatus.NOT_FOUND, UNKNOWN_PATH)
            host = grant.host
            if secret not in grant.secrets:
                raise Refusal(HTTPStatus.UNAUTHORIZED, OVERLAP_ENDED)
            body = _json_object(content)
            with (
                self._peers.working() as has_hung_up,
                self._relay.serve(Caller(host, secret, peer, has_hung_up)) as request,
            ):
                return HTTPStatus.OK, answer(request, environ["REQUEST_METHOD"], path, body)
        except Exception as error:  # noqa: BLE001 (no traceback may reach a log or a reply)
            refusal = self._relay.refuse(error, host, peer)
            return refusal.status, {"error": refusal.reason}


def _answer_httpreq(request: HostRequest, method: str, path: str, body: Json) -> Json:
    """Answer lego's httpreq in either mode. Traefik, Caddy and acme.sh speak it too."""
    if method != "POST":
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "This endpoint accepts only POST requests.")
    fields = {key.lower(): text for key, text in body.items() if isinstance(text, str)}
    try:
        if "keyauth" in fields:
            name = challenge_name(parse_domain(fields["domain"]))
            value = digest_of(fields["keyauth"])
        else:
            name, value = parse_name(fields["fqdn"]), fields["value"]
    except (KeyError, UnicodeError, FreensError):
        # No refusal may quote the value: acme.sh would take that for success.
        reason = (
            "The request body must contain either the fields fqdn and value, or the fields domain "
            "and keyAuth. The domain name must be valid."
        )
        raise Refusal(HTTPStatus.BAD_REQUEST, reason) from None
    request.apply([Change(path == "/present", name, value)])
    return {"fqdn": fields.get("fqdn", f"{show(name)}."), "value": value}


def _answer_api(request: HostRequest, method: str, path: str, body: Json) -> Json:
    """Answer as FreeNS would, but only for the host's own names."""
    route = API_ROUTE.fullmatch(path)
    if not route:
        raise Refusal(HTTPStatus.NOT_FOUND, UNKNOWN_PATH)
    zone_id, record_id = route.groups()
    zones = {zone.id: zone for zone in request.zones()}
    if method == "GET" and not zone_id:
        return {"domains": [_listed_zone(zone, request.grant) for zone in zones.values()]}
    if zone_id:
        zone = zones.get(int(zone_id))
        if zone is None:
            raise Refusal(
                HTTPStatus.FORBIDDEN,
                "This host has not been granted any name in the requested zone.",
            )
        if method == "GET" and not record_id:
            return {"records": list(map(_listed_record, request.records(zone)))}
        if method == "POST" and not record_id:
            request.apply([_addition(zone, body)])
            return {}
        if method == "DELETE" and record_id:
            request.delete(zone, int(record_id))
            return {}
    raise Refusal(
        HTTPStatus.METHOD_NOT_ALLOWED, "This endpoint does not support the request's HTTP method."
    )


def _addition(zone: Zone, body: Json) -> Change:
    if all(isinstance(body.get(field), str) for field in ("name", "type", "content")):
        name = read_name(body["name"] or "@", zone.name)
        if name is not None:
            return Change(True, name, body["content"], body["type"].upper())
    raise Refusal(
        HTTPStatus.BAD_REQUEST,
        "The request body must contain the string fields name, type and content. The name must be "
        "a valid DNS name.",
    )


def _listed_zone(zone: Zone, grant: Grant) -> Json:
    ends = {show(chain[-1]) for chain in grant.chains if chain[-1].is_subdomain(zone.name)}
    return {
        "id": zone.id,
        "name": show(zone.name),
        "is_active": zone.active,
        # Our own fields, by which `check` and `status` see that a name has not been granted.
        "relay_grants": sorted(ends),
        "relay_subtrees": list(map(show, grant.subtrees)),
    }


def _listed_record(record: Record) -> Json:
    return {
        "id": record.id,
        "domain_id": record.zone.id,
        "name": show(record.name.relativize(record.zone.name)),
        "type": record.type,
        "content": record.content,
        "ttl": record.ttl,
        "priority": record.priority,
    }


def _basic_login(header: str) -> tuple[str, str]:
    """Return the user and the password, or empty strings."""
    scheme, _, token = header.partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            user, _, password = base64.b64decode(token).decode().partition(":")
            return user.lower().removesuffix("."), password
    return "", ""


def _json_object(content: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        body = json.loads(content or b"{}")
        if isinstance(body, dict):
            return body
    raise Refusal(HTTPStatus.BAD_REQUEST, "The request body is not a JSON object.")


class Tls:
    """A certificate that is read again when its files change."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._paths = (certificate, key)
        self._stamps = list(map(stamp, self._paths))
        self._failed_stamps = self._stamps
        self._context = load_pair(*self._paths)

    def wrap(self, sock: socket.socket) -> socket.socket:
        now = list(map(stamp, self._paths))
        if now != self._stamps:
            try:
                self._context = load_pair(*self._paths)
            except FreensError as error:  # so the next connection tries again
                if now != self._failed_stamps:
                    logger.error(
                        "%s The relay continues to use its previous TLS certificate.", error
                    )
                self._failed_stamps = now
            else:
                self._stamps = now
                logger.info("Reloaded the TLS certificate from %s.", self._paths[0])
        # The handshake comes with the first read, on the connection's own thread.
        return self._context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)


class _Request(server.HTTPRequest):
    def parse_request(self) -> None:
        try:
            super().parse_request()
        except (ValueError, LookupError, NameError):  # what cheroot lets out, on odd headers
            self.simple_response("400 Bad Request")

    def read_request_headers(self) -> bool:
        if not super().read_request_headers():  # type: ignore[no-untyped-call]
            return False
        # cheroot would read a chunk's size, or a body of negative length, without limit.
        if self.chunked_read or int(self.inheaders.get(b"Content-Length", 0)) < 0:
            self.simple_response("411 Length Required")
            return False
        return True

    def simple_response(self, status: Any, msg: Any = "") -> None:
        code = HTTPStatus(int(status[:3]))
        Refusal(code, f"HTTP {code.value} {code.phrase}.").log(STRANGER, self.conn.remote_addr)
        super().simple_response(status, msg)


class _Connection(server.HTTPConnection):
    RequestHandlerClass = _Request

    def __init__(self, owner: HttpServer, sock: socket.socket, makefile: Any) -> None:
        super().__init__(owner, owner.tls.wrap(sock) if owner.tls else sock, makefile)
