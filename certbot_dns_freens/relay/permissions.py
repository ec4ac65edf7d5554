"""Grants: the secret of each host of the relay, and the domain names that the host may use."""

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

# An `_acme-challenge` name, followed by each CNAME target as it was when the domain was granted.
CnameChain = tuple[Name, ...]


@dataclass(frozen=True)
class Grant:
    """One host's secret, and the domain names that the host may get certificates for.

    `chains` has one entry for each individually granted domain. `subtrees` holds the domains that
    are granted with all of their subdomains, written as `**.NAME`. After a rotation, `old_secret`
    remains valid until the Unix time `overlap_ends`.
    """

    host: str
    secret: str = field(repr=False)
    chains: tuple[CnameChain, ...] = ()
    subtrees: tuple[Name, ...] = ()
    old_secret: str = field(default="", repr=False)
    overlap_ends: float = 0

    @property
    def secrets(self) -> list[str]:
        """Return the current secret, and the previous secret if it has not expired yet."""
        if self.old_secret and time.time() < self.overlap_ends:
            return [self.secret, self.old_secret]
        return [self.secret]

    @property
    def names(self) -> list[str]:
        """Return the granted domain names in the format that the hosts file uses."""
        return [*map(describe, self.chains), *(SUBTREE + show(base) for base in self.subtrees)]

    def covers(self, domain: Name) -> bool:
        """Return True if a `**.NAME` entry of this grant includes `domain` and its subdomains."""
        return any(domain.is_subdomain(base) for base in self.subtrees)

    def chains_for(self, name: Name) -> list[CnameChain]:
        """Return the granted CNAME chains that start or end at `name`."""
        return [chain for chain in self.chains if name in (chain[0], chain[-1])]

    def covers_challenge(self, name: Name) -> bool:
        is_plain = re.fullmatch(r"[a-z0-9_.-]+", show(name)) is not None
        return is_plain and is_challenge_name(name) and self.covers(name.parent())

    def may_write(self, name: Name) -> bool:
        return any(name == chain[-1] for chain in self.chains) or self.covers_challenge(name)


def describe(chain: CnameChain) -> str:
    return " -> ".join(map(show, (chain[0].parent(), *chain[1:])))


def new_secret() -> str:
    return base64.b64encode(os.urandom(SECRET_BYTES)).decode()


def parse_host(text: str) -> str:
    """Validate the name of a relay host, such as "web1", and return it in lower case.

    The name is also used as a TSIG key name, so it must be a valid DNS name.
    """
    host = text.lower().removesuffix(".")
    if not re.fullmatch(r"(?=.{1,200}$)([a-z0-9][a-z0-9_-]{0,62}\.)+", f"{host}.", re.ASCII):
        raise FreensError(
            "The host name is invalid. Use a name such as web1 or web1.example.com, with only "
            "letters, digits, hyphens, underscores and single dots."
        )
    return host


class Grants:
    """The grants of all hosts from one version of the hosts file, indexed by host and by secret."""

    def __init__(self, by_host: dict[str, Grant]) -> None:
        self.by_host = by_host
        self.aliases = [chain for each in by_host.values() for chain in each.chains if chain[1:]]
        self._by_secret: dict[bytes, Grant] = {}
        for grant in by_host.values():
            for secret in filter(None, [grant.secret, grant.old_secret]):
                self._by_secret[_fingerprint(secret)] = grant

    def find_by_secret(self, secret: str) -> Grant | None:
        """Return the grant that a secret belongs to, even if the secret has expired, or None.

        The lookup uses a hash of the secret, so its timing reveals nothing about the secret.
        """
        return self._by_secret.get(_fingerprint(secret))

    @cached_property
    def domains(self) -> set[Name]:
        domains = {chain[0].parent() for each in self.by_host.values() for chain in each.chains}
        return domains.union(*(each.subtrees for each in self.by_host.values()))

    @cached_property
    def names_and_parents(self) -> set[Name]:
        """Return all granted `_acme-challenge` names, their CNAME targets, and all parent names."""
        names = [*map(challenge_name, self.domains), *itertools.chain(*self.aliases)]
        return {above for name in names for above in ancestors(name)}


def short_hash(secret: str) -> str:
    """Return a short hash that identifies a secret, but is too short to help anyone guess it."""
    return _fingerprint(secret)[:4].hex()


def _fingerprint(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
