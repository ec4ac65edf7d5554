"""Creating and deleting many records, so that a retry or an overlap makes no twin."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Callable

from ..context import Context, results
from ..errors import ApiError, FreensError, Transient
from ..records import Entry, Record
from .account import Account
from .http import HttpClient
from .pool import MAX_CONNECTIONS

SLOTS = 1024
TWIN_STATUSES = (400, 409, 422)  # how FreeNS may refuse a record that another host has just made


class CreateState(Enum):
    UNANSWERED = "it may be stored at any later time"
    FAILED = "it is stored by now, or never will be"
    STORED = "it was stored"


Note = Callable[[Entry, CreateState], None]


class Writer:
    def __init__(self, http: HttpClient, account: Account) -> None:
        self._http = http
        self._account = account
        self._changed = threading.Condition()
        self._busy: set[Entry] = set()
        # When each entry was last written, by its hash. A clash only costs a listing.
        self._written_at = [0.0] * SLOTS

    @contextmanager
    def locked(self, ctx: Context, entries: Collection[Entry]) -> Iterator[float]:
        """Keep other threads off these entries. Yields the time when one was last written."""
        slots = {hash(entry) % SLOTS for entry in entries}
        with self._changed:
            ctx.wait_for(self._changed, lambda: self._busy.isdisjoint(entries))
            self._busy.update(entries)
        try:
            yield max((self._written_at[slot] for slot in slots), default=0)
        finally:
            with self._changed:
                self._busy.difference_update(entries)
                for slot in slots:
                    self._written_at[slot] = time.monotonic()
                self._changed.notify_all()

    def missing(
        self, ctx: Context, entries: Collection[Entry], newer_than: float = -math.inf
    ) -> list[Entry]:
        zones = [entry.zone for entry in entries]
        listings = results(self._account.listings(ctx, zones, newer_than))
        return [entry for entry in entries if not listings[entry.zone].find(entry)]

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
            missing = self.missing(ctx, failures, newer_than=time.monotonic())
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

    def delete(
        self, ctx: Context, records: Collection[Record], done: Callable[[Record], None]
    ) -> dict[Record, FreensError]:
        """Try every record, tell `done` of each as it goes, and return the failures."""

        def delete(record: Record) -> None:
            self._account.delete(ctx, record)
            done(record)

        outcomes = ctx.map(delete, records, MAX_CONNECTIONS)
        return {record: error for record, error in outcomes.items() if error}


def _may_be_a_twin(error: FreensError) -> bool:
    return isinstance(error, ApiError) and error.status in TWIN_STATUSES


def _may_land(error: FreensError) -> bool:
    """No answer came, or only a gateway's: the call may still be on its way."""
    return isinstance(error, Transient) and error.status in (None, 502, 504)
