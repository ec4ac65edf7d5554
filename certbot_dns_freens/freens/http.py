"""One HTTPS request to the API, and the error for its failure. The key is sent from here alone."""

from __future__ import annotations

import json
import logging
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Callable, NamedTuple

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from .. import __version__
from .deadline import TICK_SECONDS, Deadline
from .errors import ApiError, KeyRejected, RateLimited, Transient, WebPage
from .settings import Settings

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 4
CONNECT_SECONDS = 3  # for each address, so that one that drops packets gives way to the next
MAX_RESPONSE_MIB = 16
MAX_RETRY_AFTER_SECONDS = 60
FIRST_GAP_SECONDS = 0.5
MAX_GAP_SECONDS = 2
NO_GAP_SECONDS = 0.05
MAX_ERROR_BYTES = 64 * 1024
MAX_QUOTED_CHARACTERS = 200
CHECK_URL = "Check the dns_freens_api_url setting and your proxy settings, or try again later."
RELAY_REALM = 'realm="freens-acme"'  # in WWW-Authenticate, when a relay refuses a secret
# Phrases, or a first word: an error may quote a record's name, which can hold any word.
RATE_LIMIT_WORDS = re.compile(
    r"^(rate.?limit|throttl)(?!\S*\.\w)|rate limit|too many (requests|calls)|slow down"
    r"|(is|was|being) throttled|слишком (много запросов|часто)",
    re.IGNORECASE,
)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


class BoundedSession(requests.Session):
    """A session that follows no redirect, and reads only so much of an answer."""

    def get_redirect_target(self, resp: requests.Response) -> None:
        """See no redirect. requests would read its whole body, and send our headers on."""

    def fetch(self, method: str, url: str, limit: int, **options: Any) -> Response | None:
        """Return the answer to one request, or None if its body is over `limit` bytes."""
        content = bytearray()
        with self.request(method, url, stream=True, **options) as answer:
            for chunk in answer.iter_content(16 * 1024):
                content += chunk
                if len(content) > limit:
                    return None
            return Response(answer.status_code, answer.headers, bytes(content))


class Throttle:
    """Spaces out the requests of all threads while the API is turning some away.

    A failure doubles the gap, and a success shortens it a little. Any transient failure counts,
    since rate limiters also answer with 500 or a closed connection.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gap = 0.0
        self._last_start = 0.0
        self._slowed_at = 0.0
        self._paused_until = 0.0

    def wait(self, deadline: Deadline) -> None:
        """Block until the next request may start."""
        while True:
            with self._lock:
                now = time.monotonic()
                delay = max(self._paused_until, self._last_start + self._gap) - now
                if delay <= 0:
                    self._last_start = now
                    return
            deadline.sleep(min(delay, TICK_SECONDS))

    def speed_up(self) -> None:
        with self._lock:
            self._gap = self._gap * 0.8 if self._gap > NO_GAP_SECONDS else 0

    def slow_down(self, request_started: float, retry_after: float) -> None:
        with self._lock:
            now = time.monotonic()
            if retry_after <= MAX_RETRY_AFTER_SECONDS:
                self._paused_until = max(self._paused_until, now + retry_after)
            if request_started > self._slowed_at:  # requests that fail together count once
                self._slowed_at = now
                self._gap = min(max(2 * self._gap, FIRST_GAP_SECONDS), MAX_GAP_SECONDS)


class HttpClient:
    """Sends the requests of any number of threads, at most four at once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._throttle = Throttle()
        self._session = BoundedSession()
        self._session.trust_env = False  # or it would send a login from ~/.netrc
        self._session.verify = settings.ca_bundle or True
        self._session.proxies = {"https": settings.proxy} if settings.proxy else {}
        self._session.headers["Accept"] = "application/json"
        self._session.headers["User-Agent"] = f"certbot-dns-freens/{__version__}"
        self._session.headers["X-API-Key"] = settings.api_key

    def close(self) -> None:
        """Close the idle connections. A later request opens a new one."""
        self._session.close()

    def get_json(
        self, deadline: Deadline, path: str, before_sending: Callable[[], None] = lambda: None
    ) -> Any:
        """Send a GET once, and return its parsed answer, or None if that is no JSON."""
        content = self.request(deadline, "GET", path, before_sending=before_sending)
        try:
            return json.loads(content)
        except RecursionError:
            return None
        except ValueError:
            if content.startswith((b"{", b"[")):
                problem = f"The FreeNS API's response to GET {path} was incomplete."
                raise Transient(problem, CHECK_URL) from None
            return None

    def request(
        self,
        deadline: Deadline,
        method: str,
        path: str,
        body: dict[str, Any] | None = None,
        before_sending: Callable[[], None] = lambda: None,
    ) -> bytes:
        """Send the request once, and return the body of a 2xx answer."""
        with self._slot(deadline):
            before_sending()
            started = time.monotonic()
            outcome = "interrupted"
            try:
                response = self._send(deadline, method, path, body)
                outcome = f"HTTP {response.status}, {len(response.content)} bytes"
                check_response(method, path, response, self.settings)
            except Transient as error:
                self._throttle.slow_down(started, error.retry_after)
                if error.status is None:
                    outcome = error.diagnosis.problem
                raise
            finally:
                subject = f" ({body['name']} {body['type']})" if body else ""
                took = 1000 * (time.monotonic() - started)
                logger.debug("API %s %s%s, %.0f ms: %s", method, path, subject, took, outcome)
            self._throttle.speed_up()
        return response.content

    @contextmanager
    def _slot(self, deadline: Deadline) -> Iterator[None]:
        # A waiter that times out loses its place in the queue, so this does not poll.
        while not self._slots.acquire(timeout=self._timeout(deadline)):
            pass
        try:
            self._throttle.wait(deadline)
            deadline.check()
            yield
        finally:
            self._slots.release()

    def _timeout(self, deadline: Deadline) -> float:
        deadline.check()
        return min(self.settings.http_timeout, max(deadline.seconds_left, TICK_SECONDS))

    def _send(
        self,
        deadline: Deadline,
        method: str,
        path: str,
        body: dict[str, Any] | None,
        *,
        is_patient: bool = False,
    ) -> Response:
        seconds = self._timeout(deadline)
        connect_seconds = seconds if is_patient else min(CONNECT_SECONDS, seconds / 2)
        started = time.monotonic()
        try:
            return self._exchange(method, path, body, (connect_seconds, seconds))
        except (OSError, ValueError) as error:
            waited = time.monotonic() - started
            is_connected = not isinstance(error, requests.ConnectTimeout)
            if not (is_connected and isinstance(_root_cause(error), socket.timeout)):
                raise _connection_error(error, self.settings) from None
        if waited < seconds and not is_patient:
            # The limit on connecting also covers a proxy's tunnel and the TLS handshake. Only
            # they can have timed out this soon, so the request has not been sent.
            return self._send(deadline, method, path, body, is_patient=True)
        problem = f"The FreeNS API did not answer {method} {path} within {waited:.0f} s."
        option = self.settings.option("http_timeout")
        raise Transient(problem, f"Try again later, or raise the HTTP timeout with {option}.")

    def _exchange(
        self, method: str, path: str, body: dict[str, Any] | None, timeouts: tuple[float, float]
    ) -> Response:
        url = self.settings.api_url + path
        response = self._session.fetch(
            method, url, MAX_RESPONSE_MIB * 1024**2, json=body, timeout=timeouts
        )
        if response is None:
            raise ApiError(
                f"The FreeNS API's response to {method} {path} is over the limit of "
                f"{MAX_RESPONSE_MIB} MiB.",
                CHECK_URL,
            )
        return response


