"""The DNS as a CA sees it: referrals and authoritative answers. Knows no key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, NamedTuple

import dns.flags
import dns.name
import dns.rcode
from dns.message import Message
from dns.name import Name

from ..errors import Misplaced
from ..names import ancestors, show
from ..settings import Endpoint, is_address
from ..threads import spawn
from .queries import (
    TCP_ONLY,
    UDP_FIRST,
    Attempt,
    Lame,
    NoAnswer,
    Resolver,
    is_definite,
    race,
    rdata,
    responses,
)

MAX_REFERRALS = 16
MAX_ALIASES = 10


class Server(NamedTuple):
    host: str
    port: int = 53
    glue: tuple[str, ...] = ()

    def __str__(self) -> str:
        return str(Endpoint(self.host, self.port))


FREENS_DOMAIN = dns.name.from_text("freens.ru")
FREENS_SERVERS = (Server("a.freens.ru"), Server("b.freens.ru"))


class Cut(NamedTuple):
    """A zone, and the servers that its parent delegates it to."""

    name: Name
    servers: tuple[Server, ...]
    parent: Name = dns.name.root


class Unreachable(NoAnswer):
    """None of a zone's servers gave an authoritative answer."""

    def __init__(self, cut: Cut, cause: NoAnswer) -> None:
        super().__init__(f"Cannot ask the name servers of {show(cut.name)}: {cause}.")
        self.cut = cut
        self.cause = cause
        # A top-level domain is never lame: whatever refused us sits in between.
        self.lame = isinstance(cause, Lame) and cut.parent != dns.name.root


class Authority:
    def __init__(self, resolvers: Sequence[Endpoint]) -> None:
        self.resolver = Resolver(resolvers)
        self._cuts: dict[Name, Cut] = {}
        self._unreachable: dict[Name, Unreachable] = {}
        self._last_to_answer: dict[Name, Server] = {}
        self._vetted: dict[tuple[Endpoint, Name], Sequence[Attempt]] = {}

    def walk(
        self, name: Name, kind: str, stop_at: Callable[[Cut], bool] = lambda cut: False
    ) -> tuple[Cut, Message | None]:
        """Follow referrals to an authoritative answer, or to a cut that `stop_at` accepts."""
        cut = self.known_cut(name) or self._top_level_cut(name)
        for _ in range(MAX_REFERRALS + 1):
            if stop_at(cut):
                return cut, None
            response = self.ask_any(cut, name, kind)
            below = _referral(response, cut.name, name)
            if below is None:
                return cut, response
            cut = self._cuts[below.name] = below
        raise Misplaced(
            f"{show(name)} is behind more than {MAX_REFERRALS} referrals.",
            "Shorten the chain of delegations.",
        )

    def known_cut(self, name: Name) -> Cut | None:
        return next((self._cuts[above] for above in ancestors(name) if above in self._cuts), None)

    def ask_any(self, cut: Cut, name: Name, kind: str) -> Message:
        def ask_one(server: Server) -> tuple[Server, Message]:
            return server, self.ask_server(server, cut.name, name, kind)

        if cut.name not in self._unreachable:
            favourite = self._last_to_answer.get(cut.name)
            servers = sorted(cut.servers, key=lambda server: server != favourite)
            try:
                self._last_to_answer[cut.name], response = race(ask_one, servers)
                return response
            except NoAnswer as cause:
                self._unreachable[cut.name] = Unreachable(cut, cause)
        raise self._unreachable[cut.name]

    def ask_server(self, server: Server, zone: Name, name: Name, kind: str) -> Message:
        """Ask a server at whichever of its addresses answers first."""
        return race(lambda at: self.ask(at, zone, name, kind), self.endpoints(server))

    def ask(self, endpoint: Endpoint, zone: Name, name: Name, kind: str) -> Message:
        """Get an authoritative answer or a referral from one address."""
        if (endpoint, zone) not in self._vetted:
            # A cache may sit behind any address. It must never learn that a challenge name is
            # missing, so each address first proves its authority on a harmless question.
            response, attempt = _authoritative(endpoint, zone, zone, "SOA", UDP_FIRST)
            self._vetted[endpoint, zone] = TCP_ONLY if attempt.tcp else UDP_FIRST
            if (name, kind) == (zone, "SOA"):
                return response
        return _authoritative(endpoint, zone, name, kind, self._vetted[endpoint, zone])[0]

    def endpoints(self, server: Server) -> list[Endpoint]:
        addresses = self._addresses(server)
        if not addresses:
            raise NoAnswer(f"{server.host} has no address")
        return [Endpoint(address, server.port) for address in addresses]

    def foreign(self, servers: Sequence[Server]) -> tuple[Server, ...]:
        """Those that neither are named under freens.ru nor share an address with one that is."""
        others = [s for s in servers if not dns.name.from_text(s.host).is_subdomain(FREENS_DOMAIN)]
        if not others:
            return ()
        found = {server: spawn(self._addresses, server) for server in (*others, *FREENS_SERVERS)}
        if all(found[server].exception() for server in others):
            found[others[0]].result()  # with no address at all there is no telling
        ours = {address for server in FREENS_SERVERS for address in found[server].result()}
        return tuple(
            s for s in others if found[s].exception() or ours.isdisjoint(found[s].result())
        )

    def _addresses(self, server: Server) -> Sequence[str]:
        if is_address(server.host):
            return [server.host]
        return server.glue or self.resolver.addresses(dns.name.from_text(server.host))

    def _top_level_cut(self, name: Name) -> Cut:
        top = name.split(2)[1]
        if top not in self._unreachable:
            try:
                hosts = rdata(self.resolver.lookup(top, "NS"), top, "NS")
                if not hosts:
                    raise NoAnswer("the resolver knows no such top-level domain")
                self._cuts[top] = Cut(top, tuple(Server(show(item.target)) for item in hosts))
                return self._cuts[top]
            except NoAnswer as cause:
                self._unreachable[top] = Unreachable(Cut(top, ()), cause)
        raise self._unreachable[top]


