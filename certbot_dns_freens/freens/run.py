"""What one call on a solver carries down: its start, its patience, and a way to stop it."""

from __future__ import annotations

import threading
import time
from typing import Callable

from .errors import Stopped

TICK_SECONDS = 0.1  # how soon anything that blocks notices a stop
EARNED_SECONDS = 2


class Run:
    """One time budget covers all the run's failing API calls, from the first failure on.

    Each new call that succeeds earns a little back, so a rate limit only slows a large run.
    """

    def __init__(
        self, budget: float, progress: Callable[[str], None], cancel: threading.Event | None = None
    ) -> None:
        self.since = time.monotonic()  # what was fetched before this may be out of date
        self.budget = budget
        self.progress = progress
        self.last_failure: Exception | None = None  # unless a call has succeeded since
        self.writing = False
        self.prefetched: set[object] = set()
        self._cancel = cancel or threading.Event()
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._deadline: float | None = None
        self._credited: set[str] = set()

    def refresh(self) -> None:
        self.since = time.monotonic()

    def stop(self) -> None:
        self._stop.set()

    @property
    def stopped(self) -> bool:
        return self._stop.is_set() or self._cancel.is_set()

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._stop.wait(min(left, TICK_SECONDS))
            self.check()

    @property
    def patience(self) -> float:
        """The seconds left of the budget. Negative once it is overdrawn."""
        return self.budget if self._deadline is None else self._deadline - time.monotonic()

    def failed(self, error: Exception) -> bool:
        """Start the budget's clock. Returns whether this is the run's first failure."""
        with self._lock:
            self.last_failure = error
            if is_first := self._deadline is None:
                self._deadline = time.monotonic() + self.budget
            return is_first

    def succeeded(self, call: str) -> None:
        with self._lock:
            self.last_failure = None
            if self._deadline is not None and call not in self._credited:
                self._credited.add(call)
                full = time.monotonic() + self.budget
                self._deadline = min(self._deadline + EARNED_SECONDS, full)
