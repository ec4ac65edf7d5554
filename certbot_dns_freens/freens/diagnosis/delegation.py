"""Faults in a delegation that may lead to the account, and in its servers."""

from __future__ import annotations

from collections.abc import Sequence

from dns.name import Name

from ..dns_facts import FREENS_SERVERS, Lookup, ResolverFailed, Route, Server, ZoneCut, names_of
from ..errors import FreensError
from ..names import show
from ..records import Zone
from .findings import Finding, failure, mark_transient, ok, warning

INACTIVE = "FreeNS marks the zone inactive (is_active is false)."
CHECK_RESOLVER = "Check this host's DNS, or the resolvers setting."
OPEN_PORT = "Is port 53 closed or intercepted here? Allow outgoing UDP and TCP to it."
# Under a country's domain, these are registries too: com.au, co.uk, net.ru.
REGISTRY_LABELS = {b"ac", b"co", b"com", b"edu", b"gov", b"net", b"org"}


def is_registry(zone: Name) -> bool:
    if len(zone) <= 2:
        return True
    is_under_a_country = len(zone) == 3 and len(zone[1]) == 2
    return is_under_a_country and zone[0] in REGISTRY_LABELS


def where_to_change(cut: ZoneCut) -> str:
    """Say who keeps the NS and DS records of this zone."""
    if is_registry(cut.parent_name):
        return f"At the registrar of {show(cut.name)}"
    return f"In {show(cut.parent_name)}"


def delegation_records(zone: Name) -> list[str]:
    return [f"{zone} NS {server}." for server in FREENS_SERVERS]


def unanswered(lookup: Lookup, step: str, consequence: str) -> Finding:
    """Explain a failed walk, telling "this host cannot ask" from "nobody answers there"."""
    cut = lookup.cut
    if lookup.port_53_blocked:
        subject = show(cut.name if len(cut.name) > 1 else lookup.name)
        problem = f"Cannot ask the name servers of {subject}: {lookup.error}. {consequence}"
        remedy = CHECK_RESOLVER if isinstance(lookup.error, ResolverFailed) else OPEN_PORT
        return mark_transient(warning(step, problem, remedy))
    if all(server.has_freens_name for server in cut.servers):
        remedy = "FreeNS may be down, or out of this host's reach: try again later."
    else:
        remedy = (
            f"Try again later. If it lasts, tell their operator. {where_to_change(cut)}, "
            "check that they are the right ones."
        )
    problem = (
        f"The name servers of {show(cut.name)} ({names_of(cut.servers[:4])}) are silent, although "
        f"those of {show(cut.parent_name)} answer. The CA will fail if it sees the same."
    )
    return mark_transient(failure(step, problem, remedy))


def check_route(route: Route) -> Finding:
    cut = route.lookup.cut
    if route.lookup.error:
        consequence = "Issuance will wait a fixed time, unless FreeNS answers."
        return unanswered(route.lookup, "delegation", consequence)
    if route.foreign:
        return failure(
            "delegation",
            f"{show(cut.name)} is also delegated to {names_of(route.foreign)}, "
            "which is not FreeNS. The CA may ask there.",
            f"Copy to FreeNS any records that it lacks. {where_to_change(cut)}, "
            "leave only these NS records:",
            delegation_records(cut.name),
        )
    if len(cut.servers) < len(FREENS_SERVERS):
        return warning(
            "delegation",
            f"{show(cut.name)} is delegated to {names_of(cut.servers)} alone.",
            f"{where_to_change(cut)}, list both servers:",
            delegation_records(cut.name),
        )
    return ok("delegation", f"from {show(cut.parent_name)} to {names_of(cut.servers)}")


def still_missing(
    what: str, limit: int, lagging: Sequence[Server], zone: Zone, route: Route | None
) -> FreensError:
    problem = f"After {limit} s, {what} on {names_of(lagging)}."
    if route and not route.lookup.error and not set(route.foreign).isdisjoint(lagging):
        mixed = check_route(route).diagnosis
        return FreensError(f"{problem} {mixed.problem}", mixed.remedy, mixed.records)
    return FreensError(
        problem if zone.active else f"{problem} {INACTIVE}",
        "Try again later, or raise the propagation timeout.",
    )
