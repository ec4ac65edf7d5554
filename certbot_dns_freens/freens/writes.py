"""Creating and removing many records, and naming any that are left behind."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Callable

from .api import Account
from .deadline import Deadline
from .diagnosis.wildcards import wildcard_failed
from .errors import ApiError, FreensError, RetriesSpent, counted
from .http import MAX_CONNECTIONS
from .names import show
from .placement import Values
from .records import Entry, Record
from .threads import results, run_each

logger = logging.getLogger(__name__)

ROLL_BACK_RETRY_SECONDS = 15
REFUSAL_STATUSES = (400, 403, 409, 422, 500)  # may concern the one record, and be no outage


def create_values(account: Account, values: Values) -> None:
    """Create the records that are not listed, four at a time. The first failure stops the rest."""
    missing = {entry: each for each, own in values.items() for entry in each.missing(own)}
    for wildcard, count in Counter(e.name for e in missing if e.name.is_wild()).items():
        what = counted(count, "value")
        account.progress(f"Putting {what} at {show(wildcard)}, so that no host is hidden")
    if missing:
        zones = ", ".join(dict.fromkeys(show(entry.zone.name) for entry in missing))
        account.progress(f"Adding {counted(len(missing), 'TXT record')} to {zones}")

    def create(entry: Entry) -> None:
        try:
            account.create(entry, account.settings.ttl)
        except ApiError as error:
            placement = missing[entry]
            if not (placement.wildcard and placement.hiding and error.status in REFUSAL_STATUSES):
                raise
            problem = f"Cannot add a TXT record at {show(entry.name)}. {error.diagnosis.problem}"
            raise FreensError.of(wildcard_failed(placement.hiding, problem)) from None

    results(run_each(account.deadline, create, missing, MAX_CONNECTIONS, stop_at=FreensError))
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


def roll_back(account: Account) -> None:
    """Remove what a failed call tried to create through `account`, and log what may be left."""
    # With a deadline of its own, since the call's may have been cancelled.
    fresh = Account(account.http, Deadline(), retry_seconds=ROLL_BACK_RETRY_SECONDS)
    stored = {entry for entry, is_stored in account.creates.items() if is_stored}
    try:
        removed, left = remove_entries(fresh, account.creates, stored, account.unanswered)
    except FreensError as error:
        removed, left = 0, dict.fromkeys(account.creates, error)
    if left:
        logger.error("%s", left_behind(left))
    elif removed:
        account.progress(f"Removed {counted(removed, 'TXT record')}")


def left_behind(failures: Mapping[Any, FreensError]) -> FreensError:
    """Return the error for a clean-up that may have left these records."""
    cause = next(iter(failures.values()))
    return FreensError(
        f"Clean-up failed. {cause.diagnosis.sentences}",
        "If these are still there, delete them by hand or with `freens-acme sweep --delete`:",
        map(str, failures),
    )
