"""The one step of `check` that writes: a real record, timed on each server and removed."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..freens.api import Account
from ..freens.deadline import Deadline
from ..freens.diagnosis.findings import Finding, ok, warning
from ..freens.dns_client import DnsClient
from ..freens.errors import FreensError
from ..freens.names import CHALLENGE_LABEL, below
from ..freens.placement import Placement
from ..freens.polling import SecondsByServer
from ..freens.propagation import Propagation
from ..freens.records import PROBE_PREFIX
from ..freens.settings import Settings
from ..freens.threads import run_to_the_end
from ..freens.writes import Journal, left_behind, remove_entries


def probe(account: Account, dns: DnsClient, placements: Sequence[Placement]) -> Finding:
    """Write a value where issuance would, wait for it, and remove it."""
    usable = [each for each in placements if not (each.route and each.route.is_doubtful)]
    if not usable:
        return warning("probe", "Skipped, because of the delegation finding above.")
    harmless = list(_hiding_no_host(usable))
    if not harmless:
        return warning("probe", "Skipped: it would hide a host, and a relay allows no other name.")
    try:
        seconds = run_to_the_end(account.deadline, _write_and_remove, account, dns, harmless)
    except FreensError as error:
        return Finding("failure", "probe", error.diagnosis)
    times = []
    for server, taken in seconds.items():
        times.append(f"{server} did not answer" if taken is None else f"{server} {taken:.1f} s")
    judge = warning if None in seconds.values() else ok
    return judge("probe", f"{', '.join(times)}; removed again")._replace(seconds=seconds)


def _hiding_no_host(placements: Sequence[Placement]) -> Iterator[Placement]:
    """Yield the placements, with another in place of each that would hide a host."""
    label = f"probe-{secrets.token_hex(4)}"
    for placement in placements:
        if placement.detour or not placement.hiding:
            yield placement
        elif placement.zone.granted is None:
            # Under a random label it hides nobody, and `sweep` finds it if we are killed.
            name = below(below(placement.zone.name, label), CHALLENGE_LABEL)
            yield replace(placement, chain=(name,), hiding=None)


def _write_and_remove(
    account: Account, dns: DnsClient, placements: Sequence[Placement]
) -> SecondsByServer:
    journal = Journal(account)
    value = PROBE_PREFIX + secrets.token_urlsafe(32)[len(PROBE_PREFIX) :]
    values = {placement: [value] for placement in placements}
    # Seeing the record is the point, so the wait stays on even where issuance skips it.
    timeout = account.settings.propagation_timeout or Settings.propagation_timeout
    try:
        journal.create_missing(values)
        seconds = Propagation(account, dns, values).wait_for_servers(timeout)
    except BaseException:
        journal.roll_back()
        raise
    # With a deadline of its own, so that a signal does not stop it.
    _, left = remove_entries(Account(account.http, Deadline()), journal.attempted)
    if left:
        raise left_behind(left)
    return seconds
