"""Single DNS questions, and the little that the local resolver is trusted with."""

from __future__ import annotations

import logging
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any, Callable, NamedTuple, TypeVar

import dns.exception
import dns.flags
import dns.inet
import dns.message
import dns.query
import dns.rcode
import dns.rdatatype
import dns.resolver
from dns.message import Message
from dns.name import Name

from ..errors import FreensError
from ..memory import Memory
from ..names import show
from ..run import TICK_SECONDS
from ..settings import Endpoint
from ..threads import Threads

logger = logging.getLogger(__name__)

HEAD_START_SECONDS = 0.25
RACE_SECONDS = 7
RESEND_SECONDS = 0.6

T = TypeVar("T")
R = TypeVar("R")


class NoAnswer(FreensError):
    """This host got no usable answer. Of several such failures, the least certain one stands."""

    certainty = 1


class Intercepted(NoAnswer):
    """A cache answered in the server's place, which says nothing of the server."""

    certainty = 0


class Lame(NoAnswer):
    """The server itself answered, and does not serve the zone."""

    certainty = 2


class NoAddress(Lame):
    """The server's name has no address, by the word of that name's own zone."""

    certainty = 3


class Attempt(NamedTuple):
    tcp: bool
    seconds: float


UDP_FIRST = (Attempt(False, 1), Attempt(True, 2), Attempt(False, 2))
TCP_ONLY = (Attempt(True, 2), Attempt(True, 3))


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


class Queries:
    def __init__(self, resolvers: Sequence[Endpoint], threads: Threads, memory: Memory) -> None:
        self._resolvers = resolvers
        self._threads = threads
        self._memory = memory

    def responses(
        self,
        endpoint: Endpoint,
        name: Name,
        kind: str,
        attempts: Sequence[Attempt] = UDP_FIRST,
        *,
        recursive: bool = False,
    ) -> Iterator[tuple[Message, Attempt]]:
        """Yield a whole response for each attempt that gets one."""
        query = dns.message.make_query(
            name, kind, use_edns=0, payload=1232, want_dnssec=kind == "DNSKEY"
        )
        if not recursive:
            query.flags &= ~dns.flags.RD
        for attempt in attempts:
            response = None
            with suppress(dns.exception.DNSException, OSError, EOFError, ValueError):
                response = self._exchange(query, endpoint, attempt)
            self._threads.check()
            if logger.isEnabledFor(logging.DEBUG):
                way = f"{endpoint} over {'TCP' if attempt.tcp else 'UDP'}"
                logger.debug("DNS %s %s at %s: %s", name, kind, way, _summary(response))
            if response is not None and not response.flags & dns.flags.TC:
                yield response, attempt

    def _exchange(self, query: Message, endpoint: Endpoint, attempt: Attempt) -> Message | None:
        end = time.time() + attempt.seconds
        kind = socket.SOCK_STREAM if attempt.tcp else socket.SOCK_DGRAM
        with socket.socket(dns.inet.af_for_address(endpoint.host), kind) as sock:
            if attempt.tcp:
                with self._threads.watching(sock):
                    sock.settimeout(attempt.seconds)
                    sock.connect(endpoint)
                    sock.setblocking(False)
                    return dns.query.tcp(query, endpoint.host, end - time.time(), sock=sock)
            sock.settimeout(TICK_SECONDS)
            sock.connect(endpoint)  # so the kernel drops what anyone else sends
            next_send = 0.0
            while time.time() < end:
                self._threads.check()
                if time.time() >= next_send:
                    sock.send(query.to_wire())
                    next_send = time.time() + RESEND_SECONDS
                with suppress(socket.timeout):
                    response = dns.message.from_wire(sock.recv(65535), raise_on_truncation=True)
                    if query.is_response(response):
                        return response
        return None

    def race(self, ask: Callable[[T], R], candidates: Sequence[T]) -> R:
        """Return the first answer. Each candidate has a head start, so one is usually enough."""
        deadline = time.monotonic() + RACE_SECONDS
        waiting = list(candidates)
        running: set[Future[R]] = set()
        failures: list[NoAnswer] = []
        while (waiting or running) and time.monotonic() < deadline:
            if waiting:
                running.add(self._threads.spawn(ask, waiting.pop(0)))
            finished, running = wait(running, HEAD_START_SECONDS, FIRST_COMPLETED)
            for future in finished:
                try:
                    return future.result()
                except NoAnswer as failure:
                    failures.append(failure)
        if waiting or running or not failures:
            failures.append(NoAnswer("no answer"))
        raise min(failures, key=lambda failure: failure.certainty)

    def resolve(self, name: Name, kind: str) -> Sequence[Any]:
        """The caching resolver's answer section. Names are absolute: `search` never applies."""

        def ask(endpoint: Endpoint) -> Sequence[Any]:
            for response, _ in self.responses(endpoint, name, kind, recursive=True):
                if is_definite(response):
                    return response.answer
            raise NoAnswer(f"the resolver gave no answer for {show(name)}")

        return self.race(ask, self._resolvers or self._memory.get("resolvers", _system_resolvers))

    def addresses(self, host: Name) -> list[str]:
        def look_up() -> list[str]:
            lookups = [self._threads.spawn(self.resolve, host, kind) for kind in ("A", "AAAA")]
            # Some resolvers fail on one family alone.
            usable = [lookup for lookup in lookups if not lookup.exception()] or lookups
            return [i.address for each in usable for i in rdata(each.result(), None, "A", "AAAA")]

        return self._memory.get(("addresses", host), look_up)


def _system_resolvers() -> Sequence[Endpoint]:
    try:
        return [Endpoint(str(address)) for address in dns.resolver.Resolver().nameservers]
    except (dns.exception.DNSException, ValueError):
        raise NoAnswer("this host has no resolver configured") from None


def _summary(response: Message | None) -> str:
    if response is None:
        return "no whole answer"
    code, flags = dns.rcode.to_text(response.rcode()), dns.flags.to_text(response.flags)
    return f"{code} [{flags}], {sum(map(len, response.answer))} in the answer"
