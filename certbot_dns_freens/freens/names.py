"""Helpers to parse and format domain names, server addresses and dns-01 challenge values."""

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
# CAs use IDNA 2008. dnspython's default, IDNA 2003, would turn ß into ss, which is a different
# name.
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
    """Parse any DNS name, or return None if it is invalid.

    A name without a final dot is relative to `origin`. "@" and the empty string mean `origin`
    itself.
    """
    try:
        # Simple names skip dnspython's parser, which is slow.
        if re.fullmatch(r"[a-z0-9_*-]+(\.[a-z0-9_-]+)*\.?", text):
            suffix = () if text.endswith(".") else origin.labels
            return Name([*text.encode().split(b"."), *suffix])
        return dns.name.from_text(text, origin, IDNA).canonicalize()
    # dnspython raises struct.error for an escape sequence above \255.
    except (dns.exception.DNSException, ValueError, struct.error):
        return None


def parse_name(text: str) -> Name:
    """Parse a domain name from user input. Raise FreensError if it is invalid or a wildcard."""
    name = read_name(text.strip())
    if name is None or len(name) < 2 or not all(map(PLAIN_LABEL.fullmatch, name.labels[:-1])):
        raise _invalid_name_error(text)
    return name


def _invalid_name_error(text: str) -> FreensError:
    problem = f'"{text[:100]}" is not a domain name.'
    return FreensError(problem, "Use a name such as dev.example.com.")


def parse_endpoint(text: str, default_port: int = 53) -> Endpoint:
    """Parse `host[:port]`. Raise ValueError if the port is invalid."""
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
    """Parse a domain name, such as example.com or *.example.com.

    The name is meant for a certificate, or for an A or AAAA record. Raise FreensError if the name
    is invalid, or if it would be too long with the `_acme-challenge` label added.
    """
    domain = parse_name_or_wildcard(text.strip())
    base = base_of(domain)
    if len(CHALLENGE_LABEL) + sum(len(label) + 1 for label in base.labels) >= MAX_NAME_BYTES:
        raise _invalid_name_error(f"{CHALLENGE_LABEL}.{base}")
    return domain


def base_of(domain: Name) -> Name:
    """Return the domain without its leading `*.`, if it has one."""
    return domain.parent() if domain.is_wild() else domain


def challenge_name(domain: Name) -> Name:
    """Return the name of the dns-01 TXT record for a domain.

    Both example.com and *.example.com give _acme-challenge.example.com.
    """
    return below(base_of(domain), CHALLENGE_LABEL)


def is_challenge_name(name: Name) -> bool:
    return name.labels[0] == CHALLENGE_LABEL.encode()


def is_digest(value: str) -> bool:
    """Return True if `value` looks like a dns-01 TXT value: SHA-256 in unpadded base64url."""
    return bool(re.fullmatch(r"[A-Za-z0-9_-]{43}", value))


def placeholder_digest(number: int) -> str:
    """Return a dummy dns-01 TXT value for dry runs. Each number gives a different value."""
    return str(number).zfill(43)


def digest_of(key_authorization: str) -> str:
    """Return the dns-01 TXT value for an ACME key authorization (RFC 8555, section 8.4)."""
    digest = hashlib.sha256(os.fsencode(key_authorization)).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def below(name: Name, label: str) -> Name:
    """Return `name` with `label` added in front: "www" and example.com give www.example.com."""
    return Name((label.encode(), *name.labels))


def ancestors(name: Name) -> Iterator[Name]:
    """Yield the name itself and then each parent domain, up to the top-level domain."""
    while len(name) > 1:
        yield name
        name = name.parent()


def show(name: Name) -> str:
    """Format a name for display: in ASCII (Punycode), without the final dot.

    The result is safe to print, because dnspython escapes control characters.
    """
    return name.to_text(omit_final_dot=True)
