"""A certificate's links in `live/`, and its files in `archive/`."""

from __future__ import annotations

from contextlib import suppress

from ...certificate import (
    Certificate,
    read_any_certificate,
)
from ...freens.errors import FreensError
from ...key_pair import load_pair
from .lineage import Lineage

KINDS = ("cert", "privkey", "chain", "fullchain")


def check_files(lineage: Lineage, certificate: Certificate) -> None:
    """Check the four links, and that they lead to one certificate and its key."""
    for kind in KINDS:
        link = lineage.file(kind)
        if not lineage.setting(kind):
            raise FreensError(f"{lineage.path} has no line for {kind}.")
        if link.exists() and not link.is_symlink():
            raise FreensError(f"{link} is a plain file, where certbot needs a link.")
    load_pair(lineage.file("fullchain"), lineage.file("privkey"))
    read_any_certificate(lineage.file("chain"))
    if read_any_certificate(lineage.file("fullchain")).serial != certificate.serial:
        raise FreensError(f"{lineage.file('fullchain')} holds another certificate.")


def former_serials(lineage: Lineage) -> list[str]:
    serials = []
    for path in lineage.file("cert").resolve().parent.glob("cert[0-9]*.pem"):
        with suppress(FreensError):
            serials.append(read_any_certificate(path).serial)
    return serials
