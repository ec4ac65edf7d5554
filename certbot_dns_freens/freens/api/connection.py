"""One kept-alive HTTPS connection, which another thread can abort."""

from __future__ import annotations

import json
import socket
from contextlib import suppress
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from ... import __version__
from ..errors import ApiError, Transient
from ..settings import Settings
from .responses import CHECK_URL, Response

CONNECT_SECONDS = 3  # for each address, so that one that swallows packets gives way to the next
MAX_RESPONSE_BYTES = 16 * 1024 * 1024


class Connection(HTTPAdapter):
    """The key leaves from here alone.

    There is no `requests.Session`, which would send the key after a redirect, send a login from
    ~/.netrc, and search the environment at every call.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.is_aborted = False
        self._settings = settings
        self._socket: socket.socket | None = None

    def exchange(self, method: str, path: str, body: dict[str, Any] | None) -> Response:
        settings = self._settings
        answer = self.send(
            self._request(method, path, body),
            stream=True,
            timeout=(min(CONNECT_SECONDS, settings.http_timeout / 2), settings.http_timeout),
            verify=settings.ca_bundle or True,
            proxies={"https": settings.proxy} if settings.proxy else {},
        )
        with answer:
            content = _read(answer, method, path)
        return Response(answer.status_code, answer.headers, content)

    def abort(self) -> None:
        self.is_aborted = True
        if self._socket:
            hang_up(self._socket)

    def cert_verify(self, conn: Any, *arguments: Any) -> None:
        """Learn of each socket, since requests has no way to abort a call.

        This is the one hook that is handed urllib3's pool, in every version and through any proxy.
        """
        super().cert_verify(conn, *arguments)  # type: ignore[no-untyped-call]
        usual_class = type(conn).ConnectionCls
        if conn.ConnectionCls is not usual_class:
            return

        def connect(connection: Any) -> None:
            usual_class.connect(connection)
            self._socket = connection.sock
            if self.is_aborted:  # while it was connecting: the request must not go out now
                self.abort()

        conn.ConnectionCls = type(usual_class.__name__, (usual_class,), {"connect": connect})

    def _request(
        self, method: str, path: str, body: dict[str, Any] | None
    ) -> requests.PreparedRequest:
        headers = {
            "Accept": "application/json",
            "Accept-Encoding": "gzip",
            "User-Agent": f"certbot-dns-freens/{__version__}",
            "X-API-Key": self._settings.api_key,
        }
        request = requests.PreparedRequest()
        request.method = method
        request.url = self._settings.api_url + path
        if body is not None:
            request.body = json.dumps(body).encode()
            headers["Content-Type"] = "application/json"
        request.prepare_headers(headers)
        request.prepare_content_length(request.body)
        return request


def hang_up(sock: socket.socket) -> None:
    # Not the socket's own method, which for TLS would take its state from under the reader.
    with suppress(OSError, TypeError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _read(answer: requests.Response, method: str, path: str) -> bytes:
    content = bytearray()
    for chunk in answer.iter_content(16 * 1024):
        content += chunk
        if len(content) > MAX_RESPONSE_BYTES:
            limit = f"{MAX_RESPONSE_BYTES // 1024**2} MiB"
            problem = f"The answer to {method} {path} is over the limit of {limit}."
            raise ApiError(problem, CHECK_URL)
    # urllib3 1 does not notice an early end, and with no stated length nothing does.
    is_unsized = method == "GET" and "Content-Length" not in answer.headers
    is_unclosed = content.startswith(b"{") and not content[-99:].rstrip().endswith(b"}")
    if answer.raw.length_remaining or (is_unsized and is_unclosed):
        raise Transient(f"The answer to {method} {path} was cut short.", CHECK_URL)
    return bytes(content)
