"""Send single HTTPS requests to the FreeNS API, and convert failures into exceptions.

This is the only module that sends the API key. Retries are implemented in `api.py`.
"""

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
from .errors import (
    FOR_THE_RELAYS_OWNER,
    NEEDS_RELAY_ADMIN,
    ApiError,
    KeyRejected,
    RateLimited,
    Transient,
    WebPage,
)
from .settings import Settings

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 4
# The connect timeout applies to each IP address. It is short, so that the next address is tried
# soon if one address drops packets.
CONNECT_SECONDS = 3
MAX_RESPONSE_MIB = 16
MAX_RETRY_AFTER_SECONDS = 60
FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 2
MIN_DELAY_SECONDS = 0.05
MAX_ERROR_BYTES = 64 * 1024
MAX_QUOTED_CHARACTERS = 200  # Keep a relay's error messages this short, or they will be cut off.
API_URL = "the API URL (dns_freens_api_url or FREENS_API_URL)"
CHECK_URL = f"Check your proxy settings and {API_URL}, or try again later."
# A relay puts this in the WWW-Authenticate header when it rejects a host's secret.
RELAY_REALM = 'realm="freens-acme"'
# Match only whole phrases or the first word of the error text. The text may quote a record name
# such as throttle.example.com, which must not count as rate limiting.
RATE_LIMIT_PATTERN = re.compile(
    r"^(rate.?limit|throttl)(?!\S*\.\w)|rate limit|too many (requests|calls)|slow down"
    r"|(is|was|being) throttled|слишком (много запросов|часто)",
    re.IGNORECASE,
)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


class BoundedSession(requests.Session):
    """A requests session that does not follow redirects and limits the size of responses."""

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Return None, so that the requests library never follows a redirect.

        Without this override, the library would read the whole body of a redirect response, and
        would send the API key header to the new location.
        """

    def fetch(self, method: str, url: str, limit: int, **options: Any) -> Response | None:
        """Send a request and return the response, or None if the body exceeds `limit` bytes."""
        content = bytearray()
        with self.request(method, url, stream=True, **options) as answer:
            for chunk in answer.iter_content(16 * 1024):
                content += chunk
                if len(content) > limit:
                    return None
            return Response(answer.status_code, answer.headers, bytes(content))


class Throttle:
    """Adds a delay between API requests while requests are failing. All threads share the delay.

    Each failure doubles the delay, and each success shortens it a little.

    Any temporary failure increases the delay, not only HTTP 429. The reason is that some rate
    limiters respond with HTTP 500 or close the connection.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._delay = 0.0
        self._last_start = 0.0
        self._slowed_at = 0.0
        self._paused_until = 0.0

    def wait(self, deadline: Deadline) -> None:
        """Block until the next request may start."""
        while True:
            with self._lock:
                now = time.monotonic()
                remaining = max(self._paused_until, self._last_start + self._delay) - now
                if remaining <= 0:
                    self._last_start = now
                    return
            deadline.sleep(min(remaining, TICK_SECONDS))

    def speed_up(self) -> None:
        with self._lock:
            self._delay = self._delay * 0.8 if self._delay > MIN_DELAY_SECONDS else 0

    def slow_down(self, request_started: float, retry_after: float) -> None:
        with self._lock:
            now = time.monotonic()
            if retry_after <= MAX_RETRY_AFTER_SECONDS:
                self._paused_until = max(self._paused_until, now + retry_after)
            # Requests that fail at the same time count as one failure.
            if request_started > self._slowed_at:
                self._slowed_at = now
                self._delay = min(max(2 * self._delay, FIRST_DELAY_SECONDS), MAX_DELAY_SECONDS)


