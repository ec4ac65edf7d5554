"""`freens-acme check`: rehearse issuance a step at a time, with no CA involved."""

from __future__ import annotations

import dataclasses
import logging
import secrets
from contextlib import closing

from .. import command
from ..freens import Challenge, FreensError, Settings, Solver, load_settings
from ..freens.diagnosis.caa import check_caa
from ..freens.diagnosis.wildcards import hidden_hosts
from ..freens.errors import Diagnosis, Undelegated, counted
from ..freens.lookup.authority import FREENS_SERVERS, Authority, Unreachable
from ..freens.lookup.queries import Lame, NoAnswer
from ..freens.names import CHALLENGE_LABEL, challenge_name, parse_name, show
from ..freens.placement import INACTIVE, Placement, Placer, delegation_records
from ..freens.service.account import Account, is_digest
from ..freens.service.api import Api, Zone
from ..freens.settings import exposure
from ..freens.threads import spawn
from .checklist import Checklist, Status

OPEN_PORT = "Allow outgoing UDP and TCP to port 53, if it is closed or intercepted here."


def run(credentials: str | None, domains: list[str], *, ca: str, probe: bool, as_json: bool) -> int:
    command.logger.setLevel(logging.ERROR)  # the warnings come as findings instead
    checklist = Checklist(as_json)
    try:
        settings = load_settings(credentials)
    except FreensError as error:
        checklist.add("failure", "settings", error.diagnosis)
        return checklist.finish()
    try:
        with closing(Api(settings)) as api:
            rehearsal = _Rehearsal(settings, Account(api, settings.zone), checklist)
            if rehearsal.check_key():
                for domain in dict.fromkeys(domains):
                    rehearsal.check_domain(domain, ca)
                if probe:
                    rehearsal.probe()
    finally:
        checklist.progress("")
    return checklist.finish()


