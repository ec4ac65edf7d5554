"""Check whether a dns-01 challenge would work for a domain, without changing any DNS record.

These checks share their code with the real challenges, so both choose the same name and zone for
the TXT record.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dns.name import Name

from ..freens.api import Account
from ..freens.diagnosis.delegation import (
    INACTIVE,
    OPEN_PORT,
    check_delegation,
    delegation_records,
    explain_failed_lookup,
    where_to_change,
)
from ..freens.diagnosis.dnssec import check_zone_signature
from ..freens.diagnosis.findings import Finding, failure, from_error, mark_transient, ok, warning
from ..freens.diagnosis.leftovers import check_leftovers, check_too_many_values
from ..freens.diagnosis.wildcards import describe_avoided_outage, explain_wildcard_outage
from ..freens.dns_client import DnsClient
from ..freens.dns_facts import (
    Intercepted,
    NoAddress,
    NoAnswer,
    NotAuthoritative,
    Server,
    ZoneCut,
    txt_value,
)
from ..freens.errors import Diagnosis, FreensError, Undelegated, counted
from ..freens.names import challenge_name, show
from ..freens.placement import PARALLEL_NAMES, Placement, Placer
from ..freens.preflight import fetch_dnssec_records, preview_refusals
from ..freens.records import record_line
from ..freens.settings import Settings, permissions_warning
from ..freens.threads import Memo, results, run_each
from . import caa


class Inspection(NamedTuple):
    """The results of checking one domain.

    `placement` says where the challenge record would be created: its name and its zone. It is None
    if they could not be determined.
    """

    findings: list[Finding]
    placement: Placement | None
    # True if the plugin would refuse to create the record, because a name would stop resolving.
    is_refused: bool = False


def inspect_files(settings: Settings) -> list[Finding]:
    """Check the permissions of the credentials file and the API key file."""
    findings = []
    for path in settings.secret_paths:
        if exposed := permissions_warning(path):
            findings.append(Finding("warning", "file", exposed))
        else:
            findings.append(ok("file", f"{path} is not world-readable or world-writable."))
    return findings


def covered_names(domains: Sequence[Name]) -> dict[Name, Finding]:
    """Return a failure for each domain that is redundant because of a wildcard in `domains`.

    For example, *.example.com makes app.example.com redundant. Let's Encrypt rejects an order that
    contains both.
    """
    wildcards = {domain.parent(): domain for domain in domains if domain.is_wild()}
    findings = {}
    for domain in domains:
        if not domain.is_wild() and domain.parent() in wildcards:
            problem = (
                f"Let's Encrypt does not allow {show(domain)} in this certificate, because the "
                f"certificate's wildcard {show(wildcards[domain.parent()])} already covers it."
            )
            findings[domain] = failure(
                "names", problem, f"Remove {show(domain)} from the list of domains."
            )
    return findings


class Inspector:
    """Runs the read-only checks for the domains of a certificate.

    The results can suggest commands for the user to run. `credentials` is the path of the
    credentials file to show in those commands, if the user gave a path.
    """

    def __init__(self, account: Account, dns: DnsClient, credentials: str | None = None) -> None:
        self._credentials = credentials
        self._placer = Placer(account, dns)
        self._account = account
        self._dns = dns
        self._by_zone = Memo()

    def key(self) -> Finding:
        """Check that the API accepts the API key, by fetching the list of zones."""
        try:
            zones = self._account.zones()
        except FreensError as error:
            return from_error("key", error)
        return ok("key", f"The API key is valid and gives access to {counted(len(zones), 'zone')}.")

    def domains(
        self, domains: Sequence[Name], ca_names: caa.CaNames, account: str | None = None
    ) -> dict[Name, Inspection]:
        """Run the read-only checks for each domain of one certificate.

        `ca_names` is a function that returns the CA's issuer domain names for the CAA check, such
        as ["letsencrypt.org"]. `account` is the URL of the ACME account that orders the
        certificate, if it is known.
        """

        def place(domain: Name) -> Placement:
            return self._placer.place(challenge_name(domain))

        deadline = self._account.deadline
        zones = self._account.all_zones()
        outcomes = run_each(deadline, place, domains, PARALLEL_NAMES)
        refusals = preview_refusals(o for o in outcomes.values() if isinstance(o, Placement))

        def inspect(domain: Name) -> Inspection:
            found = outcomes[domain]
            caa_finding = caa.inspect(self._dns, domain, ca_names, account, zones)
            if isinstance(found, FreensError):
                step = "delegation" if isinstance(found, Undelegated) else "record"
                return Inspection([from_error(step, found), caa_finding], None)
            findings = self._check_placement(found, is_refused=found in refusals)
            findings += [
                _check_wildcard(found, refusals.get(found), self._credentials),
                caa_finding,
            ]
            return Inspection(findings, found, found in refusals)

        return results(run_each(deadline, inspect, outcomes, PARALLEL_NAMES))

    def _check_placement(self, placement: Placement, *, is_refused: bool) -> list[Finding]:
        """Check the DNS set-up for one planned challenge record.

        The checks cover the CNAME chain, the delegation, the name servers and DNSSEC. They also
        look for TXT records that earlier runs left behind.

        The results normally include the line "The TXT record will have the name ...". If the record
        cannot be created, pass `is_refused=True` to omit that line.
        """
        zone = placement.zone
        zone_delegation = placement.zone_delegation
        findings: list[Finding | None] = [
            self._check_txt_next_to_cname(placement) or _check_aliases(placement)
        ]
        if not is_refused:
            relative = show(placement.record_name.relativize(zone.name))
            text = f'The TXT record will have the name "{relative}" in zone {show(zone.name)}.'
            findings.append(ok("record", text))
        if not zone.active:
            findings.append(warning("zone", INACTIVE, "Check the zone in your FreeNS account."))
        if zone_delegation:
            findings.append(check_delegation(zone_delegation))
        else:
            reason = (
                "The delegation was not checked, because you have set dns_freens_nameservers or "
                "FREENS_NAMESERVERS. That setting lists the name servers to query."
            )
            findings.append(ok("delegation", reason))
        if not (zone_delegation and zone_delegation.lookup.error):
            findings += self._by_zone.get(zone, lambda: self._check_servers(placement))
        all_dnssec = self._by_zone.get(
            tuple(map(id, placement.lookups)), lambda: fetch_dnssec_records(self._dns, [placement])
        )
        findings += map(check_zone_signature, all_dnssec)
        ttl = self._account.settings.ttl
        zone_records = placement.zone_records
        existing = placement.digests(zone_records)
        is_fallback_name = bool(placement.fallback_name)
        credentials = self._credentials
        findings += [
            check_leftovers(
                zone_records,
                existing,
                ttl,
                is_fallback_name=is_fallback_name,
                credentials=credentials,
            ),
            check_too_many_values(
                existing, ttl, is_fallback_name=is_fallback_name, credentials=credentials
            ),
        ]
        return [finding for finding in findings if finding]

    def _check_txt_next_to_cname(self, placement: Placement) -> Finding | None:
        """Return a failure if a name in the CNAME chain has both a CNAME and a TXT record.

        Some DNS providers allow both records at one name. Their servers answer a TXT query with the
        TXT record only, so the CA never follows the CNAME record.
        """
        for name in placement.chain[:-1]:
            if found := self._dns.lookup(name, "TXT").found("TXT"):
                record = record_line(name, "TXT", txt_value(found[0]))
                problem = (
                    f"{show(name)} has both a CNAME record and the TXT record `{record}`. "
                    "The CA will read that TXT record and will not follow the CNAME."
                )
                return failure("alias", problem, f"Delete the TXT records at {show(name)}.")
        return None

    def _check_servers(self, placement: Placement) -> list[Finding]:
        """Check that each name server of the zone answers authoritatively."""
        zone = placement.zone.name
        zone_cut = placement.zone_delegation.lookup.zone_cut if placement.zone_delegation else None

        def check_server(server: Server) -> Finding:
            try:
                self._dns.ask_server(server, zone, zone, "SOA")
            except NoAnswer as error:
                return _explain_server_error(server, zone, zone_cut, error)
            return ok("server", f"{server} is authoritative for {show(zone)}.")

        findings = run_each(self._dns.deadline, check_server, placement.servers, PARALLEL_NAMES)
        return list(results(findings).values())


def _check_wildcard(
    placement: Placement, refusal: Diagnosis | None, credentials: str | None
) -> Finding:
    """Report whether creating the challenge record would stop a host name from resolving.

    Suppose that app.example.com gets its address from the DNS record *.example.com. If any
    subdomain of app.example.com has a record, the wildcard no longer applies to app.example.com
    (RFC 4592). So creating _acme-challenge.app.example.com would leave app.example.com without an
    address.
    """
    if refusal:
        return Finding("failure", "wildcard", refusal)
    if placement.fallback_name and placement.conflict:
        text = (
            f"The TXT record will be created at {show(placement.fallback_name)}, not at the usual "
            "_acme-challenge name. "
            f"{describe_avoided_outage(placement.conflict, placement.fallback_name)}"
        )
        return ok("wildcard", text)
    if placement.conflict:
        outage = explain_wildcard_outage(placement.conflict, placement.zone.name, credentials)
        return Finding("warning", "wildcard", outage)
    # The message gives the zone, because an alias may be in a zone at another DNS provider, whose
    # records were not checked.
    zone = show(placement.zone.name)
    text = f"Adding the challenge's TXT record will not stop any name in {zone} from resolving."
    return ok("wildcard", text)


def _check_aliases(placement: Placement) -> Finding | None:
    """Return a check result that shows the CNAME chain of the challenge name.

    Return None if the challenge name has no CNAME record.
    """
    if len(placement.chain) == 1:
        return None
    path = " -> ".join(map(show, placement.chain))
    for lookup in placement.lookups:
        is_delegation_lookup = (
            placement.zone_delegation and lookup is placement.zone_delegation.lookup
        )
        if lookup.error and not is_delegation_lookup:
            return explain_failed_lookup(
                lookup, "alias", f"As a result, the CNAME chain {path} could not be confirmed."
            )
    return ok("alias", f"The CA will follow the CNAME chain {path}.")


def _explain_server_error(
    server: Server, zone: Name, zone_cut: ZoneCut | None, error: NoAnswer
) -> Finding:
    """Return the finding for one name server that did not give an authoritative answer."""
    if isinstance(error, NoAddress) and zone_cut:
        return warning(
            "server",
            f"One of the name servers of {show(zone_cut.name)}, {server}, does not exist.",
            f"{where_to_change(zone_cut)}, change the NS records of {show(zone_cut.name)}, so "
            "that only these remain:",
            delegation_records(zone_cut.name),
        )
    if isinstance(error, NotAuthoritative):
        problem = f"The name server {server} does not serve {show(zone)}: {error}."
        remedy = (
            f"If the problem continues, contact the operator of {server}, or remove that server "
            "from the zone's NS records. If the server is listed in the setting "
            "dns_freens_nameservers or FREENS_NAMESERVERS, remove it from that setting."
        )
        return mark_transient(failure("server", problem, remedy))
    problem = (
        f"This host cannot query the name server {server}: {error}. "
        "Issuance will continue without waiting for that server."
    )
    unreachable = "The server may be down, or unreachable from this host."
    remedy = OPEN_PORT if isinstance(error, Intercepted) else unreachable
    return mark_transient(warning("server", problem, remedy))
