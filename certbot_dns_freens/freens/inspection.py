"""Gathering the facts for `check` and `status`, on the same path as issuance."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dns.name import Name

from .diagnosis import caa
from .diagnosis.dead_ends import extend_chain
from .diagnosis.delegation import INACTIVE, judge_route, judge_server, unanswered
from .diagnosis.dnssec import judge_signing
from .diagnosis.findings import Finding, ok, warning
from .diagnosis.leftovers import crowding, judge_leftovers
from .diagnosis.wildcards import hidden_hosts
from .errors import FreensError, Undelegated, counted
from .lookup.queries import NoAnswer
from .memory import Memory
from .names import CHALLENGE_LABEL, ancestors, base_of, below, challenge_name, show
from .placement import Placement
from .publisher import PROBE_PREFIX, Publisher
from .session import PARALLEL_NAMES, Session
from .settings import Settings, exposure
from .threads import results


class Inspection(NamedTuple):
    findings: list[Finding]
    placement: Placement | None


def inspect_files(settings: Settings) -> list[Finding]:
    return [
        Finding("warning", "file", exposure(path))
        if path in settings.exposed_files
        else ok("file", f"{path} is private")
        for path in settings.files
    ]


def without_repeats(inspections: Iterable[Inspection]) -> Iterator[list[Finding]]:
    """Each one's findings, less what an earlier one has said about its zone."""
    said = set()
    for findings, placement in inspections:
        news = []
        for finding in findings:
            if placement and finding.step in (
                "zone",
                "delegation",
                "server",
                "dnssec",
                "leftovers",
            ):
                if (placement.zone, str(finding.diagnosis)) in said:
                    continue
                said.add((placement.zone, str(finding.diagnosis)))
            news.append(finding)
        yield news


class Inspector:
    """Only `probe` writes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._core = session.core
        self._run = session.run
        self._memory = Memory()

    def key(self) -> Finding:
        try:
            return ok("key", f"accepted, with {counted(len(self._session.zones()), 'zone')}")
        except FreensError as error:
            return Finding("failure", "key", error.diagnosis)

    def domains(self, domains: Iterable[tuple[Name, str]]) -> dict[tuple[Name, str], Inspection]:
        """Inspect each certificate name, for the CA that goes with it."""
        found = self._core.threads.each(self._domain, domains, PARALLEL_NAMES, self._run)
        return results(found)

    def _domain(self, subject: tuple[Name, str]) -> Inspection:
        domain, ca = subject
        placement = None
        try:
            placement = self._session.place(challenge_name(domain))
            findings = self._placement(placement)
        except FreensError as error:
            step = "delegation" if isinstance(error, Undelegated) else "record"
            findings = [Finding("failure", step, error.diagnosis)]
        try:
            findings.append(self._caa(domain, ca))
        except FreensError as error:
            findings.append(Finding("failure", "caa", error.diagnosis))
        return Inspection(findings, placement)

    def _placement(self, placement: Placement) -> list[Finding]:
        zone, name, route = placement.zone, placement.name, placement.route
        listing = self._session.listing(zone)
        findings: list[Finding | None] = []
        if len(placement.chain) > 1:
            path = " -> ".join(map(show, placement.chain))
            unseen = [w for w in placement.walks if w.trouble and not (route and w is route.walk)]
            findings.append(unanswered(unseen[0], "alias", path) if unseen else ok("alias", path))
        findings.append(
            ok("record", f"{show(name.relativize(zone.name))} in zone {show(zone.name)}")
        )
        if not zone.active:
            findings.append(warning("zone", INACTIVE, "Look at it in your account."))
        if route:
            findings.append(judge_route(route))
        else:
            findings.append(
                ok("delegation", "not checked, because the nameservers setting is used")
            )
        if not (route and route.walk.trouble):
            findings += self._memory.get(zone, lambda: self._servers(placement))
        findings += map(judge_signing, self._session.signings([placement]))
        findings.append(judge_leftovers(listing, zone.name, name))
        findings.append(crowding(listing, zone.name, name))
        if hiding := hidden_hosts(listing, zone.name, name):
            findings.append(Finding("warning", "wildcard", hiding))
        else:
            findings.append(ok("wildcard", "the record hides no host"))
        return list(filter(None, findings))

    def _servers(self, placement: Placement) -> list[Finding]:
        zone, cut = placement.zone.name, placement.route and placement.route.walk.cut
        answers = self._core.threads.each(
            lambda server: self._core.authority.ask_server(server, zone, zone, "SOA"),
            placement.servers,
            PARALLEL_NAMES,
            self._run,
        )
        results({server: a for server, a in answers.items() if not isinstance(a, NoAnswer)})
        return [
            judge_server(server, zone, cut, answer if isinstance(answer, NoAnswer) else None)
            for server, answer in answers.items()
        ]

    def _caa(self, domain: Name, ca: str) -> Finding:
        for name in ancestors(base_of(domain)):
            chain = [name]
            walk = self._core.authority.walk(name, "CAA", self._run)
            while aliases := walk.found("CNAME"):
                extend_chain(chain, aliases[0].target)
                walk = self._core.authority.walk(chain[-1], "CAA", self._run)
            if walk.trouble:
                return caa.judge_no_answer(walk)
            if records := walk.found("CAA"):
                return caa.judge(walk.name, records, ca, wildcard=domain.is_wild())
        return ok("caa", "no CAA records, so any CA may issue")

    def probe(self, placements: Sequence[Placement]) -> Finding:
        """Write a record for each, time it on each server, and remove it."""
        usable = [p for p in placements if not (p.route and p.route.is_doubtful)]
        if not usable:
            return warning("probe", "Skipped, because of the delegation finding above.")
        value = PROBE_PREFIX + secrets.token_urlsafe(32)[len(PROBE_PREFIX) :]
        label = f"probe-{secrets.token_hex(4)}"
        spots = {}
        for spot in usable:
            zone = spot.zone
            if hidden_hosts(self._session.listing(zone), zone.name, spot.name):
                if zone.granted is not None:
                    continue
                # Under a random label it hides nobody, and `sweep` finds it if we are killed.
                spot = replace(spot, chain=(below(below(zone.name, label), CHALLENGE_LABEL),))
            spots[spot.entry(value)] = spot
        if not spots:
            return warning(
                "probe", "Skipped: it would hide a host, and a relay allows no other name."
            )
        # Seeing the record is the point, so the wait stays on even where issuance skips it.
        limit = self._core.settings.propagation_timeout or Settings.propagation_timeout
        try:
            with self._core.ledger.adding({entry: entry.name for entry in spots}, self._run):
                seconds, _ = Publisher(self._session).watch(
                    {spot: {value} for spot in spots.values()}, limit
                )
            with self._core.running() as run:  # with a budget of its own
                self._core.ledger.remove(spots, run)
        except FreensError as error:
            return Finding("failure", "probe", error.diagnosis)
        times = ", ".join(
            f"{server} {'unheard' if taken is None else f'{taken:.1f} s'}"
            for server, taken in seconds.items()
        )
        judge = warning if None in seconds.values() else ok
        return judge("probe", f"{times}; removed again")._replace(seconds=seconds)
