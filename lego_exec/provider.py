"""`lego-freens`, the script for lego's exec provider."""

from __future__ import annotations

import dataclasses
import fcntl
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from certbot_dns_freens import console, signals
from certbot_dns_freens.console import logger
from certbot_dns_freens.freens.connection import open_account, open_dns
from certbot_dns_freens.freens.errors import FreensError, Misplaced, os_errors
from certbot_dns_freens.freens.names import (
    challenge_name,
    digest_of,
    is_challenge_name,
    parse_domain,
    parse_name,
    show,
)
from certbot_dns_freens.freens.placement import Placement, Placer
from certbot_dns_freens.freens.propagation import ca_cache_seconds
from certbot_dns_freens.freens.records import DEFAULT_TTL, Challenge
from certbot_dns_freens.freens.settings import Settings, load_settings
from certbot_dns_freens.freens.solver import Solver

# Set by lego-renew: a file with a line for each challenge of this run of lego.
CHALLENGE_LOG = "FREENS_CHALLENGE_LOG"


def run(action: str, operands: list[str]) -> int:
    if operands[0] == "--":
        _, domain, _, key_authorization = operands
        name = show(challenge_name(parse_domain(domain)))
        challenges = [Challenge(name, digest_of(key_authorization))]
    else:
        challenges = list(map(Challenge, operands[::2], operands[1::2]))
    log = Path(os.environ[CHALLENGE_LOG]) if CHALLENGE_LOG in os.environ else None
    earlier = read_challenge_log(log) if log else {}
    if log:
        logger.addHandler(_error_handler(log))
        _lock_until_exit(log)
    if action == "present":
        _append(log, action, challenges)
        _present(load_settings(), challenges, [each.name for each in earlier])
    else:
        try:
            with Solver(load_settings(), progress=console.say) as solver:
                signals.clean_up(solver, challenges)
        finally:
            _append(log, action, challenges)  # after a failure too, which has named the record
    return 0


def read_challenge_log(log: Path) -> dict[Challenge, str]:
    """Return the last action on each challenge."""
    text = log.read_text() if log.exists() else ""
    lines = re.findall(r"(\w+) (\S+) (\S+)\n", text)
    return {Challenge(name, value): action for action, name, value in lines}


def is_script_running(log: Path) -> bool:
    """Tell whether lego is waiting for this script, which holds a lock on the log meanwhile."""
    with suppress(FileNotFoundError), log.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _lock_until_exit(log: Path) -> None:
    with os_errors(f"write {log}"):
        fcntl.flock(os.open(log, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def error_log_beside(log: Path) -> Path:
    """Return the file for our errors. Each lego buries them in its output in its own way."""
    return log.with_suffix(".errors")


def _error_handler(log: Path) -> logging.Handler:
    handler = logging.FileHandler(error_log_beside(log), encoding="utf-8", delay=True)
    handler.setLevel(logging.ERROR)
    return handler


def _append(log: Path | None, action: str, challenges: Iterable[Challenge]) -> None:
    if log:
        with os_errors(f"write {log}"), log.open("a") as file:
            file.writelines(f"{action} {name} {value}\n" for name, value in challenges)


def _present(settings: Settings, challenges: list[Challenge], earlier_names: list[str]) -> None:
    try:
        if earlier_names and _shares_a_name(settings, challenges, earlier_names):
            # That value has been removed by now, so the solver cannot see it.
            console.say("The CA may have cached this certificate's earlier value at this name")
            limit = max(DEFAULT_TTL, settings.propagation_timeout) + 1
            pause = int(ca_cache_seconds(settings.ttl, limit))
            settings = dataclasses.replace(settings, min_wait=max(settings.min_wait, pause))
        with signals.presenting() as stop, Solver(settings, progress=console.say) as solver:
            solver.present(challenges, cancel=stop)
    except Misplaced as error:
        if len(challenges) > 1 or is_challenge_name(parse_name(challenges[0].name)):
            raise
        found = error.diagnosis
        raise FreensError(
            f"{found.problem} lego got this name from a CNAME, perhaps a wildcard one.",
            f"Set LEGO_DISABLE_CNAME_SUPPORT=true. If the alias is meant: {found.remedy}",
            found.records,
        ) from None


def _shares_a_name(settings: Settings, challenges: list[Challenge], earlier: list[str]) -> bool:
    """Tell whether the CA has already asked for a name at which one of these challenges ends."""
    now = [parse_name(name) for name, _ in challenges]
    before = list(map(parse_name, earlier))
    with open_account(settings, console.say) as account, open_dns(account) as dns:
        outcomes = Placer(account, dns).place_all([*now, *before])
    ends = {name: each.name for name, each in outcomes.items() if isinstance(each, Placement)}
    earlier_ends = {ends.get(name, name) for name in before}
    return any(ends.get(name, name) in earlier_ends for name in now)
