"""Helpers for threads: parallel calls, protection from signals, a shared cache and keyed locks."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Callable, TypeVar, cast

from .deadline import TICK_SECONDS, Deadline
from .errors import Cancelled, FreensError

logger = logging.getLogger(__name__)

THREAD_NAME = "freens"
THREAD_START_ERROR = (
    "Cannot start a thread.",
    "Raise the task limit or memory limit of this process (TasksMax or MemoryMax in systemd).",
)

T = TypeVar("T")
R = TypeVar("R")


def submit(pool: ThreadPoolExecutor, action: Callable[..., R], *arguments: object) -> Future[R]:
    try:
        return pool.submit(action, *arguments)
    except RuntimeError:
        raise FreensError(*THREAD_START_ERROR) from None


def run_uninterrupted(deadline: Deadline, action: Callable[..., R], *arguments: object) -> R:
    """Return the result of `action(*arguments)`. Delay any KeyboardInterrupt until the call ends.

    Signals interrupt only Python's main thread. If the caller is in the main thread, `action` runs
    in a new thread, where signals cannot interrupt it. If a signal such as Ctrl-C arrives, this
    function:

    1. Cancels `deadline`, to ask `action` to stop.
    2. Waits for `action` to return.
    3. Raises the signal's exception, such as KeyboardInterrupt.

    Without this protection, a signal could leave a thread pool locked. An API request could also
    keep running, and create a DNS record after clean-up has finished.
    """
    if threading.current_thread() is not threading.main_thread():
        return action(*arguments)
    outcomes: list[Any] = []
    # SimpleQueue is implemented in C, so a signal cannot leave it in an inconsistent state.
    start: queue.SimpleQueue[None] = queue.SimpleQueue()
    end: queue.SimpleQueue[None] = queue.SimpleQueue()

    def work() -> None:
        start.get()
        try:
            outcomes.append(action(*arguments))
        except BaseException as error:  # noqa: BLE001 (raised again below)
            outcomes.append(error)
        end.put(None)

    def finish() -> None:
        start.put(None)
        while not outcomes:
            with suppress(queue.Empty):  # A wait without a timeout can miss a signal.
                end.get(timeout=TICK_SECONDS)

    try:
        threading.Thread(target=work, name=THREAD_NAME, daemon=True).start()
    except RuntimeError:
        raise FreensError(*THREAD_START_ERROR) from None
    try:
        finish()
    except BaseException:
        deadline.cancel()
        finish()
        if isinstance(outcomes[0], FreensError) and not isinstance(outcomes[0], Cancelled):
            logger.error("%s", outcomes[0])
        raise
    if isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    return cast(R, outcomes[0])


def run_uncancelled(action: Callable[..., R], *arguments: object) -> R:
    """Run `action` to completion, even if the user presses Ctrl-C or another signal arrives.

    Any KeyboardInterrupt is raised only after `action` has returned. Use this for clean-up, which
    must not be cancelled.
    """
    return run_uninterrupted(Deadline(), action, *arguments)


def run_each(
    deadline: Deadline,
    action: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    stop_at: type[FreensError] = Cancelled,
) -> dict[T, R | FreensError]:
    """Call `action` on each item, in up to `workers` threads.

    Return a dict in the order of `items`. For each item, it holds the value that `action` returned,
    or the FreensError that `action` raised.

    If a call raises an error of the type `stop_at`, no more calls are started. The dict holds that
    same error for each skipped item.
    """
    distinct = dict.fromkeys(items)
    fatal: list[FreensError] = []

    def attempt(item: T) -> R | FreensError:
        try:
            deadline.check()
            return fatal[0] if fatal else action(item)
        except FreensError as error:
            if isinstance(error, stop_at):
                fatal.append(error)
            return error

    def run() -> dict[T, R | FreensError]:
        if len(distinct) <= 1:
            return {item: attempt(item) for item in distinct}
        with ThreadPoolExecutor(workers, THREAD_NAME) as pool:
            try:
                futures = {item: submit(pool, attempt, item) for item in distinct}
                return {item: future.result() for item, future in futures.items()}
            except BaseException:
                deadline.cancel()
                raise

    return run_uninterrupted(deadline, run)


def results(outcomes: Mapping[T, R | FreensError]) -> dict[T, R]:
    """Return `outcomes` unchanged if no value is a FreensError. Otherwise raise the first error."""
    for outcome in outcomes.values():
        if isinstance(outcome, FreensError):
            raise outcome
    return cast("dict[T, R]", outcomes)


class Memo:
    """A thread-safe cache that stores either a result or a FreensError for each key.

    If several threads request the same key at once, the value is computed only once.
    """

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


def memoized(function: Callable[..., R]) -> Callable[..., R]:
    """Cache a function's results, like `functools.cache`, and cache its errors too.

    If the function raises FreensError, later calls with the same arguments raise that error again.
    """
    memo = Memo()
    return lambda *arguments: memo.get(arguments, lambda: function(*arguments))


class KeyedLock:
    """A collection of locks, each identified by a hashable value (the key).

    The `hold` method acquires all the requested locks at once, so callers cannot deadlock. A thread
    can acquire a lock that it already holds.
    """

    # A signal can interrupt a thread before the thread releases its lock. The thread's clean-up
    # code must then be able to acquire that lock again.

    def __init__(self) -> None:
        self._released = threading.Condition()
        self._holders: dict[Hashable, threading.Thread] = {}

    @contextmanager
    def hold(self, deadline: Deadline, keys: Iterable[Hashable]) -> Iterator[None]:
        wanted = set(keys)
        thread = threading.current_thread()
        with self._released:
            while any(self._holders.get(key, thread) is not thread for key in wanted):
                deadline.check()
                self._released.wait(TICK_SECONDS)
            self._holders.update(dict.fromkeys(wanted, thread))
        try:
            yield
        finally:
            with self._released:
                for key in wanted:
                    self._holders.pop(key, None)
                self._released.notify_all()