class HttpClient:
    """A thread-safe HTTP client for the FreeNS API that sends at most four requests at once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._throttle = Throttle()
        self._session = BoundedSession()
        self._session.trust_env = False  # Otherwise requests would send a login from ~/.netrc.
        self._session.verify = settings.ca_bundle or True
        self._session.proxies = {"https": settings.proxy} if settings.proxy else {}
        self._session.headers["Accept"] = "application/json"
        self._session.headers["User-Agent"] = f"certbot-dns-freens/{__version__}"
        self._session.headers["X-API-Key"] = settings.api_key

    def close(self) -> None:
        """Close the idle connections. The client stays usable and reconnects when needed."""
        self._session.close()

    def get_json(
        self, deadline: Deadline, path: str, before_sending: Callable[[], None] = lambda: None
    ) -> Any:
        """Send one GET request and return the parsed JSON, or None if the body is not JSON."""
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
        """Send one request and return the response body. Raise ApiError unless the status is 2xx.

        `before_sending` is called after any throttling delay, just before the request is sent.
        """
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
                milliseconds = 1000 * (time.monotonic() - started)
                logger.debug(
                    "API %s %s%s, %.0f ms: %s", method, path, subject, milliseconds, outcome
                )
            self._throttle.speed_up()
        return response.content

    @contextmanager
    def _slot(self, deadline: Deadline) -> Iterator[None]:
        # A thread that times out here goes to the back of the queue, so use one long timeout
        # instead of polling.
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
        use_full_timeout: bool = False,
    ) -> Response:
        """Send a request and return the response, whatever its HTTP status.

        The first attempt uses a short connect timeout, to skip an unreachable IP address quickly.
        However, that timeout can be too short for a slow TLS or proxy handshake. If a handshake
        times out, this method tries once more with `use_full_timeout=True`.
        """
        seconds = self._timeout(deadline)
        connect_seconds = seconds if use_full_timeout else min(CONNECT_SECONDS, seconds / 2)
        started = time.monotonic()
        try:
            return self._exchange(method, path, body, (connect_seconds, seconds))
        except (OSError, ValueError) as error:
            waited = time.monotonic() - started
            is_connected = not isinstance(error, requests.ConnectTimeout)
            if not (is_connected and isinstance(_root_cause(error), socket.timeout)):
                raise _connection_error(error, self.settings) from None
        if waited < seconds and not use_full_timeout:
            # The connect timeout also covers the proxy tunnel and the TLS handshake. Only those
            # steps can time out this early, so the request has not been sent and is safe to repeat.
            return self._send(deadline, method, path, body, use_full_timeout=True)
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
    """Raise the appropriate ApiError unless `response` is a successful response from the API."""
    status, headers, content = response
    call = f"{method} {path}"
    is_markup = content.lstrip().startswith(b"<")
    if 200 <= status < 300:
        if is_markup and method != "GET":
            raise _web_page_error(call, status)
        return
    text = ""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(json.loads(content[:MAX_ERROR_BYTES])["error"])
    text = text.replace(FOR_THE_RELAYS_OWNER, NEEDS_RELAY_ADMIN)
    detail = f"HTTP {status}: {_quote(text, settings)}" if text else f"HTTP {status}"
    # Keep the full stop right after the detail. NEEDS_RELAY_ADMIN is matched with that stop.
    problem = f"{_server_name(settings)} answered {call} with {detail}."
    if status < 400:
        raise ApiError(problem, f"Redirects are not followed. {CHECK_URL}", status)
    is_outage = status >= 500 or status == 408
    is_limited = status in (420, 429) or "Retry-After" in headers or RATE_LIMIT_PATTERN.search(text)
    if is_outage or is_limited:
        remedy = "" if NEEDS_RELAY_ADMIN in text else "Try again later."
        error = (Transient if is_outage else RateLimited)(problem, remedy, status)
        with suppress(InvalidHeader, ValueError, OverflowError):
            error.retry_after = Retry().parse_retry_after(headers.get("Retry-After", "0"))
        raise error
    if is_markup or ("html" in headers.get("Content-Type", "") and not text):
        raise _web_page_error(call, status)
    if RELAY_REALM in headers.get("WWW-Authenticate", ""):
        problem = f"The relay refused this host's secret ({detail})."
        raise KeyRejected(problem, key_remedy(settings), status)
    if status == 401 or (status == 403 and method == "GET"):
        raise KeyRejected(f"FreeNS rejected the API key ({detail}).", key_remedy(settings), status)
    if status == 403 and text and settings.api_url != Settings.api_url:
        # This is usually a relay's refusal, so advice about the zone or URL would be misleading.
        raise ApiError(problem, "", status)
    raise ApiError(problem, f"Check your FreeNS zone and {API_URL}.", status)


def _server_name(settings: Settings) -> str:
    # Another URL is usually a relay, whose own errors must not be attributed to FreeNS.
    if settings.api_url == Settings.api_url:
        return "The FreeNS API"
    return f"The API at {settings.api_url}"


def key_remedy(settings: Settings) -> str:
    """Return the advice for a rejected API key. The advice says where the key is configured."""
    remedy = "Check that the configured API key matches the key in your FreeNS account."
    if settings.api_url != Settings.api_url:
        remedy = (
            "If you use a relay, set the API key to the secret that `freens-acme grant` or "
            "`freens-acme rotate` printed for this host. If you use FreeNS directly, copy the "
            "key from your FreeNS account."
        )
    source = settings.key_source.removeprefix("The content of ")
    remedy += f" The API key was read from {source}."
    if re.fullmatch(r"[.~]*/[\w./-]+", settings.api_key):
        remedy += " The value looks like the path of a file, not like an API key."
    return remedy


def _connection_error(error: BaseException, settings: Settings) -> ApiError:
    """Convert an exception from a request that got no response into an ApiError."""
    check_settings = (
        f"Check {API_URL}. Also check the environment variables HTTPS_PROXY and REQUESTS_CA_BUNDLE."
    )
    cause = _root_cause(error)
    problem = f"Cannot reach {settings.api_url}: {_quote(str(cause), settings)}."
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ApiError(
            problem,
            "Check this host's clock. If the server or a proxy uses a private CA, set "
            "REQUESTS_CA_BUNDLE to the path of that CA's certificate.",
        )
    # The text of a ValueError may include the proxy URL with its password, so do not show it.
    if isinstance(error, ValueError):
        problem = (
            f"The request to {settings.api_url} failed with {type(error).__name__}. A connection "
            "setting or the server's response is invalid."
        )
        return ApiError(problem, check_settings)
    if not isinstance(error, requests.RequestException):
        return ApiError(problem, check_settings)
    return Transient(problem, "Check the network and your proxy settings, or try again later.")


def _root_cause(error: BaseException) -> BaseException:
    while error.__context__ and not isinstance(error, (ssl.SSLError, socket.timeout)):
        error = error.__context__
    return error


def _web_page_error(call: str, status: int) -> WebPage:
    return WebPage(
        f"The FreeNS API request {call} returned a web page (HTTP {status}), not an API response.",
        f"A firewall or a proxy may have intercepted the request. {CHECK_URL}",
    )


def _quote(text: str, settings: Settings) -> str:
    # Redact before truncating. A truncated API key would not be recognized, and would be printed.
    return settings.redact(text, "[hidden]")[:MAX_QUOTED_CHARACTERS].rstrip(".")
