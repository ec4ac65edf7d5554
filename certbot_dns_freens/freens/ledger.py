"""The records that one solver has created, and which of its calls still need them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from .records import Challenge, Entry

MAX_RECORDS = 2000  # for callers that clean up from another process, and so never tell this one


@dataclass
class Written:
    entry: Entry
    is_stored: bool = False  # FreeNS has confirmed the create
    is_in_use: bool = False  # a `present` has returned since, so a CA may be reading it


class Ledger:
    """Lets a failed call roll back without taking a record from under another thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._written: dict[Challenge, Written] = {}
        self._callers: Counter[Challenge] = Counter()  # calls to `present` in progress

    def begin(self, challenges: Collection[Challenge]) -> None:
        with self._lock:
            self._callers.update(list(challenges))

    def add(self, challenge: Challenge, entry: Entry) -> Written:
        """Note a record that is about to be created."""
        with self._lock:
            self._written[challenge] = Written(entry)
            return self._written[challenge]

    def end(self, challenges: Collection[Challenge], *, succeeded: bool) -> None:
        with self._lock:
            self._callers -= Counter(list(challenges))
            for challenge in self._written.keys() & challenges:
                self._written[challenge].is_in_use |= succeeded
            for challenge in list(self._written)[:-MAX_RECORDS]:
                if self._written[challenge].is_in_use:
                    del self._written[challenge]

    def written(self) -> dict[Challenge, Written]:
        with self._lock:
            return dict(self._written)

    def take_unused(self, challenges: Iterable[Challenge]) -> list[Written]:
        """Forget and return those of these records that no call needs or has handed to a CA."""
        with self._lock:
            idle = [
                each for each in challenges if each in self._written and not self._callers[each]
            ]
            return [self._written.pop(each) for each in idle if not self._written[each].is_in_use]

    def forget(self, entries: Collection[Entry]) -> None:
        with self._lock:
            self._written = {c: w for c, w in self._written.items() if w.entry not in entries}
