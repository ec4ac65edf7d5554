"""One HTTPS request to the API. The key is sent from here alone."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import requests

from .. import __version__
from .deadline import TICK_SECONDS, Deadline
from .errors import ApiError, Transient
from .responses import CHECK_URL, Response, check_response, connection_error
from .settings import Settings

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 4
CONNECT_SECONDS = 3  # for each address, so that one that drops packets gives way to the next
MAX_RESPONSE_BYTES = 16 * 1024 * 1024
MAX_RETRY_AFTER_SECONDS = 60
FIRST_GAP_SECONDS = 0.5
MAX_GAP_SECONDS = 2
NO_GAP_SECONDS = 0.05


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
        self._session = requests.Session()
        self._session.trust_env = False  # or it would send a login from ~/.netrc
        self._session.verify = settings.ca_bundle or True
        self._session.proxies = {"https": settings.proxy} if settings.proxy else {}
        self._session.headers["Accept"] = "application/json"
        self._session.headers["User-Agent"] = f"certbot-dns-freens/{__version__}"
        self._session.headers["X-API-Key"] = settings.api_key

    def close(self) -> None:
        """Close the idle connections. A later request opens a new one."""
        self._session.close()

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
        self, deadline: Deadline, method: str, path: str, body: dict[str, Any] | None
    ) -> Response:
        seconds = self._timeout(deadline)
        try:
            with self._session.request(
                method,
                self.settings.api_url + path,
                json=body,
                timeout=(min(CONNECT_SECONDS, seconds / 2), seconds),
                allow_redirects=False,  # requests would send the key on to the new host
                stream=True,
            ) as answer:
                return Response(answer.status_code, answer.headers, _read(answer, method, path))
        except requests.ReadTimeout:
            problem = f"The FreeNS API did not answer {method} {path} within {seconds:.0f} s."
            raise Transient(problem, "Try again later, or raise http_timeout.") from None
        except (OSError, ValueError) as error:
            raise connection_error(error, self.settings) from None


def _read(answer: requests.Response, method: str, path: str) -> bytes:
    content = bytearray()
    for chunk in answer.iter_content(16 * 1024):
        content += chunk
        if len(content) > MAX_RESPONSE_BYTES:
            limit = f"{MAX_RESPONSE_BYTES // 1024**2} MiB"
            problem = f"The answer to {method} {path} is over the limit of {limit}."
            raise ApiError(problem, CHECK_URL)
    return bytes(content)
