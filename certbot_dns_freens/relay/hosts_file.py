"""The text of the hosts file. No message quotes a line of it, which may hold a secret."""

from __future__ import annotations

import base64
import configparser
import datetime
import fcntl
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..files import replacing
from ..freens.credentials import read_secret_file
from ..freens.errors import FreensError
from ..freens.names import challenge_name, parse_domain, parse_name
from ..freens.settings import exposure
from ..times import timestamp
from .grants import SECRET_BYTES, SUBTREE, Grant, parse_host

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 1024 * 1024
HEADER = "# The relay's hosts, kept by `freens-acme grant` and `revoke`. It holds secrets.\n"
TITLE = re.compile(r"[ \t]*\[(.+?)\]")
COMMENT = re.compile(r"[#;](?<!\S[#;]).*")
SETTINGS = [{"secret", "names"}, {"secret", "names", "old_secret", "old_secret_until"}]


class Damaged(FreensError):
    """The file can be read, but not understood."""


def read_sections(path: Path) -> list[str]:
    """What comes before the first host, and then the text of each."""
    text, exposed = read_secret_file(str(path), str(path), MAX_FILE_BYTES)
    if exposed:
        logger.warning("%s", exposure(str(path)))
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return re.split(r"^(?=[ \t]*\[.+\])", text, flags=re.MULTILINE)


def parse_sections(
    sections: Sequence[str], path: Path, known: Mapping[str, Grant] | None = None
) -> dict[str, Grant]:
    """Map each host's text to its grant. What is `known` already is not parsed again."""
    known = known or {}
    parser = configparser.ConfigParser(
        interpolation=None, comment_prefixes=(), default_section="\n"
    )
    _read(parser, sections[0], path, first_line=1)
    line = 1 + sections[0].count("\n")
    grants: dict[str, Grant] = {}
    hosts: set[str] = set()
    secrets: set[str] = set()
    for number, text in enumerate(sections[1:], start=1):
        try:
            host = known[text].host if text in known else _host_of(text)
        except FreensError as error:
            raise Damaged(f"{path}, section {number}: {error}") from None
        if host in hosts:
            raise _out_of_place(path, line, "repeats an earlier one")
        if text in known:
            grant = known[text]
        else:
            grant = _parse_grant(host, _read(parser, text, path, line), path)
        own_secrets = {grant.secret, grant.old_secret} - {""}
        if not secrets.isdisjoint(own_secrets):
            raise Damaged(f"{path}, {host}: An earlier host has the same secret.")
        grants[text] = grant
        hosts.add(host)
        secrets |= own_secrets
        line += text.count("\n")
    return grants


def read_grants(path: Path) -> dict[str, Grant]:
    return {grant.host: grant for grant in parse_sections(read_sections(path), path).values()}


class Edit:
    """The file, locked against other commands."""

    def __init__(self, path: Path) -> None:
        self._path = path
        sections = read_sections(path) if os.path.lexists(path) else [""]
        self._head = sections[0] if any(sections) else HEADER
        self._parsed = parse_sections(sections, path)
        self.grants = {grant.host: grant for grant in self._parsed.values()}

    @contextmanager
    def storing(self, host: str, grant: Grant | None) -> Iterator[None]:
        """Replace or remove one host, if the block succeeds. People's comments all stay."""
        own = _section(grant) if grant else ""
        parts = [self._head]
        for text, stored in self._parsed.items():
            if stored.host == host:
                comments = "".join(f"{comment}\n" for comment in COMMENT.findall(text))
                parts.append(f"{own}\n{comments}".lstrip())
            else:
                parts.append(text)
        text = "".join(parts).rstrip() + "\n"
        if host not in self.grants:
            text += f"\n{own}"
        if len(text.encode()) > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES // 1024} KiB"
            raise FreensError(f"{self._path} would be over the limit of {limit}.")
        with replacing(self._path, text):
            yield

    def store(self, host: str, grant: Grant | None) -> None:
        with self.storing(host, grant):
            pass


