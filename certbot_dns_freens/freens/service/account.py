"""The account's zones and what they hold, fetched once and indexed."""

from __future__ import annotations

import re
from functools import cached_property

from dns.name import Name

from ..errors import FreensError
from ..names import CHALLENGE_LABEL, ancestors, show
from .api import Api, Record, Txt, Zone


class Listing:
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self._by_name: dict[Name, list[Record]] = {}
        self._txt: dict[tuple[Name, str], list[Record]] = {}
        for record in records:
            self._by_name.setdefault(record.name, []).append(record)
            if record.type == "TXT":
                self._txt.setdefault((record.name, record.content), []).append(record)

    def at(self, name: Name, kind: str | None = None) -> list[Record]:
        return [record for record in self._by_name.get(name, []) if kind in (None, record.type)]

    def txt(self, name: Name, value: str) -> list[Record]:
        return self._txt.get((name, value), [])

    def challenges(self) -> list[Record]:
        return [record for record in self.records if is_challenge(record)]

    @cached_property
    def lasting_names(self) -> set[Name]:
        """Names that exist in the sense of RFC 4592, and will once the challenges are gone."""
        names: set[Name] = set()
        for record in self.records:
            if not is_challenge(record):
                for name in ancestors(record.name):
                    if name in names:
                        break
                    names.add(name)
        return names


def is_digest(record: Record) -> bool:
    """Whether it has the shape of a dns-01 value: a SHA-256 in unpadded base64url."""
    return record.type == "TXT" and bool(re.fullmatch(r"[A-Za-z0-9_-]{43}", record.content))


def is_challenge(record: Record) -> bool:
    return record.name[0] == CHALLENGE_LABEL.encode() and is_digest(record)


class Account:
    def __init__(self, api: Api, only_zone: Name | None) -> None:
        self._api = api
        self._only_zone = only_zone
        self._listings: dict[int, Listing] = {}
        self._failures: dict[int, FreensError] = {}

    @cached_property
    def zones(self) -> dict[Name, Zone]:
        zones = {zone.name: zone for zone in self._api.zones()}
        if self._only_zone is None:
            return zones
        if self._only_zone not in zones:
            raise FreensError(
                f"The zone setting names a zone that is not in the account, {_holding(zones)}.",
                "Correct or remove dns_freens_zone or FREENS_ZONE.",
            )
        return {self._only_zone: zones[self._only_zone]}

    def describe(self) -> str:
        if self._only_zone:
            return f"the account, which the zone setting narrows to {show(self._only_zone)}"
        return f"the account, {_holding(self.zones)}"

    def zone_for(self, name: Name) -> Zone | None:
        return next((self.zones[above] for above in ancestors(name) if above in self.zones), None)

    def listing(self, zone: Zone) -> Listing:
        if zone.id in self._failures:  # or each of a hundred names would sit through the retries
            raise self._failures[zone.id]
        if zone.id not in self._listings:
            try:
                self._listings[zone.id] = Listing(self._api.records(zone))
            except FreensError as error:
                self._failures[zone.id] = error
                raise
        return self._listings[zone.id]

    def find(self, txt: Txt) -> list[Record]:
        return self.listing(txt.zone).txt(txt.name, txt.value)

    def forget_listings(self) -> None:
        self._listings.clear()
        self._failures.clear()


def _holding(zones: dict[Name, Zone]) -> str:
    names = ", ".join(sorted(map(show, zones))[:3]) or "no zones"
    return f"which holds {names}" + (f" and {len(zones) - 3} more" if len(zones) > 3 else "")
