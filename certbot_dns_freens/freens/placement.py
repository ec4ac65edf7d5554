"""From a challenge name to the zone, the record name and the servers to wait for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from dns.name import Name

from .api import Account
from .dead_end_facts import gather_dead_end
from .diagnosis.dead_ends import MAX_ALIASES, explain, extended, not_granted, unseen_alias
from .dns_client import DnsClient
from .dns_facts import FREENS_SERVERS, Lookup, NoAnswer, Route, Server, rdata
from .errors import ApiError, FreensError, Misplaced
from .names import is_digest
from .records import Entry, Record, Zone, ZoneRecords
from .threads import run_each
from .wildcards import Hiding, choose_wildcard, find_hiding

PARALLEL_NAMES = 8


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the value for one challenge name goes. It is decided once, and never moves."""

    chain: tuple[Name, ...]  # the challenge name, then each alias target
    zone: Zone
    listing: ZoneRecords  # the zone as it was when this was decided
    servers: tuple[Server, ...] = ()
    route: Route | None = None  # None if the nameservers setting stands in for the delegation
    lookups: Sequence[Lookup] = ()  # one for each name on the way that the DNS was asked about
    hiding: Hiding | None = None  # what a record of its own would hide
    # Where the value goes instead, among the owner's records: the wildcard, or its CNAME's target.
    detour: Name | None = None

    @property
    def name(self) -> Name:
        """Return the name that the CA ends up asking for."""
        return self.chain[-1]

    @property
    def record_name(self) -> Name:
        return self.detour or self.name

    @property
    def is_at_wildcard(self) -> bool:
        """Tell whether the value is stored under another name than the CA asks for."""
        return bool(self.record_name != self.name)

    @property
    def has_shared_answer(self) -> bool:
        """Tell whether the CA ends up asking for the same name for every host under a `*` CNAME."""
        return self.hiding is not None and self.hiding.name != self.name

    def digests(self, listing: ZoneRecords) -> list[Record]:
        """Return the dns-01 records that a listing has where the value goes."""
        return listing.digests(self.record_name, is_detour=bool(self.detour))

    def values(self, listing: ZoneRecords) -> set[str]:
        return {record.content for record in self.digests(listing)}

    def entry(self, value: str) -> Entry:
        return Entry(self.zone, self.record_name, "TXT", value)

    def missing(self, values: Iterable[str]) -> list[Entry]:
        """Return the records for those of the values that the zone did not list."""
        return [entry for entry in map(self.entry, values) if not self.listing.find(entry)]


Values = Mapping[Placement, Collection[str]]


class Trail(NamedTuple):
    """The way from a name through its aliases."""

    chain: tuple[Name, ...]  # the name, then each alias target
    lookups: list[Lookup]  # one for each name that the DNS was asked about
    zone: Zone | None  # the account's zone that serves the last name, or None at a dead end


