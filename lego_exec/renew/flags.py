"""lego's flags, from LEGO_FLAGS and from lego's variables, as written for either version."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping
from typing import NamedTuple

from certbot_dns_freens.freens.errors import FreensError

# Each row is one flag. We call it by its first name.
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
OUR_NAMES = {name: row[0] for row in SPELLINGS for name in row}
MAY_START_WITH_A_DASH = ("--kid", "--hmac", "--pfx.pass")  # their values
# These would move the certificate or its account, order at every run, or run a hook before the
# new files are installed.
RESERVED = (
    r"--?(d|c|domains|csr|filename|cert\.name|path|s|server|m|email|dns|renew-force|\w+-hook)"
)
# The flags that a variable can stand for, as lego 5 spells them. lego 4 reads few such variables.
WITH_VARIABLES = """
    account-id always-deactivate-authorizations ari-disable ari-wait-to-renew-duration cert.name
    cert.timeout csr deploy-hook dns.propagation.disable-ans dns.propagation.wait dns.resolvers
    dns.timeout eab eab.hmac eab.kid force-cert-domains http-timeout key-type must-staple no-bundle
    not-after not-before pem pfx pfx.format pfx.password post-hook pre-hook preferred-chain profile
    renew-days renew-force reuse-key user-agent"""
VARIABLES = {
    OUR_NAMES.get(f"--{name}", f"--{name}"): "LEGO_" + re.sub(r"\W", "_", name).upper()
    for name in WITH_VARIABLES.split()
}


class Flag(NamedTuple):
    name: str
    value: str | None = None

    def word(self, known: Collection[str]) -> str:
        """Return it as one argument, for a lego that knows these flags."""
        name = spelling(self.name, known) or self.name
        return name if self.value is None else f"{name}={self.value}"


def spelling(name: str, known: Collection[str]) -> str | None:
    """Return a flag's name among those that a lego knows, or None if it has none."""
    names = next((row for row in SPELLINGS if name in row), (name,))
    return next((each for each in names if each in known), None)


def read_flags(environ: Mapping[str, str]) -> list[Flag]:
    """Return the flags, and those that variables stand for. No message quotes a value."""
    flags = _parse(environ.get("LEGO_FLAGS", ""))
    written = {flag.name for flag in flags}
    for name, variable in VARIABLES.items():
        if environ.get(variable) and name not in written:
            flags.append(Flag(name, environ[variable]))
    for name in (flag.name for flag in flags if re.fullmatch(RESERVED, flag.name)):
        problem = f"LEGO_FLAGS must not contain {name}, because lego-renew controls this option."
        if name not in written:
            problem = f"{VARIABLES[name]} must not be set, because lego-renew controls this option."
        remedy = (
            "Remove it. Use the settings EMAIL, DOMAINS, LEGO_PATH, LEGO_SERVER and RELOAD_HOOK "
            "instead, or run lego-renew --force to force a renewal."
        )
        raise FreensError(problem, remedy)
    return flags


def without_flags(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment for lego, less what has become flags, and less its empty variables."""
    empty = [name for name in environ if name.startswith("LEGO_") and not environ[name]]
    return {name: environ[name] for name in environ.keys() - {*VARIABLES.values(), *empty}}


def _parse(text: str) -> list[Flag]:
    flags: list[Flag] = []
    for word in _split(text):
        last = flags[-1] if flags and flags[-1].value is None else None
        if last and (last.name in MAY_START_WITH_A_DASH or not word.startswith("-")):
            flags[-1] = Flag(last.name, word)
        elif word.startswith("-"):
            name, equals, value = word.partition("=")
            name = re.sub(r"^-(?=\w\S)", "--", name)  # lego takes any flag with one dash too
            flags.append(Flag(OUR_NAMES.get(name, name), value if equals else None))
        else:
            raise FreensError(
                "LEGO_FLAGS contains a word that is neither a flag nor the value of a flag.",
                "If a value contains a space, put quotes around it, as in "
                "--preferred-chain 'ISRG Root X1'.",
            )
    return flags


def _split(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace += "\N{NO-BREAK SPACE}"  # as a line copied from a web page may have
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:
        raise FreensError("LEGO_FLAGS has an unclosed quote.", "Add the closing quote.") from None
