"""The sockets for DNS updates: UDP and TCP on one port."""

from __future__ import annotations

import selectors
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from ..freens.names import Endpoint
from .peers import MAX_CONNECTIONS, Peers
from .relay import Relay
from .rfc2136 import Exchange


class DnsServer:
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
        """The sockets stay open, for the replies that are still owed."""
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
        wire, address = self._udp.recvfrom(65535)

        def answer_and_leave() -> None:
            try:
                self._answer(wire, address)
            finally:
                self._slots.release()

        if self._slots.acquire(blocking=False):
            try:
                threading.Thread(target=answer_and_leave, daemon=True).start()
                return
            except RuntimeError:  # the system's own limit on threads
                self._slots.release()
        self._answer(wire, address, is_busy=True)

    def _answer(self, wire: bytes, address: Any, *, is_busy: bool = False) -> None:
        if reply := Exchange(self._relay, wire, address[0]).reply(is_busy=is_busy):
            with suppress(OSError):
                self._udp.sendto(reply, address)
