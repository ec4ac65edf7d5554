"""Challenge records that have outlived their runs."""

from __future__ import annotations

from dns.name import Name

from ..errors import counted
from ..names import show
from ..records import Listing
from .findings import Finding, ok, warning

CROWD = 10


def judge_leftovers(listing: Listing, zone: Name, name: Name) -> Finding:
    at_an_alias_target = [record for record in listing.digests(name) if not record.is_challenge]
    count = len(listing.challenges) + len(at_an_alias_target)
    if not count:
        return ok("leftovers", "none")
    problem = f"{show(zone)} holds {counted(count, 'challenge record')}."
    return warning("leftovers", problem, _remedy(listing, zone, name))


def crowding(listing: Listing, zone: Name, name: Name) -> Finding | None:
    count = len(listing.digests(name))
    if count < CROWD:
        return None
    problem = f"{show(name)} already holds {count} values. A CA may refuse an answer that large."
    return warning("crowding", problem, _remedy(listing, zone, name))


def _remedy(listing: Listing, zone: Name, name: Name) -> str:
    remedy = f"Unless in use, run `freens-acme sweep --delete {show(zone)}`."
    if not all(record.is_challenge for record in listing.digests(name)):
        remedy += f" Delete those at {show(name)} by hand."
    return remedy
