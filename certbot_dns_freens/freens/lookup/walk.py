"""The DNS as a CA sees it: referrals from the root, and authoritative answers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Callable

import dns.flags
import dns.name
import dns.rcode
from dns.message import Message
from dns.name import Name

from ..cache import Cache
from ..context import Context, results
from ..errors import FreensError
from ..names import Endpoint, ancestors, is_address, is_challenge_name, show
from .facts import (
    FREENS_SERVERS,
    ROOT,
    Cut,
    Intercepted,
    Lame,
    NoAddress,
    NoAnswer,
    ResolverFailed,
    Route,
    Server,
    Signing,
    Walk,
    rdata,
)
from .queries import TCP_ONLY, UDP_FIRST, Attempt, Resolver, is_definite, race, responses

MAX_REFERRALS = 16
PARALLEL_SERVERS = 8

FindAddresses = Callable[[Context, Name], Sequence[str]]


class DnsClient:
    def __init__(self, resolvers: Sequence[Endpoint]) -> None:
        self._cache = Cache()
        self._resolver = Resolver(resolvers, self._cache)

    def resolve(self, ctx: Context, name: Name, kind: str) -> Sequence[Any]:
        """Ask the caching resolver, which will remember the answer."""
        return self._resolver.resolve(ctx, name, kind)

    def walk(self, ctx: Context, name: Name, kind: str) -> Walk:
        """Follow referrals to an authoritative answer. Only the referrals outlast the phase."""

        def walk() -> Walk:
            return self._walk(ctx, name, kind, self._addresses)

        return self._cache.get(ctx, ("walk", name, kind), walk, ctx.started)

    def ask_zone(self, ctx: Context, cut: Cut, name: Name, kind: str) -> Walk:
        """The first answer from any of these servers."""

        def ask() -> Walk:
            return self._ask_cut(ctx, cut, name, kind, self._addresses)

        return self._cache.get(ctx, ("asked", cut, name, kind), ask, ctx.started)

    def route(self, ctx: Context, zone: Name) -> Route:
        return self._cache.get(ctx, ("route", zone), lambda: self._route(ctx, zone), ctx.started)

    def signing(self, ctx: Context, cut: Cut) -> Signing:
        def ask() -> Signing:
            above = self._ask_cut(ctx, cut.parent or ROOT, cut.name, "DS", self._addresses)
            ds = above.found("DS")
            keys = self._ask_cut(ctx, cut, cut.name, "DNSKEY", self._addresses) if ds else None
            return Signing(cut, ds, keys, above.trouble)

        return self._cache.get(ctx, ("signing", cut.name), ask, ctx.started)

    def top(self, ctx: Context, name: Name) -> Walk:
        """The way to a name's top-level domain, which has a response only if there is none."""
        top = name.split(2)[1]

        def find() -> Walk:
            # Some resolvers know nothing of the root, and others nothing of `com.`.
            ways = [self._top_from_the_root, self._top_from_the_resolver]
            try:
                return race(ctx, lambda ctx, way: way(ctx, top), ways)
            except NoAnswer as trouble:
                return Walk(top, Cut(top, (), ROOT), trouble=trouble)

        return self._cache.get(ctx, ("top", top), find)

    def ask_server(
        self,
        ctx: Context,
        server: Server,
        zone: Name,
        name: Name,
        kind: str,
        find_addresses: FindAddresses | None = None,
    ) -> Message:
        """Ask a server at whichever of its addresses answers first."""
        endpoints = self.endpoints(ctx, server, find_addresses)
        return race(ctx, lambda ctx, at: self.ask(ctx, at, zone, name, kind), endpoints)

    def ask(
        self,
        ctx: Context,
        endpoint: Endpoint,
        zone: Name,
        name: Name,
        kind: str,
        *,
        distrust_recursion: bool = False,
    ) -> Message:
        """Get an authoritative answer or a referral from one address.

        Some routers mark every answer authoritative. Where one may be in the way, set
        `distrust_recursion`: then no answer counts that offers recursion.
        """
        if len(zone) <= 2:  # a registry's servers never offer it
            distrust_recursion = True
        key = ("vetted", endpoint, zone, distrust_recursion)

        def vet(subject: Name, distrust: bool) -> Message:
            response, attempt = _authoritative(
                ctx, endpoint, zone, subject, "SOA", UDP_FIRST, distrust
            )
            self._cache.put(key, TCP_ONLY if attempt.tcp else UDP_FIRST)
            self._cache.put(("alive", zone), True)
            return response

        attempts = self._cache.peek(key)
        if not attempts and zone != ROOT.name:
            # A cache may sit behind any address. It must never learn that a challenge name is
            # missing, so each address first proves its authority on a harmless question.
            if kind == "SOA" and not any(map(is_challenge_name, ancestors(name))):
                with suppress(Intercepted):  # this one will do, if no recursion is on offer
                    return vet(name, distrust=True)
            vet(zone, distrust_recursion)
            attempts = self._cache.peek(key)
        response, _ = _authoritative(
            ctx, endpoint, zone, name, kind, attempts or UDP_FIRST, distrust_recursion
        )
        return response

    def endpoints(
        self, ctx: Context, server: Server, find_addresses: FindAddresses | None = None
    ) -> list[Endpoint]:
        if is_address(server.host):
            return [Endpoint(server.host, server.port)]
        find_addresses = find_addresses or self._addresses
        addresses = server.glue or find_addresses(ctx, dns.name.from_text(server.host))
        if not addresses:
            raise ResolverFailed(f"the resolver has no address for {server.host}")
        return [Endpoint(address, server.port) for address in addresses]

    def _top_from_the_root(self, ctx: Context, top: Name) -> Walk:
        root = ROOT._replace(servers=self._resolve_servers(ctx, ROOT.name))
        answer = self._ask_cut(ctx, root, top, "NS", self._resolver.addresses)
        if answer.trouble:
            raise answer.trouble
        if cut := _referral(answer.response, root, top):
            return Walk(top, cut)
        if answer.denied:
            return answer
        # The root's server is the top-level domain's too.
        return Walk(top, Cut(top, self._resolve_servers(ctx, top), root))

    def _top_from_the_resolver(self, ctx: Context, top: Name) -> Walk:
        return Walk(top, Cut(top, self._resolve_servers(ctx, top), ROOT))

    def _resolve_servers(self, ctx: Context, zone: Name) -> tuple[Server, ...]:
        records = rdata(self.resolve(ctx, zone, "NS"), zone, "NS")
        if not records:
            raise ResolverFailed(f"the resolver knows no name servers for {zone}")
        return tuple(Server(show(record.target)) for record in records)

    def _walk(self, ctx: Context, name: Name, kind: str, find_addresses: FindAddresses) -> Walk:
        cut = self._closest_known_cut(name)
        if cut is None:
            top = self.top(ctx, name)
            if top.trouble or top.response:
                return top._replace(name=name)
            cut = top.cut
        for _ in range(MAX_REFERRALS + 1):
            walk = self._ask_cut(ctx, cut, name, kind, find_addresses)
            child = _referral(walk.response, cut, name)
            if child is None:
                return walk
            cut = child
            self._cache.put(("cut", cut.name), cut)
        return Walk(name, cut, trouble=Lame(f"it is behind more than {MAX_REFERRALS} referrals"))

    def _closest_known_cut(self, name: Name) -> Cut | None:
        for above in ancestors(name):
            cut: Cut | None = self._cache.peek(("cut", above))
            if cut:
                return cut
        return None

    def _ask_cut(
        self, ctx: Context, cut: Cut, name: Name, kind: str, find_addresses: FindAddresses
    ) -> Walk:
        def ask_one(ctx: Context, server: Server) -> tuple[Server, Message]:
            return server, self.ask_server(ctx, server, cut.name, name, kind, find_addresses)

        silence_key = ("silent", cut.name, cut.servers, find_addresses)
        if trouble := self._cache.peek(silence_key):
            return Walk(name, cut, trouble=trouble)
        favourite = self._cache.peek(("favourite", cut.name))
        try:
            servers = sorted(cut.servers, key=lambda server: server != favourite)
            favourite, response = race(ctx, ask_one, servers)
        except NoAnswer as failure:
            # Or each of a hundred names would sit through the timeouts. But servers that drop
            # one type of question may well answer the next.
            is_dead = kind == "SOA" or not self._cache.peek(("alive", cut.name))
            if is_dead and not isinstance(failure, Lame):
                self._cache.put(silence_key, failure)
            return Walk(name, cut, trouble=failure)
        self._cache.put(("favourite", cut.name), favourite)
        return Walk(name, cut, response)

    def _addresses(self, ctx: Context, host: Name) -> Sequence[str]:
        """A resolver may fail or filter, so "no such server" takes the word of its own zone."""

        def walk_to_it() -> Sequence[str]:
            for kind in ("A", "AAAA"):
                walk = self._walk(ctx, host, kind, self._resolver.addresses)
                if found := walk.found(kind):
                    return [item.address for item in found]
                if (walk.trouble and not walk.broken) or walk.found("CNAME"):
                    raise NoAnswer(f"no address can be found for {show(host)}")
            raise NoAddress(f"{show(host)} has no address")

        with suppress(NoAnswer):
            if addresses := self._resolver.addresses(ctx, host):
                return addresses
        return self._cache.get(ctx, ("walked", host), walk_to_it)

    def _route(self, ctx: Context, zone: Name) -> Route:
        walk = self.walk(ctx, zone, "SOA")
        if walk.cut.is_top:
            return Route(walk)
        try:
            foreign = self._foreign(ctx, walk.cut.servers)
        except NoAnswer as failure:
            return Route(walk if walk.trouble else Walk(zone, ROOT, trouble=failure))
        ours = tuple(server for server in walk.cut.servers if server not in foreign)
        if foreign and ours:  # the answer may have been the other provider's
            our_part = walk.cut._replace(servers=ours)
            walk = self._ask_cut(ctx, our_part, zone, "SOA", self._addresses)._replace(cut=walk.cut)
        return Route(walk, foreign)

    def _foreign(self, ctx: Context, servers: Sequence[Server]) -> tuple[Server, ...]:
        """Those that neither are named under freens.ru nor share an address with one that is."""
        others = [server for server in servers if not server.has_freens_name]
        if not others:
            return ()
        found = ctx.map(
            lambda server: self.endpoints(ctx, server), [*others, *FREENS_SERVERS], PARALLEL_SERVERS
        )
        theirs = {server: found.pop(server) for server in others}
        if not any(isinstance(outcome, (list, NoAddress)) for outcome in theirs.values()):
            results(theirs)  # with no address at all there is no telling, so raise the first error
        ours = {endpoint for endpoints in results(found).values() for endpoint in endpoints}
        return tuple(
            server
            for server, endpoints in theirs.items()
            if isinstance(endpoints, FreensError) or ours.isdisjoint(endpoints)
        )


