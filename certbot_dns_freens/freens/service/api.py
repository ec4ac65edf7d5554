"""The four FreeNS endpoints."""

from __future__ import annotations

import ipaddress
import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dns.name import Name

from ..errors import FreensError, printable
from ..names import read_name, show
from ..run import Run
from .https import CHECK_URL, ApiError, Https

MAX_LISTED_ITEMS = 120_000
MAX_SHOWN_CONTENT = 300


@dataclass(frozen=True)
class Zone:
    id: int
    name: Name = field(compare=False)
    active: bool = field(compare=False)
    # The only names that may be written. A relay says which; FreeNS itself has no such limit.
    granted: frozenset[Name | None] | None = field(default=None, compare=False)


class Entry(NamedTuple):
    """A record that should exist, or should not."""

    zone: Zone
    name: Name
    type: str
    content: str

    def __str__(self) -> str:
        return record_line(self.name, self.type, self.content)


class Record(NamedTuple):
    zone: Zone
    id: int
    name: Name
    type: str
    content: str
    ttl: int = 60
    priority: int | None = None

    @property
    def entry(self) -> Entry:
        return Entry(self.zone, self.name, self.type, self.content)

    @property
    def data(self) -> str:
        """The content as a zone file has it, for the types that keep a priority apart."""
        has_priority = self.priority is not None and self.type in ("MX", "SRV")
        return f"{self.priority} {self.content}" if has_priority else self.content


def record_line(name: Name, kind: str, content: str) -> str:
    content = printable(content, MAX_SHOWN_CONTENT)
    return f'{name} TXT "{content}"' if kind == "TXT" else f"{name} {printable(kind)} {content}"


class Api:
    def __init__(self, https: Https) -> None:
        self._https = https

    def zones(self, run: Run) -> list[Zone]:
        return [
            Zone(item["id"], name, item.get("is_active") not in (False, 0), _granted(item))
            for item in self._list("/domains", run, "domains", "name")
            if (name := read_name(str(item["name"] or ""))) and len(name) > 1
        ]

    def records(self, zone: Zone, run: Run) -> list[Record]:
        path = f"/domains/{zone.id}/records"
        try:
            items = self._list(path, run, "records", "name", "type", "content")
        except FreensError as error:
            problem = f"Cannot list {show(zone.name)}. {error.diagnosis.problem}"
            run.check()
            raise FreensError(problem, error.diagnosis.remedy) from None
        return [
            _record(zone, name, item)
            for item in items
            if (name := read_name(str(item["name"] or "@"), zone.name))
        ]

    def create(self, entry: Entry, ttl: int, run: Run) -> None:
        name = show(entry.name.relativize(entry.zone.name))
        body = {"name": name, "type": entry.type, "content": entry.content, "ttl": ttl}
        self._https.call("POST", f"/domains/{entry.zone.id}/records", run, body)

    def delete(self, record: Record, run: Run) -> None:
        try:
            self._https.call("DELETE", f"/domains/{record.zone.id}/records/{record.id}", run)
        except ApiError as error:
            if error.status != 404:
                raise

    def _list(self, path: str, run: Run, key: str, *fields: str) -> list[dict[str, Any]]:
        content = self._https.call("GET", path, run)
        # Counted before parsing, since a parsed item takes thirty times the room of a short one.
        if max(sum(map(content.count, b"{[")), content.count(b",") / 10) > MAX_LISTED_ITEMS:
            problem = f"The answer to GET {path} is over the limit of {MAX_LISTED_ITEMS:,} items."
            raise FreensError(problem, CHECK_URL)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            items = json.loads(content)[key]
            if items is None:  # how some servers write an empty list
                return []
            # An id goes into a URL, so nothing but an integer will do.
            if isinstance(items, list) and all(
                type(item["id"]) is int and item.keys() >= set(fields) for item in items
            ):
                return items
        raise FreensError(f"The answer to GET {path} is not a JSON list of {key}.", CHECK_URL)


def _granted(item: dict[str, Any]) -> frozenset[Name | None] | None:
    names = item.get("relay_grants")
    return frozenset(read_name(str(name)) for name in names) if isinstance(names, list) else None


def _record(zone: Zone, name: Name, item: dict[str, Any]) -> Record:
    kind, content = str(item["type"]).upper(), str(item["content"])
    if kind == "TXT" and len(content) > 1 and content[0] == content[-1] == '"':
        content = content[1:-1]
    if kind == "AAAA":  # one address has many spellings
        with suppress(ValueError):
            content = str(ipaddress.IPv6Address(content))
    ttl, priority = (item[f] if type(item.get(f)) is int else None for f in ("ttl", "priority"))
    return Record(zone, item["id"], name, kind, content, ttl or 60, priority)
