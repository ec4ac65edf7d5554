"""Challenge records that have outlived their runs."""

from __future__ import annotations

from collections.abc import Sequence

from dns.name import Name

from ..errors import counted
from ..names import show
from ..records import Listing, Record
from .findings import Finding, ok, warning

CROWD = 10


def judge_leftovers(
    listing: Listing, zone: Name, here: Sequence[Record], ttl: int, *, is_detour: bool
) -> Finding:
    """Count the zone's leftovers. `here` are those where the value goes, and `ttl` the setting."""
    at_an_alias_target = [record for record in here if not record.is_challenge]
    count = len(listing.leftovers(ttl)) + len(at_an_alias_target)
    if not count:
        return ok("leftovers", "none")
    problem = f"{show(zone)} holds {counted(count, 'challenge record')}."
    return warning("leftovers", problem, _remedy(zone, here, ttl, is_detour))


def judge_crowding(here: Sequence[Record], ttl: int, *, is_detour: bool) -> Finding | None:
    """Warn of a name with so many values that a CA may refuse the answer."""
    if len(here) < CROWD:
        return None
    name = show(here[0].name)
    problem = f"{name} already holds {len(here)} values. A CA may refuse an answer that large."
    return warning("crowding", problem, _remedy(here[0].zone.name, here, ttl, is_detour))


def _remedy(zone: Name, here: Sequence[Record], ttl: int, is_detour: bool) -> str:
    remedy = f"Unless in use, run `freens-acme sweep --delete {show(zone)}`."
    if all(record.looks_like_ours(ttl) for record in here):
        return remedy
    if is_detour:
        return f"{remedy} It keeps those at {show(here[0].name)}, and prints a command for each."
    return f"{remedy} Delete those at {show(here[0].name)} by hand."
