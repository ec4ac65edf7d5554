"""Polling every address of every name server until all show some records."""

from __future__ import annotations

import concurrent.futures
import ipaddress
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Callable, Optional

from dns.name import Name

from .deadline import TICK_SECONDS, Deadline
from .dns_client import DnsClient
from .dns_facts import NoAddress, NoAnswer, Route, Server, names_of, rdata, txt_value
from .errors import FreensError
from .names import Endpoint

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
PARALLEL_QUESTIONS = 8
STREAK = 8
SILENCE_SECONDS = 10
REPORT_SECONDS = 10

SecondsByServer = dict[str, Optional[float]]  # None for one that could not be asked


@dataclass(eq=False)
class Target:
    """What a zone's servers should show at one name."""

    zone: Name
    name: Name
    kind: str
    servers: tuple[Server, ...]
    route: Route | None
    wanted: set[str]
    is_unwanted: Callable[[str], bool] = lambda value: False
    seen: set[str] = field(default_factory=set, init=False)  # every value in any answer


class Lagging(FreensError):
    """The time is up, and some servers answer but do not show `target`."""

    def __init__(self, servers: list[Server], target: Target) -> None:
        super().__init__(f"The DNS change did not reach {names_of(servers)} in time.")
        self.servers = servers
        self.target = target


