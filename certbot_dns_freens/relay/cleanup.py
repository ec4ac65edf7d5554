"""Removing the records that have expired, and those that their hosts may no longer have."""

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
from .relay import Relay, remove_claim
from .state import Claim

logger = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
RETRY_SECONDS = 15
UNCONFIRMED_SECONDS = 90  # time for a create that got no answer to land


class Janitor:
    """Removes, in the background, the records that hosts have left or may no longer have."""

    def __init__(self, relay: Relay, lifetime: int) -> None:
        self._relay = relay
        self._state = relay.state
        self._lifetime = lifetime
        self._grants: Grants | None = None  # as in the last hosts file that was sound
        self._to_review: set[tuple[Name, str]] = set()  # their hosts' grants have changed
        self._paused_until = 0.0

    def run(self, deadline: Deadline) -> None:
        self._relay.link.problem()  # for the log: the relay starts even while FreeNS is down
        while True:
            deadline.sleep(ROUND_SECONDS)
            self._note_changed_grants()
            if time.monotonic() >= self._paused_until:
                self._review(Account(self._relay.link.http, deadline, retry_seconds=0))

    def _note_changed_grants(self) -> None:
        self._relay.hosts.refresh()
        # A file that is missing, empty or damaged takes nobody's records away.
        grants = self._relay.hosts.last_sound
        if grants is None or grants is self._grants:
            return
        self._state.know_only(grants.by_host)
        for claim in self._state.claims():
            before = self._grants.by_host.get(claim.host) if self._grants else None
            if before is None or before != grants.by_host.get(claim.host):
                self._to_review.add(claim.key)
        self._grants = grants
        self._paused_until = 0

    def _review(self, account: Account) -> None:
        """Handle each record by itself, so that a zone that fails holds up no other."""
        claims = self._state.claims()
        keys = [
            each.key for each in claims if each.key in self._to_review or self._has_expired(each)
        ]
        self._to_review.intersection_update(keys)
        problems = set()
        with self._relay.values.hold(account.deadline, [value for _, value in keys]):
            for key in keys:
                try:
                    if claim := self._state.claim_on(*key):
                        self._remove_if_over(account, claim)
                    self._to_review.discard(key)
                except FreensError as error:
                    account.deadline.check()
                    self._paused_until = time.monotonic() + RETRY_SECONDS
                    self._relay.link.note_failure(error)
                    problems.add(error.diagnosis.problem)
        for problem in problems:
            logger.error("%s", problem)

    def _remove_if_over(self, account: Account, claim: Claim) -> None:
        has_expired = self._has_expired(claim)
        if has_expired or not self._is_allowed(account, claim):
            if remove_claim(account, self._state, claim):
                reason = (
                    "has expired" if has_expired else "is no longer allowed by the host's grant"
                )
                logger.info("%s: removed %s, because the record %s", claim.host, claim.line, reason)
            if has_expired:
                self._state.release(claim)

    def _has_expired(self, claim: Claim) -> bool:
        lifetime = self._lifetime if claim.is_confirmed else UNCONFIRMED_SECONDS
        return time.time() - claim.made_at > lifetime

    def _is_allowed(self, account: Account, claim: Claim) -> bool:
        """Tell whether the same request would get the same record now."""
        if self._grants is None or claim.key not in self._to_review:
            return True
        grant = self._grants.by_host.get(claim.host)
        if grant is None:
            return False
        leads_to = dict.fromkeys(challenge_names(grant, claim.asked), claim.name)
        facts = self._relay.gather_facts(account, self._grants, grant, [claim.name])
        try:
            decision = decide(grant, Request(claim.asked, claim.value, leads_to), facts)
        except Refusal:
            return False
        return bool(decision.entry.name == claim.record_name)
