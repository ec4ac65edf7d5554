"""`freens-acme records`: what the account's zones hold."""

from __future__ import annotations

import json
from argparse import Namespace

from ..command import logger, report
from ..freens.api import open_account
from ..freens.errors import FreensError, printable
from ..freens.names import show
from ..freens.records import MAX_SHOWN_CONTENT, Record
from ..freens.settings import load_settings


def run(given: Namespace) -> int:
    records: list[Record] = []
    status = 0
    settings = load_settings(given.credentials)
    with open_account(settings) as account:
        listings = account.listings(account.zones(given.zones).values())
    for listing in listings.values():
        if isinstance(listing, FreensError):
            logger.error("%s", listing)
            status = 1
            continue
        for record in listing.records:
            records.append(record._replace(content=settings.redact(record.content)))
    records.sort(key=lambda record: (record.zone.name, record.name, record.type, record.content))
    report(_as_json(records) if given.json else _as_table(records))
    return status


def _as_json(records: list[Record]) -> str:
    listed = [
        {
            "zone": show(record.zone.name),
            "name": show(record.name),
            "type": record.type,
            "content": record.content,
            "ttl": record.ttl,
            "priority": record.priority,
            "id": record.id,
        }
        for record in records
    ]
    return json.dumps({"records": listed}, indent=2)


def _as_table(records: list[Record]) -> str:
    rows = [("NAME", "TTL", "TYPE", "CONTENT")]
    for record in records:
        content = printable(record.data, MAX_SHOWN_CONTENT)
        rows.append((show(record.name), str(record.ttl), printable(record.type, 10), content))
    names, ttls, types = (max(len(row[column]) for row in rows) for column in range(3))
    return "\n".join(
        f"{name:{names}}  {ttl:>{ttls}}  {kind:{types}}  {content}"
        for name, ttl, kind, content in rows
    )
