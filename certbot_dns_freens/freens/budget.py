"""For how long one phase of a call goes on retrying an API that fails."""

from __future__ import annotations

import threading
import time

from .errors import ApiError


class RetryBudget:
    """One clock for all of the phase's calls. It starts at a failure, and progress resets it.

    Progress is the success of a call that had not succeeded before. So a rate limit only slows a
    phase down, while a listing that works cannot keep a hopeless write going.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.last_failure: ApiError | None = None  # unless a call has succeeded since
        self._lock = threading.Lock()
        self._deadline: float | None = None
        self._has_failed = False
        self._succeeded: set[str] = set()

    @property
    def left(self) -> float:
        """In seconds. Negative once it is overdrawn."""
        deadline = self._deadline
        if deadline is None:
            return self.seconds
        return deadline - time.monotonic()

    def note_failure(self, error: ApiError) -> bool:
        """Returns whether it is the first."""
        with self._lock:
            is_first = not self._has_failed
            self._has_failed = True
            self.last_failure = error
            if self._deadline is None:
                self._deadline = time.monotonic() + self.seconds
            return is_first

    def note_success(self, call: str) -> None:
        with self._lock:
            self.last_failure = None
            if call not in self._succeeded:
                self._succeeded.add(call)
                self._deadline = None
