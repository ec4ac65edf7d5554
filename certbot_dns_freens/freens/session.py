"""One run's view of the account and the DNS."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Callable

from dns.name import Name

from .core import Core
from .errors import FreensError
from .lookup.facts import Signing
from .names import show
from .placement import Placement
from .run import Run
from .service.account import Listing, holding
from .service.api import Entry, Record, Zone
from .service.ledger import left_behind
from .threads import results

PARALLEL_NAMES = 8


class Session:
    def __init__(self, core: Core, run: Run) -> None:
        self.core = core
        self.run = run

    def zones(self, names: Sequence[Name] = ()) -> list[Zone]:
        """These zones, or else all that the zone setting leaves."""
        account = self.core.account
        zones = account.all_zones(self.run) if names else account.zones(self.run)
        for name in names:
            if name not in zones:
                problem = f"{show(name)} is not a zone of the account, {holding(zones)}."
                raise FreensError(problem, "Name a zone, or none.")
        return [zones[name] for name in dict.fromkeys(names or zones)]

    def zone_for(self, name: Name) -> Zone | None:
        return self.core.account.zone_for(name, self.run)

    def listing(self, zone: Zone) -> Listing:
        return self.core.account.listing(zone, self.run)

    def listings(self, zones: Iterable[Zone]) -> dict[Zone, Listing | FreensError]:
        """Fetched anew, several at a time."""
        self.run.refresh()
        return self.core.account.listings(zones, self.run)

    def place(self, name: Name) -> Placement:
        return self.core.placer.place(name, self.run)

    def is_wildcard_made(self, name: Name, target: Name) -> bool:
        return self.core.placer.is_wildcard_made(name, target, self.run)

    def redact(self, text: str) -> str:
        return self.core.https.redact(text)

    def signings(self, placements: Iterable[Placement]) -> list[Signing]:
        cuts = {cut.name: cut for placement in placements for cut in placement.cuts()}
        found = self.core.threads.each(
            lambda name: self.core.authority.signing(cuts[name], self.run),
            cuts,
            PARALLEL_NAMES,
            self.run,
        )
        return list(results(found).values())

    def add(self, entries: Collection[Entry]) -> list[Entry]:
        """Create those of these TXT records that are missing, with no wait, and return them."""
        with self.core.ledger.adding({entry: entry.name for entry in entries}, self.run) as created:
            return created

    def remove(self, entries: Collection[Entry]) -> None:
        self.core.ledger.remove(entries, self.run)

    def delete(self, records: Collection[Record], done: Callable[[Record], None]) -> None:
        """Delete these very records, and tell `done` of each."""
        if failures := self.core.writer.delete(records, self.run, done):
            raise left_behind((record.entry for record in failures), next(iter(failures.values())))
