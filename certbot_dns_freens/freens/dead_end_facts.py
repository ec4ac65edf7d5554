"""Gathering what the error for a name that does not lead to the account has to tell."""

from __future__ import annotations

from collections.abc import Sequence

from dns.name import Name

from .api import Account
from .diagnosis.dead_ends import DeadEnd
from .dns_client import DnsClient
from .dns_facts import Lookup, Route
from .names import ancestors, below
from .records import record_line
from .threads import results, run_each

ALIAS_ZONES_TRIED = 4
HOST_RECORD_TYPES = ("CNAME", "A", "AAAA", "MX")


def gather_dead_end(
    account: Account,
    dns: DnsClient,
    chain: Sequence[Name],
    lookups: Sequence[Lookup],
    *,
    starts_in_account: bool,
) -> DeadEnd:
    """Return the facts about a chain of aliases whose last name FreeNS does not serve."""
    name = chain[-1]
    zone = account.zone_for(name)
    route = dns.route(zone.name) if zone else None
    delegation = []
    if zone and route and not route.is_elsewhere:
        delegation = account.listing(zone).delegation(name)
    return DeadEnd(
        chain,
        lookups[-1],
        zone,
        route,
        delegation,
        starts_in_account,
        alias_target_zones=_alias_target_zones(account, dns),
        host_records=[] if starts_in_account else _wildcard_host_records(dns, lookups[0]),
        account=account.describe(),
        through_relay=any(each.granted is not None for each in account.zones().values()),
    )


def _alias_target_zones(account: Account, dns: DnsClient) -> dict[Name, Route | None]:
    """Return some zones that an alias could point to, the active ones first."""
    zones = account.zones()
    names = sorted(zones, key=lambda name: (not zones[name].active, name))[:ALIAS_ZONES_TRIED]
    return results(run_each(account.deadline, dns.route, names, ALIAS_ZONES_TRIED))


def _wildcard_host_records(dns: DnsClient, lookup: Lookup) -> list[str]:
    """Return the records that keep hosts online if an alias is added at another DNS host.

    A name comes from a wildcard if the same answer is given for `*` beside it and below it.
    """
    if lookup.response is None or lookup.is_nxdomain:
        return []
    lines: list[str] = []
    for host in ancestors(lookup.name.parent()):
        if len(host) <= len(lookup.cut.name):
            break
        own = _host_records(dns, host)
        beside, beneath = below(host.parent(), "*"), below(host, "*")
        if not own or _host_records(dns, beside) != own or _host_records(dns, beneath) != own:
            break
        copies = [record_line(name, *each) for name in (host, beneath) for each in own]
        lines = copies + lines
    return lines


def _host_records(dns: DnsClient, name: Name) -> list[tuple[str, str]]:
    return sorted(
        (kind, item.to_text())
        for kind in HOST_RECORD_TYPES
        for item in dns.lookup(name, kind).found(kind)
    )
