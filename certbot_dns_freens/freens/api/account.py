"""The four FreeNS endpoints: the account's zones, a zone's records, create and delete."""

from __future__ import annotations

import ipaddress
import json
import math
import time
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable, TypeVar

from dns.name import Name

from ..cache import Cache
from ..context import Context
from ..errors import ApiError, FreensError, RateLimited, Transient
from ..names import ancestors, read_name, show
from ..records import WILDCARD_TTL, Entry, Listing, Record, Zone
from .http import HttpClient
from .pool import MAX_CONNECTIONS
from .responses import CHECK_URL

MAX_LISTED_ITEMS = 120_000

T = TypeVar("T")


class Account:
    def __init__(self, http: HttpClient, only_zone: Name | None) -> None:
        self._http = http
        self._only_zone = only_zone
        self._cache = Cache()

    def create(self, ctx: Context, entry: Entry, ttl: int) -> None:
        """A create that may have been stored is not repeated: it raises `Transient`."""
        path = f"/domains/{entry.zone.id}/records"
        name = show(entry.name.relativize(entry.zone.name))
        if entry.type == "TXT" and entry.name.is_wild():
            ttl = WILDCARD_TTL
        body = {"name": name, "type": entry.type, "content": entry.content, "ttl": ttl}
        self._http.retry(ctx, lambda: self._http.attempt(ctx, "POST", path, body), on=RateLimited)

    def delete(self, ctx: Context, record: Record) -> None:
        path = f"/domains/{record.zone.id}/records/{record.id}"
        try:
            self._http.retry(ctx, lambda: self._http.attempt(ctx, "DELETE", path))
        except ApiError as error:
            if error.status != 404:
                raise

    def listing(self, ctx: Context, zone: Zone, newer_than: float = -math.inf) -> Listing:
        """The zone as it has been at some time since the phase began, and since `newer_than`."""

        def fetch() -> Listing:
            path = f"/domains/{zone.id}/records"
            items = self._get_list(ctx, path, "records", {"name", "type", "content"})
            records = [_record(zone, item) for item in items]
            return Listing(record for record in records if record)

        try:
            return self._shared(ctx, zone, fetch, max(ctx.started, newer_than))
        except ApiError as error:
            problem = f"Cannot list {show(zone.name)}. {error.diagnosis.problem}"
            raise error.reworded(problem, error.diagnosis.remedy) from None

    def listings(
        self, ctx: Context, zones: Iterable[Zone], newer_than: float = -math.inf
    ) -> dict[Zone, Listing | FreensError]:
        return ctx.map(lambda zone: self.listing(ctx, zone, newer_than), zones, MAX_CONNECTIONS)

    def zones(self, ctx: Context, names: Iterable[Name] = ()) -> dict[Name, Zone]:
        """The zones with these names, or else all that the zone setting leaves."""
        zones = self._all_zones(ctx)
        named = {}
        for name in names:
            if name not in zones:
                problem = f"{show(name)} is not a zone of the account, {_holding(zones)}."
                raise FreensError(problem, "Name a zone, or none.")
            named[name] = zones[name]
        if named or self._only_zone is None:
            return named or zones
        if self._only_zone not in zones:
            raise FreensError(
                f"The zone setting names a zone that is not in the account, {_holding(zones)}.",
                "Correct or remove dns_freens_zone or FREENS_ZONE.",
            )
        return {self._only_zone: zones[self._only_zone]}

    def zone_for(self, ctx: Context, name: Name) -> Zone | None:
        """The most specific zone that holds the name."""
        zones = self.zones(ctx)
        for above in ancestors(name):
            if zone := zones.get(above):
                return zone
        return None

    def describe(self, ctx: Context) -> str:
        if self._only_zone:
            return f"the account, which the zone setting narrows to {show(self._only_zone)}"
        return f"the account, {_holding(self.zones(ctx))}"

    def try_key(self, ctx: Context) -> None:
        """Make a call, whatever is in the cache."""
        self._all_zones(ctx, newer_than=time.monotonic())

    def _all_zones(self, ctx: Context, newer_than: float = -math.inf) -> dict[Name, Zone]:
        def fetch() -> dict[Name, Zone]:
            zones = map(_zone, self._get_list(ctx, "/domains", "domains", {"name"}))
            return {zone.name: zone for zone in zones if zone}

        return self._shared(ctx, "zones", fetch, newer_than)

    def _shared(self, ctx: Context, key: Hashable, fetch: Callable[[], T], newer_than: float) -> T:
        """Callers share each attempt, but each retries on a budget of its own."""

        def attempt() -> T:
            nonlocal newer_than
            try:
                return self._cache.get(ctx, key, fetch, newer_than)
            except Transient:
                newer_than = time.monotonic()
                raise

        return self._http.retry(ctx, attempt)

    def _get_list(
        self, ctx: Context, path: str, key: str, fields: set[str]
    ) -> list[dict[str, Any]]:
        content = self._http.attempt(ctx, "GET", path)
        # Counted before parsing, since a parsed item takes thirty times the room of a short one.
        containers = content.count(b"{") + content.count(b"[")
        if containers > MAX_LISTED_ITEMS or content.count(b",") > 10 * MAX_LISTED_ITEMS:
            problem = f"The answer to GET {path} is over the limit of {MAX_LISTED_ITEMS:,} items."
            raise ApiError(problem, CHECK_URL)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            items = json.loads(content)[key]
            if items is None:  # how some servers write an empty list
                return []
            if isinstance(items, list) and all(_is_item(item, fields) for item in items):
                return items
        raise ApiError(f"The answer to GET {path} is not a JSON list of {key}.", CHECK_URL)


def _holding(zones: Iterable[Name]) -> str:
    names = sorted(map(show, zones))
    if not names:
        return "which holds no zones"
    if len(names) > 3:
        return f"which holds {', '.join(names[:3])} and {len(names) - 3} more"
    return f"which holds {', '.join(names)}"


def _is_item(item: Any, fields: set[str]) -> bool:
    # An id goes into a URL, so nothing but an integer will do.
    return isinstance(item, dict) and _integer(item, "id") is not None and item.keys() >= fields


def _integer(item: dict[str, Any], field: str) -> int | None:
    value = item.get(field)
    return value if type(value) is int else None


def _zone(item: dict[str, Any]) -> Zone | None:
    name = read_name(str(item["name"] or ""))
    if name is None or len(name) < 2:
        return None
    zone = Zone(item["id"], name, item.get("is_active") not in (False, 0))
    granted = item.get("relay_grants", item.get("relay_names"))
    if not isinstance(granted, list):
        return zone
    subtrees = _names(item.get("relay_subtrees"))
    return replace(zone, granted=frozenset(_names(granted)), granted_subtrees=tuple(subtrees))


def _names(texts: Any) -> list[Name]:
    if not isinstance(texts, list):
        return []
    return list(filter(None, (read_name(str(text)) for text in texts)))


def _record(zone: Zone, item: dict[str, Any]) -> Record | None:
    name = read_name(str(item["name"] or "@"), zone.name)
    if name is None:
        return None
    kind = str(item["type"]).upper()
    content = str(item["content"])
    if kind == "TXT" and len(content) > 1 and content[0] == content[-1] == '"':
        content = content[1:-1]
    if kind == "AAAA":  # one address has many spellings
        with suppress(ValueError):
            content = str(ipaddress.IPv6Address(content))
    ttl = _integer(item, "ttl") or 60
    return Record(zone, item["id"], name, kind, content, ttl, _integer(item, "priority"))
