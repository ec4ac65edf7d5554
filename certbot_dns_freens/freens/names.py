"""Domain names and addresses, from text and to it, and the shape of a dns-01 challenge."""

from __future__ import annotations

import base64
import hashlib
import ipaddress
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

import dns.exception
import dns.name
from dns.name import Name

from .errors import FreensError

CHALLENGE_LABEL = "_acme-challenge"
MAX_NAME_BYTES = 255
PLAIN_LABEL = re.compile(rb"[a-z0-9_-]+")
# As CAs use. dnspython's default, IDNA 2003, would turn ß into ss, which is another name.
IDNA = dns.name.IDNA_2008_Practical


class Endpoint(NamedTuple):
    host: str
    port: int = 53

    def __str__(self) -> str:
        if self.port == 53:
            return self.host
        if ":" in self.host:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}"


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def read_name(text: str, origin: Name = dns.name.root) -> Name | None:
    """Parse any DNS name, or return None. `@` and the empty name mean the origin."""
    try:
        if re.fullmatch(r"[a-z0-9_*-]+(\.[a-z0-9_-]+)*\.?", text):  # dnspython's parser is slow
            suffix = () if text.endswith(".") else origin.labels
            return Name([*text.encode().split(b"."), *suffix])
        return dns.name.from_text(text, origin, IDNA).canonicalize()
    except (dns.exception.DNSException, ValueError, struct.error):  # struct: an escape past \255
        return None


def parse_name(text: str) -> Name:
    """Parse a name that a person or a client gave us."""
    name = read_name(text.strip())
    if name is None or len(name) < 2 or not all(map(PLAIN_LABEL.fullmatch, name.labels[:-1])):
        raise _no_name(text)
    return name


def _no_name(text: str) -> FreensError:
    problem = f'"{text[:100]}" is not a domain name.'
    return FreensError(problem, "Use a name such as dev.example.com.")


def parse_endpoint(text: str, default_port: int = 53) -> Endpoint:
    """Parse `host[:port]`. A bad port is a ValueError."""
    if is_address(text):
        return Endpoint(text, default_port)
    url = urlsplit(f"//{text}")
    if url.port == 0 or re.search("[/@?#]", text):
        raise ValueError
    host = url.hostname or ""
    if not is_address(host):
        host = show(parse_name(host))
    return Endpoint(host, url.port or default_port)


def parse_name_or_wildcard(text: str) -> Name:
    base = parse_name(text.removeprefix("*."))
    return below(base, "*") if text.startswith("*.") else base


def parse_domain(text: str) -> Name:
    """Parse a name for a certificate or an address, which may start with `*.`."""
    domain = parse_name_or_wildcard(text.strip())
    base = base_of(domain)
    if len(CHALLENGE_LABEL) + sum(len(label) + 1 for label in base.labels) >= MAX_NAME_BYTES:
        raise _no_name(f"{CHALLENGE_LABEL}.{base}")
    return domain


def base_of(domain: Name) -> Name:
    return domain.parent() if domain.is_wild() else domain


def challenge_name(domain: Name) -> Name:
    """Return the name that dns-01 asks for. A wildcard shares the name of its base domain."""
    return below(base_of(domain), CHALLENGE_LABEL)


def is_challenge_name(name: Name) -> bool:
    return name.labels[0] == CHALLENGE_LABEL.encode()


def is_digest(value: str) -> bool:
    """Tell whether a value has the shape of dns-01: a SHA-256 in unpadded base64url."""
    return bool(re.fullmatch(r"[A-Za-z0-9_-]{43}", value))


def placeholder_digest(number: int) -> str:
    """Return a distinct value with the shape of dns-01, for asking what an order would get."""
    return str(number).zfill(43)


def digest_of(key_authorization: str) -> str:
    digest = hashlib.sha256(os.fsencode(key_authorization)).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def below(name: Name, label: str) -> Name:
    return Name((label.encode(), *name.labels))


def ancestors(name: Name) -> Iterator[Name]:
    """Yield the name itself, then each parent, up to the top-level domain."""
    while len(name) > 1:
        yield name
        name = name.parent()


def show(name: Name) -> str:
    """Return a name as A-labels with no final dot. dnspython escapes control characters."""
    return name.to_text(omit_final_dot=True)
