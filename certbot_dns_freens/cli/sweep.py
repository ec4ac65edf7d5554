"""`freens-acme sweep`: find, and on request delete, challenge records that outlived their run."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable

from ..command import logger, report, say
from ..freens.api.writes import left_behind
from ..freens.client import Client
from ..freens.context import Context
from ..freens.errors import FreensError, counted
from ..freens.records import Record, Zone
from ..freens.settings import load_settings


def run(given: Namespace) -> int:
    with Client(load_settings(given.credentials), say) as client, client.call() as ctx:
        before, is_complete = _challenges(ctx, client, client.zones(ctx, given.zones).values())
        if not before:
            report(f"No challenge records{'' if is_complete else ' in the other zones'}.")
        else:
            report("\n".join(str(record.entry) for record in before))
            found = f"Found {counted(len(before), 'challenge record')}."
            if given.delete:
                report(f"{found} Waiting {given.grace} s, in case a validation is in flight.")
                ctx.sleep(given.grace)
                is_complete &= _delete_those_left(ctx.phase(), client, before)
            else:
                report(f"{found} Add --delete to remove those not in use.")
    return 0 if is_complete else 1


def _delete_those_left(ctx: Context, client: Client, before: list[Record]) -> bool:
    """Returns whether every zone could be listed again."""
    after, is_complete = _challenges(ctx, client, [record.zone for record in before])
    still_there = set(after)
    stale = [record for record in before if record in still_there]
    failures = client.delete(ctx, stale, lambda record: say(f"Deleted {record.entry}"))
    if failures:
        raise left_behind([record.entry for record in failures], next(iter(failures.values())))
    if is_complete and not stale:
        report("Nothing to delete: their owners have cleaned up.")
    return is_complete


def _challenges(ctx: Context, client: Client, zones: Iterable[Zone]) -> tuple[list[Record], bool]:
    """The records, and whether every zone could be listed."""
    records = []
    is_complete = True
    for listing in client.listings(ctx, zones).values():
        if isinstance(listing, FreensError):
            logger.error("%s", listing)
            is_complete = False
        else:
            records += listing.challenges
    return records, is_complete
