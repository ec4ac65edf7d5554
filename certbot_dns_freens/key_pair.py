"""Loading a certificate with its key. It is apart so that the relay need not load cryptography."""

from __future__ import annotations

import ssl
from pathlib import Path

from .files import check_readable
from .freens.errors import FreensError


def load_pair(chain: Path, key: Path) -> ssl.SSLContext:
    """Load a certificate and its key as a server would, or raise an error."""
    check_readable(chain)
    check_readable(key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(chain, key, password="")
    except OSError:
        raise FreensError(f"{chain} and {key} are not a certificate and its key.") from None
    return context


def is_pair(chain: Path, key: Path) -> bool:
    try:
        load_pair(chain, key)
    except FreensError:
        return False
    return True
