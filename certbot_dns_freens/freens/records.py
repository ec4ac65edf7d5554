"""Data classes for challenges, zones and DNS records.

A challenge record is a TXT record, normally with a name like _acme-challenge.app.example.com.

If app.example.com gets its address from the DNS wildcard *.example.com, a record with that name
would stop app.example.com from resolving (RFC 4592). The plugin then creates the TXT record at
*.example.com itself, or at the wildcard's target if the wildcard is a CNAME. The code calls this a
"fallback name". The CA still finds the record, because the wildcard answers its query.

The user might have unrelated TXT records at a fallback name. The plugin gives its own records there
a fixed TTL, WILDCARD_TTL, so that it can recognize them later.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import dns.name
from dns.name import Name

from .errors import printable
from .names import ancestors, is_challenge_name, is_digest, read_name

ADDRESS_TYPES = ("A", "AAAA")
TYPES_WITH_TARGET_NAME = ("CNAME", "MX", "NS", "SRV")
MAX_SHOWN_CONTENT = 300
# The test TXT value that `freens-acme check` writes starts with this prefix. No CA reads that
# value.
PROBE_PREFIX = "freens-acme-check-"
# This TTL marks challenge records at a wildcard name or at its CNAME target. See the module
# docstring.
WILDCARD_TTL = 60
DEFAULT_TTL = 60


def challenge_ttl(name: Name, setting: int, *, is_fallback_name: bool = False) -> int:
    """Return the TTL for a challenge TXT record at `name`.

    Normally, this is `setting`, the TTL that the user has configured.

    The TTL is always 60 seconds if `name` is a DNS wildcard such as *.example.com, or is the target
    of a wildcard CNAME (`is_fallback_name`). The user might have TXT records at those names too,
    and the fixed TTL lets the plugin recognize its own.
    """
    return WILDCARD_TTL if is_fallback_name or name.is_wild() else setting


class Challenge(NamedTuple):
    """A dns-01 challenge: the TXT record's name and value.

    The name is fully qualified, such as `_acme-challenge.dev.example.com`.
    """

    name: str
    value: str


@dataclass(frozen=True)
class Zone:
    id: int
    name: Name = field(compare=False)
    active: bool = field(compare=False)
    # A relay lets a client write only the `granted` names, and challenge names within `subtrees`.
    # FreeNS itself has no such restriction, so `granted` is None without a relay.
    granted: frozenset[Name] | None = field(default=None, compare=False)
    subtrees: tuple[Name, ...] = field(default=(), compare=False)

    def allows(self, name: Name) -> bool:
        """Return True if this program is allowed to write records at `name`.

        With a FreeNS API key, every name in the zone is allowed. If the requests go through the
        relay (a proxy for the FreeNS API), only the names that the relay has granted are allowed.
        """
        if self.granted is None or name in self.granted:
            return True
        return self.is_in_subtree(name) and is_challenge_name(name)

    def is_in_subtree(self, name: Name) -> bool:
        return any(name.is_subdomain(base) for base in self.subtrees)


class Entry(NamedTuple):
    """A DNS record to create or delete, identified by its content rather than by a FreeNS id."""

    zone: Zone
    name: Name
    type: str
    content: str

    def __str__(self) -> str:
        return record_line(self.name, self.type, self.content)

    def __hash__(self) -> int:
        # Hash the labels directly, because dnspython's Name.__hash__ is slow.
        return hash((b".".join(self.name.labels).lower(), self.content))


class Record(NamedTuple):
    """An existing DNS record, as returned by the FreeNS API."""

    zone: Zone
    id: int
    name: Name
    type: str
    content: str
    ttl: int = 60
    priority: int | None = None

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def entry(self) -> Entry:
        return Entry(self.zone, self.name, self.type, self.content)

    @property
    def data(self) -> str:
        """Return the record's data as in a zone file, including the priority for MX and SRV."""
        if self.priority is not None and self.type in ("MX", "SRV"):
            return f"{self.priority} {self.content}"
        return self.content

    @property
    def target(self) -> Name:
        """Return the target of this CNAME record, or the root name if the target is invalid."""
        if self.content == "@":
            return self.zone.name
        return read_name(self.content) or dns.name.root

    @property
    def is_challenge(self) -> bool:
        """Return True if this looks like a dns-01 challenge record, whichever client created it."""
        if self.name.is_wild():
            return self.has_fallback_mark
        return self.type == "TXT" and is_digest(self.content) and is_challenge_name(self.name)

    @property
    def has_fallback_mark(self) -> bool:
        """Return True if this is a TXT record with a dns-01 value and a TTL of 60 seconds.

        The plugin sometimes creates a challenge record at a DNS wildcard such as *.example.com,
        where the user might have TXT records too. The plugin recognizes its own records there by
        this TTL.
        """
        return self.type == "TXT" and is_digest(self.content) and self.ttl == WILDCARD_TTL

    def is_sweepable_challenge(self, ttl_setting: int) -> bool:
        """Return True if this is a challenge record that `freens-acme sweep` is allowed to delete.

        The record must have a TTL that this plugin uses: 60 seconds, or the configured
        `ttl_setting`. A record with another TTL was probably created by another service, such as a
        CDN.
        """
        return self.is_challenge and self.ttl in (DEFAULT_TTL, ttl_setting)


