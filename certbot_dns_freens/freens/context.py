"""One call's time limits and threads. Every function that can block takes a `Context`."""

from __future__ import annotations

import concurrent.futures
import copy
import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Callable, TypeVar

from .budget import RetryBudget
from .errors import Cancelled, DeadlineExceeded, FreensError
from .workers import Workers

TICK_SECONDS = 0.1  # how soon anything that blocks notices that it should stop

T = TypeVar("T")
R = TypeVar("R")


class Context:
    """As in Go: a child stops when its parent does, and leaving `with` stops it too."""

    def __init__(
        self, progress: Callable[[str], None] = lambda line: None, retry_seconds: float = 0
    ) -> None:
        self.progress = progress
        self.started = time.monotonic()  # what was fetched before this may be out of date
        self.budget = RetryBudget(retry_seconds)
        self._deadline = math.inf
        self._cancellations = [threading.Event()]  # its own is the last
        self._workers = Workers()
        self._is_root = True

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
        if self._is_root:
            self._workers.close()

    def child(self, seconds: float = math.inf, cancel: threading.Event | None = None) -> Context:
        """One that also stops after `seconds`, or once `cancel` is set."""
        child = copy.copy(self)
        child._is_root = False
        child._deadline = min(self._deadline, time.monotonic() + seconds)
        child._cancellations = list(self._cancellations)
        if cancel is not None:
            child._cancellations.append(cancel)
        child._cancellations.append(threading.Event())
        return child

    def phase(self, retry_seconds: float = math.inf) -> Context:
        """A child that begins afresh, with a retry budget of its own of at most `retry_seconds`."""
        phase = self.child()
        phase.started = time.monotonic()
        phase.budget = RetryBudget(min(self.budget.seconds, retry_seconds))
        return phase

    def detached(self, retry_seconds: float) -> Context:
        """A phase that goes on although this context has stopped, as a roll-back must."""
        phase = self.phase(retry_seconds)
        phase._deadline = math.inf
        phase._cancellations = [threading.Event()]
        return phase

    def cancel(self) -> None:
        self._cancellations[-1].set()

    def join(self) -> None:
        """Wait a little for all threads to end, once the context that has no parent has stopped."""
        self._workers.close()
        self._workers.join()

    @property
    def stopped(self) -> bool:
        return self._is_cancelled() or time.monotonic() >= self._deadline

    def check(self) -> None:
        if self._is_cancelled():
            raise Cancelled("The call was cancelled.")
        if time.monotonic() >= self._deadline:
            raise DeadlineExceeded("The time limit has run out.", "Try again later.")

    def sleep(self, seconds: float) -> None:
        self.wait(threading.Event(), seconds)

    def wait(self, event: threading.Event, seconds: float = math.inf) -> None:
        """Return once the event is set, or the seconds have passed."""
        end = time.monotonic() + seconds
        while not event.is_set() and time.monotonic() < end:
            self.check()
            event.wait(min(TICK_SECONDS, end - time.monotonic()))

    def wait_for(self, condition: threading.Condition, is_met: Callable[[], object]) -> None:
        """The caller holds the condition's lock."""
        while not is_met():
            self.check()
            condition.wait(TICK_SECONDS)

    def spawn(self, function: Callable[..., R], *arguments: object) -> Future[R]:
        """Call a function in the background. It has to heed this context by itself."""
        future: Future[R] = Future()

        def job() -> None:
            try:
                future.set_result(function(*arguments))
            except Exception as error:  # noqa: BLE001 (raised again by future.result)
                future.set_exception(error)

        self._workers.submit(job)
        return future

    def result(self, future: Future[R]) -> R:
        while not concurrent.futures.wait([future], TICK_SECONDS).done:
            self.check()
        return future.result()

    def map(
        self, action: Callable[[T], R], items: Iterable[T], width: int
    ) -> dict[T, R | FreensError]:
        """Map each item, in order, to its result or its error, `width` items at a time."""
        ordered = list(dict.fromkeys(items))
        queue = deque(ordered)
        outcomes: dict[T, R | FreensError] = {}

        def work() -> None:
            while not self.stopped:
                try:
                    item = queue.popleft()
                except IndexError:
                    return
                try:
                    outcomes[item] = action(item)
                except FreensError as error:
                    outcomes[item] = error

        helpers = []
        try:
            for _ in range(min(width, len(ordered)) - 1):
                helpers.append(self.spawn(work))
            work()
        except FreensError:  # no thread can be had: let those that are at work finish
            queue.clear()
            concurrent.futures.wait(helpers)
            raise
        for helper in helpers:
            helper.result()
        self.check()
        return {item: outcomes[item] for item in ordered}

    def _is_cancelled(self) -> bool:
        return any(event.is_set() for event in self._cancellations)


def results(outcomes: Mapping[T, R | FreensError]) -> dict[T, R]:
    """What `Context.map` gave, or else its first error."""
    found = {}
    for item, outcome in outcomes.items():
        if isinstance(outcome, FreensError):
            raise outcome
        found[item] = outcome
    return found
