"""Hosts that a record would hide from a wildcard, and how to keep them online."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

from dns.name import Name

from ..errors import Diagnosis
from ..names import is_address, show
from ..records import ADDRESS_TYPES, Record, record_line
from ..wildcards import Hiding
from .leftovers import sweep_command

ALLOW_HIDING = "set `dns_freens_allow_hiding = yes` to accept an outage of up to an hour"


def hiding_refused(hiding: Hiding, reason: str) -> Diagnosis:
    """Explain a refusal. `reason` says why the wildcard cannot take the value."""
    return wildcard_failed(hiding, f"{_hides(hiding, 'would hide')}, and {reason}.")


def wildcard_failed(hiding: Hiding, problem: str, lead: str = "") -> Diagnosis:
    """Give `problem` the three ways to do without a value at the wildcard."""
    remedy = (
        f"{lead}You can ask for a wildcard certificate, {show(hiding.wildcard)}, if that covers "
        f"the name; or {ALLOW_HIDING}; or give {show(hiding.hosts[-1])} records of its own:"
    )
    return with_records(problem, remedy, hiding.copies)


def hiding_warning(hiding: Hiding, zone: Name) -> Diagnosis:
    """Warn of a record that goes at its challenge name although a wildcard is above it."""
    if hiding.is_hidden_already:
        return Diagnosis(
            f"{show(hiding.hosts[0])} is offline now: a leftover challenge record hides it from "
            f"the wildcard {show(hiding.wildcard)}.",
            "To remove it, run:",
            commands=[sweep_command(zone)],
        )
    problem = f"{_hides(hiding, 'hides')}, for up to an hour."
    return with_records(problem, "To prevent that, add these records:", hiding.copies)


def with_records(problem: str, remedy: str, records: Iterable[Record]) -> Diagnosis:
    """Return a diagnosis with some records to add, as commands if any of them is an address."""
    lines = []
    comments = []
    addresses: dict[tuple[str, str], list[str]] = {}
    for record in records:
        line = record_line(record.name, record.type, record.data)
        lines.append(line)
        if record.type in ADDRESS_TYPES and is_address(record.content):
            addresses.setdefault((show(record.name), record.type), []).append(record.content)
        else:
            comments.append(f"# and add in FreeNS: {line}")
    commands = [shlex.join(["freens-acme", "set", *key, *each]) for key, each in addresses.items()]
    return Diagnosis(problem, remedy, lines, commands + comments if commands else ())


def _hides(hiding: Hiding, verb: str) -> str:
    return (
        f"A record at {show(hiding.name)} {verb} {show(hiding.hosts[0])} and the names below it "
        f"from the wildcard {show(hiding.wildcard)}"
    )
