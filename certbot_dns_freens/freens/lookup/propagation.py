"""Waiting for many records on every authoritative server, under one deadline."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Set
from concurrent.futures import Future
from typing import Callable

from ..errors import FreensError, counted
from ..names import show
from ..placement import INACTIVE, Placement
from ..settings import Endpoint
from ..threads import spawn
from .authority import FREENS_SERVERS, Authority, Server
from .queries import NoAnswer, rdata

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
PARALLEL_QUERIES = 16
SILENCE_SECONDS = 10
BLIND_SECONDS = 60  # FreeNS is reported to publish within a minute
REPORT_SECONDS = 10


class _Poller:
    """Asks one address until it has served every value."""

    def __init__(self, server: Server, placements: list[Placement]) -> None:
        self.server = server
        self.placements = placements
        self.confirmed: set[Placement] = set()
        self.answered_at: float | None = None
        self.trouble = ""

    @property
    def done(self) -> bool:
        return len(self.confirmed) == len(self.placements)

    def run(self, serves: Callable[[Placement], bool], stop: threading.Event) -> None:
        pending = deque(self.placements)
        width = 1
        while pending and not stop.is_set():
            batch = [pending.popleft() for _ in range(min(width, len(pending)))]
            answers = [(placement, spawn(serves, placement)) for placement in batch]
            for placement, answer in reversed(answers):
                try:
                    if answer.result():
                        self.confirmed.add(placement)
                    else:
                        pending.appendleft(placement)
                    self.answered_at = time.monotonic()
                except NoAnswer as error:
                    self.trouble = str(error)
                    pending.append(placement)  # so that one bad name does not block the rest
            # Records appear about in order: watch the oldest, and fan out once it is there.
            width = PARALLEL_QUERIES if self.confirmed.issuperset(batch) else 1
            if width == 1:
                stop.wait(POLL_SECONDS)


class Wait:
    def __init__(
        self,
        authority: Authority,
        expected: Mapping[Placement, Set[str]],
        limit: int,
        progress: Callable[[str], None],
    ) -> None:
        self._authority = authority
        self._expected = expected
        self._limit = limit
        self._blind_limit = min(BLIND_SECONDS, limit)
        self._progress = progress
        self._started = time.monotonic()
        self._pollers: dict[Server, list[_Poller]] = {}
        self._running: list[Future[None]] = []
        self._seconds: dict[Server, float] = {}
        self._changed = threading.Event()
        self._stop = threading.Event()

    def run(self, while_waiting: Callable[[], None] = lambda: None) -> dict[str, float | None]:
        """Return the seconds that each server took, or None for one that could not be asked."""
        try:
            self._start()
            self._supervise(while_waiting)
        finally:
            self._stop.set()
        seen = {str(server): self._seconds.get(server) for server in self._pollers}
        if not all(placement.route.servers for placement in self._expected):
            seen.update(dict.fromkeys(map(str, FREENS_SERVERS)))
        return seen

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _start(self) -> None:
        served: dict[Server, list[Placement]] = {}
        for placement in self._expected:
            for server in placement.route.servers:
                served.setdefault(server, []).append(placement)
        if served:
            records = counted(sum(map(len, self._expected.values())), "record")
            self._progress(f"Waiting up to {self._limit} s for {records} on {_names(served)}")
        lookups = {server: spawn(self._authority.endpoints, server) for server in served}
        for server, placements in served.items():
            try:
                endpoints = lookups[server].result()
            except NoAnswer as error:
                self._pollers[server] = [_Poller(server, placements)]
                self._pollers[server][0].trouble = str(error)
                continue
            self._pollers[server] = [_Poller(server, placements) for _ in endpoints]
            for poller, endpoint in zip(self._pollers[server], endpoints):
                self._running.append(spawn(self._poll, poller, endpoint))

    def _poll(self, poller: _Poller, endpoint: Endpoint) -> None:
        def serves(placement: Placement) -> bool:
            name = placement.name
            response = self._authority.ask(endpoint, placement.zone.name, name, "TXT")
            values = {b"".join(item.strings) for item in rdata(response.answer, name, "TXT")}
            return all(value.encode() in values for value in self._expected[placement])

        poller.run(serves, self._stop)
        self._changed.set()

    def _supervise(self, while_waiting: Callable[[], None]) -> None:
        next_report = REPORT_SECONDS
        blind = False
        while True:
            for future in self._running:
                if future.done():
                    future.result()  # a fault of ours must not pass for a silent server
            behind = self._behind()
            out_of_time = self._elapsed >= self._limit
            awaited = [poller for poller in behind if not self._is_silent(poller)]
            if out_of_time and (lagging := [p for p in awaited if p.answered_at]):
                raise self._timeout(lagging)
            if out_of_time or not awaited:
                if self._each_was_seen():
                    self._warn_of_silence(behind, "Going on: the other servers have the records.")
                    return
                if not blind:
                    blind = True
                    self._warn_of_silence(behind, "Cannot confirm the records.")
                    self._progress(f"Waiting a fixed {self._blind_limit} s; then the CA decides")
                if self._elapsed >= self._blind_limit:
                    return
            if self._elapsed >= next_report:
                next_report += REPORT_SECONDS
                if awaited:
                    servers = _names(poller.server for poller in awaited)
                    self._progress(f"Still waiting for {servers} after {self._elapsed:.0f} s")
                    while_waiting()
            self._changed.wait(POLL_SECONDS)
            self._changed.clear()

    def _behind(self) -> list[_Poller]:
        """Announce the servers that have caught up, and return the pollers of the rest."""
        behind = []
        for server, pollers in self._pollers.items():
            # An address that has only ever failed, beside one that works, is out of our reach.
            reachable = [p for p in pollers if p.answered_at or not p.trouble] or pollers
            unfinished = [poller for poller in reachable if not poller.done]
            behind += unfinished
            if not unfinished and server not in self._seconds:
                self._seconds[server] = self._elapsed
                self._progress(f"{server} is ready after {self._elapsed:.1f} s")
        return behind

    def _each_was_seen(self) -> bool:
        confirmed = (poller.confirmed for group in self._pollers.values() for poller in group)
        return set().union(*confirmed) == self._expected.keys()

    def _is_silent(self, poller: _Poller) -> bool:
        return time.monotonic() - (poller.answered_at or self._started) >= SILENCE_SECONDS

    def _warn_of_silence(self, pollers: list[_Poller], consequence: str) -> None:
        reasons = {p.server: p.trouble or "no answer" for p in pollers}
        if reasons:
            servers = ", ".join(f"{server} ({reason})" for server, reason in reasons.items())
            logger.warning("No authoritative answer from %s. %s", servers, consequence)

    def _timeout(self, lagging: list[_Poller]) -> FreensError:
        first = lagging[0]
        placement = next(
            (p for p in first.placements if p not in first.confirmed), first.placements[0]
        )
        problem = (
            f"After {self._limit} s, the TXT record at {show(placement.name)} is still missing on "
            f"{_names(poller.server for poller in lagging)}."
        )
        mixed = placement.route.half_delegated()
        if mixed and any(poller.server in placement.route.foreign for poller in lagging):
            return FreensError(f"{problem} {mixed.problem}", mixed.remedy, mixed.records)
        return FreensError(
            problem if placement.zone.active else f"{problem} {INACTIVE}",
            "Try again later, or raise the propagation timeout.",
        )


def _names(servers: Iterable[Server]) -> str:
    return ", ".join(dict.fromkeys(map(str, servers)))
