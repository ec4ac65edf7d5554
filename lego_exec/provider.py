"""`lego-freens`, the script for lego's exec provider."""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path

from certbot_dns_freens import __version__, command
from certbot_dns_freens.freens import Challenge, FreensError, Settings, Solver, load_settings
from certbot_dns_freens.freens.face import (
    Misplaced,
    challenge_name,
    digest_of,
    is_challenge_name,
    parse_domain,
    parse_name,
    show,
)

# Set by lego-renew: a folder with a file for each record name that this run of lego has used.
USED_RECORDS = "FREENS_USED_RECORDS"
CA_CACHE_SECONDS = 60

USAGE = """\
usage: lego-freens [--verbose] present|cleanup FQDN VALUE
       lego-freens [--verbose] present|cleanup -- DOMAIN TOKEN KEYAUTH
       lego-freens renew [--force] [CONFIG]
       lego-freens --help | --version"""

HELP = f"""\
{USAGE}

Adds or removes a dns-01 TXT record in FreeNS. `present` returns once every
authoritative server has the value. The second form is for EXEC_MODE=RAW, and
`renew` is lego-renew. Run lego with --dns exec --dns.disable-cp, and set:

  EXEC_PATH                              the full path of this program
  FREENS_CREDENTIALS                     a file with dns_freens_api_key = KEY,
                                         if not /etc/freens/credentials.ini
  LEGO_DISABLE_CNAME_SUPPORT=true        these two keep lego from teaching your
  LEGO_DNS_PROPAGATION_DISABLE_RNS=true  resolver that the record is missing
  FREENS_DEBUG=1                         to log each API call and DNS question"""


def main() -> int:
    # By position, not with argparse: one value in 64 starts with a dash.
    action, *operands = sys.argv[1:] or [""]
    if verbose := action == "--verbose":
        action, *operands = operands or [""]
    is_raw = operands[:1] == ["--"]
    if action in ("present", "cleanup") and len(operands) == (4 if is_raw else 2):
        return command.run(lambda: _run(action, operands), verbose=verbose)
    if action == "renew":
        from . import renew  # only now, since lego starts this script twice for every name

        return renew.main(operands)
    if action == "--version":
        command.say(f"lego-freens {__version__}")
    elif {"-h", "--help"} & {action, *operands}:
        command.say(HELP)
    else:
        print(USAGE, file=sys.stderr)
        return 2
    return 0


def _run(action: str, operands: list[str]) -> int:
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
