"""Hosts that a record would hide from a wildcard, and how to keep them online."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence

from dns.name import Name

from ..errors import Diagnosis
from ..names import below, is_address, show
from ..records import Record, record_line
from ..wildcards import Hiding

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
    return with_records(problem, remedy, _own_records(hiding))


def hiding_warning(hiding: Hiding, zone: Name) -> Diagnosis:
    """Warn of a record that goes at its challenge name although a wildcard is above it."""
    if hiding.is_hidden_already:
        return Diagnosis(
            f"{show(hiding.hosts[0])} is offline now: a leftover challenge record hides it from "
            f"the wildcard {show(hiding.wildcard)}.",
            f"Run `freens-acme sweep --delete {show(zone)}`.",
        )
    problem = f"{_hides(hiding, 'hides')}, for up to an hour."
    return with_records(problem, "To prevent that, add these records:", _own_records(hiding))


def with_records(problem: str, remedy: str, needed: dict[Name, Sequence[Record]]) -> Diagnosis:
    """Return a diagnosis with copies of some records under new names, as commands if possible."""
    records = [record_line(name, r.type, r.data) for name, each in needed.items() for r in each]
    commands = [line for name, each in needed.items() for line in _commands(name, each)]
    has_commands = any(not line.startswith("#") for line in commands)
    return Diagnosis(problem, remedy, records, commands if has_commands else ())


def _hides(hiding: Hiding, verb: str) -> str:
    return (
        f"A record at {show(hiding.name)} {verb} {show(hiding.hosts[0])} and the names below it "
        f"from the wildcard {show(hiding.wildcard)}"
    )


def _own_records(hiding: Hiding) -> dict[Name, Sequence[Record]]:
    return {name: hiding.records for host in hiding.hosts for name in (host, below(host, "*"))}


def _commands(name: Name, records: Iterable[Record]) -> list[str]:
    addresses: dict[str, list[str]] = {}
    comments = []
    for record in records:
        if record.type in ("A", "AAAA") and is_address(record.content):
            addresses.setdefault(record.type, []).append(record.content)
        else:
            comments.append(f"# and add in FreeNS: {record_line(name, record.type, record.data)}")
    commands = [
        shlex.join(["freens-acme", "set", show(name), kind, *contents])
        for kind, contents in addresses.items()
    ]
    return commands + comments
