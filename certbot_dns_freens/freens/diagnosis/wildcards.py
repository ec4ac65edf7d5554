"""The outage that a challenge record can cause beneath a wildcard (RFC 4592)."""

from __future__ import annotations

from dns.name import Name

from ..errors import Diagnosis, printable
from ..names import ancestors, show
from ..service.account import Listing


def hidden_hosts(listing: Listing, zone: Name, name: Name) -> Diagnosis | None:
    """Tell whether a record at `name` would stop a wildcard from answering for a host.

    A record makes every name above it exist, and a wildcard answers only for names that do not.
    """
    new_names = []
    for encloser in ancestors(name):
        if encloser == zone or encloser in listing.lasting_names:
            break
        new_names.append(encloser)
    hosts = [host for host in reversed(new_names) if not host[0].startswith(b"_")]
    if not hosts:
        return None
    wildcard = Name((b"*", *encloser.labels))
    served = listing.at(wildcard)
    if not served:
        return None
    return Diagnosis(
        f"A record at {show(name)} hides {show(hosts[0])} and the names below it from the "
        f"wildcard {show(wildcard)}, for up to an hour.",
        "To prevent that, add:",
        tuple(
            printable(f"{prefix}{host} {record.type} {record.content}")
            for host in hosts
            for prefix in ("", "*.")
            for record in served
        ),
    )
