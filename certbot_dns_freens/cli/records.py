"""The `freens-acme records` and `freens-acme sweep` commands.

The `records` command lists the DNS records of the FreeNS account. The `sweep` command lists or
deletes leftover dns-01 challenge records, for example from a renewal that was interrupted.
"""

from __future__ import annotations

import json
from argparse import Namespace

from ..console import report, say
from ..freens.api import Account
from ..freens.connection import open_account
from ..freens.errors import printable
from ..freens.names import show
from ..freens.records import MAX_SHOWN_CONTENT, Record
from ..freens.settings import load_settings
from ..sweep import list_records, sweep


def run(args: Namespace) -> int:
    settings = load_settings(args.credentials)
    if args.command == "sweep":
        with open_account(settings, say) as account:
            is_complete = sweep(
                account,
                args.zones,
                delete=args.delete,
                grace=args.grace,
                credentials=args.credentials,
            )
    else:
        with open_account(settings) as account:
            is_complete = _show(account, args)
    return 0 if is_complete else 1


def _show(account: Account, args: Namespace) -> bool:
    """Print the records of the requested zones. Return False if any zone could not be read."""
    records, is_complete = list_records(account, account.zones(args.zones).values())
    shown = [each._replace(content=account.settings.redact(each.content)) for each in records]
    shown.sort(key=lambda each: (each.zone.name, each.name, each.type, each.content))
    report(_as_json(shown) if args.json else _as_table(shown))
    return is_complete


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
