"""Challenges, zones and records, as plain data."""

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
NAMING_TYPES = ("CNAME", "MX", "NS", "SRV")
MAX_SHOWN_CONTENT = 300
PROBE_PREFIX = "freens-acme-check-"  # of the value that `check` writes, which no CA reads
# A value at a wildcard, or at the target of its CNAME, has no `_acme-challenge` in its name. Its
# shape and this TTL mark it.
WILDCARD_TTL = 60
DEFAULT_TTL = 60


def challenge_ttl(name: Name, setting: int, *, is_detour: bool = False) -> int:
    """Return the TTL for a challenge's record at a name, given the `ttl` setting."""
    return WILDCARD_TTL if is_detour or name.is_wild() else setting


class Challenge(NamedTuple):
    """A TXT record's full name, such as `_acme-challenge.dev.example.com`, and its value."""

    name: str
    value: str


@dataclass(frozen=True)
class Zone:
    id: int
    name: Name = field(compare=False)
    active: bool = field(compare=False)
    # The only names that may be written. A relay says which; FreeNS itself has no such limit.
    granted: frozenset[Name] | None = field(default=None, compare=False)
    subtrees: tuple[Name, ...] = field(default=(), compare=False)

    def allows(self, name: Name) -> bool:
        if self.granted is None or name in self.granted:
            return True
        return self.is_in_subtree(name) and is_challenge_name(name)

    def is_in_subtree(self, name: Name) -> bool:
        return any(name.is_subdomain(base) for base in self.subtrees)


class Entry(NamedTuple):
    """A record that should exist, or should not."""

    zone: Zone
    name: Name
    type: str
    content: str

    def __str__(self) -> str:
        return record_line(self.name, self.type, self.content)

    def __hash__(self) -> int:
        return hash((b".".join(self.name.labels).lower(), self.content))  # a Name's own is slow


class Record(NamedTuple):
    """A record that FreeNS has listed."""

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
        """Return the content as a zone file has it, with the priority where there is one."""
        if self.priority is not None and self.type in ("MX", "SRV"):
            return f"{self.priority} {self.content}"
        return self.content

    @property
    def target(self) -> Name:
        """Return the target of a CNAME, or the root if it cannot be read."""
        if self.content == "@":
            return self.zone.name
        return read_name(self.content) or dns.name.root

    @property
    def is_challenge(self) -> bool:
        """Tell whether this has the name and the shape of a dns-01 record, whoever wrote it."""
        if self.name.is_wild():
            return self.has_detour_mark
        return self.type == "TXT" and is_digest(self.content) and is_challenge_name(self.name)

    @property
    def has_detour_mark(self) -> bool:
        return self.type == "TXT" and is_digest(self.content) and self.ttl == WILDCARD_TTL

    def looks_like_ours(self, ttl_setting: int) -> bool:
        """Tell whether this is a challenge with a TTL that we write, unlike a CDN's token."""
        return self.is_challenge and self.ttl in (DEFAULT_TTL, ttl_setting)


class ZoneRecords:
    """A zone's records at one moment."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = list(records)
        self._leftovers: dict[int, list[Record]] = {}
        self._by_name: dict[Name, list[Record]] = {}
        for record in self.records:
            self._by_name.setdefault(record.name, []).append(record)

    def at(self, name: Name, kind: str | None = None) -> list[Record]:
        return [record for record in self._by_name.get(name, []) if kind in (None, record.type)]

    def find(self, entry: Entry) -> list[Record]:
        records = self.at(entry.name, entry.type)
        return [record for record in records if record.content == entry.content]

    def digests(self, name: Name, *, is_detour: bool = False) -> list[Record]:
        """Return the dns-01 records at a name. Among the owner's, only marked ones count."""
        records = self.at(name, "TXT")
        if is_detour or name.is_wild():
            return [record for record in records if record.has_detour_mark]
        return [record for record in records if is_digest(record.content)]

    def owners_records(self, name: Name) -> list[Record]:
        """Return the records at a name, less any challenges."""
        return [record for record in self.at(name) if not record.is_challenge]

    def leftovers(self, ttl_setting: int) -> list[Record]:
        """Return the challenge records that `sweep` may delete."""
        if ttl_setting not in self._leftovers:  # `check` asks once for each name
            found = [each for each in self.challenges if each.looks_like_ours(ttl_setting)]
            self._leftovers[ttl_setting] = found
        return self._leftovers[ttl_setting]

    @cached_property
    def texts(self) -> set[str]:
        return {record.content for record in self.records if record.type == "TXT"}

    @cached_property
    def challenges(self) -> list[Record]:
        return [record for record in self.records if record.is_challenge]

    def delegation(self, name: Name) -> list[Record]:
        """Return the zone's own NS records that send this name to other servers, if any do."""
        if not self._delegated_names:
            return []
        for above in reversed(list(ancestors(name))):
            if above in self._delegated_names:
                return self.at(above, "NS")
        return []

    @cached_property
    def aliases(self) -> dict[Name, list[Name]]:
        """Return the targets of each name that has a CNAME."""
        aliases: dict[Name, list[Name]] = {}
        for record in self.records:
            if record.type == "CNAME":
                aliases.setdefault(record.name, []).append(record.target)
        return aliases

    @property
    def wildcards(self) -> list[Name]:
        return list(self._wildcards.values())

    def wildcards_above(self, name: Name) -> list[Name]:
        if not self._wildcards or len(name) < 2:
            return []
        parents = ancestors(name.parent())
        return [self._wildcards[parent] for parent in parents if parent in self._wildcards]

    @cached_property
    def permanent_names(self) -> set[Name]:
        """Return the names that exist (RFC 4592), and still will once the challenges are gone."""
        return _with_ancestors(record.name for record in self.records if not record.is_challenge)

    @cached_property
    def names(self) -> set[Name]:
        """Return the names that exist now."""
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
    content = printable(content, MAX_SHOWN_CONTENT)
    if kind == "TXT":
        return f'{name} TXT "{content}"'
    if kind in NAMING_TYPES and not content.endswith((".", "@")):
        content += "."  # or a zone file would take it for a relative name
    return f"{name} {printable(kind)} {content}"
