"""LEGO_FLAGS, which may be written for either version of lego."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection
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
# These would move the certificate or its account, or reload a service before it is installed.
RESERVED = (
    r"--?(d|c|domains|csr|filename|cert\.name|path|s|server|m|email|dns|(run|renew|deploy)-hook)"
)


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


def parse_flags(text: str) -> list[Flag]:
    """Parse LEGO_FLAGS. No message quotes a value, which may be a secret."""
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
            remedy = "Put quotes around a value that has a space."
            raise FreensError("LEGO_FLAGS has a word that belongs to no flag.", remedy)
    for flag in flags:
        if re.fullmatch(RESERVED, flag.name):
            remedy = "Use EMAIL, DOMAINS, LEGO_PATH, LEGO_SERVER and RELOAD_HOOK."
            raise FreensError(f"LEGO_FLAGS may not hold {flag.name}.", remedy)
    return flags


def _split(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace += "\N{NO-BREAK SPACE}"  # as a line copied from a web page may have
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:
        raise FreensError("LEGO_FLAGS has an unclosed quote.") from None
