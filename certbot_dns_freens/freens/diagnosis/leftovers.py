"""Report leftover challenge records, and explain how to delete them.

An interrupted run can leave its TXT record behind. The command `freens-acme sweep` recognises such
a record by its name, such as _acme-challenge.app.example.com.

But if the `_acme-challenge` name is a CNAME, the TXT record is at the target, such as
proof.example.com. `sweep` cannot tell whether a record there is a leftover or belongs to the user,
so `sweep` does not delete the record. This module suggests a separate delete command for each of
those records, and the user decides which to run.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from dns.name import Name

from ..errors import counted
from ..names import show
from ..records import Record, ZoneRecords
from .findings import Finding, ok, warning

MANY_VALUES = 10


def check_leftovers(
    zone_records: ZoneRecords,
    existing: Sequence[Record],
    ttl: int,
    *,
    is_fallback_name: bool,
    credentials: str | None = None,
) -> Finding:
    """Return a warning if a zone contains challenge records from earlier runs.

    The warning suggests commands that delete the records.

    - `zone_records`: all records of the zone.
    - `existing`: the old challenge records of the domain that is being checked.
    - `ttl`: the configured TTL of challenge records.
    - `is_fallback_name`: True if the `existing` records are at a DNS wildcard such as
      *.example.com, or at the target of a wildcard CNAME.
    - `credentials`: the path of the credentials file, to show in the commands.
    """
    sweepable = zone_records.leftovers(ttl)
    count = len(sweepable) + sum(not each.is_challenge for each in existing)
    if not count:
        return ok("leftovers", "No challenge records are left over from earlier runs.")
    # One command deletes all sweepable records, so one of them is enough to build the advice.
    # This function runs once for each name, and must not go through the whole zone each time.
    records = [*existing, *sweepable[:1]]
    zone = show(records[0].zone.name)
    problem = (
        f"The zone {zone} contains {counted(count, 'challenge record')}, "
        "which an interrupted run may have left behind."
    )
    remedy, commands = _removal_advice(records, ttl, is_fallback_name, credentials)
    return warning("leftovers", problem, remedy, commands=commands)


def check_too_many_values(
    existing: Sequence[Record], ttl: int, *, is_fallback_name: bool, credentials: str | None = None
) -> Finding | None:
    """Return a warning if one name has so many TXT records that a CA might reject them.

    `existing` holds the dns-01 TXT records at that name. The warning suggests commands that delete
    them. Return None if the number of records is acceptable.
    """
    if len(existing) < MANY_VALUES:
        return None
    problem = (
        f"{show(existing[0].name)} already has {len(existing)} TXT records that look like ACME "
        "challenges. A CA may reject a DNS response with so many records."
    )
    remedy, commands = _removal_advice(existing, ttl, is_fallback_name, credentials)
    return warning("crowding", problem, remedy, commands=commands)


def sweep_command(zone: Name, credentials: str | None = None) -> str:
    option = ["--credentials", credentials] if credentials else []
    return shlex.join(["freens-acme", "sweep", "--delete", show(zone), *option])


def removal_command(record: Record, credentials: str | None) -> str:
    """Return a shell command that deletes only this TXT record.

    `credentials` is the path of the credentials file that the command should use, if any.
    """
    command = ["lego-freens", "cleanup", show(record.name), record.content]
    if credentials:
        command = ["env", f"FREENS_CREDENTIALS={credentials}", *command]
    return shlex.join(command)


def _removal_advice(
    records: Sequence[Record], ttl: int, is_fallback_name: bool, credentials: str | None
) -> tuple[str, list[str]]:
    """Return the text and the shell commands that tell the user how to delete these records."""
    # `sweep` also reports the records at the target of a wildcard CNAME.
    for_sweep = [each for each in records if each.is_challenge or is_fallback_name]
    at_alias_target = [each for each in records if not (each.is_challenge or is_fallback_name)]
    notes = []
    commands = []
    if kept := [each for each in for_sweep if not each.is_sweepable_challenge(ttl)]:
        notes.append(
            f"`sweep` will not delete the TXT record at {show(kept[0].name)}, because you might "
            "have added that record yourself. It prints a separate command for deleting the "
            "record."
        )
    if for_sweep:
        commands.append(sweep_command(for_sweep[0].zone.name, credentials))
    if at_alias_target:
        notes.append(
            f"Your _acme-challenge CNAME points to {show(at_alias_target[0].name)}, which might "
            "also have TXT records of your own. Run a `cleanup` command below only if you did "
            "not add its TXT value yourself."
        )
        commands += dict.fromkeys(removal_command(each, credentials) for each in at_alias_target)
    advice = "To clean up, wait until no certificate is being issued, and then run:"
    return " ".join([*notes, advice]), commands
