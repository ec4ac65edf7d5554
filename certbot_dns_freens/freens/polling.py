"""Poll authoritative name servers until they all publish the expected records.

For example, a new TXT record is ready when both a.freens.ru and b.freens.ru return it. Every IP
address of each server is polled.

If a server still returns outdated records at the timeout, polling fails, because the CA might query
that server. If a server does not answer at all, it is skipped with a warning, because the problem
might be in the local network.
"""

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
from .dns_facts import Delegation, NoAddress, NoAnswer, Server, names_of, rdata, txt_value
from .errors import FreensError
from .names import Endpoint

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
PARALLEL_QUERIES = 8
STREAK = 8  # The number of correct answers in a row that one server address must give.
SILENCE_SECONDS = 10
REPORT_SECONDS = 10

# The value is None for a name server that could not be queried.
SecondsByServer = dict[str, Optional[float]]


@dataclass(eq=False)
class Target:
    """The expected answer to one DNS query, such as the TXT values of a challenge name.

    A name server is up to date when its answer contains every value in `wanted`. To also wait until
    some old values have disappeared, pass `is_unwanted`, a function that returns True for an old
    value.
    """

    zone: Name
    name: Name
    kind: str
    servers: tuple[Server, ...]
    zone_delegation: Delegation | None
    wanted: set[str]
    is_unwanted: Callable[[str], bool] = lambda value: False
    # Every value that any server has returned.
    seen: set[str] = field(default_factory=set, init=False)


class Lagging(FreensError):
    """The timeout expired while some name servers were still returning outdated records."""

    def __init__(self, servers: list[Server], target: Target) -> None:
        super().__init__(f"The DNS change did not reach {names_of(servers)} in time.")
        self.servers = servers
        self.target = target


