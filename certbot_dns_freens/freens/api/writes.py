"""Writing many records, so that a retry or an overlap makes no twin and a failure leaves none.

One table knows which call in this process needs which challenge record, and which are being
written right now.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Callable

from ..context import Context, results
from ..errors import ApiError, FreensError, Transient, counted
from ..names import show
from ..records import Challenge, Entry, Record
from .account import Account
from .http import HttpClient
from .pool import MAX_CONNECTIONS

logger = logging.getLogger(__name__)

ROLL_BACK_SECONDS = 15
MAX_ROWS = 2000  # for callers that clean up from another process, and so never tell this one
SLOTS = 1024
TWIN_STATUSES = (400, 409, 422)  # how FreeNS may refuse a record that another host has just made


class CreateState(Enum):
    UNANSWERED = "it may be stored at any later time"
    FAILED = "it is stored by now, or never will be"
    STORED = "it was stored"


Note = Callable[[Entry, CreateState], None]


@dataclass
class _Row:
    challenge: Challenge | None = None  # as the caller gave it, so its name may be an alias
    users: int = 0
    state: CreateState | None = None  # None if this process has not tried to create it
    is_handed_over: bool = False  # a call has succeeded, so a CA may be reading it
    is_busy: bool = False

    @property
    def is_abandoned(self) -> bool:
        return self.state is not None and not self.users and not self.is_handed_over


class Writes:
    def __init__(self, http: HttpClient, account: Account, ttl: int) -> None:
        self._http = http
        self._account = account
        self._ttl = ttl
        self._lock = threading.Condition()
        self._rows: dict[Entry, _Row] = {}
        # When each entry was last written, by its hash. A clash only costs a listing.
        self._written_at = [0.0] * SLOTS

    def created(self) -> dict[Challenge, list[Entry]]:
        """Where the challenges went that were created here, and have not been cleaned up."""
        created: dict[Challenge, list[Entry]] = {}
        with self._lock:
            for entry, row in self._rows.items():
                if row.challenge and row.state:
                    created.setdefault(row.challenge, []).append(entry)
        return created

    @contextmanager
    def adding(self, ctx: Context, wanted: Mapping[Entry, Challenge]) -> Iterator[list[Entry]]:
        """Create what is missing, and yield that. A failure takes back what nobody else needs."""
        with self._lock:
            rows = {entry: self._rows.setdefault(entry, _Row()) for entry in wanted}
            for entry, row in rows.items():
                row.challenge = row.challenge or wanted[entry]
                row.users += 1
        try:
            # On a thread, so that a create in flight outlives a signal and is taken back.
            with ctx.child() as writing:
                created = writing.spawn(self._add, writing, rows).result()
            yield created
        except BaseException as first:  # signals too
            self._leave(rows, succeeded=False)
            self._roll_back(ctx, rows, first)
            raise
        self._leave(rows, succeeded=True)

    def _add(self, ctx: Context, rows: Mapping[Entry, _Row]) -> list[Entry]:
        def note(entry: Entry, state: CreateState) -> None:
            with self._lock:
                if state is CreateState.UNANSWERED:
                    ctx.check()  # a roll-back that has begun would not know of this create
                rows[entry].state = state
                rows[entry].is_handed_over = False

        with self._locked(ctx, rows) as written_at:
            missing = self._missing(ctx, rows, newer_than=written_at)
            if missing:
                zones = dict.fromkeys(entry.zone for entry in missing)
                names = ", ".join(show(zone.name) for zone in zones)
                ctx.progress(f"Adding {counted(len(missing), 'TXT record')} to {names}")
                self.create(ctx, missing, self._ttl, note)
        return missing

    def create(self, ctx: Context, entries: list[Entry], ttl: int, note: Note) -> None:
        """Create them all, in rounds. One listing tells which of a round's failures were real."""
        fruitless_rounds = 0
        while entries:
            failures, untried = self._try_each(ctx, entries, ttl, note)
            if not failures:
                return
            for error in failures.values():
                if not (isinstance(error, Transient) or _may_be_a_twin(error)):
                    raise error
            if len(failures) + len(untried) < len(entries):
                fruitless_rounds = 0
            fruitless_rounds += 1
            transient = [error for error in failures.values() if isinstance(error, Transient)]
            if transient:
                slowest = max(transient, key=lambda error: error.retry_after)
                self._http.back_off(ctx, slowest, fruitless_rounds)
            missing = self._missing(ctx, failures, newer_than=time.monotonic())
            for entry in failures.keys() - missing:
                note(entry, CreateState.STORED)
            for entry in missing:
                if not isinstance(failures[entry], Transient):
                    raise failures[entry]
            entries = missing + untried

    def _try_each(
        self, ctx: Context, entries: list[Entry], ttl: int, note: Note
    ) -> tuple[dict[Entry, FreensError], list[Entry]]:
        """Returns the failures, and the entries that were not worth trying after those."""
        stored: list[Entry] = []
        untried: list[Entry] = []
        failures: dict[Entry, FreensError] = {}
        refused = threading.Event()

        def create(entry: Entry) -> None:
            is_outage = len(failures) >= MAX_CONNECTIONS + len(stored)
            if is_outage or refused.is_set():
                untried.append(entry)
                return
            note(entry, CreateState.UNANSWERED)
            try:
                self._account.create(ctx, entry, ttl)
            except FreensError as error:
                failures[entry] = error
                if not _may_land(error):
                    note(entry, CreateState.FAILED)
                if not isinstance(error, Transient):
                    refused.set()
            else:
                note(entry, CreateState.STORED)
                stored.append(entry)

        ctx.map(create, entries, MAX_CONNECTIONS)
        return failures, untried

    def _missing(self, ctx: Context, entries: Collection[Entry], newer_than: float) -> list[Entry]:
        zones = [entry.zone for entry in entries]
        listings = results(self._account.listings(ctx, zones, newer_than))
        return [entry for entry in entries if not listings[entry.zone].find(entry)]

    def _leave(self, rows: Mapping[Entry, _Row], *, succeeded: bool) -> None:
        with self._lock:
            for row in rows.values():
                row.users -= 1
                row.is_handed_over |= succeeded
            self._drop_idle(rows)
            surplus = max(len(self._rows) - MAX_ROWS, 0)
            for entry, row in list(itertools.islice(self._rows.items(), surplus)):
                if not (row.users or row.is_busy):
                    del self._rows[entry]

    def _roll_back(self, ctx: Context, rows: Mapping[Entry, _Row], first: BaseException) -> None:
        abandoned = [entry for entry, row in rows.items() if row.is_abandoned]
        if not abandoned:
            return
        try:
            with ctx.detached(ROLL_BACK_SECONDS) as rolling_back:
                self.remove(rolling_back, abandoned, only=lambda entry: rows[entry].is_abandoned)
        except FreensError as error:
            logger.error("%s", error)
        except BaseException:  # a signal, which is about to take the place of the first error
            if isinstance(first, FreensError):
                logger.error("%s", first)
            raise

    def remove(
        self,
        ctx: Context,
        entries: Collection[Entry],
        only: Callable[[Entry], bool] = lambda entry: True,
    ) -> None:
        """Delete every copy of each, and name those that may be left, whatever goes wrong."""
        left = dict.fromkeys(entries, FreensError("It was interrupted."))
        try:
            # On a thread, so that a signal does not cut it short.
            removal = ctx.spawn(self._remove, ctx, left, only)
        except FreensError as error:
            raise left_behind(entries, error) from None
        try:
            concurrent.futures.wait([removal])
        except BaseException:
            concurrent.futures.wait([removal], ROLL_BACK_SECONDS)
            if remaining := dict(left):
                logger.error("%s", left_behind(remaining, next(iter(remaining.values()))))
            raise
        try:
            removal.result()
        except FreensError as error:
            raise left_behind(left, error) from None
        if left:
            raise left_behind(left, next(iter(left.values())))

    def _remove(
        self, ctx: Context, left: dict[Entry, FreensError], only: Callable[[Entry], bool]
    ) -> None:
        """Takes each entry out of `left` once it is gone, or stores there why it is not."""
        copies: dict[Entry, set[Record]] = {}

        def deleted(record: Record) -> None:
            remaining = copies[record.entry]
            remaining.discard(record)
            if not remaining:
                left.pop(record.entry, None)
                self._forget(record.entry)

        with self._locked(ctx, list(left)) as written_at:
            for entry in list(left):
                if not only(entry):
                    del left[entry]
            listings = self._account.listings(ctx, [entry.zone for entry in left], written_at)
            for entry in list(left):
                listing = listings[entry.zone]
                if isinstance(listing, FreensError):
                    left[entry] = listing
                elif records := listing.find(entry):
                    copies[entry] = set(records)
                elif doubt := self._explain_absence(entry):
                    left[entry] = doubt
                else:
                    del left[entry]
            found = [record for records in copies.values() for record in records]
            failures = self.delete(ctx, found, deleted)
        for record, error in failures.items():
            left[record.entry] = error
        if found and not left:
            ctx.progress(f"Removed {counted(len(found), 'TXT record')}")
        elif not left:
            ctx.progress("Nothing to remove: FreeNS lists no such TXT record")

    def delete(
        self, ctx: Context, records: Collection[Record], done: Callable[[Record], None]
    ) -> dict[Record, FreensError]:
        """Try every record, tell `done` of each as it goes, and return the failures."""

        def delete(record: Record) -> None:
            self._account.delete(ctx, record)
            done(record)

        outcomes = ctx.map(delete, records, MAX_CONNECTIONS)
        return {record: error for record, error in outcomes.items() if error}

    def _explain_absence(self, entry: Entry) -> FreensError | None:
        state = self._forget(entry)
        if state is CreateState.STORED:
            logger.warning(
                "%s was created, but FreeNS does not list it. If listings are paged, "
                "it is still there: delete it by hand.",
                entry,
            )
        if state is CreateState.UNANSWERED:
            return FreensError("A create went unanswered, and FreeNS may yet store it.")
        return None

    def _forget(self, entry: Entry) -> CreateState | None:
        with self._lock:
            row = self._rows[entry]
            state = row.state
            row.state = None
            return state

    @contextmanager
    def _locked(self, ctx: Context, entries: Collection[Entry]) -> Iterator[float]:
        """Keep other threads off these entries. Yields the time when one was last written."""

        def all_are_free() -> bool:
            rows = map(self._rows.get, entries)
            return not any(row and row.is_busy for row in rows)

        slots = {hash(entry) % SLOTS for entry in entries}
        with self._lock:
            ctx.wait_for(self._lock, all_are_free)
            rows = {entry: self._rows.setdefault(entry, _Row()) for entry in entries}
            for row in rows.values():
                row.is_busy = True
        try:
            yield max((self._written_at[slot] for slot in slots), default=0)
        finally:
            with self._lock:
                for slot in slots:
                    self._written_at[slot] = time.monotonic()
                for row in rows.values():
                    row.is_busy = False
                self._drop_idle(rows)
                self._lock.notify_all()

    def _drop_idle(self, rows: Mapping[Entry, _Row]) -> None:
        for entry, row in rows.items():
            if not (row.users or row.state or row.is_busy):
                del self._rows[entry]


def left_behind(records: Iterable[object], cause: FreensError) -> FreensError:
    return cause.reworded(
        f"Clean-up failed. {cause.diagnosis.sentences}",
        "If these are still there, delete them by hand or with `freens-acme sweep --delete`:",
        map(str, records),
    )


def _may_be_a_twin(error: FreensError) -> bool:
    return isinstance(error, ApiError) and error.status in TWIN_STATUSES


def _may_land(error: FreensError) -> bool:
    """No answer came, or only a gateway's: the call may still be on its way."""
    return isinstance(error, Transient) and error.status in (None, 502, 504)
