"""Carrying out a host's request, in any protocol. `decision` says what is allowed."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Callable

from dns.name import Name

from ..freens.api import Account
from ..freens.deadline import Deadline
from ..freens.diagnosis.wildcards import hiding_warning
from ..freens.errors import FreensError, Misplaced, printable
from ..freens.names import ancestors
from ..freens.placement import Placer
from ..freens.records import PROBE_PREFIX, Entry, Record, Zone
from ..freens.threads import KeyedLock
from ..freens.writes import create_each, left_behind, remove_entries
from .decision import (
    Change,
    Decision,
    Facts,
    Request,
    challenge_names,
    check_change,
    decide,
    visible_records,
)
from .grants import Grant, Grants, hint_of
from .hosts_file import Hosts
from .refusals import STRANGER, Refusal, forbidden, upstream_failure
from .state import Claim, State
from .upstream import Upstream

logger = logging.getLogger(__name__)

WORK_SECONDS = 21  # lego stops listening after 30 s, and there must be time to say why
MAX_REQUESTS_A_HOST = 100
AT_ONCE_A_HOST = 4
MAX_LIVE_RECORDS = 250
STATE_CHECK_SECONDS = 2
# Some clients close their sending side and then wait, which looks the same as hanging up.
HANG_UP_AFTER_SECONDS = 1
UNWRITABLE = "The relay cannot write its state file."


@dataclass(frozen=True)
class Caller:
    """A host whose secret has been checked."""

    host: str
    secret: str = field(repr=False)
    peer: str
    has_hung_up: Callable[[], bool] = lambda: False
    arrived_at: float = field(default_factory=time.monotonic)


class Relay:
    """What all requests share."""

    def __init__(self, upstream: Upstream, hosts: Hosts, state: State) -> None:
        self.upstream = upstream
        self.hosts = hosts
        self.state = state
        self.values = KeyedLock()  # held from the listing to the write, so that retries can overlap
        self._changed = threading.Condition()
        self._in_progress: Counter[str] = Counter()
        self._turns: dict[str, threading.Semaphore] = {}

    @contextmanager
    def serve(self, caller: Caller) -> Iterator[HostRequest]:
        self.state.note(caller.host, secret_used=hint_of(caller.secret))
        with self._turn(caller.host) as account:
            yield HostRequest(self, caller, account)

    def refuse(self, error: Exception, host: str, peer: str) -> Refusal:
        """Log a refusal, and keep it for `freens-acme grants`."""
        refusal = Refusal.of(error)
        refusal.log(host, peer)
        if host in self.hosts.last_read.by_host:
            text = ": ".join(filter(None, [refusal.shown_name, refusal.reason]))
            self.state.note(host, refused_at=time.time(), refusal=printable(text))
        return refusal

    def problems(self) -> list[str]:
        """Return why it cannot serve its hosts, in words that a stranger may read."""
        self.state.save(or_after=STATE_CHECK_SECONDS)
        unwritable = self.state.error and UNWRITABLE
        return list(filter(None, [self.hosts.refresh(), self.upstream.problem(), unwritable]))

    def apex_of(self, name: Name) -> Name | None:
        """Return the zone that an RFC 2136 client should name, if some grant concerns it."""
        name = name.canonicalize()
        grants = self.hosts.current()
        if not any(len(above) > 2 and grants.leads_to_a_grant(above) for above in ancestors(name)):
            return None
        with self._turn(STRANGER) as account:
            zone = account.zone_for(name)
        if zone and grants.leads_to_a_grant(zone.name):
            return zone.name
        return grants.granted_domain_above(name)

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_progress, seconds)

    @contextmanager
    def _turn(self, host: str) -> Iterator[Account]:
        """Limit a host's requests, so that a busy one uses up neither FreeNS nor our sockets."""
        deadline = Deadline(WORK_SECONDS)
        with self._changed:
            if self._in_progress[host] >= MAX_REQUESTS_A_HOST:
                reason = f"This host already has {MAX_REQUESTS_A_HOST} requests in progress."
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, reason)
            self._in_progress[host] += 1
            turns = self._turns.setdefault(host, threading.Semaphore(AT_ONCE_A_HOST))
        try:
            with turns:  # those ahead came first, so they are past their deadlines before this one
                yield Account(self.upstream.http, deadline)
        except FreensError as error:
            self.upstream.note_failure(error)
            raise upstream_failure(error) from None
        finally:
            with self._changed:
                self._in_progress -= Counter([host])
                self._changed.notify_all()


