"""Whether a zone is signed with a key that its parent's DS records name (RFC 4034).

Signatures are checked for their key and their dates, not verified.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from typing import Any

from dns.name import Name

from ..dns_facts import Signing
from ..names import show
from .delegation import where_to_change
from .findings import Finding, failure, mark_transient, ok, warning

DIGESTS = {1: "sha1", 2: "sha256", 4: "sha384"}


def check_signing(signing: Signing) -> Finding | None:
    """Judge a zone's DNSSEC. Return None if its parent has no DS record that resolvers use."""
    cut = signing.cut
    keys = signing.keys
    zone = show(cut.name)
    if error := signing.error or (keys and keys.error):
        problem = f"Cannot tell whether the DNSSEC of {zone} is sound: {error}."
        remedy = "A CA that validates will fail if it gets no answer either."
        return mark_transient(warning("dnssec", problem, remedy))
    usable = [ds for ds in signing.ds if ds.digest_type in DIGESTS]
    if not (usable and keys):
        return None
    named = [
        ds for ds in usable if any(_is_digest_of(ds, cut.name, key) for key in keys.found("DNSKEY"))
    ]
    tags = {ds.key_tag for ds in named}
    expiries = [each.expiration for each in keys.found("RRSIG") if each.key_tag in tags]
    if expiries and max(expiries) > time.time():
        return ok("dnssec", f"{zone} is signed with the key in its DS record")
    fault = "the zone's signature has expired" if expiries else "it is not signed with that key"
    records = "; ".join(f"{cut.name} DS {ds.to_text()}" for ds in usable[:4])
    return failure(
        "dnssec",
        f"{show(cut.parent_name)} has a DS record for {zone}, but {fault}. A CA that validates "
        f"DNSSEC gets SERVFAIL. The record: `{records}`.",
        f"{where_to_change(cut)}, delete that DS record, or have the zone signed with its key.",
    )


def is_certain(signing: Signing, others: Sequence[Signing]) -> bool:
    """Tell whether resolvers heed a zone's DS record: each zone above must have one too."""
    signed = {other.cut.name for other in others if other.ds}
    cut = signing.cut.parent
    while cut and not cut.is_top and cut.name in signed:
        cut = cut.parent
    return cut is None or cut.is_top


def _is_digest_of(ds: Any, zone: Name, key: Any) -> bool:
    # dns.dnssec would load cryptography, and refuses SHA-1 in some versions.
    owner_and_key = zone.to_digestable() + key.to_digestable(zone)
    return bool(hashlib.new(DIGESTS[ds.digest_type], owner_and_key).digest() == ds.digest)
