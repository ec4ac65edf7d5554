"""Waiting for many records on every authoritative server, under one deadline."""

from __future__ import annotations

import ipaddress
import itertools
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Callable

from dns.name import Name

from ..errors import FreensError
from ..run import TICK_SECONDS, Run
from ..settings import Endpoint
from ..threads import Threads
from .authority import Authority
from .facts import Server, names_of
from .queries import NoAddress, NoAnswer, rdata

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
PARALLEL_QUERIES = 8
STREAK = 8
SILENCE_SECONDS = 10
BLIND_SECONDS = 60  # FreeNS is reported to publish within a minute
REPORT_SECONDS = 10


@dataclass(eq=False)
class Target:
    """What the servers should show at one name."""

    zone: Name
    name: Name
    kind: str
    servers: tuple[Server, ...]
    wanted: set[str]
    unwanted: Callable[[str], bool] = lambda value: False
    wary: bool = False  # the walk to it was blind, so a cache may be answering for the servers
    others: frozenset[str] = frozenset()  # values that were seen, and are not wanted


class Behind(FreensError):
    """The time is up, and these servers answer but do not show the target."""

    def __init__(self, target: Target, servers: list[Server]) -> None:
        super().__init__(f"{names_of(servers)} did not catch up.")
        self.target = target
        self.servers = servers


class _Poller:
    """Asks one address until it has shown every target.

    An address may front a fresh replica and a stale one. So each zone's newest record has to
    show in a streak of answers, and so has every record once any has come and gone.
    """

    def __init__(self, server: Server, targets: list[Target]) -> None:
        self.server = server
        self.targets = targets
        self.confirmed: set[Target] = set()
        self.answered_at: float | None = None
        self.trouble: NoAnswer | None = None

    @property
    def done(self) -> bool:
        return len(self.confirmed) == len(self.targets)

    def run(self, ask: Callable[[Target], Future[bool]], stop: threading.Event) -> None:
        strict = set({target.zone: target for target in self.targets}.values())
        owed = {target: STREAK if target in strict else 1 for target in self.targets}
        sighted: set[Target] = set()
        width = 1
        while owed and not stop.is_set():
            questions = (target for target, count in owed.items() for _ in range(count))
            batch = list(itertools.islice(questions, width))
            missed: set[Target] = set()
            width = PARALLEL_QUERIES
            for target, answer in [(target, ask(target)) for target in batch]:
                try:
                    shows = answer.result()
                except NoAnswer as error:
                    self.trouble, width = error, 1
                    owed[target] = owed.pop(target)  # so that one bad name does not block the rest
                    continue
                self.answered_at = time.monotonic()
                owed[target] -= shows
                (sighted if shows else missed).add(target)
            if missed & sighted and len(strict) < len(self.targets):
                strict = set(self.targets)
                owed = dict.fromkeys(self.targets, STREAK)
                self.confirmed = set()
            waiting = len(owed)
            for target in set(batch):
                if target in missed:
                    owed[target], width = STREAK if target in strict else 1, 1
                elif not owed[target]:
                    del owed[target]
                    self.confirmed.add(target)
            # Records appear about in order: watch the oldest, and fan out once it is there.
            if width == 1:
                stop.wait(POLL_SECONDS / (4 if len(owed) < waiting else 1))


