"""The WSGI application: who is asking, and in which of the two HTTP protocols."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Callable

from . import httpreq, rest
from .decision import STRANGER, Refusal, Relay
from .grants import Grant
from .peers import Peers


class Application:
    def __init__(self, relay: Relay, peers: Peers) -> None:
        self._relay = relay
        self._peers = peers

    def __call__(self, environ: dict[str, Any], start: Callable[..., object]) -> Iterable[bytes]:
        method, path, peer = (environ[k] for k in ("REQUEST_METHOD", "PATH_INFO", "REMOTE_ADDR"))
        content = environ["wsgi.input"].read()  # the server has seen to its size
        headers = [("Content-Type", "application/json")]
        host, status = STRANGER, HTTPStatus.OK
        try:
            if path == "/healthz":
                reply = {"status": "ok"}
            elif path in httpreq.PATHS or path.startswith(rest.PREFIX):
                is_rest = path.startswith(rest.PREFIX)
                grant = self._by_key(environ) if is_rest else self._by_password(environ)
                host, answer = grant.host, rest.answer if is_rest else httpreq.answer
                body = _object(content)
                with self._peers.working():
                    reply = self._relay.serve(
                        grant, peer, lambda visit: answer(visit, method, path, body)
                    )
            else:
                raise Refusal(HTTPStatus.NOT_FOUND, "There is no such endpoint.")
        except Exception as error:  # noqa: BLE001 (no traceback may reach a log or a reply)
            refusal = Refusal.of(error)
            refusal.log(host, peer)
            status, reply = refusal.status, {"error": refusal.reason}
        if status == HTTPStatus.UNAUTHORIZED and path in httpreq.PATHS:
            headers.append(("WWW-Authenticate", 'Basic realm="freens-acme"'))
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            headers.append(("Retry-After", "2"))
        text = json.dumps(reply).encode()
        start(f"{status.value} {status.phrase}", [*headers, ("Content-Length", str(len(text)))])
        return [] if method == "HEAD" else [text]

    def _by_key(self, environ: dict[str, Any]) -> Grant:
        secret = environ.get("HTTP_X_API_KEY", "").encode("latin-1")
        if grant := self._relay.hosts.current().holder_of(secret):
            return grant
        raise Refusal(HTTPStatus.UNAUTHORIZED, "The relay knows no such secret.")

    def _by_password(self, environ: dict[str, Any]) -> Grant:
        scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        roster, user = self._relay.hosts.current(), ""
        with suppress(ValueError):
            name, _, secret = base64.b64decode(token).partition(b":")
            grant, user = roster.holder_of(secret), name.decode().lower().removesuffix(".")
            if scheme.lower() == "basic" and grant and grant.host == user:
                return grant
        # An unknown user is not logged: it may be a secret, in the wrong field.
        detail = f"The user was {user}." if user in roster.grants else ""
        raise Refusal(HTTPStatus.UNAUTHORIZED, "The user or the secret is wrong.", detail=detail)


def _object(content: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(content or b"{}"), dict):
            return body
    raise Refusal(HTTPStatus.BAD_REQUEST, "The body is not a JSON object.")
