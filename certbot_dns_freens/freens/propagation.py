"""Waiting until a CA may be asked: for the name servers first, and then for the CA's own cache."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from dns.name import Name

from .client import Client
from .context import Context
from .diagnosis.delegation import still_missing
from .errors import FreensError, counted
from .lookup.facts import names_of
from .lookup.poller import Target
from .lookup.wait import Behind, SecondsByServer
from .names import is_digest, show
from .placement import Placement
from .records import PROBE_PREFIX, Record

RELIST_SECONDS = 10
LEAST_POLL_SECONDS = 2
WILDCARD_SECONDS = 8  # for a server that has a wildcard's values to answer other names with them


class WildcardFailed(FreensError):
    """The servers do not answer challenge names with the values at these wildcards."""

    def __init__(self, problem: str, wildcards: Collection[Name]) -> None:
        super().__init__(problem, "Give the host records of its own, with `freens-acme set`.")
        self.wildcards = wildcards


class Propagation:
    """One wait, for the values at any number of names."""

    def __init__(self, client: Client, limit: int, started: float) -> None:
        self._client = client
        self._limit = limit
        self._started = started
        self._placements: dict[Target, Placement] = {}
        self._targets: dict[Name, Target] = {}  # by record name
        self._through_wildcards: dict[Placement, set[str]] = {}

    def expect(self, placement: Placement, values: Collection[str]) -> None:
        """Give the newest records last, since the last of each zone is watched most closely."""
        name = placement.record_name
        target = self._targets.pop(name, None)
        if target is None:
            zone = placement.zone.name
            target = Target(zone, name, "TXT", placement.servers, placement.route, set())
        target.wanted.update(values)
        self._targets[name] = target
        self._placements[target] = placement
        if placement.wildcard:
            self._through_wildcards.setdefault(placement, set()).update(values)

    def await_servers(self, ctx: Context) -> SecondsByServer:
        # Wildcards come last: a server is not asked for what is queued behind a missing record.
        targets = sorted(self._targets.values(), key=lambda target: target.name.is_wild())
        if not (targets and self._limit):
            return {}
        records = counted(sum(len(target.wanted) for target in targets), "record")
        servers = names_of(server for target in targets for server in target.servers)
        ctx.progress(f"Waiting up to {self._limit} s for {records} on {servers}")
        seconds_left = max(self._seconds_left, min(self._limit, LEAST_POLL_SECONDS))
        try:
            seconds = self._client.wait(ctx, targets, seconds_left)
        except Behind as behind:
            raise self._explain(behind) from None
        self._await_challenge_names(ctx, seconds)
        return seconds

    def drop_withdrawn(self, ctx: Context, own: Collection[str]) -> None:
        """Stop waiting for values that another host takes away. Goes on until `ctx` stops."""
        while True:
            ctx.sleep(RELIST_SECONDS)
            # No retries: the next round will do, and the wait must not depend on the API.
            with ctx.phase(retry_seconds=0) as relisting, suppress(FreensError):
                for target, placement in self._placements.items():
                    listed = self._client.listing(relisting, placement.zone).digests(target.name)
                    target.wanted = target.wanted & {*own, *contents(listed)}

    def seen_besides(self, name: Name) -> frozenset[str]:
        """The values that a server showed at the record name, and that were not waited for."""
        return self._targets[name].others

    def outwait(self, ctx: Context, shared: Mapping[Name, list[Record]]) -> None:
        """`shared` has the names at which another order's value was, with what was listed there.

        The CA may have cached such a value, right up to when ours showed.
        """
        settings = self._client.settings
        if shared:
            ttls = [record.ttl for records in shared.values() for record in records]
            # A server may give all of a wildcard's values the TTL of the owner's own TXT record.
            ttls += [self._targets[name].ttl for name in shared if name.is_wild()]
            pause = min(max(ttls, default=settings.ttl) + 1, self._seconds_left)
            if pause > 0:
                ctx.progress(
                    f"Another run's value was at {show(next(iter(shared)))}, and the CA may have "
                    f"cached it for its TTL. Waiting {pause:.0f} s more"
                )
                ctx.sleep(pause)
        least = settings.min_wait
        pause = self._started + least - time.monotonic()
        if pause > 0:
            ctx.progress(f"Waiting {pause:.0f} s more, to make the least wait of {least} s")
            ctx.sleep(pause)

    def _explain(self, behind: Behind) -> FreensError:
        """A wildcard is to blame only if no server shows its values. Otherwise a server lags."""
        for target in behind.targets:
            if target in behind.seen or not target.name.is_wild():
                late = self._placements[target]
                what = f"the TXT record at {show(target.name)} is still missing"
                return still_missing(what, self._limit, behind.servers, late.zone, late.route)
        wildcards = [target.name for target in behind.targets]
        problem = f"After {self._limit} s, no server shows the TXT record at {show(wildcards[0])}."
        return WildcardFailed(problem, wildcards)

    def _await_challenge_names(self, ctx: Context, seconds: SecondsByServer) -> None:
        """Ask each server that has a wildcard's values for the names that the CA will ask for."""
        wildcard_of = {}
        for placement, values in self._through_wildcards.items():
            wildcard = self._targets[placement.record_name]
            heard = tuple(each for each in placement.servers if seconds[str(each)] is not None)
            wanted = values & wildcard.wanted
            target = Target(wildcard.zone, placement.name, "TXT", heard, placement.route, wanted)
            if heard:
                wildcard_of[target] = wildcard.name
        pending = list(wildcard_of)
        while pending:
            try:
                with ctx.child() as asking:
                    asking.progress = lambda line: None  # the servers have been called ready
                    self._client.wait(asking, pending, WILDCARD_SECONDS, blind_seconds=0)
                return
            except Behind as behind:
                # A server that is only slow is no reason to hide a host.
                if missed := [target for target in behind.targets if target.was_missed]:
                    raise WildcardFailed(
                        f"{show(missed[0].name)} is not answered from "
                        f"{show(wildcard_of[missed[0]])} on {names_of(behind.servers)}.",
                        [wildcard_of[target] for target in missed],
                    ) from None
                pending = list(dict.fromkeys(behind.targets)) if self._seconds_left > 0 else []

    @property
    def _seconds_left(self) -> float:
        return self._started + self._limit - time.monotonic()


def contents(records: Iterable[Record]) -> set[str]:
    return {record.content for record in records}


def for_a_ca(values: Iterable[str]) -> set[str]:
    """Those that a CA may have been sent to read, as it never is to `check`'s probe."""
    return {value for value in values if is_digest(value) and not value.startswith(PROBE_PREFIX)}
