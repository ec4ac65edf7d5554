"""A certificate's names and dates, and when it should be renewed."""

from __future__ import annotations

import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dns.name import Name

from .freens.errors import FreensError, os_errors
from .freens.names import parse_domain

DAY = 86400
LETS_ENCRYPT_SERVER = "https://acme-v02.api.letsencrypt.org/directory"
STAGING_MARKS = ("(STAGING)", "Fake LE ")


@dataclass(frozen=True)
class Certificate:
    names: tuple[Name, ...]
    begins: float
    expires: float
    serial: str = ""
    issuer: str = ""
    addresses: tuple[str, ...] = ()
    window: float | None = None  # seconds before expiry, if the client is told when to renew

    @property
    def lifetime(self) -> float:
        return self.expires - self.begins

    @property
    def due(self) -> float:
        """Return when renewal is due: with a third of its life left, or half of a short one."""
        if self.window is not None:
            return self.expires - self.window
        if self.lifetime > 10.5 * DAY:
            return self.expires - self.lifetime / 3
        return self.expires - self.lifetime / 2

    @property
    def overdue(self) -> float:
        """Return when a working schedule has had all the tries that it could need."""
        return self.expires - min(self.lifetime / 4, (self.expires - self.due) * 0.75)

    @property
    def is_always_due(self) -> bool:
        """Tell whether the window makes it due so soon that it would run into a CA's rate limit."""
        return self.window is not None and self.due < self.begins + 2 * DAY

    @property
    def is_staging(self) -> bool:
        return any(mark in self.issuer for mark in STAGING_MARKS)

    def covers(self, name: Name) -> bool:
        wildcard_bases = [each.parent() for each in self.names if each.is_wild()]
        return name in self.names or name.parent() in wildcard_bases


def is_staging_server(url: str) -> bool:
    return bool(re.match(r"(https://)?[^/]*(staging|test-api)", url))


def read_certificate(path: Path) -> Certificate:
    certificate = read_any_certificate(path)
    if not certificate.names:
        raise FreensError(f"Cannot read {path}: it is not a PEM certificate with names.")
    return certificate


def read_any_certificate(path: Path) -> Certificate:
    """Read the first certificate in a file, with those of its names that are domain names."""
    _check_readable(path)
    try:
        # The standard library's only way to read a file; the single-file script has no other.
        fields: dict[str, Any] = vars(ssl)["_ssl"]._test_decode_cert(str(path))
        begins = ssl.cert_time_to_seconds(fields["notBefore"])
        expires = ssl.cert_time_to_seconds(fields["notAfter"])
    except (OSError, ValueError, KeyError):
        raise FreensError(f"Cannot read {path}: it is not a PEM certificate.") from None
    names = []
    addresses = []
    for kind, text in fields.get("subjectAltName", ()):
        if kind == "IP Address":
            addresses.append(text.strip())
        elif kind == "DNS":
            with suppress(FreensError):
                names.append(parse_domain(text))
    issuer = ", ".join(text for part in fields["issuer"] for _, text in part)
    serial = fields["serialNumber"]
    return Certificate(tuple(names), begins, expires, serial, issuer, tuple(addresses))


def load_pair(chain: Path, key: Path) -> ssl.SSLContext:
    """Load a certificate and its key as a server would, or raise an error."""
    _check_readable(chain)
    _check_readable(key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(chain, key, password="")
    except OSError:
        raise FreensError(f"{chain} and {key} are not a certificate and its key.") from None
    return context


def _check_readable(path: Path) -> None:
    """Give the reason why a file cannot be read, which OpenSSL would not."""
    with os_errors(f"read {path}"):
        if path.stat().st_size == 0:  # a pipe or a device too, which would never end
            raise FreensError(f"{path} is empty.")
        path.open().close()
