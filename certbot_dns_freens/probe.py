"""The one step of `check` that writes: a real record, timed on each server and removed."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

from .freens.client import Client
from .freens.context import Context
from .freens.diagnosis.findings import Finding, ok, warning
from .freens.errors import Diagnosis, FreensError
from .freens.lookup.wait import SecondsByServer
from .freens.names import CHALLENGE_LABEL, below, show
from .freens.placement import Placement
from .freens.preflight import outage
from .freens.propagation import Propagation, WildcardFailed
from .freens.records import PROBE_PREFIX, Challenge, Entry
from .freens.settings import Settings
from .freens.wildcards import is_refusal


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
            entries, seconds = _write(writing, client, harmless)
    except FreensError as error:
        may_be_the_wildcard = isinstance(error, WildcardFailed) or is_refusal(error)
        if may_be_the_wildcard and any(each.wildcard for each in usable):
            return _probe_without_wildcards(ctx, client, usable, error)
        return Finding("failure", "probe", error.diagnosis)
    try:
        client.remove(ctx.phase(), entries)
    except FreensError as error:
        return Finding("failure", "probe", error.diagnosis)
    times = []
    for server, taken in seconds.items():
        times.append(f"{server} unheard" if taken is None else f"{server} {taken:.1f} s")
    judge = warning if None in seconds.values() else ok
    return judge("probe", f"{', '.join(times)}; removed again")._replace(seconds=seconds)


def _probe_without_wildcards(
    ctx: Context, client: Client, placements: Sequence[Placement], cause: FreensError
) -> Finding:
    """Issuance would fall back on the challenge names, so try that."""
    plain = [replace(placement, wildcard=None) for placement in placements]
    finding = probe(ctx, client, plain)
    outages = (outage(ctx, client, placement) for placement in plain)
    hiding = next(filter(None, outages), None)
    if finding.status == "failure" or hiding is None:
        return finding
    problem = f"{cause.diagnosis.problem} Issuance will use the challenge name. {hiding.problem}"
    diagnosis = Diagnosis(problem, hiding.remedy, hiding.records, hiding.commands)
    return Finding("warning", "probe", diagnosis, finding.seconds)


def _harmless(ctx: Context, client: Client, placements: Sequence[Placement]) -> list[Placement]:
    """The placements, with another in place of each that would hide a host."""
    label = f"probe-{secrets.token_hex(4)}"
    harmless = []
    for placement in placements:
        zone = placement.zone
        if not outage(ctx, client, placement):
            harmless.append(placement)
        elif zone.granted is None:
            # Under a random label it hides nobody, and `sweep` finds it if we are killed.
            name = below(below(zone.name, label), CHALLENGE_LABEL)
            harmless.append(replace(placement, chain=(name,)))
    return harmless


def _write(
    ctx: Context, client: Client, placements: Sequence[Placement]
) -> tuple[list[Entry], SecondsByServer]:
    value = PROBE_PREFIX + secrets.token_urlsafe(32)[len(PROBE_PREFIX) :]
    entries = {each.entry(value): Challenge(show(each.name), value) for each in placements}
    # Seeing the record is the point, so the wait stays on even where issuance skips it.
    limit = client.settings.propagation_timeout or Settings.propagation_timeout
    with client.adding(ctx, entries):
        propagation = Propagation(client, limit, time.monotonic())
        for placement in placements:
            propagation.expect(placement, [value])
        return list(entries), propagation.await_servers(ctx)
