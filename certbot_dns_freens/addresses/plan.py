"""Which addresses to add and which to remove, and what a person should know of that."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dns.name import Name

from ..freens.client import Client
from ..freens.context import Context
from ..freens.diagnosis.dead_ends import undelegated
from ..freens.diagnosis.delegation import judge_route
from ..freens.diagnosis.wildcards import hidden_hosts, shadow
from ..freens.errors import FreensError
from ..freens.lookup.facts import Route, Server
from ..freens.names import base_of, show
from ..freens.records import Entry, Listing, Record, Zone


@dataclass(frozen=True)
class Plan:
    zone: Zone
    name: Name
    kind: str
    wanted: list[Entry]  # none, for `unset`
    servers: tuple[Server, ...]
    route: Route | None
    listing: Listing

    @property
    def addresses(self) -> set[str]:
        return {entry.content for entry in self.wanted}

    @property
    def present(self) -> list[Record]:
        return self.listing.at(self.name, self.kind)

    @property
    def new(self) -> list[Entry]:
        return [entry for entry in self.wanted if not self.listing.find(entry)]

    @property
    def old(self) -> list[Record]:
        return [record for record in self.present if record.entry not in self.wanted]

    @property
    def twins(self) -> list[Record]:
        """Second copies. The lowest id stays, so that two writers delete the same ones."""
        twins = []
        for entry in self.wanted:
            copies = sorted(self.listing.find(entry), key=lambda record: record.id)
            twins += copies[1:]
        return twins

    def from_a_wildcard(self) -> set[str]:
        """What the servers will show at the name once its addresses are gone."""
        old = set(self.old)
        rest = Listing(record for record in self.listing.records if record not in old)
        _, served = shadow(rest, self.zone.name, self.name)
        return {record.content for record in served if record.type == self.kind}


def make_plan(
    ctx: Context, client: Client, name: Name, kind: str, addresses: Sequence[str]
) -> Plan:
    zone = client.zone_for(ctx, name)
    if zone is None:
        problem = f"{show(name)} is in no zone of {client.describe_account(ctx)}."
        raise FreensError(problem, "Give the full name.")
    if zone.granted is not None:
        raise FreensError("A relay changes no addresses.", "Use the account's own key.")
    servers, route = client.servers(ctx, zone)
    listing = client.listing(ctx, zone)
    if aliases := listing.at(name, "CNAME"):
        remedy = "Set the addresses of its target, or first delete the CNAME in FreeNS."
        raise FreensError(f"{show(name)} has a CNAME: `{aliases[0].entry}`.", remedy)
    if delegation := listing.delegation(name):
        problem = f"{show(name)} is delegated away from the account by `{delegation[0].entry}`."
        raise FreensError(problem, "Change it where that zone is kept.")
    wanted = [Entry(zone, name, kind, address) for address in dict.fromkeys(addresses)]
    return Plan(zone, name, kind, wanted, servers, route, listing)


def warnings_for(plan: Plan, asked_ttl: int | None) -> Iterator[str]:
    if plan.route and plan.route.is_elsewhere:  # filling a zone comes before delegating it
        yield undelegated(plan.zone, plan.route).problem
    elif plan.route and plan.route.is_doubtful:
        yield judge_route(plan.route).diagnosis.problem
    if plan.new and (hiding := hidden_hosts(plan.listing, plan.zone.name, plan.name, plan.kind)):
        yield str(hiding)
    for entry in plan.wanted:
        if sort := _unreachable_sort(entry.content):
            yield f"{entry.content} is {sort} address, so visitors from elsewhere cannot reach it."
    for record in plan.present:
        if asked_ttl and record.entry in plan.wanted and record.ttl != asked_ttl:
            yield f"{record.entry} keeps its TTL of {record.ttl} s: FreeNS cannot edit a record."


def summary(plan: Plan) -> Iterator[str]:
    if not (plan.new or plan.old or plan.twins):
        addresses = ", ".join(entry.content for entry in plan.wanted) or "unset"
        yield f"Nothing to change: {show(plan.name)} {plan.kind} is already {addresses}."
    if not (plan.new or plan.old):
        return
    other_kind = "AAAA" if plan.kind == "A" else "A"
    if untouched := plan.listing.at(plan.name, other_kind):
        addresses = ", ".join(record.content for record in untouched)
        yield f"Note: {show(plan.name)} also has {other_kind} {addresses}, which stays as it is."
    if not plan.old:
        return
    ttl = max(record.ttl for record in plan.present)
    yield f"Caches may keep the old address for up to {ttl} s after the change."
    if plan.name.is_wild() and (stragglers := _stragglers(plan)):
        lines = "".join(f"\n  {record.entry}" for record in stragglers)
        yield f"These names do not follow *, and still have the old address:{lines}"


def _stragglers(plan: Plan) -> list[Record]:
    old = {(record.type, record.content) for record in plan.old}
    same_address = [each for each in plan.listing.records if (each.type, each.content) in old]
    base = base_of(plan.name)
    return [
        each for each in same_address if each.name != plan.name and each.name.is_subdomain(base)
    ]


def _unreachable_sort(text: str) -> str:
    address = ipaddress.ip_address(text)
    if address.is_link_local:
        return "a link-local"
    if address.is_loopback:
        return "a loopback"
    if address.is_multicast:
        return "a multicast"
    if address.is_unspecified:
        return "the unspecified"
    return ""
