"""Read, reload and edit hosts.ini, the "hosts file", which lists the relay's clients.

The file has one section for each client machine, with its secret and the domain names that it is
allowed to get certificates for:

    [web1]
    secret = 44 characters of base64
    names =
        app.example.com
        example.org -> _acme-challenge.app.example.com
        **.preview.example.com

The line with `->` is for a domain whose `_acme-challenge` name is a CNAME. For that domain, the
machine can write TXT records only at the CNAME target that the line gives. `**.NAME` means NAME and
all of its subdomains.

Error messages never quote a line of the file, because the line might contain a secret.
"""

from __future__ import annotations

import base64
import configparser
import datetime
import fcntl
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Callable

from ..files import replace_file, stamp
from ..freens.errors import NEEDS_RELAY_ADMIN, FreensError, counted, os_errors
from ..freens.names import challenge_name, parse_domain, parse_name
from ..freens.settings import permissions_warning, read_file
from ..times import timestamp
from .permissions import SECRET_BYTES, SUBTREE, Grant, Grants, parse_host
from .refusals import Refusal

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 1024 * 1024
HEADER = "# Hosts that may use the relay, managed by `freens-acme grant`. Keep this file secret.\n"
SECTION_START = re.compile(r"^(?=\[.+\])", re.MULTILINE)
COMMENT = re.compile(r"[#;](?<!\S[#;]).*")
SETTINGS = [{"secret", "names"}, {"secret", "names", "old_secret", "old_secret_until"}]
UNREADABLE = "The relay cannot read its hosts file (the list of its clients)."
EMPTY = "The relay's hosts file (the list of its clients) is empty now."
INVALID = (
    "The relay's hosts file (the list of its clients) is invalid. See the relay's log for details."
)


class InvalidHostsFile(FreensError):
    """The relay's list of clients (hosts.ini) is readable, but its content is invalid."""


class HostsFile:
    """The list of the relay's clients, reloaded whenever the file hosts.ini changes.

    The list gives a secret and the allowed domain names for each client.

    If a new version of the file has errors, the relay keeps using the last valid list, with one
    exception. A client loses its access if its secret is missing from the new version. So the user
    can always revoke a client by deleting its secret.
    """

    def __init__(self, path: Path, *, had_hosts: bool) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._stamp: object = None
        self._problem: str | None = None
        self._had_hosts = had_hosts
        # The clients that are allowed to send requests now. If the file is invalid at start-up,
        # `read_grants` raises an error, so that the relay does not start.
        self.last_read = Grants(read_grants(path))
        # The clients in the last version of the file that had no errors. Records are cleaned up
        # according to this version, so that a mistake in the file does not delete any.
        self.last_valid: Grants | None = None
        self.refresh()

    def current(self) -> Grants:
        """Return the secret and the allowed domain names of every relay client.

        Raise `Refusal` if hosts.ini cannot be read, or if the file used to list clients but is now
        empty.
        """
        problem = self.refresh()
        if problem in (UNREADABLE, EMPTY):
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"{problem} {NEEDS_RELAY_ADMIN}")
        return self.last_read

    def refresh(self) -> str | None:
        """Reload the relay's list of clients (hosts.ini) if that file has changed.

        Return an error message if the file has a problem, or None if the file is valid.
        """
        with self._lock:
            now = stamp(self.path)
            if now != self._stamp or self._problem == UNREADABLE:
                self._problem = self._read()
                self._stamp = now
            return self._problem

    def _read(self) -> str | None:
        try:
            text = read_text(self.path)
        except FreensError as error:
            if self._problem != UNREADABLE:
                logger.error(
                    "%s The relay refuses all hosts until it can read the hosts file.", error
                )
            return UNREADABLE
        # An empty file means data loss, for example from a full disk. `revoke` never leaves the
        # file empty.
        if self._had_hosts and not text.strip("\0\n "):
            logger.error(
                "The hosts file %s is empty. The relay refuses all hosts until you restore it.",
                self.path,
            )
            return EMPTY
        try:
            grants = Grants(parse_grants(text, self.path))
        except InvalidHostsFile as error:
            logger.error(
                "%s Until you fix the file, the relay keeps using the last valid version. "
                "However, the relay stops accepting any secret that is no longer in the file.",
                error,
            )
            self.last_read = Grants(_grants_still_in(text, self.last_read))
            return INVALID
        if self.last_valid:
            logger.info(
                "Reloaded %s, which lists %s.", self.path, counted(len(grants.by_host), "host")
            )
        self.last_read = self.last_valid = grants
        self._had_hosts = bool(grants.by_host)
        return None


