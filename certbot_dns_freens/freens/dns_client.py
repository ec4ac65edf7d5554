"""The DNS as a CA sees it: referrals from the root, and authoritative answers."""

from __future__ import annotations

import concurrent.futures
import secrets
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Callable, TypeVar

import dns.exception
import dns.flags
import dns.name
import dns.rcode
import dns.resolver
from dns.message import Message
from dns.name import Name

from .deadline import Deadline
from .dns_facts import (
    FREENS_SERVERS,
    ROOT,
    Intercepted,
    Lame,
    Lookup,
    NoAddress,
    NoAnswer,
    ResolverFailed,
    Route,
    Server,
    Signing,
    ZoneCut,
    rdata,
)
from .dns_query import TCP_ONLY, UDP_FIRST, Attempt, is_definite, responses
from .errors import FreensError
from .names import Endpoint, ancestors, below, is_address, is_challenge_name, show
from .settings import Settings
from .threads import THREAD_NAME, Memo, results, run_each, submit

MAX_REFERRALS = 16
PARALLEL_SERVERS = 8
HEAD_START_SECONDS = 0.25
RACE_SECONDS = 7
MAX_THREADS = 1024  # in effect no limit: jobs wait for other jobs, so none may have to queue

T = TypeVar("T")
R = TypeVar("R")
FindAddresses = Callable[[Name], Sequence[str]]


