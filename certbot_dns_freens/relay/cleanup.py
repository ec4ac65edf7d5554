"""Delete a relay client's TXT record when it is too old, or when the client loses access."""

from __future__ import annotations

import logging
import time

from dns.name import Name

from ..freens.api import Account
from ..freens.deadline import Deadline
from ..freens.errors import FreensError
from .decision import Request, challenge_names, decide
from .permissions import Grants
from .refusals import Refusal
from .relay import Relay, remove_record
from .state import OwnedRecord

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
RETRY_SECONDS = 15
# If FreeNS did not answer a request to create a record, the record may still appear during this
# time.
UNCONFIRMED_SECONDS = 90


class RecordCleaner:
    """A background task that deletes the TXT records that the relay's clients have left behind.

    Each record is deleted when it is older than `lifetime` seconds. It is deleted earlier if the
    user revokes the client's access to the relay, or to the record's domain.
    """

    def __init__(self, relay: Relay, lifetime: int) -> None:
        self._relay = relay
        self._state = relay.state
        self._lifetime = lifetime
        self._grants: Grants | None = None  # The grants from the last valid hosts file.
        # The records to check again, because their host's grant has changed.
        self._to_review: set[tuple[Name, str]] = set()
        self._paused_until = 0.0

    def run(self, deadline: Deadline) -> None:
        # This only logs a problem. The relay starts even while FreeNS is down.
        self._relay.upstream.problem()
        while True:
            deadline.sleep(POLL_SECONDS)
            self._note_changed_grants()
            if time.monotonic() >= self._paused_until:
                self._review(Account(self._relay.upstream.http, deadline, retry_seconds=0))

    def _note_changed_grants(self) -> None:
        self._relay.hosts.refresh()
        # Use the last valid hosts file, so that a missing, empty or invalid file does not cause
        # records to be deleted.
        grants = self._relay.hosts.last_valid
        if grants is None or grants is self._grants:
            return
        self._state.set_hosts(grants.by_host)
        for owned in self._state.owned_records():
            before = self._grants.by_host.get(owned.host) if self._grants else None
            if before is None or before != grants.by_host.get(owned.host):
                self._to_review.add(owned.key)
        self._grants = grants
        self._paused_until = 0

    def _review(self, account: Account) -> None:
        """Delete the TXT records that relay clients have left behind.

        A record is deleted if it is too old, or if its client has lost the permission for the
        domain. Errors are caught for each record, so a failure in one zone does not block other
        zones.
        """
        owned_records = self._state.owned_records()
        keys = [
            each.key
            for each in owned_records
            if each.key in self._to_review or self._has_expired(each)
        ]
        self._to_review.intersection_update(keys)
        problems = set()
        with self._relay.values.hold(account.deadline, [value for _, value in keys]):
            for key in keys:
                try:
                    if owned := self._state.find_record(*key):
                        self._remove_if_stale(account, owned)
                    self._to_review.discard(key)
                except FreensError as error:
                    account.deadline.check()
                    self._paused_until = time.monotonic() + RETRY_SECONDS
                    self._relay.upstream.note_failure(error)
                    problems.add(error.diagnosis.problem)
        for problem in problems:
            logger.error("%s", problem)

    def _remove_if_stale(self, account: Account, owned: OwnedRecord) -> None:
        has_expired = self._has_expired(owned)
        if has_expired or not self._is_allowed(account, owned):
            if remove_record(account, self._state, owned):
                reason = (
                    "has expired" if has_expired else "is no longer allowed by the host's grant"
                )
                logger.info(
                    "Removed a record that host %s had created, because the record %s: %s",
                    owned.host,
                    reason,
                    owned.line,
                )
            if has_expired:
                self._state.forget(owned)

    def _has_expired(self, owned: OwnedRecord) -> bool:
        lifetime = self._lifetime if owned.is_confirmed else UNCONFIRMED_SECONDS
        return time.time() - owned.made_at > lifetime

    def _is_allowed(self, account: Account, owned: OwnedRecord) -> bool:
        """Return True if the client that created this TXT record is still allowed to create it."""
        if self._grants is None or owned.key not in self._to_review:
            return True
        grant = self._grants.by_host.get(owned.host)
        if grant is None:
            return False
        resolved_names = dict.fromkeys(challenge_names(grant, owned.asked), owned.name)
        snapshot = self._relay.fetch_snapshot(account, self._grants, grant, [owned.name])
        try:
            decision = decide(grant, Request(owned.asked, owned.value, resolved_names), snapshot)
        except Refusal:
            return False
        return bool(decision.entry.name == owned.record_name)
