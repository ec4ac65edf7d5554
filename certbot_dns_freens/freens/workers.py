"""The threads behind `Context.spawn`."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Callable

from .errors import FreensError

IDLE_SECONDS = 10
JOIN_SECONDS = 4


class Workers:
    """Daemon threads, started on demand and used again.

    Not a ThreadPoolExecutor: Python joins its threads at exit, so one stuck socket would hold up
    a process that has been told to stop.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._is_closed = False

    def submit(self, job: Callable[[], None]) -> None:
        """A job never waits for another, so jobs may wait for jobs of their own."""
        with self._changed:
            if self._idle <= len(self._jobs):
                self._start_thread()
            self._jobs.append(job)
            self._changed.notify()

    def close(self) -> None:
        """From now on, a thread ends as soon as it has no job."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def join(self) -> None:
        with self._changed:
            threads = set(self._threads) - {threading.current_thread()}
        deadline = time.monotonic() + JOIN_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="freens (call)", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            remedy = "Raise this service's limit on tasks or memory."
            raise FreensError("Cannot start a thread.", remedy) from None
        self._idle += 1
        self._threads = [other for other in self._threads if other.is_alive()]
        self._threads.append(thread)

    def _work(self) -> None:
        while self._do_next_job():
            with self._changed:
                self._idle += 1

    def _do_next_job(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed, IDLE_SECONDS)
            self._idle -= 1
            if not self._jobs:
                return False
            job = self._jobs.popleft()
        job()
        return True
