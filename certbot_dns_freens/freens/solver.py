"""The public way in: present many challenges, wait for them once, and clean them up."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Callable

from dns.name import Name

from .api.writes import left_behind
from .client import Client
from .context import Context, results
from .errors import DeadlineExceeded, FreensError, Misplaced, StillMissing
from .lookup.facts import txt_value
from .names import is_digest, parse_name, show
from .placement import PARALLEL_NAMES, Placement
from .preflight import preflight
from .publication import Publication
from .records import Challenge, Entry, record_line
from .settings import Settings
from .wildcards import ask_for, foresee, prefer_wildcards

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
        """The name at which a record for `name` would go, past any aliases. Writes nothing.

        That is a wildcard, if a record of its own would hide a host.
        """
        with self._client.call() as ctx:
            placement = self._client.place(ctx, parse_name(name))
            [chosen] = foresee(ctx, self._client, [placement])
            return show(chosen.record_name)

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
        with self._client.call(cancel) as ctx, Publication(self._client) as publication:
            by_name = results(self._client.place_all(ctx, list(names.values())))
            placements = {challenge: by_name[name] for challenge, name in names.items()}
            placements = prefer_wildcards(ctx, self._client, placements)
            preflight(ctx, self._client, list(placements.values()))
            needs_proof = not wait and self._needs_proof(ctx, placements.values())
            publication.add(ctx, placements)
            if wait:
                return publication.wait(ctx)
            if needs_proof:
                with suppress(StillMissing):  # the order's own wait will tell
                    publication.await_servers(ctx)
            return {}

    def wait(
        self, names: Iterable[str], *, cancel: threading.Event | None = None
    ) -> dict[str, float | None]:
        """Wait for every dns-01 value now listed for these names, whoever presented it."""
        parsed = [parse_name(name) for name in names]
        with self._client.call(cancel) as ctx, Publication(self._client) as publication:
            if self._settings.propagation_timeout:
                self._look_up(ctx, parsed, publication)
            return publication.wait(ctx)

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

    def _needs_proof(self, ctx: Context, placements: Iterable[Placement]) -> bool:
        """Whether to see now that a wildcard works: a later process could not move this value."""
        if len(self._settings.order_names) < 2:
            return False
        for placement in placements:
            if placement.wildcard:
                served = ask_for(ctx, self._client, placement).found("TXT")
                if not any(is_digest(txt_value(item)) for item in served):
                    return True
        return False

    def _look_up(self, ctx: Context, names: Sequence[Name], publication: Publication) -> None:
        """Find what there is to wait for. A failing API may not stretch the wait's own limit."""
        limit = self._settings.propagation_timeout
        seconds = max(limit, LEAST_LOOKUP_SECONDS)
        own: dict[Name, dict[Challenge, Name]] = {}  # in case the listing is paged
        for challenge, entries in self._client.created().items():
            own.setdefault(parse_name(challenge.name), {})[challenge] = entries[-1].name
        try:
            with ctx.child(seconds).phase(retry_seconds=limit) as looking:
                outcomes = self._client.place_all(looking, names)
                for name in names:
                    outcome = outcomes[name]
                    if isinstance(outcome, Misplaced):  # so nothing was presented there
                        continue
                    if isinstance(outcome, FreensError):
                        raise outcome
                    publication.watch(looking, outcome, own.get(name, {}))
        except DeadlineExceeded as error:
            problem = f"After {seconds} s, FreeNS has not listed the records to wait for."
            raise error.reworded(problem, "Try again later.") from None

    def _find_all(
        self, ctx: Context, names: dict[Challenge, Name]
    ) -> dict[Challenge, list[Entry] | FreensError]:
        created = self._client.created()

        def find(challenge: Challenge) -> list[Entry]:
            if challenge in created:
                return created[challenge]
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
