"""Carrying out a host's request, in any protocol. `decision` says what is allowed."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Callable

from dns.name import Name

from ..freens.api import Account
from ..freens.deadline import Deadline
from ..freens.diagnosis.wildcards import hiding_warning
from ..freens.errors import (
    FOR_THE_RELAYS_OWNER,
    ApiError,
    FreensError,
    KeyRejected,
    Misplaced,
    RetriesExhausted,
    printable,
)
from ..freens.names import ancestors
from ..freens.placement import Placer
from ..freens.records import PROBE_PREFIX, Entry, Record, Zone, challenge_ttl
from ..freens.threads import KeyedLock
from .decision import Change, Facts, Request, challenge_names, check_change, decide, visible_records
from .hosts_file import Hosts
from .permissions import Grant, Grants, hint_of
from .refusals import STRANGER, Refusal, forbidden
from .state import Claim, State
from .upstream import FreensLink

logger = logging.getLogger(__name__)

WORK_SECONDS = 21  # lego stops listening after 30 s, and there must be time to say why
MAX_REQUESTS_A_HOST = 100
AT_ONCE_A_HOST = 4
MAX_LIVE_RECORDS = 250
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

    def __init__(self, link: FreensLink, hosts: Hosts, state: State) -> None:
        self.link = link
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
        unwritable = self.state.error and UNWRITABLE
        hosts_problem = self.hosts.refresh()
        has_subtrees = any(grant.subtrees for grant in self.hosts.last_read.by_host.values())
        link_problem = self.link.problem()
        if has_subtrees and not link_problem:
            link_problem = self.link.subtree_problem()
        return list(filter(None, [hosts_problem, link_problem, unwritable]))

    def gather_facts(
        self, account: Account, grants: Grants, grant: Grant, names: Iterable[Name]
    ) -> Facts:
        """List the zones of these names, and for a subtree all others: any may hold an alias."""
        listings = account.listings(filter(None, map(account.zone_for, names)))
        if grant.subtrees:
            others = [zone for zone in account.all_zones().values() if zone not in listings]
            listings |= self.link.recent_listings(account, others)
        return Facts(account.zones(), listings, grants.aliases, account.settings.allow_hiding)

    def apex_of(self, name: Name) -> Name | None:
        """Return the zone that an RFC 2136 client should name, if some grant concerns it."""
        name = name.canonicalize()
        grants = self.hosts.current()
        if not any(
            len(above) > 2 and above in grants.names_on_the_way for above in ancestors(name)
        ):
            return None
        with self._turn(STRANGER) as account:
            zone = account.zone_for(name)
        if zone and zone.name in grants.names_on_the_way:
            return zone.name
        return next((above for above in ancestors(name) if above in grants.domains), None)

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_progress, seconds)

    @contextmanager
    def _turn(self, host: str) -> Iterator[Account]:
        """Limit a host's requests, so that a busy one uses up neither FreeNS nor our sockets."""
        deadline = Deadline(WORK_SECONDS)
        with self._changed:
            if self._in_progress[host] >= MAX_REQUESTS_A_HOST:
                reason = (
                    f"This host already has {MAX_REQUESTS_A_HOST} requests in progress, which is "
                    "the relay's limit. Try again later."
                )
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, reason)
            self._in_progress[host] += 1
            turns = self._turns.setdefault(host, threading.Semaphore(AT_ONCE_A_HOST))
        try:
            with turns:  # those ahead came first, so they are past their deadlines before this one
                yield Account(self.link.http, deadline)
        except FreensError as error:
            self.link.note_failure(error)
            cause = "The relay's request to FreeNS failed"
            if isinstance(error, KeyRejected):  # never 401, or the host would blame its own secret
                cause = "FreeNS rejected the relay's API key"
            reason = f"{cause}. See the relay's log for details."
            if isinstance(error, ApiError) and not isinstance(error, RetriesExhausted):
                reason += f" {FOR_THE_RELAYS_OWNER}"
            raise Refusal(HTTPStatus.BAD_GATEWAY, reason, detail=error) from None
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
        self._keys_at_first = {claim.key for claim in self._state.claims(caller.host)}

    def zones(self) -> set[Zone]:
        """Return the zones that the grant touches."""
        names = [name for chain in self.grant.chains for name in chain]
        zones = set(filter(None, map(self._account.zone_for, [*names, *self.grant.subtrees])))
        zones.update(
            each for each in self._account.zones().values() if self.grant.covers(each.name)
        )
        return zones

    def records(self, zone: Zone) -> list[Record]:
        facts = self._relay.gather_facts(
            self._account, self._relay.hosts.current(), self.grant, [zone.name]
        )
        return visible_records(self.grant, zone, facts, self._state.claims(self.grant.host))

    def delete(self, zone: Zone, number: int) -> None:
        for record in self._account.listing(zone).records:
            if record.id == number:
                claim = self._state.claim_on(record.name, record.content)
                name = claim.name if claim and claim.host == self.grant.host else record.name
                self.apply([Change(False, name, record.content, record.type)])
                return
        raise Refusal(HTTPStatus.NOT_FOUND, "The zone has no record with the requested ID.")

    def apply(self, changes: Sequence[Change]) -> None:
        """Make the changes in order, unless any is for a name or a type outside the grant."""
        for change in changes:
            check_change(self.grant, change)
        for change in changes:
            if change.value:
                values = [change.value]
            else:
                values = [claim.value for claim in self._own_claims(change)]
            with self._relay.values.hold(self._account.deadline, values):
                if change.adds and change.value:
                    self._add(Request(change.name, change.value, self._follow(change.name)))
                else:
                    self._remove(change)
            self._account = self._account.afresh()
        self._state.save()

    def _follow(self, name: Name) -> dict[Name, Name]:
        """Find out where the public DNS takes the challenge names that a client may mean."""
        self._refuse_if_hung_up()
        placer = Placer(self._account, self._relay.link.dns(), for_relay=True)
        targets = {}
        for source in challenge_names(self.grant, name):
            try:
                targets[source] = placer.place(source).name
            except Misplaced as error:
                logger.warning("%s: %s", self.grant.host, error.diagnosis.problem)
        return targets

    def _add(self, request: Request) -> None:
        host = self.grant.host
        state = self._state
        grants = self._relay.hosts.current()
        facts = self._relay.gather_facts(
            self._account, grants, self.grant, request.leads_to.values()
        )
        with state.lock:  # or requests side by side could overfill a wildcard
            name, entry, hiding = decide(self.grant, request, facts, state.claims())
            claim = Claim(host, request.name, name, entry.name, request.value, time.time())
            held = state.claim_on(*claim.key)
            is_listed = facts.listing(entry.zone).find(entry)
            if is_listed and not (held and held.host == host):
                return  # to ask for someone else's record does not make it this host's
            if held and held.host != host:
                raise forbidden(
                    "Another host has already requested the same TXT record.", entry.name
                )
            if not held and len(state.claims(host)) >= MAX_LIVE_RECORDS:
                reason = (
                    f"This host already has {MAX_LIVE_RECORDS} TXT records, which is the relay's "
                    "limit. Remove some records, or wait until they expire."
                )
                raise forbidden(reason, request.name)
            state.claim(claim)
        if not state.save():  # before the create, in case we are killed
            state.release(claim)
            reason = f"{UNWRITABLE} {FOR_THE_RELAYS_OWNER}"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, reason, detail=state.error)
        if hiding:
            logger.warning("%s: %s", host, hiding_warning(hiding, entry.zone.name))
        if not is_listed:
            # After a failure the claim stays unconfirmed, and the janitor removes what was stored.
            ttl = challenge_ttl(entry.name, self._account.settings.ttl)
            self._account.create(entry, ttl, lambda: self._recheck(request, facts))
            logger.info("%s at %s: added %s", host, self._caller.peer, claim.line)
        state.claim(claim._replace(is_confirmed=True))
        if not request.value.startswith(PROBE_PREFIX):
            state.note(host, challenged_at=time.time())

    def _remove(self, change: Change) -> None:
        claims = self._own_claims(change)
        for claim in claims:
            if remove_claim(self._account, self._state, claim):
                logger.info("%s at %s: removed %s", claim.host, self._caller.peer, claim.line)
        if change.value and not claims:
            for name in self._names_meant_by(change):
                key = (name, change.value)
                # An overlapping retry may have removed the host's record since it was listed.
                is_listed = key not in self._keys_at_first and listed_records(self._account, *key)
                if is_listed or self._state.claim_on(*key):
                    raise forbidden(
                        "This host may not delete a record that it did not create.", name
                    )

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
            raise Refusal(
                HTTPStatus.REQUEST_TIMEOUT,
                "The client closed the connection, so the TXT record was not added.",
            )

    def _current_grant(self) -> Grant:
        grant = self._relay.hosts.current().by_host.get(self._caller.host)
        if grant is None or self._caller.secret not in grant.secrets:
            raise Refusal(
                HTTPStatus.UNAUTHORIZED,
                "This host's secret was revoked while the request was in progress.",
            )
        return grant

    def _names_meant_by(self, change: Change) -> set[Name]:
        return {change.name, *(chain[-1] for chain in self.grant.chains_for(change.name))}

    def _own_claims(self, change: Change) -> list[Claim]:
        """Return the host's records that a change names, wherever their alias now leads."""
        names = self._names_meant_by(change)
        return [
            claim
            for claim in self._state.claims(self.grant.host)
            if change.value in (None, claim.value) and names & {claim.name, claim.asked}
        ]


def listed_records(account: Account, record_name: Name, value: str) -> list[Record]:
    zone = account.zone_for(record_name)
    return account.listing(zone).find(Entry(zone, record_name, "TXT", value)) if zone else []


def remove_claim(account: Account, state: State, claim: Claim) -> bool:
    """Delete a claim's record, and return whether it was there."""
    records = listed_records(account, *claim.key)
    for record in records:
        account.delete(record)
    # A create that got no answer may yet land, so its claim stays until it expires.
    if records or claim.is_confirmed:
        state.release(claim)
    return bool(records)
