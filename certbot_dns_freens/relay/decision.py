"""Where a host may write. Data in, verdicts out."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from dns.name import Name

from ..freens.names import is_challenge_name, is_digest, show
from ..freens.records import Listing
from .grants import Chain, Grant
from .refusals import forbidden

NOT_GRANTED = "That name is not in this host's grant."
MOVED = (
    "That name no longer leads where it did when it was granted: its alias has moved, or "
    "its delegation has gone. A moved alias needs a new grant."
)


class Change(NamedTuple):
    adds: bool
    name: Name
    value: str | None  # None removes all of the host's own values at the name
    type: str = "TXT"


def check_change(grant: Grant, change: Change) -> None:
    """What can be refused with no look at FreeNS or the DNS."""
    name = change.name
    if change.type != "TXT":
        raise forbidden("Only TXT records can be changed.", name)
    if not (chains_for(grant, name) or grant.covers_challenge(name)):
        if is_challenge_name(name):
            raise forbidden(NOT_GRANTED, name)
        hint = (
            "If the client got it from a * CNAME, which is no alias, "
            "set LEGO_DISABLE_CNAME_SUPPORT=true."
        )
        raise forbidden(f"{NOT_GRANTED} {hint}", name)
    if change.value is not None and not is_digest(change.value):
        raise forbidden("The value is not a dns-01 digest: 43 base64url characters.", name)


def chains_for(grant: Grant, name: Name) -> list[Chain]:
    """A client may give the challenge name, or follow its alias by itself."""
    return [chain for chain in grant.chains if name in (chain[0], chain[-1])]


def check_subtree_end(grant: Grant, name: Name, end: Name, taken: Collection[Name]) -> None:
    """`name` is in a subtree, and leads to `end`. Others' aliases lead to the `taken` names."""
    if not grant.may_write(end):
        reason = "That name is an alias that leads out of this host's grant. Grant it by name."
        raise forbidden(reason, name, f"It leads to {show(end)}.")
    if end in taken:
        reason = "The alias of a name outside this host's grant leads there too. Grant it by name."
        raise forbidden(reason, name)


def may_use_wildcard(grant: Grant, wildcard: Name, taken: Iterable[Name]) -> bool:
    """A value there proves every name below it, and every name whose alias ends there."""
    base = wildcard.parent()
    return grant.covers(base) and not any(name.is_subdomain(base) for name in taken)


def taken_names(grant: Grant, listing: Listing, granted_aliases: Iterable[Chain]) -> set[Name]:
    """Where the CA may end up asking for a name that is outside the grant."""
    own_sources = {chain[0] for chain in grant.chains}

    def is_foreign(source: Name) -> bool:
        return source not in own_sources and not grant.covers(source.parent())

    pending: list[Name] = []
    for chain in granted_aliases:
        if is_foreign(chain[0]):
            pending += chain[1:]
    for source, targets in listing.aliases.items():
        if (is_challenge_name(source) or source.is_wild()) and is_foreign(source):
            pending += targets
    taken = set()
    while pending:
        name = pending.pop()
        if name not in taken:
            taken.add(name)
            for source in [name, *listing.wildcards_above(name)]:
                pending += listing.aliases.get(source, [])
    return taken
