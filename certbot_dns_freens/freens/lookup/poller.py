"""Asking one address of a name server until it shows what it should."""

from __future__ import annotations

import ipaddress
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from dns.name import Name

from ..context import Context
from ..errors import FreensError
from ..names import Endpoint
from .facts import NoAnswer, Route, Server, rdata, txt_value
from .walk import DnsClient

POLL_SECONDS = 0.2
PARALLEL_QUESTIONS = 8
STREAK = 8


@dataclass(eq=False)
class Target:
    """What the servers should show at one name."""

    zone: Name
    name: Name
    kind: str
    servers: tuple[Server, ...]
    route: Route | None
    wanted: set[str]
    is_unwanted: Callable[[str], bool] = lambda value: False
    others: frozenset[str] = field(default=frozenset(), init=False)  # seen, and not wanted
    ttl: int = field(default=0, init=False)  # the longest that it was served with
    was_missed: bool = field(default=False, init=False)  # by any answer


class Poller:
    """An address may front a fresh replica and a stale one. So each zone's newest record has to
    show in a streak of answers, and so has every record once any has come and gone.
    """

    def __init__(self, server: Server, targets: Sequence[Target]) -> None:
        self.server = server
        self.targets = targets
        self.confirmed: set[Target] = set()
        self.answered_at: float | None = None
        self.trouble: NoAnswer | None = None
        newest = {target.zone: target for target in targets}
        self._need_a_streak = set(newest.values())
        self._owed = {target: self._sightings_needed(target) for target in targets}
        self._sighted: set[Target] = set()

    @property
    def done(self) -> bool:
        return len(self.confirmed) == len(self.targets)

    def run(self, ctx: Context, dns: DnsClient, endpoint: Endpoint) -> None:
        # Records appear about in order: watch the oldest, and fan out once it is there.
        width = 1
        while self._owed:
            batch = self._next_questions(width)
            answers = ctx.map(
                lambda question: _shows(ctx, dns, endpoint, question[1]), enumerate(batch), width
            )
            unconfirmed = len(self._owed)
            if self._take_in([(target, answer) for (_, target), answer in answers.items()]):
                width = PARALLEL_QUESTIONS
            else:
                width = 1
                is_catching_up = len(self._owed) < unconfirmed
                ctx.sleep(POLL_SECONDS / 4 if is_catching_up else POLL_SECONDS)

    def _next_questions(self, count: int) -> list[Target]:
        questions = (target for target, owed in self._owed.items() for _ in range(owed))
        return list(itertools.islice(questions, count))

    def _take_in(self, answers: list[tuple[Target, bool | FreensError]]) -> bool:
        """Returns whether every answer showed its target."""
        missed = set()
        for target, answer in answers:
            if isinstance(answer, NoAnswer):
                self.trouble = answer
                self._owed[target] = self._owed.pop(target)  # to the back, to block no other name
            elif isinstance(answer, FreensError):
                raise answer
            elif answer:
                self.answered_at = time.monotonic()
                self._owed[target] -= 1
                self._sighted.add(target)
            else:
                self.answered_at = time.monotonic()
                target.was_missed = True
                missed.add(target)
        if missed & self._sighted and len(self._need_a_streak) < len(self.targets):
            self._need_a_streak = set(self.targets)
            self._owed = dict.fromkeys(self.targets, STREAK)
            self.confirmed = set()
        for target in dict(answers):
            if target in missed:
                self._owed[target] = self._sightings_needed(target)
            elif not self._owed[target]:
                del self._owed[target]
                self.confirmed.add(target)
        return all(answer is True for _, answer in answers)

    def _sightings_needed(self, target: Target) -> int:
        return STREAK if target in self._need_a_streak else 1


def _shows(ctx: Context, dns: DnsClient, endpoint: Endpoint, target: Target) -> bool:
    # If the walk was blind, a cache may be answering for the servers.
    is_blind = target.route is not None and target.route.walk.blind
    response = dns.ask(
        ctx, endpoint, target.zone, target.name, target.kind, distrust_recursion=is_blind
    )
    values = {_text(item, target.kind) for item in rdata(response.answer, target.name, target.kind)}
    for rrset in response.answer:
        target.ttl = max(target.ttl, rrset.ttl)
    others = values - target.wanted
    if others:
        target.others |= others
    return target.wanted <= values and not any(map(target.is_unwanted, others))


def _text(item: Any, kind: str) -> str:
    if kind == "TXT":
        return txt_value(item)
    return str(ipaddress.ip_address(item.address))
