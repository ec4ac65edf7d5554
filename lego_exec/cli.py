"""Command-line parsing and help text for `lego-freens`."""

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

Add or remove the TXT records for dns-01 challenges in FreeNS. This is
a script for lego's exec DNS provider, so normally lego runs it for you.

  present    add the TXT records, and wait until every authoritative
             name server returns them
  cleanup    remove the TXT records
  renew      obtain or renew certificates; the same as lego-renew
  --verbose  log each API call and DNS query

lego uses the form with DOMAIN TOKEN KEYAUTH when EXEC_MODE=RAW is set.

To use this script, run lego with --dns exec. With lego 4, also pass
--dns.disable-cp (lego 5 does not have that option). Set these
environment variables:

  EXEC_PATH
      The full path of this script.
  FREENS_CREDENTIALS
      The credentials file, which contains dns_freens_api_key = KEY.
      The default is /etc/freens/credentials.ini.
  LEGO_DISABLE_CNAME_SUPPORT=true
      Stops lego from asking your resolver for a CNAME record. The
      resolver could cache the answer that the name does not exist.
  LEGO_DNS_PROPAGATION_DISABLE_RNS=true
      Stops lego from asking your resolver (recursive name server) for
      the TXT record, for the same reason.
  LEGO_DNS_PROPAGATION_DISABLE_ANS=true
      For lego 5. Stops lego from waiting for the authoritative name
      servers, because this script already waits for them.
  FREENS_DEBUG=1
      Optional. Has the same effect as --verbose."""


def main() -> int:
    # argparse is not used, because one TXT value in 64 starts with a dash and looks like an option.
    action, *operands = sys.argv[1:] or [""]
    verbose = action == "--verbose"
    if verbose:
        action, *operands = operands or [""]
    if action in ("present", "cleanup") and _has_valid_count(operands):
        return command.run(lambda: provider.run(action, operands), verbose=verbose)
    if action == "renew":
        # This import is delayed to keep start-up fast: lego runs the script twice for each domain.
        from . import renew

        return renew.main(operands)
    if action == "--version":
        console.say(f"lego-freens {__version__}")
    elif {"-h", "--help"} & {action, *operands}:
        console.say(HELP)
    else:
        print(USAGE, file=sys.stderr)
        return 2
    return 0


def _has_valid_count(operands: list[str]) -> bool:
    """Return True if the arguments are FQDN VALUE pairs, or are `-- DOMAIN TOKEN KEYAUTH`."""
    if operands[:1] == ["--"]:
        return len(operands) == 4
    return len(operands) >= 2 and len(operands) % 2 == 0
