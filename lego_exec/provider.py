"""The `present` and `cleanup` actions of `lego-freens`, the script for lego's exec provider.

lego starts a new process for each action, so one call knows nothing about the earlier calls. For
this reason, `lego-renew` gives the script a temporary file, the challenge log. Each call appends a
line such as `present _acme-challenge.app.example.com. VALUE` to that file.

The challenge log has three uses:

- The script can see that an earlier challenge used the same DNS name. The CA may have cached the
  earlier TXT value, so the script waits longer, to give that cache time to expire.
- `lego-renew` stops lego if lego seems to hang. The script locks the log while it works, so that
  a long wait for the name servers is not mistaken for a hang.
- `lego-renew` can find and remove the records that lego did not clean up.
"""

from __future__ import annotations

import dataclasses
import fcntl
import logging
import os
import re
from collections.abc import Iterable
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

# lego-renew sets this environment variable to the path of the challenge log.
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
            # A failed cleanup is logged too, because its error already reports the leftover record.
            _append(log, action, challenges)
    return 0


def read_challenge_log(log: Path) -> dict[Challenge, str]:
    """Read the log file that `lego-freens` writes, and return the state of each challenge.

    The state is the most recent action for that challenge, "present" or "cleanup".
    """
    text = log.read_text() if log.exists() else ""
    lines = re.findall(r"(\w+) (\S+) (\S+)\n", text)
    return {Challenge(name, value): action for action, name, value in lines}


def _lock_until_exit(log: Path) -> None:
    with os_errors(f"write {log}"):
        fcntl.flock(os.open(log, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def error_log_path(log: Path) -> Path:
    """Return the path of the file in which `lego-freens` saves its error messages.

    `lego-renew` reads the errors from this file. The errors also appear in lego's output, but are
    hard to extract there, because each version of lego formats them differently.
    """
    return log.with_suffix(".errors")


def _error_handler(log: Path) -> logging.Handler:
    handler = logging.FileHandler(error_log_path(log), encoding="utf-8", delay=True)
    handler.setLevel(logging.ERROR)
    return handler


def _append(log: Path | None, action: str, challenges: Iterable[Challenge]) -> None:
    if log:
        with os_errors(f"write {log}"), log.open("a") as file:
            file.writelines(f"{action} {name} {value}\n" for name, value in challenges)


def _present(settings: Settings, challenges: list[Challenge], earlier_names: list[str]) -> None:
    try:
        if earlier_names and _shares_a_name(settings, challenges, earlier_names):
            # lego has already removed the earlier TXT value, so the solver cannot detect this case.
            console.say(
                "An earlier challenge for this certificate used the same DNS name, and the CA may "
                "have cached its TXT value. Waiting longer, to give that cache time to expire."
            )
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
            f"lego followed a CNAME record to {challenges[0].name.rstrip('.')}, but the TXT record "
            f"cannot be created there. {found.problem}",
            "First try setting LEGO_DISABLE_CNAME_SUPPORT=true, so that lego does not follow CNAME "
            f"records. If you still get an error, follow this advice: {found.remedy}",
            found.records,
        ) from None


def _shares_a_name(settings: Settings, challenges: list[Challenge], earlier: list[str]) -> bool:
    """Return True if a new challenge has the same DNS name as an earlier challenge of this order.

    `earlier` lists the DNS names of the earlier challenges. CNAME records are followed before the
    names are compared. For example, _acme-challenge.a.example.com and _acme-challenge.b.example.com
    count as the same name if both point to acme.example.net.
    """
    now = [parse_name(name) for name, _ in challenges]
    before = list(map(parse_name, earlier))
    with open_account(settings, console.say) as account, open_dns(account) as dns:
        outcomes = Placer(account, dns).place_all([*now, *before])
    record_names = {
        name: each.name for name, each in outcomes.items() if isinstance(each, Placement)
    }
    earlier_record_names = {record_names.get(name, name) for name in before}
    return any(record_names.get(name, name) in earlier_record_names for name in now)
