"""Removing the records that hosts have left behind, and those of hosts that were revoked."""

from __future__ import annotations

import logging
import time

from ..freens.client import Client
from ..freens.context import Context
from ..freens.errors import FreensError
from ..freens.records import Entry
from .grants import Grant, Grants
from .hosts import Hosts
from .state import Claim, State
from .upstream import Upstream

logger = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
RETRY_SECONDS = 15
UNCONFIRMED_SECONDS = 90  # time for a create that got no answer to land


class Janitor:
    def __init__(self, upstream: Upstream, hosts: Hosts, state: State, lifetime: int) -> None:
        self._upstream = upstream
        self._hosts = hosts
        self._state = state
        self._lifetime = lifetime
        self._seen: Grants | None = None

    def run(self, ctx: Context) -> None:
        while True:
            ctx.sleep(ROUND_SECONDS)
            claims = self._claims_that_are_over()
            if not claims:
                continue
            client = self._upstream.client
            try:
                with client.call() as call:
                    self._remove(call, client, claims)
            except FreensError as error:
                ctx.check()
                logger.error("%s", error.diagnosis.problem)
                ctx.sleep(RETRY_SECONDS)

    def _claims_that_are_over(self) -> dict[Claim, str]:
        """Each with the reason."""
        claims = self._state.claims()  # first, so that none is newer than the grants
        # A file that is missing or damaged takes nobody's records away.
        is_sound = self._hosts.refresh() is None
        grants = self._hosts.grants
        if is_sound and grants is not self._seen:
            self._seen = grants
            self._state.know_only(grants.by_host)
        over = {}
        for claim in claims:
            lifetime = self._lifetime if claim.is_confirmed else UNCONFIRMED_SECONDS
            grant = grants.by_host.get(claim.host)
            if time.time() - claim.made_at > lifetime:
                over[claim] = "it has expired"
            elif is_sound and claim.is_confirmed and not _is_allowed(claim, grant):
                over[claim] = "its grant has ended"
        return over

    def _remove(self, ctx: Context, client: Client, claims: dict[Claim, str]) -> None:
        listed: dict[Entry, Claim] = {}
        for claim in claims:
            zone = client.zone_for(ctx, claim.record_name)
            entry = Entry(zone, claim.record_name, "TXT", claim.value) if zone else None
            if entry and client.listing(ctx, entry.zone).find(entry):
                listed[entry] = claim
            else:
                self._state.release([claim])

        def is_unchanged(entry: Entry) -> bool:
            return self._state.claim_on(entry.name, entry.content) == listed[entry]

        if listed:
            client.remove(ctx, listed, only=is_unchanged)
        for entry in filter(is_unchanged, listed):
            claim = listed[entry]
            logger.info("%s: removed %s, since %s", claim.host, entry, claims[claim])
        self._state.release(listed.values())


def _is_allowed(claim: Claim, grant: Grant | None) -> bool:
    if grant is None or not grant.may_write(claim.name):
        return False
    return not claim.is_at_wildcard or grant.covers(claim.record_name.parent())
