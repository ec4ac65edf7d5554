"""The arguments of `lego-freens`."""

from __future__ import annotations

import sys

from certbot_dns_freens import __version__, command, console

from . import provider

USAGE = """\
usage: lego-freens [--verbose] present|cleanup FQDN VALUE [FQDN VALUE]...
       lego-freens [--verbose] present|cleanup -- DOMAIN TOKEN KEYAUTH
       lego-freens renew [--force] [CONFIG...]
       lego-freens --help | --version"""

HELP = f"""\
{USAGE}

Adds or removes dns-01 TXT records in FreeNS. `present` returns once every
authoritative server has them all. The second form is for EXEC_MODE=RAW, and
`renew` is lego-renew. Run lego with --dns exec, and set these. lego 4 also
needs --dns.disable-cp, which lego 5 does not take.

  EXEC_PATH                              the full path of this program
  FREENS_CREDENTIALS                     a file with dns_freens_api_key = KEY,
                                         if not /etc/freens/credentials.ini
  LEGO_DISABLE_CNAME_SUPPORT=true        these two keep lego from teaching your
  LEGO_DNS_PROPAGATION_DISABLE_RNS=true  resolver that the record is missing
  LEGO_DNS_PROPAGATION_DISABLE_ANS=true  lego 5's way to leave the check to us
  FREENS_DEBUG=1                         to log each API call and DNS question"""


def main() -> int:
    # By position, not with argparse: one value in 64 starts with a dash.
    action, *operands = sys.argv[1:] or [""]
    verbose = action == "--verbose"
    if verbose:
        action, *operands = operands or [""]
    if action in ("present", "cleanup") and _are_whole(operands):
        return command.run(lambda: provider.run(action, operands), verbose=verbose)
    if action == "renew":
        from . import renew  # only now, since lego starts this script twice for every name

        return renew.main(operands)
    if action == "--version":
        console.say(f"lego-freens {__version__}")
    elif {"-h", "--help"} & {action, *operands}:
        console.say(HELP)
    else:
        print(USAGE, file=sys.stderr)
        return 2
    return 0


def _are_whole(operands: list[str]) -> bool:
    if operands[:1] == ["--"]:
        return len(operands) == 4
    return len(operands) >= 2 and len(operands) % 2 == 0
