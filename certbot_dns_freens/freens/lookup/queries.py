"""Single DNS questions, and the little that the local resolver is trusted with."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property
from typing import Any, Callable, NamedTuple, TypeVar

import dns.exception
import dns.flags
import dns.message
import dns.query
import dns.rcode
import dns.rdatatype
import dns.resolver
from dns.message import Message
from dns.name import Name

from ..errors import FreensError
from ..names import show
from ..settings import Endpoint
from ..threads import spawn

HEAD_START_SECONDS = 0.25
RACE_SECONDS = 7

T = TypeVar("T")
R = TypeVar("R")


class NoAnswer(FreensError):
    """This host could not get a usable answer. That says nothing of what the CA would get."""


class Lame(NoAnswer):
    """The server itself answered, and does not serve the zone."""


class Attempt(NamedTuple):
    tcp: bool
    seconds: float


UDP_FIRST = (Attempt(False, 1), Attempt(True, 2), Attempt(False, 2))
TCP_ONLY = (Attempt(True, 2), Attempt(True, 3))


def responses(
    endpoint: Endpoint,
    name: Name,
    kind: str,
    attempts: Sequence[Attempt] = UDP_FIRST,
    *,
    recursive: bool = False,
) -> Iterator[tuple[Message, Attempt]]:
    """Yield a whole response for each attempt that gets one."""
    query = dns.message.make_query(name, kind, use_edns=0, payload=1232)
    if not recursive:
        query.flags &= ~dns.flags.RD
    host, port = endpoint
    for attempt in attempts:
        try:
            if attempt.tcp:
                response = dns.query.tcp(query, host, attempt.seconds, port)
            else:
                response = dns.query.udp(query, host, attempt.seconds, port, ignore_unexpected=True)
        except (dns.exception.DNSException, OSError, EOFError, ValueError):
            continue
        if not response.flags & dns.flags.TC:
            yield response, attempt


def is_definite(response: Message) -> bool:
    return response.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)


def rdata(section: Sequence[Any], name: Name | None, *kinds: str) -> list[Any]:
    """The records of these types in a message's section, at `name` or at any name."""
    return [
        item
        for rrset in section
        if dns.rdatatype.to_text(rrset.rdtype) in kinds and (name is None or rrset.name == name)
        for item in rrset
    ]


def race(ask: Callable[[T], R], candidates: Sequence[T]) -> R:
    """Return the first answer. Each candidate has a head start, so one is usually enough."""
    deadline = time.monotonic() + RACE_SECONDS
    waiting = list(candidates)
    running: set[Future[R]] = set()
    failures: list[NoAnswer] = []
    while (waiting or running) and time.monotonic() < deadline:
        if waiting:
            running.add(spawn(ask, waiting.pop(0)))
        finished, running = wait(running, HEAD_START_SECONDS, FIRST_COMPLETED)
        for future in finished:
            try:
                return future.result()
            except NoAnswer as failure:
                failures.append(failure)
    if waiting or running or not failures:
        raise NoAnswer("no answer")
    # Lame is a verdict, which takes the word of every candidate.
    raise min(failures, key=lambda failure: isinstance(failure, Lame))


class Resolver:
    """The caching resolver. Names are absolute, so `search` and `ndots` never apply."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._configured = endpoints
        self._addresses: dict[Name, list[str]] = {}

    @cached_property
    def _endpoints(self) -> Sequence[Endpoint]:
        try:
            return self._configured or [
                Endpoint(str(address)) for address in dns.resolver.Resolver().nameservers
            ]
        except (dns.exception.DNSException, ValueError):
            raise NoAnswer("this host has no resolver configured") from None

    def lookup(self, name: Name, kind: str) -> Sequence[Any]:
        """Return the answer section, which is empty if there are no such records."""

        def ask(endpoint: Endpoint) -> Sequence[Any]:
            for response, _ in responses(endpoint, name, kind, recursive=True):
                if is_definite(response):
                    return response.answer
            raise NoAnswer(f"the resolver gave no answer for {show(name)}")

        return race(ask, self._endpoints)

    def addresses(self, host: Name) -> list[str]:
        if host not in self._addresses:
            lookups = [spawn(self.lookup, host, kind) for kind in ("A", "AAAA")]
            # Some resolvers fail on one family alone.
            usable = [lookup for lookup in lookups if not lookup.exception()] or lookups
            self._addresses[host] = [
                item.address
                for lookup in usable
                for item in rdata(lookup.result(), None, "A", "AAAA")
            ]
        return self._addresses[host]
