"""Builds zone records and challenge locations for unit tests.

In a record name, % stands for _acme-challenge.
"""

import dns.name

from certbot_dns_freens.freens.placement import Placement
from certbot_dns_freens.freens.records import Record, Zone, ZoneRecords
from certbot_dns_freens.freens.wildcards import choose_wildcard, find_wildcard_conflict

ZONE = Zone(1, dns.name.from_text("z.test"), True)
DIGEST = "d" * 43


def name(text, zone=ZONE):
    return dns.name.from_text(text.replace("%", "_acme-challenge"), zone.name)


def zone_records(lines, zone=ZONE):
    records = []
    for number, (owner, kind, content) in enumerate(map(str.split, lines)):
        content = name(content, zone).to_text() if kind == "CNAME" else content
        records.append(Record(zone, number, name(owner, zone), kind, content))
    return ZoneRecords(records)


def place(text, lines, allow_hiding=False):
    listed = zone_records(lines)
    conflict = find_wildcard_conflict(listed, ZONE.name, name(text))
    wildcard = choose_wildcard(conflict, allow_hiding=allow_hiding)
    return Placement((name(text),), ZONE, listed, conflict=conflict, fallback_name=wildcard)
