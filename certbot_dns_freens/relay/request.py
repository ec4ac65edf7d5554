"""One request of a host, in any protocol: what it may see, and which changes it makes."""

from __future__ import annotations

from collections.abc import Sequence
from http import HTTPStatus

from dns.name import Name

from ..freens.client import Client
from ..freens.context import Context
from ..freens.errors import Cancelled, FreensError, Misplaced
from ..freens.names import show
from ..freens.placement import Placement
from ..freens.records import Record, Zone
from .caller import Caller, Withdrawal
from .decision import MOVED, Change, chains_for, check_change, check_subtree_end, taken_names
from .hosts import Hosts
from .refusals import Refusal, forbidden, upstream_failure
from .state import Claim, State
from .view import visible_records
from .writer import Addition, Writer


class HostRequest:
    def __init__(
        self, ctx: Context, caller: Caller, client: Client, hosts: Hosts, state: State
    ) -> None:
        self.grant = caller.grant(hosts)
        self._ctx = ctx
        self._caller = caller
        self._client = client
        self._hosts = hosts
        self._state = state
        self._writer = Writer(caller, self.grant, client, state)

    def zones(self) -> set[Zone]:
        """Those that the grant touches."""
        names = [name for chain in self.grant.chains for name in chain]
        above = (self._client.zone_for(self._ctx, name) for name in [*names, *self.grant.subtrees])
        zones = set(filter(None, above))
        if self.grant.subtrees:
            everything = self._client.zones(self._ctx).values()
            zones.update(zone for zone in everything if self.grant.covers(zone.name))
        return zones

    def records(self, zone: Zone) -> list[Record]:
        listing = self._client.listing(self._ctx, zone)
        claims = self._state.claims(self.grant.host)
        return visible_records(self.grant, zone, listing, claims, self._taken(self._ctx, zone))

    def delete(self, zone: Zone, number: int) -> None:
        for record in self._client.listing(self._ctx, zone).records:
            if record.id == number:
                claim = self._state.claim_on(record.name, record.content)
                name = claim.name if claim and claim.host == self.grant.host else record.name
                self.apply([Change(False, name, record.content, record.type)])
                return
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such record.")

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all the changes, or if any is forbidden, none."""
        for change in changes:
            check_change(self.grant, change)
        withdrawal = Withdrawal(self._caller, self.grant, self._hosts)
        ctx = self._ctx
        if any(change.adds for change in changes):  # a removal goes on, whoever has left
            ctx = ctx.child(cancel=withdrawal)
        try:
            additions, removals = self._plan(ctx, changes)
            withdrawal.names = [addition.placement.name for addition in additions]
            self._writer.write(ctx, additions, removals)
        except FreensError as error:
            if isinstance(error, Cancelled) and withdrawal.refusal:
                raise withdrawal.refusal from None
            raise upstream_failure(error, changes[0].name) from None

    def _plan(self, ctx: Context, changes: Sequence[Change]) -> tuple[list[Addition], list[Claim]]:
        """Of two changes to one record, the later one counts."""
        additions: dict[tuple[Name, str], Addition] = {}
        removals: dict[tuple[Name, str], list[Claim]] = {}
        for change in changes:
            if change.adds and change.value:
                placement = self._place(ctx, change.name)
                taken = self._taken(ctx, placement.zone)
                key = (placement.name, change.value)
                additions[key] = Addition(change.name, placement, change.value, taken)
                removals.pop(key, None)
                continue
            # A host may take its own record back, wherever the alias now leads.
            names = {change.name, *(chain[-1] for chain in chains_for(self.grant, change.name))}
            for name, value in list(additions):
                if name in names and change.value in (None, value):
                    del additions[name, value]
            for claim in self._own_claims(ctx, change, names):
                removals.setdefault((claim.name, claim.value), []).append(claim)
        return list(additions.values()), [claim for each in removals.values() for claim in each]

    def _own_claims(self, ctx: Context, change: Change, names: set[Name]) -> list[Claim]:
        own = []
        for claim in self._state.claims(self.grant.host):
            if names & {claim.name, claim.asked} and change.value in (None, claim.value):
                own.append(claim)
        if change.value and not own:
            for name in names:
                if self._writer.is_foreign(ctx, name, change.value):
                    raise forbidden("That record is not this host's.", name)
        return own

    def _place(self, ctx: Context, name: Name) -> Placement:
        """Where the name leads now, if the host may write there."""
        fault = ""
        for chain in chains_for(self.grant, name):
            try:
                placement = self._client.place(ctx, chain[0])
            except Misplaced as error:
                fault = str(error)
                continue
            if placement.name == chain[-1]:
                return placement
            fault = f"It leads to {show(placement.name)}."
        if not self.grant.covers_challenge(name):
            raise forbidden(MOVED, name, fault)
        try:
            placement = self._client.place(ctx, name)
        except Misplaced as error:
            raise forbidden("That name does not lead to FreeNS.", name, error) from None
        check_subtree_end(self.grant, name, placement.name, self._taken(ctx, placement.zone))
        return placement

    def _taken(self, ctx: Context, zone: Zone) -> set[Name]:
        if not self.grant.subtrees:
            return set()
        listing = self._client.listing(ctx, zone)
        return taken_names(self.grant, listing, self._hosts.grants.aliases)
