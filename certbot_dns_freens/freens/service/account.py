"""The account's zones and what they hold, indexed, and shared between threads."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from dns.name import Name

from ..errors import FreensError
from ..memory import Memory
from ..names import ancestors, is_challenge_name, is_digest, show
from ..run import Run
from ..threads import Threads
from .api import Api, Entry, Record, Zone
from .lanes import LANES


class Listing:
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self._by_name: dict[Name, list[Record]] = {}
        for record in records:
            self._by_name.setdefault(record.name, []).append(record)

    def at(self, name: Name, kind: str | None = None) -> list[Record]:
        return [record for record in self._by_name.get(name, []) if kind in (None, record.type)]

    def find(self, entry: Entry) -> list[Record]:
        return [r for r in self.at(entry.name, entry.type) if r.content == entry.content]

    def digests(self, name: Name) -> list[Record]:
        return [record for record in self.at(name, "TXT") if is_digest(record.content)]

    def challenges(self) -> list[Record]:
        return [record for record in self.records if _is_challenge(record)]

    def handover(self, name: Name) -> list[Record]:
        """The zone's own NS records that send this name to other servers, if any do."""
        for above in reversed(list(ancestors(name))):
            records = self.at(above, "NS")
            if records and above != records[0].zone.name:
                return records
        return []

    @cached_property
    def lasting_names(self) -> set[Name]:
        """Names that exist in the sense of RFC 4592, and will once the challenges are gone."""
        names: set[Name] = set()
        for record in self.records:
            if not _is_challenge(record):
                for name in ancestors(record.name):
                    if name in names:
                        break
                    names.add(name)
        return names


def _is_challenge(record: Record) -> bool:
    return is_challenge_name(record.name) and record.type == "TXT" and is_digest(record.content)


class Account:
    def __init__(self, api: Api, threads: Threads, only_zone: Name | None) -> None:
        self._api = api
        self._threads = threads
        self._only_zone = only_zone
        self._memory = Memory()

    def all_zones(self, run: Run) -> dict[Name, Zone]:
        return self._memory.get("zones", lambda: {z.name: z for z in self._api.zones(run)}, run)

    def zones(self, run: Run) -> dict[Name, Zone]:
        """Those that the zone setting leaves."""
        zones = self.all_zones(run)
        if self._only_zone is None:
            return zones
        if self._only_zone not in zones:
            raise FreensError(
                f"The zone setting names a zone that is not in the account, {holding(zones)}.",
                "Correct or remove dns_freens_zone or FREENS_ZONE.",
            )
        return {self._only_zone: zones[self._only_zone]}

    def describe(self, run: Run) -> str:
        if self._only_zone:
            return f"the account, which the zone setting narrows to {show(self._only_zone)}"
        return f"the account, {holding(self.zones(run))}"

    def zone_for(self, name: Name, run: Run) -> Zone | None:
        zones = self.zones(run)
        return next((zones[above] for above in ancestors(name) if above in zones), None)

    def listing(self, zone: Zone, run: Run) -> Listing:
        """The zone as it has been at some time since `run.since`."""
        return self._memory.get(
            zone, lambda: Listing(self._api.records(zone, run)), run, fresh=True
        )

    def listings(self, zones: Iterable[Zone], run: Run) -> dict[Zone, Listing | FreensError]:
        return self._threads.each(lambda zone: self.listing(zone, run), zones, LANES, run)


def holding(zones: Iterable[Name]) -> str:
    names = sorted(map(show, zones))
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"which holds {', '.join(names[:3]) or 'no zones'}{more}"
