"""The secrets of the relay's clients, and the domain names that each client is allowed to use."""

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
    """The secret and the permissions of one relay client.

    The user can grant a whole subtree, such as `**.example.com`, or a single domain. The main
    fields are:

    - `subtrees`: the base domain of each subtree, such as example.com.
    - `chains`: one CNAME chain for each domain that was granted individually. A chain starts with
      the domain's `_acme-challenge` name, followed by any CNAME targets.
    - `old_secret`: the previous secret, after the user has run the `rotate` command.
    - `overlap_ends`: the Unix time when `old_secret` expires.
    """

    host: str
    secret: str = field(repr=False)
    chains: tuple[CnameChain, ...] = ()
    subtrees: tuple[Name, ...] = ()
    old_secret: str = field(default="", repr=False)
    overlap_ends: float = 0

    @property
    def secrets(self) -> list[str]:
        """Return the client's valid secrets.

        The current secret is always included. The previous secret is included until it expires.
        """
        if self.old_secret and time.time() < self.overlap_ends:
            return [self.secret, self.old_secret]
        return [self.secret]

    @property
    def names(self) -> list[str]:
        """Return the allowed domain names as text, such as ["example.org", "**.example.com"].

        The prefix `**.` means that all subdomains are allowed too. This is the format of the
        relay's hosts.ini.
        """
        return [*map(describe, self.chains), *(SUBTREE + show(base) for base in self.subtrees)]

    def covers(self, domain: Name) -> bool:
        """Return True if the client is allowed to use `domain` and all of its subdomains."""
        return any(domain.is_subdomain(base) for base in self.subtrees)

    def chains_for(self, name: Name) -> list[CnameChain]:
        """Search `self.chains` for the CNAME chains that start or end at `name`.

        Both ends are accepted, because some ACME software sends the `_acme-challenge` name to the
        relay, and other software sends that name's final CNAME target.
        """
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
    """Validate the name of a relay client, such as "web1", and return it in lower case.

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
    """Holds the secrets and allowed domain names of all the relay's clients.

    The data comes from one version of the file hosts.ini. A client can be looked up by name or by
    secret.
    """

    def __init__(self, by_host: dict[str, Grant]) -> None:
        self.by_host = by_host
        self.aliases = [chain for each in by_host.values() for chain in each.chains if chain[1:]]
        self._by_secret: dict[bytes, Grant] = {}
        for grant in by_host.values():
            for secret in filter(None, [grant.secret, grant.old_secret]):
                self._by_secret[_fingerprint(secret)] = grant

    def find_by_secret(self, secret: str) -> Grant | None:
        """Return the permissions of the relay client with this secret, or None if there is none.

        After a secret has been rotated, this method accepts the old secret as well as the new one.
        The caller must check that the old secret has not expired.
        """
        # The lookup uses a hash of the secret, so an attacker learns nothing by measuring its
        # duration.
        return self._by_secret.get(_fingerprint(secret))

    @cached_property
    def domains(self) -> set[Name]:
        domains = {chain[0].parent() for each in self.by_host.values() for chain in each.chains}
        return domains.union(*(each.subtrees for each in self.by_host.values()))

    @cached_property
    def names_and_parents(self) -> set[Name]:
        """Return the `_acme-challenge` names of all granted domains, and all their parent domains.

        For example, granting example.com adds _acme-challenge.example.com, example.com and com. If
        an `_acme-challenge` name is a CNAME, its targets and their parent domains are included too.

        The relay uses this set to decide whether to answer a client's SOA query.
        """
        names = [*map(challenge_name, self.domains), *itertools.chain(*self.aliases)]
        return {above for name in names for above in ancestors(name)}


def short_hash(secret: str) -> str:
    """Return a short hash to use as an ID for a secret.

    The hash is too short to help an attacker guess the secret.
    """
    return _fingerprint(secret)[:4].hex()


def _fingerprint(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
