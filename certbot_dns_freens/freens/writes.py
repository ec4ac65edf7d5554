"""Creating and removing many records, and naming any that are left behind."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Callable, TypeVar

from .api import Account
from .deadline import Deadline
from .errors import FreensError, RetriesSpent, counted
from .http import MAX_CONNECTIONS
from .records import Entry, Record
from .threads import results, run_each

logger = logging.getLogger(__name__)

ROLL_BACK_RETRY_SECONDS = 15

T = TypeVar("T")


def create_each(account: Account, create: Callable[[T], None], items: Iterable[T]) -> None:
    """Call `create` on each item, four at a time. The first failure stops the rest."""
    results(run_each(account.deadline, create, items, MAX_CONNECTIONS, stop_at=FreensError))
    account.deadline.check()


def delete_records(
    account: Account, records: Iterable[Record], on_deleted: Callable[[Record], None]
) -> dict[Record, FreensError]:
    """Delete the records, four at a time, and return the failures."""

    def delete(record: Record) -> None:
        account.delete(record)
        on_deleted(record)

    # In an outage, each record would otherwise sit out the retry timeout again.
    outcomes = run_each(account.deadline, delete, records, MAX_CONNECTIONS, stop_at=RetriesSpent)
    return {record: error for record, error in outcomes.items() if error}


def remove_entries(
    account: Account,
    entries: Iterable[Entry],
    *,
    stored: Collection[Entry] = (),
    unanswered: Collection[Entry] = (),
) -> tuple[int, dict[Entry, FreensError]]:
    """Delete every listed copy of each entry. Return the count, and the entries that may be left.

    `stored` are known to have been created, and `unanswered` had a create that got no answer.
    """
    entries = dict.fromkeys(entries)
    listings = account.listings(entry.zone for entry in entries)
    records: list[Record] = []
    left: dict[Entry, FreensError] = {}
    for entry in entries:
        listing = listings[entry.zone]
        if isinstance(listing, FreensError):
            left[entry] = listing
        elif copies := listing.find(entry):
            records += copies
        elif entry in unanswered:
            left[entry] = FreensError("A create went unanswered, and FreeNS may yet store it.")
        elif entry in stored:
            logger.warning(
                "%s was created, but FreeNS does not list it. If listings are paged, "
                "it is still there: delete it by hand.",
                entry,
            )
    failures = delete_records(account, records, lambda record: None)
    left.update((record.entry, error) for record, error in failures.items())
    return len(records) - len(failures), left


def roll_back(account: Account, entries: Collection[Entry], stored: Collection[Entry] = ()) -> None:
    """Remove what a failed call tried to create through `account`, and log what may be left."""
    # With a deadline of its own, since the call's may have been cancelled.
    fresh = Account(account.http, Deadline(), retry_seconds=ROLL_BACK_RETRY_SECONDS)
    try:
        removed, left = remove_entries(fresh, entries, stored=stored, unanswered=account.unanswered)
    except FreensError as error:
        removed, left = 0, dict.fromkeys(entries, error)
    if left:
        logger.error("%s", left_behind(left))
    elif removed:
        account.progress(f"Removed {counted(removed, 'TXT record')}")


def left_behind(failures: Mapping[Any, FreensError]) -> FreensError:
    """Return the error for a clean-up that may have left these records."""
    cause = next(iter(failures.values()))
    return cause.reworded(
        f"Clean-up failed. {cause.diagnosis.sentences}",
        "If these are still there, delete them by hand or with `freens-acme sweep --delete`:",
        map(str, failures),
    )
