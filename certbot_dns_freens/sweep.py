"""Finding and removing the challenge records that killed runs have left."""

from __future__ import annotations

from collections.abc import Iterable

from dns.name import Name

from .console import logger, report, say
from .freens.api import Account
from .freens.diagnosis.leftovers import removal_command
from .freens.errors import FreensError, counted
from .freens.records import Record, Zone, ZoneRecords
from .freens.wildcards import wildcard_cname_targets
from .freens.writes import delete_records, left_behind


def list_records(account: Account, zones: Iterable[Zone]) -> tuple[list[Record], bool]:
    """Return the zones' records, and whether every zone could be listed."""
    records = []
    is_complete = True
    for listing in account.listings(zones).values():
        if isinstance(listing, FreensError):
            logger.error("%s", listing)
            is_complete = False
        else:
            records += listing.records
    return records, is_complete


def sweep(
    account: Account, zones: Iterable[Name], *, delete: bool, grace: int, credentials: str | None
) -> bool:
    """Name our challenge records, and delete them on request. Return False if a listing fails."""
    records, is_complete = list_records(account, account.zones(zones).values())
    challenges = [record for record in records if record.is_challenge]
    doubtful = _past_wildcard_cnames(account, records)
    for record in doubtful:
        report(
            f"Kept {record.entry}: it is at the target of a * CNAME, where it may be your own "
            f"token. If it is not, run:\n  {removal_command(record, credentials)}"
        )
    ours = []
    for record in challenges:
        if record.looks_like_ours(account.settings.ttl):
            ours.append(record)
        else:
            report(
                f"Kept {record.entry}: its TTL of {record.ttl} s is not one that we write. If you "
                f"added it for an order that is over, run:\n  "
                f"{removal_command(record, credentials)}"
            )
    if not ours:
        whose = " of ours" if challenges or doubtful else ""
        report(f"No challenge records{whose}{'' if is_complete else ' in the other zones'}.")
        return is_complete
    report("\n".join(str(record.entry) for record in ours))
    found = f"Found {counted(len(ours), 'challenge record')}."
    if not delete:
        report(f"{found} Add --delete to remove those not in use.")
        return is_complete
    report(f"{found} Waiting {grace} s, in case a validation is in flight.")
    account.deadline.sleep(grace)

    after, is_relisted = list_records(account.afresh(), [record.zone for record in ours])
    still_there = set(after)
    stale = [record for record in ours if record in still_there]
    failures = delete_records(account, stale, lambda record: say(f"Deleted {record.entry}"))
    if failures:
        raise left_behind({record.entry: error for record, error in failures.items()})
    if is_relisted and not stale:
        report("Nothing to delete: their owners have cleaned up.")
    return is_complete and is_relisted


def _past_wildcard_cnames(account: Account, records: list[Record]) -> list[Record]:
    """Return the values at the targets of `*` CNAMEs that may be ours. Nothing proves that."""
    marked = [record for record in records if record.has_detour_mark and not record.is_challenge]
    if not marked:
        return []
    listings = account.listings(account.zones().values()).values()
    targets = wildcard_cname_targets(each for each in listings if isinstance(each, ZoneRecords))
    return [record for record in marked if record.name in targets]
