"""The read-only checks of a domain, on the same path as issuance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dns.name import Name

from ..freens.api import Account
from ..freens.diagnosis.delegation import (
    INACTIVE,
    OPEN_PORT,
    check_route,
    delegation_records,
    unanswered,
    where_to_change,
)
from ..freens.diagnosis.dnssec import check_signing
from ..freens.diagnosis.findings import Finding, failure, from_error, mark_transient, ok, warning
from ..freens.diagnosis.leftovers import check_crowding, check_leftovers
from ..freens.diagnosis.wildcards import hiding_warning
from ..freens.dns_client import DnsClient
from ..freens.dns_facts import Intercepted, Lame, NoAddress, NoAnswer, Server, ZoneCut, txt_value
from ..freens.errors import Diagnosis, FreensError, Undelegated, counted
from ..freens.names import challenge_name, show
from ..freens.placement import PARALLEL_NAMES, Placement, Placer
from ..freens.preflight import fetch_signings, preview_refusals
from ..freens.records import record_line
from ..freens.settings import Settings, exposure
from ..freens.threads import Memo, results, run_each
from . import caa


class Inspection(NamedTuple):
    findings: list[Finding]
    placement: Placement | None
    is_refused: bool = False  # issuance would stop before it writes


def inspect_files(settings: Settings) -> list[Finding]:
    findings = []
    for path in settings.files:
        if exposed := exposure(path):
            findings.append(Finding("warning", "file", exposed))
        else:
            findings.append(ok("file", f"{path} is private"))
    return findings


def covered_names(domains: Sequence[Name]) -> dict[Name, Finding]:
    """Return the names that Let's Encrypt will not put in one certificate with the rest."""
    wildcards = {domain.parent(): domain for domain in domains if domain.is_wild()}
    findings = {}
    for domain in domains:
        if not domain.is_wild() and domain.parent() in wildcards:
            problem = (
                f"Let's Encrypt refuses {show(domain)} in one certificate with "
                f"{show(wildcards[domain.parent()])}, a wildcard that already covers it."
            )
            findings[domain] = failure("names", problem, "Leave that name out.")
    return findings


class Inspector:
    """Runs the read-only checks for the domains of a certificate.

    `credentials` is the credentials file to use in suggested commands, if the user gave one.
    """

    def __init__(self, account: Account, dns: DnsClient, credentials: str | None = None) -> None:
        self._credentials = credentials
        self._placer = Placer(account, dns)
        self._account = account
        self._dns = dns
        self._by_zone = Memo()

    def key(self) -> Finding:
        try:
            zones = self._account.zones()
        except FreensError as error:
            return from_error("key", error)
        return ok("key", f"accepted, with {counted(len(zones), 'zone')}")

    def domains(
        self, domains: Sequence[Name], ca_names: caa.CaNames, account: str | None = None
    ) -> dict[Name, Inspection]:
        """Check one certificate's names. `account` is the URL of the one that orders, if known."""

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
            findings += [_check_wildcard(found, refusals.get(found)), caa_finding]
            return Inspection(findings, found, found in refusals)

        return results(run_each(deadline, inspect, outcomes, PARALLEL_NAMES))

    def _check_placement(self, placement: Placement, *, is_refused: bool) -> list[Finding]:
        zone = placement.zone
        route = placement.route
        findings: list[Finding | None] = [
            self._check_txt_beside_aliases(placement) or _check_aliases(placement)
        ]
        if not is_refused:
            relative = show(placement.record_name.relativize(zone.name))
            findings.append(ok("record", f"{relative} in zone {show(zone.name)}"))
        if not zone.active:
            findings.append(warning("zone", INACTIVE, "Look at it in your account."))
        if route:
            findings.append(check_route(route))
        else:
            reason = "not checked, because the nameservers setting is used"
            findings.append(ok("delegation", reason))
        if not (route and route.lookup.error):
            findings += self._by_zone.get(zone, lambda: self._servers(placement))
        signings = self._by_zone.get(
            tuple(map(id, placement.lookups)), lambda: fetch_signings(self._dns, [placement])
        )
        findings += map(check_signing, signings)
        ttl = self._account.settings.ttl
        listing = placement.listing
        existing = placement.digests(listing)
        is_detour = bool(placement.detour)
        credentials = self._credentials
        findings += [
            check_leftovers(listing, existing, ttl, is_detour=is_detour, credentials=credentials),
            check_crowding(existing, ttl, is_detour=is_detour, credentials=credentials),
        ]
        return [finding for finding in findings if finding]

    def _check_txt_beside_aliases(self, placement: Placement) -> Finding | None:
        """Find an old TXT record that some DNS hosts give in place of the alias beside it."""
        for name in placement.chain[:-1]:
            if found := self._dns.lookup(name, "TXT").found("TXT"):
                record = record_line(name, "TXT", txt_value(found[0]))
                problem = (
                    f"`{record}` stands beside the alias, so the CA does not follow the alias."
                )
                return failure("alias", problem, "Delete the TXT records at that name.")
        return None

    def _servers(self, placement: Placement) -> list[Finding]:
        zone = placement.zone.name
        cut = placement.route.lookup.cut if placement.route else None

        def judge(server: Server) -> Finding:
            try:
                self._dns.ask_server(server, zone, zone, "SOA")
            except NoAnswer as error:
                return _check_server_trouble(server, zone, cut, error)
            return ok("server", f"{server} is authoritative")

        findings = run_each(self._dns.deadline, judge, placement.servers, PARALLEL_NAMES)
        return list(results(findings).values())


def _check_wildcard(placement: Placement, refusal: Diagnosis | None) -> Finding:
    if refusal:
        return Finding("failure", "wildcard", refusal)
    if placement.detour:
        return ok("wildcard", f"the value goes at {show(placement.detour)}, so it hides no host")
    if placement.hiding:
        return Finding("warning", "wildcard", hiding_warning(placement.hiding, placement.zone.name))
    # Of the zone that holds an alias, at another DNS host, nothing has been listed.
    return ok("wildcard", f"the record hides no host in {show(placement.zone.name)}")


def _check_aliases(placement: Placement) -> Finding | None:
    if len(placement.chain) == 1:
        return None
    path = " -> ".join(map(show, placement.chain))
    for lookup in placement.lookups:
        is_the_route = placement.route and lookup is placement.route.lookup
        if lookup.error and not is_the_route:
            return unanswered(lookup, "alias", path)
    return ok("alias", path)


def _check_server_trouble(
    server: Server, zone: Name, cut: ZoneCut | None, error: NoAnswer
) -> Finding:
    if isinstance(error, NoAddress) and cut:
        return warning(
            "server",
            f"{show(cut.name)} is also delegated to {server}, which does not exist.",
            f"{where_to_change(cut)}, leave only these NS records:",
            delegation_records(cut.name),
        )
    if isinstance(error, Lame):
        problem = f"{server} does not serve {show(zone)}: {error}."
        remedy = "If that lasts, tell its operator, or stop listing it."
        return mark_transient(failure("server", problem, remedy))
    problem = f"Cannot ask {server}: {error}. Issuance will go on without it."
    remedy = OPEN_PORT if isinstance(error, Intercepted) else "It may be down, or out of reach."
    return mark_transient(warning("server", problem, remedy))
