"""Load a certificate together with its private key.

This code is not in certificate.py, because that module imports the `cryptography` package. The
relay has to load its own TLS certificate, but does not need that package.
"""

from __future__ import annotations

import ssl
from pathlib import Path

from .files import check_readable
from .freens.errors import FreensError


def load_key_pair(chain: Path, key: Path) -> ssl.SSLContext:
    """Return a TLS server context with this certificate and private key, or raise FreensError."""
    check_readable(chain)
    check_readable(key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(chain, key, password="")
    except OSError:
        raise FreensError(
            f"Cannot load the certificate {chain} with the private key {key}. Check that both "
            "files are valid PEM files, and that the key matches the certificate. The key must not "
            "be encrypted or too short."
        ) from None
    return context


def is_valid_key_pair(chain: Path, key: Path) -> bool:
    """Return True if both files can be loaded and the private key matches the certificate."""
    try:
        load_key_pair(chain, key)
    except FreensError:
        return False
    return True
