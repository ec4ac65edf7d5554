"""`lego-freens`, the script for lego's exec provider."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

from certbot_dns_freens import command
from certbot_dns_freens.freens.api import open_account
from certbot_dns_freens.freens.errors import FreensError, Misplaced
from certbot_dns_freens.freens.names import (
    challenge_name,
    digest_of,
    is_challenge_name,
    parse_domain,
    parse_name,
    show,
)
from certbot_dns_freens.freens.placement import open_placer
from certbot_dns_freens.freens.records import Challenge
from certbot_dns_freens.freens.settings import Settings, load_settings
from certbot_dns_freens.freens.solver import Solver

# Set by lego-renew: a folder with a file for each challenge that this run of lego has presented.
USED_RECORDS = "FREENS_USED_RECORDS"
CA_CACHE_SECONDS = 60


def run(action: str, operands: list[str]) -> int:
    if operands[0] == "--":
        _, domain, _, key_authorization = operands
        name = show(challenge_name(parse_domain(domain)))
        challenges = [Challenge(name, digest_of(key_authorization))]
    else:
        challenges = list(map(Challenge, operands[::2], operands[1::2]))
    if folder := os.environ.get(USED_RECORDS):
        Path(folder, "begun").touch()  # so that lego-renew tells of any failure from here on
    settings = load_settings()
    if action == "present":
        _present(settings, challenges)
    else:
        with Solver(settings, progress=command.say) as solver:
            command.clean_up(solver, challenges)
    return 0


def _present(settings: Settings, challenges: list[Challenge]) -> None:
    command.stop_when_client_dies()
    try:
        if folder := os.environ.get(USED_RECORDS):
            settings = _after_earlier_challenges(settings, Path(folder), challenges)
        with Solver(settings, progress=command.say) as solver:
            solver.present(challenges)
    except Misplaced as error:
        if len(challenges) > 1 or is_challenge_name(parse_name(challenges[0].name)):
            raise
        found = error.diagnosis
        raise FreensError(
            f"{found.problem} lego got this name from a CNAME, perhaps a wildcard one.",
            f"Set LEGO_DISABLE_CNAME_SUPPORT=true. If the alias is meant: {found.remedy}",
            found.records,
        ) from None


def _after_earlier_challenges(
    settings: Settings, folder: Path, challenges: list[Challenge]
) -> Settings:
    """If this run has used a name before, the CA has its earlier value in a cache."""
    earlier = tuple(Challenge(*json.loads(path.read_text())) for path in folder.glob("*.json"))
    with open_account(settings, command.say) as account, open_placer(account) as placer:
        for name, value in challenges:
            asked = show(placer.place(parse_name(name)).name)
            (folder / f"{digest_of(value)}.json").write_text(json.dumps([asked, value]))
            if any(asked == each.name for each in earlier):
                command.say(f"The CA may have cached this certificate's earlier value at {asked}")
                pause = max(CA_CACHE_SECONDS, min(settings.ttl, settings.propagation_timeout)) + 1
                settings = dataclasses.replace(settings, min_wait=max(settings.min_wait, pause))
    return settings
