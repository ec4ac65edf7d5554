"""The public way in: present many challenges, wait for them once, and clean them up."""

from __future__ import annotations

import logging
import re
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Callable

from dns.name import Name

from .api.writes import left_behind
from .client import Client
from .context import Context, results
from .errors import DeadlineExceeded, FreensError, Misplaced
from .names import parse_name, show
from .placement import PARALLEL_NAMES, Placement
from .preflight import preflight
from .propagation import Propagation, contents, for_a_ca
from .records import Challenge, Entry, Record, record_line
from .settings import Settings

logger = logging.getLogger(__name__)

LEAST_LOOKUP_SECONDS = 15  # enough to find out that this host cannot ask the DNS


class Solver:
    """Serves any number of threads, for any length of time.

    Progress lines go to `progress`, from any thread, and warnings to the `certbot_dns_freens`
    logger. Setting a `cancel` event makes the call that was given it fail.
    """

    def __init__(
        self, settings: Settings, *, progress: Callable[[str], None] = lambda line: None
    ) -> None:
        self._settings = settings
        self._client = Client(settings, progress)

    def __enter__(self) -> Solver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the calls in progress, and end all threads and connections.

        Records that were presented stay until `cleanup`.
        """
        self._client.close()

    def locate(self, name: str) -> str:
        """The name at which a record for `name` would go, past any aliases. Writes nothing."""
        with self._client.call() as ctx:
            return show(self._client.place(ctx, parse_name(name)).name)

    def present(
        self,
        challenges: Iterable[Challenge],
        *,
        wait: bool = True,
        cancel: threading.Event | None = None,
    ) -> dict[str, float | None]:
        """Create the records that are not there yet, and wait until every server has them.

        Returns the seconds that each server took, with None for one that could not be asked.
        If it fails or is interrupted, it first removes the records that it created, except for
        those that another call still needs.
        """
        names = _parse(challenges)
        with self._client.call(cancel) as ctx:
            by_name = results(self._client.place_all(ctx, list(names.values())))
            placements = {challenge: by_name[name] for challenge, name in names.items()}
            preflight(ctx, self._client, list(by_name.values()))
            listed = self._listed(ctx, by_name.values())
            entries = {placements[each].entry(each.value): each for each in placements}
            with self._client.adding(ctx, entries) as created:
                if not wait:
                    return {}
                propagation = Propagation(self._client, self._settings.propagation_timeout)
                for challenge in [*entries.values(), *(entries[entry] for entry in created)]:
                    propagation.expect(placements[challenge], [challenge.value])
                seconds = propagation.await_servers(ctx)

                own = {challenge.value for challenge in names}
                shared = {
                    name: records
                    for name, records in listed.items()
                    if for_a_ca(contents(records) | propagation.seen_besides(name)) - own
                }
                propagation.outwait(ctx, shared)
                return seconds

    def wait(
        self, names: Iterable[str], *, cancel: threading.Event | None = None
    ) -> dict[str, float | None]:
        """Wait for every dns-01 value now listed at these names, whoever presented it."""
        parsed = [parse_name(name) for name in names]
        limit = self._settings.propagation_timeout
        propagation = Propagation(self._client, limit)
        with self._client.call(cancel) as ctx:
            placements, listed = self._look_up(ctx, parsed if limit else [])
            own: dict[Name, set[str]] = {name: set() for name in listed}
            for entry in self._client.created().values():  # in case the listing is paged
                if entry.name in own:
                    own[entry.name].add(entry.content)
            for placement in placements:
                name = placement.name
                propagation.expect(placement, own[name] | contents(listed[name]))
            ctx.spawn(propagation.drop_withdrawn, ctx, set().union(*own.values()))
            seconds = propagation.await_servers(ctx)

            # A certificate has one value for each of its names. Any more are another order's.
            due = Counter(placement.name for placement in placements)
            shared = {}
            for name, records in listed.items():
                values = for_a_ca(own[name] | contents(records) | propagation.seen_besides(name))
                if len(values) > max(due[name], len(own[name])):
                    shared[name] = records
            propagation.outwait(ctx, shared)
            return seconds

    def cleanup(self, challenges: Iterable[Challenge]) -> None:
        """Delete the TXT records with these names and values. Tries all before it raises."""
        names = _parse(challenges)
        if not names:
            return
        with self._client.call() as ctx:
            entries: list[Entry] = []
            lost: dict[Challenge, FreensError] = {}
            for challenge, outcome in self._find_all(ctx, names).items():
                if isinstance(outcome, FreensError):
                    lost[challenge] = outcome
                else:
                    entries += outcome
            left = _lines(lost)
            try:
                if entries or not lost:
                    self._client.remove(ctx, dict.fromkeys(entries))
            except FreensError as error:
                if not lost:
                    raise
                left += error.diagnosis.records
            if lost:
                raise left_behind(left, next(iter(lost.values())))

    def _listed(self, ctx: Context, placements: Iterable[Placement]) -> dict[Name, list[Record]]:
        """The dns-01 values that FreeNS lists for each."""
        return {
            placement.name: self._client.listing(ctx, placement.zone).digests(placement.name)
            for placement in placements
        }

    def _look_up(
        self, ctx: Context, names: Sequence[Name]
    ) -> tuple[list[Placement], dict[Name, list[Record]]]:
        """What there is to wait for. A failing API may not stretch the wait's own limit."""
        limit = self._settings.propagation_timeout
        seconds = max(limit, LEAST_LOOKUP_SECONDS)
        try:
            with ctx.child(seconds).phase(retry_seconds=limit) as looking:
                outcomes = self._client.place_all(looking, names)
                for name, outcome in list(outcomes.items()):
                    if isinstance(outcome, Misplaced):  # so nothing was presented there
                        del outcomes[name]
                found = results(outcomes)
                placements = [found[name] for name in names if name in found]
                return placements, self._listed(looking, placements)
        except DeadlineExceeded as error:
            problem = f"After {seconds} s, FreeNS has not listed the records to wait for."
            raise error.reworded(problem, "Try again later.") from None

    def _find_all(
        self, ctx: Context, names: dict[Challenge, Name]
    ) -> dict[Challenge, list[Entry] | FreensError]:
        created = self._client.created()

        def find(challenge: Challenge) -> list[Entry]:
            if challenge in created:
                return [created[challenge]]
            return self._client.find(ctx, names[challenge], challenge.value)

        try:
            return ctx.map(find, names, PARALLEL_NAMES)
        except FreensError as error:
            raise left_behind(_lines(names), error) from None
        except BaseException:  # a signal
            logger.error("%s", left_behind(_lines(names), FreensError("It was interrupted.")))
            raise


def _parse(challenges: Iterable[Challenge]) -> dict[Challenge, Name]:
    """Each challenge once, in one spelling, with its parsed name."""
    names = {}
    for text, value in challenges:
        name = parse_name(text)
        # How FreeNS would store quotes, backslashes or a second string is not known.
        if not re.fullmatch(r"[ !#-\[\]-~]{1,255}", value):
            raise FreensError(
                f"The value for {show(name)} cannot be used.",
                "Give 1 to 255 printable ASCII characters, with no quote or backslash.",
            )
        names[Challenge(show(name), value)] = name
    return names


def _lines(challenges: Iterable[Challenge]) -> list[str]:
    return [record_line(f"{name}.", "TXT", value) for name, value in challenges]
