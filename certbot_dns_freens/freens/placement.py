"""From a challenge name to the zone and the record name that the CA will read."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from dns.name import Name

from .api.account import Account
from .context import Context, results
from .diagnosis.dead_ends import DeadEnd, explain, extend_chain, not_granted, unseen_alias
from .errors import FreensError, Misplaced
from .lookup.facts import FREENS_SERVERS, Cut, NoAnswer, Route, Server, Walk, rdata
from .lookup.walk import DnsClient
from .names import Endpoint, below, is_digest
from .records import Entry, Record, Zone

PARALLEL_NAMES = 8
HOMES_TRIED = 4


@dataclass(frozen=True, eq=False)
class Placement:
    chain: tuple[Name, ...]  # the challenge name, then each alias target
    zone: Zone
    servers: tuple[Server, ...]
    route: Route | None  # None if the nameservers setting stands in for the delegation
    walks: tuple[Walk, ...]  # one for each name on the way that the DNS was asked about
    wildcard: Name | None = None  # if the value goes there, and it answers for the name

    @property
    def name(self) -> Name:
        """Where the CA ends up asking."""
        return self.chain[-1]

    @property
    def record_name(self) -> Name:
        return self.wildcard or self.name

    def entry(self, value: str) -> Entry:
        return Entry(self.zone, self.record_name, "TXT", value)


@dataclass
class _Trail:
    """How far a name has been followed."""

    chain: list[Name]
    walks: list[Walk] = field(default_factory=list)
    starts_at_home: bool = False


class Placer:
    def __init__(self, account: Account, dns: DnsClient, nameservers: Sequence[Endpoint]) -> None:
        self._account = account
        self._dns = dns
        self._configured = tuple(Server(*endpoint) for endpoint in nameservers)

    def place_all(self, ctx: Context, names: Sequence[Name]) -> dict[Name, Placement | FreensError]:
        if names:
            self._head_start(ctx, names[0])
        return ctx.map(lambda name: self.place(ctx, name), names, PARALLEL_NAMES)

    def place(self, ctx: Context, name: Name) -> Placement:
        placement = self._follow(ctx, _Trail([name]))
        if not placement.zone.allows(placement.name):
            raise not_granted(placement.chain)
        return placement

    def find(self, ctx: Context, name: Name, value: str) -> list[Entry]:
        """Where clean-up should look. The DNS is spared unless an alias has to be followed."""
        if entries := self._listed_entries(ctx, name, value):
            return entries
        trail = _Trail([name])
        with suppress(Misplaced):  # the delegation may have gone since the record was written
            self._follow(ctx, trail)
        for target in trail.chain[1:]:
            entries += self._listed_entries(ctx, target, value)
        end = trail.chain[-1]
        zone = self._account.zone_for(ctx, end)
        if zone and not entries:
            return [Entry(zone, end, "TXT", value)]
        return entries

    def servers(self, ctx: Context, zone: Zone) -> tuple[tuple[Server, ...], Route | None]:
        """The servers to wait for, and the route that led to them."""
        if self._configured:
            return self._configured, None
        route = self._dns.route(ctx, zone.name)
        return route.servers, route

    def is_wildcard_made(self, ctx: Context, name: Name, target: Name) -> bool:
        """Whether the name's neighbours have the same CNAME, as they do under a `*` one."""
        neighbour = below(name.parent(), f"x{secrets.token_hex(6)}")
        walk = self._dns.walk(ctx, neighbour, "CNAME")
        aliases = walk.found("CNAME")
        if walk.trouble:
            aliases = rdata(self._dns.resolve(ctx, neighbour, "CNAME"), neighbour, "CNAME")
        return any(alias.target == target for alias in aliases)

    def _listed_entries(self, ctx: Context, name: Name, value: str) -> list[Entry]:
        """At the name, and at each wildcard above it: any of them may once have answered for it."""
        zone = self._account.zone_for(ctx, name)
        if zone is None:
            return []
        listing = self._account.listing(ctx, zone)
        entries = [Entry(zone, name, "TXT", value)]
        if is_digest(value):
            for wildcard in listing.wildcards_above(name):
                entries.append(Entry(zone, wildcard, "TXT", value))
        return [entry for entry in entries if listing.find(entry)]

    def _head_start(self, ctx: Context, name: Name) -> None:
        """Ask the API and the DNS side by side. The answers wait in their caches."""
        if self._configured:
            return

        def list_its_zone() -> None:
            if zone := self._account.zone_for(ctx, name):
                self._account.listing(ctx, zone)

        ctx.spawn(list_its_zone)
        ctx.spawn(self._dns.top, ctx, name)
        for server in FREENS_SERVERS:
            ctx.spawn(self._dns.endpoints, ctx, server)

    def _follow(self, ctx: Context, trail: _Trail) -> Placement:
        while True:
            ctx.check()
            found = self._step(ctx, trail)
            if isinstance(found, Placement):
                return found
            extend_chain(trail.chain, found)

    def _step(self, ctx: Context, trail: _Trail) -> Placement | Name:
        """Place the last name of the chain, or return its alias target."""
        name = trail.chain[-1]
        zone = self._account.zone_for(ctx, name)
        if zone is None:
            return self._step_outside(ctx, trail, None, None, [])
        servers, route = self.servers(ctx, zone)
        if route and route.is_elsewhere:
            return self._step_outside(ctx, trail, zone, route, [])
        listing = self._account.listing(ctx, zone)
        if route and (delegation := listing.delegation(name)):
            return self._step_outside(ctx, trail, zone, route, delegation)

        if route:
            trail.walks.append(route.walk)
        if len(trail.chain) == 1:
            trail.starts_at_home = True
        # The listing, unlike the DNS, tells an explicit CNAME from a wildcard's.
        aliases = listing.at(name, "CNAME")
        if not aliases:
            return Placement(tuple(trail.chain), zone, servers, route, tuple(trail.walks))
        return aliases[0].target

    def _step_outside(
        self,
        ctx: Context,
        trail: _Trail,
        zone: Zone | None,
        route: Route | None,
        delegation: list[Record],
    ) -> Name:
        """FreeNS does not answer for this name, so only an alias can help."""
        name = trail.chain[-1]
        walk = self._dns.walk(ctx, name, "CNAME")
        aliases = walk.found("CNAME")
        is_unseen = walk.trouble and not walk.broken
        if is_unseen and (zone is None or (delegation and walk.blind)):
            try:
                aliases = rdata(self._dns.resolve(ctx, name, "CNAME"), name, "CNAME")
            except NoAnswer as cause:
                if zone is None:
                    raise unseen_alias(walk, self._account.describe(ctx), cause) from None
            if not aliases and zone is None:
                walk = walk._replace(trouble=None)  # the resolver has answered in its place
        # A `*` CNAME at the old provider can lead away from a zone that awaits delegation.
        if aliases and not (zone and self._strays(ctx, name, aliases[0].target)):
            trail.walks.append(walk)
            return Name(aliases[0].target.labels)

        zones = self._account.zones(ctx).values()
        dead_end = DeadEnd(
            trail.chain,
            walk,
            zone,
            route,
            delegation,
            trail.starts_at_home,
            homes=self._possible_homes(ctx),
            account=self._account.describe(ctx),
            through_relay=any(each.granted is not None for each in zones),
        )
        raise explain(dead_end)

    def _strays(self, ctx: Context, name: Name, target: Name) -> bool:
        if self._account.zone_for(ctx, target):
            return False
        return self.is_wildcard_made(ctx, name, target)

    def _possible_homes(self, ctx: Context) -> dict[Name, Route | None]:
        """Some zones that an alias could point to, the active ones first."""
        zones = self._account.zones(ctx)
        names = sorted(zones, key=lambda name: (not zones[name].active, name))[:HOMES_TRIED]
        return results(ctx.map(lambda name: self.servers(ctx, zones[name])[1], names, HOMES_TRIED))


def cuts_on_the_way(placements: Sequence[Placement]) -> list[Cut]:
    """The zones below the top level that were seen to answer on the way to these."""
    walks = {id(walk): walk for placement in placements for walk in placement.walks}
    cuts = {}
    for walk in walks.values():
        cut = None if walk.trouble else walk.cut
        if cut and cut.name != walk.name and walk.found("SOA"):  # served beside its parent
            cut = Cut(walk.name, cut.servers, cut)
        while cut and not cut.is_top:
            cuts[cut.name] = cut
            cut = cut.parent
    return list(cuts.values())
