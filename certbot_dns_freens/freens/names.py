"""Domain names, between text and `dns.name.Name`."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

import dns.exception
import dns.name
from dns.name import Name

from .errors import FreensError

CHALLENGE_LABEL = "_acme-challenge"


def read_name(text: str, origin: Name = dns.name.root) -> Name | None:
    """Parse any DNS name, or return None. `@` and the empty name mean the origin."""
    try:
        return dns.name.from_text(text, origin).canonicalize()
    except (dns.exception.DNSException, ValueError, struct.error):  # struct: an escape past \255
        return None


def parse_name(text: str) -> Name:
    """Parse a name that a person or a client gave us."""
    name = read_name(text.strip())
    if name is None or not re.fullmatch(r"([a-z0-9_-]+\.)+", name.to_text()):
        raise FreensError(f'"{text[:100]}" is not a domain name.', "Give one like dev.example.com.")
    return name


def challenge_name(domain: str) -> str:
    """Where dns-01 looks. A wildcard shares the name of its base domain."""
    base = parse_name(domain.strip().removeprefix("*."))
    return f"{CHALLENGE_LABEL}.{show(base)}"


def ancestors(name: Name) -> Iterator[Name]:
    """The name itself, then each parent, up to the top-level domain."""
    while len(name) > 1:
        yield name
        name = name.parent()


def show(name: Name) -> str:
    """A-labels with no final dot. dnspython escapes control characters."""
    return name.to_text(omit_final_dot=True)
