"""PKCS #12 files, as lego writes them."""

from __future__ import annotations

from cryptography.hazmat.primitives.serialization.pkcs12 import load_key_and_certificates

from certbot_dns_freens.certificate import serial_of

DEFAULT_PASSWORD = "changeit"  # lego's
DEFAULT_FORMAT = "RC2"  # lego's, and the only one of those that have no --pfx.format
# Identifiers in DER. No library tells how a file was encrypted, or what it holds unopened.
MARKS_OF_FORMATS = {
    bytes.fromhex("06092a864886f70d01050e"): "PBMAC1",
    bytes.fromhex("06092a864886f70d01050d"): "SHA256",  # PBES2
    bytes.fromhex("060a2a864886f70d010c0106"): "RC2",
}
KEY_BAGS = (
    bytes.fromhex("060b2a864886f70d010c0a0101"),
    bytes.fromhex("060b2a864886f70d010c0a0102"),
)


def serial_in(content: bytes, password: str) -> str | None:
    """Return the serial of the certificate in a file, or None if the password does not open it."""
    try:
        _, certificate, _ = load_key_and_certificates(content, password.encode(errors="replace"))
    except ValueError:
        return None
    return serial_of(certificate) if certificate else None


def may_hold(content: bytes, password: str, serial: str) -> bool:
    """Tell whether a file holds a certificate. Only a new OpenSSL can look inside PBMAC1."""
    found = serial_in(content, password)
    if found is None:
        return format_of(content) == "PBMAC1" and has_key(content)
    return found == serial


def has_key(content: bytes) -> bool:
    return any(bag in content for bag in KEY_BAGS)


def format_of(content: bytes) -> str:
    """Return lego's name for the format of a file."""
    for identifier, name in MARKS_OF_FORMATS.items():
        if identifier in content:
            return name
    return "DES"
