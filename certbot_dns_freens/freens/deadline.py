"""When a call has to stop."""

from __future__ import annotations

import math
import threading
import time

from .errors import Cancelled, FreensError

TICK_SECONDS = 0.1


class Deadline:
    """Ends a call after `seconds`, or once it is cancelled or any of `events` is set.

    Code checks it between blocking calls, so stopping can take one socket timeout.
    """

    def __init__(self, seconds: float = math.inf, *events: threading.Event | None) -> None:
        self._end = time.monotonic() + seconds
        self._cancelled = threading.Event()
        self._events = [self._cancelled, *filter(None, events)]

    def child(self, seconds: float = math.inf) -> Deadline:
        """Return a deadline that ends with this one, and can also end sooner by itself."""
        return Deadline(min(seconds, self.seconds_left), *self._events)

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def cancel(self) -> None:
        self._cancelled.set()

    def check(self) -> None:
        """Raise an error if the call should stop."""
        if any(event.is_set() for event in self._events):
            raise Cancelled("The operation was cancelled before it finished.")
        if self.seconds_left <= 0:
            raise FreensError(
                "The operation did not finish within its time limit.", "Try again later."
            )

    def sleep(self, seconds: float) -> None:
        """Sleep, but raise an error as soon as the call should stop."""
        end = time.monotonic() + seconds
        self.check()
        while (left := end - time.monotonic()) > 0:
            self._cancelled.wait(min(left, TICK_SECONDS))
            self.check()
