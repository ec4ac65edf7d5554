"""What each host may do: its secrets, and the names that they are good for."""

from __future__ import annotations

import base64
import hashlib
import itertools
import os
import re
import time
from dataclasses import dataclass, field
from functools import cached_property

from dns.name import Name

from ..freens.errors import FreensError
from ..freens.names import ancestors, challenge_name, is_challenge_name, show

SECRET_BYTES = 32
SUBTREE = "**."

Chain = tuple[Name, ...]  # a challenge name, then each alias target as it was at the grant


@dataclass(frozen=True)
class Grant:
    host: str
    secret: str = field(repr=False)
    chains: tuple[Chain, ...] = ()
    subtrees: tuple[Name, ...] = ()
    old_secret: str = field(default="", repr=False)
    overlap_ends: float = 0

    @property
    def secrets(self) -> list[str]:
        """Return the secrets that work now."""
        if self.old_secret and time.time() < self.overlap_ends:
            return [self.secret, self.old_secret]
        return [self.secret]

    @property
    def names(self) -> list[str]:
        """Return the names as the hosts file has them."""
        return [*map(describe, self.chains), *(SUBTREE + show(base) for base in self.subtrees)]

    def covers(self, domain: Name) -> bool:
        """Tell whether a subtree holds a domain, and so everything below it."""
        return any(domain.is_subdomain(base) for base in self.subtrees)

    def chains_for(self, name: Name) -> list[Chain]:
        """Return the granted aliases that start or end at a name."""
        return [chain for chain in self.chains if name in (chain[0], chain[-1])]

    def covers_challenge(self, name: Name) -> bool:
        is_plain = re.fullmatch(r"[a-z0-9_.-]+", show(name)) is not None
        return is_plain and is_challenge_name(name) and self.covers(name.parent())

    def may_write(self, name: Name) -> bool:
        return any(name == chain[-1] for chain in self.chains) or self.covers_challenge(name)


def describe(chain: Chain) -> str:
    return " -> ".join(map(show, (chain[0].parent(), *chain[1:])))


def new_secret() -> str:
    return base64.b64encode(os.urandom(SECRET_BYTES)).decode()


def parse_host(text: str) -> str:
    """Parse a host's name. It also names a TSIG key, so it is spelled like a domain name."""
    host = text.lower().removesuffix(".")
    if not re.fullmatch(r"(?=.{1,200}$)([a-z0-9][a-z0-9_-]{0,62}\.)+", f"{host}.", re.ASCII):
        raise FreensError(
            "The host name is invalid. Use a name such as web1 or web1.example.com, with only "
            "letters, digits, hyphens, underscores and single dots."
        )
    return host


class Grants:
    """All grants at one moment."""

    def __init__(self, by_host: dict[str, Grant]) -> None:
        self.by_host = by_host
        self.aliases = [chain for each in by_host.values() for chain in each.chains if chain[1:]]
        self._by_secret: dict[bytes, Grant] = {}
        for grant in by_host.values():
            for secret in filter(None, [grant.secret, grant.old_secret]):
                self._by_secret[_fingerprint(secret)] = grant

    def holder_of(self, secret: str) -> Grant | None:
        """Find a secret's grant, even if it has ended. By hash, so the time tells nothing."""
        return self._by_secret.get(_fingerprint(secret))

    @cached_property
    def domains(self) -> set[Name]:
        domains = {chain[0].parent() for each in self.by_host.values() for chain in each.chains}
        return domains.union(*(each.subtrees for each in self.by_host.values()))

    @cached_property
    def names_on_the_way(self) -> set[Name]:
        """Return the granted challenge names, their aliases' targets, and all names above those."""
        names = [*map(challenge_name, self.domains), *itertools.chain(*self.aliases)]
        return {above for name in names for above in ancestors(name)}


def hint_of(secret: str) -> str:
    """Return enough to tell one secret from another, and too little to help guess it."""
    return _fingerprint(secret)[:4].hex()


def _fingerprint(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
