"""The hosts file: each host's secret, and the names that it is good for."""

from __future__ import annotations

import base64
import configparser
import fcntl
import hmac
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from dns.name import Name

from ..files import replacing, stamp
from ..freens.credentials import read_secret_file
from ..freens.errors import FreensError
from ..freens.names import ancestors, challenge_name, parse_domain, parse_name, show
from ..freens.settings import exposure

logger = logging.getLogger(__name__)

SECRET_BYTES = 32
MAX_FILE_BYTES = 4 * 1024 * 1024
HEADER = "# The relay's hosts, kept by `freens-acme grant` and `revoke`. It holds secrets.\n"

Chain = tuple[Name, ...]  # a challenge name, then each alias target as it was at the grant


@dataclass(frozen=True)
class Grant:
    host: str
    secret: str = field(repr=False)
    chains: tuple[Chain, ...]

    def section(self) -> str:
        names = "".join(f"    {describe(chain)}\n" for chain in self.chains)
        return f"[{self.host}]\nsecret = {self.secret}\nnames =\n{names}"


def describe(chain: Chain) -> str:
    return " -> ".join(map(show, (chain[0].parent(), *chain[1:])))


def new_secret() -> str:
    return base64.b64encode(os.urandom(SECRET_BYTES)).decode()


def parse_host(text: str) -> str:
    """It is also a user's name and a TSIG key's, so it is spelled like a domain name."""
    host = text.lower().removesuffix(".")
    if not re.fullmatch(r"(?=.{1,200}$)([a-z0-9][a-z0-9_-]{0,62}\.)+", f"{host}.", re.ASCII):
        raise FreensError("A host's name may hold only letters, digits, -, _ and single dots.")
    return host


def read_hosts(path: Path) -> str:
    text, exposed = read_secret_file(str(path), str(path), MAX_FILE_BYTES)
    if exposed:
        logger.warning("%s", exposure(str(path)))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_hosts(text: str, path: Path) -> dict[str, Grant]:
    """No message quotes a line, which may hold a secret."""
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), default_section="\n"
    )
    try:
        parser.read_string(text)
    except configparser.Error as error:
        line = getattr(error, "lineno", None) or vars(error)["errors"][0][0]
        repeats = (configparser.DuplicateSectionError, configparser.DuplicateOptionError)
        fault = "repeats an earlier one" if isinstance(error, repeats) else "is out of place"
        raise FreensError(
            f"{path}, line {line}, {fault}.", "Each host has a `[name]`, a secret and its names."
        ) from None
    grants: dict[str, Grant] = {}
    secrets = set()
    for number, title in enumerate(parser.sections(), start=1):
        where = f"section {number}"
        try:
            where = host = parse_host(title.strip())
            grant = _parse_grant(host, parser[title])
            if host in grants or grant.secret in secrets:
                raise FreensError("An earlier host has the same name, or the same secret.")
        except FreensError as error:
            raise FreensError(f"{path}, {where}: {error}") from None
        grants[host] = grant
        secrets.add(grant.secret)
    return grants


def _parse_grant(host: str, section: Mapping[str, str]) -> Grant:
    if set(section) != {"secret", "names"}:
        raise FreensError("It needs `secret = ` and `names = `, unindented, and nothing else.")
    secret = section["secret"].strip("\"'")
    is_base64 = re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", secret) and len(secret) % 4 == 0
    if not is_base64 or len(base64.b64decode(secret)) < SECRET_BYTES:
        raise FreensError(f"The secret must be {SECRET_BYTES} bytes or more, in base64.")
    chains = []
    for item in re.sub(r"\s*->\s*", "->", re.sub("[,\"']", " ", section["names"])).split():
        domain, *targets = item.split("->")
        try:
            chains.append((challenge_name(parse_domain(domain)), *map(parse_name, targets)))
        except FreensError:
            raise FreensError(f"Item {len(chains) + 1} of names is not a domain name.") from None
    return Grant(host, secret, tuple(chains))


@contextmanager
def changing(path: Path, host: str, grant: Grant | None) -> Iterator[dict[str, Grant]]:
    """Replace or remove one host, if the block succeeds. Yields the grants as they were."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.resolve().parent, os.O_RDONLY)
    except OSError as error:
        raise FreensError(f"Cannot use {path.parent}: {error.strerror}.") from None
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # not the file, which is about to be replaced
        text = (read_hosts(path) if os.path.lexists(path) else "") or HEADER
        before = parse_hosts(text, path)
        # Line by line, since configparser would drop people's comments.
        kept, is_ours = [], False
        for line in text.split("\n"):
            if title := re.match(r"\s*\[(.+?)\]", line):
                is_ours = title[1].strip().lower().removesuffix(".") == host
            if not is_ours or line.lstrip().startswith(("#", ";")):
                kept.append(line)
        text = "\n".join(kept).rstrip() + "\n" + (f"\n{grant.section()}" if grant else "")
        if len(text.encode()) > MAX_FILE_BYTES:
            raise FreensError(f"{path} would be over the limit of {MAX_FILE_BYTES // 1024} KiB.")
        with replacing(path, text):
            yield before
    finally:
        os.close(folder)


class Roster:
    """The grants at one moment."""

    def __init__(self, grants: dict[str, Grant]) -> None:
        self.grants = grants
        chains = [chain for grant in grants.values() for chain in grant.chains]
        self.domains = {chain[0].parent() for chain in chains}
        self.ancestry = {above for chain in chains for name in chain for above in ancestors(name)}

    def holder_of(self, secret: bytes) -> Grant | None:
        """Compares with every secret, each in constant time."""
        found = [g for g in self.grants.values() if hmac.compare_digest(g.secret.encode(), secret)]
        return found[0] if found else None


class Hosts:
    """The hosts file as a running relay sees it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._stamp = stamp(path)
        self._roster = Roster(parse_hosts(read_hosts(path), path))

    def current(self) -> Roster:
        with self._lock:
            if (now := stamp(self._path)) != self._stamp:
                self._stamp, text = now, ""
                try:
                    text = read_hosts(self._path)
                    grants = parse_hosts(text, self._path)
                    logger.info("Read %s again: %d hosts", self._path, len(grants))
                except FreensError as error:
                    # Renewals go on, but a slip of the editor must not undo a revocation.
                    live = re.sub(r"[#;].*", "", text)
                    grants = {h: g for h, g in self._roster.grants.items() if g.secret in live}
                    logger.error("%s Only the hosts that are still in it keep their grants.", error)
                self._roster = Roster(grants)
            return self._roster
