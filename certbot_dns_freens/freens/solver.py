"""Present many challenges, wait for them once, and clean them up."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Callable, NamedTuple

from dns.name import Name

from .diagnosis.wildcards import hidden_hosts
from .errors import FreensError, Misplaced, counted
from .lookup.authority import Authority
from .lookup.propagation import Wait
from .names import parse_name, show
from .placement import Placement, Placer
from .service.account import Account, is_digest
from .service.api import Api, Record, Txt
from .settings import Settings

logger = logging.getLogger(__name__)


class Challenge(NamedTuple):
    """A TXT record's full name, such as `_acme-challenge.dev.example.com`, and its value."""

    name: str
    value: str


class Solver:
    """Serves one run, from one thread: it remembers zones, delegations and aliases.

    Progress lines go to `progress`, and warnings to the `certbot_dns_freens` logger.
    """

    def __init__(
        self, settings: Settings, *, progress: Callable[[str], None] = lambda line: None
    ) -> None:
        self._limit = settings.propagation_timeout
        self._progress = progress
        self._api = Api(settings)
        self._account = Account(self._api, settings.zone)
        self._authority = Authority(settings.resolvers)
        self._placer = Placer(self._account, self._authority, settings.nameservers)
        self._created: set[Txt] = set()

    def __enter__(self) -> Solver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the API connections. Records stay until `cleanup`."""
        self._api.close()

    def present(
        self, challenges: Iterable[Challenge], *, wait: bool = True
    ) -> dict[str, float | None]:
        """Create the records that are not there yet, and wait until every server has them.

        Returns the seconds that each server took, with None for one that could not be asked.
        If it fails or is interrupted, it first removes the records that it created.
        """
        parsed = _parse(challenges)
        self._account.forget_listings()
        expected: dict[Placement, set[str]] = {}
        wanted: dict[Txt, None] = {}
        for name, value in parsed:
            placement = self._placer.place(name)
            expected.setdefault(placement, set()).add(value)
            wanted[placement.txt(value)] = None
        self._warn_before_writing(expected)
        missing = [txt for txt in wanted if not self._account.find(txt)]

        with self._removing_on_failure(missing):
            if missing:
                zones = ", ".join(dict.fromkeys(show(txt.zone.name) for txt in missing))
                self._progress(f"Adding {counted(len(missing), 'TXT record')} to {zones}")
            self._api.create(missing)
            self._created.update(missing)
            if not (wait and self._limit):
                return {}
            return Wait(self._authority, expected, self._limit, self._progress).run()

    def wait(self, names: Iterable[str]) -> dict[str, float | None]:
        """Wait for every dns-01 value now listed at these names, whoever presented it."""
        if not self._limit:
            return {}
        placements = []
        for name in dict.fromkeys(map(parse_name, names)):
            with suppress(Misplaced):  # then nothing was presented there
                placements.append(self._placer.place(name))

        def listed() -> dict[Placement, set[str]]:
            self._account.forget_listings()
            return {placement: self._values_at(placement) for placement in placements}

        def drop_withdrawn() -> None:
            # Another host may take its value away before any server shows it.
            with suppress(FreensError):
                for placement, values in listed().items():
                    expected[placement] = expected[placement] & values

        expected = listed()
        return Wait(self._authority, expected, self._limit, self._progress).run(drop_withdrawn)

    def cleanup(self, challenges: Iterable[Challenge]) -> None:
        """Delete the TXT records with these names and values. Tries all before it raises."""
        parsed = _parse(challenges)
        self._account.forget_listings()
        if not (parsed and self._account.zones):  # a bad key fails here, once for all names
            return
        located: list[Txt] = []
        left: dict[tuple[Name, str], FreensError] = {}
        for name, value in parsed:
            try:
                located += filter(None, [self._placer.locate(name, value)])
            except FreensError as error:
                left[name, value] = error
        self._remove(located, left)

    def _values_at(self, placement: Placement) -> set[str]:
        listed = self._account.listing(placement.zone).at(placement.name)
        # Our own are added in case the listing is paged.
        own = {txt.value for txt in self._created if txt.name == placement.name}
        return own | {record.content for record in listed if is_digest(record)}

    def _warn_before_writing(self, placements: Iterable[Placement]) -> None:
        warnings: list[object] = []
        for placement in placements:
            zone, route = placement.zone, placement.route
            warnings += [
                route.trouble and f"{route.trouble} Is port 53 closed or intercepted here?",
                route.half_delegated(),
                hidden_hosts(self._account.listing(zone), zone.name, placement.name),
            ]
        for warning in dict.fromkeys(filter(None, warnings)):
            logger.warning("%s", warning)

    @contextmanager
    def _removing_on_failure(self, records: list[Txt]) -> Iterator[None]:
        try:
            yield
        except BaseException:  # signals too
            self._account.forget_listings()
            try:
                if records:
                    self._remove(records, {})
            except FreensError as error:
                logger.error("%s", error)
            raise

    def _remove(self, wanted: list[Txt], left: dict[tuple[Name, str], FreensError]) -> None:
        found: list[Record] = []
        for txt in dict.fromkeys(wanted):
            try:
                records = self._account.find(txt)
            except FreensError as error:
                left[txt.name, txt.value] = error
                continue
            if txt in self._created and not records:
                logger.warning(
                    "%s was created, but FreeNS does not list it. If listings are paged, "
                    "it is still there: delete it by hand.",
                    describe_txt(txt.name, txt.value),
                )
            found += records
        failures = self._api.delete(found)
        self._created.difference_update(wanted)
        left.update({(record.name, record.content): error for record, error in failures.items()})
        if left:
            raise left_behind(left)
        if found:
            self._progress(f"Removed {counted(len(found), 'TXT record')}")
        else:
            self._progress("Nothing to remove: FreeNS lists no such TXT record")


def describe_txt(name: Name, value: str) -> str:
    return f'{name} TXT "{value}"'


def left_behind(failures: dict[tuple[Name, str], FreensError]) -> FreensError:
    cause = next(iter(failures.values())).diagnosis.problem
    return FreensError(
        f"Clean-up failed. {cause}",
        "If these are still there, delete them by hand or with `freens-acme sweep --delete`:",
        (describe_txt(name, value) for name, value in failures),
    )


def _parse(challenges: Iterable[Challenge]) -> list[tuple[Name, str]]:
    parsed = [(parse_name(name), value) for name, value in challenges]
    for name, value in parsed:
        # How FreeNS would store quotes, backslashes or a second string is not known.
        if not re.fullmatch(r"[ !#-\[\]-~]{1,255}", value):
            raise FreensError(
                f"The value for {show(name)} cannot be used.",
                "Give 1 to 255 printable ASCII characters, with no quote or backslash.",
            )
    return parsed
