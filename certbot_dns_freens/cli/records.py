"""`freens-acme records` and `sweep`: what the zones hold, and what killed runs left in them."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterable

from ..command import logger, report, say
from ..freens.api import Account
from ..freens.connection import open_account
from ..freens.errors import FreensError, counted, printable
from ..freens.names import show
from ..freens.records import MAX_SHOWN_CONTENT, Record, Zone
from ..freens.settings import load_settings
from ..freens.writes import delete_records, left_behind


def run(args: Namespace) -> int:
    settings = load_settings(args.credentials)
    if args.command == "sweep":
        with open_account(settings, say) as account:
            is_complete = _sweep(account, args)
    else:
        with open_account(settings) as account:
            is_complete = _show(account, args)
    return 0 if is_complete else 1


def _show(account: Account, args: Namespace) -> bool:
    """Print the records. Return whether every zone could be listed."""
    records, is_complete = _list(account, account.zones(args.zones).values())
    shown = [each._replace(content=account.settings.redact(each.content)) for each in records]
    shown.sort(key=lambda each: (each.zone.name, each.name, each.type, each.content))
    report(_as_json(shown) if args.json else _as_table(shown))
    return is_complete


def _list(account: Account, zones: Iterable[Zone]) -> tuple[list[Record], bool]:
    """Return the zones' records, and whether every zone could be listed."""
    records = []
    is_complete = True
    for listing in account.listings(zones).values():
        if isinstance(listing, FreensError):
            logger.error("%s", listing)
            is_complete = False
        else:
            records += listing.records
    return records, is_complete


def _sweep(account: Account, args: Namespace) -> bool:
    """Name our challenge records, and delete them on request. Return False if a listing fails."""
    records, is_complete = _list(account, account.zones(args.zones).values())
    challenges = [record for record in records if record.is_challenge]
    ours = []
    for record in challenges:
        if record.looks_like_ours(account.settings.ttl):
            ours.append(record)
        else:
            report(f"Kept {record.entry}: its TTL of {record.ttl} s is not one that we write.")
    if not ours:
        whose = " of ours" if challenges else ""
        report(f"No challenge records{whose}{'' if is_complete else ' in the other zones'}.")
        return is_complete
    report("\n".join(str(record.entry) for record in ours))
    found = f"Found {counted(len(ours), 'challenge record')}."
    if not args.delete:
        report(f"{found} Add --delete to remove those not in use.")
        return is_complete
    report(f"{found} Waiting {args.grace} s, in case a validation is in flight.")
    account.deadline.sleep(args.grace)

    after, is_relisted = _list(account.afresh(), [record.zone for record in ours])
    still_there = set(after)
    stale = [record for record in ours if record in still_there]
    failures = delete_records(account, stale, lambda record: say(f"Deleted {record.entry}"))
    if failures:
        raise left_behind({record.entry: error for record, error in failures.items()})
    if is_relisted and not stale:
        report("Nothing to delete: their owners have cleaned up.")
    return is_complete and is_relisted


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
