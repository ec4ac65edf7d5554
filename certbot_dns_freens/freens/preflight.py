"""Checks that run before any challenge record is created.

The checks find problems before the CA tries to validate the challenges. This is useful because
failed validations count against the CA's rate limits.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable

from dns.name import Name

from .diagnosis.delegation import check_delegation, explain_failed_lookup
from .diagnosis.dnssec import check_zone_signature, has_chain_of_trust
from .diagnosis.leftovers import check_too_many_values
from .diagnosis.wildcards import explain_wildcard_outage, explain_wildcard_refusal
from .dns_client import DnsClient
from .dns_facts import DnssecRecords, ZoneCut
from .errors import BrokenDnssec, Diagnosis, FreensError
from .names import placeholder_digest
from .placement import PARALLEL_NAMES, Placement, Values
from .threads import results, run_each
from .wildcards import why_unusable

logger = logging.getLogger(__name__)


def preflight(dns: DnsClient, values: Values, ttl: int) -> None:
    """Check for problems before the challenges' TXT records are created.

    Raise FreensError in two cases:

    - DNSSEC validation is certain to fail.
    - A TXT record cannot be created without taking a domain offline. This can happen if the domain
      gets its address from a wildcard DNS record (RFC 4592). With the `allow_hiding` setting, this
      case is only a warning.

    For less serious problems, log a warning.

    `values` holds the TXT values to create, grouped by record location. `ttl` is the configured TTL
    for the records.
    """
    for refusal in wildcard_refusals(values).values():
        raise FreensError.of(refusal)
    warnings = check_dnssec(dns, values)
    outages = []
    for placement in values:
        zone = placement.zone.name
        failed_lookups = [lookup for lookup in placement.lookups if lookup.error]
        if placement.zone_delegation and placement.zone_delegation.is_unconfirmed:
            warnings.append(check_delegation(placement.zone_delegation).diagnosis)
        elif failed_lookups:
            warnings.append(
                explain_failed_lookup(failed_lookups[0], "alias", "Continuing anyway.").diagnosis
            )
        existing = placement.digests(placement.zone_records)
        if too_many := check_too_many_values(
            existing, ttl, is_fallback_name=bool(placement.fallback_name)
        ):
            warnings.append(too_many.diagnosis)
        if placement.conflict and not placement.fallback_name:
            outages.append(explain_wildcard_outage(placement.conflict, zone))
    for text in dict.fromkeys(map(str, warnings)):
        logger.warning("%s", text)
    for text in dict.fromkeys(map(str, outages)):
        logger.warning("%s", text, extra={"outage": True})


def wildcard_refusals(values: Values) -> dict[Placement, Diagnosis]:
    """Check the TXT records that must be created at a wildcard, and return any errors.

    Suppose that app.example.com gets its address from the DNS record *.example.com. A record at
    _acme-challenge.app.example.com would stop that wildcard from matching (RFC 4592). So the plugin
    creates the TXT record at *.example.com instead.

    This is not always possible. For example, *.example.com might already have too many TXT values
    for one DNS response.

    `values` holds the TXT values to create, grouped by record location.
    """
    totals: dict[Name, set[str]] = {}
    for placement, own in values.items():
        totals.setdefault(placement.record_name, set()).update(own)
    reasons: dict[Name, str | None] = {}
    refusals = {}
    for placement in values:
        fallback_name = placement.fallback_name
        if not (fallback_name and placement.conflict):
            continue
        if fallback_name not in reasons:
            reasons[fallback_name] = why_unusable(
                placement.zone_records, fallback_name, totals[fallback_name]
            )
        reason = reasons[fallback_name]
        # A relay shows a wildcard record to a client only if the relay refuses to add that client's
        # TXT values to the wildcard name.
        if not reason and placement.zone.granted is not None:
            reason = "the relay does not let this host write records there"
        if reason:
            refusals[placement] = explain_wildcard_refusal(
                placement.conflict, fallback_name, reason
            )
    return refusals


def preview_refusals(placements: Iterable[Placement]) -> dict[Placement, Diagnosis]:
    """Check the planned TXT records for conflicts with wildcard DNS records, as a dry run.

    Dummy TXT values are used, so this works before the CA has sent any challenge. Return an error
    message for each record that a real run would refuse to create.
    """
    values = {each: [placeholder_digest(number)] for number, each in enumerate(placements)}
    return wildcard_refusals(values)


def check_dnssec(dns: DnsClient, placements: Iterable[Placement]) -> list[Diagnosis]:
    """Check the DNSSEC of every zone that the CA will query, and return any warnings.

    Raise `BrokenDnssec` if validation is certain to fail.
    """
    warnings = []
    all_dnssec = fetch_dnssec_records(dns, placements)
    for dnssec_records in all_dnssec:
        finding = check_zone_signature(dnssec_records)
        if finding is None or finding.status == "ok":
            continue
        if finding.status == "failure" and has_chain_of_trust(dnssec_records, all_dnssec):
            raise BrokenDnssec.of(finding.diagnosis)
        warnings.append(finding.diagnosis)
    return warnings


def fetch_dnssec_records(dns: DnsClient, placements: Iterable[Placement]) -> list[DnssecRecords]:
    """Fetch the DS and DNSKEY records of every zone that the CA will query for these challenges.

    The zones are taken from the DNS lookups that are stored in `placements`. Failed lookups are
    skipped, and so are the root zone and the TLDs.
    """
    lookups = {id(lookup): lookup for placement in placements for lookup in placement.lookups}
    zone_cuts = {}
    for lookup in lookups.values():
        zone_cut = None if lookup.error else lookup.zone_cut
        # The parent's name servers also serve this zone, so there was no referral to it.
        if zone_cut and zone_cut.name != lookup.name and lookup.found("SOA"):
            zone_cut = ZoneCut(lookup.name, zone_cut.servers, zone_cut)
        while zone_cut and not zone_cut.is_root_or_tld:
            zone_cuts[zone_cut.name] = zone_cut
            zone_cut = zone_cut.parent
    all_dnssec = run_each(dns.deadline, dns.dnssec_records, zone_cuts.values(), PARALLEL_NAMES)
    return list(results(all_dnssec).values())
