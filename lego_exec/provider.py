"""`lego-freens`, the script for lego's exec provider."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from certbot_dns_freens import command
from certbot_dns_freens.freens.errors import FreensError, Misplaced
from certbot_dns_freens.freens.names import (
    challenge_name,
    digest_of,
    is_challenge_name,
    parse_domain,
    parse_name,
    show,
)
from certbot_dns_freens.freens.records import Challenge
from certbot_dns_freens.freens.settings import Settings, load_settings
from certbot_dns_freens.freens.solver import Solver

# Set by lego-renew: a folder with a file for each record name that this run of lego has used.
USED_RECORDS = "FREENS_USED_RECORDS"
CA_CACHE_SECONDS = 60


def run(action: str, operands: list[str]) -> int:
    challenge = Challenge(*operands) if len(operands) == 2 else _from_raw(operands[1], operands[3])
    settings = load_settings()
    if action == "present":
        _present(settings, challenge)
    else:
        with Solver(settings, progress=command.say) as solver:
            command.clean_up(solver, [challenge])
    return 0


def _from_raw(domain: str, key_authorization: str) -> Challenge:
    return Challenge(show(challenge_name(parse_domain(domain))), digest_of(key_authorization))


def _present(settings: Settings, challenge: Challenge) -> None:
    command.stop_when_client_dies()
    try:
        with Solver(_with_pause(settings, challenge), progress=command.say) as solver:
            solver.present([challenge])
    except Misplaced as error:
        if is_challenge_name(parse_name(challenge.name)):
            raise
        found = error.diagnosis
        raise FreensError(
            f"{found.problem} lego got this name from a CNAME, perhaps a wildcard one.",
            f"Set LEGO_DISABLE_CNAME_SUPPORT=true. If the alias is meant: {found.remedy}",
            found.records,
        ) from None


def _with_pause(settings: Settings, challenge: Challenge) -> Settings:
    """If this run has used the record before, the CA has its earlier value in a cache."""
    if not (folder := os.environ.get(USED_RECORDS)):
        return settings
    with Solver(settings, progress=command.say) as solver:
        record = solver.locate(challenge.name)
    mark = Path(folder, digest_of(record))
    if not mark.exists():
        mark.touch()
        return settings
    command.say(f"The CA may have cached this certificate's earlier value at {record}")
    pause = max(CA_CACHE_SECONDS, min(settings.ttl, settings.propagation_timeout)) + 1
    return dataclasses.replace(settings, min_wait=max(settings.min_wait, pause))
