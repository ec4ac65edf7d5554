"""Taking turns, so that busy hosts use up neither FreeNS's time nor the relay's connections."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from ..freens.context import Context
from .refusals import Refusal

MAX_REQUESTS_A_HOST = 128
AT_ONCE_A_HOST = 4
CROWD = 256  # half of the connections. From then on, no host may queue


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._present: Counter[str] = Counter()
        self._working: Counter[str] = Counter()

    @contextmanager
    def place_in_queue(self, host: str) -> Iterator[None]:
        with self._changed:
            limit = MAX_REQUESTS_A_HOST
            if sum(self._present.values()) >= CROWD:
                limit = AT_ONCE_A_HOST
            if self._present[host] >= limit:
                reason = f"This host already has {self._present[host]} requests in progress."
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, reason)
            self._present[host] += 1
        try:
            yield
        finally:
            self._leave(self._present, host)

    @contextmanager
    def turn(self, ctx: Context, host: str) -> Iterator[None]:
        with self._changed:
            ctx.wait_for(self._changed, lambda: self._working[host] < AT_ONCE_A_HOST)
            self._working[host] += 1
        try:
            yield
        finally:
            self._leave(self._working, host)

    def await_quiet(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._present, seconds)

    def _leave(self, counter: Counter[str], host: str) -> None:
        with self._changed:
            counter[host] -= 1
            if not counter[host]:
                del counter[host]
            self._changed.notify_all()
