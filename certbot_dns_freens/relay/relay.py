"""Carry out the requests of the relay's clients through the FreeNS API.

HTTP requests and RFC 2136 updates both use this module. The authorization rules are in the
`decision` module.
"""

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
from ..freens.diagnosis.wildcards import explain_wildcard_outage
from ..freens.errors import (
    NEEDS_RELAY_ADMIN,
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
from .decision import (
    AccountSnapshot,
    Change,
    Request,
    challenge_names,
    check_change,
    decide,
    visible_records,
)
from .hosts_file import HostsFile
from .permissions import Grant, Grants, short_hash
from .refusals import UNKNOWN_HOST, Refusal, forbidden
from .state import OwnedRecord, State
from .upstream import Upstream

logger = logging.getLogger(__name__)

# lego gives up on a request after 30 seconds, and the relay needs time to send an error reply.
WORK_SECONDS = 21
MAX_REQUESTS_PER_HOST = 100
MAX_ACTIVE_PER_HOST = 4
MAX_LIVE_RECORDS = 250
# Some clients close their side of the connection and then wait for the reply. That looks the same
# as a disconnect, so a closed connection is ignored for this long after a request arrives.
DISCONNECT_GRACE_SECONDS = 1
UNWRITABLE = "The relay cannot write its state file."


@dataclass(frozen=True)
class Caller:
    """The authenticated client that sent a request to the relay."""

    host: str
    secret: str = field(repr=False)
    peer: str
    has_disconnected: Callable[[], bool] = lambda: False
    arrived_at: float = field(default_factory=time.monotonic)


class Relay:
    """The running relay, shared by all requests.

    It holds the connection to FreeNS, the permissions of the clients, and the request limits.
    """

    def __init__(self, upstream: Upstream, hosts: HostsFile, state: State) -> None:
        self.upstream = upstream
        self.hosts = hosts
        self.state = state
        # One lock for each TXT value, held from reading the zone's records until the write is done.
        # A client's retry can then safely overlap its first attempt.
        self.values = KeyedLock()
        self._changed = threading.Condition()
        self._in_progress: Counter[str] = Counter()
        self._host_slots: dict[str, threading.Semaphore] = {}

    @contextmanager
    def serve(self, caller: Caller) -> Iterator[HostRequest]:
        self.state.note(caller.host, secret_used=short_hash(caller.secret))
        with self._request_slot(caller.host) as account:
            yield HostRequest(self, caller, account)

    def refuse(self, error: Exception, host: str, peer: str) -> Refusal:
        """Log a refused request, and save the reason so that `freens-acme grants` can show it."""
        refusal = Refusal.of(error)
        refusal.log(host, peer)
        if host in self.hosts.last_read.by_host:
            text = ": ".join(filter(None, [refusal.shown_name, refusal.reason]))
            self.state.note(host, refused_at=time.time(), refusal=printable(text))
        return refusal

    def problems(self) -> list[str]:
        """Return the problems that stop the relay from serving requests, for `/healthz`.

        That endpoint needs no authentication, so the messages contain no private details.
        """
        unwritable = self.state.error and UNWRITABLE
        hosts_problem = self.hosts.refresh()
        has_subtrees = any(grant.subtrees for grant in self.hosts.last_read.by_host.values())
        api_problem = self.upstream.problem()
        if has_subtrees and not api_problem:
            api_problem = self.upstream.subtree_problem()
        return list(filter(None, [hosts_problem, api_problem, unwritable]))

    def fetch_snapshot(
        self, account: Account, grants: Grants, grant: Grant, names: Iterable[Name]
    ) -> AccountSnapshot:
        """Fetch the DNS records that the relay needs to authorize a request.

        - `grants`: the permissions of all clients.
        - `grant`: the permissions of the client that sent the request.
        - `names`: the DNS names in the request.

        Normally, only the zones that contain `names` are fetched. If the client is allowed to use
        all subdomains of a domain, every zone is fetched.
        """
        # A name in another zone, such as _acme-challenge.example.org, might be a CNAME that points
        # to a granted subdomain. By writing a TXT record there, the client could validate
        # example.org. The relay can prevent this only if it knows about the CNAME.
        records_by_zone = account.records_by_zone(filter(None, map(account.zone_for, names)))
        if grant.subtrees:
            others = [zone for zone in account.all_zones().values() if zone not in records_by_zone]
            # The other zones are only searched for CNAME records, so cached data is good enough.
            records_by_zone |= self.upstream.recent_records_by_zone(account, others)
        return AccountSnapshot(
            account.zones(), records_by_zone, grants.aliases, account.settings.allow_hiding
        )

    def apex_of(self, name: Name) -> Name | None:
        """Return the zone name that the relay gives in answer to an SOA query for `name`.

        An RFC 2136 client sends such a query before an update, to find out which zone to update.

        Normally, the result is the FreeNS zone that contains `name`. If `name` is in a granted
        domain that is hosted at another DNS provider, the result is that domain.

        If `name` has nothing to do with any client's grant, return None.
        """
        name = name.canonicalize()
        grants = self.hosts.current()
        if not any(
            len(above) > 2 and above in grants.names_and_parents for above in ancestors(name)
        ):
            return None
        with self._request_slot(UNKNOWN_HOST) as account:
            zone = account.zone_for(name)
        if zone and zone.name in grants.names_and_parents:
            return zone.name
        return next((above for above in ancestors(name) if above in grants.domains), None)

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_progress, seconds)

    @contextmanager
    def _request_slot(self, host: str) -> Iterator[Account]:
        """A context manager that limits the number of parallel requests from the client `host`.

        It waits until the client is allowed to start another request, and then yields an `Account`
        for calling the FreeNS API. Without this limit, one busy client could use up the capacity of
        the FreeNS API, or all of the relay's sockets.

        A `FreensError` in the `with` block is converted to a `Refusal` with HTTP status 502.
        """
        deadline = Deadline(WORK_SECONDS)
        with self._changed:
            if self._in_progress[host] >= MAX_REQUESTS_PER_HOST:
                reason = (
                    f"This host already has {MAX_REQUESTS_PER_HOST} requests in progress, which is "
                    "the relay's limit."
                )
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, reason)
            self._in_progress[host] += 1
            slots = self._host_slots.setdefault(host, threading.Semaphore(MAX_ACTIVE_PER_HOST))
        try:
            # This wait needs no timeout: the requests ahead started earlier, so their deadlines
            # pass before this request's deadline.
            with slots:
                yield Account(self.upstream.http, deadline)
        except FreensError as error:
            self.upstream.note_failure(error)
            cause = "The relay's request to FreeNS failed"
            # Do not reply with HTTP 401, because the host would report its own secret as wrong.
            if isinstance(error, KeyRejected):
                cause = "FreeNS rejected the relay's API key"
            reason = f"{cause}. See the relay's log for details."
            if isinstance(error, ApiError) and not isinstance(error, RetriesExhausted):
                reason += f" {NEEDS_RELAY_ADMIN}"
            raise Refusal(HTTPStatus.BAD_GATEWAY, reason, log_message=f"{cause}. {error}") from None
        finally:
            with self._changed:
                self._in_progress -= Counter([host])
                self._changed.notify_all()


