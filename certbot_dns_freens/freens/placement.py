"""From a challenge name to the zone, the record name and the servers to wait for."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from dns.name import Name

from .api import Account, Progress
from .deadline import Deadline
from .diagnosis.dead_ends import DeadEnd, explain, extend_chain, not_granted, unseen_alias
from .dns_client import DnsClient
from .dns_facts import FREENS_SERVERS, NoAnswer, Route, Server, Walk, rdata
from .errors import ApiError, FreensError, Misplaced
from .http import HttpClient
from .names import ancestors, below, is_digest
from .records import Entry, Listing, Zone, record_line
from .settings import Settings
from .threads import results, run_each
from .wildcards import Hiding, choose_wildcard, find_hiding

PARALLEL_NAMES = 8
ALIAS_ZONES_TRIED = 4
HOST_RECORD_TYPES = ("CNAME", "A", "AAAA", "MX")


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the value for one challenge name goes. It is decided once, and never moves."""

    chain: tuple[Name, ...]  # the challenge name, then each alias target
    zone: Zone
    listing: Listing  # the zone as it was when this was decided
    servers: tuple[Server, ...] = ()
    route: Route | None = None  # None if the nameservers setting stands in for the delegation
    walks: Sequence[Walk] = ()  # one for each name on the way that the DNS was asked about
    hiding: Hiding | None = None  # what a record at `name` would hide
    wildcard: Name | None = None  # set if the value goes there instead

    @property
    def name(self) -> Name:
        """Return the name that the CA ends up asking for."""
        return self.chain[-1]

    @property
    def record_name(self) -> Name:
        return self.wildcard or self.name

    def entry(self, value: str) -> Entry:
        return Entry(self.zone, self.record_name, "TXT", value)

    def missing(self, values: Iterable[str]) -> list[Entry]:
        """Return the records for those of the values that the zone did not list."""
        return [entry for entry in map(self.entry, values) if not self.listing.find(entry)]


Values = Mapping[Placement, Collection[str]]