class Placer:
    """Follows challenge names through the account and the public DNS, for one call."""

    def __init__(self, account: Account, dns: DnsClient, *, for_relay: bool = False) -> None:
        self._account = account
        self._dns = dns
        self._for_relay = for_relay

    def place_all(self, names: Sequence[Name]) -> dict[Name, Placement | FreensError]:
        if names:
            self._prefetch(names[0])
        return run_each(self._account.deadline, self.place, names, PARALLEL_NAMES, ApiError)

    def place(self, name: Name) -> Placement:
        """Decide where a value for `name` goes. Raise `Misplaced` if it is not in the account."""
        chain, lookups, zone = self._follow((name,))
        if zone is None:
            is_inside = self._zone_serving(name) is not None
            raise explain(
                gather_dead_end(
                    self._account, self._dns, chain, lookups, starts_in_account=is_inside
                )
            )
        if not zone.allows(chain[-1]):
            raise not_granted(chain)
        placement = self._place_in(zone, chain, lookups)
        # A value past a `*` CNAME proves every name under it, so no host of a relay gets one.
        if self._for_relay or zone.granted is not None:
            return placement
        return self._past_wildcard_cname(placement)

    def find(self, name: Name, value: str) -> list[Entry]:
        """Return the listed records of a challenge. Ask the DNS only if an alias may be in use."""
        entries = self._listed_entries(name, value)
        if not entries:
            with suppress(Misplaced):  # the aliases may have become a loop since
                for target in self._follow((name,)).chain[1:]:
                    entries += self._listed_entries(target, value)
        return entries

    def _place_in(
        self, zone: Zone, chain: tuple[Name, ...], lookups: Sequence[Lookup]
    ) -> Placement:
        listing = self._account.listing(zone)
        hiding = find_hiding(listing, zone.name, chain[-1])
        wildcard = choose_wildcard(hiding, allow_hiding=self._account.settings.allow_hiding)
        servers = self._dns.servers(zone.name)
        route = self._dns.route(zone.name)
        return Placement(chain, zone, listing, servers, route, lookups, hiding, wildcard)

    def _past_wildcard_cname(self, start: Placement) -> Placement:
        """Move a value from a wildcard that is a CNAME to where that leads, as the CA will go.

        If it leads to no name of the account, `start` stands, and the checks will refuse it.
        """
        end = start
        while targets := end.listing.aliases.get(end.record_name):
            zone = self._zone_serving(targets[0])
            if zone is None or targets[0] in end.chain or len(end.chain) > MAX_ALIASES:
                return start
            route = self._dns.route(zone.name)
            lookups = [*end.lookups, route.lookup] if route else end.lookups
            end = self._place_in(zone, (*end.chain, targets[0]), lookups)
        if end is start or end.record_name not in end.listing.permanent_names:
            return start
        return replace(end, hiding=start.hiding, detour=end.record_name)

    def _prefetch(self, name: Name) -> None:
        """Ask the DNS in the background while the API lists the first name's zone."""
        dns = self._dns
        if not self._account.settings.nameservers:
            dns.start(dns.top_level_domain, name)
            for server in FREENS_SERVERS:
                dns.start(dns.endpoints, server)
        if zone := self._account.zone_for(name):
            dns.start(dns.route, zone.name)
            with suppress(FreensError):  # `place` raises it again, if it needs the listing
                self._account.listing(zone)

    def _listed_entries(self, name: Name, value: str) -> list[Entry]:
        """Return a value's records at a name, or else wherever the listed aliases lead from it."""
        names = [name]
        for each in names:  # which grows
            zone = self._account.zone_for(each)
            if zone is None:
                continue
            listing = self._account.listing(zone)
            # The zone may have changed, so any wildcard above may have answered for the name.
            places = [each, *listing.wildcards_above(each)] if is_digest(value) else [each]
            entries = [Entry(zone, place, "TXT", value) for place in places]
            if found := [entry for entry in entries if listing.find(entry)]:
                return found
            for place in places:
                names += [
                    target for target in listing.aliases.get(place, []) if target not in names
                ]
        return []

    def _follow(self, chain: tuple[Name, ...]) -> Trail:
        """Follow the aliases of the chain's last name as far as they go."""
        lookups = []
        while True:
            name = chain[-1]
            zone = self._zone_serving(name)
            if zone:
                if route := self._dns.route(zone.name):
                    lookups.append(route.lookup)
                # The listing, unlike the DNS, tells an explicit CNAME from a wildcard's.
                targets = self._account.listing(zone).aliases.get(name, [])
            else:
                lookup, targets = self._aliases_outside(name)
                lookups.append(lookup)
            if not targets:
                return Trail(chain, lookups, zone)
            chain = extended(chain, targets[0])

    def _zone_serving(self, name: Name) -> Zone | None:
        """Return the account's zone for a name, unless the DNS leads elsewhere."""
        zone = self._account.zone_for(name)
        if zone and (route := self._dns.route(zone.name)):
            is_away = route.is_elsewhere or self._account.listing(zone).delegation(name)
            return None if is_away else zone
        return zone

    def _aliases_outside(self, name: Name) -> tuple[Lookup, list[Name]]:
        """Ask the DNS for the CNAME of a name that FreeNS does not serve for the account."""
        zone = self._account.zone_for(name)
        route = self._dns.route(zone.name) if zone else None
        is_delegated_away = route is not None and not route.is_elsewhere
        lookup = self._dns.lookup(name, "CNAME")
        aliases = lookup.found("CNAME")
        is_unanswered = lookup.error and not lookup.is_lame
        if is_unanswered and (zone is None or (is_delegated_away and lookup.port_53_blocked)):
            try:
                aliases = rdata(self._dns.resolve(name, "CNAME"), name, "CNAME")
            except NoAnswer as cause:
                if zone is None:
                    raise unseen_alias(lookup, self._account.describe(), cause) from None
            if not aliases and zone is None:
                lookup = lookup._replace(error=None)  # the resolver has answered in its place
        targets = [Name(alias.target.labels) for alias in aliases]
        # A `*` CNAME at the old provider can lead away from a zone that awaits delegation.
        if targets and zone and self._is_foreign_wildcard_cname(name, targets[0]):
            return lookup, []
        return lookup, targets

    def _is_foreign_wildcard_cname(self, name: Name, target: Name) -> bool:
        return not self._account.zone_for(target) and self._dns.is_wildcard_cname(name, target)