class HostRequest:
    """One request of one host."""

    def __init__(self, relay: Relay, caller: Caller, account: Account) -> None:
        self._relay = relay
        self._state = relay.state
        self._caller = caller
        self._account = account
        self.grant = self._current_grant()
        self._claims_at_first = self._state.claims(caller.host)

    def zones(self) -> set[Zone]:
        """Return the zones that the grant touches."""
        names = [name for chain in self.grant.chains for name in chain]
        zones = set(filter(None, map(self._account.zone_for, [*names, *self.grant.subtrees])))
        zones.update(
            each for each in self._account.zones().values() if self.grant.covers(each.name)
        )
        return zones

    def records(self, zone: Zone) -> list[Record]:
        facts = gather_facts(self._account, self._relay.hosts.current(), self.grant, [zone.name])
        return visible_records(self.grant, zone, facts, self._state.claims(self.grant.host))

    def delete(self, zone: Zone, number: int) -> None:
        for record in self._account.listing(zone).records:
            if record.id == number:
                claim = self._state.claim_on(record.name, record.content)
                name = claim.name if claim and claim.host == self.grant.host else record.name
                self.apply([Change(False, name, record.content, record.type)])
                return
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such record.")

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all the changes, or none if any is forbidden. A later one overrides an earlier."""
        for change in changes:
            check_change(self.grant, change)
        values = {change.value for change in changes if change.value}
        values.update(claim.value for change in changes for claim in self._own_claims(change))
        with self._relay.values.hold(self._account.deadline, values):
            additions: list[Change] = []
            removals: set[Claim] = set()
            for change in changes:
                if change.adds:
                    additions.append(change)
                    removals.difference_update(self._own_claims(change))
                else:
                    self._refuse_foreign(change)
                    additions = [each for each in additions if not self._undoes(change, each)]
                    removals.update(self._own_claims(change))
            if additions:
                self._add(additions, removals)
            for claim in remove_claims(self._account, self._state, removals):
                self._log("removed", claim)
        self._state.save()

    def _add(self, additions: Sequence[Change], removals: Collection[Claim]) -> None:
        self._refuse_if_hung_up()
        requests = self._follow(additions)
        targets = [name for request in requests for name in request.leads_to.values()]
        facts = gather_facts(self._account, self._relay.hosts.current(), self.grant, targets)
        self._check_room(requests, removals)
        with self._state.lock:  # or requests side by side could overfill a wildcard
            claims: dict[Claim, tuple[Request, Decision]] = {}
            for request in requests:
                decision = decide(self.grant, request, facts, [*self._state.claims(), *claims])
                if claim := self._claim_for(request, decision):
                    claims[claim] = request, decision
            self._state.claim(claims)
        if not self._state.save():  # before the create, in case we are killed
            self._state.release(claims)
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, UNWRITABLE, detail=self._state.error)

        def create(claim: Claim) -> None:
            request, decision = claims[claim]
            if decision.hiding:
                warning = hiding_warning(decision.hiding, decision.entry.zone.name)
                logger.warning("%s: %s", claim.host, warning)
            if not self._is_listed(*claim.key):
                ttl = self._account.settings.ttl
                self._account.create(decision.entry, ttl, lambda: self._recheck(request, facts))
                self._log("added", claim)

        # After a failure the claims stay unconfirmed, and the janitor removes what was stored.
        create_each(self._account, create, {claim.key: claim for claim in claims}.values())
        self._state.claim(claim._replace(is_confirmed=True) for claim in claims)
        if not all(request.value.startswith(PROBE_PREFIX) for request in requests):
            self._state.note(self.grant.host, challenged_at=time.time())

    def _follow(self, additions: Sequence[Change]) -> list[Request]:
        """Find out where the public DNS takes each name now."""
        sources = {change: challenge_names(self.grant, change.name) for change in additions}
        placer = Placer(self._account, self._relay.upstream.dns())
        outcomes = placer.place_all([name for names in sources.values() for name in names])
        targets = {}
        for name, outcome in outcomes.items():
            if isinstance(outcome, Misplaced):
                logger.warning("%s: %s", self.grant.host, outcome.diagnosis.problem)
            elif isinstance(outcome, FreensError):
                raise outcome
            else:
                targets[name] = outcome.name
        return [
            Request(change.name, str(change.value), {n: targets[n] for n in names if n in targets})
            for change, names in sources.items()
        ]

    def _claim_for(self, request: Request, decision: Decision) -> Claim | None:
        """Return the claim on a record, or None if someone else has put it there already."""
        host = self.grant.host
        name = decision.entry.name
        claim = Claim(host, request.name, decision.name, name, request.value, time.time())
        held = self._state.claim_on(*claim.key)
        is_listed = self._is_listed(*claim.key)
        if held and held.host != host and not is_listed:
            raise forbidden("Another host holds that value.", name)
        is_ours = held.host == host if held else not is_listed
        return claim if is_ours else None

    def _recheck(self, request: Request, facts: Facts) -> None:
        """Refuse a write whose client has gone, or whose grant has changed while it waited."""
        self._refuse_if_hung_up()
        grant = self._current_grant()
        if grant != self.grant:
            # Only what both grants allow: the facts were gathered for the earlier one.
            subtrees = tuple(base for base in grant.subtrees if self.grant.covers(base))
            decide(replace(grant, subtrees=subtrees), request, facts)

    def _refuse_if_hung_up(self) -> None:
        caller = self._caller
        if time.monotonic() - caller.arrived_at > HANG_UP_AFTER_SECONDS and caller.has_hung_up():
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The client hung up, so nothing was added.")

    def _current_grant(self) -> Grant:
        grant = self._relay.hosts.current().by_host.get(self._caller.host)
        if grant is None or self._caller.secret not in grant.secrets:
            raise Refusal(HTTPStatus.UNAUTHORIZED, "The secret has just been revoked.")
        return grant

    def _names_meant_by(self, change: Change) -> set[Name]:
        return {change.name, *(chain[-1] for chain in self.grant.chains_for(change.name))}

    def _undoes(self, removal: Change, addition: Change) -> bool:
        is_same_name = self._names_meant_by(removal) & self._names_meant_by(addition)
        return bool(is_same_name) and removal.value in (None, addition.value)

    def _own_claims(self, change: Change) -> list[Claim]:
        """Return the host's records that a change names, wherever their alias now leads."""
        names = self._names_meant_by(change)
        return [
            claim
            for claim in self._state.claims(self.grant.host)
            if change.value in (None, claim.value) and names & {claim.name, claim.asked}
        ]

    def _refuse_foreign(self, removal: Change) -> None:
        if removal.value is None or self._own_claims(removal):
            return
        # An overlapping retry may have removed the host's record since it was listed.
        was_ours = {claim.key for claim in self._claims_at_first}
        for name in self._names_meant_by(removal):
            key = (name, removal.value)
            if self._state.claim_on(*key) or (key not in was_ours and self._is_listed(*key)):
                raise forbidden("That record is not this host's.", name)

    def _check_room(self, requests: Sequence[Request], removals: Collection[Claim]) -> None:
        def is_full() -> bool:
            claims = set(self._state.claims(self.grant.host)).difference(removals)
            live = {(claim.asked, claim.value) for claim in claims}
            live.update((request.name, request.value) for request in requests)
            return len(live) > MAX_LIVE_RECORDS

        if is_full():  # some may have been swept away since
            old = [claim for claim in self._claims_at_first if claim.is_confirmed]
            self._state.release([claim for claim in old if not self._is_listed(*claim.key)])
        if is_full():
            reason = f"This host has {MAX_LIVE_RECORDS} live records. They will expire."
            raise forbidden(reason, requests[0].name)

    def _is_listed(self, record_name: Name, value: str) -> bool:
        return listed_entry(self._account, record_name, value) is not None

    def _log(self, verb: str, claim: Claim) -> None:
        logger.info("%s at %s: %s %s", claim.host, self._caller.peer, verb, claim.line)


def gather_facts(account: Account, grants: Grants, grant: Grant, names: Iterable[Name]) -> Facts:
    """List the zones of these names, or all zones for a subtree, since any may hold an alias."""
    zones = set(filter(None, map(account.zone_for, names)))
    if grant.subtrees:
        zones.update(account.all_zones().values())
    listings = account.listings(zones)
    return Facts(account.zones(), listings, grants.aliases, account.settings.allow_hiding)


def listed_entry(account: Account, record_name: Name, value: str) -> Entry | None:
    zone = account.zone_for(record_name)
    entry = Entry(zone, record_name, "TXT", value) if zone else None
    return entry if entry and account.listing(entry.zone).find(entry) else None


def remove_claims(account: Account, state: State, claims: Collection[Claim]) -> list[Claim]:
    """Delete the records of these claims, and return the claims whose records were there."""
    listed = {}
    for claim in claims:
        if entry := listed_entry(account, *claim.key):
            listed[claim] = entry
    _, left = remove_entries(account, listed.values())
    if left:
        raise left_behind(left, next(iter(left.values())))
    # A create that got no answer may yet land, so its claim stays until it expires.
    state.release(claim for claim in claims if claim.is_confirmed or claim in listed)
    return list(listed)
