"""`freens-acme sweep`: find, and on request delete, challenge records that outlived their run."""

from __future__ import annotations

import time
from contextlib import closing

from ..command import say
from ..freens import FreensError, load_settings
from ..freens.errors import counted
from ..freens.names import parse_name, show
from ..freens.service.account import Account
from ..freens.service.api import Api, Record
from ..freens.solver import describe_txt, left_behind


def run(credentials: str | None, names: list[str], *, delete: bool, grace: int) -> int:
    settings = load_settings(credentials)
    with closing(Api(settings)) as api:
        account = Account(api, None if names else settings.zone)
        zones = []
        for name in dict.fromkeys(map(parse_name, names)):
            if name not in account.zones:
                raise FreensError(
                    f"{show(name)} is not a zone of {account.describe()}.", "Name a zone, or none."
                )
            zones.append(account.zones[name])

        def challenges() -> list[Record]:
            account.forget_listings()
            chosen = zones or account.zones.values()
            return [record for zone in chosen for record in account.listing(zone).challenges()]

        before = challenges()
        if not before:
            say("No challenge records.")
            return 0
        for record in before:
            say(describe_txt(record.name, record.content))
        found = f"Found {counted(len(before), 'challenge record')}."
        if not delete:
            say(f"{found} Add --delete to remove those not in use.")
            return 0

        say(f"{found} Waiting {grace} s, in case a validation is in flight.")
        time.sleep(grace)
        after = set(challenges())
        _delete(api, [record for record in before if record in after])
    return 0


def _delete(api: Api, records: list[Record]) -> None:
    failures = {}
    for record in records:  # one by one, so that an interrupted sweep has named all it deleted
        if failure := api.delete([record]).get(record):
            failures[record.name, record.content] = failure
        else:
            say(f"Deleted {describe_txt(record.name, record.content)}")
    if failures:
        raise left_behind(failures)
    if not records:
        say("Nothing to delete: their owners have cleaned up.")
