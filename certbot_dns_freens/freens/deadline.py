"""Time limits and cancellation for long-running operations."""

from __future__ import annotations

import math
import threading
import time

from .errors import Cancelled, FreensError

TICK_SECONDS = 0.1


class Deadline:
    """A time limit for an operation. Another thread can also use it to cancel the operation.

    The `check` method raises an error in three cases:

    - `seconds` have passed.
    - `cancel` was called.
    - One of the `threading.Event` objects in `events` is set.

    The operation calls `check` only between blocking network calls. So the operation can continue
    for up to one socket timeout before it stops.
    """

    def __init__(self, seconds: float = math.inf, *events: threading.Event | None) -> None:
        self._end = time.monotonic() + seconds
        self._cancelled = threading.Event()
        self._events = [self._cancelled, *filter(None, events)]

    def child(self, seconds: float = math.inf) -> Deadline:
        """Return a new deadline that expires after `seconds`, or earlier if this deadline does.

        Cancelling this deadline also cancels the child. Cancelling the child does not affect this
        deadline.
        """
        return Deadline(min(seconds, self.seconds_left), *self._events)

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def cancel(self) -> None:
        self._cancelled.set()

    def check(self) -> None:
        """Raise an error if the operation was cancelled or the time limit has passed."""
        if any(event.is_set() for event in self._events):
            raise Cancelled("The operation was cancelled before it finished.")
        if self.seconds_left <= 0:
            raise FreensError(
                "The operation did not finish within its time limit.", "Try again later."
            )

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`. Raise an error as soon as the deadline expires or is cancelled."""
        end = time.monotonic() + seconds
        self.check()
        while (left := end - time.monotonic()) > 0:
            self._cancelled.wait(min(left, TICK_SECONDS))
            self.check()
