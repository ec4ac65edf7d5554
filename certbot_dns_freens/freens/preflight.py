"""The look before any record is written, since failed validations count against a CA's limits."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from .client import Client
from .context import Context
from .diagnosis.delegation import judge_route, unanswered
from .diagnosis.dnssec import is_certain, judge_signing
from .diagnosis.leftovers import crowding
from .diagnosis.wildcards import hidden_hosts
from .errors import Diagnosis, FreensError
from .placement import Placement

logger = logging.getLogger(__name__)


def preflight(ctx: Context, client: Client, placements: Sequence[Placement]) -> None:
    """Refuse what is certain to fail at the CA, and warn of what may."""
    doubts: list[Diagnosis] = []
    signings = client.signings(ctx, placements)
    for signing in signings:
        finding = judge_signing(signing)
        if finding is None or finding.status == "ok":
            continue
        if finding.status == "failure" and is_certain(signing, signings):
            raise FreensError(finding.diagnosis.problem, finding.diagnosis.remedy)
        doubts.append(finding.diagnosis)

    for placement in placements:
        unseen = [walk for walk in placement.walks if walk.trouble]
        if placement.route and placement.route.is_doubtful:
            doubts.append(judge_route(placement.route).diagnosis)
        elif unseen:
            doubts.append(unanswered(unseen[0], "alias", "Going on.").diagnosis)
        listing = client.listing(ctx, placement.zone)
        if crowd := crowding(listing, placement.zone.name, placement.name):
            doubts.append(crowd.diagnosis)

    for doubt in dict.fromkeys(map(str, doubts)):
        logger.warning("%s", doubt)
    warn_of_outages(ctx, client, placements)


def warn_of_outages(ctx: Context, client: Client, placements: Iterable[Placement]) -> None:
    outages = [outage(ctx, client, placement) for placement in placements]
    for text in dict.fromkeys(str(each) for each in outages if each):
        logger.warning("%s", text, extra={"outage": True})


def outage(ctx: Context, client: Client, placement: Placement) -> Diagnosis | None:
    """What a record for this placement would hide."""
    if placement.wildcard:
        return None
    zone = placement.zone
    return hidden_hosts(client.listing(ctx, zone), zone.name, placement.name)