def extend_chain(chain: list[Name], target: Name) -> None:
    """Add a CNAME's target, unless it is unusable, closes a loop or passes the limit."""
    if target == dns.name.root:
        raise Misplaced(f"The CNAME at {show(chain[-1])} has no usable target.", "Correct it.")
    if target in chain:
        loop = " -> ".join(map(show, [*chain, target]))
        raise Misplaced(f"CNAME loop: {loop}.", "Remove one of these CNAME records.")
    if len(chain) > MAX_ALIASES:
        raise Misplaced(
            f"{show(chain[0])} starts a chain of more than {MAX_ALIASES} CNAME records.",
            "Point it straight at the last name.",
        )
    chain.append(target.canonicalize())


def _authoritative(
    endpoint: Endpoint, zone: Name, name: Name, kind: str, attempts: Sequence[Attempt]
) -> tuple[Message, Attempt]:
    failure = NoAnswer(f"no answer from {endpoint}")
    for response, attempt in responses(endpoint, name, kind, attempts):
        from_cache = response.flags & dns.flags.RA
        # Some routers mark every answer authoritative, but no top-level domain offers recursion.
        authoritative = response.flags & dns.flags.AA and not (from_cache and len(zone) == 2)
        if is_definite(response) and (authoritative or _referral(response, zone, name)):
            return response, attempt
        if from_cache:
            failure = NoAnswer(f"a cache answers in place of {endpoint}")
        else:
            code = dns.rcode.to_text(response.rcode())
            failure = Lame(f"{endpoint} answers without authority ({code})")
    raise failure


def _referral(response: Message, zone: Name, name: Name) -> Cut | None:
    if response.flags & dns.flags.AA:
        return None
    for child in ancestors(name):
        if child == zone:
            break
        hosts = sorted(item.target for item in rdata(response.authority, child, "NS"))
        if hosts:
            return Cut(child, tuple(_with_glue(host, response, zone) for host in hosts), zone)
    return None


def _with_glue(host: Name, response: Message, zone: Name) -> Server:
    # A zone speaks only for the names inside it.
    glue = rdata(response.additional, host, "A", "AAAA") if host.is_subdomain(zone) else []
    return Server(show(host.canonicalize()), glue=tuple(item.address for item in glue))