class _Rehearsal:
    def __init__(self, settings: Settings, account: Account, checklist: Checklist) -> None:
        self._settings = settings
        self._account = account
        self._authority = Authority(settings.resolvers)
        self._placer = Placer(account, self._authority, settings.nameservers)
        self._checklist = checklist
        self._add = checklist.add
        self._zones_seen: set[Zone] = set()
        self._probe_names: dict[Placement, str] = {}

    def check_key(self) -> bool:
        for path in self._settings.files:
            if path in self._settings.exposed_files:
                self._add("warning", "file", exposure(path))
            else:
                self._add("ok", "file", f"{path} is private")
        self._checklist.progress("Asking the FreeNS API")
        try:
            self._add("ok", "key", f"accepted, with {counted(len(self._account.zones), 'zone')}")
        except FreensError as error:
            self._add("failure", "key", error.diagnosis)
            return False
        return True

    def check_domain(self, domain: str, ca: str) -> None:
        self._checklist.section(domain)
        self._checklist.progress("Following the delegation")
        try:
            placement = self._placer.place(parse_name(challenge_name(domain)))
            self._check_placement(placement)
        except FreensError as error:
            step = "delegation" if isinstance(error, Undelegated) else "record"
            self._add("failure", step, error.diagnosis)
        self._check_caa(domain, ca)

    def _check_placement(self, placement: Placement) -> None:
        zone = placement.zone
        if len(placement.chain) > 1:
            self._add("ok", "alias", " -> ".join(map(show, placement.chain)))
        relative = show(placement.name.relativize(zone.name))
        self._add("ok", "record", f"{relative} in zone {show(zone.name)}")
        if zone not in self._zones_seen:
            self._zones_seen.add(zone)
            if not zone.active:
                self._add("warning", "zone", Diagnosis(INACTIVE, "Look at it in your account."))
            self._check_delegation(placement)
            self._check_servers(placement)
            self._check_leftovers(placement)

        hiding = hidden_hosts(self._account.listing(zone), zone.name, placement.name)
        self._add("warning" if hiding else "ok", "wildcard", hiding or "the record hides no host")
        # Under a random label it hides nobody, and `sweep` still finds it if we are killed.
        harmless = f"{CHALLENGE_LABEL}.probe-{secrets.token_hex(4)}.{show(zone.name)}"
        if placement.route.servers and not placement.route.foreign:
            self._probe_names[placement] = harmless if hiding else show(placement.name)

    def _check_delegation(self, placement: Placement) -> None:
        route, cut = placement.route, placement.route.cut
        servers = ", ".join(map(str, route.servers))
        if route.trouble:
            consequence = "Issuance will wait a fixed time, unchecked."
            self._add(
                "warning", "delegation", Diagnosis(f"{route.trouble} {consequence}", OPEN_PORT)
            )
        elif cut is None:
            self._add("ok", "delegation", "not checked, because the nameservers setting is used")
        elif mixed := route.half_delegated():
            self._add("failure", "delegation", mixed)
        elif len(route.servers) < len(FREENS_SERVERS):
            problem = f"{show(cut.name)} is delegated to {servers} alone."
            remedy = f"In {show(cut.parent)}, list both servers:"
            self._add(
                "warning", "delegation", Diagnosis(problem, remedy, delegation_records(cut.name))
            )
        else:
            self._add("ok", "delegation", f"from {show(cut.parent)} to {servers}")

    def _check_servers(self, placement: Placement) -> None:
        zone = placement.zone.name
        self._checklist.progress("Asking the name servers")
        answers = {
            server: spawn(self._authority.ask_server, server, zone, zone, "SOA")
            for server in placement.route.servers
        }
        for server, answer in answers.items():
            try:
                answer.result()
                self._add("ok", "server", f"{server} is authoritative")
            except Lame as error:
                problem = f"{server} does not serve {show(zone)}: {error}."
                remedy = "If that lasts, tell its operator, or stop listing it."
                self._add("failure", "server", Diagnosis(problem, remedy))
            except NoAnswer as error:
                problem = f"Cannot ask {server}: {error}. Issuance will go on without it."
                self._add("warning", "server", Diagnosis(problem, f"It may be down. {OPEN_PORT}"))

    def _check_leftovers(self, placement: Placement) -> None:
        zone = placement.zone
        listing = self._account.listing(zone)
        sweepable = listing.challenges()
        left = {*sweepable, *filter(is_digest, listing.at(placement.name))}
        if not left:
            self._add("ok", "leftovers", "none")
            return
        problem = f"{show(zone.name)} holds {counted(len(left), 'challenge record')}."
        remedy = f"Unless in use, run `freens-acme sweep --delete {show(zone.name)}`."
        if len(left) > len(sweepable):
            remedy += f" Delete those at {show(placement.name)} by hand."
        self._add("warning", "leftovers", Diagnosis(problem, remedy))

    def _check_caa(self, domain: str, ca: str) -> None:
        self._checklist.progress("Looking for CAA records")
        try:
            status, finding = check_caa(self._authority, domain, ca)
            self._add(status, "caa", finding)
        except Unreachable as error:
            if error.lame:
                remedy = "A CA must refuse while the CAA lookup fails. Mend that zone."
                self._add("failure", "caa", Diagnosis(str(error), remedy))
            else:
                self._add("warning", "caa", Diagnosis(f"Not checked. {error}", OPEN_PORT))
        except FreensError as error:
            self._add("failure", "caa", error.diagnosis)

    def probe(self) -> None:
        if not self._zones_seen:
            return
        self._checklist.section(None)
        if not self._probe_names:
            self._add("warning", "probe", "Skipped, because of the delegation finding above.")
            return
        # Seeing the record is the point, so the wait stays on even where issuance skips it.
        limit = self._settings.propagation_timeout or Settings.propagation_timeout
        settings = dataclasses.replace(self._settings, propagation_timeout=limit)
        probes = [Challenge(name, secrets.token_urlsafe(32)) for name in self._probe_names.values()]
        with Solver(settings, progress=self._checklist.progress) as solver:
            try:
                seconds = solver.present(probes)
                command.clean_up(solver, probes)
            except FreensError as error:
                self._add("failure", "probe", error.diagnosis)
                return
        times = ", ".join(
            f"{server} {'unheard' if taken is None else f'{taken:.1f} s'}"
            for server, taken in seconds.items()
        )
        status: Status = "warning" if None in seconds.values() else "ok"
        self._add(status, "probe", f"{times}; removed again", seconds=seconds)
