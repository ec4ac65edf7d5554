"""Prevent a challenge record from breaking DNS names that depend on a wildcard record.

Suppose that app.example.com has no records of its own, and resolves through this wildcard:

    *.example.com.  A  192.0.2.7

Creating a TXT record at _acme-challenge.app.example.com would stop app.example.com from resolving.
A wildcard applies only to names that do not exist (RFC 4592), and a name exists as soon as there is
a record anywhere under it.

To avoid this outage, the TXT record is created at *.example.com. The CA still finds the TXT value,
because the wildcard also matches _acme-challenge.app.example.com.

If the wildcard is a CNAME record, it cannot have a TXT record too. The CA follows the CNAME, so the
TXT record is created at the target of the CNAME.

A user who accepts the outage can turn off this workaround with the `allow_hiding` setting.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from dns.name import Name

from .names import ancestors, below, is_digest, show
from .records import Record, ZoneRecords

MAX_VALUES = 64
RECORD_OVERHEAD_BYTES = 13
# Let's Encrypt is reported to accept DNS responses of up to 4,096 bytes. This limit leaves room for
# the other parts of the response.
MAX_RECORD_BYTES = MAX_VALUES * (43 + RECORD_OVERHEAD_BYTES)


class WildcardConflict(NamedTuple):
    """Describes how a new record at `name` would stop other DNS names (`hosts`) from resolving.

    Suppose that app.example.com gets its address from the wildcard record *.example.com. If any
    subdomain of app.example.com has a record, the wildcard no longer applies to app.example.com
    (RFC 4592). So creating _acme-challenge.app.example.com would leave app.example.com without an
    address.
    """

    name: Name
    # The hosts that would stop resolving, starting with the one closest to the zone apex.
    hosts: list[Name]
    # The records of the wildcard, through which those hosts resolve now.
    records: list[Record]
    # True if a leftover challenge record has already stopped the hosts from resolving.
    is_already_offline: bool

    @property
    def wildcard(self) -> Name:
        return self.records[0].name

    @property
    def copies(self) -> list[Record]:
        """Return records that the user can add, so that a domain no longer depends on a wildcard.

        For example, if app.example.com resolves through *.example.com, the result has records named
        app.example.com and *.app.example.com. They have the same data as the wildcard's records.
        """
        names = [name for host in self.hosts for name in (host, below(host, "*"))]
        return [record._replace(name=name) for name in names for record in self.records]


def find_wildcard_conflict(
    zone_records: ZoneRecords, zone: Name, name: Name
) -> WildcardConflict | None:
    """Check whether a new record at `name` would stop other DNS names from resolving.

    Suppose that app.example.com gets its address from the wildcard record *.example.com. If any
    subdomain of app.example.com has a record, the wildcard no longer applies to app.example.com
    (RFC 4592). So creating _acme-challenge.app.example.com would leave app.example.com without an
    address.

    Return a description of the affected host names, or None if there are none.
    """
    if not zone_records.wildcards_above(name):
        return None
    created = names_created_by(zone_records, zone, name)
    # A name that starts with `_` or `*` is not a host name.
    hosts = [each for each in created if not each[0].startswith((b"_", b"*"))]
    if not hosts:
        return None
    records = zone_records.user_records(below(created[0].parent(), "*"))
    return (
        WildcardConflict(name, hosts, records, created[0] in zone_records.names)
        if records
        else None
    )


def names_created_by(zone_records: ZoneRecords, zone: Name, name: Name) -> list[Name]:
    """Return the DNS names that would come into existence if `name` got a record.

    A record makes its own name exist, and all its parent domains too. For example, in an empty zone
    example.com, the result for a.b.example.com is [b.example.com, a.b.example.com].

    Existing challenge records are ignored, because they will soon be deleted.
    """
    created: list[Name] = []
    for above in ancestors(name):
        if above == zone or above in zone_records.permanent_names:
            break
        created.insert(0, above)
    return created


def choose_wildcard(conflict: WildcardConflict | None, *, allow_hiding: bool) -> Name | None:
    """Return the wildcard DNS name at which to store a challenge's TXT record, or None.

    Suppose that app.example.com gets its address from *.example.com. A record at
    _acme-challenge.app.example.com would make the name app.example.com exist, so the wildcard would
    stop answering for it (RFC 4592). The argument `conflict` describes this problem.

    To avoid the outage, the TXT record is stored at *.example.com. The CA still finds the record,
    because the wildcard matches its query.

    Return None, which means "use the usual name", in these cases:

    - `conflict` is None, so there is no problem.
    - `allow_hiding` is True: the user accepts that app.example.com is offline during the challenge.
    - A leftover challenge record has already caused the outage. The wildcard then no longer matches
      the CA's query either, so a TXT record at the wildcard would be useless.
    """
    if conflict is None or conflict.is_already_offline or allow_hiding:
        return None
    return conflict.wildcard


def wildcard_cname_targets(records_by_zone: Iterable[ZoneRecords]) -> set[Name]:
    """Return the targets of all wildcard CNAME records in these zones.

    CNAME chains are followed. For example, *.example.com points to web.example.com, which points to
    lb.example.com. The result contains both web.example.com and lb.example.com.
    """
    aliases: dict[Name, list[Name]] = {}
    for zone_records in records_by_zone:
        aliases |= zone_records.aliases
    sources = [name for name in aliases if name.is_wild()]
    found: set[Name] = set()
    while sources:
        targets = set(aliases.get(sources.pop(), [])) - found
        found |= targets
        sources += targets
    return found


def why_unusable(zone_records: ZoneRecords, name: Name, values: Collection[str]) -> str | None:
    """Return the reason why TXT values cannot be added at a DNS wildcard, or None if they can.

    `name` is a wildcard such as *.example.com, or the target of a wildcard CNAME record. One
    possible reason is that `name` would have too many TXT records for one DNS response.
    """
    for kind in ("CNAME", "NS"):
        # Only a wildcard is checked, because the target of a CNAME may be a zone apex with NS
        # records.
        if name.is_wild() and zone_records.at(name, kind):
            return f"your wildcard is of type {kind}, so it cannot have TXT records too"
    # At these names, cleanup and `sweep` can tell a challenge from the user's own TXT records only
    # by the TTL and the format of the value.
    if not all(map(is_digest, values)):
        return (
            "this tool writes only dns-01 digests (43 base64url characters) at that name, and "
            "the given TXT value has another format"
        )
    texts = {record.content for record in zone_records.at(name, "TXT")}.union(values)
    size = sum(len(text.encode()) + RECORD_OVERHEAD_BYTES for text in texts)
    if len(texts) > MAX_VALUES:
        return (
            f"{show(name)} would then have {len(texts)} TXT values, and this tool allows at most "
            f"{MAX_VALUES}"
        )
    if size > MAX_RECORD_BYTES:
        return (
            f"the TXT values at {show(name)} would then total {size:,} bytes, and the limit is "
            f"{MAX_RECORD_BYTES:,} bytes"
        )
    return None
