"""Background calls that can be abandoned, and ended together."""

from __future__ import annotations

import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Callable, TypeVar

from .errors import FreensError, Stopped
from .run import Run

SETTLE_SECONDS = 5  # for a write in flight to land, once its run has been stopped
JOIN_SECONDS = 4
PRUNE_EVERY = 32

T = TypeVar("T")
R = TypeVar("R")


class Threads:
    """Daemon threads. Python joins a pool's workers at exit, so one stuck socket would hold up
    a process that has been told to stop.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._sockets: set[socket.socket] = set()
        self._closing = False

    def spawn(self, function: Callable[..., R], *arguments: object) -> Future[R]:
        future: Future[R] = Future()

        def call() -> None:
            try:
                future.set_result(function(*arguments))
            except Exception as error:  # noqa: BLE001 (raised again by future.result)
                future.set_exception(error)

        thread = threading.Thread(target=call, daemon=True)
        self.check()
        try:
            thread.start()
        except RuntimeError:
            remedy = "Raise this service's limit on tasks or memory."
            raise FreensError("Cannot start a thread.", remedy) from None
        with self._lock:
            self._threads.append(thread)
            if len(self._threads) % PRUNE_EVERY == 0:
                self._threads = list(filter(threading.Thread.is_alive, self._threads))
        return future

    def each(
        self, action: Callable[[T], R], items: Iterable[T], width: int, run: Run
    ) -> dict[T, R | FreensError]:
        """Map each item, in order, to its result or its error, `width` items at a time."""
        ordered = list(dict.fromkeys(items))
        queue = deque(ordered)
        outcomes: dict[T, R | FreensError] = {}

        def work() -> None:
            while not run.stopped:
                try:
                    item = queue.popleft()
                except IndexError:
                    return
                try:
                    outcomes[item] = action(item)
                except FreensError as error:
                    outcomes[item] = error

        workers = []
        try:
            for _ in range(min(width, len(ordered))):
                workers.append(self.spawn(work))
            for worker in workers:
                worker.result()
        except BaseException:  # signals too
            run.stop()
            # Writes in flight must land first, or the clean-up's listing would miss them.
            wait(workers, SETTLE_SECONDS + 1 if run.writing else 0)
            raise
        run.check()
        return {item: outcomes[item] for item in ordered}

    def check(self) -> None:
        if self._closing:
            raise Stopped

    @contextmanager
    def watching(self, sock: socket.socket) -> Iterator[None]:
        """Let `close` wake whoever is blocked on this socket."""
        with self._lock:
            self.check()
            self._sockets.add(sock)
        try:
            yield
        finally:
            with self._lock:
                self._sockets.discard(sock)

    def close(self) -> None:
        """End the threads that are running. New ones can be started afterwards."""
        with self._lock:
            self._closing = True
            for sock in self._sockets:
                hang_up(sock)
        deadline = time.monotonic() + JOIN_SECONDS
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))
        self._closing = False


def hang_up(sock: socket.socket) -> None:
    # Not the socket's own method, which for TLS would take its state from under the reader.
    with suppress(OSError, TypeError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def results(outcomes: dict[T, R | FreensError]) -> dict[T, R]:
    """What `each` gave, or else its first error."""
    found = {}
    for item, outcome in outcomes.items():
        if isinstance(outcome, FreensError):
            raise outcome
        found[item] = outcome
    return found
