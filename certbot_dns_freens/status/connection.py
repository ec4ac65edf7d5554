"""A TCP or TLS connection with a time limit, and a limit on the number of bytes received."""

from __future__ import annotations

import socket
import ssl
import time
from contextlib import suppress
from typing import Callable, TypeVar

from ..freens.deadline import TICK_SECONDS, Deadline
from ..freens.errors import FreensError
from ..freens.names import Endpoint
from .time_limit import call_with_time_limit

CONNECT_SECONDS = 4  # for each of the endpoint's addresses
TOTAL_SECONDS = 60
MAX_RECEIVED_BYTES = 128 * 1024
CHUNK_BYTES = 16 * 1024

T = TypeVar("T")


class Unreachable(FreensError):
    """Raised when a TLS endpoint cannot be used at all, for example because its port is closed.

    Trying the same endpoint with a different server name (SNI) would fail too.
    """


class LimitedConnection:
    """A TCP or TLS connection with a time limit, and a limit on the number of bytes received.

    The limits prevent a server from blocking the caller forever. Reading from the connection
    raises:

    - `TimeoutError` if the time limit has passed.
    - `Unreachable` if the server has sent too many bytes.
    - `Cancelled` if another thread has cancelled the operation, for example after Ctrl-C.

    TLS uses memory buffers (`ssl.MemoryBIO`), so that these limits also apply to encrypted data.
    """

    def __init__(self, at: Endpoint, deadline: Deadline) -> None:
        deadline.check()
        self._deadline = deadline
        self._end = self._step_end = time.monotonic() + TOTAL_SECONDS
        self._socket = call_with_time_limit(
            lambda: socket.create_connection(at, CONNECT_SECONDS), TOTAL_SECONDS, deadline
        )
        self._socket.settimeout(TICK_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._received_bytes = 0
        self._unread = b""
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    @property
    def local_address(self) -> str:
        return str(self._socket.getsockname()[0])

    def start_step(self, seconds: float) -> None:
        """Start a timer for the next protocol step, such as the TLS handshake.

        The timer runs for the given number of seconds. When it has expired, every read raises
        `TimeoutError`. Calling this method again restarts the timer. The limit on the connection's
        total time still applies.
        """
        self._step_end = min(self._end, time.monotonic() + seconds)

    def start_tls(self, context: ssl.SSLContext, server_name: str) -> bytes:
        """Perform the TLS handshake, and return the server's certificate in DER format."""
        tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self._run_tls(tls.do_handshake)
        self._tls, self._unread = tls, b""
        return tls.getpeercert(binary_form=True) or b""

    def write_line(self, line: str) -> None:
        data = f"{line}\r\n".encode()
        if tls := self._tls:
            self._run_tls(lambda: tls.write(data))
        else:
            self._socket.sendall(data)

    def read_line(self) -> str:
        """Return the next line without its line ending. Raise `EOFError` at the end of the data."""
        tls = self._tls
        while b"\n" not in self._unread:
            data = self._run_tls(lambda: tls.read(CHUNK_BYTES)) if tls else self._receive()
            if not data:
                raise EOFError
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace").rstrip()

    def close(self) -> None:
        if self._tls:
            with suppress(OSError):  # Send close_notify, but do not wait for the server's.
                self._tls.unwrap()
        # After a failed handshake, the pending data is the alert that tells the server why.
        with self._socket, suppress(OSError):
            self._socket.sendall(self._outgoing.read())

    def _run_tls(self, operation: Callable[[], T]) -> T:
        """Run a TLS operation until it finishes, moving data between TLS buffers and the socket."""
        while True:
            with suppress(ssl.SSLWantReadError):
                result = operation()
                self._socket.sendall(self._outgoing.read())
                return result
            self._socket.sendall(self._outgoing.read())
            if data := self._receive():
                self._incoming.write(data)
            else:
                self._incoming.write_eof()

    def _receive(self) -> bytes:
        while time.monotonic() < self._step_end:
            self._deadline.check()
            with suppress(socket.timeout):
                data = self._socket.recv(CHUNK_BYTES)
                self._received_bytes += len(data)
                if self._received_bytes > MAX_RECEIVED_BYTES:
                    raise Unreachable(
                        f"the server sent more than {MAX_RECEIVED_BYTES // 1024} KiB without "
                        "completing the TLS handshake"
                    )
                return data
        raise TimeoutError
