"""Create and remove the TXT records for dns-01 challenges. Start reading at `Solver.present`."""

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
from .threads import KeyedLock, results, run_each, run_uncancelled, run_uninterrupted
from .writes import Journal, cleanup_failed_error, remove_entries

CLOSE_SECONDS = 120  # How long `close` waits for cancelled operations to roll back.
# This limit bounds memory use if the caller cleans up from another process, so that this process
# never learns that its records are gone.
MAX_REMEMBERED = 2000


class Solver:
    """Creates and removes dns-01 challenge records in FreeNS.

    A Solver is thread-safe and can be kept for the lifetime of a process. Example:

        with Solver(load_settings()) as solver:
            solver.present(challenges)
            ...  # Ask the CA to validate the challenges.
            solver.cleanup(challenges)

    If you pass a `progress` callback to the constructor, it is called with each progress message,
    possibly from another thread. Warnings go to the `certbot_dns_freens` logger. To cancel a method
    call, set the `cancel` event that you passed to it. The method then raises FreensError.
    """

    def __init__(
        self, settings: Settings, *, progress: Callable[[str], None] = lambda line: None
    ) -> None:
        self._settings = settings
        self._progress = progress
        self._http = HttpClient(settings)
        self._locks = KeyedLock()  # Operations on the same challenge run one at a time.
        # Clean-up uses these entries, because a CNAME may change after the record is created.
        self._created: dict[Challenge, Entry] = {}
        self._operations: dict[Deadline, threading.Thread] = {}
        self._operation_ended = threading.Condition()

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
        """Create the challenges' TXT records, and wait until all name servers publish them.

        Records that already exist are not created again. On an error or an interruption, the
        records that this call created are removed before the exception is raised.

        Return a dict that says how many seconds each name server took to publish the records. The
        value is None for a server that could not be queried. With `wait=False`, return an empty
        dict without waiting.
        """
        names = dict(map(_parse, challenges))
        with self._operation(cancel) as account, self._locks.hold(account.deadline, names):
            # Signals cannot interrupt a step halfway.
            step = partial(run_uninterrupted, account.deadline)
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
        """Wait until the name servers publish the challenge records at `names`.

        This covers every dns-01 value that is stored in FreeNS at those names, even if another
        process created it.

        Return a dict that says how many seconds each name server took to publish the records. The
        value is None for a server that could not be queried.
        """
        timeout = self._settings.propagation_timeout
        parsed = [parse_name(name) for name in names] if timeout else []
        with self._operation(cancel, retry_seconds=timeout) as account, open_dns(account) as dns:
            return run_uninterrupted(account.deadline, self._wait_for_listed, account, dns, parsed)

    def cleanup(self, challenges: Iterable[Challenge]) -> None:
        """Delete the TXT records of these challenges.

        If some records cannot be deleted, the others are still deleted before FreensError is
        raised.
        """
        names: dict[Challenge, Name] = {}
        errors = []
        for challenge in challenges:
            try:
                names.update([_parse(challenge)])
            except FreensError as error:
                errors.append(error)
        if names:
            with self._operation() as account, self._locks.hold(account.deadline, names):
                run_uncancelled(self._clean_up, account, names)
        if errors:
            raise errors[0]

    def locate(self, name: str) -> str:
        """Return the DNS name of the TXT record that `present()` would create. Change nothing.

        `name` is a challenge name, such as _acme-challenge.app.example.com. The result is normally
        `name` itself. If `name` is a CNAME, the result is the end of the CNAME chain.

        There is one special case. If app.example.com gets its address from the DNS wildcard
        *.example.com, a record at `name` would stop app.example.com from resolving (RFC 4592). The
        result is then *.example.com, or the end of its CNAME chain if the wildcard is a CNAME. The
        CA still finds the TXT record, because the wildcard answers its query for `name`.
        """
        parsed = parse_name(name)
        with self._operation() as account, open_dns(account) as dns:
            outcomes = run_uninterrupted(account.deadline, Placer(account, dns).place_all, [parsed])
        placement = results(outcomes)[parsed]
        for refusal in preview_refusals([placement]).values():
            raise FreensError.of(refusal)
        return show(placement.record_name)

    def close(self) -> None:
        """Cancel the calls in progress, stop all threads and close all connections.

        This does not delete the TXT records that were created successfully. To delete them, call
        `cleanup()`.

        The Solver stays usable after `close()`. It opens new connections when it needs them.
        """
        with self._operation_ended:
            for deadline in self._operations:
                deadline.cancel()
            # A signal handler may call `close` during an operation in the same thread. Waiting for
            # that operation would deadlock.
            this_thread = threading.current_thread()
            others = {
                each for each, thread in self._operations.items() if thread is not this_thread
            }
            self._operation_ended.wait_for(
                lambda: others.isdisjoint(self._operations), CLOSE_SECONDS
            )
        self._http.close()

    @contextmanager
    def _operation(
        self, cancel: threading.Event | None = None, retry_seconds: float = math.inf
    ) -> Iterator[Account]:
        """A context manager that yields a FreeNS API client for one `Solver` method call.

        The client's requests are cancelled if the `cancel` event is set, or if `Solver.close()` is
        called.
        """
        deadline = Deadline(math.inf, cancel)
        with self._operation_ended:
            self._operations[deadline] = threading.current_thread()
        try:
            yield Account(self._http, deadline, self._progress, retry_seconds)
        finally:
            with self._operation_ended:
                del self._operations[deadline]
                self._operation_ended.notify_all()

    def _remember(self, placements: Mapping[Challenge, Placement], journal: Journal) -> None:
        """Remember which records `present` created, so that `cleanup` can find them.

        Only the newest MAX_REMEMBERED records are kept.
        """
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
        # Skip names that are not served by the FreeNS account, because they cannot have challenge
        # records there.
        reachable = {
            name: each for name, each in outcomes.items() if not isinstance(each, Misplaced)
        }
        placed = results(reachable)
        values = {each: each.values(each.zone_records) for each in placed.values()}
        own_values = set()
        # Add the values that this Solver created, in case the API returned only part of the zone.
        for challenge in list(self._created):
            if placement := placed.get(parse_name(challenge.name)):
                values[placement].add(challenge.value)
                own_values.add(challenge.value)
        own_counts = Counter(placed[name].record_name for name in names if name in placed)
        return Propagation(account, dns, values).wait(own_values, own_counts)

    def _clean_up(self, account: Account, names: Mapping[Challenge, Name]) -> None:
        created = {each: entry for each in names if (entry := self._created.get(each))}
        unknown = {each: name for each, name in names.items() if each not in created}
        found, lookup_errors = _find(account, unknown)
        stored = set(created.values())
        removed, failures = remove_entries(account, [*created.values(), *found], stored)
        for challenge, entry in created.items():
            if entry not in failures:
                self._created.pop(challenge, None)
        if lookup_errors or failures:
            raise cleanup_failed_error(
                lookup_errors | {str(entry): each for entry, each in failures.items()}
            )
        if removed:
            self._progress(f"Removed {counted(removed, 'TXT record')}")
        else:
            self._progress("Nothing to remove: the challenge's TXT record was not found in FreeNS")


def _plan(
    account: Account, dns: DnsClient, names: Mapping[Challenge, Name]
) -> dict[Challenge, Placement]:
    """Choose the zone and record name for each challenge. Raise FreensError if that fails."""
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
    """Look up the TXT records of these challenges in FreeNS.

    Return the records that were found, and a dict of errors for the lookups that failed. Each key
    of the dict is a record written as text, such as `_acme-challenge.example.com. TXT "value"`.
    """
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
    """Validate a challenge, and normalize its name.

    Return a pair: the normalized Challenge, and its name as a dnspython Name.
    """
    text, value = challenge
    name = parse_name(text)
    # It is not known how FreeNS stores quotes, backslashes or values over 255 characters.
    if not re.fullmatch(r"[ !#-\[\]-~]{1,255}", value):
        raise FreensError(
            f"The TXT value for {show(name)} cannot be used.",
            "The value must be 1 to 255 printable ASCII characters, "
            "without double quotes or backslashes.",
        )
    return Challenge(show(name), value), name
