"""A DNS client that makes iterative lookups, to see the same records as a CA.

For example, to look up _acme-challenge.app.example.com, the client first queries a name server of
com. It then follows the referral to example.com. Only an authoritative answer is accepted.

The client avoids the local caching resolver for challenge names. The resolver could return old
data. It could also cache an NXDOMAIN answer just before the record is created.

The client does use the resolver to find:

- The root and TLD servers.
- The IP addresses of name servers.
- CNAME records, if this machine cannot query name servers directly.
"""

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
    Delegation,
    DnssecRecords,
    Intercepted,
    Lookup,
    NoAddress,
    NoAnswer,
    NotAuthoritative,
    ResolverFailed,
    Server,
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
# This is in effect no limit. Jobs wait for other jobs, so a full pool could deadlock.
MAX_THREADS = 1024

T = TypeVar("T")
R = TypeVar("R")
FindAddresses = Callable[[Name], Sequence[str]]


class DnsClient:
    """Makes the DNS lookups for one operation, and caches the results until it is closed."""

    def __init__(self, settings: Settings, deadline: Deadline) -> None:
        self.deadline = deadline.child()
        self._resolvers = settings.resolvers
        self._nameservers = tuple(Server(*endpoint) for endpoint in settings.nameservers)
        self._pool = ThreadPoolExecutor(MAX_THREADS, THREAD_NAME)
        self._memo = Memo()
        self._zone_cuts: dict[Name, ZoneCut] = {}
        # For each zone, the name server that answered first last time.
        self._fastest: dict[Name, Server] = {}
        self._unresponsive: dict[Hashable, NoAnswer] = {}
        self._live_zones: set[Name] = set()
        # For each address that has proved to be authoritative, the transports that work.
        self._verified: dict[Hashable, Sequence[Attempt]] = {}

    def close(self) -> None:
        """Cancel the queries that are in progress, and wait for their threads to finish."""
        self.deadline.cancel()
        self._pool.shutdown()

    def start(self, action: Callable[..., R], *arguments: object) -> Future[R]:
        """Run `action(*arguments)` in a background thread, and return its future."""
        return submit(self._pool, action, *arguments)

    def resolve(self, name: Name, kind: str) -> Sequence[Any]:
        """Query this machine's recursive resolver, and return the answer section.

        For a challenge name, prefer the `lookup` method. The resolver could cache an NXDOMAIN
        answer, and keep returning that answer after the record is created.
        """

        def ask(endpoint: Endpoint) -> Sequence[Any]:
            for response, _ in responses(self.deadline, endpoint, name, kind, recursive=True):
                if is_definite(response):
                    return response.answer
            if name == ROOT.name:
                raise ResolverFailed("the resolver did not return the list of root name servers")
            raise ResolverFailed(f"the resolver gave no answer for {show(name)}")

        return self._first_answer(
            ask, self._resolvers or self._memo.get("resolvers", _system_resolvers)
        )

    def lookup(self, name: Name, kind: str) -> Lookup:
        """Look up a name by following referrals to its authoritative name servers.

        `kind` is the record type, such as "CAA". If the servers do not answer, the result contains
        the error.
        """
        return self._memo.get(
            ("lookup", name, kind), lambda: self._iterative_lookup(name, kind, self._addresses)
        )

    def zone_delegation(self, zone: Name) -> Delegation | None:
        """Look up the name servers that `zone` is delegated to.

        The result also says which of those servers do not belong to FreeNS.

        Return None if the `nameservers` setting is used. That setting overrides the public
        delegation.
        """
        if self._nameservers:
            return None
        return self._memo.get(("delegation", zone), lambda: self._look_up_delegation(zone))

    def servers(self, zone: Name) -> tuple[Server, ...]:
        """Return the name servers to query when waiting for a new record to appear in `zone`."""
        zone_delegation = self.zone_delegation(zone)
        return zone_delegation.servers if zone_delegation else self._nameservers

    def is_wildcard_cname(self, name: Name, target: Name) -> bool:
        """Return True if the CNAME from `name` to `target` comes from a wildcard DNS record.

        To test this, replace the first label of `name` with a random label, and look up that new
        name. If the new name is also a CNAME to `target`, there is a wildcard.
        """
        sibling = below(name.parent(), f"x{secrets.token_hex(6)}")
        lookup = self.lookup(sibling, "CNAME")
        aliases = lookup.found("CNAME")
        if lookup.error:
            aliases = rdata(self.resolve(sibling, "CNAME"), sibling, "CNAME")
        return any(alias.target == target for alias in aliases)

    def dnssec_records(self, zone_cut: ZoneCut) -> DnssecRecords:
        """Fetch the DS and DNSKEY records of a zone.

        The DS records come from the parent zone. If there are no DS records, the DNSKEY query is
        skipped.
        """

        def ask() -> DnssecRecords:
            above = self._ask_zone(zone_cut.parent or ROOT, zone_cut.name, "DS", self._addresses)
            ds = above.found("DS")
            keys = (
                self._ask_zone(zone_cut, zone_cut.name, "DNSKEY", self._addresses) if ds else None
            )
            return DnssecRecords(zone_cut, ds, keys, above.error)

        return self._memo.get(("signing", zone_cut.name), ask)

    def top_level_domain(self, name: Name) -> Lookup:
        """Find the name servers of the top-level domain (TLD) that `name` is in.

        Return a `Lookup` that holds those servers. If the TLD does not exist, the `Lookup` holds
        the NXDOMAIN response.
        """
        top = name.split(2)[1]

        def find() -> Lookup:
            # Some resolvers cannot answer for the root zone, and others cannot answer for a TLD, so
            # both methods are tried.
            ways = [self._tld_from_root_servers, self._tld_from_resolver]
            try:
                return self._first_answer(lambda way: way(top), ways)
            except NoAnswer as error:
                return Lookup(top, ZoneCut(top, (), ROOT), error=error)

        return self._memo.get(("top", top), find)

    def endpoints(self, server: Server, find: FindAddresses | None = None) -> list[Endpoint]:
        """Return every IP address of a name server, each with the server's port.

        `find` replaces the default function for looking up the addresses of a host name.
        """
        if is_address(server.host):
            return [Endpoint(server.host, server.port)]
        addresses = server.glue or (find or self._addresses)(dns.name.from_text(server.host))
        if not addresses:
            raise ResolverFailed(f"the resolver found no IP address for {server.host}")
        return [Endpoint(address, server.port) for address in addresses]

    def ask_server(
        self, server: Server, zone: Name, name: Name, kind: str, find: FindAddresses | None = None
    ) -> Message:
        """Query one name server of `zone`, and return its answer.

        If the server has several IP addresses, the first answer to arrive is used.

        - `kind`: the record type, such as "TXT".
        - `find`: an optional function that looks up the server's IP addresses.
        """
        endpoints = self.endpoints(server, find)
        return self._first_answer(lambda endpoint: self.ask(endpoint, zone, name, kind), endpoints)

    def ask(
        self, endpoint: Endpoint, zone: Name, name: Name, kind: str, *, strict: bool = False
    ) -> Message:
        """Send a query to one IP address of a name server.

        Return the response, which is either an authoritative answer or a referral.

        Some routers intercept DNS queries, and answer as if they were authoritative. Their
        responses have the RA (recursion available) flag. Pass `strict=True` to reject responses
        with that flag.
        """
        # The root and TLD servers never offer recursion.
        strict = strict or len(zone) <= 2
        key = (endpoint, zone, strict)

        def verify(subject: Name, is_strict: bool) -> Message:
            response, attempt = self._exchange(endpoint, zone, subject, "SOA", UDP_FIRST, is_strict)
            self._verified[key] = TCP_ONLY if attempt.tcp else UDP_FIRST
            self._live_zones.add(zone)
            return response

        if key not in self._verified and zone != ROOT.name:
            # A cache may intercept queries to any address, and it must never store a negative
            # answer for a challenge name. So each address must first give an authoritative answer
            # to a harmless SOA query.
            if kind == "SOA" and not any(map(is_challenge_name, ancestors(name))):
                # The caller's query is harmless, so it can serve as that SOA query. If its answer
                # has the RA flag, a separate SOA query for the zone is sent below.
                with suppress(Intercepted):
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
        """Send a query, and return the first authoritative answer or referral.

        Each item of `attempts` gives the transport (UDP or TCP) and the timeout for one try. Return
        the response and the `Attempt` that succeeded. Raise `NoAnswer` if all tries fail.
        """
        error = NoAnswer(f"no answer from {endpoint}")
        for response, attempt in responses(self.deadline, endpoint, name, kind, attempts):
            offers_recursion = response.flags & dns.flags.RA
            is_referral = _referral(response, ZoneCut(zone, ()), name)
            has_authority = response.flags & dns.flags.AA or is_referral
            if is_definite(response) and has_authority and not (offers_recursion and strict):
                return response, attempt
            if offers_recursion:
                error = Intercepted(f"a DNS cache intercepted the query to {endpoint}")
            else:
                code = dns.rcode.to_text(response.rcode())
                error = NotAuthoritative(f"{endpoint} gave a non-authoritative {code} answer")
        raise error

    def _first_answer(self, ask: Callable[[T], R], candidates: Sequence[T]) -> R:
        """Call `ask(candidate)` for each candidate, and return the first successful result.

        The calls run in parallel, but start a short time apart. If the first call succeeds quickly,
        the other calls are never started.
        """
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

    def _tld_from_root_servers(self, top: Name) -> Lookup:
        root = ROOT._replace(servers=self._resolve_servers(ROOT.name))
        answer = self._ask_zone(root, top, "NS", self._resolve_addresses)
        if answer.error:
            raise answer.error
        if zone_cut := _referral(answer.response, root, top):
            return Lookup(top, zone_cut)
        if answer.is_nxdomain:
            return answer
        # There was no referral, so the root server also serves the TLD.
        return Lookup(top, ZoneCut(top, self._resolve_servers(top), root))

    def _tld_from_resolver(self, top: Name) -> Lookup:
        return Lookup(top, ZoneCut(top, self._resolve_servers(top), ROOT))

    def _resolve_servers(self, zone: Name) -> tuple[Server, ...]:
        records = rdata(self.resolve(zone, "NS"), zone, "NS")
        if not records:
            raise ResolverFailed(f'the resolver found no name servers for "{zone}"')
        return tuple(Server(show(record.target)) for record in records)

    def _resolve_addresses(self, host: Name) -> Sequence[str]:
        def look_up() -> list[str]:
            answers = [self.start(self.resolve, host, kind) for kind in ("A", "AAAA")]
            # Some resolvers fail only for A queries, or only for AAAA queries.
            usable = [answer for answer in answers if not answer.exception()] or answers
            sections = [answer.result() for answer in usable]
            return [item.address for each in sections for item in rdata(each, None, "A", "AAAA")]

        return self._memo.get(("resolved", host), look_up)

    def _addresses(self, host: Name) -> Sequence[str]:
        """Return the IP addresses of a name server's host name.

        Ask the local resolver first. If the resolver finds no address, query the authoritative name
        servers of `host`, because some resolvers block names that do exist.
        """

        def look_up_iteratively() -> Sequence[str]:
            for kind in ("A", "AAAA"):
                lookup = self._iterative_lookup(host, kind, self._resolve_addresses)
                if found := lookup.found(kind):
                    return [item.address for item in found]
                if (lookup.error and not lookup.is_not_authoritative) or lookup.found("CNAME"):
                    raise NoAnswer(f"cannot look up the IP address of {show(host)}")
            raise NoAddress(f"{show(host)} has no address")

        with suppress(NoAnswer):
            if addresses := self._resolve_addresses(host):
                return addresses
        return self._memo.get(("iterative addresses", host), look_up_iteratively)

    def _iterative_lookup(self, name: Name, kind: str, find: FindAddresses) -> Lookup:
        """Look up `name` by following referrals from zone to zone.

        The lookup reuses earlier referrals. For example, if the name servers of example.com are
        already known, a lookup of app.example.com starts at those servers.

        `find` is a function that returns the IP addresses of a name server.
        """
        zone_cut = next(filter(None, map(self._zone_cuts.get, ancestors(name))), None)
        if zone_cut is None:
            top = self.top_level_domain(name)
            if top.error or top.response:
                return top._replace(name=name)
            zone_cut = top.zone_cut
        for _ in range(MAX_REFERRALS + 1):
            lookup = self._ask_zone(zone_cut, name, kind, find)
            child = _referral(lookup.response, zone_cut, name)
            if child is None:
                return lookup
            zone_cut = self._zone_cuts[child.name] = child
        error = NotAuthoritative(f"the lookup would exceed the limit of {MAX_REFERRALS} referrals")
        return Lookup(name, zone_cut, error=error)

    def _ask_zone(self, zone_cut: ZoneCut, name: Name, kind: str, find: FindAddresses) -> Lookup:
        """Query the name servers of one zone, and return the first answer or referral."""

        def ask(server: Server) -> tuple[Server, Message]:
            return server, self.ask_server(server, zone_cut.name, name, kind, find)

        key = (zone_cut.name, zone_cut.servers, find)
        if key in self._unresponsive:
            return Lookup(name, zone_cut, error=self._unresponsive[key])
        servers = sorted(
            zone_cut.servers, key=lambda server: server != self._fastest.get(zone_cut.name)
        )
        try:
            self._fastest[zone_cut.name], response = self._first_answer(ask, servers)
        except NoAnswer as error:
            # Remember servers that do not answer, so that each of a hundred names does not wait for
            # the same timeouts. Servers that have answered before may only be dropping this record
            # type, so they are tried again.
            is_dead = kind == "SOA" or zone_cut.name not in self._live_zones
            if is_dead and not isinstance(error, NotAuthoritative):
                self._unresponsive[key] = error
            return Lookup(name, zone_cut, error=error)
        return Lookup(name, zone_cut, response)

    def _look_up_delegation(self, zone: Name) -> Delegation:
        lookup = self.lookup(zone, "SOA")
        if lookup.zone_cut.is_root_or_tld:
            return Delegation(lookup)
        try:
            foreign = self._foreign_servers(lookup.zone_cut.servers)
        except NoAnswer as error:
            return Delegation(lookup if lookup.error else Lookup(zone, ROOT, error=error))
        at_freens = tuple(server for server in lookup.zone_cut.servers if server not in foreign)
        # The answer may have come from the other provider, so repeat the query at FreeNS.
        if foreign and at_freens:
            freens_only = lookup.zone_cut._replace(servers=at_freens)
            lookup = self._ask_zone(freens_only, zone, "SOA", self._addresses)._replace(
                zone_cut=lookup.zone_cut
            )
        return Delegation(lookup, foreign)

    def _foreign_servers(self, servers: Sequence[Server]) -> tuple[Server, ...]:
        """Return the name servers that do not belong to FreeNS.

        A server belongs to FreeNS if its name is under freens.ru, or if it shares an IP address
        with a FreeNS name server.
        """
        others = [server for server in servers if not server.has_freens_name]
        if not others:
            return ()
        everyone = [*others, *FREENS_SERVERS]
        found = run_each(self.deadline, self.endpoints, everyone, PARALLEL_SERVERS)
        by_server = {server: found.pop(server) for server in others}
        if not any(isinstance(outcome, (list, NoAddress)) for outcome in by_server.values()):
            # Without any address, the servers cannot be identified. Raise the first error.
            results(by_server)
        freens_addresses = {
            endpoint for endpoints in results(found).values() for endpoint in endpoints
        }
        return tuple(
            server
            for server, endpoints in by_server.items()
            if isinstance(endpoints, FreensError) or freens_addresses.isdisjoint(endpoints)
        )


