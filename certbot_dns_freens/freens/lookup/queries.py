"""Single DNS questions, and the little that the local resolver is trusted with."""

from __future__ import annotations

import concurrent.futures
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Callable, NamedTuple, TypeVar

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.resolver
from dns.message import Message
from dns.name import Name

from ..cache import Cache
from ..context import TICK_SECONDS, Context
from ..errors import DeadlineExceeded, FreensError
from ..names import Endpoint, show
from .facts import NoAnswer, ResolverFailed, rdata

logger = logging.getLogger(__name__)

HEAD_START_SECONDS = 0.25
RACE_SECONDS = 7
RESEND_SECONDS = 0.6
MAX_MESSAGE_BYTES = 65535

T = TypeVar("T")
R = TypeVar("R")


class Attempt(NamedTuple):
    tcp: bool
    seconds: float


UDP_FIRST = (Attempt(False, 1), Attempt(True, 2), Attempt(False, 2))
TCP_ONLY = (Attempt(True, 2), Attempt(True, 3))


class Resolver:
    """The caching resolver. Names are absolute, so `search` never applies."""

    def __init__(self, endpoints: Sequence[Endpoint], cache: Cache) -> None:
        self._endpoints = endpoints
        self._cache = cache

    def resolve(self, ctx: Context, name: Name, kind: str) -> Sequence[Any]:
        """Returns the answer section."""

        def ask(ctx: Context, endpoint: Endpoint) -> Sequence[Any]:
            for response, _ in responses(ctx, endpoint, name, kind, recursive=True):
                if is_definite(response):
                    return response.answer
            raise ResolverFailed(f"the resolver gave no answer for {show(name)}")

        endpoints = self._endpoints or self._cache.get(ctx, "resolvers", _system_resolvers)
        return race(ctx, ask, endpoints)

    def addresses(self, ctx: Context, host: Name) -> list[str]:
        def look_up() -> list[str]:
            answers = ctx.map(lambda kind: self.resolve(ctx, host, kind), ["A", "AAAA"], width=2)
            errors = [answer for answer in answers.values() if isinstance(answer, FreensError)]
            if len(errors) == len(answers):  # some resolvers fail on one family alone
                raise errors[0]
            found = []
            for kind, answer in answers.items():
                if not isinstance(answer, FreensError):
                    found += [item.address for item in rdata(answer, None, kind)]
            return found

        return self._cache.get(ctx, ("addresses", host), look_up)


def race(ctx: Context, ask: Callable[[Context, T], R], candidates: Sequence[T]) -> R:
    """Return the first answer. Each candidate has a head start, so one is usually enough."""
    failures: list[NoAnswer] = []
    waiting = list(candidates)
    running: set[concurrent.futures.Future[R]] = set()
    with ctx.child(RACE_SECONDS) as racing, suppress(DeadlineExceeded):
        if len(waiting) == 1:
            return ask(racing, waiting[0])
        while waiting or running:
            racing.check()
            if waiting:
                running.add(racing.spawn(ask, racing, waiting.pop(0)))
            finished, running = concurrent.futures.wait(
                running, HEAD_START_SECONDS, concurrent.futures.FIRST_COMPLETED
            )
            for future in finished:
                try:
                    return future.result()
                except NoAnswer as failure:
                    failures.append(failure)
    ctx.check()
    if not failures or len(failures) < len(candidates):
        failures.append(NoAnswer("no answer"))
    raise min(failures, key=lambda failure: failure.certainty)


def responses(
    ctx: Context,
    endpoint: Endpoint,
    name: Name,
    kind: str,
    attempts: Sequence[Attempt] = UDP_FIRST,
    *,
    recursive: bool = False,
) -> Iterator[tuple[Message, Attempt]]:
    """Yield a whole response for each attempt that gets one."""
    wants_signatures = kind == "DNSKEY"
    query = dns.message.make_query(
        name, kind, use_edns=0, payload=1232, want_dnssec=wants_signatures
    )
    if not recursive:
        query.flags &= ~dns.flags.RD
    for attempt in attempts:
        exchange = _over_tcp if attempt.tcp else _over_udp
        response = None
        with suppress(dns.exception.DNSException, OSError, EOFError, ValueError):
            response = exchange(ctx, query, endpoint, time.monotonic() + attempt.seconds)
        if logger.isEnabledFor(logging.DEBUG):
            way = f"{endpoint} over {'TCP' if attempt.tcp else 'UDP'}"
            logger.debug("DNS %s %s at %s: %s", name, kind, way, _summary(response))
        if response is not None and not response.flags & dns.flags.TC:
            yield response, attempt


def is_definite(response: Message) -> bool:
    return response.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)


# dnspython's own exchanges can be neither stopped nor made to send again.
def _over_udp(ctx: Context, query: Message, endpoint: Endpoint, end: float) -> Message | None:
    with _socket(endpoint, socket.SOCK_DGRAM) as sock:
        sock.connect(endpoint)  # so the kernel drops what anyone else sends
        sock.settimeout(TICK_SECONDS)
        next_send = 0.0
        while time.monotonic() < end:
            ctx.check()
            if time.monotonic() >= next_send:
                sock.send(query.to_wire())
                next_send = time.monotonic() + RESEND_SECONDS
            with suppress(socket.timeout):
                wire = sock.recv(MAX_MESSAGE_BYTES)
                response = dns.message.from_wire(wire, raise_on_truncation=True)
                if query.is_response(response):
                    return response
    return None


def _over_tcp(ctx: Context, query: Message, endpoint: Endpoint, end: float) -> Message | None:
    wire = query.to_wire()
    unsent = len(wire).to_bytes(2, "big") + wire
    received = b""
    with _socket(endpoint, socket.SOCK_STREAM) as sock:
        sock.setblocking(False)
        sock.connect_ex(endpoint)  # the first send waits for it, and reports its failure
        sock.settimeout(TICK_SECONDS)
        while time.monotonic() < end:
            ctx.check()
            with suppress(socket.timeout):
                if unsent:
                    unsent = unsent[sock.send(unsent) :]
                    continue
                chunk = sock.recv(MAX_MESSAGE_BYTES)
                if not chunk:
                    return None
                received += chunk
            size = int.from_bytes(received[:2], "big")
            if len(received) >= 2 + size:
                response = dns.message.from_wire(received[2 : 2 + size])
                return response if query.is_response(response) else None
    return None


def _socket(endpoint: Endpoint, kind: socket.SocketKind) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET, kind)


def _system_resolvers() -> Sequence[Endpoint]:
    try:
        return [Endpoint(str(address)) for address in dns.resolver.Resolver().nameservers]
    except (dns.exception.DNSException, ValueError):
        raise ResolverFailed("this host has no resolver configured") from None


def _summary(response: Message | None) -> str:
    if response is None:
        return "no whole answer"
    code = dns.rcode.to_text(response.rcode())
    flags = dns.flags.to_text(response.flags)
    return f"{code} [{flags}], {sum(map(len, response.answer))} in the answer"
