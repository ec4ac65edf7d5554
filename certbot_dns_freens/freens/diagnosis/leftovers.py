"""Challenge records that have outlived their runs."""

from __future__ import annotations

from dns.name import Name

from ..errors import counted
from ..names import show
from ..records import Listing
from .findings import Finding, ok, warning

CROWD = 10


def judge_leftovers(listing: Listing, zone: Name, name: Name, ttl: int) -> Finding:
    """Count the zone's leftovers. `name` is the record's name, and `ttl` the setting."""
    at_an_alias_target = [record for record in listing.digests(name) if not record.is_challenge]
    count = len(listing.leftovers(ttl)) + len(at_an_alias_target)
    if not count:
        return ok("leftovers", "none")
    problem = f"{show(zone)} holds {counted(count, 'challenge record')}."
    return warning("leftovers", problem, _remedy(listing, zone, name, ttl))


def judge_crowding(listing: Listing, zone: Name, name: Name, ttl: int) -> Finding | None:
    """Warn of a name with so many values that a CA may refuse the answer."""
    count = len(listing.digests(name))
    if count < CROWD:
        return None
    problem = f"{show(name)} already holds {count} values. A CA may refuse an answer that large."
    return warning("crowding", problem, _remedy(listing, zone, name, ttl))


def _remedy(listing: Listing, zone: Name, name: Name, ttl: int) -> str:
    remedy = f"Unless in use, run `freens-acme sweep --delete {show(zone)}`."
    if not all(record.looks_like_ours(ttl) for record in listing.digests(name)):
        remedy += f" Delete those at {show(name)} by hand."
    return remedy
