"""Why a name does not lead to the account, and the safest change that would make it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dns.name import Name

from ..dns_facts import FREENS_SERVERS, Lookup, NoAddress, Route, names_of
from ..errors import Diagnosis, FreensError, Misplaced, Unanswered, Undelegated
from ..names import CHALLENGE_LABEL, ancestors, below, is_challenge_name, show
from ..records import Record, Zone, record_line
from .delegation import INACTIVE, delegation_records, is_registry, unanswered, where_to_change

MAX_ALIASES = 10


class DeadEnd(NamedTuple):
    chain: Sequence[Name]  # the challenge name, then each alias target
    lookup: Lookup  # to the last of them
    zone: Zone | None  # the account's zone for it
    route: Route | None  # to that zone
    delegation: Sequence[Record]  # NS records in that zone which send it elsewhere
    starts_in_account: bool  # the first name is in a zone that FreeNS serves for the account
    alias_target_zones: Mapping[Name, Route | None]  # some zones that an alias could point to
    host_records: Sequence[str]  # what a wildcard gives the hosts that an alias would hide
    account: str
    through_relay: bool


def explain(end: DeadEnd) -> Misplaced:
    """Return the error for a name that does not lead to the account."""
    zone = end.zone
    kind = Misplaced
    if end.delegation:
        found = _delegated_away(end)
    elif zone and end.route and zone.name.is_subdomain(end.lookup.cut.name):
        kind = Undelegated
        found = undelegated(zone, end.route, _alias(end))
    elif end.through_relay:
        found = not_granted(end.chain[-1:]).diagnosis
    else:
        found = _outside(end)
    problem = found.problem
    if len(end.chain) > 1:
        problem = f"{show(end.chain[0])} is an alias (CNAME) of {show(end.chain[-1])}. {problem}"
    return kind(problem, found.remedy, found.records)


def undelegated(zone: Zone, route: Route, alias: Diagnosis | None = None) -> Diagnosis:
    """Explain why the DNS does not lead to a zone of the account."""
    lookup = route.lookup
    cut = lookup.cut
    name = show(zone.name)
    servers = names_of(cut.servers[:4])
    records = delegation_records(zone.name)
    if unregistered := _unregistered(lookup):
        return unregistered
    if cut.name == zone.name and isinstance(lookup.error, NoAddress):
        problem = f"{name} is delegated to {servers}, not to FreeNS: no such servers exist."
        return Diagnosis(problem, f"{where_to_change(cut)}, replace its NS records with:", records)
    if cut.name == zone.name and route.foreign == cut.servers:
        problem = f"{name} is delegated to {servers}, not to FreeNS."
        if alias and is_registry(cut.parent_name) and not lookup.error:
            move = (
                "To move the whole domain instead, first copy all its records to FreeNS, or its "
                f"site and mail go down, and then set {names_of(FREENS_SERVERS)} at the registrar."
            )
            remedy = f"An alias is the safe way. {alias.remedy[:-1]} (below). {move}"
            return Diagnosis(problem, remedy, alias.records)
        remedy = f"First copy its records to FreeNS. {where_to_change(cut)}, replace its NS records"
        return Diagnosis(problem, f"{remedy} with:", records)
    at_freens = route.foreign != cut.servers and not isinstance(lookup.error, NoAddress)
    if at_freens and not cut.is_top and (lookup.error or cut.name == zone.name):
        inactive = "" if zone.active else f" {INACTIVE}"
        return Diagnosis(
            f"The name servers of {name} do not serve it: {lookup.error or 'no SOA'}.{inactive}",
            "Check the zone in your FreeNS account. A new zone may need a minute.",
        )
    if lookup.error:
        return _broken(lookup)
    copy = f", delete that host's own zone {name} and" if lookup.found("SOA") else ","
    return Diagnosis(
        f"{name} is in the account, but is not delegated to FreeNS.",
        f"First copy to FreeNS any records at or below {name}. In {show(cut.name)}{copy} "
        "add these NS records:",
        records,
    )


def not_granted(chain: Sequence[Name]) -> Misplaced:
    subject = " -> ".join(map(show, chain))
    return Misplaced(
        f"The relay does not let this host write at {subject}.",
        "If the name is new, or its alias has moved, run `freens-acme grant` again on the relay, "
        "with --add to keep the secret.",
    )


def extended(chain: Sequence[Name], target: Name) -> tuple[Name, ...]:
    """Return the chain with a CNAME's target, unless it is unusable, a loop or too long."""
    if len(target) < 2:
        raise Misplaced(f"The CNAME at {show(chain[-1])} has no usable target.", "Correct it.")
    if target in chain:
        loop = " -> ".join(map(show, [*chain, target]))
        raise Misplaced(f"CNAME loop: {loop}.", "Remove one of these CNAME records.")
    if len(chain) > MAX_ALIASES:
        raise Misplaced(
            f"{show(chain[0])} starts a chain of more than {MAX_ALIASES} CNAME records.",
            "Point it straight at the last name.",
        )
    return (*chain, target.canonicalize())


