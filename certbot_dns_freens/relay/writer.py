"""Writing a host's records, each under a claim, so that the relay never removes any other."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Sequence
from http import HTTPStatus
from typing import NamedTuple

from dns.name import Name

from ..freens.client import Client
from ..freens.context import Context
from ..freens.diagnosis.wildcards import hidden_hosts, shadow
from ..freens.errors import FreensError
from ..freens.names import show
from ..freens.placement import Placement
from ..freens.records import PROBE_PREFIX, Challenge, Entry, Listing, Zone
from ..freens.wildcards import has_room, is_refusal, prefer_wildcards, wildcard_for
from .caller import Caller
from .decision import may_use_wildcard
from .grants import Grant
from .refusals import Refusal, forbidden
from .state import Claim, State

logger = logging.getLogger(__name__)

MAX_LIVE_RECORDS = 250
UNWRITABLE = "The relay cannot write its state file."


class Addition(NamedTuple):
    asked: Name
    placement: Placement
    value: str
    taken: Collection[Name]  # where the aliases of other names lead


class Writer:
    def __init__(self, caller: Caller, grant: Grant, client: Client, state: State) -> None:
        self._caller = caller
        self._grant = grant
        self._client = client
        self._state = state
        self._owned_at_first = {claim.key for claim in state.claims(grant.host)}

    def write(self, ctx: Context, additions: Sequence[Addition], removals: Sequence[Claim]) -> None:
        if additions:
            self._check_room(ctx, additions, removals)
            wildcards = [self._wildcard(ctx, addition) for addition in additions]
            try:
                self._add(ctx, additions, wildcards)
            except FreensError as error:
                if not (any(wildcards) and is_refusal(error)):
                    raise
                logger.warning("%s Using the challenge name instead.", error.diagnosis.problem)
                self._add(ctx, additions, [None] * len(additions))
            if not all(addition.value.startswith(PROBE_PREFIX) for addition in additions):
                self._state.note(self._grant.host, challenged_at=time.time())
        if removals:
            self._remove(ctx, removals)
        self._state.save()

    def is_foreign(self, ctx: Context, record_name: Name, value: str) -> bool:
        # While the listing was on its way, an overlapping retry may have claimed the record and
        # made it, or removed it and let it go.
        is_listed = self._is_listed(ctx, record_name, value)
        claim = self._state.claim_on(record_name, value)
        if claim is None:
            return is_listed and (record_name, value) not in self._owned_at_first
        return claim.host != self._grant.host

    def _remove(self, ctx: Context, claims: Sequence[Claim]) -> None:
        entries = {claim: self._entry(ctx, *claim.key) for claim in claims}
        listed = [claim for claim in claims if self._is_listed(ctx, *claim.key)]
        self._client.remove(ctx, list(entries.values()))
        # A create that got no answer may yet land. Its claim stays until it expires.
        self._state.release(claim for claim in claims if claim.is_confirmed or claim in listed)
        self._log("removed", [entries[claim] for claim in listed])

    def _wildcard(self, ctx: Context, addition: Addition) -> Name | None:
        placement = addition.placement
        found = wildcard_for(ctx, self._client, placement)
        if found is None or not may_use_wildcard(self._grant, found.wildcard, addition.taken):
            return None
        challenge = Challenge(show(placement.name), addition.value)
        return prefer_wildcards(ctx, self._client, {challenge: placement})[challenge].wildcard

    def _add(
        self, ctx: Context, additions: Sequence[Addition], wildcards: Sequence[Name | None]
    ) -> None:
        claims: list[Claim] = []
        for addition, wildcard in zip(additions, wildcards):
            if self._is_needed(ctx, wildcard or addition.placement.name, addition.value):
                claims += self._claim(ctx, addition, wildcard)
        if not self._state.save():  # before the create, in case we are killed
            self._state.release(claim for claim in claims if claim.key not in self._owned_at_first)
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, UNWRITABLE, detail=self._state.trouble)
        wanted = {}
        for claim in claims:
            wanted[self._entry(ctx, *claim.key)] = Challenge(show(claim.name), claim.value)
        with self._client.adding(ctx, wanted) as created:
            ctx.check()  # if the caller has just left, this takes them back
        values = {addition.value for addition in additions}
        for claim in claims:
            if claim.host == self._grant.host and claim.value in values:
                self._state.claim([claim._replace(is_confirmed=True)])
        self._log("added", created)

    def _is_needed(self, ctx: Context, record_name: Name, value: str) -> bool:
        """To ask for a value that someone else has put there does not make it this host's."""
        if not self.is_foreign(ctx, record_name, value):
            return True
        if not self._is_listed(ctx, record_name, value):
            raise forbidden("Another host holds that value.", record_name)
        return False

    def _claim(self, ctx: Context, addition: Addition, wildcard: Name | None) -> list[Claim]:
        """Other requests' records may be on their way, so the claims count beside the listing."""
        zone = addition.placement.zone
        name = addition.placement.name
        listing = self._client.listing(ctx, zone)
        claim = Claim(self._grant.host, addition.asked, name, name, addition.value, time.time())
        new_names, _ = shadow(listing, zone.name, name)
        with self._state.lock:
            held = self._state.claims() if new_names else []
            branch = [each for each in held if each.name.is_subdomain(new_names[0])]
            if wildcard and all(each.is_at_wildcard for each in branch):
                values = [each.value for each in held if each.record_name == wildcard]
                if has_room(listing, wildcard, [*values, claim.value]):
                    claim = claim._replace(record_name=wildcard)
                    self._state.claim([claim])
                    return [claim]
            claims = self._claim_plain(listing, zone, claim, branch)
        if hiding := hidden_hosts(listing, zone.name, name):
            logger.warning("%s: %s", self._grant.host, hiding)
        return claims

    def _claim_plain(
        self, listing: Listing, zone: Zone, claim: Claim, branch: Sequence[Claim]
    ) -> list[Claim]:
        """A plain record cuts its branch off from the wildcard, so those values need copies."""
        copies = [each._replace(record_name=each.name) for each in branch if each.is_at_wildcard]
        claims = [each for each in [*copies, claim] if not self._is_anothers(listing, zone, each)]
        self._state.claim(claims)
        return claims

    def _is_anothers(self, listing: Listing, zone: Zone, claim: Claim) -> bool:
        if held := self._state.claim_on(*claim.key):
            return held.host != claim.host
        is_listed = listing.find(Entry(zone, claim.record_name, "TXT", claim.value))
        return bool(is_listed) and claim.key not in self._owned_at_first

    def _check_room(
        self, ctx: Context, additions: Sequence[Addition], removals: Sequence[Claim]
    ) -> None:
        def is_full() -> bool:
            claims = set(self._state.claims(self._grant.host)).difference(removals)
            live = {(claim.name, claim.value) for claim in claims}
            live.update((addition.placement.name, addition.value) for addition in additions)
            return len(live) > MAX_LIVE_RECORDS

        if is_full():  # some may have been swept away since
            claims = self._state.claims(self._grant.host)
            self._state.release([each for each in claims if not self._is_listed(ctx, *each.key)])
        if is_full():
            reason = f"This host has {MAX_LIVE_RECORDS} live records. They will expire."
            raise forbidden(reason, additions[0].asked)

    def _is_listed(self, ctx: Context, record_name: Name, value: str) -> bool:
        zone = self._client.zone_for(ctx, record_name)
        if zone is None:
            return False
        return bool(self._client.listing(ctx, zone).find(Entry(zone, record_name, "TXT", value)))

    def _entry(self, ctx: Context, record_name: Name, value: str) -> Entry:
        zone = self._client.zone_for(ctx, record_name)
        if zone is None:
            raise forbidden("That zone has left the account.", record_name)
        return Entry(zone, record_name, "TXT", value)

    def _log(self, verb: str, entries: Sequence[Entry]) -> None:
        for entry in entries:
            logger.info("%s at %s: %s %s", self._grant.host, self._caller.peer, verb, entry)
