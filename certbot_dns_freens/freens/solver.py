"""Presenting challenges and cleaning them up. Start reading at `Solver.present`."""

from __future__ import annotations

import math
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Callable

from dns.name import Name

from .api import Account
from .connection import open_dns
from .deadline import Deadline
from .dns_client import DnsClient
from .errors import FreensError, Misplaced, counted
from .http import HttpClient
from .names import parse_name, show
from .placement import PARALLEL_NAMES, Placement, Placer, Values
from .preflight import preflight, preview_refusals
from .propagation import Propagation
from .records import Challenge, Entry, record_line
from .settings import Settings
from .threads import KeyedLock, results, run_each, run_to_the_end, run_uncancelled
from .writes import Journal, left_behind, remove_entries

CLOSE_SECONDS = 120  # for cancelled calls to roll back
MAX_REMEMBERED = 2000  # for callers that clean up from another process, and never tell this one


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
        self._calls: dict[Deadline, threading.Thread] = {}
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
        with self._call(cancel) as account, self._locks.hold(account.deadline, names):
            step = partial(run_to_the_end, account.deadline)  # no signal cuts a step short
            journal = Journal(account)
            try:
                with open_dns(account) as dns:
                    placements = step(_plan, account, dns, names)
                    values = _values_by_placement(placements)
                    step(preflight, dns, values, self._settings.ttl)
                    step(journal.create_missing, values)
                    seconds = step(Propagation(account, dns, values).wait) if wait else {}
                account.deadline.check()
                self._remember(placements, journal)
            except BaseException:
                journal.roll_back()
                raise
        return seconds

    def wait(
        self, names: Iterable[str], *, cancel: threading.Event | None = None
    ) -> dict[str, float | None]:
        """Wait for every dns-01 value now listed for these names, whoever presented it."""
        timeout = self._settings.propagation_timeout
        parsed = [parse_name(name) for name in names] if timeout else []
        with self._call(cancel, retry_seconds=timeout) as account, open_dns(account) as dns:
            return run_to_the_end(account.deadline, self._wait_for_listed, account, dns, parsed)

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
            with self._call() as account, self._locks.hold(account.deadline, names):
                run_uncancelled(self._clean_up, account, names)
        if errors:
            raise errors[0]

    def locate(self, name: str) -> str:
        """Return the name at which a record for `name` would go, past any aliases.

        If a record of its own would hide a host, that is the wildcard, or its CNAME's target.
        Nothing is written.
        """
        parsed = parse_name(name)
        with self._call() as account, open_dns(account) as dns:
            outcomes = run_to_the_end(account.deadline, Placer(account, dns).place_all, [parsed])
        placement = results(outcomes)[parsed]
        for refusal in preview_refusals([placement]).values():
            raise FreensError.of(refusal)
        return show(placement.record_name)

    def close(self) -> None:
        """Cancel the calls in progress, and end all threads and connections.

        Records that were presented stay until `cleanup`, and new calls work.
        """
        with self._call_ended:
            for deadline in self._calls:
                deadline.cancel()
            # A signal's handler may call this in the midst of its own thread's call.
            this_thread = threading.current_thread()
            others = {each for each, thread in self._calls.items() if thread is not this_thread}
            self._call_ended.wait_for(lambda: others.isdisjoint(self._calls), CLOSE_SECONDS)
        self._http.close()

    @contextmanager
    def _call(
        self, cancel: threading.Event | None = None, retry_seconds: float = math.inf
    ) -> Iterator[Account]:
        """Yield a fresh view of the account, for one call that `close` or `cancel` can stop."""
        deadline = Deadline(math.inf, cancel)
        with self._call_ended:
            self._calls[deadline] = threading.current_thread()
        try:
            yield Account(self._http, deadline, self._progress, retry_seconds)
        finally:
            with self._call_ended:
                del self._calls[deadline]
                self._call_ended.notify_all()

    def _remember(self, placements: Mapping[Challenge, Placement], journal: Journal) -> None:
        """Note the records that a call has created, and forget the oldest past the limit."""
        created = set(journal.attempted)
        for challenge, placement in placements.items():
            entry = placement.entry(challenge.value)
            if entry in created:
                self._created[challenge] = entry
        for oldest in list(self._created)[:-MAX_REMEMBERED]:
            self._created.pop(oldest, None)

    def _wait_for_listed(
        self, account: Account, dns: DnsClient, names: Sequence[Name]
    ) -> dict[str, float | None]:
        outcomes = Placer(account, dns).place_all(names)
        # Nothing can have been presented for a name that does not lead to the account.
        reachable = {
            name: each for name, each in outcomes.items() if not isinstance(each, Misplaced)
        }
        placed = results(reachable)
        values = {each: each.values(each.listing) for each in placed.values()}
        own_values = set()
        for challenge in list(self._created):  # in case the listing is paged
            if placement := placed.get(parse_name(challenge.name)):
                values[placement].add(challenge.value)
                own_values.add(challenge.value)
        own_counts = Counter(placed[name].record_name for name in names if name in placed)
        return Propagation(account, dns, values).wait(own_values, own_counts)

    def _clean_up(self, account: Account, names: Mapping[Challenge, Name]) -> None:
        created = {each: entry for each in names if (entry := self._created.get(each))}
        unknown = {each: name for each, name in names.items() if each not in created}
        found, unfindable = _find(account, unknown)
        stored = set(created.values())
        removed, failures = remove_entries(account, [*created.values(), *found], stored)
        for challenge, entry in created.items():
            if entry not in failures:
                self._created.pop(challenge, None)
        if unfindable or failures:
            raise left_behind(unfindable | {str(entry): each for entry, each in failures.items()})
        if removed:
            self._progress(f"Removed {counted(removed, 'TXT record')}")
        else:
            self._progress("Nothing to remove: the challenge's TXT record was not found in FreeNS")


