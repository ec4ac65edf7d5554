"""Creating and deleting many records, so that a retry or an overlap makes no twin."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Callable

from ..errors import FreensError
from ..run import TICK_SECONDS, Run
from ..threads import Threads, results
from .account import Account
from .api import Api, Entry, Record
from .https import Https, Transient
from .lanes import LANES

SLOTS = 1024
TWIN_STATUSES = (400, 409, 422)  # how FreeNS may refuse a record that another host has just made


class Fate(Enum):
    """What is known of a create."""

    UNANSWERED = "it may be stored at any later time"
    FAILED = "it is stored by now, or never will be"
    STORED = "it was stored"


class Writer:
    def __init__(self, https: Https, api: Api, account: Account, threads: Threads) -> None:
        self._https = https
        self._api = api
        self._account = account
        self._threads = threads
        self._changed = threading.Condition()
        self._busy: set[Entry] = set()
        # When each entry was last written, by its hash. A clash only costs a listing.
        self._written_at = [0.0] * SLOTS

    @contextmanager
    def exclusively(self, entries: Collection[Entry], run: Run) -> Iterator[None]:
        """Keep other threads off these entries, and make the run see what they did to them."""
        slots = {hash(entry) % SLOTS for entry in entries}
        with self._changed:
            while not self._busy.isdisjoint(entries):
                self._changed.wait(TICK_SECONDS)
                run.check()
            self._busy.update(entries)
            run.since = max([run.since, *(self._written_at[slot] for slot in slots)])
        try:
            yield
        finally:
            with self._changed:
                self._busy.difference_update(entries)
                for slot in slots:
                    self._written_at[slot] = time.monotonic()
                self._changed.notify_all()

    def missing(self, entries: Collection[Entry], run: Run) -> list[Entry]:
        listings = results(self._account.listings((entry.zone for entry in entries), run))
        return [entry for entry in entries if not listings[entry.zone].find(entry)]

    def create(
        self, entries: list[Entry], ttl: int, run: Run, note: Callable[[Entry, Fate], None]
    ) -> None:
        """Create them all, in rounds. One listing tells which of a round's failures were real."""
        for rounds in itertools.count(1):
            failures, untried = self._round(entries, ttl, run, note)
            if not failures:
                return
            passing = [error for error in failures.values() if isinstance(error, Transient)]
            for error in failures.values():
                if error not in passing and getattr(error, "status", 0) not in TWIN_STATUSES:
                    raise error
            if passing:
                self._https.back_off(max(passing, key=lambda e: e.retry_after), rounds, run)
            run.refresh()
            missing = self.missing(failures, run)
            for entry, error in failures.items():
                if entry not in missing:
                    note(entry, Fate.STORED)
                elif error not in passing:
                    raise error
            entries = missing + untried

    def _round(
        self, entries: list[Entry], ttl: int, run: Run, note: Callable[[Entry, Fate], None]
    ) -> tuple[dict[Entry, FreensError], list[Entry]]:
        stored: list[Entry] = []
        failures: dict[Entry, FreensError] = {}
        refused = threading.Event()

        def create(entry: Entry) -> bool:
            if refused.is_set() or len(failures) >= LANES + len(stored):  # an outage, then
                return False
            note(entry, Fate.UNANSWERED)
            try:
                self._api.create(entry, ttl, run)
            except FreensError as error:
                failures[entry] = error
                if not _may_land(error):
                    note(entry, Fate.FAILED)
                if not isinstance(error, Transient):
                    refused.set()
            else:
                note(entry, Fate.STORED)
                stored.append(entry)
            return True

        run.writing = True
        tried = self._threads.each(create, entries, LANES, run)
        run.writing = False
        return failures, [entry for entry in entries if not tried[entry]]

    def delete(
        self, records: Collection[Record], run: Run, done: Callable[[Record], None]
    ) -> dict[Record, FreensError]:
        """Try every record, tell `done` of each as it goes, and return the failures."""

        def delete(record: Record) -> None:
            self._api.delete(record, run)
            done(record)

        run.writing = True
        outcomes = self._threads.each(delete, records, LANES, run)
        run.writing = False
        return {record: error for record, error in outcomes.items() if error}


def _may_land(error: FreensError) -> bool:
    """No answer came, or only a gateway's: the call may still be on its way."""
    return isinstance(error, Transient) and error.status in (None, 502, 504)
