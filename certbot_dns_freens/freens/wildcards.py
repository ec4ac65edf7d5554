"""Putting a value at a wildcard, where a record at the challenge name would hide a host.

The wildcard that answers for `app` also answers for `_acme-challenge.app` (RFC 4592).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dns.name import Name

from .client import Client
from .context import Context, results
from .diagnosis.wildcards import Branch, answering_wildcard
from .errors import ApiError, FreensError, KeyRejected, RetriesSpent
from .lookup.facts import Cut, Walk
from .names import ancestors, is_digest, show
from .placement import PARALLEL_NAMES, Placement
from .records import Challenge, Listing

MAX_VALUES = 64
RECORD_OVERHEAD_BYTES = 13
# Let's Encrypt is reported to read 4,096 bytes of an answer. This leaves room for the rest of it.
MAX_RECORD_BYTES = MAX_VALUES * (43 + RECORD_OVERHEAD_BYTES)


def prefer_wildcards(
    ctx: Context, client: Client, placements: Mapping[Challenge, Placement]
) -> dict[Challenge, Placement]:
    """The same placements, each with a wildcard if it needs one and that can work."""
    # One plain record cuts its whole branch off from the wildcard, so a branch moves as one.
    branches: dict[Branch, list[Challenge]] = {}
    for challenge, placement in placements.items():
        if found := wildcard_for(ctx, client, placement):
            branches.setdefault(found, []).append(challenge)
    chosen = dict(placements)
    if not branches:
        return chosen

    candidates = [placements[each] for challenges in branches.values() for each in challenges]
    answers = results(ctx.map(lambda each: ask_for(ctx, client, each), candidates, PARALLEL_NAMES))
    split = _branches_that_may_be_split(client.settings.order_names)
    taken: dict[Name, set[str]] = {}
    for (wildcard, top), challenges in branches.items():
        walks = [answers[placements[challenge]] for challenge in challenges]
        if top in split or any(walk.trouble or walk.denied for walk in walks):
            continue
        values = {challenge.value for challenge in challenges}
        together = taken.get(wildcard, set()) | values
        listing = client.listing(ctx, placements[challenges[0]].zone)
        if all(map(is_digest, values)) and has_room(listing, wildcard, together):
            taken[wildcard] = together
            for challenge in challenges:
                chosen[challenge] = replace(placements[challenge], wildcard=wildcard)
    return chosen


def foresee(ctx: Context, client: Client, placements: Sequence[Placement]) -> list[Placement]:
    """Where an order with one value for each of these would put them."""
    samples = {}
    for number, placement in enumerate(placements):
        samples[Challenge(show(placement.name), f"{number:043}")] = placement
    return list(prefer_wildcards(ctx, client, samples).values())


def wildcard_for(ctx: Context, client: Client, placement: Placement) -> Branch | None:
    """By the listing alone."""
    zone = placement.zone
    if zone.granted is not None:  # a relay makes this choice for its hosts
        return None
    if placement.route and placement.route.walk.blind:  # a cache may answer for the servers
        return None
    return answering_wildcard(client.listing(ctx, zone), zone.name, placement.name)


def ask_for(ctx: Context, client: Client, placement: Placement) -> Walk:
    """What the servers say now. If a wildcard answers for the name, they do not deny it."""
    return client.ask_zone(ctx, Cut(placement.zone.name, placement.servers), placement.name, "TXT")


def has_room(listing: Listing, wildcard: Name, values: Collection[str]) -> bool:
    texts = {record.content for record in listing.at(wildcard, "TXT")}.union(values)
    size = sum(len(text.encode()) + RECORD_OVERHEAD_BYTES for text in texts)
    return len(texts) <= MAX_VALUES and size <= MAX_RECORD_BYTES


def is_refusal(error: FreensError) -> bool:
    """Whether a create failed in a way that another record name may not."""
    if isinstance(error, RetriesSpent):
        return error.status == 500
    return isinstance(error, ApiError) and not isinstance(error, KeyRejected)


def _branches_that_may_be_split(order_names: Sequence[Name]) -> set[Name]:
    """A long order that comes one by one may fill the wildcard between two values of a branch."""
    if len(order_names) <= MAX_VALUES:
        return set()
    values_below = Counter(above for name in order_names for above in ancestors(name))
    return {name for name, count in values_below.items() if count > 1}
