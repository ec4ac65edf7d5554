"""Challenge records that have outlived their runs."""

from __future__ import annotations

from collections.abc import Sequence

from dns.name import Name

from ..errors import counted
from ..names import show
from ..records import Record, ZoneRecords
from .findings import Finding, ok, warning

CROWD = 10


def check_leftovers(listing: ZoneRecords, zone: Name, here: Sequence[Record], ttl: int) -> Finding:
    """Count the zone's leftovers. `here` are those where the value goes, and `ttl` the setting."""
    at_an_alias_target = [record for record in here if not record.is_challenge]
    count = len(listing.leftovers(ttl)) + len(at_an_alias_target)
    if not count:
        return ok("leftovers", "none")
    problem = f"{show(zone)} holds {counted(count, 'challenge record')}."
    return warning("leftovers", problem, _remedy(here, ttl), commands=[sweep_command(zone)])


def check_crowding(here: Sequence[Record], ttl: int) -> Finding | None:
    """Warn of a name with so many values that a CA may refuse the answer."""
    if len(here) < CROWD:
        return None
    name = show(here[0].name)
    problem = f"{name} already holds {len(here)} values. A CA may refuse an answer that large."
    commands = [sweep_command(here[0].zone.name)]
    return warning("crowding", problem, _remedy(here, ttl), commands=commands)


def sweep_command(zone: Name) -> str:
    return f"freens-acme sweep --delete {show(zone)}"


def _remedy(here: Sequence[Record], ttl: int) -> str:
    if all(record.looks_like_ours(ttl) for record in here):
        return "Unless they are in use, run:"
    return (
        "Unless they are in use, run the following. It keeps some of those at "
        f"{show(here[0].name)}, and prints a command for each."
    )
