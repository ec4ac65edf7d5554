"""Read the user's lego flags from LEGO_FLAGS and from variables such as LEGO_PFX.

lego 5 renamed several flags of lego 4. For example, --days became --renew-days. A config file can
use either name, because this module translates each flag for the installed version of lego.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping
from typing import NamedTuple

from certbot_dns_freens.freens.errors import FreensError

# Each row lists the names of one flag in different versions of lego. The code in this package
# always uses the name at the start of the row.
SPELLINGS = (
    ("--key-type", "-k"),
    ("--days", "--renew-days"),
    ("--kid", "--eab.kid"),
    ("--hmac", "--eab.hmac"),
    ("--pfx.pass", "--pfx.password"),
    ("--dns-timeout", "--dns.timeout"),
    ("--dns.propagation-wait", "--dns.propagation.wait"),
    ("--dns.propagation-disable-ans", "--dns.propagation.disable-ans", "--dns.disable-cp"),
)
CANONICAL_NAMES = {name: row[0] for row in SPELLINGS for name in row}
# The word after one of these flags is its value, even if that word starts with a dash.
VALUE_MAY_START_WITH_DASH = ("--kid", "--hmac", "--pfx.pass")
# These flags are not allowed. They would change where the certificate or the account is stored,
# order a certificate on every run, or run a hook before the new files are installed.
RESERVED = (
    r"--?(d|c|domains|csr|filename|cert\.name|path|s|server|m|email|dns|renew-force|\w+-hook)"
)
# The flags that can also be set with an environment variable, under their names in lego 5. For
# example, LEGO_KEY_TYPE sets --key-type. lego 4 reads only a few of these variables.
WITH_VARIABLES = """
    account-id always-deactivate-authorizations ari-disable ari-wait-to-renew-duration cert.name
    cert.timeout csr deploy-hook dns.propagation.disable-ans dns.propagation.wait dns.resolvers
    dns.timeout eab eab.hmac eab.kid force-cert-domains http-timeout key-type must-staple no-bundle
    not-after not-before pem pfx pfx.format pfx.password post-hook pre-hook preferred-chain profile
    renew-days renew-force reuse-key user-agent"""
VARIABLES = {
    CANONICAL_NAMES.get(f"--{name}", f"--{name}"): "LEGO_" + re.sub(r"\W", "_", name).upper()
    for name in WITH_VARIABLES.split()
}


class Flag(NamedTuple):
    name: str
    value: str | None = None

    def word(self, known: Collection[str]) -> str:
        """Return this flag as one command-line argument, such as --days=30.

        `known` holds the flags that the installed lego supports. If the installed lego has another
        name for the flag, that name is used, such as --renew-days=30.
        """
        name = spelling(self.name, known) or self.name
        return name if self.value is None else f"{name}={self.value}"


def spelling(name: str, known: Collection[str]) -> str | None:
    """Translate a flag for the installed version of lego. Return None if the flag is unsupported.

    Some flags have different names in lego 4 and lego 5. `known` holds the flags that the installed
    lego supports.
    """
    names = next((row for row in SPELLINGS if name in row), (name,))
    return next((each for each in names if each in known), None)


def read_flags(environ: Mapping[str, str]) -> list[Flag]:
    """Return the lego flags that are set in LEGO_FLAGS, or through variables such as LEGO_PFX.

    Raise an error for a flag that is not allowed. Errors never quote a value, because it might be
    a secret.
    """
    flags = _parse(environ.get("LEGO_FLAGS", ""))
    written = {flag.name for flag in flags}
    for name, variable in VARIABLES.items():
        if environ.get(variable) and name not in written:
            flags.append(Flag(name, environ[variable]))
    for name in (flag.name for flag in flags if re.fullmatch(RESERVED, flag.name)):
        problem = f"LEGO_FLAGS must not contain {name}, because lego-renew controls this option."
        if name not in written:
            problem = f"{VARIABLES[name]} must not be set, because lego-renew controls this option."
        if name.endswith("-hook"):
            remedy = "Remove it. To run a command after each renewal, set RELOAD_HOOK."
        elif name.endswith("renew-force"):
            remedy = "Remove it. To force a renewal, run lego-renew --force."
        else:
            remedy = (
                "Remove it. lego-renew chooses the domains, the file names, the account and the "
                "CA from the settings DOMAINS, LEGO_PATH, EMAIL and LEGO_SERVER."
            )
        raise FreensError(problem, remedy)
    return flags


def without_flags(environ: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of the environment without the variables that set lego flags.

    `lego-renew` reads variables such as LEGO_PFX itself, and decides which flags to give to lego.
    If lego also saw the variables, they could override that decision. Empty LEGO_* variables are
    removed too.
    """
    empty = [name for name in environ if name.startswith("LEGO_") and not environ[name]]
    return {name: environ[name] for name in environ.keys() - {*VARIABLES.values(), *empty}}


def _parse(text: str) -> list[Flag]:
    flags: list[Flag] = []
    for word in _split(text):
        last = flags[-1] if flags and flags[-1].value is None else None
        if last and (last.name in VALUE_MAY_START_WITH_DASH or not word.startswith("-")):
            flags[-1] = Flag(last.name, word)
        elif word.startswith("-"):
            name, equals, value = word.partition("=")
            # lego also accepts a long flag with a single dash, such as -pem.
            name = re.sub(r"^-(?=\w\S)", "--", name)
            flags.append(Flag(CANONICAL_NAMES.get(name, name), value if equals else None))
        else:
            raise FreensError(
                "LEGO_FLAGS contains a word that is neither a flag nor the value of a flag.",
                "If a value contains a space, put quotes around it, as in "
                "--preferred-chain 'ISRG Root X1'.",
            )
    return flags


def _split(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    # A line that was copied from a web page may contain no-break spaces.
    lexer.whitespace += "\N{NO-BREAK SPACE}"
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:
        raise FreensError("LEGO_FLAGS has an unclosed quote.", "Add the closing quote.") from None
