"""Read the domain names and dates of an X.509 certificate, and work out when to renew it."""

from __future__ import annotations

import calendar
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from dns.name import Name

from .files import MAX_FILE_BYTES, check_readable
from .freens.errors import FreensError, read_errors
from .freens.names import parse_domain

DAY = 86400
LETS_ENCRYPT_SERVER = "https://acme-v02.api.letsencrypt.org/directory"
STAGING_MARKS = ("(STAGING)", "Fake LE ")
CURVES = {"secp256r1": "ec256", "secp384r1": "ec384"}
MALFORMED = (
    ValueError,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


@dataclass(frozen=True)
class Certificate:
    """The relevant fields of an X.509 certificate. Times are in seconds since the epoch."""

    names: tuple[Name, ...]
    begins: float
    expires: float
    serial: str = ""
    issuer: str = ""
    addresses: tuple[str, ...] = ()
    key_type: str = ""  # in lego's notation, such as "ec256"; empty if lego has no name for it
    window: float | None = None  # the configured renewal window, in seconds before expiry

    @property
    def lifetime(self) -> float:
        return self.expires - self.begins

    @property
    def due(self) -> float:
        """Return the time at which the certificate becomes due for renewal.

        If a renewal window is configured, this is the start of the window. By default, a
        certificate is due when a third of its lifetime is left. A short-lived certificate (about
        ten days or less) is due when half of its lifetime is left.
        """
        if self.window is not None:
            return self.expires - self.window
        if self.lifetime > 10.5 * DAY:
            return self.expires - self.lifetime / 3
        return self.expires - self.lifetime / 2

    @property
    def overdue(self) -> float:
        """Return the time at which the certificate's renewal counts as overdue.

        A working timer or cron job renews the certificate before this time. By default, renewal is
        overdue when a quarter of the certificate's lifetime is left. For a 90-day certificate, that
        is 22.5 days before expiry.
        """
        # With a short renewal window, give the timer or cron job the first quarter of that window.
        return self.expires - min(self.lifetime / 4, (self.expires - self.due) * 0.75)

    @property
    def is_always_due(self) -> bool:
        """Return True if the renewal window starts less than two days after issuance.

        Such a certificate would be renewed so often that it would reach the CA's rate limit.
        """
        return self.window is not None and self.due < self.begins + 2 * DAY

    @property
    def is_staging(self) -> bool:
        return any(mark in self.issuer for mark in STAGING_MARKS)

    def covers(self, name: Name) -> bool:
        wildcard_bases = [each.parent() for each in self.names if each.is_wild()]
        return name in self.names or name.parent() in wildcard_bases


def is_staging_server(url: str) -> bool:
    return bool(re.match(r"(https://)?[^/]*(staging|test-api)", url))


def is_lets_encrypt_server(url: str) -> bool:
    """Return True if `url` refers to a Let's Encrypt ACME server.

    `url` is an ACME directory URL, or a short name that lego 5 accepts, such as "letsencrypt".
    """
    return ".letsencrypt.org/" in url or url.startswith("letsencrypt")


def read_certificate(path: Path) -> Certificate:
    """Read the first certificate in a PEM file.

    Raise FreensError if the certificate has no domain names.
    """
    certificate = read_any_certificate(path)
    if not certificate.names:
        raise FreensError(f"Cannot use {path}: the certificate contains no domain names.")
    return certificate


def try_read_certificate(path: Path) -> Certificate | None:
    """Return the certificate in a PEM file, or None if it is unreadable or has no domain names."""
    with suppress(FreensError):
        return read_certificate(path)
    return None


def read_any_certificate(path: Path) -> Certificate:
    """Read the first certificate in a PEM file, even if the certificate has no domain names."""
    check_readable(path)
    with read_errors(path), path.open("rb") as file:
        pem = file.read(MAX_FILE_BYTES)
    try:
        return parse_certificate(pem)
    except FreensError:
        raise FreensError(f"Cannot read {path}: the file is not a PEM certificate.") from None


def parse_certificate(pem: bytes) -> Certificate:
    try:
        parsed = x509.load_pem_x509_certificate(pem)
        alternatives = _alternative_names(parsed)
        begins, expires = _validity(parsed)
        return Certificate(
            names=_domains(alternatives),
            begins=begins,
            expires=expires,
            serial=serial_of(parsed),
            issuer=", ".join(str(part.value) for part in parsed.issuer),
            addresses=tuple(
                str(each.value) for each in alternatives if isinstance(each, x509.IPAddress)
            ),
            key_type=_key_type(parsed),
        )
    except MALFORMED:
        raise FreensError("the certificate cannot be parsed") from None


def serial_of(parsed: x509.Certificate) -> str:
    """Return the serial number as OpenSSL prints it: upper-case hex, two digits for each byte.

    `lego-renew` saves serial numbers to disk in this format, so the format must not change.
    """
    digits = f"{parsed.serial_number:X}"
    return f"0{digits}" if len(digits) % 2 else digits


def _alternative_names(parsed: x509.Certificate) -> list[x509.GeneralName]:
    try:
        return list(parsed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
    except x509.ExtensionNotFound:
        return []


def _domains(alternatives: list[x509.GeneralName]) -> tuple[Name, ...]:
    names = []
    for each in alternatives:
        if isinstance(each, x509.DNSName):
            with suppress(FreensError):
                names.append(parse_domain(each.value))
    return tuple(names)


def _validity(parsed: x509.Certificate) -> tuple[int, int]:
    # cryptography 42 added the *_utc attributes, and deprecated the older attributes.
    if hasattr(parsed, "not_valid_after_utc"):
        begins, expires = parsed.not_valid_before_utc, parsed.not_valid_after_utc
    else:
        begins, expires = parsed.not_valid_before, parsed.not_valid_after
    return calendar.timegm(begins.timetuple()), calendar.timegm(expires.timetuple())


def _key_type(parsed: x509.Certificate) -> str:
    with suppress(UnsupportedAlgorithm, ValueError):
        key = parsed.public_key()
        if isinstance(key, rsa.RSAPublicKey):
            return f"rsa{key.key_size}"
        if isinstance(key, ec.EllipticCurvePublicKey):
            return CURVES.get(key.curve.name, "")
    return ""