class ZoneRecords:
    """A snapshot of a zone's records, indexed by name."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = list(records)
        self._leftovers: dict[int, list[Record]] = {}
        self._by_name: dict[Name, list[Record]] = {}
        for record in self.records:
            self._by_name.setdefault(record.name, []).append(record)

    def at(self, name: Name, kind: str | None = None) -> list[Record]:
        """Return the records at `name`. If `kind` is given, return only records of that type."""
        return [record for record in self._by_name.get(name, []) if kind in (None, record.type)]

    def find(self, entry: Entry) -> list[Record]:
        """Return the records that have the same name, type and content as `entry`."""
        records = self.at(entry.name, entry.type)
        return [record for record in records if record.content == entry.content]

    def digests(self, name: Name, *, is_fallback_name: bool = False) -> list[Record]:
        """Return the TXT records at `name` that contain dns-01 values.

        `name` might be a DNS wildcard such as *.example.com, or the target of a wildcard CNAME
        (`is_fallback_name`). At those names, the user might have TXT records that only look like
        dns-01 values. So return only the records that have the plugin's fixed TTL of 60 seconds.
        """
        # At a wildcard, and at the target of a wildcard CNAME, the plugin always uses WILDCARD_TTL.
        # A record there with another TTL belongs to the user.
        records = self.at(name, "TXT")
        if is_fallback_name or name.is_wild():
            return [record for record in records if record.has_fallback_mark]
        return [record for record in records if is_digest(record.content)]

    def user_records(self, name: Name) -> list[Record]:
        """Return the user's own records at `name`: all records except dns-01 challenge records."""
        return [record for record in self.at(name) if not record.is_challenge]

    def leftovers(self, ttl_setting: int) -> list[Record]:
        """Return the challenge records that the `freens-acme sweep` command is allowed to delete.

        The result includes only records with a TTL that this plugin uses: 60 seconds, or the
        configured `ttl_setting`. A record with another TTL was probably created by another program.
        """
        # The result is cached, because `freens-acme check` calls this once for each domain.
        if ttl_setting not in self._leftovers:
            found = [each for each in self.challenges if each.is_sweepable_challenge(ttl_setting)]
            self._leftovers[ttl_setting] = found
        return self._leftovers[ttl_setting]

    @cached_property
    def texts(self) -> set[str]:
        """Return the values of all TXT records in the zone."""
        return {record.content for record in self.records if record.type == "TXT"}

    @cached_property
    def challenges(self) -> list[Record]:
        return [record for record in self.records if record.is_challenge]

    def delegation(self, name: Name) -> list[Record]:
        """Return the NS records that delegate `name` to a child zone, or an empty list.

        For example, in the zone example.com, NS records at dev.example.com delegate both
        dev.example.com and app.dev.example.com. The NS records of example.com itself do not count.
        """
        if not self._delegated_names:
            return []
        for above in reversed(list(ancestors(name))):
            if above in self._delegated_names:
                return self.at(above, "NS")
        return []

    @cached_property
    def aliases(self) -> dict[Name, list[Name]]:
        """Map each name that has a CNAME record to its CNAME targets."""
        aliases: dict[Name, list[Name]] = {}
        for record in self.records:
            if record.type == "CNAME":
                aliases.setdefault(record.name, []).append(record.target)
        return aliases

    @property
    def wildcards(self) -> list[Name]:
        return list(self._wildcards.values())

    def wildcards_above(self, name: Name) -> list[Name]:
        """Return the zone's wildcard names that could match `name`, most specific first."""
        if not self._wildcards or len(name) < 2:
            return []
        parents = ancestors(name.parent())
        return [self._wildcards[parent] for parent in parents if parent in self._wildcards]

    @cached_property
    def permanent_names(self) -> set[Name]:
        """Return the names that will still exist after all challenge records are removed.

        A name exists if it has a record or if any name below it has a record (RFC 4592).
        """
        return _with_ancestors(record.name for record in self.records if not record.is_challenge)

    @cached_property
    def names(self) -> set[Name]:
        """Return every name that has a record, and all parent domains of those names."""
        return _with_ancestors(self._by_name)

    @cached_property
    def _wildcards(self) -> dict[Name, Name]:
        return {name.parent(): name for name in self._by_name if name.is_wild()}

    @cached_property
    def _delegated_names(self) -> set[Name]:
        records = [record for record in self.records if record.type == "NS"]
        return {record.name for record in records if record.name != record.zone.name}


def _with_ancestors(owners: Iterable[Name]) -> set[Name]:
    names = set(owners)
    for parent in {name.labels[1:] for name in names}:
        names.update(ancestors(Name(parent)))
    return names


def record_line(name: Name | str, kind: str, content: str) -> str:
    """Format a record like a zone file line, such as `app.example.com. A 192.0.2.1`."""
    content = printable(content, MAX_SHOWN_CONTENT)
    if kind == "TXT":
        return f'{name} TXT "{content}"'
    if kind in TYPES_WITH_TARGET_NAME and not content.endswith((".", "@")):
        content += "."  # Without the dot, a zone file would treat the name as relative.
    return f"{name} {printable(kind)} {content}"