def unseen_alias(lookup: Lookup, account: str, cause: FreensError) -> Unanswered:
    found = unanswered(lookup, "record", "").diagnosis
    return Unanswered(
        f"{show(lookup.name)} is in no zone of {account}, and its CNAME cannot be looked up: "
        f"{cause}. {found.problem}",
        found.remedy,
    )


def _delegated_away(end: DeadEnd) -> Diagnosis:
    name = end.chain[-1]
    first = end.delegation[0]
    records = "; ".join(record_line(r.name, r.type, r.content) for r in end.delegation[:4])
    problem = (
        f"{show(name)} is in {show(first.name)}, which is delegated away from the account "
        f"by this in {show(first.zone.name)}: `{records}`."
    )
    if end.lookup.error and not end.lookup.port_53_blocked:
        problem += f" That leads nowhere: {end.lookup.error}."
    elif not is_challenge_name(first.name):  # deleting it would take a working subzone down
        alias = _alias(end)
        return Diagnosis(problem, alias.remedy, alias.records)
    return Diagnosis(problem, "Unless something else needs it, delete that NS record in FreeNS.")


def _outside(end: DeadEnd) -> Diagnosis:
    name = end.chain[-1]
    alias = _alias(end)
    fault = _unregistered(end.lookup)
    if not fault and end.lookup.error:
        fault = _broken(end.lookup)
    if fault and len(end.chain) == 1:
        return fault
    problem = fault.problem if fault else f"{show(name)} is in no zone of {end.account}."
    if len(end.chain) > 1 and end.starts_in_account:
        return Diagnosis(problem, "Unless something else needs it, delete that CNAME in FreeNS.")
    return Diagnosis(problem, alias.remedy, alias.records)


def _alias(end: DeadEnd) -> Diagnosis:
    """Return the remedy of an alias into the account."""
    source = end.chain[0]
    domain = show(source).removeprefix(f"{CHALLENGE_LABEL}.")
    verb = "set this alias" if len(end.chain) == 1 else "replace the alias with this one"
    steps = f"At the DNS host of {domain}, {verb}"
    records = []
    zones = end.alias_target_zones
    ready = [zone for zone, route in zones.items() if not (route and route.is_elsewhere)]
    # Delegating a name that does not exist yet can take nothing down.
    unused = [
        zone
        for zone, route in zones.items()
        if route and route.lookup.is_nxdomain and not is_registry(route.lookup.cut.name)
    ]
    candidates = ready or unused
    target_zone = candidates[0] if candidates else below(source.parent(), "acme")
    if not ready:
        adding = "Delegate" if unused else "Add to FreeNS, and then delegate,"
        steps = f"{adding} the zone {show(target_zone)} with the NS records. {steps}"
        records = delegation_records(target_zone)
    records.append(f"{source} CNAME {CHALLENGE_LABEL}.{domain}.{target_zone}")
    if end.host_records:
        steps += f", and first these other records, or it will hide {domain} from a wildcard there"
    return Diagnosis("", f"{steps}:", [*end.host_records, *records])


def _unregistered(lookup: Lookup) -> Diagnosis | None:
    if not (lookup.is_nxdomain and is_registry(lookup.cut.name)):
        return None
    if len(lookup.cut.name) == 1:
        return Diagnosis(
            f"There is no top-level domain {lookup.name.split(2)[1]}", "Check the name."
        )
    domain = [name for name in ancestors(lookup.name) if not is_registry(name)] or [lookup.name]
    return Diagnosis(
        f"{show(domain[-1])} is not registered, or is suspended: {show(lookup.cut.name)} says that "
        "it does not exist.",
        "Check the spelling. If it has expired or is on hold, renew it at its registrar.",
    )


def _broken(lookup: Lookup) -> Diagnosis:
    cut = lookup.cut
    return Diagnosis(
        f"The name servers of {show(cut.name)} ({names_of(cut.servers[:4])}) do not serve it: "
        f"{lookup.error}.",
        f"Check the zone at its DNS host. {where_to_change(cut)}, check its NS records.",
    )
