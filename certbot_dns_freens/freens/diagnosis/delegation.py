"""Findings about the delegation of a zone, and about name servers that do not answer."""

from __future__ import annotations

from collections.abc import Sequence

from dns.name import Name

from ..dns_facts import (
    FREENS_SERVERS,
    Delegation,
    Lookup,
    ResolverFailed,
    Server,
    ZoneCut,
    names_of,
)
from ..errors import FreensError
from ..names import show
from ..records import Zone
from .findings import Finding, failure, mark_transient, ok, warning

INACTIVE = "FreeNS reports that the zone is inactive (is_active is false)."
CHECK_RESOLVER = (
    "Check this host's DNS resolver. If you have set dns_freens_resolvers or FREENS_RESOLVERS, "
    "check that setting."
)
OPEN_PORT = (
    "A firewall or router may be blocking or intercepting DNS queries from this host. "
    "Allow outgoing UDP and TCP traffic to port 53."
)
# Under a country-code TLD, these labels are registries too, as in com.au, co.uk and net.ru.
REGISTRY_LABELS = {b"ac", b"co", b"com", b"edu", b"gov", b"net", b"org"}


def is_registry(zone: Name) -> bool:
    """Return True if the zone is the root, a TLD, or a public suffix such as co.uk."""
    if len(zone) <= 2:
        return True
    is_under_a_country = len(zone) == 3 and len(zone[1]) == 2
    return is_under_a_country and zone[0] in REGISTRY_LABELS


def where_to_change(zone_cut: ZoneCut) -> str:
    """Return a phrase that tells the user where to edit the NS and DS records of a zone.

    The phrase starts a sentence, such as "At the registrar of example.com".
    """
    if is_registry(zone_cut.parent_name):
        return f"At the registrar of {show(zone_cut.name)}"
    return f"In the parent zone {show(zone_cut.parent_name)}"


def delegation_records(zone: Name) -> list[str]:
    """Return the NS records that delegate a zone to FreeNS, in zone file format."""
    return [f"{zone} NS {server}." for server in FREENS_SERVERS]


def explain_failed_lookup(lookup: Lookup, step: str, consequence: str) -> Finding:
    """Explain why a DNS lookup got no answer, and return the explanation as a check result.

    There are two possible causes:

    - This machine cannot reach any name server. The result is only a warning, because the CA is
      probably not affected. The warning includes the sentence in `consequence`, such as "The CAA
      records were not checked."
    - The name servers of a particular zone do not answer. The result is a failure.

    `step` is the name of the check, such as "caa".
    """
    zone_cut = lookup.zone_cut
    if lookup.port_53_blocked:
        subject = show(zone_cut.name if len(zone_cut.name) > 1 else lookup.name)
        problem = (
            f'This host cannot query the name servers of "{subject}": {lookup.error}. {consequence}'
        )
        remedy = CHECK_RESOLVER if isinstance(lookup.error, ResolverFailed) else OPEN_PORT
        return mark_transient(warning(step, problem, remedy))
    if all(server.has_freens_name for server in zone_cut.servers):
        remedy = "FreeNS may be down, or unreachable from this host. Try again later."
    else:
        remedy = (
            f"{where_to_change(zone_cut)}, check that the NS records of {show(zone_cut.name)} are "
            "correct. If they are, try again later, or contact the operator of the name servers."
        )
    problem = (
        f"The name servers of {show(zone_cut.name)} ({names_of(zone_cut.servers[:4])}) "
        "do not answer. Validation will fail if the CA cannot reach them either. This host's own "
        "network seems to work, because the name servers of the parent zone "
        f'"{show(zone_cut.parent_name)}" did answer.'
    )
    return mark_transient(failure(step, problem, remedy))


def check_delegation(zone_delegation: Delegation) -> Finding:
    """Check that a zone is delegated to both FreeNS name servers, and to no other server."""
    zone_cut = zone_delegation.lookup.zone_cut
    if zone_delegation.lookup.error:
        consequence = (
            "As a result, the delegation of your zone was not checked. You can still request "
            "certificates."
        )
        return explain_failed_lookup(zone_delegation.lookup, "delegation", consequence)
    if zone_delegation.foreign:
        return failure(
            "delegation",
            f"The zone {show(zone_cut.name)} is also delegated to "
            f"{names_of(zone_delegation.foreign)}, which is not FreeNS. If the CA queries that "
            "server, it will not find the challenge.",
            f"Copy any missing records of the zone to FreeNS. {where_to_change(zone_cut)}, "
            f"change the NS records of {show(zone_cut.name)}, so that only these remain:",
            delegation_records(zone_cut.name),
        )
    if len(zone_cut.servers) < len(FREENS_SERVERS):
        return warning(
            "delegation",
            f"{show(zone_cut.name)} is delegated to only one name server, "
            f"{names_of(zone_cut.servers)}.",
            f"{where_to_change(zone_cut)}, list both FreeNS name servers:",
            delegation_records(zone_cut.name),
        )
    return ok("delegation", f"{show(zone_cut.name)} is delegated to {names_of(zone_cut.servers)}.")


def propagation_timeout_error(
    what: str,
    limit: int,
    lagging: Sequence[Server],
    zone: Zone,
    zone_delegation: Delegation | None,
    remedy: str,
) -> FreensError:
    """Return the error for a DNS change that did not reach all name servers within the timeout.

    The message is built from these parameters:

    - `what`: the problem, such as "the TXT record at NAME is still missing".
    - `limit`: the timeout in seconds.
    - `lagging`: the servers that do not have the change.
    - `remedy`: the advice for the user.

    If a server in `lagging` does not belong to FreeNS, the error advises the user to fix the zone's
    NS records, and `remedy` is not used.
    """
    problem = f"After {limit} s, {what} on {names_of(lagging)}."
    if (
        zone_delegation
        and not zone_delegation.lookup.error
        and not set(zone_delegation.foreign).isdisjoint(lagging)
    ):
        mixed = check_delegation(zone_delegation).diagnosis
        return FreensError(f"{problem} {mixed.problem}", mixed.remedy, mixed.records)
    return FreensError(problem if zone.active else f"{problem} {INACTIVE}", remedy)
