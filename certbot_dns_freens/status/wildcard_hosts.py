"""Find real host names to send as SNI, so that a server returns its wildcard certificate.

A server chooses its certificate by the name that the client sends as SNI. For example, a proxy
might use its *.example.com certificate only for app.example.com and git.example.com. To fetch that
certificate, the `status` command must send one of those two names. This module finds such names in
the DNS records of example.com.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dns.name import Name

from ..freens.api import Account
from ..freens.errors import FreensError
from ..freens.records import ADDRESS_TYPES

HOST_RECORD_TYPES = (*ADDRESS_TYPES, "CNAME", "NS")


def find_covered_hosts(account: Account, wildcards: Iterable[Name]) -> Iterator[Name]:
    """Yield the host names that match `wildcards`, such as app.example.com for *.example.com.

    The names come from the DNS records in the FreeNS account. If a zone's records cannot be
    fetched, skip the zone silently. `renewal_checks.py` reports that error if it affects a renewal.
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
