"""Who in this process needs which challenge record, and taking records back out."""

from __future__ import annotations

import concurrent.futures
import itertools
import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Callable

from ..context import Context
from ..errors import FreensError, counted
from ..names import show
from ..records import Challenge, Entry, Record
from .account import Account
from .writer import CreateState, Writer

logger = logging.getLogger(__name__)

ROLL_BACK_SECONDS = 15
MAX_ROWS = 2000  # for callers that clean up from another process, and so never tell this one


@dataclass
class _Row:
    challenge: Challenge  # as the caller gave it, so its name may be an alias
    users: int = 0
    state: CreateState | None = None  # None if this process has not tried to create it
    is_handed_over: bool = False  # a call has succeeded, so a CA may be reading it

    @property
    def is_abandoned(self) -> bool:
        return self.state is not None and not self.users and not self.is_handed_over


class Ledger:
    def __init__(self, account: Account, writer: Writer, ttl: int) -> None:
        self._account = account
        self._writer = writer
        self._ttl = ttl
        self._lock = threading.Lock()
        self._rows: dict[Entry, _Row] = {}

    def created(self) -> dict[Challenge, Entry]:
        """Where the challenges went that were created here, and have not been cleaned up."""
        with self._lock:
            return {row.challenge: entry for entry, row in self._rows.items() if row.state}

    @contextmanager
    def adding(self, ctx: Context, wanted: Mapping[Entry, Challenge]) -> Iterator[list[Entry]]:
        """Create what is missing, and yield that. A failure takes back what nobody else needs."""
        with self._lock:
            rows = {entry: self._rows.setdefault(entry, _Row(wanted[entry])) for entry in wanted}
            for row in rows.values():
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

        with self._writer.locked(ctx, rows) as written_at:
            missing = self._writer.missing(ctx, rows, newer_than=written_at)
            if missing:
                zones = dict.fromkeys(entry.zone for entry in missing)
                names = ", ".join(show(zone.name) for zone in zones)
                ctx.progress(f"Adding {counted(len(missing), 'TXT record')} to {names}")
                self._writer.create(ctx, missing, self._ttl, note)
        return missing

    def _leave(self, rows: Mapping[Entry, _Row], *, succeeded: bool) -> None:
        with self._lock:
            for entry, row in rows.items():
                row.users -= 1
                row.is_handed_over |= succeeded
                if not row.users and row.state is None:
                    self._rows.pop(entry, None)
            surplus = max(len(self._rows) - MAX_ROWS, 0)
            for entry, row in list(itertools.islice(self._rows.items(), surplus)):
                if not row.users:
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

        with self._writer.locked(ctx, list(left)) as written_at:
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
            failures = self._writer.delete(ctx, found, deleted)
        for record, error in failures.items():
            left[record.entry] = error
        if found and not left:
            ctx.progress(f"Removed {counted(len(found), 'TXT record')}")
        elif not left:
            ctx.progress("Nothing to remove: FreeNS lists no such TXT record")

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
            row = self._rows.get(entry)
            if row is None:
                return None
            state = row.state
            row.state = None
            if not row.users:
                del self._rows[entry]
            return state


def left_behind(records: Iterable[object], cause: FreensError) -> FreensError:
    return cause.reworded(
        f"Clean-up failed. {cause.diagnosis.sentences}",
        "If these are still there, delete them by hand or with `freens-acme sweep --delete`:",
        map(str, records),
    )
