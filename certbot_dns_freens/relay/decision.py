"""The one place that decides what a host may see and change."""

from __future__ import annotations

import logging
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Callable, NamedTuple, TypeVar

from dns.name import Name

from ..freens.client import Client
from ..freens.context import Context
from ..freens.errors import FreensError, KeyRejected, Misplaced, printable
from ..freens.names import ancestors, below, is_challenge_name, is_digest, show
from ..freens.records import Challenge, Entry, Record, Zone
from .claims import Claims, Pair
from .grants import Chain, Grant, Hosts

logger = logging.getLogger(__name__)

MAX_LIVE_RECORDS = 250
MAX_REQUESTS_A_HOST = 128
AT_ONCE_A_HOST = 4
STRANGER = "(unknown)"
# lego stops listening after 30 s. Work stops sooner, so that there is time to say why.
ANSWER_SECONDS = 24
WORK_SECONDS = 21

T = TypeVar("T")


class Refusal(Exception):
    """`reason` is fit for the reply. `detail` is for the log alone: it may name other zones."""

    def __init__(
        self, status: HTTPStatus, reason: str, name: Name | None = None, detail: object = ""
    ) -> None:
        super().__init__(reason)
        self.status, self.reason, self.name, self.detail = status, reason, name, detail

    @staticmethod
    def of(error: Exception) -> Refusal:
        """An unexpected error is known by its type alone, since its text may hold a secret."""
        if isinstance(error, Refusal):
            return error
        reason = "The relay has a fault."
        return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, reason, detail=type(error).__name__)

    def log(self, host: str, peer: str) -> None:
        # A label with base64's padding is no host's name, but may be a secret in the wrong field.
        name = "" if self.name is None else re.sub(r"[^. ]*=", "[hidden]", f" {show(self.name)}")
        line = " ".join(f"{host} at {peer}: refused{name}: {self.reason} {self.detail}".split())
        logger.log(logging.ERROR if self.status >= 500 else logging.WARNING, "%s", printable(line))


def _failure(error: FreensError, name: Name | None = None) -> Refusal:
    # Never 401, which would make the host blame its own secret.
    is_key = isinstance(error, KeyRejected)
    cause = "FreeNS rejected the relay's own key" if is_key else "The relay's call to FreeNS failed"
    return Refusal(HTTPStatus.BAD_GATEWAY, f"{cause}. The relay's log says more.", name, error)


class Change(NamedTuple):
    adds: bool
    name: Name
    value: str | None  # None removes all of the host's own values at the name
    type: str = "TXT"


class Relay:
    def __init__(self, client: Client, hosts: Hosts, claims: Claims) -> None:
        self.hosts = hosts
        self._client = client
        self._claims = claims
        self._turns = threading.Condition()
        self._present: Counter[str] = Counter()
        self._working: Counter[str] = Counter()

    def serve(self, grant: Grant, peer: str, action: Callable[[Visit], T]) -> T:
        def work(ctx: Context) -> T:
            if self.hosts.current().grants.get(grant.host) != grant:  # while it was waiting
                raise Refusal(HTTPStatus.UNAUTHORIZED, "The grant has changed.")
            return action(Visit(grant, peer, ctx, self._client, self._claims))

        return self._in_time(grant.host, work)

    def apex_of(self, name: Name) -> Name | None:
        """The zone that an RFC 2136 client should name, if some grant concerns it."""
        roster = self.hosts.current()
        if not any(len(above) > 2 and above in roster.ancestry for above in ancestors(name)):
            return None
        zone = self._in_time(STRANGER, lambda ctx: self._client.zone_for(ctx, name))
        if zone and zone.name in roster.ancestry:
            return zone.name
        return next((above for above in ancestors(name) if above in roster.domains), None)

    def await_quiet(self, seconds: float) -> None:
        with self._turns:
            self._turns.wait_for(lambda: not self._present, seconds)

    def _in_time(self, host: str, work: Callable[[Context], T]) -> T:
        """The work has a thread of its own, so that its roll-back does not hold up the answer."""

        def take_turn() -> T:
            with (
                self._client.call() as call,
                call.child(WORK_SECONDS) as ctx,
                self._turn(ctx, host),
            ):
                return work(ctx)

        try:
            with self._client.call() as call:
                return call.child(ANSWER_SECONDS).result(call.spawn(take_turn))
        except FreensError as error:
            raise _failure(error) from None

    @contextmanager
    def _turn(self, ctx: Context, host: str) -> Iterator[None]:
        """A host has only a few requests in the queue for FreeNS, so it cannot starve the rest."""
        one = Counter([host])
        with self._turns:
            if self._present[host] >= MAX_REQUESTS_A_HOST:
                reason = f"This host already has {MAX_REQUESTS_A_HOST} requests in progress."
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, reason)
            self._present += one
            try:
                ctx.wait_for(self._turns, lambda: self._working[host] < AT_ONCE_A_HOST)
            except FreensError:
                self._present -= one
                raise
            self._working += one
        try:
            yield
        finally:
            with self._turns:
                self._present -= one
                self._working -= one
                self._turns.notify_all()


