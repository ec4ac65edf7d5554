"""Test that a TXT record can be created and reaches every name server.

This is the only step of `freens-acme check` that changes the zone.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..freens.api import Account
from ..freens.deadline import Deadline
from ..freens.diagnosis.findings import Finding, ok, warning
from ..freens.dns_client import DnsClient
from ..freens.errors import FreensError
from ..freens.names import CHALLENGE_LABEL, below, show
from ..freens.placement import Placement
from ..freens.polling import SecondsByServer
from ..freens.propagation import Propagation
from ..freens.records import PROBE_PREFIX
from ..freens.settings import Settings
from ..freens.threads import run_uninterrupted
from ..freens.writes import Journal, cleanup_failed_error, remove_entries


def probe(account: Account, dns: DnsClient, placements: Sequence[Placement]) -> Finding:
    """Create test TXT records, wait until the name servers serve them, and delete them.

    `placements` gives the name and zone of each record. The result says how long each name server
    took to serve the records.
    """
    usable = [
        each
        for each in placements
        if not (each.zone_delegation and each.zone_delegation.is_unconfirmed)
    ]
    if not usable:
        return warning("probe", "Skipped the test record, because of the delegation problem above.")
    harmless = list(_harmless_placements(usable))
    if not harmless:
        problem = (
            f"Skipped the test record at {show(usable[0].name)}, because it would break DNS "
            "lookups of a name that depends on a wildcard record. The relay does not allow a test "
            "at another name."
        )
        return warning("probe", problem)
    try:
        seconds = run_uninterrupted(account.deadline, _write_and_remove, account, dns, harmless)
    except FreensError as error:
        return Finding("failure", "probe", error.diagnosis)
    times = []
    for server, taken in seconds.items():
        times.append(
            f"{server} did not answer"
            if taken is None
            else f"{server} served it after {taken:.1f} s"
        )
    make_finding = warning if None in seconds.values() else ok
    text = f"A test TXT record was created and removed again: {', '.join(times)}."
    return make_finding("probe", text)._replace(seconds=seconds)


def _harmless_placements(placements: Sequence[Placement]) -> Iterator[Placement]:
    """Choose a safe name for each test TXT record.

    A test record normally has the same name as the real challenge record.

    Suppose that app.example.com gets its address from the wildcard record *.example.com. A record
    at _acme-challenge.app.example.com would make the name app.example.com exist, so the wildcard
    would stop answering for it (RFC 4592). If the test record would cause such an outage, a random
    name in the same zone is used for the test.
    """
    label = f"probe-{secrets.token_hex(4)}"
    for placement in placements:
        if placement.fallback_name or not placement.conflict:
            yield placement
        # A relay does not allow random names, so through a relay the unsafe record is skipped.
        elif placement.zone.granted is None:
            # No host uses this random label, so no host is affected. `sweep` recognises the name if
            # this process is killed.
            name = below(below(placement.zone.name, label), CHALLENGE_LABEL)
            yield replace(placement, chain=(name,), conflict=None)


def _write_and_remove(
    account: Account, dns: DnsClient, placements: Sequence[Placement]
) -> SecondsByServer:
    journal = Journal(account)
    value = PROBE_PREFIX + secrets.token_urlsafe(32)[len(PROBE_PREFIX) :]
    values = {placement: [value] for placement in placements}
    # The purpose of the test is to see the record, so wait even if the user has turned off the
    # propagation wait.
    timeout = account.settings.propagation_timeout or Settings.propagation_timeout
    try:
        journal.create_missing(values)
        seconds = Propagation(account, dns, values).wait_for_servers(timeout)
    except BaseException:
        journal.roll_back()
        raise
    # Use a new deadline, so that a signal does not interrupt the cleanup.
    _, left = remove_entries(Account(account.http, Deadline()), journal.attempted)
    if left:
        raise cleanup_failed_error(left)
    return seconds
