"""Collect the details for a `Misplaced` error message.

That error means that a challenge name is outside the zones of the FreeNS account.
"""

from __future__ import annotations

from collections.abc import Sequence

from dns.name import Name

from .api import Account
from .diagnosis.misplaced import MisplacedName
from .dns_client import DnsClient
from .dns_facts import Delegation, Lookup
from .names import ancestors, below
from .records import record_line
from .threads import results, run_each

ALIAS_ZONES_TRIED = 4
HOST_RECORD_TYPES = ("CNAME", "A", "AAAA", "MX")


def collect_misplaced_facts(
    account: Account,
    dns: DnsClient,
    chain: Sequence[Name],
    lookups: Sequence[Lookup],
    *,
    starts_in_account: bool,
) -> MisplacedName:
    """Collect the facts for an error message about a challenge that is outside FreeNS.

    The error means that the CA would look for the TXT record in a zone that is not in the user's
    FreeNS account.

    - `chain`: the `_acme-challenge` name, followed by the target of each CNAME record.
    - `lookups`: the DNS lookups that were made to follow those CNAME records.
    - `starts_in_account`: True if the `_acme-challenge` name itself is in the account, but is a
      CNAME to a name outside it.
    """
    name = chain[-1]
    zone = account.zone_for(name)
    zone_delegation = dns.zone_delegation(zone.name) if zone else None
    subzone_ns_records = []
    if zone and zone_delegation and not zone_delegation.is_not_served_by_freens:
        subzone_ns_records = account.zone_records(zone).delegation(name)
    return MisplacedName(
        chain,
        lookups[-1],
        zone,
        zone_delegation,
        subzone_ns_records,
        starts_in_account,
        alias_target_zones=_alias_target_zones(account, dns),
        host_records=[] if starts_in_account else _wildcard_host_records(dns, lookups[0]),
        account=account.describe(),
        through_relay=any(each.granted is not None for each in account.zones().values()),
        is_limited_to_one_zone=account.settings.zone is not None,
    )


def _alias_target_zones(account: Account, dns: DnsClient) -> dict[Name, Delegation | None]:
    """Choose a few FreeNS zones to suggest as the target of an `_acme-challenge` CNAME record.

    Active zones are preferred. The result maps each chosen zone to its delegation, so that the
    caller can see which zones are already delegated to FreeNS.
    """
    zones = account.zones()
    names = sorted(zones, key=lambda name: (not zones[name].active, name))[:ALIAS_ZONES_TRIED]
    return results(run_each(account.deadline, dns.zone_delegation, names, ALIAS_ZONES_TRIED))


def _wildcard_host_records(dns: DnsClient, lookup: Lookup) -> list[str]:
    """Return the DNS records that keep a domain online when its `_acme-challenge` CNAME is added.

    Suppose that app.example.com resolves through the wildcard *.example.com. A wildcard does not
    apply to a domain that has records below it (RFC 4592). So adding
    _acme-challenge.app.example.com would stop app.example.com and its subdomains from resolving.

    To prevent that, app.example.com and *.app.example.com need records of their own, with the same
    data as the wildcard. Return those records as zone file lines.
    """
    if lookup.response is None or lookup.is_nxdomain:
        return []
    lines: list[str] = []
    for host in ancestors(lookup.name.parent()):
        if len(host) <= len(lookup.zone_cut.name):
            break
        own = _host_records(dns, host)
        beside, beneath = below(host.parent(), "*"), below(host, "*")
        # The other provider's zone cannot be listed. Assume that app.example.com depends on the
        # wildcard if app.example.com, *.example.com and *.app.example.com give the same answer.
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