class Visit:
    """One request of a host whose secret has been checked."""

    def __init__(
        self, grant: Grant, peer: str, ctx: Context, client: Client, claims: Claims
    ) -> None:
        self._grant = grant
        self._peer = peer
        self._ctx = ctx
        self._client = client
        self._claims = claims
        self._owned_at_first = set(claims.of(grant.host))

    def zones(self) -> dict[Zone, set[Name]]:
        """The zones that the grant touches, each with the names in it that may be written."""
        zones: dict[Zone, set[Name]] = {}
        for chain in self._grant.chains:
            for name in chain:
                if zone := self._client.zone_for(self._ctx, name):
                    zones.setdefault(zone, set()).update([name] if name == chain[-1] else [])
        return zones

    def records(self, zone: Zone) -> list[Record]:
        """The host's own challenges, and what it needs to follow an alias or see a wildcard."""
        listing = self._client.listing(self._ctx, zone)
        shown: list[Record] = []
        names = {name for chain in self._grant.chains for name in chain}
        for name in (name for name in names if name.is_subdomain(zone.name)):
            shown += [*listing.at(name, "CNAME"), *listing.delegation(name)]
            shown += [r for r in listing.digests(name) if self._owns((name, r.content))]
            lasting = (above for above in ancestors(name) if above in listing.lasting_names)
            encloser = max(next(lasting, zone.name), zone.name, key=len)
            if encloser != zone.name:  # only that it exists
                shown.append(Record(zone, 0, encloser, "TXT", ""))
            if encloser not in (name, name.parent()) or not is_challenge_name(name):
                wildcard = listing.at(below(encloser, "*"))
                shown += [r._replace(content="") if r.type == "TXT" else r for r in wildcard]
        return list(dict.fromkeys(shown))

    def delete(self, zone: Zone, number: int) -> None:
        for record in self._client.listing(self._ctx, zone).records:
            if record.id == number:
                return self.apply([Change(False, record.name, record.content, record.type)])
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such record.")

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all the changes, or if any is forbidden, none."""
        try:
            self._write(*self._decide(changes))
        except FreensError as error:
            raise _failure(error, changes[0].name) from None

    def _decide(self, changes: Sequence[Change]) -> tuple[list[Pair], list[Pair]]:
        wanted: dict[Pair, bool] = {}
        for change in changes:
            end = self._end_for(change)
            if change.value is None:
                mine = [*self._claims.of(self._grant.host), *(p for p in wanted if wanted[p])]
                wanted.update({pair: False for pair in mine if pair[0] == end})
            else:
                wanted[end, change.value] = change.adds
        additions, removals = [], []
        for pair, adds in wanted.items():
            is_foreign = self._is_foreign(pair)
            if is_foreign and not adds:
                raise Refusal(HTTPStatus.FORBIDDEN, "That record is not this host's.", pair[0])
            # To ask for a value that someone else has put there does not make it this host's.
            if adds and not is_foreign:
                additions.append(pair)
            elif adds and not self._listed(pair):
                raise Refusal(HTTPStatus.FORBIDDEN, "Another host holds that value.", pair[0])
            elif not adds and self._owns(pair):
                removals.append(pair)
        self._check_room(additions, removals)
        return additions, removals

    def _write(self, additions: Sequence[Pair], removals: Sequence[Pair]) -> None:
        if additions:
            self._claims.claim(self._grant.host, additions)  # first, in case we are killed
            wanted = {self._entry(pair): Challenge(show(pair[0]), pair[1]) for pair in additions}
            with self._client.adding(self._ctx, wanted) as created:
                self._log("added", created)
            self._claims.claim(self._grant.host, additions)  # if a removal overlapped
        if removals:
            entries = [self._entry(pair) for pair in removals]
            listed = [self._entry(pair) for pair in removals if self._listed(pair)]
            self._client.remove(self._ctx, entries)
            self._claims.release(removals)
            self._log("removed", listed)

    def _end_for(self, change: Change) -> Name:
        def forbidden(reason: str, detail: object = "") -> Refusal:
            return Refusal(HTTPStatus.FORBIDDEN, reason, change.name, detail)

        chains = [chain for chain in self._grant.chains if change.name in (chain[0], chain[-1])]
        if change.type != "TXT":
            raise forbidden("Only TXT records can be changed.")
        if not chains and is_challenge_name(change.name):
            raise forbidden("That name is not in this host's grant.")
        if not chains:
            raise forbidden(
                "That name is not in this host's grant. If the client got it from a * CNAME, "
                "which is no alias, set LEGO_DISABLE_CNAME_SUPPORT=true."
            )
        if change.value is not None and not is_digest(change.value):
            raise forbidden("The value is not a dns-01 digest: 43 base64url characters.")
        if not change.adds:  # a host may take its own record back, wherever the alias now leads
            return chains[0][-1]
        for chain in chains:
            if not (fault := self._how_moved(chain)):
                return chain[-1]
        raise forbidden(
            "That name no longer leads where it did when it was granted: its alias has moved, or "
            "its delegation has gone. A moved alias needs a new grant.",
            fault,
        )

    def _how_moved(self, chain: Chain) -> str:
        try:
            end = self._client.place(self._ctx, chain[0]).name
        except Misplaced as error:
            return str(error)
        return "" if end == chain[-1] else f"It leads to {show(end)}."

    def _check_room(self, additions: Sequence[Pair], removals: Sequence[Pair]) -> None:
        def is_full() -> bool:
            live = {*self._claims.of(self._grant.host), *additions}.difference(removals)
            return len(live) > MAX_LIVE_RECORDS

        if additions and is_full():
            # Some may have been swept away since.
            self._claims.release(
                {p for p in self._claims.of(self._grant.host) if not self._listed(p)}
            )
            if is_full():
                reason = f"This host has {MAX_LIVE_RECORDS} live records. Run `freens-acme sweep`."
                raise Refusal(HTTPStatus.FORBIDDEN, reason, additions[0][0])

    def _owns(self, pair: Pair) -> bool:
        return self._claims.owner(pair) == self._grant.host

    def _is_foreign(self, pair: Pair) -> bool:
        # While the listing was on its way, an overlapping retry may have claimed the record and
        # made it, or removed it and let it go.
        is_listed, owner = self._listed(pair), self._claims.owner(pair)
        if owner is None:
            return is_listed and pair not in self._owned_at_first
        return owner != self._grant.host

    def _listed(self, pair: Pair) -> bool:
        zone = self._client.zone_for(self._ctx, pair[0])
        return bool(zone and self._client.listing(self._ctx, zone).find(self._entry(pair)))

    def _entry(self, pair: Pair) -> Entry:
        if not (zone := self._client.zone_for(self._ctx, pair[0])):
            raise Refusal(HTTPStatus.FORBIDDEN, "That zone has left the account.", pair[0])
        return Entry(zone, pair[0], "TXT", pair[1])

    def _log(self, verb: str, entries: Sequence[Entry]) -> None:
        for entry in entries:
            logger.info("%s at %s: %s %s", self._grant.host, self._peer, verb, entry)
