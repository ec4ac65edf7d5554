"""The DNS as a CA sees it: referrals from the root, and authoritative answers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Callable

import dns.flags
import dns.name
import dns.rcode
from dns.message import Message
from dns.name import Name

from ..memory import Memory
from ..names import ancestors, is_challenge_name, show
from ..run import Run
from ..settings import Endpoint, is_address
from ..threads import Threads
from .facts import FREENS_SERVERS, ROOT, Cut, Route, Server, Signing, Walk
from .queries import (
    TCP_ONLY,
    UDP_FIRST,
    Attempt,
    Intercepted,
    Lame,
    NoAddress,
    NoAnswer,
    Queries,
    is_definite,
    rdata,
)

MAX_REFERRALS = 16

Addresses = Callable[[Name], Sequence[str]]


class Authority:
    def __init__(self, resolvers: Sequence[Endpoint], threads: Threads) -> None:
        self._threads = threads
        self._memory = Memory()
        self._queries = Queries(resolvers, threads, self._memory)
        self.resolve = self._queries.resolve

    def walk(self, name: Name, kind: str, run: Run) -> Walk:
        """Follow referrals to an authoritative answer. Only the referrals outlast the run."""
        return self._memory.get(
            ("walk", name, kind), lambda: self._walk(name, kind, self._addresses), run, fresh=True
        )

    def route(self, zone: Name, run: Run) -> Route:
        return self._memory.get(("route", zone), lambda: self._route(zone, run), run, fresh=True)

    def signing(self, cut: Cut, run: Run) -> Signing:
        def ask() -> Signing:
            above = self._ask_cut(cut.parent or ROOT, cut.name, "DS", self._addresses)
            ds = above.found("DS")
            keys = self._ask_cut(cut, cut.name, "DNSKEY", self._addresses) if ds else None
            return Signing(cut, ds, keys, above.trouble)

        return self._memory.get(("signing", cut.name), ask, run, fresh=True)

    def top(self, name: Name) -> Walk:
        """The way to a name's top-level domain, which has a response only if there is none."""
        top = name.split(2)[1]

        def hosts_of(zone: Name) -> tuple[Server, ...]:
            if not (hosts := rdata(self.resolve(zone, "NS"), zone, "NS")):
                raise NoAnswer(f"the resolver knows no name servers for {zone}")
            return tuple(Server(show(item.target)) for item in hosts)

        def from_the_root() -> Walk:
            root = ROOT._replace(servers=hosts_of(ROOT.name))
            answer = self._ask_cut(root, top, "NS", self._queries.addresses)
            if answer.trouble:
                raise answer.trouble
            if cut := _referral(answer.response, root, top):
                return Walk(top, cut)
            if not answer.denied:  # the root's server is the top-level domain's too
                return Walk(top, Cut(top, hosts_of(top), root))
            return answer

        def from_the_resolver() -> Walk:  # some know nothing of the root, as others of `com.`
            return Walk(top, Cut(top, hosts_of(top), ROOT))

        def find() -> Walk:
            try:
                return self._queries.race(lambda way: way(), [from_the_root, from_the_resolver])
            except NoAnswer as trouble:
                return Walk(top, Cut(top, (), ROOT), trouble=trouble)

        return self._memory.get(("top", top), find)

    def ask_server(
        self, server: Server, zone: Name, name: Name, kind: str, addresses: Addresses | None = None
    ) -> Message:
        """Ask a server at whichever of its addresses answers first."""
        endpoints = self.endpoints(server, addresses)
        return self._queries.race(lambda at: self.ask(at, zone, name, kind), endpoints)

    def ask(
        self, endpoint: Endpoint, zone: Name, name: Name, kind: str, *, wary: bool = False
    ) -> Message:
        """Get an authoritative answer or a referral from one address.

        Some routers mark every answer authoritative. Where one may be in the way, be `wary`:
        then no answer counts that offers recursion, as a registry's never does.
        """
        wary |= len(zone) <= 2
        key = ("vetted", endpoint, zone, wary)

        def vet(subject: Name, *, wary: bool) -> Message:
            response, attempt = self._authoritative(endpoint, zone, subject, "SOA", UDP_FIRST, wary)
            self._memory.note(key, TCP_ONLY if attempt.tcp else UDP_FIRST)
            self._memory.note(("alive", zone), True)
            return response

        if zone != ROOT.name and not self._memory.recall(key):
            # A cache may sit behind any address. It must never learn that a challenge name is
            # missing, so each address first proves its authority on a harmless question.
            if kind == "SOA" and not any(map(is_challenge_name, ancestors(name))):
                with suppress(Intercepted):  # this one will do, if no recursion is on offer
                    return vet(name, wary=True)
            vet(zone, wary=wary)
        attempts = self._memory.recall(key) or UDP_FIRST
        return self._authoritative(endpoint, zone, name, kind, attempts, wary)[0]

    def endpoints(self, server: Server, addresses: Addresses | None = None) -> list[Endpoint]:
        if is_address(server.host):
            return [Endpoint(server.host, server.port)]
        found = server.glue or (addresses or self._addresses)(dns.name.from_text(server.host))
        if not found:
            raise NoAnswer(f"the resolver has no address for {server.host}")
        return [Endpoint(address, server.port) for address in found]

    def _walk(self, name: Name, kind: str, addresses: Addresses) -> Walk:
        known = (self._memory.recall(("cut", above)) for above in ancestors(name))
        cut: Cut | None = next(filter(None, known), None)
        if cut is None:
            top = self.top(name)
            if top.trouble or top.response:
                return top._replace(name=name)
            cut = top.cut
        for _ in range(MAX_REFERRALS + 1):
            walk = self._ask_cut(cut, name, kind, addresses)
            if not (below := _referral(walk.response, cut, name)):
                return walk
            cut = below
            self._memory.note(("cut", cut.name), cut)
        return Walk(name, cut, trouble=Lame(f"it is behind more than {MAX_REFERRALS} referrals"))

    def _ask_cut(self, cut: Cut, name: Name, kind: str, addresses: Addresses) -> Walk:
        def ask_one(server: Server) -> tuple[Server, Message]:
            return server, self.ask_server(server, cut.name, name, kind, addresses)

        key = (cut.name, cut.servers, addresses)
        if trouble := self._memory.recall(("silent", *key)):
            return Walk(name, cut, trouble=trouble)
        favourite = self._memory.recall(("favourite", cut.name))
        try:
            servers = sorted(cut.servers, key=lambda server: server != favourite)
            favourite, response = self._queries.race(ask_one, servers)
        except NoAnswer as failure:
            # Or each of a hundred names would sit through the timeouts. But servers that drop
            # one type of question may well answer the next.
            is_dead = kind == "SOA" or not self._memory.recall(("alive", cut.name))
            if is_dead and not isinstance(failure, Lame):
                self._memory.note(("silent", *key), failure)
            return Walk(name, cut, trouble=failure)
        self._memory.note(("favourite", cut.name), favourite)
        return Walk(name, cut, response)

    def _authoritative(
        self,
        endpoint: Endpoint,
        zone: Name,
        name: Name,
        kind: str,
        attempts: Sequence[Attempt],
        wary: bool,
    ) -> tuple[Message, Attempt]:
        failure = NoAnswer(f"no answer from {endpoint}")
        cut = Cut(zone, ())
        for response, attempt in self._queries.responses(endpoint, name, kind, attempts):
            from_cache = response.flags & dns.flags.RA
            counts = response.flags & dns.flags.AA or _referral(response, cut, name)
            if is_definite(response) and counts and not (from_cache and wary):
                return response, attempt
            if from_cache:
                failure = Intercepted(f"a cache answers in place of {endpoint}")
            else:
                code = dns.rcode.to_text(response.rcode())
                failure = Lame(f"{endpoint} answers without authority ({code})")
        raise failure

    def _addresses(self, host: Name) -> Sequence[str]:
        """A resolver may fail or filter, so "no such server" takes the word of its own zone."""

        def walk_to_it() -> Sequence[str]:
            for kind in ("A", "AAAA"):
                walk = self._walk(host, kind, self._queries.addresses)
                if found := walk.found(kind):
                    return [item.address for item in found]
                if (walk.trouble and not walk.broken) or walk.found("CNAME"):
                    raise NoAnswer(f"no address can be found for {show(host)}")
            raise NoAddress(f"{show(host)} has no address")

        try:
            if addresses := self._queries.addresses(host):
                return addresses
        except NoAnswer:
            pass
        return self._memory.get(("walked", host), walk_to_it)

    def _route(self, zone: Name, run: Run) -> Route:
        walk = self.walk(zone, "SOA", run)
        if walk.cut.is_top:
            return Route(walk)
        try:
            foreign = self._foreign(walk.cut.servers)
        except NoAnswer as failure:
            return Route(walk if walk.trouble else Walk(zone, ROOT, trouble=failure))
        ours = tuple(server for server in walk.cut.servers if server not in foreign)
        if foreign and ours:  # the answer may have been the other provider's
            asked = self._ask_cut(walk.cut._replace(servers=ours), zone, "SOA", self._addresses)
            walk = asked._replace(cut=walk.cut)
        return Route(walk, foreign)

    def _foreign(self, servers: Sequence[Server]) -> tuple[Server, ...]:
        """Those that neither are named under freens.ru nor share an address with one that is."""
        others = [server for server in servers if not server.has_freens_name]
        if not others:
            return ()
        found = {s: self._threads.spawn(self.endpoints, s) for s in (*others, *FREENS_SERVERS)}
        errors = {server: found[server].exception() for server in others}
        if all(error and not isinstance(error, NoAddress) for error in errors.values()):
            found[others[0]].result()  # with no address at all there is no telling
        ours = {endpoint for server in FREENS_SERVERS for endpoint in found[server].result()}
        return tuple(s for s in others if errors[s] or ours.isdisjoint(found[s].result()))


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
