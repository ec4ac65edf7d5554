"""Publishing challenges until a CA may be asked, and taking them away again."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Callable

from dns.name import Name

from .diagnosis.delegation import judge_route, still_missing, unanswered
from .diagnosis.dnssec import is_certain, judge_signing
from .diagnosis.leftovers import crowding
from .diagnosis.wildcards import hidden_hosts
from .errors import Diagnosis, FreensError, Misplaced, counted
from .lookup.facts import names_of
from .lookup.propagation import Behind, Target, Wait
from .names import is_digest, show
from .placement import Placement
from .service.api import Entry, Record, record_line
from .service.ledger import left_behind
from .session import PARALLEL_NAMES, Session
from .threads import results

logger = logging.getLogger(__name__)

PROBE_PREFIX = "freens-acme-check-"

Pair = tuple[Name, str]
Seconds = dict[str, "float | None"]


class Publisher:
    def __init__(self, session: Session) -> None:
        self._session, self._core, self._run = session, session.core, session.run

    def present(self, pairs: Sequence[Pair], *, wait: bool) -> Seconds:
        placements = results(self._place_all([name for name, _ in pairs]))
        self._look_before_writing(placements.values())
        limit, least = self._core.settings.propagation_timeout, self._core.settings.min_wait
        ends = {placement.name: placement for placement in placements.values()}
        listed = {end: self._session.listing(p.zone).digests(end) for end, p in ends.items()}
        sources = {placements[name].entry(value): name for name, value in pairs}
        with self._core.ledger.adding(sources, self._run) as created:
            if not wait:
                return {}
            started = time.monotonic()
            # New records go last, since the newest of a zone is watched most closely.
            new = set(created)
            expected: dict[Placement, set[str]] = {}
            for entry in sorted(sources, key=lambda entry: entry in new):
                values = expected.pop(ends[entry.name], set())
                expected[ends[entry.name]] = values | {entry.content}
            seconds, seen = self.watch(expected, limit)
            others = {
                p.name: extra
                for p, values in expected.items()
                if (extra := ({record.content for record in listed[p.name]} | seen[p]) - values)
            }
            self._outwait(others, listed, started, limit, least)
            return seconds

    def wait(self, names: Sequence[Name]) -> Seconds:
        limit, least = self._core.settings.propagation_timeout, self._core.settings.min_wait
        started = time.monotonic()
        outcomes = self._place_all(names if limit else [])
        # Nothing was presented at a misplaced name.
        placements = results({n: p for n, p in outcomes.items() if not isinstance(p, Misplaced)})
        ends = {placement.name: placement for placement in placements.values()}
        own: dict[Name, set[str]] = {end: set() for end in ends}
        for entry in self._core.ledger.created().values():  # in case the listing is paged
            own.get(entry.name, set()).add(entry.content)

        def listed() -> dict[Name, list[Record]]:
            return {end: self._session.listing(p.zone).digests(end) for end, p in ends.items()}

        def values(records: dict[Name, list[Record]]) -> dict[Placement, set[str]]:
            return {ends[end]: own[end] | {r.content for r in records[end]} for end in ends}

        def drop_withdrawn() -> None:
            # Another host may take its value away before any server shows it.
            with suppress(FreensError):
                self._run.refresh()
                for placement, left in values(listed()).items():
                    expected[placement] &= left  # in place, where the wait will see it

        at_first = listed()
        expected, first = values(at_first), values(at_first)
        seconds, seen = self.watch(expected, limit, drop_withdrawn)
        # A certificate has one value for each of its names. Any more are another run's.
        due = Counter(placements[name].name for name in names if name in placements)
        others = {
            end: set(sorted(_challenges(first[p] | seen[p]))[max(due[end], len(own[end])) :])
            for end, p in ends.items()
        }
        self._outwait(others, at_first, started, limit, least)
        return seconds

    def watch(
        self,
        expected: Mapping[Placement, set[str]],
        limit: int,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> tuple[Seconds, dict[Placement, frozenset[str]]]:
        """Wait for the values. Returns the seconds by server, and the other values that showed."""

        def target(p: Placement) -> Target:
            wary = bool(p.route and p.route.walk.blind)
            return Target(p.zone.name, p.name, "TXT", p.servers, expected[p], wary=wary)

        targets = {target(placement): placement for placement in expected}
        seconds: Seconds = {}
        if targets and limit:
            records = counted(sum(map(len, expected.values())), "record")
            servers = names_of(server for placement in expected for server in placement.servers)
            self._run.progress(f"Waiting up to {limit} s for {records} on {servers}")
            wait = Wait(self._core.authority, self._core.threads, list(targets), self._run)
            try:
                seconds = wait.run(limit, while_waiting=while_waiting)
            except Behind as behind:
                late = targets[behind.target]
                what = f"the TXT record at {show(late.name)} is still missing"
                raise still_missing(what, limit, behind.servers, late.zone, late.route) from None
        return seconds, {placement: target.others for target, placement in targets.items()}

    def cleanup(self, pairs: Sequence[Pair]) -> None:
        created = self._core.ledger.created()

        def locate(pair: Pair) -> Entry | None:
            return created.get(pair) or self._core.placer.locate(*pair, self._run)

        lines = {pair: record_line(pair[0], "TXT", pair[1]) for pair in pairs}
        try:
            outcomes = self._core.threads.each(locate, pairs, PARALLEL_NAMES, self._run)
        except FreensError as error:
            raise left_behind(lines.values(), error) from None
        except BaseException:
            logger.error("%s", left_behind(lines.values(), FreensError("It was interrupted.")))
            raise
        lost = {pair: error for pair, error in outcomes.items() if isinstance(error, FreensError)}
        entries = {entry: None for entry in outcomes.values() if isinstance(entry, Entry)}
        left: Sequence[str] = ()
        try:
            if entries or (pairs and not lost):
                self._session.remove(entries)
        except FreensError as error:
            if not lost:
                raise
            left = error.diagnosis.records
        if lost:
            raise left_behind([*map(lines.get, lost), *left], next(iter(lost.values())))

    def _place_all(self, names: Sequence[Name]) -> dict[Name, Placement | FreensError]:
        if names:
            self._core.placer.head_start(names[0])
        return self._core.threads.each(self._session.place, names, PARALLEL_NAMES, self._run)

    def _look_before_writing(self, placements: Collection[Placement]) -> None:
        doubts: list[Diagnosis] = []
        signings = self._session.signings(placements)
        for signing in signings:
            if (finding := judge_signing(signing)) and finding.status != "ok":
                if finding.status == "failure" and is_certain(signing, signings):
                    raise FreensError(finding.diagnosis.problem, finding.diagnosis.remedy)
                doubts.append(finding.diagnosis)
        for placement in placements:
            zone, name, route = placement.zone, placement.name, placement.route
            if route and route.is_doubtful:
                doubts.append(judge_route(route).diagnosis)
            elif unseen := [walk for walk in placement.walks if walk.trouble]:
                doubts.append(unanswered(unseen[0], "alias", "Going on.").diagnosis)
            if crowd := crowding(self._session.listing(zone), zone.name, name):
                doubts.append(crowd.diagnosis)
        for doubt in dict.fromkeys(map(str, doubts)):
            logger.warning("%s", doubt)
        hidings = (
            hidden_hosts(self._session.listing(p.zone), p.zone.name, p.name) for p in placements
        )
        for hiding in dict.fromkeys(map(str, filter(None, hidings))):
            logger.warning("%s", hiding, extra={"outage": True})

    def _outwait(
        self,
        others: Mapping[Name, set[str]],
        listed: Mapping[Name, list[Record]],
        started: float,
        limit: int,
        least: int,
    ) -> None:
        """The CA may have cached another run's value, right up to when ours showed."""
        shared = [name for name, values in others.items() if _challenges(values)]
        if shared:
            ttls = [record.ttl for name in shared for record in listed[name]]
            ttl = max(ttls, default=self._core.settings.ttl)
            if (pause := min(ttl + 1, started + limit - time.monotonic())) > 0:
                self._run.progress(
                    f"Another run's value was at {show(shared[0])}, and the CA may have cached it "
                    f"for its TTL. Waiting {pause:.0f} s more"
                )
                self._run.sleep(pause)
        if (pause := started + least - time.monotonic()) > 0:
            self._run.progress(f"Waiting {pause:.0f} s more, to make the least wait of {least} s")
            self._run.sleep(pause)


def _challenges(values: Iterable[str]) -> list[str]:
    """Those that a CA may have been sent to read, as it never is to `check`'s probe."""
    return [value for value in values if is_digest(value) and not value.startswith(PROBE_PREFIX)]
