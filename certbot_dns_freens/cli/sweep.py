"""`freens-acme sweep`: find, and on request delete, challenge records that outlived their run."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Iterable

from ..command import logger, report, say
from ..freens import FreensError, Solver, load_settings
from ..freens.face import Record, Session, Zone, counted, session_of


def run(given: Namespace) -> int:
    with Solver(load_settings(given.credentials), progress=say) as solver:
        with session_of(solver) as session:
            before, unread = _challenges(session, session.zones(given.zones))
        if not before:
            report("No challenge records" + (" in the other zones." if unread else "."))
            return int(unread)
        report("\n".join(str(record.entry) for record in before))
        found = f"Found {counted(len(before), 'challenge record')}."
        if not given.delete:
            report(f"{found} Add --delete to remove those not in use.")
            return int(unread)

        report(f"{found} Waiting {given.grace} s, in case a validation is in flight.")
        time.sleep(given.grace)
        with session_of(solver) as session:
            after, unread_again = _challenges(session, (record.zone for record in before))
            stale = set(after)
            session.delete(
                [record for record in before if record in stale],
                lambda record: say(f"Deleted {record.entry}"),
            )
        if stale.isdisjoint(before) and not unread_again:
            report("Nothing to delete: their owners have cleaned up.")
    return int(unread or unread_again)


def _challenges(session: Session, zones: Iterable[Zone]) -> tuple[list[Record], bool]:
    """The records, and whether some zone could not be listed."""
    records, unread = [], False
    for listing in session.listings(zones).values():
        if isinstance(listing, FreensError):
            logger.error("%s", listing)
            unread = True
        else:
            records += listing.challenges()
    return records, unread
