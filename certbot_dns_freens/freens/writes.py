"""Create and delete records in batches, and report records that could not be deleted."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, Callable

from .api import Account
from .deadline import Deadline
from .diagnosis.wildcards import describe_avoided_outage, explain_wildcard_refusal
from .errors import ApiError, FreensError, RetriesExhausted, counted
from .http import MAX_CONNECTIONS
from .names import show
from .placement import Placement, Values
from .records import Entry, Record, challenge_ttl
from .threads import results, run_each, run_uncancelled

logger = logging.getLogger(__name__)

ROLL_BACK_RETRY_SECONDS = 15
# These statuses may mean that FreeNS rejects this particular record, rather than that the API is
# down.
REFUSAL_STATUSES = (400, 403, 409, 422, 500)


class Journal:
    """Creates challenge TXT records and tracks every attempt, so that they can be rolled back."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self.attempted: list[Entry] = []
        self._stored: set[Entry] = set()
        self._unanswered: set[Entry] = set()

    def create_missing(self, values: Values) -> None:
        """Create the TXT records that do not exist yet, with up to four parallel requests.

        After an error, no more requests are started, and the error is raised.
        """
        missing: dict[Entry, Placement] = {}
        for placement, own in values.items():
            for entry in placement.missing(own):
                missing[entry] = placement
        self._announce(missing)
        deadline = self._account.deadline
        create = partial(self._create, missing)
        results(run_each(deadline, create, missing, MAX_CONNECTIONS, stop_at=FreensError))
        deadline.check()

    def roll_back(self) -> None:
        """Delete every record that this Journal tried to create, and log any that might remain."""
        # Use a new deadline, because the operation's own deadline may have been cancelled.
        account = Account(self._account.http, Deadline(), retry_seconds=ROLL_BACK_RETRY_SECONDS)
        try:
            if self.attempted:
                run_uncancelled(self._remove_attempted, account)
        except FreensError as error:
            logger.error("%s", cleanup_failed_error(dict.fromkeys(self.attempted, error)))

    def _remove_attempted(self, account: Account) -> None:
        removed, left = remove_entries(account, self.attempted, self._stored, self._unanswered)
        if left:
            logger.error("%s", cleanup_failed_error(left))
        elif removed:
            self._account.progress(f"Removed {counted(removed, 'TXT record')}")

    def _announce(self, missing: Mapping[Entry, Placement]) -> None:
        progress = self._account.progress
        counts = Counter(entry.name for entry in missing)
        conflicts = {
            entry.name: each.conflict
            for entry, each in missing.items()
            if each.fallback_name and each.conflict
        }
        for name, conflict in conflicts.items():
            progress(
                f"Creating {counted(counts[name], 'TXT record')} at {show(name)}, not at the "
                f"usual _acme-challenge name. {describe_avoided_outage(conflict, name)}"
            )
        if missing:
            zones = ", ".join(dict.fromkeys(show(entry.zone.name) for entry in missing))
            progress(f"Adding {counted(len(missing), 'TXT record')} to {zones}")

    def _create(self, placements: Mapping[Entry, Placement], entry: Entry) -> None:
        placement = placements[entry]
        setting = self._account.settings.ttl
        ttl = challenge_ttl(entry.name, setting, is_fallback_name=bool(placement.fallback_name))
        self.attempted.append(entry)
        try:
            self._account.create(entry, ttl, on_unanswered=self._unanswered.add)
        except ApiError as error:
            if not (
                placement.fallback_name and placement.conflict and error.status in REFUSAL_STATUSES
            ):
                raise
            reason = f"the API request failed. {error.diagnosis.problem.removesuffix('.')}"
            raise FreensError.of(
                explain_wildcard_refusal(placement.conflict, entry.name, reason)
            ) from None
        self._stored.add(entry)
        self._unanswered.discard(entry)


def delete_records(
    account: Account, records: Iterable[Record], on_deleted: Callable[[Record], None]
) -> dict[Record, FreensError]:
    """Delete the records, four at a time, and return the error for each failed deletion.

    `on_deleted` is called with each record that was deleted.
    """

    def delete(record: Record) -> None:
        account.delete(record)
        on_deleted(record)

    # Stop when retries run out. Without this stop, every record would wait for the full retry
    # timeout during an outage.
    outcomes = run_each(
        account.deadline, delete, records, MAX_CONNECTIONS, stop_at=RetriesExhausted
    )
    return {record: error for record, error in outcomes.items() if error}


def remove_entries(
    account: Account,
    entries: Iterable[Entry],
    stored: Collection[Entry] = (),
    unanswered: Collection[Entry] = (),
) -> tuple[int, dict[Entry, FreensError]]:
    """Delete the given DNS records from FreeNS, including any duplicates.

    Return the number of deleted records, and an error for each record that could not be deleted.

    A record that is not found in FreeNS is normally skipped. Two optional arguments change this:

    - `stored` lists the records that FreeNS has reported as created. If one of them is not found,
      the function logs a warning.
    - `unanswered` lists the records whose creation request got no response. If one of them is not
      found, the function returns an error for it, because FreeNS might still create it later.
    """
    entries = dict.fromkeys(entries)
    records_by_zone = account.records_by_zone(entry.zone for entry in entries)
    records: list[Record] = []
    left: dict[Entry, FreensError] = {}
    for entry in entries:
        zone_records = records_by_zone[entry.zone]
        if isinstance(zone_records, FreensError):
            left[entry] = zone_records
        elif copies := zone_records.find(entry):
            records += copies
        elif entry in unanswered:
            left[entry] = FreensError(
                "An earlier request to create a record got no response, so FreeNS might still "
                "create that record later."
            )
        elif entry in stored:
            logger.warning(
                "The record %s was created, but FreeNS does not list it, so it could not be "
                "removed. The API may have returned only part of the zone. If the record still "
                "exists in your FreeNS account, delete it manually.",
                entry,
            )
    failures = delete_records(account, records, lambda record: None)
    left.update((record.entry, error) for record, error in failures.items())
    return len(records) - len(failures), left


def cleanup_failed_error(failures: Mapping[Any, FreensError]) -> FreensError:
    """Return a "Clean-up failed" error that lists the records that might remain in FreeNS.

    `failures` maps each record to the error that prevented its deletion.
    """
    cause = next(iter(failures.values()))
    return FreensError(
        f"Clean-up failed, so some TXT records may remain in FreeNS. {cause.diagnosis.sentences}",
        "If the following records still exist, delete them manually or with "
        "`freens-acme sweep --delete`:",
        map(str, failures),
    )
