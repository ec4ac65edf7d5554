"""`lego-freens`, the script for lego's exec provider."""

from __future__ import annotations

import sys

from certbot_dns_freens import __version__, command
from certbot_dns_freens.freens import Challenge, FreensError, Solver, load_settings
from certbot_dns_freens.freens.face import (
    Misplaced,
    challenge_name,
    digest_of,
    is_challenge_name,
    parse_domain,
    parse_name,
    show,
)

USAGE = """\
usage: lego-freens present|cleanup FQDN VALUE
       lego-freens present|cleanup -- DOMAIN TOKEN KEYAUTH    (EXEC_MODE=RAW)
       lego-freens --help | --version"""

HELP = f"""\
{USAGE}

Adds or removes a dns-01 TXT record in FreeNS. `present` returns once every
authoritative server has the value. Run lego with --dns exec, and set:

  EXEC_PATH                              the full path of this program
  FREENS_CREDENTIALS                     a file with dns_freens_api_key = KEY
                                         (or FREENS_API_KEY, FREENS_API_KEY_FILE)
  LEGO_DISABLE_CNAME_SUPPORT=true        these two keep lego from teaching your
  LEGO_DNS_PROPAGATION_DISABLE_RNS=true  resolver that the record is missing"""


def main() -> int:
    # By position, not with argparse: one value in 64 starts with a dash.
    action, *operands = sys.argv[1:] or [""]
    if verbose := action == "--verbose":
        action, *operands = operands or [""]
    is_raw = operands[:1] == ["--"]
    if action in ("present", "cleanup") and len(operands) == (4 if is_raw else 2):
        return command.run(lambda: _run(action, operands), verbose=verbose)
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
    with Solver(load_settings(), progress=command.say) as solver:
        if action == "present":
            _present(solver, challenge)
        else:
            command.clean_up(solver, [challenge])
    return 0


def _from_raw(domain: str, key_authorization: str) -> Challenge:
    return Challenge(show(challenge_name(parse_domain(domain))), digest_of(key_authorization))


def _present(solver: Solver, challenge: Challenge) -> None:
    command.stop_when_client_dies()
    try:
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
