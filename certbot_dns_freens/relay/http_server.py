"""HTTP and HTTPS, from cheroot. The only file that needs the `relay` extra."""

from __future__ import annotations

import logging
import socket
from http import HTTPStatus
from pathlib import Path
from typing import Any

from cheroot import server, wsgi

from ..certificate import load_pair
from ..files import stamp
from ..freens.errors import FreensError
from ..freens.names import Endpoint
from .refusals import STRANGER, Refusal
from .sockets import IDLE_SECONDS, MAX_CONNECTIONS, Peers
from .web import Application

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 1024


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
                    logger.error("%s The old certificate stays in use.", error)
                self._failed_stamps = now
            else:
                self._stamps = now
                logger.info("Read %s again", self._paths[0])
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


class HttpServer(wsgi.Server):
    """Serves each connection on a thread of its own.

    cheroot's own pool has a fixed size, and its own TLS shakes hands on the accepting thread.
    Either would let a few silent peers block everyone.
    """

    ConnectionClass = _Connection
    max_request_header_size = max_request_body_size = MAX_BODY_BYTES
    keep_alive_conn_limit = MAX_CONNECTIONS

    def __init__(
        self, at: Endpoint, application: Application, peers: Peers, tls: Tls | None
    ) -> None:
        super().__init__(
            tuple(at),
            application,
            numthreads=1,
            server_name="freens-acme",
            request_queue_size=MAX_CONNECTIONS,
            timeout=2 * IDLE_SECONDS,
        )
        self.tls = tls
        self._peers = peers
        self.prepare()

    def process_conn(self, conn: Any) -> None:
        def serve() -> None:
            try:
                while conn.communicate():
                    self._peers.rest()
            finally:
                conn.close()

        self._peers.admit(conn.socket, conn.remote_addr, serve)

    def error_log(self, msg: Any = "", level: int = 0, traceback: bool = False) -> None:
        """Log nothing: these messages are about broken connections, and may quote the peer."""
