"""What a solver remembers: shared between threads, and soon forgotten."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Hashable
from typing import Any, Callable, TypeVar, cast

from .errors import FreensError, Stopped
from .run import TICK_SECONDS, Run

LIFETIME_SECONDS = 45

T = TypeVar("T")


class _Fetch:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.finished = math.inf
        self.done = threading.Event()
        self.outcome: Any = Stopped()

    def serves(self, since: float, run_began: float) -> bool:
        if isinstance(self.outcome, FreensError):  # a failure is not held against a later run
            return self.finished >= run_began and not isinstance(self.outcome, Stopped)
        return self.started >= since


class Memory:
    """Everything expires together, so no fact outlives those that it was derived from."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._born = -math.inf
        self._entries: dict[Hashable, _Fetch] = {}

    def get(
        self, key: Hashable, fetch: Callable[[], T], run: Run | None = None, *, fresh: bool = False
    ) -> T:
        """Threads that ask at once share one fetch. A `fresh` one began after the run did."""
        began = run.since if run else time.monotonic()
        since = began if fresh else -math.inf
        while True:
            with self._lock:
                entry = self._current().get(key)
                if entry is None or (entry.done.is_set() and not entry.serves(since, began)):
                    entry = self._entries[key] = _Fetch()
                    break
            while not entry.done.wait(TICK_SECONDS):
                if run:
                    run.check()
            if entry.serves(since, began):
                if isinstance(entry.outcome, FreensError):
                    raise entry.outcome.with_traceback(None)
                return cast(T, entry.outcome)
        try:
            entry.outcome = value = fetch()
        except FreensError as error:
            entry.outcome = error
            raise
        finally:
            entry.finished = time.monotonic()
            entry.done.set()
        return value

    def recall(self, key: Hashable) -> Any:
        """What `note` stored, or None."""
        with self._lock:
            entry = self._current().get(key)
            return entry and entry.outcome

    def note(self, key: Hashable, value: object) -> None:
        with self._lock:
            entry = self._current()[key] = _Fetch()
            entry.outcome = value

    def _current(self) -> dict[Hashable, _Fetch]:
        if time.monotonic() - self._born > LIFETIME_SECONDS:
            self._born, self._entries = time.monotonic(), {}
        return self._entries