class DnsClient:
    """Asks the DNS for one call, and remembers the answers for that long."""

    def __init__(self, settings: Settings, deadline: Deadline) -> None:
        self.deadline = deadline.child()
        self._resolvers = settings.resolvers
        self._nameservers = tuple(Server(*endpoint) for endpoint in settings.nameservers)
        self._pool = ThreadPoolExecutor(MAX_THREADS, THREAD_NAME)
        self._memo = Memo()
        self._cuts: dict[Name, ZoneCut] = {}
        self._fastest: dict[Name, Server] = {}  # by zone
        self._silent: dict[Hashable, NoAnswer] = {}
        self._live_zones: set[Name] = set()
        self._verified: dict[Hashable, Sequence[Attempt]] = {}  # how each address is best asked

    def close(self) -> None:
        """Stop the questions that are still open, and wait for their threads."""
        self.deadline.cancel()
        self._pool.shutdown()

    def start(self, action: Callable[..., R], *arguments: object) -> Future[R]:
        """Run `action` in the background."""
        return submit(self._pool, action, *arguments)

    def resolve(self, name: Name, kind: str) -> Sequence[Any]:
        """Return the answer section from the caching resolver, which will remember it."""

        def ask(endpoint: Endpoint) -> Sequence[Any]:
            for response, _ in responses(self.deadline, endpoint, name, kind, recursive=True):
                if is_definite(response):
                    return response.answer
            raise ResolverFailed(f"the resolver gave no answer for {show(name)}")

        return self._race(ask, self._resolvers or self._memo.get("resolvers", _system_resolvers))

    def lookup(self, name: Name, kind: str) -> Lookup:
        """Follow referrals to an authoritative answer."""
        return self._memo.get(("walk", name, kind), lambda: self._walk(name, kind, self._addresses))

    def route(self, zone: Name) -> Route | None:
        """Find out which servers a zone is delegated to, and whether they are FreeNS's.

        Returns None if the nameservers setting stands in for the delegation.
        """
        if self._nameservers:
            return None
        return self._memo.get(("route", zone), lambda: self._route(zone))

    def servers(self, zone: Name) -> tuple[Server, ...]:
        """Return the servers on which to wait for a zone's records."""
        route = self.route(zone)
        return route.servers if route else self._nameservers

    def is_wildcard_cname(self, name: Name, target: Name) -> bool:
        """Tell whether a name's CNAME comes from a wildcard, by asking for a random sibling."""
        sibling = below(name.parent(), f"x{secrets.token_hex(6)}")
        lookup = self.lookup(sibling, "CNAME")
        aliases = lookup.found("CNAME")
        if lookup.error:
            aliases = rdata(self.resolve(sibling, "CNAME"), sibling, "CNAME")
        return any(alias.target == target for alias in aliases)

    def signing(self, cut: ZoneCut) -> Signing:
        """Fetch a zone's DS records, and its keys if there are any."""

        def ask() -> Signing:
            above = self._ask_cut(cut.parent or ROOT, cut.name, "DS", self._addresses)
            ds = above.found("DS")
            keys = self._ask_cut(cut, cut.name, "DNSKEY", self._addresses) if ds else None
            return Signing(cut, ds, keys, above.error)

        return self._memo.get(("signing", cut.name), ask)

    def top_level_domain(self, name: Name) -> Lookup:
        """Find the servers of a name's TLD. The walk has a response only if it does not exist."""
        top = name.split(2)[1]

        def find() -> Lookup:
            # Some resolvers know nothing of the root, and others nothing of `com.`.
            ways = [self._top_from_the_root, self._top_from_the_resolver]
            try:
                return self._race(lambda way: way(top), ways)
            except NoAnswer as error:
                return Lookup(top, ZoneCut(top, (), ROOT), error=error)

        return self._memo.get(("top", top), find)

    def endpoints(self, server: Server, find: FindAddresses | None = None) -> list[Endpoint]:
        """Return every address of a name server."""
        if is_address(server.host):
            return [Endpoint(server.host, server.port)]
        addresses = server.glue or (find or self._addresses)(dns.name.from_text(server.host))
        if not addresses:
            raise ResolverFailed(f"the resolver has no address for {server.host}")
        return [Endpoint(address, server.port) for address in addresses]

    def ask_server(
        self, server: Server, zone: Name, name: Name, kind: str, find: FindAddresses | None = None
    ) -> Message:
        """Ask a server at whichever of its addresses answers first."""
        endpoints = self.endpoints(server, find)
        return self._race(lambda endpoint: self.ask(endpoint, zone, name, kind), endpoints)

    def ask(
        self, endpoint: Endpoint, zone: Name, name: Name, kind: str, *, strict: bool = False
    ) -> Message:
        """Get an authoritative answer or a referral from one address.

        Some routers mark every answer authoritative. Where one may be in the way, set `strict`:
        then no answer counts that offers recursion.
        """
        strict = strict or len(zone) <= 2  # a registry's servers never offer it
        key = (endpoint, zone, strict)

        def verify(subject: Name, is_strict: bool) -> Message:
            response, attempt = self._exchange(endpoint, zone, subject, "SOA", UDP_FIRST, is_strict)
            self._verified[key] = TCP_ONLY if attempt.tcp else UDP_FIRST
            self._live_zones.add(zone)
            return response

        if key not in self._verified and zone != ROOT.name:
            # A cache may sit behind any address. It must never learn that a challenge name is
            # missing, so each address first proves its authority on a harmless question.
            if kind == "SOA" and not any(map(is_challenge_name, ancestors(name))):
                with suppress(Intercepted):  # this one will do, if no recursion is on offer
                    return verify(name, is_strict=True)
            verify(zone, strict)
        attempts = self._verified.get(key, UDP_FIRST)
        return self._exchange(endpoint, zone, name, kind, attempts, strict)[0]

    def _exchange(
        self,
        endpoint: Endpoint,
        zone: Name,
        name: Name,
        kind: str,
        attempts: Sequence[Attempt],
        strict: bool,
    ) -> tuple[Message, Attempt]:
        error = NoAnswer(f"no answer from {endpoint}")
        for response, attempt in responses(self.deadline, endpoint, name, kind, attempts):
            offers_recursion = response.flags & dns.flags.RA
            is_referral = _referral(response, ZoneCut(zone, ()), name)
            has_authority = response.flags & dns.flags.AA or is_referral
            if is_definite(response) and has_authority and not (offers_recursion and strict):
                return response, attempt
            if offers_recursion:
                error = Intercepted(f"a cache answers in place of {endpoint}")
            else:
                code = dns.rcode.to_text(response.rcode())
                error = Lame(f"{endpoint} answers without authority ({code})")
        raise error

    def _race(self, ask: Callable[[T], R], candidates: Sequence[T]) -> R:
        """Return the first answer. Each candidate has a head start, so one is usually enough."""
        if len(candidates) == 1:
            return ask(candidates[0])
        end = time.monotonic() + RACE_SECONDS
        errors: list[NoAnswer] = []
        waiting = list(candidates)
        running: set[Future[R]] = set()
        while (waiting or running) and time.monotonic() < end:
            self.deadline.check()
            if waiting:
                running.add(self.start(ask, waiting.pop(0)))
            finished, running = concurrent.futures.wait(
                running, HEAD_START_SECONDS, concurrent.futures.FIRST_COMPLETED
            )
            for future in finished:
                try:
                    return future.result()
                except NoAnswer as error:
                    errors.append(error)
        if waiting or running or not errors:
            errors.append(NoAnswer("no answer"))
        raise min(errors, key=lambda error: error.certainty)

    def _top_from_the_root(self, top: Name) -> Lookup:
        root = ROOT._replace(servers=self._resolve_servers(ROOT.name))
        answer = self._ask_cut(root, top, "NS", self._resolve_addresses)
        if answer.error:
            raise answer.error
        if cut := _referral(answer.response, root, top):
            return Lookup(top, cut)
        if answer.is_nxdomain:
            return answer
        # The root's server is the top-level domain's too.
        return Lookup(top, ZoneCut(top, self._resolve_servers(top), root))

    def _top_from_the_resolver(self, top: Name) -> Lookup:
        return Lookup(top, ZoneCut(top, self._resolve_servers(top), ROOT))

    def _resolve_servers(self, zone: Name) -> tuple[Server, ...]:
        records = rdata(self.resolve(zone, "NS"), zone, "NS")
        if not records:
            raise ResolverFailed(f"the resolver knows no name servers for {zone}")
        return tuple(Server(show(record.target)) for record in records)

    def _resolve_addresses(self, host: Name) -> Sequence[str]:
        def look_up() -> list[str]:
            answers = [self.start(self.resolve, host, kind) for kind in ("A", "AAAA")]
            # Some resolvers fail on one family alone.
            usable = [answer for answer in answers if not answer.exception()] or answers
            sections = [answer.result() for answer in usable]
            return [item.address for each in sections for item in rdata(each, None, "A", "AAAA")]

        return self._memo.get(("resolved", host), look_up)

    def _addresses(self, host: Name) -> Sequence[str]:
        """Find a server's addresses. A resolver may filter, so only its zone can deny them."""

        def walk_to_it() -> Sequence[str]:
            for kind in ("A", "AAAA"):
                lookup = self._walk(host, kind, self._resolve_addresses)
                if found := lookup.found(kind):
                    return [item.address for item in found]
                if (lookup.error and not lookup.is_lame) or lookup.found("CNAME"):
                    raise NoAnswer(f"no address can be found for {show(host)}")
            raise NoAddress(f"{show(host)} has no address")

        with suppress(NoAnswer):
            if addresses := self._resolve_addresses(host):
                return addresses
        return self._memo.get(("walked", host), walk_to_it)

    def _walk(self, name: Name, kind: str, find: FindAddresses) -> Lookup:
        cut = next(filter(None, map(self._cuts.get, ancestors(name))), None)
        if cut is None:
            top = self.top_level_domain(name)
            if top.error or top.response:
                return top._replace(name=name)
            cut = top.cut
        for _ in range(MAX_REFERRALS + 1):
            lookup = self._ask_cut(cut, name, kind, find)
            child = _referral(lookup.response, cut, name)
            if child is None:
                return lookup
            cut = self._cuts[child.name] = child
        return Lookup(name, cut, error=Lame(f"it is behind more than {MAX_REFERRALS} referrals"))

    def _ask_cut(self, cut: ZoneCut, name: Name, kind: str, find: FindAddresses) -> Lookup:
        """Get the first answer from any of a zone's servers."""

        def ask(server: Server) -> tuple[Server, Message]:
            return server, self.ask_server(server, cut.name, name, kind, find)

        key = (cut.name, cut.servers, find)
        if key in self._silent:
            return Lookup(name, cut, error=self._silent[key])
        servers = sorted(cut.servers, key=lambda server: server != self._fastest.get(cut.name))
        try:
            self._fastest[cut.name], response = self._race(ask, servers)
        except NoAnswer as error:
            # Remember it, or each of a hundred names would sit through the timeouts. But servers
            # that drop one type of question may well answer the next.
            is_dead = kind == "SOA" or cut.name not in self._live_zones
            if is_dead and not isinstance(error, Lame):
                self._silent[key] = error
            return Lookup(name, cut, error=error)
        return Lookup(name, cut, response)

    def _route(self, zone: Name) -> Route:
        lookup = self.lookup(zone, "SOA")
        if lookup.cut.is_top:
            return Route(lookup)
        try:
            foreign = self._foreign_servers(lookup.cut.servers)
        except NoAnswer as error:
            return Route(lookup if lookup.error else Lookup(zone, ROOT, error=error))
        ours = tuple(server for server in lookup.cut.servers if server not in foreign)
        if foreign and ours:  # the answer may have been the other provider's
            our_part = lookup.cut._replace(servers=ours)
            lookup = self._ask_cut(our_part, zone, "SOA", self._addresses)._replace(cut=lookup.cut)
        return Route(lookup, foreign)

    def _foreign_servers(self, servers: Sequence[Server]) -> tuple[Server, ...]:
        """Return those that have neither a name under freens.ru nor an address of FreeNS's."""
        others = [server for server in servers if not server.has_freens_name]
        if not others:
            return ()
        everyone = [*others, *FREENS_SERVERS]
        found = run_each(self.deadline, self.endpoints, everyone, PARALLEL_SERVERS)
        theirs = {server: found.pop(server) for server in others}
        if not any(isinstance(outcome, (list, NoAddress)) for outcome in theirs.values()):
            results(theirs)  # with no address at all there is no telling, so raise the first error
        ours = {endpoint for endpoints in results(found).values() for endpoint in endpoints}
        return tuple(
            server
            for server, endpoints in theirs.items()
            if isinstance(endpoints, FreensError) or ours.isdisjoint(endpoints)
        )


def _system_resolvers() -> Sequence[Endpoint]:
    try:
        return [Endpoint(str(address)) for address in dns.resolver.Resolver().nameservers]
    except (dns.exception.DNSException, ValueError):
        raise ResolverFailed("this host has no resolver configured") from None


def _referral(response: Message | None, cut: ZoneCut, name: Name) -> ZoneCut | None:
    """Return the child zone that a response refers to on the way to `name`, or None."""
    if response is None or response.flags & dns.flags.AA:
        return None
    for child in ancestors(name):
        if child == cut.name:
            break
        if hosts := sorted(item.target for item in rdata(response.authority, child, "NS")):
            return ZoneCut(
                child, tuple(_with_glue(host, response, cut.name) for host in hosts), cut
            )
    return None


def _with_glue(host: Name, response: Message, zone: Name) -> Server:
    # A zone speaks only for the names inside it.
    glue = rdata(response.additional, host, "A", "AAAA") if host.is_subdomain(zone) else []
    return Server(show(host.canonicalize()), glue=tuple(item.address for item in glue))
