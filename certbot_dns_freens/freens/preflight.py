"""The checks before any write. A failed validation would count against the CA's rate limits."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from dns.name import Name

from .diagnosis.delegation import check_route, unanswered
from .diagnosis.dnssec import check_signing, is_certain
from .diagnosis.leftovers import check_crowding
from .diagnosis.wildcards import hiding_refused, hiding_warning
from .dns_client import DnsClient
from .dns_facts import Signing, ZoneCut
from .errors import BrokenDnssec, Diagnosis, FreensError
from .names import placeholder_digest
from .placement import PARALLEL_NAMES, Placement, Values
from .threads import results, run_each
from .wildcards import why_unusable

logger = logging.getLogger(__name__)


def preflight(dns: DnsClient, values: Values, ttl: int) -> None:
    """Refuse what would hide a host or is certain to fail at the CA. Warn of what may fail."""
    for refusal in wildcard_refusals(values).values():
        raise FreensError.of(refusal)
    doubts = check_dnssec(dns, values)
    outages = []
    for placement in values:
        zone = placement.zone.name
        failed_walks = [lookup for lookup in placement.lookups if lookup.error]
        if placement.route and placement.route.is_doubtful:
            doubts.append(check_route(placement.route).diagnosis)
        elif failed_walks:
            doubts.append(unanswered(failed_walks[0], "alias", "Going on.").diagnosis)
        existing = placement.digests(placement.listing)
        if crowding := check_crowding(existing, ttl, is_detour=bool(placement.detour)):
            doubts.append(crowding.diagnosis)
        if placement.hiding and not placement.detour:
            outages.append(hiding_warning(placement.hiding, zone))
    for text in dict.fromkeys(map(str, doubts)):
        logger.warning("%s", text)
    for text in dict.fromkeys(map(str, outages)):
        logger.warning("%s", text, extra={"outage": True})


def wildcard_refusals(values: Values) -> dict[Placement, Diagnosis]:
    """Return the placements whose detour cannot take their values, each with the reason."""
    totals: dict[Name, set[str]] = {}
    for placement, own in values.items():
        totals.setdefault(placement.record_name, set()).update(own)
    reasons: dict[Name, str | None] = {}
    refusals = {}
    for placement in values:
        detour = placement.detour
        if not (detour and placement.hiding):
            continue
        if detour not in reasons:
            reasons[detour] = why_unusable(placement.listing, detour, totals[detour])
        reason = reasons[detour]
        # A relay shows a host only those wildcards that it will not write to for that host.
        if not reason and placement.zone.granted is not None:
            reason = "the relay does not let this host write at the wildcard"
        if reason:
            refusals[placement] = hiding_refused(placement.hiding, reason)
    return refusals


def preview_refusals(placements: Iterable[Placement]) -> dict[Placement, Diagnosis]:
    """Return the refusals that an order with one value for each placement would get."""
    values = {each: [placeholder_digest(number)] for number, each in enumerate(placements)}
    return wildcard_refusals(values)


def check_dnssec(dns: DnsClient, placements: Iterable[Placement]) -> list[Diagnosis]:
    """Raise an error if DNSSEC is certain to fail, and return what is only doubtful."""
    doubts = []
    signings = fetch_signings(dns, placements)
    for signing in signings:
        finding = check_signing(signing)
        if finding is None or finding.status == "ok":
            continue
        if finding.status == "failure" and is_certain(signing, signings):
            raise BrokenDnssec.of(finding.diagnosis)
        doubts.append(finding.diagnosis)
    return doubts


def fetch_signings(dns: DnsClient, placements: Iterable[Placement]) -> list[Signing]:
    """Fetch the DNSSEC records of each zone below the top level that answered on the way."""
    lookups = {id(lookup): lookup for placement in placements for lookup in placement.lookups}
    cuts = {}
    for lookup in lookups.values():
        cut = None if lookup.error else lookup.cut
        if cut and cut.name != lookup.name and lookup.found("SOA"):  # served beside its parent
            cut = ZoneCut(lookup.name, cut.servers, cut)
        while cut and not cut.is_top:
            cuts[cut.name] = cut
            cut = cut.parent
    signings = run_each(dns.deadline, dns.signing, cuts.values(), PARALLEL_NAMES)
    return list(results(signings).values())