class QueryQueue:
    """The DNS queries that still have to be sent to one IP address of a name server.

    A query stays in the queue until the server returns the expected records.

    Some queries are in the queue more than once, because the address might be a load balancer.
    Repeating a query improves the chance of checking every server behind it.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets
        # Records are published roughly in the order of creation. So every record is queried, but
        # only the newest record of each zone is queried repeatedly.
        newest_of_each_zone = list({target.zone: target for target in targets}.values())
        repeats = newest_of_each_zone * (STREAK - 1)
        self.queries = [*targets, *repeats]
        self._shown: set[Target] = set()

    def record(self, answers: Sequence[bool | None]) -> None:
        """Remove the queries that got the expected answer. Keep the others, to send them again.

        `answers` holds one result for each query that was sent, in queue order:

        - True: the server returned the expected records.
        - False: the server returned outdated records.
        - None: the server did not answer.
        """
        asked = list(zip(self.queries, answers))
        self._shown.update(target for target, is_shown in asked if is_shown)
        missed = [target for target, is_shown in asked if is_shown is False]
        unanswered = [target for target, is_shown in asked if is_shown is None]
        if self._shown.isdisjoint(missed):
            # Unanswered queries go to the back of the queue, so that they do not block other names.
            self.queries = missed + self.queries[len(asked) :] + unanswered
        else:
            # A record has appeared and then disappeared again, so there is an outdated server.
            self.queries = list(self.targets) * STREAK


class _Poller:
    """Polls one IP address of a name server until it returns the expected records.

    `endpoint` is the IP address and port. If the address is not known yet, `endpoint` is None and
    no queries are sent.
    """

    def __init__(self, server: Server, targets: Sequence[Target], endpoint: Endpoint | None = None):
        self.server = server
        self.endpoint = endpoint
        self.queue = QueryQueue(targets)
        self.answered_at: float | None = None
        self.error: NoAnswer | None = None

    def run(self, dns: DnsClient, deadline: Deadline) -> None:
        # Records are published roughly in the order of creation. So poll only the oldest record,
        # and query in parallel once it appears.
        width = 1
        quick_until = 0.0
        while self.queue.queries:
            deadline.check()
            batch = [dns.start(self._ask, dns, each) for each in self.queue.queries[:width]]
            answers = [future.result() for future in batch]
            self.queue.record(answers)
            width = PARALLEL_QUERIES if all(answers) else 1
            if any(answers):  # The remaining records will appear soon, so poll faster.
                quick_until = time.monotonic() + 2 * POLL_SECONDS
            if not all(answers):
                deadline.sleep(POLL_SECONDS / 4 if time.monotonic() < quick_until else POLL_SECONDS)

    def _ask(self, dns: DnsClient, target: Target) -> bool | None:
        """Send one query to this poller's name server, and check the answer.

        `target` gives the name to query and the expected records. Return True if the answer is as
        expected, False if it is not, and None if the server does not answer.
        """
        assert self.endpoint
        # If the iterative lookup failed on this host, a caching resolver may be intercepting the
        # queries to the name servers.
        strict = (
            target.zone_delegation is not None and target.zone_delegation.lookup.port_53_blocked
        )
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
    """Waits until the name servers publish the records in `targets`, with one shared timeout."""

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
        """Poll the name servers until they publish the expected records.

        Return a dict that says how many seconds each server took to publish them. The value is None
        for a server that did not reply. Raise `Lagging` if a server still returns outdated records
        after `timeout` seconds.

        If none of a zone's servers replies, the records cannot be checked. This method then waits
        for a fixed time, which is `fixed_wait` or `timeout` seconds, whichever is shorter.

        `on_report` is called after each "Still waiting" progress message.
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
        self._pollers[server] = [_Poller(server, placeholder.queue.targets, e) for e in endpoints]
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
                    # Re-raise unexpected errors, so that a bug is not mistaken for a server that
                    # does not answer.
                    task.result()
            unfinished = self._unfinished_pollers()
            awaited = [poller for poller in unfinished if not self._is_silent(poller)]
            is_timed_out = self._elapsed >= timeout
            if is_timed_out:
                _raise_if_lagging(awaited)
            if is_timed_out or not awaited:
                if self._is_each_target_confirmed():
                    _warn_about_silent_servers(
                        unfinished, "Continuing, because the other name servers have the records."
                    )
                    return
                if not has_warned:
                    has_warned = True
                    _warn_about_silent_servers(
                        unfinished, "Cannot confirm that the records are published."
                    )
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
        """Return the polling jobs that are still waiting for their name server to be up to date.

        Also send a progress message for each name server that has just become up to date.
        """
        unfinished = []
        for server, pollers in self._pollers.items():
            # If one address of a server has never answered but another address works, assume that
            # this host cannot reach the first address, and ignore it.
            reachable = [poller for poller in pollers if poller.answered_at or not poller.error]
            busy = [poller for poller in reachable or pollers if poller.queue.queries]
            unfinished += busy
            if not busy and server not in self._seconds:
                self._seconds[server] = self._elapsed
                self._progress(f"Name server {server} is up to date after {self._elapsed:.1f} s")
        return unfinished

    def _is_each_target_confirmed(self) -> bool:
        confirmed: set[Target] = set()
        for pollers in self._pollers.values():
            for poller in pollers:
                confirmed |= set(poller.queue.targets).difference(poller.queue.queries)
        return len(confirmed) == len(self._targets)

    def _is_silent(self, poller: _Poller) -> bool:
        quiet_for = time.monotonic() - (poller.answered_at or self._started)
        return quiet_for >= SILENCE_SECONDS or isinstance(poller.error, NoAddress)


def _raise_if_lagging(pollers: list[_Poller]) -> None:
    lagging = [poller for poller in pollers if poller.answered_at]
    for poller in lagging:
        if queries := poller.queue.queries:
            raise Lagging([each.server for each in lagging], queries[0])


def _warn_about_silent_servers(pollers: list[_Poller], consequence: str) -> None:
    reasons = {poller.server: poller.error or "no answer" for poller in pollers}
    if reasons:
        servers = " and ".join(f"{server} ({reason})" for server, reason in reasons.items())
        noun = "name server" if len(reasons) == 1 else "name servers"
        logger.warning("Could not check the records on the %s %s. %s", noun, servers, consequence)


def _text(item: Any, kind: str) -> str:
    if kind == "TXT":
        return txt_value(item)
    return str(ipaddress.ip_address(item.address))
