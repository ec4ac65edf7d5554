"""From a challenge name to the zone and the record name that the CA will read."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import dns.name
from dns.name import Name

from .diagnosis.dead_ends import DeadEnd, explain, extend_chain, not_granted, unseen_alias
from .errors import Misplaced
from .lookup.authority import Authority
from .lookup.facts import FREENS_SERVERS, Cut, Route, Server, Walk
from .lookup.queries import NoAnswer, rdata
from .names import below, read_name
from .run import Run
from .service.account import Account
from .service.api import Entry, Record, Zone
from .settings import Endpoint
from .threads import Threads, results

HOMES_TRIED = 4


@dataclass(frozen=True, eq=False)
class Placement:
    chain: tuple[Name, ...]  # the challenge name, then each alias target
    zone: Zone
    servers: tuple[Server, ...]
    route: Route | None  # None if the nameservers setting stands in for the delegation
    walks: tuple[Walk, ...]  # one for each name on the way that the DNS was asked about

    @property
    def name(self) -> Name:
        return self.chain[-1]

    def entry(self, value: str) -> Entry:
        return Entry(self.zone, self.name, "TXT", value)

    def cuts(self) -> list[Cut]:
        """The zones below the top level that were seen to answer on the way."""
        cuts = {}
        for walk in self.walks:
            cut = None if walk.trouble else walk.cut
            if cut and cut.name != walk.name and walk.found("SOA"):  # served beside its parent
                cut = Cut(walk.name, cut.servers, cut)
            while cut and not cut.is_top:
                cuts[cut.name], cut = cut, cut.parent
        return list(cuts.values())


@dataclass
class _Trail:
    chain: list[Name]
    run: Run
    walks: list[Walk] = field(default_factory=list)
    starts_at_home: bool = False


class Placer:
    def __init__(
        self,
        account: Account,
        authority: Authority,
        threads: Threads,
        nameservers: Sequence[Endpoint],
    ) -> None:
        self._account = account
        self._authority = authority
        self._threads = threads
        self._configured = tuple(Server(*endpoint) for endpoint in nameservers)

    def head_start(self, name: Name) -> None:
        """Begin the walk while the API is still being asked for the zones."""
        if not self._configured:
            self._threads.spawn(self._authority.top, name)
            for server in FREENS_SERVERS:
                self._threads.spawn(self._authority.endpoints, server)

    def place(self, name: Name, run: Run) -> Placement:
        placement = self._follow(_Trail([name], run))
        granted = placement.zone.granted
        if granted is not None and placement.name not in granted:
            raise not_granted(placement.chain)
        return placement

    def locate(self, name: Name, value: str, run: Run) -> Entry | None:
        """Where clean-up should look. The DNS is spared if the record sits at its own name."""
        if zone := self._account.zone_for(name, run):
            entry = Entry(zone, name, "TXT", value)
            if self._account.listing(zone, run).find(entry):
                return entry
        trail = _Trail([name], run)
        try:
            return self._follow(trail).entry(value)
        except Misplaced:  # the delegation may have gone since the record was written
            zone = self._account.zone_for(trail.chain[-1], run)
            return Entry(zone, trail.chain[-1], "TXT", value) if zone else None

    def reach(self, zone: Zone, run: Run) -> tuple[tuple[Server, ...], Route | None]:
        if self._configured:
            return self._configured, None
        route = self._authority.route(zone.name, run)
        return route.servers, route

    def is_wildcard_made(self, name: Name, target: Name, run: Run) -> bool:
        """Whether the name's neighbours have the same CNAME, as they do under a `*` one."""
        neighbour = below(name.parent(), f"x{secrets.token_hex(6)}")
        walk = self._authority.walk(neighbour, "CNAME", run)
        aliases = walk.found("CNAME")
        if walk.trouble:
            aliases = rdata(self._authority.resolve(neighbour, "CNAME"), neighbour, "CNAME")
        return any(alias.target == target for alias in aliases)

    def _follow(self, trail: _Trail) -> Placement:
        while not isinstance(found := self._step(trail), Placement):
            extend_chain(trail.chain, found)
        return found

    def _step(self, trail: _Trail) -> Placement | Name:
        """Place the last name of the chain, or return its alias target."""
        name, run = trail.chain[-1], trail.run
        run.check()
        zone, route, handover = self._account.zone_for(name, run), None, []
        if zone:
            if zone not in run.prefetched:  # while the walk goes on
                run.prefetched.add(zone)
                self._threads.spawn(self._account.listing, zone, run)
            servers, route = self.reach(zone, run)
            if not (route and route.is_elsewhere):
                listing = self._account.listing(zone, run)
                handover = listing.handover(name) if route else []
                if not handover:
                    trail.walks += [route.walk] if route else []
                    trail.starts_at_home |= len(trail.chain) == 1
                    # The listing, unlike the DNS, tells an explicit CNAME from a wildcard's.
                    for alias in listing.at(name, "CNAME"):
                        target = zone.name if alias.content == "@" else read_name(alias.content)
                        return target or dns.name.root
                    return Placement(tuple(trail.chain), zone, servers, route, tuple(trail.walks))

        walk = self._authority.walk(name, "CNAME", run)
        aliases = walk.found("CNAME")
        if walk.trouble and not walk.broken and (not zone or (handover and walk.blind)):
            try:  # outside the account's zones, only an alias that already exists can help
                aliases = rdata(self._authority.resolve(name, "CNAME"), name, "CNAME")
            except NoAnswer as cause:
                if not zone:
                    raise unseen_alias(walk, self._account.describe(run), cause) from None
            if not aliases and not zone:
                walk = walk._replace(trouble=None)  # the resolver has answered in its place
        # A `*` CNAME at the old provider can lead away from a zone that awaits delegation.
        if aliases and not (zone and self._strays(name, aliases[0].target, run)):
            trail.walks.append(walk)
            return Name(aliases[0].target.labels)
        raise self._dead_end(trail, walk, zone, route, handover)

    def _strays(self, name: Name, target: Name, run: Run) -> bool:
        return not self._account.zone_for(target, run) and self.is_wildcard_made(name, target, run)

    def _dead_end(
        self,
        trail: _Trail,
        walk: Walk,
        zone: Zone | None,
        route: Route | None,
        handover: list[Record],
    ) -> Misplaced:
        run = trail.run
        zones = self._account.zones(run)
        candidates = sorted(zones, key=lambda name: (not zones[name].active, name))[:HOMES_TRIED]
        routes = self._threads.each(
            lambda z: self.reach(zones[z], run)[1], candidates, HOMES_TRIED, run
        )
        return explain(
            DeadEnd(
                trail.chain,
                walk,
                zone,
                route,
                handover,
                trail.starts_at_home,
                homes=results(routes),
                account=self._account.describe(run),
                through_relay=any(each.granted is not None for each in zones.values()),
            )
        )