class Backlog:
    """The questions that one address has still to answer, oldest record first.

    An address may front a fresh replica and a stale one. So each zone's newest record has to show
    in a streak of answers, and so has every record once any has come and gone.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets
        newest_of_each_zone = list({target.zone: target for target in targets}.values())
        rest_of_the_streaks = newest_of_each_zone * (STREAK - 1)
        self.questions = [*targets, *rest_of_the_streaks]
        self._shown: set[Target] = set()

    def record(self, answers: Sequence[bool | None]) -> None:
        """Take the answers to the first questions: shown, not shown, or None for no answer."""
        asked = list(zip(self.questions, answers))
        self._shown.update(target for target, is_shown in asked if is_shown)
        missed = [target for target, is_shown in asked if is_shown is False]
        unanswered = [target for target, is_shown in asked if is_shown is None]
        if self._shown.isdisjoint(missed):
            # The unanswered go to the back, so that they block no other name.
            self.questions = missed + self.questions[len(asked) :] + unanswered
        else:
            self.questions = list(self.targets) * STREAK


class _Poller:
    """Polls one address of a server. With no endpoint, it stands for addresses not yet known."""

    def __init__(self, server: Server, targets: Sequence[Target], endpoint: Endpoint | None = None):
        self.server = server
        self.endpoint = endpoint
        self.backlog = Backlog(targets)
        self.answered_at: float | None = None
        self.error: NoAnswer | None = None

    def run(self, dns: DnsClient, deadline: Deadline) -> None:
        # Records appear about in order: watch the oldest, and fan out once it is there.
        width = 1
        quick_until = 0.0
        while self.backlog.questions:
            deadline.check()
            batch = [dns.start(self._ask, dns, each) for each in self.backlog.questions[:width]]
            answers = [future.result() for future in batch]
            self.backlog.record(answers)
            width = PARALLEL_QUESTIONS if all(answers) else 1
            if any(answers):  # the rest is about to show
                quick_until = time.monotonic() + 2 * POLL_SECONDS
            if not all(answers):
                deadline.sleep(POLL_SECONDS / 4 if time.monotonic() < quick_until else POLL_SECONDS)

    def _ask(self, dns: DnsClient, target: Target) -> bool | None:
        assert self.endpoint
        # If the walk from the root failed on this host, a cache may be answering for the servers.
        strict = target.route is not None and target.route.lookup.port_53_blocked
        try:
            response = dns.ask(self.endpoint, target.zone, target.name, target.kind, strict=strict)
        except NoAnswer as error:
            self.error = error
            return None
        self.answered_at = time.monotonic()
        items = rdata(response.answer, target.name, target.kind)
        values = {_text(item, target.kind) for item in items}
        target.seen |= values
        return target.wanted <= values and not any(map(target.is_unwanted, values - target.wanted))


class Poll:
    """One wait for some targets, under one timeout."""

    def __init__(
        self, dns: DnsClient, targets: Sequence[Target], progress: Callable[[str], None]
    ) -> None:
        self._dns = dns
        self._targets = targets
        self._progress = progress
        self._deadline = dns.deadline.child()
        self._started = time.monotonic()
        self._tasks: list[Future[None]] = []
        self._seconds: dict[Server, float] = {}
        served: dict[Server, list[Target]] = {}
        for target in targets:
            for server in target.servers:
                served.setdefault(server, []).append(target)
        self._pollers = {server: [_Poller(server, each)] for server, each in served.items()}

    def run(
        self, timeout: float, fixed_wait: float = 0, on_report: Callable[[], None] = lambda: None
    ) -> SecondsByServer:
        """Wait, and return the seconds that each server took. Raise `Lagging` at the timeout.

        A silent server is left out. If that leaves a target unconfirmed, the wait lasts for
        `fixed_wait` seconds. `on_report` is called with each report of a long wait.
        """
        try:
            for server in self._pollers:
                self._tasks.append(self._dns.start(self._start_pollers, server))
            self._watch(timeout, min(fixed_wait, timeout), on_report)
        finally:
            self._deadline.cancel()
        return {str(server): self._seconds.get(server) for server in self._pollers}

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _start_pollers(self, server: Server) -> None:
        [placeholder] = self._pollers[server]
        try:
            endpoints = self._dns.endpoints(server)
        except NoAnswer as error:
            placeholder.error = error
            return
        self._pollers[server] = [_Poller(server, placeholder.backlog.targets, e) for e in endpoints]
        for poller in self._pollers[server]:
            self._tasks.append(self._dns.start(poller.run, self._dns, self._deadline))

    def _watch(self, timeout: float, fixed_wait: float, on_report: Callable[[], None]) -> None:
        next_report = REPORT_SECONDS
        has_warned = False
        while True:
            self._deadline.check()
            running = [task for task in self._tasks if not task.done()]
            for task in self._tasks:
                if task.done():
                    task.result()  # a fault of ours must not pass for a silent server
            unfinished = self._unfinished_pollers()
            awaited = [poller for poller in unfinished if not self._is_silent(poller)]
            is_timed_out = self._elapsed >= timeout
            if is_timed_out:
                _raise_if_lagging(awaited)
            if is_timed_out or not awaited:
                if self._is_each_target_confirmed():
                    _warn_of_silence(
                        unfinished, "Continuing, because the other name servers have the records."
                    )
                    return
                if not has_warned:
                    has_warned = True
                    _warn_of_silence(unfinished, "Cannot confirm that the records are published.")
                    if fixed_wait:
                        self._progress(
                            f"Waiting a fixed {fixed_wait:.0f} s for the records to propagate, "
                            "because this host cannot check them"
                        )
                if self._elapsed >= fixed_wait:
                    return
            if awaited and self._elapsed >= next_report:
                next_report = int(self._elapsed) + REPORT_SECONDS
                servers = names_of(poller.server for poller in awaited)
                self._progress(f"Still waiting for {servers} after {self._elapsed:.0f} s")
                on_report()
            if running:
                concurrent.futures.wait(running, TICK_SECONDS, concurrent.futures.FIRST_COMPLETED)
            else:
                self._deadline.sleep(TICK_SECONDS)

    def _unfinished_pollers(self) -> list[_Poller]:
        """Announce the servers that have caught up, and return the pollers of the rest."""
        unfinished = []
        for server, pollers in self._pollers.items():
            # An address that has only ever failed, beside one that works, is out of our reach.
            reachable = [poller for poller in pollers if poller.answered_at or not poller.error]
            busy = [poller for poller in reachable or pollers if poller.backlog.questions]
            unfinished += busy
            if not busy and server not in self._seconds:
                self._seconds[server] = self._elapsed
                self._progress(f"{server} is ready after {self._elapsed:.1f} s")
        return unfinished

    def _is_each_target_confirmed(self) -> bool:
        confirmed: set[Target] = set()
        for pollers in self._pollers.values():
            for poller in pollers:
                confirmed |= set(poller.backlog.targets).difference(poller.backlog.questions)
        return len(confirmed) == len(self._targets)

    def _is_silent(self, poller: _Poller) -> bool:
        quiet_for = time.monotonic() - (poller.answered_at or self._started)
        return quiet_for >= SILENCE_SECONDS or isinstance(poller.error, NoAddress)


def _raise_if_lagging(pollers: list[_Poller]) -> None:
    lagging = [poller for poller in pollers if poller.answered_at]
    for poller in lagging:
        if questions := poller.backlog.questions:
            raise Lagging([each.server for each in lagging], questions[0])


def _warn_of_silence(pollers: list[_Poller], consequence: str) -> None:
    reasons = {poller.server: poller.error or "no answer" for poller in pollers}
    if reasons:
        servers = ", ".join(f"{server} ({reason})" for server, reason in reasons.items())
        logger.warning("No authoritative answer from %s. %s", servers, consequence)


def _text(item: Any, kind: str) -> str:
    if kind == "TXT":
        return txt_value(item)
    return str(ipaddress.ip_address(item.address))
