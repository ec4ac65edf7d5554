"""Getting the certificate that a TLS endpoint presents."""

from __future__ import annotations

import functools
import smtplib
import socket
import ssl

from ..certificate import Certificate, parse_certificate
from ..freens.errors import FreensError
from ..freens.names import Endpoint

CONNECT_SECONDS = 4  # for each address
HANDSHAKE_SECONDS = 6
STARTTLS_PORTS = (25, 587)
GREETING_SECONDS = 20  # mail servers make strangers wait


class Unreachable(FreensError):
    """No certificate is to be had there, whatever the name."""


class Untrusted(FreensError):
    """The chain does not lead to a CA that this host trusts."""


def fetch_certificate(at: Endpoint, name: str, *, verify: bool = False) -> Certificate:
    """Return the certificate that an endpoint presents for a name."""
    try:
        der = _handshake(at, name, verify)
    except socket.timeout:
        raise Unreachable("it did not answer in time") from None
    except ssl.SSLCertVerificationError as error:
        raise Untrusted(error.verify_message) from None
    except ssl.SSLError as error:
        raise FreensError(f"the TLS handshake failed ({error.reason or 'closed'})") from None
    except smtplib.SMTPException:
        raise Unreachable("it does not offer STARTTLS") from None
    except (ConnectionResetError, BrokenPipeError):
        raise FreensError("it hung up") from None
    except OSError as error:
        raise Unreachable(str(error.strerror)) from None
    return parse_certificate(ssl.DER_cert_to_PEM_cert(der).encode())


def _handshake(at: Endpoint, name: str, verify: bool) -> bytes:
    with socket.create_connection(at, CONNECT_SECONDS) as plain:
        if at.port in STARTTLS_PORTS:
            _ask_for_tls(plain)
        plain.settimeout(HANDSHAKE_SECONDS)
        with _context(verify).wrap_socket(plain, server_hostname=name) as secured:
            return secured.getpeercert(binary_form=True) or b""


def _ask_for_tls(plain: socket.socket) -> None:
    """Speak SMTP up to STARTTLS. `SMTP.starttls` would name the address, and not the site."""
    plain.settimeout(GREETING_SECONDS)
    smtp = smtplib.SMTP(local_hostname="localhost")
    smtp.sock = plain
    with plain.makefile("rb") as smtp.file:
        if smtp.getreply()[0] != 220 or smtp.ehlo()[0] != 250 or smtp.docmd("STARTTLS")[0] != 220:
            raise smtplib.SMTPNotSupportedError


@functools.cache
def _context(verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # a wrong name is a finding of its own
    if verify:
        context.load_default_certs()
    else:
        context.verify_mode = ssl.CERT_NONE
    return context
