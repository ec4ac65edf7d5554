"""Connections: a thread for each, and no way for silent ones to keep the others out."""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Callable

from ..freens.api.connection import hang_up
from .refusals import STRANGER, Refusal

MAX_CONNECTIONS = 512
IDLE_SECONDS = 10
MAX_BODY_BYTES = 16 * 1024


@dataclass
class _Peer:
    sock: socket.socket
    idle_since: float | None  # None while the relay works on its request


class Peers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._peers: dict[threading.Thread, _Peer] = {}

    def admit(self, sock: socket.socket, address: str, serve: Callable[[], None]) -> None:
        """When full, the connection that has been idle for longest makes room."""

        def run() -> None:
            try:
                serve()
            except OSError:
                pass  # the peer has gone, or speaks no TLS
            except Exception as error:  # noqa: BLE001 (no traceback may reach the log)
                Refusal.of(error).log(STRANGER, address)
            finally:
                with self._lock:
                    self._peers.pop(thread, None)
                    sock.close()

        thread = threading.Thread(target=run, daemon=True)
        with self._lock:
            if len(self._peers) >= MAX_CONNECTIONS:
                self._drop_longest_idle()
            try:
                if len(self._peers) < MAX_CONNECTIONS:
                    thread.start()
                    self._peers[thread] = _Peer(sock, time.monotonic())
                    return
            except RuntimeError:  # the system's own limit on threads
                pass
        sock.close()
        Refusal(HTTPStatus.TOO_MANY_REQUESTS, "Too many connections.").log(STRANGER, address)

    @contextmanager
    def working(self) -> Iterator[Callable[[], bool]]:
        """Stop this thread's connection from counting as idle. Yields a test for a hang-up."""
        self._mark(None)
        peer = self._peers.get(threading.current_thread())
        try:
            yield lambda: peer is None or _has_hung_up(peer.sock)
        finally:
            self.rest()

    def rest(self) -> None:
        """Give this thread's connection its full idle time again."""
        self._mark(time.monotonic())

    def drop_idle(self) -> None:
        """A socket's timeout would not do: each byte of a trickle starts it again."""
        with self._lock:
            for peer in self._peers.values():
                if peer.idle_since and time.monotonic() - peer.idle_since > IDLE_SECONDS:
                    hang_up(peer.sock)

    def _drop_longest_idle(self) -> None:
        idle = {thread: peer.idle_since for thread, peer in self._peers.items() if peer.idle_since}
        if idle:
            longest = min(idle, key=lambda thread: idle[thread])
            hang_up(self._peers.pop(longest).sock)

    def _mark(self, idle_since: float | None) -> None:
        with self._lock:
            if peer := self._peers.get(threading.current_thread()):
                peer.idle_since = idle_since


def _has_hung_up(sock: socket.socket) -> bool:
    if sock.fileno() < 0:
        return True
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))
