"""The wildcard rule: a value goes at the wildcard if a record of its own would hide a host.

A wildcard answers only for names that do not exist, and a record makes every name above it exist
(RFC 4592). So `_acme-challenge.app` takes `app` away from `*`. But the wildcard that answers for
`app` also answers for `_acme-challenge.app`, so a TXT record at `*` proves the name and hides none.

No record can stand beside a CNAME. The CA follows one at `*`, so the value goes where that leads.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from dns.name import Name

from .names import ancestors, below, is_digest, show
from .records import Record, ZoneRecords

MAX_VALUES = 64
RECORD_OVERHEAD_BYTES = 13
# Let's Encrypt is reported to read 4,096 bytes of an answer. This leaves room for the rest of it.
MAX_RECORD_BYTES = MAX_VALUES * (43 + RECORD_OVERHEAD_BYTES)


class Hiding(NamedTuple):
    """What a record at `name` would take away from a wildcard."""

    name: Name
    hosts: list[Name]  # from the top down
    records: list[Record]  # the wildcard's own, which answer for those hosts now
    is_hidden_already: bool  # by a leftover challenge record

    @property
    def wildcard(self) -> Name:
        return self.records[0].name

    @property
    def copies(self) -> list[Record]:
        """Return the records that would keep the hosts, and the names below them, as they are."""
        names = [name for host in self.hosts for name in (host, below(host, "*"))]
        return [record._replace(name=name) for name in names for record in self.records]


def find_hiding(listing: ZoneRecords, zone: Name, name: Name) -> Hiding | None:
    """Return what a record at `name` would hide, or None if it would hide no host."""
    if not listing.wildcards_above(name):
        return None
    created = names_created_by(listing, zone, name)
    hosts = [each for each in created if not each[0].startswith((b"_", b"*"))]
    if not hosts:
        return None
    records = listing.owners_records(below(created[0].parent(), "*"))
    return Hiding(name, hosts, records, created[0] in listing.names) if records else None


def names_created_by(listing: ZoneRecords, zone: Name, name: Name) -> list[Name]:
    """Return the names that a record at `name` would bring into existence, from the top down."""
    created: list[Name] = []
    for above in ancestors(name):
        if above == zone or above in listing.permanent_names:
            break
        created.insert(0, above)
    return created


def choose_wildcard(hiding: Hiding | None, *, allow_hiding: bool) -> Name | None:
    """Return the wildcard that has to take the value, or None if the challenge name takes it."""
    if hiding is None or hiding.is_hidden_already or allow_hiding:
        return None
    return hiding.wildcard


def wildcard_cname_targets(listings: Iterable[ZoneRecords]) -> set[Name]:
    """Return the names that the `*` CNAMEs of these zones lead to, directly or by other aliases."""
    aliases: dict[Name, list[Name]] = {}
    for listing in listings:
        aliases |= listing.aliases
    sources = [name for name in aliases if name.is_wild()]
    found: set[Name] = set()
    while sources:
        targets = set(aliases.get(sources.pop(), [])) - found
        found |= targets
        sources += targets
    return found


def why_unusable(listing: ZoneRecords, name: Name, values: Collection[str]) -> str | None:
    """Return why a wildcard, or its CNAME's target, cannot take these values. None if it can."""
    for kind in ("CNAME", "NS"):
        if name.is_wild() and listing.at(name, kind):  # an apex may list its own NS
            return f"no TXT record can stand beside the {kind} at {show(name)}"
    # Clean-up and `sweep` tell a value there from the owner's own records by its shape.
    if not all(map(is_digest, values)):
        return f"{show(name)} takes only dns-01 values, of 43 base64url characters"
    texts = {record.content for record in listing.at(name, "TXT")}.union(values)
    size = sum(len(text.encode()) + RECORD_OVERHEAD_BYTES for text in texts)
    if len(texts) > MAX_VALUES or size > MAX_RECORD_BYTES:
        return (
            f"{show(name)} would hold {len(texts)} TXT values in {size:,} bytes, over the "
            f"limit of {MAX_VALUES} values or {MAX_RECORD_BYTES:,} bytes"
        )
    return None