class Placer:
    """Follows challenge names through the account and the public DNS, for one call."""

    def __init__(self, account: Account, dns: DnsClient) -> None:
        self.account = account
        self.dns = dns
        self._configured = tuple(Server(*endpoint) for endpoint in account.settings.nameservers)

    def place_all(self, names: Sequence[Name]) -> dict[Name, Placement | FreensError]:
        if names:
            self._prefetch(names[0])
        return run_each(self.account.deadline, self.place, names, PARALLEL_NAMES, ApiError)

    def place(self, name: Name) -> Placement:
        """Decide where a value for `name` goes. Raise `Misplaced` if it is not in the account."""
        placement = self._follow([name])
        if not placement.zone.allows(placement.name):
            raise not_granted(placement.chain)
        return placement

    def find(self, name: Name, value: str) -> list[Entry]:
        """Return the listed records of a challenge. Ask the DNS only if an alias may be in use."""
        if entries := self._listed_entries(name, value):
            return entries
        chain = [name]
        with suppress(Misplaced):  # the delegation may have gone since the record was written
            self._follow(chain)
        return [entry for each in chain[1:] for entry in self._listed_entries(each, value)]

    def servers(self, zone: Zone) -> tuple[tuple[Server, ...], Route | None]:
        """Return the servers to wait for, and the route that led to them."""
        if self._configured:
            return self._configured, None
        route = self.dns.route(zone.name)
        return route.servers, route

    def is_wildcard_cname(self, name: Name, target: Name) -> bool:
        """Tell whether a name's CNAME comes from a wildcard, by asking for a random sibling."""
        sibling = below(name.parent(), f"x{secrets.token_hex(6)}")
        walk = self.dns.walk(sibling, "CNAME")
        aliases = walk.found("CNAME")
        if walk.error:
            aliases = rdata(self.dns.resolve(sibling, "CNAME"), sibling, "CNAME")
        return any(alias.target == target for alias in aliases)

    def _prefetch(self, name: Name) -> None:
        """Ask the DNS in the background while the API lists the first name's zone."""
        if not self._configured:
            self.dns.start(self.dns.top_level_domain, name)
            for server in FREENS_SERVERS:
                self.dns.start(self.dns.endpoints, server)
        if zone := self.account.zone_for(name):
            self.dns.start(self.servers, zone)
            with suppress(FreensError):  # `place` raises it again, if it needs the listing
                self.account.listing(zone)

    def _listed_entries(self, name: Name, value: str) -> list[Entry]:
        zone = self.account.zone_for(name)
        if zone is None:
            return []
        listing = self.account.listing(zone)
        # The zone may have changed, so any wildcard above may have answered for the name.
        wildcards = listing.wildcards_above(name) if is_digest(value) else []
        entries = [Entry(zone, each, "TXT", value) for each in [name, *wildcards]]
        return [entry for entry in entries if listing.find(entry)]

    def _follow(self, chain: list[Name]) -> Placement:
        """Follow a name's aliases to the account. Each target is added to `chain`."""
        walks: list[Walk] = []
        while True:
            name = chain[-1]
            zone = self._zone_serving(name)
            if zone is None:
                extend_chain(chain, self._alias_outside(chain, walks))
                continue
            servers, route = self.servers(zone)
            listing = self.account.listing(zone)
            if route:
                walks.append(route.walk)
            # The listing, unlike the DNS, tells an explicit CNAME from a wildcard's.
            if not (aliases := listing.at(name, "CNAME")):
                break
            extend_chain(chain, aliases[0].target)
        hiding = find_hiding(listing, zone.name, name)
        wildcard = choose_wildcard(hiding, allow_hiding=self.account.settings.allow_hiding)
        return Placement(tuple(chain), zone, listing, servers, route, walks, hiding, wildcard)

    def _zone_serving(self, name: Name) -> Zone | None:
        """Return the account's zone for a name, unless the DNS leads elsewhere."""
        zone = self.account.zone_for(name)
        if zone and (route := self.servers(zone)[1]):
            is_away = route.is_elsewhere or self.account.listing(zone).delegation(name)
            return None if is_away else zone
        return zone

    def _alias_outside(self, chain: list[Name], walks: list[Walk]) -> Name:
        """Return the alias target of a name that FreeNS does not serve, or raise the reason."""
        name = chain[-1]
        zone = self.account.zone_for(name)
        route = self.servers(zone)[1] if zone else None
        delegation = []
        if zone and route and not route.is_elsewhere:
            delegation = self.account.listing(zone).delegation(name)
        walk = self.dns.walk(name, "CNAME")
        aliases = walk.found("CNAME")
        is_unanswered = walk.error and not walk.is_lame
        if is_unanswered and (zone is None or (delegation and walk.port_53_blocked)):
            try:
                aliases = rdata(self.dns.resolve(name, "CNAME"), name, "CNAME")
            except NoAnswer as cause:
                if zone is None:
                    raise unseen_alias(walk, self.account.describe(), cause) from None
            if not aliases and zone is None:
                walk = walk._replace(error=None)  # the resolver has answered in its place
        # A `*` CNAME at the old provider can lead away from a zone that awaits delegation.
        if aliases and not (zone and self._is_foreign_wildcard_cname(name, aliases[0].target)):
            walks.append(walk)
            return Name(aliases[0].target.labels)

        starts_in_account = self._zone_serving(chain[0]) is not None
        first_walk = walks[0] if walks else walk
        dead_end = DeadEnd(
            chain,
            walk,
            zone,
            route,
            delegation,
            starts_in_account,
            alias_target_zones=self._alias_target_zones(),
            host_records=[] if starts_in_account else self._wildcard_host_records(first_walk),
            account=self.account.describe(),
            through_relay=any(each.granted is not None for each in self.account.zones().values()),
        )
        raise explain(dead_end)

    def _is_foreign_wildcard_cname(self, name: Name, target: Name) -> bool:
        return not self.account.zone_for(target) and self.is_wildcard_cname(name, target)

    def _alias_target_zones(self) -> dict[Name, Route | None]:
        """Return some zones that an alias could point to, the active ones first."""
        zones = self.account.zones()
        names = sorted(zones, key=lambda name: (not zones[name].active, name))[:ALIAS_ZONES_TRIED]

        def route_to(name: Name) -> Route | None:
            return self.servers(zones[name])[1]

        return results(run_each(self.account.deadline, route_to, names, ALIAS_ZONES_TRIED))

    def _wildcard_host_records(self, walk: Walk) -> list[str]:
        """Return the records that keep hosts online if an alias is added at another DNS host.

        A name comes from a wildcard if the same answer is given for `*` beside it and below it.
        """
        if walk.response is None or walk.is_nxdomain:
            return []
        lines: list[str] = []
        for host in ancestors(walk.name.parent()):
            if len(host) <= len(walk.cut.name):
                break
            own = self._host_records(host)
            wildcards = [below(host.parent(), "*"), below(host, "*")]
            if not own or any(self._host_records(each) != own for each in wildcards):
                break
            lines[:0] = [record_line(name, *each) for name in (host, wildcards[1]) for each in own]
        return lines

    def _host_records(self, name: Name) -> list[tuple[str, str]]:
        return sorted(
            (kind, item.to_text())
            for kind in HOST_RECORD_TYPES
            for item in self.dns.walk(name, kind).found(kind)
        )


@contextmanager
def open_placer(account: Account) -> Iterator[Placer]:
    """Yield a placer with a DNS client of its own."""
    with closing(DnsClient(account.settings.resolvers, account.deadline)) as dns:
        yield Placer(account, dns)


@contextmanager
def connect(settings: Settings, progress: Progress = lambda line: None) -> Iterator[Placer]:
    """Yield a placer, and with it the account, for one command."""
    account = Account(HttpClient(settings), Deadline(), progress)
    with closing(account.http), open_placer(account) as placer:
        yield placer
