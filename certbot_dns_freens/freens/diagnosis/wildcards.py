"""The outage that a new record can cause beneath a wildcard (RFC 4592)."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from dns.name import Name

from ..errors import Diagnosis
from ..names import ancestors, below, is_address, show
from ..records import Listing, Record, record_line


class Branch(NamedTuple):
    """Names that do not exist, and that one record among them would cut off from a wildcard."""

    wildcard: Name
    top: Name


def shadow(listing: Listing, zone: Name, name: Name) -> tuple[list[Name], list[Record]]:
    """Below a wildcard: the names that a record at `name` would bring into being, from the top
    down, and the wildcard's records that answer for them now. A wildcard answers only for names
    that do not exist, and a record makes every name above it exist.
    """
    if not listing.wildcards_above(name):
        return [], []
    new_names: list[Name] = []
    for encloser in ancestors(name):
        if encloser == zone or encloser in listing.lasting_names:
            break
        new_names.insert(0, encloser)
    if not new_names:
        return [], []
    at_the_wildcard = listing.at(below(encloser, "*"))
    return new_names, [record for record in at_the_wildcard if not record.is_challenge]


def answering_wildcard(listing: Listing, zone: Name, name: Name) -> Branch | None:
    """If a record at `name` would hide a host, and a TXT record at a wildcard would answer."""
    new_names, served = shadow(listing, zone, name)
    if not (served and _hosts_among(new_names)):
        return None
    top = new_names[0]
    if top in listing.names:  # through another challenge record
        return None
    if not can_hold_values(served):
        return None
    return Branch(served[0].name, top)


def can_hold_values(wildcards_records: Sequence[Record]) -> bool:
    return not any(record.type in ("CNAME", "NS") for record in wildcards_records)


def _hosts_among(names: Sequence[Name]) -> list[Name]:
    return [name for name in names if not name[0].startswith((b"_", b"*"))]


def hidden_hosts(listing: Listing, zone: Name, name: Name, kind: str = "") -> Diagnosis | None:
    """What a challenge record at `name` would hide, or with `kind`, an address record."""
    new_names, served = shadow(listing, zone, name)
    hosts = _hosts_among(new_names)
    if not (hosts and served):
        return None
    needed = {}
    for host in hosts:
        needed[host] = needed[below(host, "*")] = served
    if kind and name in needed:  # it is being given addresses, beside which no CNAME can stand
        needed[name] = [record for record in served if record.type not in (kind, "CNAME")]
    commands = [line for owner, records in needed.items() for line in _commands(owner, records)]
    has_commands = any(not line.startswith("#") for line in commands)
    return Diagnosis(
        f"A record at {show(name)} hides {show(hosts[0])} and the names below it from the "
        f"wildcard {show(served[0].name)}{'' if kind else ', for up to an hour'}.",
        f"To prevent that, {'run' if has_commands else 'add in FreeNS'}:",
        [record_line(owner, r.type, r.data) for owner, records in needed.items() for r in records],
        commands if has_commands else (),
    )


def _commands(owner: Name, records: Sequence[Record]) -> list[str]:
    addresses: dict[str, list[str]] = {}
    others = []
    for record in records:
        if record.type in ("A", "AAAA") and is_address(record.content):
            addresses.setdefault(record.type, []).append(record.content)
        else:
            others.append(f"# and add in FreeNS: {record_line(owner, record.type, record.data)}")
    return [
        shlex.join(["freens-acme", "set", show(owner), kind, *contents])
        for kind, contents in addresses.items()
    ] + others
