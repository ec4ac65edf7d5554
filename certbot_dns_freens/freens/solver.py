"""Presenting challenges and cleaning them up. Start reading at `Solver.present`."""

from __future__ import annotations

import math
import re
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Callable, TypeVar

from dns.name import Name

from .api import Account
from .connection import open_dns
from .deadline import Deadline
from .dns_client import DnsClient
from .errors import FreensError, Misplaced, counted
from .http import HttpClient
from .names import parse_name, show
from .placement import PARALLEL_NAMES, Placement, Placer
from .preflight import preflight, preview_refusals
from .propagation import Propagation
from .records import Challenge, Entry, record_line
from .settings import Settings
from .threads import KeyedLock, results, run_each, run_to_the_end
from .writes import Journal, left_behind, remove_entries

CLOSE_SECONDS = 120  # for cancelled calls to roll back
MAX_REMEMBERED = 2000  # for callers that clean up from another process, and never tell this one

T = TypeVar("T")


class Solver:
    """Publishes dns-01 challenges. It serves any number of threads, for any length of time.

    Progress lines go to `progress`, from any thread, and warnings to the `certbot_dns_freens`
    logger. Setting a `cancel` event makes the call that was given it fail.
    """

    def __init__(
        self, settings: Settings, *, progress: Callable[[str], None] = lambda line: None
    ) -> None:
        self._settings = settings
        self._progress = progress
        self._http = HttpClient(settings)
        self._locks = KeyedLock()  # calls for the same challenge take turns
        self._created: dict[Challenge, Entry] = {}  # for clean-up, since an alias may move
        self._calls: set[Deadline] = set()
        self._call_ended = threading.Condition()

    def __enter__(self) -> Solver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def present(
        self,
        challenges: Iterable[Challenge],
        *,
        wait: bool = True,
        cancel: threading.Event | None = None,
    ) -> dict[str, float | None]:
        """Create the records that are not there yet, and wait until every server has them.

        Returns the seconds that each server took, with None for one that could not be asked.
        If it fails or is interrupted, it first removes the records that it created.
        """
        names = dict(map(_parse, challenges))

        def present(account: Account, dns: DnsClient) -> dict[str, float | None]:
            journal = Journal(account)
            with self._locks.hold(account.deadline, names):
                placements = results(Placer(account, dns).place_all(list(names.values())))
                values: dict[Placement, list[str]] = {}
                for challenge, name in names.items():
                    values.setdefault(placements[name], []).append(challenge.value)
                preflight(dns, values, self._settings.ttl)
                try:
                    journal.create_missing(values)
                    seconds = Propagation(account, dns, values).wait() if wait else {}
                    account.deadline.check()
                except BaseException:
                    journal.roll_back()
                    raise
                self._remember(journal, {each: placements[name] for each, name in names.items()})
            return seconds

        return self._call(present, cancel)

    def wait(
        self, names: Iterable[str], *, cancel: threading.Event | None = None
    ) -> dict[str, float | None]:
        """Wait for every dns-01 value now listed for these names, whoever presented it."""
        timeout = self._settings.propagation_timeout
        parsed = [parse_name(name) for name in names] if timeout else []

        def wait(account: Account, dns: DnsClient) -> dict[str, float | None]:
            outcomes = Placer(account, dns).place_all(parsed)
            # Nothing can have been presented for a name that does not lead to the account.
            placed = results({n: o for n, o in outcomes.items() if not isinstance(o, Misplaced)})
            values = {each: each.values(each.listing) for each in placed.values()}
            own_values = set()
            for challenge in list(self._created):  # in case the listing is paged
                if placement := placed.get(parse_name(challenge.name)):
                    values[placement].add(challenge.value)
                    own_values.add(challenge.value)
            own_counts = Counter(placed[name].record_name for name in parsed if name in placed)
            return Propagation(account, dns, values).wait(own_values, own_counts)

        return self._call(wait, cancel, retry_seconds=timeout)

    def cleanup(self, challenges: Iterable[Challenge]) -> None:
        """Delete the TXT records with these names and values. Try all before raising an error."""
        names: dict[Challenge, Name] = {}
        errors = []
        for challenge in challenges:
            try:
                names.update([_parse(challenge)])
            except FreensError as error:
                errors.append(error)
        if names:
            self._call(
                lambda account, dns: self._clean_up(account, dns, names), outlasts_signals=True
            )
        if errors:
            raise errors[0]

    def locate(self, name: str) -> str:
        """Return the name at which a record for `name` would go, past any aliases.

        If a record of its own would hide a host, that is the wildcard, or its CNAME's target.
        Nothing is written.
        """
        parsed = parse_name(name)
        placement = results(
            self._call(lambda account, dns: Placer(account, dns).place_all([parsed]))
        )[parsed]
        for refusal in preview_refusals([placement]).values():
            raise FreensError.of(refusal)
        return show(placement.record_name)

    def close(self) -> None:
        """Cancel the calls in progress, and end all threads and connections.

        Records that were presented stay until `cleanup`, and new calls work.
        """
        with self._call_ended:
            cancelled = set(self._calls)
            for deadline in cancelled:
                deadline.cancel()
            self._call_ended.wait_for(lambda: self._calls.isdisjoint(cancelled), CLOSE_SECONDS)
        self._http.close()

    def _call(
        self,
        action: Callable[[Account, DnsClient], T],
        cancel: threading.Event | None = None,
        retry_seconds: float = math.inf,
        *,
        outlasts_signals: bool = False,
    ) -> T:
        """Run `action` on a fresh view of the account and the DNS. `close` or a signal stops it."""
        deadline = Deadline(math.inf, cancel)
        account = Account(self._http, deadline, self._progress, retry_seconds)

        def run() -> T:
            with self._call_ended:
                self._calls.add(deadline)
            try:
                with open_dns(account) as dns:
                    return action(account, dns)
            finally:
                with self._call_ended:
                    self._calls.remove(deadline)
                    self._call_ended.notify_all()

        return run_to_the_end(run, (lambda: None) if outlasts_signals else deadline.cancel)

    def _remember(self, journal: Journal, placements: Mapping[Challenge, Placement]) -> None:
        """Note the records that a call has created, and forget the oldest past the limit."""
        for challenge, placement in placements.items():
            if (entry := placement.entry(challenge.value)) in journal.attempted:
                self._created[challenge] = entry
        for oldest in list(self._created)[:-MAX_REMEMBERED]:
            self._created.pop(oldest, None)

    def _clean_up(self, account: Account, dns: DnsClient, names: Mapping[Challenge, Name]) -> None:
        placer = Placer(account, dns)
        left: dict[object, FreensError] = {}
        with self._locks.hold(account.deadline, names):
            created = {each: entry for each in names if (entry := self._created.get(each))}

            def find(challenge: Challenge) -> list[Entry]:
                return placer.find(names[challenge], challenge.value)

            entries = list(created.values())
            unknown = [each for each in names if each not in created]
            for each, found in run_each(account.deadline, find, unknown, PARALLEL_NAMES).items():
                if isinstance(found, FreensError):
                    left[record_line(f"{each.name}.", "TXT", each.value)] = found
                else:
                    entries += found
            removed, failures = remove_entries(account, entries, stored=set(created.values()))
            for challenge, entry in created.items():
                if entry not in failures:
                    self._created.pop(challenge, None)
        left.update(failures.items())
        if left:
            raise left_behind(left)
        if removed:
            self._progress(f"Removed {counted(removed, 'TXT record')}")
        else:
            self._progress("Nothing to remove: FreeNS lists no such TXT record")


def _parse(challenge: Challenge) -> tuple[Challenge, Name]:
    """Return a challenge in its one canonical spelling, with its parsed name."""
    text, value = challenge
    name = parse_name(text)
    # How FreeNS would store quotes, backslashes or a second string is not known.
    if not re.fullmatch(r"[ !#-\[\]-~]{1,255}", value):
        raise FreensError(
            f"The value for {show(name)} cannot be used.",
            "Give 1 to 255 printable ASCII characters, with no quote or backslash.",
        )
    return Challenge(show(name), value), name
