"""Check the DNSSEC set-up of a zone (RFC 4034).

The zone must be signed with a key that matches a DS record in the parent zone. Only the key tag and
the expiry time of a signature are checked. The signature itself is not verified.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from typing import Any

from dns.name import Name

from ..dns_facts import DnssecRecords
from ..names import show
from .delegation import where_to_change
from .findings import Finding, failure, mark_transient, ok, warning

DIGESTS = {1: "sha1", 2: "sha256", 4: "sha384"}


def check_zone_signature(dnssec_records: DnssecRecords) -> Finding | None:
    """Check that a zone has an unexpired signature from a key that matches its DS records.

    Return the result of the check. Return None if the parent zone has no DS record with a supported
    digest type. Resolvers treat such a zone as unsigned.
    """
    zone_cut = dnssec_records.zone_cut
    keys = dnssec_records.keys
    zone = show(zone_cut.name)
    if error := dnssec_records.error or (keys and keys.error):
        problem = f"Cannot check the DNSSEC records of {zone}: {error}."
        remedy = (
            "Validation will fail if the CA checks DNSSEC and gets no answer either. "
            "If the problem continues, contact the DNS provider."
        )
        return mark_transient(warning("dnssec", problem, remedy))
    usable = [ds for ds in dnssec_records.ds if ds.digest_type in DIGESTS]
    if not (usable and keys):
        return None
    named = [
        ds
        for ds in usable
        if any(_is_digest_of(ds, zone_cut.name, key) for key in keys.found("DNSKEY"))
    ]
    tags = {ds.key_tag for ds in named}
    expiries = [each.expiration for each in keys.found("RRSIG") if each.key_tag in tags]
    if expiries and max(expiries) > time.time():
        return ok("dnssec", f"{zone} is signed with the DNSSEC key that its DS record refers to.")
    fault = "The zone is not signed with the key that its DS record refers to"
    if expiries:
        fault = "The zone's signature has expired"
    records = "; ".join(f"{zone_cut.name} DS {ds.to_text()}" for ds in usable[:4])
    return failure(
        "dnssec",
        f"DNSSEC is broken for {zone}, so a CA that validates DNSSEC will get SERVFAIL and refuse "
        f'to issue. {fault}. The parent zone "{show(zone_cut.parent_name)}" contains `{records}`.',
        f"{where_to_change(zone_cut)}, delete the DS records of {zone}, which turns off DNSSEC. "
        f"Or ask the DNS provider to sign {zone} again, with the key that matches the DS record.",
    )


def has_chain_of_trust(dnssec_records: DnssecRecords, others: Sequence[DnssecRecords]) -> bool:
    """Return True if the DNSSEC chain of trust is unbroken above a zone.

    For example, the zone dev.lab.example.com is below the zones lab.example.com and example.com.
    There must be a DS record for each of those two zones. If one is missing, resolvers do not
    validate dev.lab.example.com. The TLD and the root are assumed to be signed.

    `dnssec_records` contains the DNSSEC records of the zone, and `others` contains those of the
    zones above it.
    """
    signed = {other.zone_cut.name for other in others if other.ds}
    zone_cut = dnssec_records.zone_cut.parent
    while zone_cut and not zone_cut.is_root_or_tld and zone_cut.name in signed:
        zone_cut = zone_cut.parent
    return zone_cut is None or zone_cut.is_root_or_tld


def _is_digest_of(ds: Any, zone: Name, key: Any) -> bool:
    """Return True if the DS record contains the digest of this DNSKEY record of the zone."""
    # dns.dnssec is not used, because it imports cryptography and some versions reject SHA-1.
    owner_and_key = zone.to_digestable() + key.to_digestable(zone)
    return bool(hashlib.new(DIGESTS[ds.digest_type], owner_and_key).digest() == ds.digest)
