"""One API call, with its time limit and its retries.

urllib3's own retries cannot share a budget or a pause, or be stopped.
"""

from __future__ import annotations

import logging
import random
import threading
import time
from typing import Any, Callable, TypeVar

import requests

from ..context import TICK_SECONDS, Context
from ..errors import ApiError, RateLimited, RetriesSpent, Transient
from ..settings import Settings
from .connection import Connection
from .pool import ConnectionPool
from .responses import Response, connection_error, status_error

logger = logging.getLogger(__name__)

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8
MAX_RETRY_AFTER_SECONDS = 60
LAST_CALL_SECONDS = 5  # past the budget, for records that have not had their one try
SETTLE_SECONDS = 5  # for a write in flight to land, once its call has been stopped

T = TypeVar("T")
Body = dict[str, Any]


class HttpClient:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pool = ConnectionPool(settings)

    def close(self) -> None:
        self._pool.close()

    def attempt(self, ctx: Context, method: str, path: str, body: Body | None = None) -> bytes:
        """Make the call once, and return the body of a 2xx answer."""
        self._check_budget(ctx)
        with self._pool.connection(ctx) as connection:
            started = time.monotonic()
            outcome = "abandoned"
            try:
                response = self._exchange(ctx, connection, method, path, body)
                outcome = f"HTTP {response.status}, {len(response.content)} bytes"
            except ApiError as error:
                outcome = error.diagnosis.problem
                raise
            finally:
                subject = f" ({body['name']} {body['type']})" if body else ""
                took = 1000 * (time.monotonic() - started)
                logger.debug("API %s %s%s, %.0f ms: %s", method, path, subject, took, outcome)
            if not 200 <= response.status < 300:
                refusal = status_error(f"{method} {path}", response, self._settings)
                if isinstance(refusal, Transient):
                    self._pool.pause(min(refusal.retry_after, MAX_RETRY_AFTER_SECONDS))
                raise refusal
        ctx.budget.note_success(f"{method} {path} {body}")
        return response.content

    def retry(self, ctx: Context, attempt: Callable[[], T], on: type[Transient] = Transient) -> T:
        failures = 0
        while True:
            try:
                return attempt()
            except on as error:
                failures += 1
                self.back_off(ctx, error, failures)

    def back_off(self, ctx: Context, error: Transient, failures: int) -> None:
        """Pause before the next attempt, or give up."""
        ctx.check()
        is_first = ctx.budget.note_failure(error)
        left = ctx.budget.left
        if left <= 0:
            raise _given_up(ctx, error)
        if error.retry_after > min(left + 1, MAX_RETRY_AFTER_SECONDS):
            raise _too_long(ctx, error.retry_after)
        if is_first:
            problem = error.diagnosis.problem
            ctx.progress(f"{problem} Waiting, and retrying for {ctx.budget.seconds} s")
        pause = min(_backoff_seconds(error, failures), left)
        if isinstance(error, RateLimited) or error.status == 503:
            self._pool.pause(pause)  # that is about the service, not about this call
        ctx.sleep(pause)

    def _check_budget(self, ctx: Context) -> None:
        failure = ctx.budget.last_failure
        if failure and ctx.budget.left < -LAST_CALL_SECONDS:
            raise _given_up(ctx, failure)
        if self._pool.pause_left > max(ctx.budget.left, 0) + MAX_BACKOFF_SECONDS + 2:
            raise _too_long(ctx, self._pool.pause_left)

    def _exchange(
        self, ctx: Context, connection: Connection, method: str, path: str, body: Body | None
    ) -> Response:
        """requests times each read, so only a second thread bounds an answer that trickles in."""
        seconds: float = self._settings.http_timeout
        if ctx.budget.last_failure:
            seconds = min(seconds, max(ctx.budget.left, 0) + LAST_CALL_SECONDS)
        deadline = time.monotonic() + seconds
        done = threading.Event()
        exchange = ctx.spawn(connection.exchange, method, path, body)
        exchange.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(TICK_SECONDS) and time.monotonic() < deadline:
                if method == "GET":
                    ctx.check()
                elif ctx.stopped:
                    deadline = min(deadline, time.monotonic() + SETTLE_SECONDS)
        finally:
            if not done.is_set():
                connection.abort()
                exchange.add_done_callback(lambda _: connection.close())
        try:
            if not connection.is_aborted:
                return exchange.result()
        except requests.ReadTimeout:
            pass
        except (OSError, ValueError) as error:
            raise connection_error(error, self._settings) from None
        problem = f"The FreeNS API did not answer {method} {path} within {seconds:.0f} s."
        raise Transient(problem, "Try again later, or raise http_timeout.")


def _backoff_seconds(error: Transient, failures: int) -> float:
    # With jitter: those that failed at one time must not all come back at one time.
    if error.retry_after:
        return error.retry_after + random.random()
    doublings = min(failures - 1, 10)
    usual = min(FIRST_BACKOFF_SECONDS * 2.0**doublings, MAX_BACKOFF_SECONDS)
    return usual * random.uniform(0.8, 1.2)


def _given_up(ctx: Context, error: ApiError) -> RetriesSpent:
    problem = f"{error.diagnosis.problem} Gave up after {ctx.budget.seconds} s of retries."
    return RetriesSpent(problem, error.diagnosis.remedy, error.status)


def _too_long(ctx: Context, pause: float) -> RetriesSpent:
    limit = min(ctx.budget.seconds, MAX_RETRY_AFTER_SECONDS)
    return RetriesSpent(
        f"The FreeNS API asks for a pause of {pause:.0f} s (Retry-After), "
        f"which would take the retries over the limit of {limit} s.",
        "Try again later.",
        429,
    )
