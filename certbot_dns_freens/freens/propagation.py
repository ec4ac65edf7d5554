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


class Propagation:
    """One wait, for the values at any number of names. Its clock starts when it is made."""

    def __init__(self, client: Client, limit: int) -> None:
        self._client = client
        self._limit = limit
        self._started = time.monotonic()
        self._placements: dict[Target, Placement] = {}
        self._targets: dict[Name, Target] = {}

    def expect(self, placement: Placement, values: Iterable[str]) -> None:
        """Give the newest records last, since the last of each zone is watched most closely."""
        target = self._targets.pop(placement.name, None)
        if target is None:
            zone = placement.zone.name
            target = Target(zone, placement.name, "TXT", placement.servers, placement.route, set())
        target.wanted.update(values)
        self._targets[placement.name] = target
        self._placements[target] = placement

    def await_servers(self, ctx: Context) -> SecondsByServer:
        targets = list(self._targets.values())
        if not (targets and self._limit):
            return {}
        records = counted(sum(len(target.wanted) for target in targets), "record")
        servers = names_of(server for target in targets for server in target.servers)
        ctx.progress(f"Waiting up to {self._limit} s for {records} on {servers}")
        seconds = max(self._seconds_left, min(self._limit, LEAST_POLL_SECONDS))
        try:
            return self._client.wait(ctx, targets, seconds)
        except Behind as behind:
            late = self._placements[behind.target]
            what = f"the TXT record at {show(late.name)} is still missing"
            raise still_missing(what, self._limit, behind.servers, late.zone, late.route) from None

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
        """The values that a server showed at the name, and that were not waited for."""
        return self._targets[name].others

    def outwait(self, ctx: Context, shared: Mapping[Name, list[Record]]) -> None:
        """`shared` has the names at which another order's value was, with what was listed there.

        The CA may have cached such a value, right up to when ours showed.
        """
        settings = self._client.settings
        if shared:
            ttls = [record.ttl for records in shared.values() for record in records]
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

    @property
    def _seconds_left(self) -> float:
        return self._started + self._limit - time.monotonic()


def contents(records: Iterable[Record]) -> set[str]:
    return {record.content for record in records}


def for_a_ca(values: Iterable[str]) -> set[str]:
    """Those that a CA may have been sent to read, as it never is to `check`'s probe."""
    return {value for value in values if is_digest(value) and not value.startswith(PROBE_PREFIX)}