class Wait:
    def __init__(
        self, authority: Authority, threads: Threads, targets: Sequence[Target], run: Run
    ) -> None:
        self._authority = authority
        self._threads = threads
        self._targets = targets
        self._run = run
        self._started = time.monotonic()
        self._pollers: dict[Server, list[_Poller]] = {}
        self._running: list[Future[None]] = []
        self._seconds: dict[Server, float] = {}
        self._changed = threading.Event()
        self._stop = threading.Event()

    def run(
        self,
        limit: int,
        *,
        blind_seconds: int = BLIND_SECONDS,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> dict[str, float | None]:
        """Return the seconds that each server took, or None for one that could not be asked."""
        try:
            self._start()
            self._supervise(limit, min(blind_seconds, limit), while_waiting)
        finally:
            self._stop.set()
        return {str(server): self._seconds.get(server) for server in self._pollers}

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _start(self) -> None:
        served: dict[Server, list[Target]] = {}
        for target in self._targets:
            for server in target.servers:
                served.setdefault(server, []).append(target)
        lookups = {s: self._threads.spawn(self._authority.endpoints, s) for s in served}
        for server, targets in served.items():
            try:
                endpoints = lookups[server].result()
            except NoAnswer as error:
                self._pollers[server] = [_Poller(server, targets)]
                self._pollers[server][0].trouble = error
                continue
            self._pollers[server] = [_Poller(server, targets) for _ in endpoints]
            for poller, endpoint in zip(self._pollers[server], endpoints):
                self._running.append(self._threads.spawn(self._poll, poller, endpoint))

    def _poll(self, poller: _Poller, endpoint: Endpoint) -> None:
        def shows(target: Target) -> bool:
            response = self._authority.ask(
                endpoint, target.zone, target.name, target.kind, wary=target.wary
            )
            values = {
                b"".join(item.strings).decode(errors="replace")
                if target.kind == "TXT"
                else str(ipaddress.ip_address(item.address))
                for item in rdata(response.answer, target.name, target.kind)
            }
            if others := values - target.wanted:
                target.others |= others
            return target.wanted <= values and not any(map(target.unwanted, others))

        poller.run(lambda target: self._threads.spawn(shows, target), self._stop)
        self._changed.set()

    def _supervise(self, limit: int, blind_limit: int, while_waiting: Callable[[], None]) -> None:
        next_report = REPORT_SECONDS
        blind = False
        while True:
            self._run.check()
            for future in self._running:
                if future.done():
                    future.result()  # a fault of ours must not pass for a silent server
            behind = self._behind()
            out_of_time = self._elapsed >= limit
            awaited = [poller for poller in behind if not self._is_silent(poller)]
            if out_of_time and (lagging := [p for p in awaited if p.answered_at]):
                first = lagging[0]
                missing = (target for target in first.targets if target not in first.confirmed)
                raise Behind(next(missing, first.targets[0]), [p.server for p in lagging])
            if out_of_time or not awaited:
                if self._each_was_seen():
                    _warn_of_silence(behind, "Going on: the other servers have the records.")
                    return
                if not blind:
                    blind = True
                    _warn_of_silence(behind, "Cannot confirm the records.")
                    if blind_limit:
                        self._run.progress(f"Waiting a fixed {blind_limit} s; then the CA decides")
                if self._elapsed >= blind_limit:
                    return
            if self._elapsed >= next_report:
                next_report += REPORT_SECONDS
                if awaited:
                    servers = names_of(poller.server for poller in awaited)
                    self._run.progress(f"Still waiting for {servers} after {self._elapsed:.0f} s")
                    while_waiting()
            self._changed.wait(TICK_SECONDS)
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
                self._run.progress(f"{server} is ready after {self._elapsed:.1f} s")
        return behind

    def _each_was_seen(self) -> bool:
        confirmed = (poller.confirmed for group in self._pollers.values() for poller in group)
        return set().union(*confirmed) == set(self._targets)

    def _is_silent(self, poller: _Poller) -> bool:
        quiet_for = time.monotonic() - (poller.answered_at or self._started)
        return quiet_for >= SILENCE_SECONDS or isinstance(poller.trouble, NoAddress)


def _warn_of_silence(pollers: list[_Poller], consequence: str) -> None:
    if reasons := {poller.server: poller.trouble or "no answer" for poller in pollers}:
        servers = ", ".join(f"{server} ({reason})" for server, reason in reasons.items())
        logger.warning("No authoritative answer from %s. %s", servers, consequence)
