"""What `check` and `status` find out, on the same path as issuance."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dns.name import Name

from . import caa
from .freens.cache import Cache
from .freens.client import Client
from .freens.context import Context, results
from .freens.diagnosis.dead_ends import extend_chain
from .freens.diagnosis.delegation import (
    INACTIVE,
    OPEN_PORT,
    delegation_records,
    judge_route,
    unanswered,
    where_to_change,
)
from .freens.diagnosis.dnssec import judge_signing
from .freens.diagnosis.findings import Finding, failure, from_error, ok, passing, warning
from .freens.diagnosis.leftovers import crowding, judge_leftovers
from .freens.errors import FreensError, Undelegated, counted
from .freens.lookup.facts import Cut, Intercepted, Lame, NoAddress, NoAnswer, Server
from .freens.names import ancestors, base_of, challenge_name, show
from .freens.placement import PARALLEL_NAMES, Placement
from .freens.preflight import outage
from .freens.settings import Settings, exposure
from .freens.wildcards import foresee

ZONE_STEPS = ("zone", "delegation", "server", "dnssec", "leftovers")


class Subject(NamedTuple):
    domain: Name
    ca: str  # its name in CAA records
    account: str | None = None  # the URL of the one that will order, if that is known


class Inspection(NamedTuple):
    findings: list[Finding]
    placement: Placement | None


def inspect_files(settings: Settings) -> list[Finding]:
    findings = []
    for path in settings.files:
        if path in settings.exposed_files:
            findings.append(Finding("warning", "file", exposure(path)))
        else:
            findings.append(ok("file", f"{path} is private"))
    return findings


def covered_names(domains: Sequence[Name]) -> dict[Name, Finding]:
    """Those that Let's Encrypt will not put in one certificate with the rest."""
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


def without_repeats(inspections: Iterable[Inspection]) -> Iterator[list[Finding]]:
    """Each one's findings, less what an earlier one has said about its zone."""
    said = set()
    for findings, placement in inspections:
        news = []
        for finding in findings:
            if placement and finding.step in ZONE_STEPS:
                statement = (placement.zone, str(finding.diagnosis))
                if statement in said:
                    continue
                said.add(statement)
            news.append(finding)
        yield news


class Inspector:
    """It writes nothing."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._cache = Cache()

    def key(self, ctx: Context) -> Finding:
        try:
            zones = self._client.zones(ctx)
        except FreensError as error:
            return from_error("key", error)
        return ok("key", f"accepted, with {counted(len(zones), 'zone')}")

    def domains(self, ctx: Context, subjects: Iterable[Subject]) -> dict[Subject, Inspection]:
        """The names of one certificate, whose values have to fit in side by side."""

        def place(subject: Subject) -> Placement:
            return self._client.place(ctx, challenge_name(subject.domain))

        outcomes = ctx.map(place, subjects, PARALLEL_NAMES)
        placed = {each: found for each, found in outcomes.items() if isinstance(found, Placement)}
        outcomes.update(zip(placed, foresee(ctx, self._client, list(placed.values()))))

        def inspect(subject: Subject) -> Inspection:
            return self._domain(ctx, subject, outcomes[subject])

        return results(ctx.map(inspect, outcomes, PARALLEL_NAMES))

    def _domain(self, ctx: Context, subject: Subject, found: Placement | FreensError) -> Inspection:
        placement = None
        try:
            if isinstance(found, FreensError):
                raise found
            placement = found
            findings = self._placement(ctx, placement)
        except FreensError as error:
            step = "delegation" if isinstance(error, Undelegated) else "record"
            findings = [from_error(step, error)]
        try:
            findings.append(self._caa(ctx, subject))
        except FreensError as error:
            findings.append(from_error("caa", error))
        return Inspection(findings, placement)

    def _placement(self, ctx: Context, placement: Placement) -> list[Finding]:
        zone = placement.zone
        name = placement.name
        route = placement.route
        listing = self._client.listing(ctx, zone)
        findings: list[Finding | None] = [_judge_aliases(placement)]
        relative = show(placement.record_name.relativize(zone.name))
        findings.append(ok("record", f"{relative} in zone {show(zone.name)}"))
        if not zone.active:
            findings.append(warning("zone", INACTIVE, "Look at it in your account."))
        if route:
            findings.append(judge_route(route))
        else:
            reason = "not checked, because the nameservers setting is used"
            findings.append(ok("delegation", reason))
        if not (route and route.walk.trouble):
            findings += self._cache.get(ctx, zone, lambda: self._servers(ctx, placement))
        findings += map(judge_signing, self._client.signings(ctx, [placement]))
        findings.append(judge_leftovers(listing, zone.name, name))
        findings.append(crowding(listing, zone.name, name))
        if hiding := outage(ctx, self._client, placement):
            findings.append(Finding("warning", "wildcard", hiding))
        elif placement.wildcard:
            findings.append(ok("wildcard", "the value goes at the wildcard, so it hides no host"))
        else:
            findings.append(ok("wildcard", "the record hides no host"))
        return [finding for finding in findings if finding]

    def _servers(self, ctx: Context, placement: Placement) -> list[Finding]:
        zone = placement.zone.name
        cut = placement.route.walk.cut if placement.route else None

        def judge(server: Server) -> Finding:
            try:
                self._client.ask_server(ctx, server, zone, zone, "SOA")
            except NoAnswer as trouble:
                return _judge_server_trouble(server, zone, cut, trouble)
            return ok("server", f"{server} is authoritative")

        return list(results(ctx.map(judge, placement.servers, PARALLEL_NAMES)).values())

    def _caa(self, ctx: Context, subject: Subject) -> Finding:
        for name in ancestors(base_of(subject.domain)):
            chain = [name]
            walk = self._client.walk(ctx, name, "CAA")
            while aliases := walk.found("CNAME"):
                extend_chain(chain, aliases[0].target)
                walk = self._client.walk(ctx, chain[-1], "CAA")
            if walk.trouble:
                return caa.judge_no_answer(walk)
            if records := walk.found("CAA"):
                wildcard = subject.domain.is_wild()
                return caa.judge(
                    walk.name, records, subject.ca, wildcard=wildcard, account=subject.account
                )
        return ok("caa", "no CAA records, so any CA may issue")


def _judge_aliases(placement: Placement) -> Finding | None:
    if len(placement.chain) == 1:
        return None
    path = " -> ".join(map(show, placement.chain))
    for walk in placement.walks:
        is_the_route = placement.route and walk is placement.route.walk
        if walk.trouble and not is_the_route:
            return unanswered(walk, "alias", path)
    return ok("alias", path)


def _judge_server_trouble(
    server: Server, zone: Name, cut: Cut | None, trouble: NoAnswer
) -> Finding:
    if isinstance(trouble, NoAddress) and cut:
        return warning(
            "server",
            f"{show(cut.name)} is also delegated to {server}, which does not exist.",
            f"{where_to_change(cut)}, leave only these NS records:",
            delegation_records(cut.name),
        )
    if isinstance(trouble, Lame):
        problem = f"{server} does not serve {show(zone)}: {trouble}."
        remedy = "If that lasts, tell its operator, or stop listing it."
        return passing(failure("server", problem, remedy))
    problem = f"Cannot ask {server}: {trouble}. Issuance will go on without it."
    if isinstance(trouble, Intercepted):
        return passing(warning("server", problem, OPEN_PORT))
    return passing(warning("server", problem, "It may be down, or out of this host's reach."))
