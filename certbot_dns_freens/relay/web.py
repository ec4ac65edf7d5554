"""The relay's HTTP server, which offers a subset of the FreeNS API and lego's httpreq protocol.

This is the only module that imports cheroot, an optional dependency from the `relay` extra.
"""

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
from ..freens.errors import FOR_THE_RELAYS_OWNER, NEEDS_RELAY_ADMIN, FreensError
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
from ..key_pair import load_key_pair
from .decision import Change
from .permissions import Grant
from .refusals import SECRET_EXPIRED, UNKNOWN_HOST, Refusal
from .relay import Caller, HostRequest, Relay
from .sockets import IDLE_SECONDS, MAX_CONNECTIONS, ConnectionTracker

logger = logging.getLogger(__name__)

API_PREFIX = "/api/v1/"
API_ROUTE = re.compile(rf"{API_PREFIX}domains(?:/([0-9]{{1,20}})/records(?:/([0-9]{{1,20}}))?)?")
HTTPREQ_PATHS = ("/present", "/cleanup")
MAX_BODY_BYTES = 16 * 1024
UNKNOWN_PATH = "The relay has no endpoint at this URL path."

Json = dict[str, Any]


class HttpServer(wsgi.Server):
    """An HTTP server that handles each connection in its own thread.

    By default, cheroot uses a thread pool of a fixed size, and does every TLS handshake in the one
    thread that accepts connections. Both defaults let a few idle clients block all other clients,
    so this class replaces them.
    """

    max_request_header_size = max_request_body_size = MAX_BODY_BYTES
    keep_alive_conn_limit = MAX_CONNECTIONS

    def __init__(
        self, at: Endpoint, relay: Relay, tracker: ConnectionTracker, tls: Tls | None
    ) -> None:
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
        self._tracker = tracker
        self.prepare()

    def process_conn(self, conn: Any) -> None:
        def serve() -> None:
            with closing(conn):
                while conn.communicate():
                    self._tracker.reset_idle_timer()

        self._tracker.admit(conn.socket, conn.remote_addr, serve)

    def error_log(self, msg: Any = "", level: int = 0, traceback: bool = False) -> None:
        """Discard cheroot's messages about broken connections. They might contain client data."""

    def _application(self, environ: Json, start: Callable[..., object]) -> Iterable[bytes]:
        content = environ["wsgi.input"].read()  # cheroot has already enforced the size limit.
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
        host = UNKNOWN_HOST
        try:
            if path.startswith(API_PREFIX):
                answer = _answer_api
                secret = environ.get("HTTP_X_API_KEY", "")
                grant = self._relay.hosts.current().find_by_secret(secret)
                if grant is None:
                    raise Refusal(
                        HTTPStatus.UNAUTHORIZED,
                        "The secret does not belong to any host of this relay.",
                    )
            elif path in HTTPREQ_PATHS:
                answer = _answer_httpreq
                user, secret = _basic_login(environ.get("HTTP_AUTHORIZATION", ""))
                grants = self._relay.hosts.current()
                # Do not log an unknown user name, because it may be a secret that was sent in the
                # wrong field.
                host = user if user in grants.by_host else UNKNOWN_HOST
                grant = grants.find_by_secret(secret)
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
                raise Refusal(HTTPStatus.UNAUTHORIZED, SECRET_EXPIRED)
            body = _json_object(content)
            with (
                self._tracker.working() as has_disconnected,
                self._relay.serve(Caller(host, secret, peer, has_disconnected)) as request,
            ):
                return HTTPStatus.OK, answer(request, environ["REQUEST_METHOD"], path, body)
        except Exception as error:  # noqa: BLE001 (a traceback could leak a secret)
            refusal = self._relay.refuse(error, host, peer)
            reason = refusal.reason.replace(NEEDS_RELAY_ADMIN, FOR_THE_RELAYS_OWNER)
            return refusal.status, {"error": reason}


def _answer_httpreq(request: HostRequest, method: str, path: str, body: Json) -> Json:
    """Handle a request in lego's httpreq protocol, in the default mode or in RAW mode.

    Traefik, Caddy and acme.sh use the same protocol.
    """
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
        # An error reply must not contain the TXT value, because acme.sh treats any reply that
        # contains the value as success.
        reason = (
            "The request body must contain either the fields fqdn and value, or the fields domain "
            "and keyAuth. The domain name must be valid."
        )
        raise Refusal(HTTPStatus.BAD_REQUEST, reason) from None
    request.apply([Change(path == "/present", name, value)])
    return {"fqdn": fields.get("fqdn", f"{show(name)}."), "value": value}


def _answer_api(request: HostRequest, method: str, path: str, body: Json) -> Json:
    """Handle a request in the format of the FreeNS API.

    The client can see and change only the records for the domain names that it is allowed to use.
    """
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
    targets = {show(chain[-1]) for chain in grant.chains if chain[-1].is_subdomain(zone.name)}
    return {
        "id": zone.id,
        "name": show(zone.name),
        "is_active": zone.active,
        # The real FreeNS API does not have these two fields. `check` and `status` use them to
        # detect that a name has not been granted.
        "relay_grants": sorted(targets),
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
    """Return the user name and password from a Basic `Authorization` header.

    Return two empty strings if the header is missing or invalid.
    """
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
    """The relay's TLS certificate and private key, which are reloaded when their files change."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._paths = (certificate, key)
        self._stamps = list(map(stamp, self._paths))
        self._failed_stamps = self._stamps
        self._context = load_key_pair(*self._paths)

    def wrap(self, sock: socket.socket) -> socket.socket:
        now = list(map(stamp, self._paths))
        if now != self._stamps:
            try:
                self._context = load_key_pair(*self._paths)
            # `_stamps` stays unchanged, so the next connection tries to load the files again.
            except FreensError as error:
                if now != self._failed_stamps:
                    logger.error(
                        "%s The relay continues to use its previous TLS certificate.", error
                    )
                self._failed_stamps = now
            else:
                self._stamps = now
                logger.info("Reloaded the TLS certificate from %s.", self._paths[0])
        # Delay the handshake until the first read, which runs in the connection's own thread.
        return self._context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)


class _Request(server.HTTPRequest):
    def parse_request(self) -> None:
        try:
            super().parse_request()
        # cheroot raises these exceptions for some malformed headers.
        except (ValueError, LookupError, NameError):
            self.simple_response("400 Bad Request")

    def read_request_headers(self) -> bool:
        if not super().read_request_headers():  # type: ignore[no-untyped-call]
            return False
        # cheroot has no size limit when it reads a chunk's size line, or a body with a negative
        # Content-Length.
        if self.chunked_read or int(self.inheaders.get(b"Content-Length", 0)) < 0:
            self.simple_response("411 Length Required")
            return False
        return True

    def simple_response(self, status: Any, msg: Any = "") -> None:
        code = HTTPStatus(int(status[:3]))
        Refusal(code, f"HTTP {code.value} {code.phrase}.").log(UNKNOWN_HOST, self.conn.remote_addr)
        super().simple_response(status, msg)


class _Connection(server.HTTPConnection):
    RequestHandlerClass = _Request

    def __init__(self, owner: HttpServer, sock: socket.socket, makefile: Any) -> None:
        super().__init__(owner, owner.tls.wrap(sock) if owner.tls else sock, makefile)
