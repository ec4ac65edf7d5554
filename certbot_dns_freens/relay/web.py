"""The WSGI application: who is asking, and in which of the two HTTP protocols."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Callable

from . import httpreq, rest
from .caller import Caller
from .grants import Grant
from .peers import Peers
from .refusals import OVERLAP_ENDED, STRANGER, Refusal
from .relay import Relay

Environ = dict[str, Any]
Reply = tuple[HTTPStatus, dict[str, Any]]


class Application:
    def __init__(self, relay: Relay, peers: Peers) -> None:
        self._relay = relay
        self._peers = peers

    def __call__(self, environ: Environ, start: Callable[..., object]) -> Iterable[bytes]:
        content = environ["wsgi.input"].read()  # the server has seen to its size
        path = environ["PATH_INFO"]
        status, reply = self._health() if path == "/healthz" else self._answer(environ, content)
        text = json.dumps(reply).encode()
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(text)))]
        if status == HTTPStatus.UNAUTHORIZED and path in httpreq.PATHS:
            headers.append(("WWW-Authenticate", 'Basic realm="freens-acme"'))
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            headers.append(("Retry-After", "2"))
        start(f"{status.value} {status.phrase}", headers)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [text]

    def _health(self) -> Reply:
        if troubles := self._relay.troubles():
            return HTTPStatus.SERVICE_UNAVAILABLE, {
                "status": "failure",
                "error": " ".join(troubles),
            }
        return HTTPStatus.OK, {"status": "ok"}

    def _answer(self, environ: Environ, content: bytes) -> Reply:
        method = environ["REQUEST_METHOD"]
        path = environ["PATH_INFO"]
        peer = environ["REMOTE_ADDR"]
        host = STRANGER
        try:
            if path.startswith(rest.PREFIX):
                answer = rest.answer
                grant, secret = self._by_key(environ)
            elif path in httpreq.PATHS:
                answer = httpreq.answer
                grant, secret = self._by_password(environ)
            else:
                raise Refusal(HTTPStatus.NOT_FOUND, "There is no such endpoint.")
            host = grant.host
            if secret not in grant.secrets:
                raise Refusal(HTTPStatus.UNAUTHORIZED, OVERLAP_ENDED)
            body = _object(content)
            with self._peers.working() as has_hung_up:
                caller = Caller(host, secret, peer, has_hung_up)
                reply = self._relay.serve(caller, lambda each: answer(each, method, path, body))
        except Exception as error:  # noqa: BLE001 (no traceback may reach a log or a reply)
            if isinstance(error, _WrongPassword):
                host = error.host
            refusal = self._relay.refuse(error, host, peer)
            return refusal.status, {"error": refusal.reason}
        return HTTPStatus.OK, reply

    def _by_key(self, environ: Environ) -> tuple[Grant, str]:
        secret = environ.get("HTTP_X_API_KEY", "")
        if grant := self._relay.hosts.find(lambda grants: grants.holder_of(secret)):
            return grant, secret
        raise Refusal(HTTPStatus.UNAUTHORIZED, "The relay knows no such secret.")

    def _by_password(self, environ: Environ) -> tuple[Grant, str]:
        scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        login = ""
        with suppress(ValueError):
            login = base64.b64decode(token).decode()
        user, _, secret = login.partition(":")
        user = user.lower().removesuffix(".")
        grant = self._relay.hosts.find(lambda grants: grants.holder_of(secret))
        if scheme.lower() == "basic" and grant and grant.host == user:
            return grant, secret
        # An unknown user is not logged: it may be a secret, in the wrong field.
        raise _WrongPassword(user if user in self._relay.hosts.grants.by_host else STRANGER)


class _WrongPassword(Refusal):
    def __init__(self, host: str) -> None:
        super().__init__(HTTPStatus.UNAUTHORIZED, "The user or the secret is wrong.")
        self.host = host


def _object(content: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        body = json.loads(content or b"{}")
        if isinstance(body, dict):
            return body
    raise Refusal(HTTPStatus.BAD_REQUEST, "The body is not a JSON object.")