def _system_resolvers() -> Sequence[Endpoint]:
    try:
        return [Endpoint(str(address)) for address in dns.resolver.Resolver().nameservers]
    except (dns.exception.DNSException, ValueError):
        raise ResolverFailed("this host has no DNS resolver configured") from None


def _referral(response: Message | None, zone_cut: ZoneCut, name: Name) -> ZoneCut | None:
    """Return the child zone from a DNS referral, or None if `response` is not a referral.

    For example, a name server of com (`zone_cut`) is asked for app.example.com (`name`). It
    responds with the NS records of example.com. The result is the zone example.com, with those name
    servers.

    A referral is ignored if the child zone does not contain `name`.
    """
    if response is None or response.flags & dns.flags.AA:
        return None
    for child in ancestors(name):
        if child == zone_cut.name:
            break
        if hosts := sorted(item.target for item in rdata(response.authority, child, "NS")):
            return ZoneCut(
                child, tuple(_with_glue(host, response, zone_cut.name) for host in hosts), zone_cut
            )
    return None


def _with_glue(host: Name, response: Message, zone: Name) -> Server:
    # Glue records are trusted only for names inside the zone that sent the referral.
    glue = rdata(response.additional, host, "A", "AAAA") if host.is_subdomain(zone) else []
    return Server(show(host.canonicalize()), glue=tuple(item.address for item in glue))