def _plan(
    account: Account, dns: DnsClient, names: Mapping[Challenge, Name]
) -> dict[Challenge, Placement]:
    """Decide where each challenge's value goes, or raise the first name's error."""
    by_name = results(Placer(account, dns).place_all(list(names.values())))
    return {challenge: by_name[name] for challenge, name in names.items()}


def _values_by_placement(placements: Mapping[Challenge, Placement]) -> Values:
    values: dict[Placement, list[str]] = {}
    for challenge, placement in placements.items():
        values.setdefault(placement, []).append(challenge.value)
    return values


def _find(
    account: Account, names: Mapping[Challenge, Name]
) -> tuple[list[Entry], dict[str, FreensError]]:
    """Return the challenges' listed records, and the error for each that cannot be looked for."""
    with open_dns(account) as dns:
        placer = Placer(account, dns)

        def find(challenge: Challenge) -> list[Entry]:
            return placer.find(names[challenge], challenge.value)

        outcomes = run_each(account.deadline, find, names, PARALLEL_NAMES)
    entries = []
    errors = {}
    for challenge, outcome in outcomes.items():
        if isinstance(outcome, FreensError):
            errors[record_line(f"{challenge.name}.", "TXT", challenge.value)] = outcome
        else:
            entries += outcome
    return entries, errors


def _parse(challenge: Challenge) -> tuple[Challenge, Name]:
    """Return a challenge in its one canonical spelling, with its parsed name."""
    text, value = challenge
    name = parse_name(text)
    # How FreeNS would store quotes, backslashes or a second string is not known.
    if not re.fullmatch(r"[ !#-\[\]-~]{1,255}", value):
        raise FreensError(
            f"The TXT value for {show(name)} cannot be used.",
            "The value must be 1 to 255 printable ASCII characters, "
            "without double quotes or backslashes.",
        )
    return Challenge(show(name), value), name
