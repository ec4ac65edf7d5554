"""PKCS #12 files, as lego writes them."""

from __future__ import annotations

from cryptography.hazmat.primitives.serialization.pkcs12 import load_key_and_certificates

from certbot_dns_freens.certificate import serial_of

DEFAULT_PASSWORD = "changeit"  # lego's
DEFAULT_FORMAT = "RC2"  # lego's, and the only one of those that have no --pfx.format
# The identifiers of PBES2 and of 40-bit RC2, in DER. No library tells how a file was encrypted.
CIPHERS = {
    bytes.fromhex("06092a864886f70d01050d"): "SHA256",
    bytes.fromhex("060a2a864886f70d010c0106"): "RC2",
}


def serial_in(content: bytes, password: str) -> str | None:
    """Return the serial of the certificate in a file, or None if the password does not open it."""
    try:
        _, certificate, _ = load_key_and_certificates(content, password.encode(errors="replace"))
    except ValueError:
        return None
    return serial_of(certificate) if certificate else None


def format_of(content: bytes) -> str:
    """Return lego's name for the format of a file."""
    for identifier, name in CIPHERS.items():
        if identifier in content:
            return name
    return "DES"
