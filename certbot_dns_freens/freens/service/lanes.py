"""The four connections to the API, and the queue and the back-off that all threads share."""

from __future__ import annotations

import socket
import threading
import time
from collections import deque
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from ..run import TICK_SECONDS, Run
from ..threads import hang_up

LANES = 4
NARROW_SECONDS = 10


class _Adapter(HTTPAdapter):
    """Keeps hold of its socket, since requests has no way to abort a call."""

    sock: socket.socket | None = None

    def cert_verify(self, conn: Any, *arguments: Any) -> None:
        # The one hook that is handed the pool, in every version and through any proxy.
        super().cert_verify(conn, *arguments)  # type: ignore[no-untyped-call]
        adapter, base = self, type(conn).ConnectionCls

        def connect(connection: Any) -> None:
            base.connect(connection)
            adapter.sock = connection.sock

        if conn.ConnectionCls is base:
            conn.ConnectionCls = type(base.__name__, (base,), {"connect": connect})


class Lane(requests.Session):
    """One kept-alive connection."""

    def __init__(self) -> None:
        super().__init__()
        self._adapter = _Adapter()
        self.mount("https://", self._adapter)

    def get_redirect_target(self, resp: requests.Response) -> None:
        """See no redirect, which requests would read without limit, and send the key after."""

    def abort(self) -> None:
        if self._adapter.sock:
            hang_up(self._adapter.sock)


class Lanes:
    """First come, first served, so that no thread starves."""

    def __init__(self) -> None:
        self._all = [Lane() for _ in range(LANES)]
        self._free = list(self._all)
        self._queue: deque[threading.Event] = deque()
        self._lock = threading.Lock()
        self._not_before = 0.0
        self._narrow_until = 0.0

    def take(self, run: Run) -> Lane:
        turn = threading.Event()
        try:
            with self._lock:
                self._queue.append(turn)
            while True:
                run.check()
                with self._lock:
                    if self._queue[0] is turn and self._is_open():
                        return self._free.pop()  # the last one used, whose connection is warm
                    turn.clear()
                turn.wait(TICK_SECONDS)
        finally:
            with self._lock:
                self._queue.remove(turn)
                self._call_next()

    def give_back(self, lane: Lane) -> None:
        with self._lock:
            self._free.append(lane)
            self._call_next()

    def hold_back(self, seconds: float) -> None:
        """Let no call start for this long, and for a while afterwards only one at a time."""
        with self._lock:
            self._not_before = max(self._not_before, time.monotonic() + seconds)
            self._narrow_until = self._not_before + NARROW_SECONDS

    @property
    def pause(self) -> float:
        return self._not_before - time.monotonic()

    def close(self) -> None:
        for lane in self._all:
            lane.abort()
            lane.close()

    def _is_open(self) -> bool:
        needed = LANES if time.monotonic() < self._narrow_until else 1
        return self.pause <= 0 and len(self._free) >= needed

    def _call_next(self) -> None:
        if self._queue:
            self._queue[0].set()
