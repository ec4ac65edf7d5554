"""Which addresses to add and which to remove, and what a person should know of that."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dns.name import Name

from ..freens.diagnosis.dead_ends import undelegated
from ..freens.diagnosis.delegation import judge_route
from ..freens.diagnosis.wildcards import with_records
from ..freens.dns_facts import Route, Server
from ..freens.errors import FreensError
from ..freens.names import base_of, below, show
from ..freens.placement import Placer
from ..freens.records import ADDRESS_TYPES, Entry, Listing, Record, Zone
from ..freens.wildcards import Hiding, find_hiding, names_created_by


@dataclass(frozen=True)
class Plan:
    zone: Zone
    name: Name
    kind: str
    wanted: list[Entry]  # none, for `unset`
    servers: tuple[Server, ...]
    route: Route | None
    listing: Listing
    hiding: Hiding | None  # what the new records take from a wildcard
    kept: list[Record]  # addresses that a wildcard gave the names that now come into existence

    @property
    def addresses(self) -> set[str]:
        return {entry.content for entry in self.wanted}

    @property
    def present(self) -> list[Record]:
        return self.listing.at(self.name, self.kind)

    @property
    def other_type(self) -> list[Record]:
        return self.listing.at(self.name, "AAAA" if self.kind == "A" else "A")

    @property
    def new(self) -> list[Entry]:
        return [entry for entry in self.wanted if not self.listing.find(entry)]

    @property
    def additions(self) -> list[Entry]:
        """Return what is to be created, in the order that loses least if it stops halfway.

        A name's first record takes it from the wildcard, so what the wildcard gave comes first.
        """
        served = {record.type for record in self.hiding.records} if self.hiding else set()
        entries = [record.entry for record in self.kept] + self.new
        return sorted(entries, key=lambda e: (len(e.name), e.type not in served, e.type))

    @property
    def old(self) -> list[Record]:
        return [record for record in self.present if record.entry not in self.wanted]

    @property
    def duplicates(self) -> list[Record]:
        """Return the second copies. The lowest id stays, so two writers delete the same ones."""
        duplicates = []
        for entry in self.wanted:
            copies = sorted(self.listing.find(entry), key=lambda record: record.id)
            duplicates += copies[1:]
        return duplicates

    def from_a_wildcard(self) -> set[str]:
        """Return what the servers will show at the name once its addresses are gone."""
        old = set(self.old)
        rest = Listing(record for record in self.listing.records if record not in old)
        created = names_created_by(rest, self.zone.name, self.name)
        served = rest.at(below(created[0].parent(), "*")) if created else []
        return {record.content for record in served if record.type == self.kind}


def make_plan(placer: Placer, name: Name, kind: str, addresses: Sequence[str]) -> Plan:
    account = placer.account
    zone = account.zone_for(name)
    if zone is None:
        problem = f"{show(name)} is in no zone of {account.describe()}."
        raise FreensError(problem, "Give the full name.")
    if zone.granted is not None:
        raise FreensError("A relay changes no addresses.", "Use the account's own key.")
    servers, route = placer.servers(zone)
    listing = account.listing(zone)
    if aliases := listing.at(name, "CNAME"):
        remedy = "Set the addresses of its target, or first delete the CNAME in FreeNS."
        raise FreensError(f"{show(name)} has a CNAME: `{aliases[0].entry}`.", remedy)
    if delegation := listing.delegation(name):
        problem = f"{show(name)} is delegated away from the account by `{delegation[0].entry}`."
        raise FreensError(problem, "Change it where that zone is kept.")
    wanted = [Entry(zone, name, kind, address) for address in dict.fromkeys(addresses)]
    hiding = find_hiding(listing, zone.name, name) if wanted else None
    kept = _addresses_to_keep(hiding, kind) if hiding else []
    return Plan(zone, name, kind, wanted, servers, route, listing, hiding, kept)


def _addresses_to_keep(hiding: Hiding, kind: str) -> list[Record]:
    """Return copies of the wildcard's addresses, for the hosts that a new name takes from it."""
    if aliases := [record for record in hiding.records if record.type == "CNAME"]:
        # There are no addresses to copy. Every client can use IPv4, so that much is enough.
        for host in hiding.hosts:
            if host != hiding.name or kind != "A":
                raise FreensError(
                    f"{show(host)} would lose the addresses that it has from `{aliases[0].entry}`.",
                    f"First run `freens-acme set {show(host)} A ADDRESS`.",
                )
    addresses = [each for each in hiding.copies if each.type in ADDRESS_TYPES]
    at_hosts = [each for each in addresses if not each.name.is_wild()]
    return [each for each in at_hosts if (each.name, each.type) != (hiding.name, kind)]


def warnings_for(plan: Plan, asked_ttl: int | None) -> Iterator[str]:
    if plan.route and plan.route.is_elsewhere:  # filling a zone comes before delegating it
        yield undelegated(plan.zone, plan.route).problem
    elif plan.route and plan.route.is_doubtful:
        yield judge_route(plan.route).diagnosis.problem
    if plan.hiding and (lost := _lost_records(plan, plan.hiding)):
        problem = (
            f"Once {show(plan.hiding.hosts[0])} has records, the wildcard "
            f"{show(plan.hiding.wildcard)} no longer answers for it or for the names below it."
        )
        yield str(with_records(problem, "If you need the rest, add these records:", lost))
    if plan.old and not plan.wanted and not plan.from_a_wildcard():
        hosts = show(plan.name)
        if plan.name.is_wild():
            hosts = f"Hosts below {show(base_of(plan.name))} that have no records of their own"
        version = "IPv4" if plan.kind == "A" else "IPv6"
        yield f"{hosts} will stop resolving{f' over {version}' if plan.other_type else ''}."
    for entry in plan.wanted:
        if sort := _unreachable_sort(entry.content):
            yield f"{entry.content} is {sort} address, so visitors from elsewhere cannot reach it."
    for record in plan.present:
        if asked_ttl and record.entry in plan.wanted and record.ttl != asked_ttl:
            yield f"{record.entry} keeps its TTL of {record.ttl} s: FreeNS cannot edit a record."


def _lost_records(plan: Plan, hiding: Hiding) -> list[Record]:
    """Return what the wildcard gave the hidden names, and they will have no longer."""
    lost = []
    for record in hiding.copies:
        is_replaced = (record.name, record.type) == (plan.name, plan.kind)
        is_host_address = not record.name.is_wild() and record.type in (*ADDRESS_TYPES, "CNAME")
        if not (is_replaced or is_host_address):
            lost.append(record)
    return lost


def summary(plan: Plan) -> Iterator[str]:
    if not (plan.new or plan.old or plan.duplicates):
        addresses = ", ".join(entry.content for entry in plan.wanted) or "unset"
        yield f"Nothing to change: {show(plan.name)} {plan.kind} is already {addresses}."
    if not (plan.new or plan.old):
        return
    for kept in plan.kept:
        address = f"{kept.type} {kept.content}"
        yield f"Note: {show(kept.name)} keeps {address}, which the wildcard gave it."
    if untouched := plan.other_type:
        addresses = ", ".join(record.content for record in untouched)
        kind = untouched[0].type
        yield f"Note: {show(plan.name)} also has {kind} {addresses}, which stays as it is."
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
