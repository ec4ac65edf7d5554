"""The four connections to the API, and the queue and the pace that all threads share."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from ..context import TICK_SECONDS, Context
from ..errors import Transient
from ..settings import Settings
from .connection import Connection

MAX_CONNECTIONS = 4
FIRST_GAP_SECONDS = 0.5
MAX_GAP_SECONDS = 30
NO_GAP_SECONDS = 0.02
SPEED_UP = 0.95
FORGET_SECONDS = 40


class Pace:
    """The gap between calls, for a service that takes only so many, whatever it says of the rest.

    A failure soon after a success doubles the gap, and each success in a row shortens it by more.
    A failed call holds no other back, as it counts for nothing at a rate limiter.
    """

    def __init__(self) -> None:
        self._gap = 0.0
        self._streak = 0
        self._slowed_at = -math.inf
        self._last_accepted = -math.inf  # like the rest, the time at which the call started
        self._in_flight: list[float] = []

    def next_start(self) -> float:
        return max([self._last_accepted, *self._in_flight]) + self._gap

    def start(self, now: float) -> None:
        if now - self._last_accepted > FORGET_SECONDS:
            self._gap = 0
        self._in_flight.append(now)

    def finish(self, started: float, *, has_failed: bool) -> None:
        self._in_flight.remove(started)
        if not has_failed:
            self._last_accepted = max(self._last_accepted, started)
            self._streak += 1
            self._gap *= SPEED_UP**self._streak
            if self._gap < NO_GAP_SECONDS:
                self._gap = 0
        # Once for each success, or an outage would leave the calls crawling.
        elif self._last_accepted > self._slowed_at and started > self._slowed_at:
            self._slowed_at = time.monotonic()
            self._streak = 0
            self._gap = min(max(2 * self._gap, FIRST_GAP_SECONDS), MAX_GAP_SECONDS)


class ConnectionPool:
    """First come, first served, so that no thread starves."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._in_use = 0
        self._queue: deque[threading.Event] = deque()
        self._pace = Pace()
        self._paused_until = 0.0

    @contextmanager
    def connection(self, ctx: Context) -> Iterator[Connection]:
        connection, started = self._acquire(ctx)
        has_failed = False
        try:
            yield connection
        except Transient:
            has_failed = True
            raise
        finally:
            with self._lock:
                self._pace.finish(started, has_failed=has_failed)
                self._in_use -= 1
                if not connection.is_aborted:
                    self._idle.append(connection)
                self._wake_first()

    def pause(self, seconds: float) -> None:
        """Let no call start for this long."""
        with self._lock:
            self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    @property
    def pause_left(self) -> float:
        return self._paused_until - time.monotonic()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _acquire(self, ctx: Context) -> tuple[Connection, float]:
        turn = threading.Event()
        with self._lock:
            self._queue.append(turn)
        try:
            while True:
                ctx.check()
                with self._lock:
                    now = time.monotonic()
                    delay = TICK_SECONDS
                    if self._queue[0] is turn and self._in_use < MAX_CONNECTIONS:
                        delay = max(self._paused_until, self._pace.next_start()) - now
                    if delay <= 0:
                        self._pace.start(now)
                        return self._take(), now
                    turn.clear()
                turn.wait(min(delay, TICK_SECONDS))
        finally:
            with self._lock:
                self._queue.remove(turn)
                self._wake_first()

    def _take(self) -> Connection:
        self._in_use += 1
        if self._idle:
            return self._idle.pop()  # the last one used, which is the least likely to have closed
        return Connection(self._settings)

    def _wake_first(self) -> None:
        if self._queue:
            self._queue[0].set()
