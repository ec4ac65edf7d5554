"""Find and delete leftover challenge records, for the `freens-acme sweep` command."""

from __future__ import annotations

from collections.abc import Iterable

from dns.name import Name

from .console import logger, report, say
from .freens.api import Account
from .freens.diagnosis.leftovers import removal_command
from .freens.errors import FreensError, counted
from .freens.records import Record, Zone, ZoneRecords
from .freens.wildcards import wildcard_cname_targets
from .freens.writes import cleanup_failed_error, delete_records


def list_records(account: Account, zones: Iterable[Zone]) -> tuple[list[Record], bool]:
    """Return (records, is_complete), where `records` holds the DNS records of all the zones.

    If a zone cannot be read, an error is logged and `is_complete` is False.
    """
    records = []
    is_complete = True
    for zone_records in account.records_by_zone(zones).values():
        if isinstance(zone_records, FreensError):
            logger.error("%s", zone_records)
            is_complete = False
        else:
            records += zone_records.records
    return records, is_complete


def sweep(
    account: Account, zones: Iterable[Name], *, delete: bool, grace: int, credentials: str | None
) -> bool:
    """List the leftover challenge records in the zones, and optionally delete them.

    If `delete` is true, wait `grace` seconds so that running validations can finish, and then
    delete the records.

    A record is not deleted if the user might have added it by hand, for example if it has an
    unusual TTL. Instead, print a command with which the user can delete that record. `credentials`
    is the credentials file to show in the command.

    Return False if a zone could not be read.
    """
    records, is_complete = list_records(account, account.zones(zones).values())
    challenges = [record for record in records if record.is_challenge]
    ambiguous = _records_at_wildcard_cname_targets(account, records)
    for record in ambiguous:
        report(
            f"Kept {record.entry}: it looks like a leftover challenge record, but you might have "
            "added it yourself, for example to verify the domain for another service. If you do "
            "not need the record, delete it with:\n  "
            f"{removal_command(record, credentials)}"
        )
    deletable = []
    for record in challenges:
        if record.is_sweepable_challenge(account.settings.ttl):
            deletable.append(record)
        else:
            report(
                f"Kept {record.entry}: its TTL is {record.ttl} s, so it was probably created by "
                "hand or by another program. If you do not need the record, delete it with:"
                f"\n  {removal_command(record, credentials)}"
            )
    if not deletable:
        which = " that are safe to delete automatically" if challenges or ambiguous else ""
        where = "" if is_complete else " in the zones that could be read"
        report(f"Found no challenge records{which}{where}.")
        return is_complete
    report("\n".join(str(record.entry) for record in deletable))
    found = f"Found {counted(len(deletable), 'challenge record')}."
    if not delete:
        report(f"{found} To delete leftover records, run this command again with --delete.")
        return is_complete
    waiting = f" Waiting {grace} s before deleting, in case a validation is in progress."
    report(found + waiting if grace else found)
    account.deadline.sleep(grace)

    after, is_relisted = list_records(
        account.with_empty_cache(), [record.zone for record in deletable]
    )
    still_there = set(after)
    stale = [record for record in deletable if record in still_there]
    failures = delete_records(account, stale, lambda record: say(f"Deleted {record.entry}"))
    if failures:
        raise cleanup_failed_error({record.entry: error for record, error in failures.items()})
    if is_relisted and not stale:
        report("Nothing to delete: the challenge records were removed during the wait.")
    return is_complete and is_relisted


def _records_at_wildcard_cname_targets(account: Account, records: list[Record]) -> list[Record]:
    """Find TXT records that look like challenges, at the targets of wildcard CNAME records.

    Suppose that the zone has `*.example.com CNAME web.example.com`. The CA's query for
    _acme-challenge.app.example.com then ends at web.example.com, so the plugin might have left a
    TXT record there.

    These records are not safe to delete, because a user's own verification token can look the same.
    """
    marked = [record for record in records if record.has_fallback_mark and not record.is_challenge]
    if not marked:
        return []
    records_by_zone = account.records_by_zone(account.zones().values()).values()
    targets = wildcard_cname_targets(
        each for each in records_by_zone if isinstance(each, ZoneRecords)
    )
    return [record for record in marked if record.name in targets]
