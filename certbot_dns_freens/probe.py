"""The one step of `check` that writes: a real record, timed on each server and removed."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import replace

from .freens.client import Client
from .freens.context import Context
from .freens.diagnosis.findings import Finding, ok, warning
from .freens.diagnosis.wildcards import hidden_hosts
from .freens.errors import FreensError
from .freens.lookup.wait import SecondsByServer
from .freens.names import CHALLENGE_LABEL, below, show
from .freens.placement import Placement
from .freens.propagation import Propagation
from .freens.records import PROBE_PREFIX, Challenge
from .freens.settings import Settings


def probe(ctx: Context, client: Client, placements: Sequence[Placement]) -> Finding:
    usable = [each for each in placements if not (each.route and each.route.is_doubtful)]
    if not usable:
        return warning("probe", "Skipped, because of the delegation finding above.")
    try:
        with ctx.phase() as writing:
            harmless = _harmless(writing, client, usable)
            if not harmless:
                problem = "Skipped: it would hide a host, and a relay allows no other name."
                return warning("probe", problem)
            seconds = _write_and_remove(writing, client, harmless)
    except FreensError as error:
        return Finding("failure", "probe", error.diagnosis)
    times = []
    for server, taken in seconds.items():
        times.append(f"{server} unheard" if taken is None else f"{server} {taken:.1f} s")
    judge = warning if None in seconds.values() else ok
    return judge("probe", f"{', '.join(times)}; removed again")._replace(seconds=seconds)


def _harmless(ctx: Context, client: Client, placements: Sequence[Placement]) -> list[Placement]:
    """The placements, with another in place of each that would hide a host."""
    label = f"probe-{secrets.token_hex(4)}"
    harmless = []
    for placement in placements:
        zone = placement.zone
        if not hidden_hosts(client.listing(ctx, zone), zone.name, placement.name):
            harmless.append(placement)
        elif zone.granted is None:
            # Under a random label it hides nobody, and `sweep` finds it if we are killed.
            name = below(below(zone.name, label), CHALLENGE_LABEL)
            harmless.append(replace(placement, chain=(name,)))
    return harmless


def _write_and_remove(
    ctx: Context, client: Client, placements: Sequence[Placement]
) -> SecondsByServer:
    value = PROBE_PREFIX + secrets.token_urlsafe(32)[len(PROBE_PREFIX) :]
    entries = {each.entry(value): Challenge(show(each.name), value) for each in placements}
    # Seeing the record is the point, so the wait stays on even where issuance skips it.
    limit = client.settings.propagation_timeout or Settings.propagation_timeout
    with client.adding(ctx, entries):
        propagation = Propagation(client, limit)
        for placement in placements:
            propagation.expect(placement, [value])
        seconds = propagation.await_servers(ctx)
    with ctx.phase() as removing:
        client.remove(removing, entries)
    return seconds
