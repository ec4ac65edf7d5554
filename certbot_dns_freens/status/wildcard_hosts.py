"""Finding the host names that a wildcard certificate covers.

A server picks a certificate by the name that the client requests (SNI). For example, a proxy might
send its *.example.com certificate only to clients that request app.example.com or git.example.com.
To see that certificate, the `status` command has to request one of those two names. This module
finds the names to request by reading the DNS records of example.com.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dns.name import Name

from ..freens.api import Account
from ..freens.errors import FreensError
from ..freens.records import ADDRESS_TYPES

HOST_RECORD_TYPES = (*ADDRESS_TYPES, "CNAME", "NS")


def find_covered_hosts(account: Account, wildcards: Iterable[Name]) -> Iterator[Name]:
    """Yield the host names in the FreeNS account's zones that match one of `wildcards`.

    For example, app.example.com matches *.example.com.

    If the FreeNS API fails to list a zone's records, this function skips the zone and reports no
    error. If a renewal needs that zone, `renewal_checks.py` reports the API failure.
    """
    parents = {wildcard.parent() for wildcard in wildcards}
    try:
        names = set(account.zones())
    except FreensError:
        return
    for records in account.records_by_zone(filter(None, map(account.zone_for, parents))).values():
        if not isinstance(records, FreensError):
            names.update(each.name for each in records.records if each.type in HOST_RECORD_TYPES)
    for name in names:
        # A label such as `*` or `_acme-challenge` is not the name of a site.
        if len(name) > 1 and name.parent() in parents and not name[0].startswith((b"*", b"_")):
            yield name