def _authoritative(
    ctx: Context,
    endpoint: Endpoint,
    zone: Name,
    name: Name,
    kind: str,
    attempts: Sequence[Attempt],
    distrust_recursion: bool,
) -> tuple[Message, Attempt]:
    failure: NoAnswer | None = None
    for response, attempt in responses(ctx, endpoint, name, kind, attempts):
        offers_recursion = response.flags & dns.flags.RA
        has_authority = response.flags & dns.flags.AA or _referral(response, Cut(zone, ()), name)
        is_trusted = not (offers_recursion and distrust_recursion)
        if is_definite(response) and has_authority and is_trusted:
            return response, attempt
        if offers_recursion:
            failure = Intercepted(f"a cache answers in place of {endpoint}")
        else:
            code = dns.rcode.to_text(response.rcode())
            failure = Lame(f"{endpoint} answers without authority ({code})")
    raise failure or NoAnswer(f"no answer from {endpoint}")


def _referral(response: Message | None, cut: Cut, name: Name) -> Cut | None:
    if response is None or response.flags & dns.flags.AA:
        return None
    for child in ancestors(name):
        if child == cut.name:
            break
        if hosts := sorted(item.target for item in rdata(response.authority, child, "NS")):
            return Cut(child, tuple(_with_glue(host, response, cut.name) for host in hosts), cut)
    return None


def _with_glue(host: Name, response: Message, zone: Name) -> Server:
    # A zone speaks only for the names inside it.
    glue = rdata(response.additional, host, "A", "AAAA") if host.is_subdomain(zone) else []
    return Server(show(host.canonicalize()), glue=tuple(item.address for item in glue))