@contextmanager
def editing(path: Path) -> Iterator[Edit]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.resolve().parent, os.O_RDONLY)
    except OSError as error:
        raise FreensError(f"Cannot use {path.parent}: {error.strerror}.") from None
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # not the file, which is about to be replaced
        yield Edit(path)
    finally:
        os.close(folder)


def _section(grant: Grant) -> str:
    lines = [f"[{grant.host}]", f"secret = {grant.secret}"]
    if grant.old_secret in grant.secrets:
        lines.append(f"old_secret = {grant.old_secret}")
        lines.append(f"old_secret_until = {timestamp(grant.overlap_ends)}")
    lines += ["names =", *(f"    {name}" for name in grant.names)]
    return "\n".join(lines) + "\n"


def _host_of(text: str) -> str:
    title = TITLE.match(text)
    return parse_host(title[1].strip() if title else "")


def _read(
    parser: configparser.ConfigParser, text: str, path: Path, first_line: int
) -> dict[str, str]:
    """The settings of one section. The parser is used again, since making one is slow."""
    try:
        parser.read_string(COMMENT.sub("", text))
    except configparser.Error as error:
        line = first_line - 1 + (getattr(error, "lineno", None) or vars(error)["errors"][0][0])
        if isinstance(error, configparser.DuplicateOptionError):
            raise _out_of_place(path, line, "repeats an earlier one") from None
        raise _out_of_place(path, line, "is out of place") from None
    settings: dict[str, str] = {}
    for title in parser.sections():
        settings.update(parser.items(title, raw=True))
        parser.remove_section(title)
    return settings


def _out_of_place(path: Path, line: int, fault: str) -> Damaged:
    remedy = "Each host has a `[name]`, a secret and its names."
    return Damaged(f"{path}, line {line}, {fault}.", remedy)


def _parse_grant(host: str, settings: Mapping[str, str], path: Path) -> Grant:
    try:
        if set(settings) not in SETTINGS:
            raise FreensError(
                "It needs `secret = ` and `names = `, unindented. The only other lines are "
                "`old_secret = ` and `old_secret_until = `, which go together."
            )
        grant = _parse_names(host, _parse_secret(settings["secret"]), settings["names"])
        if "old_secret" not in settings:
            return grant
        old_secret = _parse_secret(settings["old_secret"])
        ends = _parse_time(settings["old_secret_until"])
        return replace(grant, old_secret=old_secret, overlap_ends=ends)
    except FreensError as error:
        raise Damaged(f"{path}, {host}: {error}") from None


def _parse_secret(text: str) -> str:
    secret = text.strip("\"'")
    is_base64 = re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", secret) and len(secret) % 4 == 0
    if not is_base64 or len(base64.b64decode(secret)) < SECRET_BYTES:
        raise FreensError(f"The secret must be {SECRET_BYTES} bytes or more, in base64.")
    return secret


def _parse_time(text: str) -> float:
    with suppress(ValueError):
        moment = datetime.datetime.fromisoformat(text.strip("\"'").replace("Z", "+00:00"))
        if moment.tzinfo:
            return moment.timestamp()
    raise FreensError("old_secret_until must be a time with its zone, like 2030-01-31T12:00:00Z.")


def _parse_names(host: str, secret: str, text: str) -> Grant:
    chains = []
    subtrees = []
    spaced = re.sub("[,\"']", " ", text)
    for number, item in enumerate(re.sub(r"\s*->\s*", "->", spaced).split(), start=1):
        domain, *targets = item.split("->")
        try:
            if item.startswith(SUBTREE):
                subtrees.append(parse_name(item.removeprefix(SUBTREE)))
            else:
                source = challenge_name(parse_domain(domain))
                chains.append((source, *map(parse_name, targets)))
        except FreensError:
            raise FreensError(f"Item {number} of names is not a domain name.") from None
    return Grant(host, secret, tuple(chains), tuple(subtrees))
