"""Accept the relay's network connections, and listen for DNS messages.

Each connection runs in its own thread.
"""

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
from .refusals import UNKNOWN_HOST, Refusal
from .relay import Relay
from .rfc2136 import Exchange

MAX_CONNECTIONS = 512
IDLE_SECONDS = 10
IP_PKTINFO = 8  # The value on Linux. The socket module defines it only from Python 3.12.

Ancillary = list[tuple[int, int, bytes]]


class ConnectionTracker:
    """Tracks open connections, and makes room for new clients by closing idle connections."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sockets: dict[threading.Thread, socket.socket] = {}
        # Ordered so that the connection that has been idle longest comes first.
        self._idle_since: dict[threading.Thread, float] = {}

    def admit(self, sock: socket.socket, address: str, serve: Callable[[], None]) -> None:
        """Call `serve` in a new thread to handle a connection.

        If the connection limit is reached, make room by closing the connection that has been idle
        longest. If that is not possible because all connections are busy, refuse the new one.
        """

        def run() -> None:
            try:
                serve()
            except OSError:
                pass  # The client has disconnected, or the TLS handshake failed.
            except Exception as error:  # noqa: BLE001 (a traceback could leak a secret)
                Refusal.of(error).log(UNKNOWN_HOST, address)
            finally:
                with self._lock:
                    self._sockets.pop(thread, None)
                    self._idle_since.pop(thread, None)
                    sock.close()

        thread = threading.Thread(target=run, daemon=True)
        # Starting a thread raises RuntimeError when the system's thread limit is reached.
        with self._lock, suppress(RuntimeError):
            if len(self._sockets) >= MAX_CONNECTIONS and self._idle_since:
                self._drop(next(iter(self._idle_since)))
            if len(self._sockets) < MAX_CONNECTIONS:
                thread.start()
                self._sockets[thread] = sock
                self._idle_since[thread] = time.monotonic()
                return
        sock.close()
        reason = "Too many connections to the relay are open."
        Refusal(HTTPStatus.TOO_MANY_REQUESTS, reason).log(UNKNOWN_HOST, address)

    @contextmanager
    def working(self) -> Iterator[Callable[[], bool]]:
        """A context manager that pauses the connection's idle timeout while a request is handled.

        It yields a function. Call that function to find out whether the client has disconnected.
        """
        with self._lock:
            self._idle_since.pop(threading.current_thread(), None)
            sock = self._sockets.get(threading.current_thread())
        try:
            yield lambda: sock is None or _has_disconnected(sock)
        finally:
            self.reset_idle_timer()

    def reset_idle_timer(self) -> None:
        """Restart the idle timeout of the current thread's connection."""
        thread = threading.current_thread()
        with self._lock:
            self._idle_since.pop(thread, None)
            if thread in self._sockets:
                self._idle_since[thread] = time.monotonic()

    def drop_idle(self) -> None:
        """Close each connection that is taking too long to send a complete request.

        A socket timeout is not enough, because every received byte restarts that timeout. A client
        could keep its connection open by sending one byte at a time.
        """
        with self._lock:
            for thread, since in list(self._idle_since.items()):
                if time.monotonic() - since > IDLE_SECONDS:
                    self._drop(thread)

    def _drop(self, thread: threading.Thread) -> None:
        del self._idle_since[thread]
        # Call the base class's method. `SSLSocket.shutdown` would discard the TLS state while
        # another thread is still reading.
        with suppress(OSError, TypeError):
            socket.socket.shutdown(self._sockets.pop(thread), socket.SHUT_RDWR)


class DnsServer:
    """Listens for DNS messages over UDP and TCP, on one port."""

    def __init__(self, at: Endpoint, relay: Relay, tracker: ConnectionTracker) -> None:
        self._relay = relay
        self._tracker = tracker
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
                    # Pause, so that a lasting error, such as too many open files, does not cause a
                    # busy loop.
                    except OSError:
                        time.sleep(0.01)

    def stop(self) -> None:
        """Stop accepting DNS messages, but keep the sockets open to send the remaining replies."""
        self._stopping = True

    def _accept(self) -> None:
        sock, address = self.socket.accept()
        self._tracker.admit(sock, address[0], partial(self._serve_tcp, sock, address[0]))

    def _serve_tcp(self, sock: socket.socket, peer: str) -> None:
        with sock.makefile("rb") as stream:
            while True:
                size = int.from_bytes(stream.read(2), "big")
                wire = stream.read(size)
                if len(wire) < size:
                    return
                with self._tracker.working() as has_disconnected:
                    reply = Exchange(self._relay, wire, peer, has_disconnected).reply()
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

        # If too many messages are in progress, drop this message. The client will send it again.
        if self._slots.acquire(blocking=False):
            try:
                threading.Thread(target=answer, daemon=True).start()
            except RuntimeError:  # The system's thread limit is reached.
                self._slots.release()


def _reply_source(ancillary: Ancillary) -> Ancillary:
    """Return the `sendmsg` ancillary data that sets the source address of a UDP reply.

    The reply must come from the address that the query was sent to (RFC 2181, section 4.1).
    """
    source = []
    for level, kind, info in ancillary:
        # Clear the interface index, so that the routing table chooses the interface.
        if level == socket.IPPROTO_IP:
            source.append((level, kind, bytes(4) + info[4:]))
        else:
            source.append((level, kind, info[:16] + bytes(4)))
    return source


def _has_disconnected(sock: socket.socket) -> bool:
    if sock.fileno() < 0:
        return True
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))
