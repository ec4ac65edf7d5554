"""Read `.pfx` (PKCS #12) files, and check their format and password."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

from certbot_dns_freens.certificate import Certificate, parse_certificate
from certbot_dns_freens.files import read_bytes_or_empty
from certbot_dns_freens.freens.errors import FreensError

from .conf import DEFAULT_PFX_PASSWORD, LegoConf

# This is lego's default format, and the only format of a lego that has no --pfx.format flag.
DEFAULT_PFX_FORMAT = "RC2"
# No library reports how a .pfx file is encrypted, or whether it has a key, without its password.
# So the file is searched for these DER-encoded object identifiers.
PFX_FORMATS = {
    "PBMAC1": bytes.fromhex("06092a864886f70d01050e"),
    "SHA256": bytes.fromhex("06092a864886f70d01050d"),  # PBES2
    "RC2": bytes.fromhex("060a2a864886f70d010c0106"),
    # DES must come last, because an RC2 file also uses DES, for its private key.
    "DES": bytes.fromhex("060a2a864886f70d010c0103"),
}
# These identify an unencrypted and an encrypted private key.
KEY_BAGS = [bytes.fromhex(f"060b2a864886f70d010c0a010{kind}") for kind in "12"]


def pfx_format_of(path: Path) -> str:
    """Return the encryption format of a .pfx file, as a value for lego's --pfx.format flag.

    If the format is not recognized, return lego's default format.
    """
    content = read_bytes_or_empty(path)
    return next((name for name, mark in PFX_FORMATS.items() if mark in content), DEFAULT_PFX_FORMAT)


def pfx_has_key(path: Path) -> bool:
    """Return True if the .pfx file contains a private key. No password is needed."""
    content = read_bytes_or_empty(path)
    return any(mark in content for mark in KEY_BAGS)


def open_pfx(path: Path, password: str) -> Certificate | None:
    """Return the certificate in a .pfx file, or None if the file cannot be opened."""
    with suppress(ValueError, FreensError):
        _, found, _ = pkcs12.load_key_and_certificates(
            read_bytes_or_empty(path), os.fsencode(password)
        )
        return parse_certificate(found.public_bytes(Encoding.PEM)) if found else None
    return None


def has_unknown_password(conf: LegoConf, path: Path) -> bool:
    """Return True if this .pfx file has a password that `lego-renew` does not know.

    This means that the config file has no --pfx.pass, and lego's default password does not open the
    file.
    """
    if path.suffix != ".pfx" or conf.flag_value("--pfx.pass") is not None:
        return False
    return pfx_has_key(path) and open_pfx(path, DEFAULT_PFX_PASSWORD) is None
