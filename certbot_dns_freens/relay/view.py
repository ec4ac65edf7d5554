"""The part of a zone that a host may see: what it needs to follow an alias or to be warned."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from dns.name import Name

from ..freens.diagnosis.wildcards import can_hold_values
from ..freens.names import ancestors, below, is_challenge_name
from ..freens.records import Listing, Record, Zone
from .decision import may_use_wildcard
from .grants import Grant
from .state import Claim


def visible_records(
    grant: Grant, zone: Zone, listing: Listing, claims: Iterable[Claim], taken: Collection[Name]
) -> list[Record]:
    shown = []
    for claim in claims:  # a value at a wildcard is shown at the name that it is for
        for record in listing.digests(claim.record_name):
            if record.content == claim.value:
                shown.append(record._replace(name=claim.name))
    enclosers = set()
    for name in _names_of_interest(grant, zone, listing):
        shown += listing.delegation(name)
        shown += listing.at(name, "CNAME")
        encloser = _closest_encloser(zone, listing, name)
        if encloser != zone.name:
            shown.append(Record(zone, 0, encloser, "TXT", ""))  # only that it exists
        if not (is_challenge_name(name) and encloser in (name, name.parent())):
            enclosers.add(encloser)
    for encloser in enclosers:
        shown += _wildcard_to_warn_of(grant, listing, below(encloser, "*"), taken)
    return list(dict.fromkeys(shown))


def _names_of_interest(grant: Grant, zone: Zone, listing: Listing) -> Iterator[Name]:
    names = {name for chain in grant.chains for name in chain}
    if grant.subtrees:
        names.update(grant.subtrees)
        names.update(filter(grant.covers, listing.lasting_names))
    return (name for name in names if name.is_subdomain(zone.name) and not name.is_wild())


def _closest_encloser(zone: Zone, listing: Listing, name: Name) -> Name:
    for above in ancestors(name):
        if above == zone.name or above in listing.lasting_names:
            return above
    return zone.name


def _wildcard_to_warn_of(
    grant: Grant, listing: Listing, wildcard: Name, taken: Collection[Name]
) -> Iterator[Record]:
    """A host warns of each wildcard that it sees, so one that will take its values is left out."""
    records = [record for record in listing.at(wildcard) if not record.is_challenge]
    if can_hold_values(records) and may_use_wildcard(grant, wildcard, taken):
        return
    for record in records:
        yield record._replace(content="") if record.type == "TXT" else record
