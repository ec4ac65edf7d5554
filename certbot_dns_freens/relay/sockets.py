"""The relay's sockets: a thread for each connection, and the DNS listener."""

from __future__ import annotations

import select
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Callable

from ..freens.names import Endpoint
from .refusals import STRANGER, Refusal
from .relay import Relay
from .rfc2136 import Exchange

MAX_CONNECTIONS = 512
IDLE_SECONDS = 10
IP_PKTINFO = 8  # Linux's, which Python names only from 3.12

Ancillary = list[tuple[int, int, bytes]]


class Peers:
    """The open connections. Silent ones cannot keep the others out."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sockets: dict[threading.Thread, socket.socket] = {}
        self._idle_since: dict[threading.Thread, float] = {}  # the longest idle first

    def admit(self, sock: socket.socket, address: str, serve: Callable[[], None]) -> None:
        """Serve a connection on a thread. When full, drop the one that has been idle longest."""

        def run() -> None:
            try:
                serve()
            except OSError:
                pass  # the peer has gone, or speaks no TLS
            except Exception as error:  # noqa: BLE001 (no traceback may reach the log)
                Refusal.of(error).log(STRANGER, address)
            finally:
                with self._lock:
                    self._sockets.pop(thread, None)
                    self._idle_since.pop(thread, None)
                    sock.close()

        thread = threading.Thread(target=run, daemon=True)
        with self._lock, suppress(RuntimeError):  # the system's own limit on threads
            if len(self._sockets) >= MAX_CONNECTIONS and self._idle_since:
                self._drop(next(iter(self._idle_since)))
            if len(self._sockets) < MAX_CONNECTIONS:
                thread.start()
                self._sockets[thread] = sock
                self._idle_since[thread] = time.monotonic()
                return
        sock.close()
        reason = "Too many connections to the relay are open."
        Refusal(HTTPStatus.TOO_MANY_REQUESTS, reason).log(STRANGER, address)

    @contextmanager
    def working(self) -> Iterator[Callable[[], bool]]:
        """Stop this thread's connection from counting as idle. Yields a test for a hang-up."""
        with self._lock:
            self._idle_since.pop(threading.current_thread(), None)
            sock = self._sockets.get(threading.current_thread())
        try:
            yield lambda: sock is None or _has_hung_up(sock)
        finally:
            self.rest()

    def rest(self) -> None:
        """Give this thread's connection its full idle time again."""
        thread = threading.current_thread()
        with self._lock:
            self._idle_since.pop(thread, None)
            if thread in self._sockets:
                self._idle_since[thread] = time.monotonic()

    def drop_idle(self) -> None:
        """Hang up on idle peers. A socket's timeout would start again with each byte."""
        with self._lock:
            for thread, since in list(self._idle_since.items()):
                if time.monotonic() - since > IDLE_SECONDS:
                    self._drop(thread)

    def _drop(self, thread: threading.Thread) -> None:
        del self._idle_since[thread]
        # Not the socket's own method, which for TLS would take its state from under the reader.
        with suppress(OSError, TypeError):
            socket.socket.shutdown(self._sockets.pop(thread), socket.SHUT_RDWR)


class DnsServer:
    """Listens for DNS messages over UDP and TCP, on one port."""

    def __init__(self, at: Endpoint, relay: Relay, peers: Peers) -> None:
        self._relay = relay
        self._peers = peers
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._stopping = False
        family = socket.AF_INET6 if ":" in at.host else socket.AF_INET
        self.socket = socket.create_server(
            at, family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=at.host == "::"
        )
        self._udp = socket.socket(family, socket.SOCK_DGRAM)
        if family == socket.AF_INET:
            self._udp.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
        else:
            self._udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        self._udp.bind(at)
        for sock in (self.socket, self._udp):
            sock.settimeout(1)

    def serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ, self._accept)
            selector.register(self._udp, selectors.EVENT_READ, self._receive)
            while not self._stopping:
                for key, _ in selector.select(0.2):
                    try:
                        key.data()
                    except OSError:  # as with too many open files, which should not spin
                        time.sleep(0.01)

    def stop(self) -> None:
        """Stop reading. The sockets stay open, for the replies that are still owed."""
        self._stopping = True

    def _accept(self) -> None:
        sock, address = self.socket.accept()
        self._peers.admit(sock, address[0], partial(self._converse, sock, address[0]))

    def _converse(self, sock: socket.socket, peer: str) -> None:
        with sock.makefile("rb") as stream:
            while True:
                size = int.from_bytes(stream.read(2), "big")
                wire = stream.read(size)
                if len(wire) < size:
                    return
                with self._peers.working() as has_hung_up:
                    reply = Exchange(self._relay, wire, peer, has_hung_up).reply()
                if reply is None:
                    return
                sock.sendall(len(reply).to_bytes(2, "big") + reply)

    def _receive(self) -> None:
        wire, ancillary, _, address = self._udp.recvmsg(65535, socket.CMSG_SPACE(32))

        def answer() -> None:
            try:
                if reply := Exchange(self._relay, wire, address[0]).reply():
                    with suppress(OSError):
                        self._udp.sendmsg([reply], _reply_source(ancillary), 0, address)
            finally:
                self._slots.release()

        # With too many in progress the message is dropped, and its client sends it again.
        if self._slots.acquire(blocking=False):
            try:
                threading.Thread(target=answer, daemon=True).start()
            except RuntimeError:  # the system's own limit on threads
                self._slots.release()


def _reply_source(ancillary: Ancillary) -> Ancillary:
    """Return what makes a reply leave from the address that was asked (RFC 2181, 4.1)."""
    source = []
    for level, kind, info in ancillary:
        # The interface is cleared, so that the reply is routed as usual.
        if level == socket.IPPROTO_IP:
            source.append((level, kind, bytes(4) + info[4:]))
        else:
            source.append((level, kind, info[:16] + bytes(4)))
    return source


def _has_hung_up(sock: socket.socket) -> bool:
    if sock.fileno() < 0:
        return True
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))