class HostRequest:
    """The operations that an authenticated client can perform during one request to the relay."""

    def __init__(self, relay: Relay, caller: Caller, account: Account) -> None:
        self._relay = relay
        self._state = relay.state
        self._caller = caller
        self._account = account
        self.grant = self._current_grant()
        self._keys_at_start = {owned.key for owned in self._state.owned_records(caller.host)}

    def zones(self) -> set[Zone]:
        """Return the FreeNS zones that contain this client's domains or their CNAME targets."""
        names = [name for chain in self.grant.chains for name in chain]
        zones = set(filter(None, map(self._account.zone_for, [*names, *self.grant.subtrees])))
        zones.update(
            each for each in self._account.zones().values() if self.grant.covers(each.name)
        )
        return zones

    def records(self, zone: Zone) -> list[Record]:
        snapshot = self._relay.fetch_snapshot(
            self._account, self._relay.hosts.current(), self.grant, [zone.name]
        )
        return visible_records(
            self.grant, zone, snapshot, self._state.owned_records(self.grant.host)
        )

    def delete(self, zone: Zone, number: int) -> None:
        for record in self._account.zone_records(zone).records:
            if record.id == number:
                owned = self._state.find_record(record.name, record.content)
                name = owned.name if owned and owned.host == self.grant.host else record.name
                self.apply([Change(False, name, record.content, record.type)])
                return
        raise Refusal(HTTPStatus.NOT_FOUND, "The zone has no record with the requested ID.")

    def apply(self, changes: Sequence[Change]) -> None:
        """Add and remove TXT records in the given order.

        First check the type, name and value of every record, and refuse the whole request if one of
        them is not allowed. Other checks, such as the limit on the number of records, run as each
        change is made. If one of those checks fails, the earlier changes are not undone.
        """
        for change in changes:
            check_change(self.grant, change)
        for change in changes:
            if change.value:
                values = [change.value]
            else:
                values = [owned.value for owned in self._matching_records(change)]
            with self._relay.values.hold(self._account.deadline, values):
                if change.adds and change.value:
                    self._add(Request(change.name, change.value, self._follow_cnames(change.name)))
                else:
                    self._remove(change)
            self._account = self._account.with_empty_cache()
        self._state.save()

    def _follow_cnames(self, name: Name) -> dict[Name, Name]:
        """Map each `_acme-challenge` name in a relay client's request to its final CNAME target.

        Suppose that _acme-challenge.app.example.com is a CNAME to acme.example.com. The client can
        send the `_acme-challenge` name or the target as `name`. In both cases, the result is:

            {_acme-challenge.app.example.com: acme.example.com}

        If several of the client's domains use the same CNAME target, the dict has an entry for each
        domain. A name without a CNAME record is mapped to itself. If a CNAME chain ends outside the
        FreeNS account, log a warning and leave that name out.
        """
        self._refuse_if_disconnected()
        placer = Placer(self._account, self._relay.upstream.dns(), for_relay=True)
        targets = {}
        for source in challenge_names(self.grant, name):
            try:
                targets[source] = placer.place(source).name
            except Misplaced as error:
                logger.warning(
                    "Problem with a request from host %s: %s",
                    self.grant.host,
                    error.diagnosis.problem,
                )
        return targets

    def _add(self, request: Request) -> None:
        host = self.grant.host
        state = self._state
        grants = self._relay.hosts.current()
        snapshot = self._relay.fetch_snapshot(
            self._account, grants, self.grant, request.resolved_names.values()
        )
        # Without the lock, concurrent requests could exceed the limit of TXT values at a wildcard.
        with state.lock:
            name, entry, conflict = decide(self.grant, request, snapshot, state.owned_records())
            owned = OwnedRecord(host, request.name, name, entry.name, request.value, time.time())
            held = state.find_record(*owned.key)
            is_listed = snapshot.zone_records(entry.zone).find(entry)
            if is_listed and not (held and held.host == host):
                # Someone else created this record. Do not make this host its owner, because the
                # host could then delete it.
                return
            if held and held.host != host:
                raise forbidden(
                    "Another host has already requested the same TXT record.", entry.name
                )
            if not held and len(state.owned_records(host)) >= MAX_LIVE_RECORDS:
                reason = (
                    f"This host already has {MAX_LIVE_RECORDS} TXT records, which is the relay's "
                    "limit. Remove some records, or wait until they expire."
                )
                raise forbidden(reason, request.name)
            state.track(owned)
        # Save the owner before creating the record, in case the relay is killed in between.
        if not state.save():
            state.forget(owned)
            reason = f"{UNWRITABLE} {NEEDS_RELAY_ADMIN}"
            log_message = f"{UNWRITABLE} {state.error}"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, reason, log_message=log_message)
        if conflict:
            logger.warning(
                "Problem with a request from host %s: %s",
                host,
                explain_wildcard_outage(conflict, entry.zone.name),
            )
        if not is_listed:
            # If this request fails, the record stays unconfirmed. If FreeNS stored the record
            # anyway, `RecordCleaner` removes it later.
            ttl = challenge_ttl(entry.name, self._account.settings.ttl)
            self._account.create(entry, ttl, lambda: self._recheck(request, snapshot))
            logger.info("Host %s at %s added the record %s", host, self._caller.peer, owned.line)
        state.track(owned._replace(is_confirmed=True))
        if not request.value.startswith(PROBE_PREFIX):
            state.note(host, challenged_at=time.time())

    def _remove(self, change: Change) -> None:
        owned_records = self._matching_records(change)
        for owned in owned_records:
            if remove_record(self._account, self._state, owned):
                logger.info(
                    "Host %s at %s removed the record %s", owned.host, self._caller.peer, owned.line
                )
        if change.value and not owned_records:
            for name in self._names_to_match(change):
                key = (name, change.value)
                # If the host owned the record when this request started, a concurrent retry may
                # have just removed it. The fetched records may still show it, which is not an
                # error.
                is_listed = key not in self._keys_at_start and listed_records(self._account, *key)
                if is_listed or self._state.find_record(*key):
                    raise forbidden(
                        "This host may not delete a record that it did not create.", name
                    )

    def _recheck(self, request: Request, snapshot: AccountSnapshot) -> None:
        """Check that the client is still connected, and is still allowed to create its TXT record.

        Raise `Refusal` if either check fails. This method runs just before each attempt to create
        the record. A request can wait for some time, and the user can change the client's
        permissions during that time.
        """
        self._refuse_if_disconnected()
        grant = self._current_grant()
        if grant != self.grant:
            # Allow only what both the old and the new grant allow, because the DNS data was fetched
            # for the old grant.
            subtrees = tuple(base for base in grant.subtrees if self.grant.covers(base))
            decide(replace(grant, subtrees=subtrees), request, snapshot)

    def _refuse_if_disconnected(self) -> None:
        caller = self._caller
        if (
            time.monotonic() - caller.arrived_at > DISCONNECT_GRACE_SECONDS
            and caller.has_disconnected()
        ):
            raise Refusal(
                HTTPStatus.REQUEST_TIMEOUT,
                "The host had already disconnected, so the TXT record was not added.",
            )

    def _current_grant(self) -> Grant:
        grant = self._relay.hosts.current().by_host.get(self._caller.host)
        if grant is None or self._caller.secret not in grant.secrets:
            raise Refusal(
                HTTPStatus.UNAUTHORIZED,
                "This host's secret was revoked while the request was in progress.",
            )
        return grant

    def _names_to_match(self, change: Change) -> set[Name]:
        return {change.name, *(chain[-1] for chain in self.grant.chains_for(change.name))}

    def _matching_records(self, change: Change) -> list[OwnedRecord]:
        """Return this client's own TXT records that match a delete request (`change`).

        The record's name must be either the requested name or the CNAME target of the requested
        name. If the request has a TXT value, the value must match too.
        """
        names = self._names_to_match(change)
        return [
            owned
            for owned in self._state.owned_records(self.grant.host)
            if change.value in (None, owned.value) and names & {owned.name, owned.asked}
        ]


def listed_records(account: Account, record_name: Name, value: str) -> list[Record]:
    zone = account.zone_for(record_name)
    return account.zone_records(zone).find(Entry(zone, record_name, "TXT", value)) if zone else []


def remove_record(account: Account, state: State, owned: OwnedRecord) -> bool:
    """Delete a relay client's TXT record from FreeNS. Return True if the record existed."""
    records = listed_records(account, *owned.key)
    for record in records:
        account.delete(record)
    # If FreeNS never answered the request to create the record, the record may still appear. Keep
    # tracking such a record until it expires.
    if records or owned.is_confirmed:
        state.forget(owned)
    return bool(records)