class HostsFileEditor:
    """Edits one client's section of the relay's hosts.ini.

    Create an editor with `editing()`, which holds a lock to prevent concurrent edits.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        text = read_text(path) if os.path.lexists(path) else ""
        self.grants = parse_grants(text, path)
        self._head, *sections = SECTION_START.split(text)
        self._sections = dict(zip(self.grants, sections))

    def existing(self, host: str, consequence: str) -> Grant:
        if host not in self.grants:
            raise FreensError(f"Host {host} is not listed in {self._path}.", consequence)
        return self.grants[host]

    def store(
        self, host: str, grant: Grant | None, before_replace: Callable[[], None] = lambda: None
    ) -> None:
        """Write a relay client's secret and allowed domain names (`grant`) to hosts.ini.

        `host` is the client's name. If `grant` is None, remove the client from the file. All
        comments in the file are kept.

        `before_replace` is called just before the new file replaces the old file. If that call
        raises an error, the old file stays unchanged.
        """
        sections = dict(self._sections)
        own = _section(grant) if grant else ""
        if host in sections:
            comments = "".join(f"{comment}\n" for comment in COMMENT.findall(sections[host]))
            sections[host] = f"{own}\n{comments}".lstrip()
        # Never write an empty file, because a running relay treats an empty file as data loss.
        text = (self._head + "".join(sections.values())).rstrip() or HEADER.rstrip()
        text += "\n" if host in sections else f"\n\n{own}"
        if len(text.encode()) > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES // 1024} KiB"
            raise FreensError(
                f"The hosts file {self._path} would exceed its size limit of {limit}, so nothing "
                "was changed.",
                "Revoke the hosts or names that you no longer need.",
            )
        replace_file(self._path, text, before_replace)


@contextmanager
def editing(path: Path) -> Iterator[HostsFileEditor]:
    with os_errors(f"create or open the directory {path.parent}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        directory = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        # Lock the directory, because the file itself is about to be replaced.
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield HostsFileEditor(path)
    finally:
        os.close(directory)


def read_grants(path: Path) -> dict[str, Grant]:
    return parse_grants(read_text(path), path)


def read_text(path: Path) -> str:
    text = read_file(path, limit=MAX_FILE_BYTES)
    if warning := permissions_warning(path):
        logger.warning("%s", warning)
    # configparser would read an indented `[host]` line as part of the previous host's names.
    return re.sub(r"(?m)^[^\S\n]+(?=\[)", "", text)


def parse_grants(text: str, path: Path) -> dict[str, Grant]:
    """Parse the text of the relay's list of clients, hosts.ini.

    Return a mapping from each client's name to its secret and allowed domain names, in the
    order of the file.
    """
    parser = configparser.ConfigParser(
        interpolation=None, comment_prefixes=(), default_section="\n"
    )
    try:
        parser.read_string(COMMENT.sub("", text))
    except configparser.Error as error:
        line = getattr(error, "lineno", None) or vars(error)["errors"][0][0]
        is_parsing = isinstance(error, configparser.ParsingError)
        fault = "has invalid syntax" if is_parsing else "repeats an earlier section or setting"
        remedy = (
            "Each host needs one `[HOST]` line, followed by one `secret = ` line and one "
            "`names = ` line."
        )
        if "\0" in text:
            remedy += " If the file is in UTF-16, save it as UTF-8."
        raise InvalidHostsFile(f"Line {line} of {path} {fault}.", remedy) from None
    grants: dict[str, Grant] = {}
    secrets: set[str] = set()
    for number, title in enumerate(parser.sections(), start=1):
        try:
            host = parse_host(title.strip())
        except FreensError as error:
            raise InvalidHostsFile(f"{path}, section {number}: {error}") from None
        if host in grants:
            raise InvalidHostsFile(
                f"Section {number} of {path} repeats the host name of an earlier section.",
                "Rename or delete one of the two sections.",
            )
        grant = grants[host] = _parse_grant(host, dict(parser.items(title, raw=True)), path)
        own_secrets = {grant.secret, grant.old_secret} - {""}
        if not secrets.isdisjoint(own_secrets):
            raise InvalidHostsFile(
                f"Host {host} in {path} has the same secret as another host in that file.",
                f"Delete the [{host}] section, and create the host again with `freens-acme grant`.",
            )
        secrets |= own_secrets
    return grants


def _grants_still_in(text: str, grants: Grants) -> dict[str, Grant]:
    """Choose which of the relay's clients keep their access while hosts.ini cannot be parsed.

    `text` is the content of the invalid file, and `grants` describes the clients that had access
    before. A client keeps its access if its secret still appears in `text`. The user can therefore
    revoke a secret by deleting it, even from an invalid file.
    """
    words = set(re.findall(r"[A-Za-z0-9+/]+={0,2}", COMMENT.sub("", text)))
    kept = {}
    for host, grant in grants.by_host.items():
        if grant.secret in words:
            kept[host] = grant if grant.old_secret in words else replace(grant, old_secret="")
    return kept


def _section(grant: Grant) -> str:
    lines = [f"[{grant.host}]", f"secret = {grant.secret}"]
    if grant.old_secret in grant.secrets:
        lines.append(f"old_secret = {grant.old_secret}")
        lines.append(f"old_secret_until = {timestamp(grant.overlap_ends)}")
    lines += ["names =", *(f"    {name}" for name in grant.names)]
    return "\n".join(lines) + "\n"


def _parse_grant(host: str, settings: Mapping[str, str], path: Path) -> Grant:
    try:
        if set(settings) not in SETTINGS:
            raise FreensError(
                "The section needs a `secret = ` line and a `names = ` line. Do not indent these "
                "lines. The only other settings allowed are `old_secret` and "
                "`old_secret_until`, which must be used together."
            )
        grant = _parse_names(host, _parse_secret(settings["secret"]), settings["names"])
        if "old_secret" not in settings:
            return grant
        old_secret = _parse_secret(settings["old_secret"])
        expires_at = _parse_time(settings["old_secret_until"])
        return replace(grant, old_secret=old_secret, overlap_ends=expires_at)
    except FreensError as error:
        raise InvalidHostsFile(f"{path}, section [{host}]: {error}") from None


def _parse_secret(text: str) -> str:
    secret = text.strip("\"'")
    is_base64 = re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", secret) and len(secret) % 4 == 0
    if not is_base64 or len(base64.b64decode(secret)) < SECRET_BYTES:
        raise FreensError(f"The secret must be at least {SECRET_BYTES} bytes, encoded in base64.")
    return secret


def _parse_time(text: str) -> float:
    with suppress(ValueError):
        moment = datetime.datetime.fromisoformat(text.strip("\"'").replace("Z", "+00:00"))
        if moment.tzinfo:
            return moment.timestamp()
    raise FreensError(
        "old_secret_until must be a date and time with a time zone, such as 2030-01-31T12:00:00Z."
    )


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
            raise FreensError(
                f"Item {number} of the `names` setting is not a valid domain name."
            ) from None
    return Grant(host, secret, tuple(chains), tuple(subtrees))
