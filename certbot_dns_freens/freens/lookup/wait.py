"""Waiting for many records on every authoritative server, under one deadline."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

from ..context import TICK_SECONDS, Context, results
from ..errors import FreensError
from .facts import NoAddress, NoAnswer, Server, names_of
from .poller import Poller, Target
from .walk import DnsClient

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 10
BLIND_SECONDS = 60  # FreeNS is reported to publish within a minute
REPORT_SECONDS = 10

SecondsByServer = dict[str, "float | None"]  # None for one that could not be asked


class Behind(FreensError):
    """The time is up, and these servers answer but do not show the targets."""

    def __init__(self, servers: list[Server], targets: list[Target], seen: set[Target]) -> None:
        super().__init__(f"{names_of(servers)} did not catch up.")
        self.servers = servers
        self.targets = targets
        self.seen = seen  # on any server at all


class Wait:
    def __init__(self, dns: DnsClient, targets: Sequence[Target]) -> None:
        self._dns = dns
        self._targets = targets
        self._started = time.monotonic()
        self._pollers: dict[Server, list[Poller]] = {}
        self._seconds: dict[Server, float] = {}
        self._changed = threading.Event()

    def run(self, ctx: Context, limit: float, blind_seconds: float) -> SecondsByServer:
        """If no server can be asked, it returns after `blind_seconds`."""
        served: dict[Server, list[Target]] = {}
        for target in self._targets:
            for server in target.servers:
                served.setdefault(server, []).append(target)
        # Until a server's addresses are known, one idle poller stands for them.
        self._pollers = {server: [Poller(server, targets)] for server, targets in served.items()}
        with ctx.child() as polling:
            tasks = [polling.spawn(self._poll, polling, server) for server in served]
            self._supervise(ctx, tasks, limit, min(blind_seconds, limit))
        return {str(server): self._seconds.get(server) for server in served}

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _poll(self, ctx: Context, server: Server) -> None:
        [first] = self._pollers[server]
        try:
            endpoints = self._dns.endpoints(ctx, server)
        except NoAnswer as error:
            first.trouble = error
            return
        pollers = [first, *(Poller(server, first.targets) for _ in endpoints[1:])]
        self._pollers[server] = pollers
        endpoint_of = dict(zip(pollers, endpoints))

        def poll(poller: Poller) -> None:
            poller.run(ctx, self._dns, endpoint_of[poller])
            self._changed.set()

        results(ctx.map(poll, pollers, width=len(pollers)))

    def _supervise(
        self, ctx: Context, tasks: list[Future[None]], limit: float, blind_seconds: float
    ) -> None:
        next_report = REPORT_SECONDS
        is_blind = False
        while True:
            for task in tasks:
                if task.done():
                    task.result()  # a fault of ours must not pass for a silent server
            behind = self._behind(ctx)
            awaited = [poller for poller in behind if not self._is_silent(poller)]
            is_out_of_time = self._elapsed >= limit
            if is_out_of_time:
                self._refuse_lag(awaited)
            if is_out_of_time or not awaited:
                if len(self._seen()) == len(self._targets):
                    _warn_of_silence(behind, "Going on: the other servers have the records.")
                    return
                if not is_blind:
                    is_blind = True
                    _warn_of_silence(behind, "Cannot confirm the records.")
                    if blind_seconds:
                        ctx.progress(f"Waiting a fixed {blind_seconds:.0f} s; then the CA decides")
                if self._elapsed >= blind_seconds:
                    return
            if awaited and self._elapsed >= next_report:
                next_report = int(self._elapsed) + REPORT_SECONDS
                servers = names_of(poller.server for poller in awaited)
                ctx.progress(f"Still waiting for {servers} after {self._elapsed:.0f} s")
            ctx.wait(self._changed, TICK_SECONDS)
            self._changed.clear()

    def _behind(self, ctx: Context) -> list[Poller]:
        """Announce the servers that have caught up, and return the pollers of the rest."""
        behind = []
        for server, pollers in self._pollers.items():
            # An address that has only ever failed, beside one that works, is out of our reach.
            reachable = [poller for poller in pollers if poller.answered_at or not poller.trouble]
            unfinished = [poller for poller in reachable or pollers if not poller.done]
            behind += unfinished
            if not unfinished and server not in self._seconds:
                self._seconds[server] = self._elapsed
                ctx.progress(f"{server} is ready after {self._elapsed:.1f} s")
        return behind

    def _refuse_lag(self, awaited: list[Poller]) -> None:
        lagging = [poller for poller in awaited if poller.answered_at]
        late: list[Target] = []
        for poller in lagging:
            late += [target for target in poller.targets if target not in poller.confirmed]
        if late:
            raise Behind([poller.server for poller in lagging], late, self._seen())

    def _seen(self) -> set[Target]:
        seen: set[Target] = set()
        for pollers in self._pollers.values():
            for poller in pollers:
                seen |= poller.confirmed
        return seen

    def _is_silent(self, poller: Poller) -> bool:
        quiet_for = time.monotonic() - (poller.answered_at or self._started)
        return quiet_for >= SILENCE_SECONDS or isinstance(poller.trouble, NoAddress)


def _warn_of_silence(pollers: list[Poller], consequence: str) -> None:
    reasons = {poller.server: poller.trouble or "no answer" for poller in pollers}
    if reasons:
        servers = ", ".join(f"{server} ({reason})" for server, reason in reasons.items())
        logger.warning("No authoritative answer from %s. %s", servers, consequence)
