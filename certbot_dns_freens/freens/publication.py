"""The values of one call: adding them, waiting for them, and moving them off a bad wildcard."""

from __future__ import annotations

import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace

from dns.name import Name

from .client import Client
from .context import Context
from .errors import FreensError, counted
from .lookup.wait import SecondsByServer
from .names import parse_name, show
from .placement import Placement
from .preflight import warn_of_outages
from .propagation import Propagation, WildcardFailed, contents, for_a_ca
from .records import Challenge, Record
from .wildcards import is_refusal, wildcard_for

logger = logging.getLogger(__name__)

PLACING_SECONDS = 3  # it can only shorten a wait, so it is not worth waiting for

Placements = Mapping[Challenge, Placement]


class Publication(ExitStack):
    """Leaving `with` by an error takes back the records that were added through it."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client
        self._started = time.monotonic()
        self._own: dict[Challenge, Placement] = {}  # the newest records last
        self._watched: list[Placement] = []  # where every listed value counts, whoever's it is
        self._listed: dict[Name, list[Record]] = {}  # by record name, before the wait
        self._owners_texts: set[str] = set()  # at wildcards, where a server shows them too

    def add(self, ctx: Context, placements: Placements) -> None:
        groups: dict[Name | None, dict[Challenge, Placement]] = {None: {}}
        for challenge, placement in placements.items():
            groups.setdefault(placement.wildcard, {})[challenge] = placement
        for wildcard, group in groups.items():
            if wildcard:
                values = counted(len(group), "value")
                ctx.progress(f"Putting {values} at {show(wildcard)}, so that no host is hidden")
            try:
                self._add(ctx, group)
            except FreensError as error:
                if not (wildcard and is_refusal(error)):
                    raise
                self._fall_back(ctx, group, error)

    def watch(self, ctx: Context, placement: Placement, own: Mapping[Challenge, Name]) -> None:
        """Take in what is listed for a name. `own` has this solver's values, by record name."""
        wildcards = [name for name in own.values() if name.is_wild()]
        if wildcards:
            placement = replace(placement, wildcard=wildcards[0])
        elif not own and (found := wildcard_for(ctx, self._client, placement)):
            placement = replace(placement, wildcard=found.wildcard)
        self._note_listed(ctx, placement)
        self._watched.append(placement)
        self._own.update(dict.fromkeys(own, placement))

    def wait(self, ctx: Context) -> SecondsByServer:
        propagation, seconds = self.await_servers(ctx)
        shared = {}
        # A certificate has one value for each of its names. Any more are another order's.
        due = Counter(placement.record_name for placement in self._watched)
        due -= Counter(placement.record_name for placement in self._own.values())
        own = {challenge.value for challenge in self._own}
        # A relay lists a value at its own name, although a wildcard serves it for others too.
        listed_anywhere = contents(itertools.chain(*self._listed.values()))
        for name, records in self._listed.items():
            unlisted = propagation.seen_besides(name) - listed_anywhere
            others = for_a_ca(contents(records) | unlisted) - own
            if others:
                others -= self._owners_texts | self._for_other_names(ctx, others)
            if len(others) > due[name]:
                shared[name] = records
        propagation.outwait(ctx, shared)
        return seconds

    def await_servers(self, ctx: Context) -> tuple[Propagation, SecondsByServer]:
        limit = self._client.settings.propagation_timeout
        while True:
            propagation = Propagation(self._client, limit, self._started)
            for placement in self._watched:
                propagation.expect(placement, contents(self._listed[placement.record_name]))
            for challenge, placement in self._own.items():
                propagation.expect(placement, [challenge.value])
            try:
                with ctx.child() as waiting:
                    if self._watched:
                        own = {challenge.value for challenge in self._own}
                        waiting.spawn(propagation.drop_withdrawn, waiting, own)
                    return propagation, propagation.await_servers(waiting)
            except WildcardFailed as failure:
                self._leave_wildcards(ctx.phase(), failure)

    def _add(self, ctx: Context, placements: Placements) -> None:
        for placement in placements.values():
            self._note_listed(ctx, placement)
        entries = {placement.entry(each.value): each for each, placement in placements.items()}
        created = self.enter_context(self._client.adding(ctx, entries))
        self._own.update(placements)
        for challenge in (entries[entry] for entry in created):
            self._own[challenge] = self._own.pop(challenge)
        self._started = time.monotonic()

    def _note_listed(self, ctx: Context, placement: Placement) -> None:
        name = placement.record_name
        listing = self._client.listing(ctx, placement.zone)
        self._listed[name] = listing.digests(name)
        if placement.wildcard:
            self._owners_texts |= contents(listing.at(name, "TXT")) - contents(self._listed[name])

    def _leave_wildcards(self, ctx: Context, failure: WildcardFailed) -> None:
        group = {}
        for challenge, placement in self._own.items():
            if placement.wildcard in failure.wildcards:
                group[challenge] = placement
        movable = {placement.name for placement in group.values()}
        affected = {each.name for each in self._watched if each.wildcard in failure.wildcards}
        if affected - movable:  # the listing does not say which value is for which name
            raise failure
        self._watched = [each for each in self._watched if each.name not in affected]
        self._fall_back(ctx, group, failure)
        try:
            self._client.remove(ctx, {group[each].entry(each.value) for each in group})
        except FreensError as error:  # clean-up will try again
            logger.warning("%s", error)

    def _fall_back(self, ctx: Context, group: Placements, cause: FreensError) -> None:
        plain = {}
        for challenge, placement in group.items():
            self._listed.pop(placement.record_name, None)
            plain[challenge] = replace(placement, wildcard=None)
        logger.warning("%s Using the challenge name instead.", cause.diagnosis.problem)
        warn_of_outages(ctx, self._client, plain.values())
        self._add(ctx, plain)

    def _for_other_names(self, ctx: Context, values: set[str]) -> set[str]:
        """Those that this client wrote for other names. A CA caches by the name that it asks."""
        ours = [*self._own.values(), *self._watched]
        asked = {placement.name for placement in ours}
        known = [*self._client.settings.earlier_challenges, *self._client.created()]
        unrelated = set()
        with ctx.child(PLACING_SECONDS).phase(retry_seconds=0) as placing, suppress(FreensError):
            placing.started = ctx.started  # the listing in hand will do
            for name, value in known:
                if value not in values:
                    continue
                if self._client.place(placing, parse_name(name)).name not in asked:
                    unrelated.add(value)
        return unrelated
