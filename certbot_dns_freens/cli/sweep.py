"""`freens-acme sweep`: find, and on request delete, challenge records that outlived their run."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable

from ..command import logger, report, say
from ..freens.api import Account, open_account
from ..freens.errors import FreensError, counted
from ..freens.records import Record, Zone
from ..freens.settings import load_settings
from ..freens.writes import delete_records, left_behind


def run(given: Namespace) -> int:
    settings = load_settings(given.credentials)
    with open_account(settings, say) as account:
        challenges, is_complete = _challenges(account, account.zones(given.zones).values())
        ours = []
        for record in challenges:
            if record.looks_like_ours(settings.ttl):
                ours.append(record)
            else:
                report(f"Kept {record.entry}: its TTL of {record.ttl} s is not one that we write.")
        if not ours:
            whose = " of ours" if challenges else ""
            report(f"No challenge records{whose}{'' if is_complete else ' in the other zones'}.")
        else:
            report("\n".join(str(record.entry) for record in ours))
            found = f"Found {counted(len(ours), 'challenge record')}."
            if given.delete:
                report(f"{found} Waiting {given.grace} s, in case a validation is in flight.")
                account.deadline.sleep(given.grace)
                is_complete &= _delete_those_left(account.afresh(), ours)
            else:
                report(f"{found} Add --delete to remove those not in use.")
    return 0 if is_complete else 1


def _delete_those_left(account: Account, before: list[Record]) -> bool:
    """Delete the records that are still listed. Return whether every zone could be listed."""
    after, is_complete = _challenges(account, [record.zone for record in before])
    still_there = set(after)
    stale = [record for record in before if record in still_there]
    failures = delete_records(account, stale, lambda record: say(f"Deleted {record.entry}"))
    if failures:
        raise left_behind({record.entry: error for record, error in failures.items()})
    if is_complete and not stale:
        report("Nothing to delete: their owners have cleaned up.")
    return is_complete


def _challenges(account: Account, zones: Iterable[Zone]) -> tuple[list[Record], bool]:
    """Return the challenge records, and whether every zone could be listed."""
    records = []
    is_complete = True
    for listing in account.listings(zones).values():
        if isinstance(listing, FreensError):
            logger.error("%s", listing)
            is_complete = False
        else:
            records += listing.challenges
    return records, is_complete