def check_response(method: str, path: str, response: Response, settings: Settings) -> None:
    """Raise the error that a response stands for, unless it is the API's own success."""
    status, headers, content = response
    call = f"{method} {path}"
    is_markup = content.lstrip().startswith(b"<")
    if 200 <= status < 300:
        if is_markup and method != "GET":
            raise _web_page(call, status)
        return
    text = ""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(json.loads(content[:MAX_ERROR_BYTES])["error"])
    detail = f"HTTP {status}: {_quote(text, settings)}" if text else f"HTTP {status}"
    problem = f"The FreeNS API answered {call} with {detail}."
    if status < 400:
        raise ApiError(problem, f"Redirects are not followed. {CHECK_URL}", status)
    is_outage = status >= 500 or status == 408
    is_limited = status in (420, 429) or "Retry-After" in headers or RATE_LIMIT_WORDS.search(text)
    if is_outage or is_limited:
        error = (Transient if is_outage else RateLimited)(problem, "Try again later.", status)
        with suppress(InvalidHeader, ValueError, OverflowError):
            error.retry_after = Retry().parse_retry_after(headers.get("Retry-After", "0"))
        raise error
    if is_markup or ("html" in headers.get("Content-Type", "") and not text):
        raise _web_page(call, status)
    if RELAY_REALM in headers.get("WWW-Authenticate", ""):
        problem = f"The relay refused this host's secret ({detail})."
        raise KeyRejected(problem, key_remedy(settings), status)
    if status == 401 or (status == 403 and method == "GET"):
        raise KeyRejected(f"FreeNS rejected the API key ({detail}).", key_remedy(settings), status)
    raise ApiError(
        problem, "Check the zone in your FreeNS account and the dns_freens_api_url setting.", status
    )


def key_remedy(settings: Settings) -> str:
    remedy = "Check that the configured API key matches the key in your FreeNS account."
    if settings.api_url != Settings.api_url:
        remedy += " If you use a relay, the API key must be this host's secret for the relay."
    source = settings.key_source.removeprefix("The content of ")
    remedy += f" The API key was read from {source}."
    if re.fullmatch(r"[.~]*/[\w./-]+", settings.api_key):
        remedy += " The value looks like the path of a file, not like an API key."
    return remedy


def _connection_error(error: BaseException, settings: Settings) -> ApiError:
    """Return the error for a request that got no response."""
    check_settings = (
        "Check the dns_freens_api_url setting and the environment variables HTTPS_PROXY and "
        "REQUESTS_CA_BUNDLE."
    )
    cause = _root_cause(error)
    problem = f"Cannot reach {settings.api_url}: {_quote(str(cause), settings)}."
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ApiError(
            problem,
            "Check this host's clock. If the server or a proxy uses a private CA, set "
            "REQUESTS_CA_BUNDLE to the path of that CA's certificate.",
        )
    if isinstance(error, ValueError):  # its text may quote the proxy's URL, password and all
        return ApiError(f"Cannot reach {settings.api_url}: {type(error).__name__}.", check_settings)
    if not isinstance(error, requests.RequestException):
        return ApiError(problem, check_settings)
    return Transient(problem, "Check the network and your proxy settings, or try again later.")


def _root_cause(error: BaseException) -> BaseException:
    while error.__context__ and not isinstance(error, (ssl.SSLError, socket.timeout)):
        error = error.__context__
    return error


def _web_page(call: str, status: int) -> WebPage:
    return WebPage(
        f"The FreeNS API request {call} returned a web page (HTTP {status}), not an API response.",
        f"A firewall or a proxy may have intercepted the request. {CHECK_URL}",
    )


def _quote(text: str, settings: Settings) -> str:
    # Redact first: a cut could leave part of the key unrecognised.
    return settings.redact(text)[:MAX_QUOTED_CHARACTERS].rstrip(".")
