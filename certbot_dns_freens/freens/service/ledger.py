"""Who in this process needs which challenge record, and taking records back out."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Callable

from dns.name import Name

from ..errors import FreensError, counted
from ..names import show
from ..run import Run
from ..threads import Threads
from .account import Account
from .api import Entry, Record
from .writer import Fate, Writer

logger = logging.getLogger(__name__)

ROLL_BACK_SECONDS = 15
MAX_LINES = 2000  # for callers that clean up from another process, and so never tell this one


@dataclass
class _Line:
    source: Name  # the name that the caller gave, which may be an alias
    waiting: int = 0
    fate: Fate | None = None  # None if this process has not tried to create it
    handed_over: bool = False  # a run has succeeded, so a CA may be reading it

    @property
    def abandoned(self) -> bool:
        return bool(self.fate and not self.waiting and not self.handed_over)


class Ledger:
    def __init__(self, account: Account, writer: Writer, threads: Threads, ttl: int) -> None:
        self._account = account
        self._writer = writer
        self._threads = threads
        self._ttl = ttl
        self._lock = threading.Lock()
        self._lines: dict[Entry, _Line] = {}

    def created(self) -> dict[tuple[Name, str], Entry]:
        """Where the pairs went that were created here, and have not been cleaned up."""
        with self._lock:
            lines = self._lines.items()
            return {(line.source, entry.content): entry for entry, line in lines if line.fate}

    @contextmanager
    def adding(self, sources: Mapping[Entry, Name], run: Run) -> Iterator[list[Entry]]:
        """Create what is missing, and yield that. A failure takes back what nobody else needs."""
        with self._lock:
            lines = {e: self._lines.setdefault(e, _Line(source)) for e, source in sources.items()}
            for line in lines.values():
                line.waiting += 1

        def note(entry: Entry, fate: Fate) -> None:
            line = lines[entry]
            line.fate, line.handed_over = fate, False

        try:
            with self._writer.exclusively(lines, run):
                if missing := self._writer.missing(lines, run):
                    zones = ", ".join(dict.fromkeys(show(entry.zone.name) for entry in missing))
                    run.progress(f"Adding {counted(len(missing), 'TXT record')} to {zones}")
                    self._writer.create(missing, self._ttl, run, note)
            yield missing
        except BaseException as first:  # signals too
            self._leave(lines, succeeded=False)
            self._roll_back(lines, run, first)
            raise
        self._leave(lines, succeeded=True)

    def _leave(self, lines: Mapping[Entry, _Line], *, succeeded: bool) -> None:
        with self._lock:
            for entry, line in lines.items():
                line.waiting -= 1
                line.handed_over |= succeeded
                if not (line.waiting or line.fate):
                    self._lines.pop(entry, None)
            for entry in list(self._lines)[:-MAX_LINES]:
                if not self._lines[entry].waiting:
                    del self._lines[entry]

    def _roll_back(self, lines: Mapping[Entry, _Line], run: Run, first: BaseException) -> None:
        try:
            if abandoned := [entry for entry, line in lines.items() if line.abandoned]:
                brief = Run(min(run.budget, ROLL_BACK_SECONDS), run.progress)
                self.remove(abandoned, brief, only=lambda entry: lines[entry].abandoned)
        except FreensError as error:
            logger.error("%s", error)
        except BaseException:  # a signal, which is about to take the place of the first error
            if isinstance(first, FreensError):
                logger.error("%s", first)
            raise

    def remove(
        self,
        entries: Collection[Entry],
        run: Run,
        only: Callable[[Entry], bool] = lambda entry: True,
    ) -> None:
        """Delete every copy of each, and name those that may be left, whatever goes wrong."""
        left = dict.fromkeys(entries, FreensError("It was interrupted."))
        try:
            # On a thread, so that a signal does not cut it short.
            removal = self._threads.spawn(self._remove, left, run, only)
        except FreensError as error:
            raise left_behind(entries, error) from None
        try:
            wait([removal])
        except BaseException:
            wait([removal], ROLL_BACK_SECONDS)
            run.stop()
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
        self, left: dict[Entry, FreensError], run: Run, only: Callable[[Entry], bool]
    ) -> None:
        with self._writer.exclusively(list(left), run):
            for entry in [entry for entry in left if not only(entry)]:
                del left[entry]
            listings = self._account.listings((entry.zone for entry in left), run)
            copies: dict[Entry, set[Record]] = {}
            for entry in list(left):
                listing = listings[entry.zone]
                if isinstance(listing, FreensError):
                    left[entry] = listing
                elif records := listing.find(entry):
                    copies[entry] = set(records)
                elif late := self._unlisted(entry):
                    left[entry] = late
                else:
                    del left[entry]

            def deleted(record: Record) -> None:
                copies[record.entry].discard(record)
                if not copies[record.entry]:
                    left.pop(record.entry, None)
                    self._strike_out(record.entry)

            found = [record for records in copies.values() for record in records]
            failures = self._writer.delete(found, run, deleted)
        left.update({record.entry: error for record, error in failures.items()})
        if found and not left:
            run.progress(f"Removed {counted(len(found), 'TXT record')}")
        elif not left:
            run.progress("Nothing to remove: FreeNS lists no such TXT record")

    def _unlisted(self, entry: Entry) -> FreensError | None:
        fate = self._strike_out(entry)
        if fate is Fate.STORED:
            logger.warning(
                "%s was created, but FreeNS does not list it. If listings are paged, "
                "it is still there: delete it by hand.",
                entry,
            )
        if fate is Fate.UNANSWERED:
            return FreensError("A create went unanswered, and FreeNS may yet store it.")
        return None

    def _strike_out(self, entry: Entry) -> Fate | None:
        with self._lock:
            line = self._lines.get(entry)
            if line is None:
                return None
            fate, line.fate = line.fate, None
            if not line.waiting:
                del self._lines[entry]
            return fate


def left_behind(records: Iterable[object], cause: FreensError) -> FreensError:
    return FreensError(
        f"Clean-up failed. {cause.diagnosis.problem} {cause.diagnosis.remedy}".strip(),
        "If these are still there, delete them by hand or with `freens-acme sweep --delete`:",
        map(str, records),
    )
