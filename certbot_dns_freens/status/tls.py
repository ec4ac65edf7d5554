"""Fetch the certificate from a TLS endpoint, directly or after SMTP's STARTTLS."""

from __future__ import annotations

import functools
import socket
import ssl
from contextlib import closing, suppress

from ..certificate import Certificate, parse_certificate
from ..freens.deadline import Deadline
from ..freens.errors import FreensError, printable
from ..freens.names import Endpoint
from .connection import LimitedConnection, Unreachable

HANDSHAKE_SECONDS = 6
SMTP_REPLY_SECONDS = 20  # Mail servers delay their greeting on purpose, to deter spammers.
QUIT_SECONDS = 3
STARTTLS_PORTS = (25, 587)
SMTPS_PORT = 465
MAX_QUOTED_CHARACTERS = 200


class Untrusted(FreensError):
    """The certificate chain does not end at a CA that this host trusts."""


class CertificateFetcher:
    """Fetches certificates from TLS endpoints. Several threads can share one instance.

    The constructor takes a `Deadline` object. To stop all connections that are in progress, call
    that object's `cancel` method.
    """

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._silent_at_quit: set[Endpoint] = set()

    def fetch(self, at: Endpoint, server_name: str, *, verify: bool = False) -> Certificate:
        """Connect to the endpoint `at`, send `server_name` as SNI, and return the certificate.

        With `verify`, raise `Untrusted` if the certificate fails verification.

        If the certificate cannot be fetched, raise a `FreensError`. The error's text gives only the
        reason, such as "the server closed the connection". The caller can use that text as part of
        a longer message.
        """
        try:
            with closing(LimitedConnection(at, self._deadline)) as connection:
                der = self._handshake(connection, at, server_name, _context(verify))
        except (TimeoutError, socket.timeout):
            raise Unreachable("the server did not answer in time") from None
        except ssl.SSLCertVerificationError as error:
            raise Untrusted(error.verify_message) from None
        except ssl.SSLError as error:
            raise FreensError(f"the TLS handshake failed ({error.reason or 'closed'})") from None
        except (ConnectionResetError, BrokenPipeError):
            raise FreensError("the server closed the connection") from None
        except OSError as error:
            raise Unreachable(error.strerror or str(error)) from None
        return _parse(der)

    def _handshake(
        self, connection: LimitedConnection, at: Endpoint, server_name: str, context: ssl.SSLContext
    ) -> bytes:
        if at.port in STARTTLS_PORTS and (refusal := _request_starttls(connection)):
            self._quit(connection, at)
            raise Unreachable(refusal)
        connection.start_step(HANDSHAKE_SECONDS)
        der = connection.start_tls(context, server_name)
        if at.port in (*STARTTLS_PORTS, SMTPS_PORT):
            self._quit(connection, at)
        return der

    def _quit(self, connection: LimitedConnection, at: Endpoint) -> None:
        """End an SMTP session with QUIT, so that the mail server does not log a lost connection."""
        if at in self._silent_at_quit:
            return
        connection.start_step(QUIT_SECONDS)
        with suppress(OSError, EOFError, Unreachable):
            try:
                if at.port == SMTPS_PORT:  # On this port, the greeting follows the handshake.
                    _read_reply(connection)
                connection.write_line("QUIT")
                _read_reply(connection)
            except TimeoutError:
                # This is probably not a mail server, so do not wait again for each further name.
                self._silent_at_quit.add(at)


def _request_starttls(connection: LimitedConnection) -> str | None:
    """Send the SMTP commands EHLO and STARTTLS.

    Return None if the server is ready for the TLS handshake. If the server refuses, return the
    reason as text.
    """
    # Many servers reject `EHLO localhost`, but an address literal is valid (RFC 5321, 4.1.4).
    address = connection.local_address.partition("%")[0]
    literal = f"[IPv6:{address}]" if ":" in address else f"[{address}]"
    steps = [
        ("", "220", "the connection"),
        (f"EHLO {literal}", "250", "EHLO"),
        ("STARTTLS", "220", "STARTTLS"),
    ]
    for command, expected_code, request in steps:
        connection.start_step(SMTP_REPLY_SECONDS)
        try:
            if command:
                connection.write_line(command)
            reply = _read_reply(connection)
        except (EOFError, ConnectionError):
            return "the mail server closed the connection before STARTTLS"
        if not reply.startswith(expected_code):
            quoted = printable(reply, MAX_QUOTED_CHARACTERS)
            return f'the mail server refused {request} with "{quoted}"'
    return None


def _read_reply(connection: LimitedConnection) -> str:
    """Read an SMTP reply, which may have several lines, and return its last line."""
    line = connection.read_line()
    while line[3:4] == "-":
        line = connection.read_line()
    return line


@functools.cache  # One certificate is often served for hundreds of names and on several ports.
def _parse(der: bytes) -> Certificate:
    return parse_certificate(ssl.DER_cert_to_PEM_cert(der).encode())


@functools.cache
def _context(verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # A wrong name is reported as a separate finding.
    if verify:
        context.load_default_certs()
    else:
        context.verify_mode = ssl.CERT_NONE
    return context
