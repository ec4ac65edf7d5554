"""From a challenge name to the zone and the record name that the CA will read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import dns.name
from dns.name import Name

from .errors import Diagnosis, FreensError, Misplaced, Undelegated
from .lookup.authority import FREENS_SERVERS, Authority, Cut, Server, Unreachable, extend_chain
from .lookup.queries import NoAnswer, rdata
from .names import CHALLENGE_LABEL, ancestors, read_name, show
from .service.account import Account
from .service.api import Txt, Zone
from .settings import Endpoint

INACTIVE = "FreeNS marks the zone inactive (is_active is false)."


@dataclass(frozen=True)
class Route:
    """How the CA reaches a zone. With no servers, `trouble` says why this host cannot tell."""

    servers: tuple[Server, ...] = ()
    foreign: tuple[Server, ...] = ()
    cut: Cut | None = None
    trouble: str = ""

    def half_delegated(self) -> Diagnosis | None:
        if not (self.cut and self.foreign):
            return None
        return Diagnosis(
            f"{show(self.cut.name)} is also delegated to {', '.join(map(str, self.foreign))}, "
            "which is not FreeNS. The CA may ask there.",
            f"In {show(self.cut.parent)}, leave only these NS records:",
            delegation_records(self.cut.name),
        )


@dataclass(frozen=True, eq=False)
class Placement:
    chain: tuple[Name, ...]  # the challenge name, then each alias target
    zone: Zone
    route: Route

    @property
    def name(self) -> Name:
        return self.chain[-1]

    def txt(self, value: str) -> Txt:
        return Txt(self.zone, self.name, value)


def delegation_records(zone: Name) -> tuple[str, ...]:
    return tuple(f"{zone} NS {server}." for server in FREENS_SERVERS)


class Placer:
    def __init__(
        self, account: Account, authority: Authority, nameservers: Sequence[Endpoint]
    ) -> None:
        self._account = account
        self._authority = authority
        self._configured = Route(tuple(Server(*endpoint) for endpoint in nameservers))
        self._routes: dict[tuple[Name, Zone], Route] = {}
        self._placements: dict[Name, Placement] = {}

    def place(self, name: Name) -> Placement:
        if name not in self._placements:
            chain = [name]
            while not isinstance(found := self._step(chain), Placement):
                extend_chain(chain, found)
            self._placements[name] = found
        return self._placements[name]

    def locate(self, name: Name, value: str) -> Txt | None:
        """Where clean-up should look. The DNS is spared if the record sits at its own name."""
        zone = self._account.zone_for(name)
        if name not in self._placements and zone and self._account.find(Txt(zone, name, value)):
            return Txt(zone, name, value)
        try:
            return self.place(name).txt(value)
        except Misplaced:
            return None  # then presenting wrote nothing

    def _step(self, chain: list[Name]) -> Placement | Name:
        """Place the last name of the chain, or return its alias target."""
        name = chain[-1]
        zone = self._account.zone_for(name)
        if zone and self._configured.servers:
            return self._in_zone(chain, zone, self._configured)
        try:
            cut, response = self._authority.walk(
                name, "CNAME", lambda cut: self._leads_to(zone, name, cut)
            )
            if zone and response is None:
                return self._in_zone(chain, zone, self._route(cut, zone))
        except NoAnswer as error:
            return self._step_blind(chain, zone, error)
        for alias in rdata(response.answer if response else [], name, "CNAME"):
            return Name(alias.target.labels)
        raise self._misplaced(chain, cut)

    def _step_blind(
        self, chain: list[Name], zone: Zone | None, error: NoAnswer
    ) -> Placement | Name:
        name, trouble = chain[-1], str(error)
        if isinstance(error, Unreachable):
            if zone and zone.name == error.cut.name and self._is_elsewhere(error.cut):
                raise self._misplaced(chain, error.cut) from None
            if error.lame:
                raise _lame(error, zone) from None
        else:
            trouble = f"Cannot check who serves {show(name)}: {error}."
        if zone:
            return self._in_zone(chain, zone, Route(trouble=trouble))
        try:
            # Outside the account's zones, only an alias that already exists can help.
            for alias in rdata(self._authority.resolver.lookup(name, "CNAME"), name, "CNAME"):
                return Name(alias.target.labels)
        except NoAnswer as failure:
            raise FreensError(
                f"{show(name)} is in no zone of {self._account.describe()}, "
                f"and its CNAME cannot be looked up: {failure}.",
                "Check this host's DNS, or the resolvers setting.",
            ) from None
        raise self._misplaced(chain, None)

    def _in_zone(self, chain: list[Name], zone: Zone, route: Route) -> Placement | Name:
        # The listing, unlike the DNS, tells an explicit CNAME from one made by a wildcard.
        for alias in self._account.listing(zone).at(chain[-1], "CNAME"):
            return zone.name if alias.content == "@" else read_name(alias.content) or dns.name.root
        return Placement(tuple(chain), zone, route)

    def _leads_to(self, zone: Zone | None, name: Name, cut: Cut) -> bool:
        """Whether the servers of this cut answer for the name out of the account's zone."""
        if not zone or not zone.name.is_subdomain(cut.name) or cut.parent == dns.name.root:
            return False
        if self._authority.foreign(cut.servers) == cut.servers:
            return False
        return self._subzone(zone, name) is None

    def _subzone(self, zone: Zone, name: Name) -> Name | None:
        """Where the zone's own NS records hand the name on, perhaps to another FreeNS account."""
        listing = self._account.listing(zone)
        below_apex = (above for above in ancestors(name) if len(above) > len(zone.name))
        return next((above for above in below_apex if listing.at(above, "NS")), None)

    def _is_elsewhere(self, cut: Cut) -> bool:
        try:
            return self._authority.foreign(cut.servers) == cut.servers
        except NoAnswer:
            return False

    def _route(self, cut: Cut, zone: Zone) -> Route:
        if (cut.name, zone) not in self._routes:
            foreign = self._authority.foreign(cut.servers)
            ours = tuple(server for server in cut.servers if server not in foreign)
            # Raises if FreeNS disowns the zone, or if this host cannot ask it.
            self._authority.ask_any(Cut(zone.name, ours, cut.parent), zone.name, "SOA")
            self._routes[cut.name, zone] = Route(cut.servers, foreign, cut)
        return self._routes[cut.name, zone]

    def _misplaced(self, chain: list[Name], cut: Cut | None) -> Misplaced:
        name, zone = chain[-1], self._account.zone_for(chain[-1])
        subzone = zone and self._subzone(zone, name)
        if zone and cut and not subzone and zone.name.is_subdomain(cut.name):
            return self._undelegated(zone, cut)
        first_zone = self._account.zone_for(chain[0])
        if first_zone and len(chain) > 1 and not self._configured.servers:
            # A `*` CNAME at the old provider can lead away from a zone that awaits delegation.
            first_cut = self._authority.known_cut(chain[0])
            if first_cut and self._is_elsewhere(first_cut):
                return self._misplaced(chain[:1], first_cut)

        subject = show(name) if len(chain) == 1 else f"{show(name)} (CNAME of {show(chain[0])})"
        if zone and cut:
            elsewhere = show(subzone or cut.name)
            problem = f"{subject} is in {elsewhere}, which is delegated away from the account."
        else:
            problem = f"{subject} is in no zone of {self._account.describe()}."
        home = min(self._account.zones, default=None)
        if home is None:
            return Misplaced(problem, "Add its zone to FreeNS, or use another account's key.")
        domain = show(chain[0]).removeprefix(f"{CHALLENGE_LABEL}.")
        return Misplaced(
            problem,
            "Add its zone to this account and delegate it, or set this alias:",
            [f"{chain[0]} CNAME {CHALLENGE_LABEL}.{domain}.{home}"],
        )

    def _undelegated(self, zone: Zone, cut: Cut) -> Misplaced:
        if cut.name == zone.name:
            servers = ", ".join(map(str, cut.servers[:4]))
            problem = f"{show(zone.name)} is delegated to {servers}, not to FreeNS."
            remedy = f"In {show(cut.parent)}, replace its NS records with:"
        else:
            problem = f"{show(zone.name)} is in the account, but is not delegated to FreeNS."
            remedy = f"In {show(cut.name)}, add these NS records:"
        return Undelegated(problem, remedy, delegation_records(zone.name))


def _lame(error: Unreachable, zone: Zone | None) -> Misplaced:
    inactive = f" {INACTIVE}" if zone and not zone.active else ""
    return Misplaced(
        f"The name servers of {show(error.cut.name)} do not serve it: {error.cause}.{inactive}",
        "Check the zone at its DNS host. A new zone may need a minute.",
    )
