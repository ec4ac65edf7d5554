"""Running work in parallel, and keeping threads from repeating each other's work."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Callable, TypeVar, cast

from .deadline import TICK_SECONDS, Deadline
from .errors import Cancelled, FreensError

THREAD_NAME = "freens"

T = TypeVar("T")
R = TypeVar("R")


def submit(pool: ThreadPoolExecutor, action: Callable[..., R], *arguments: object) -> Future[R]:
    try:
        return pool.submit(action, *arguments)
    except RuntimeError:
        remedy = "Raise this service's limit on tasks or memory."
        raise FreensError("Cannot start a thread.", remedy) from None


def run_each(
    deadline: Deadline,
    action: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    stop_at: type[FreensError] = Cancelled,
) -> dict[T, R | FreensError]:
    """Call `action` on each item in parallel. Return each item's result or error, in order.

    After an error of the type `stop_at`, the items that have not begun get that error too.
    A signal cancels the deadline and waits for the calls in progress, so none ends unnoticed.
    """
    fatal: list[FreensError] = []

    def attempt(item: T) -> R | FreensError:
        try:
            deadline.check()
            return fatal[0] if fatal else action(item)
        except FreensError as error:
            if isinstance(error, stop_at):
                fatal.append(error)
            return error

    with ThreadPoolExecutor(workers, THREAD_NAME) as pool:
        try:
            futures = {item: submit(pool, attempt, item) for item in dict.fromkeys(items)}
            return {item: future.result() for item, future in futures.items()}
        except BaseException:
            deadline.cancel()
            raise


def results(outcomes: Mapping[T, R | FreensError]) -> dict[T, R]:
    """Return the results of `run_each`, or raise its first error."""
    for outcome in outcomes.values():
        if isinstance(outcome, FreensError):
            raise outcome
    return cast("dict[T, R]", outcomes)


class Memo:
    """Keeps results and errors by key. Threads that ask at once share one computation."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}
        self._outcomes: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], R]) -> R:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._outcomes:
                try:
                    self._outcomes[key] = compute()
                except FreensError as error:
                    self._outcomes[key] = error
            outcome = self._outcomes[key]
        if isinstance(outcome, FreensError):
            raise outcome.with_traceback(None)
        return cast(R, outcome)


class KeyedLock:
    """One lock for each key. All keys are taken at once, so callers cannot deadlock."""

    def __init__(self) -> None:
        self._released = threading.Condition()
        self._held: set[Hashable] = set()

    @contextmanager
    def hold(self, deadline: Deadline, keys: Iterable[Hashable]) -> Iterator[None]:
        wanted = set(keys)
        with self._released:
            while not self._held.isdisjoint(wanted):
                deadline.check()
                self._released.wait(TICK_SECONDS)
            self._held |= wanted
        try:
            yield
        finally:
            with self._released:
                self._held -= wanted
                self._released.notify_all()
