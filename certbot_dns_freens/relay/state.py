"""Which host made which record, which FreeNS cannot store, and what each host last did."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from dns.name import Name

from ..files import replace_file
from ..freens.errors import FreensError, os_errors
from ..freens.names import parse_name, parse_name_or_wildcard, show
from ..freens.records import record_line

logger = logging.getLogger(__name__)

FORMAT = 3
MAX_FILE_BYTES = 64 * 1024 * 1024
NO_DATA = " The file is empty or contains only NUL bytes, which can happen after a power failure."


class Claim(NamedTuple):
    host: str
    asked: Name  # as the host gave it, so it may be an alias
    name: Name  # where the CA ends up asking
    record_name: Name  # the same, or a wildcard
    value: str
    made_at: float
    is_confirmed: bool = False  # the host has been told that FreeNS has it

    @property
    def key(self) -> tuple[Name, str]:
        return self.record_name, self.value

    @property
    def line(self) -> str:
        return record_line(self.record_name, "TXT", self.value)


@dataclass(frozen=True)
class Activity:
    known_since: float
    challenged_at: float | None = None
    refused_at: float | None = None
    refusal: str = ""
    secret_used: str = ""  # the start of its hash


class State:
    """The claims and the activity, in memory. One write of `save` serves all who wait for it."""

    def __init__(self, path: Path) -> None:
        self.lock = threading.RLock()
        self.error: str | None = None
        self._path = path
        self._saving = threading.Lock()
        self._has_changed = True
        claims, self.activity = _load(path)
        self._claims = {claim.key: claim for claim in claims}

    def claims(self, host: str | None = None) -> list[Claim]:
        with self.lock:
            return [claim for claim in self._claims.values() if host in (None, claim.host)]

    def claim_on(self, record_name: Name, value: str) -> Claim | None:
        return self._claims.get((record_name, value))

    def claim(self, claim: Claim) -> None:
        """Add or renew a claim. It stays confirmed once it is."""
        with self.lock:
            is_confirmed = claim.is_confirmed or self._claims.get(claim.key, claim).is_confirmed
            self._claims[claim.key] = claim._replace(is_confirmed=is_confirmed)
            self._has_changed = True

    def release(self, claim: Claim) -> None:
        """Drop a claim, unless it has been renewed in the meantime."""
        with self.lock:
            if self._claims.get(claim.key) == claim:
                del self._claims[claim.key]
                self._has_changed = True

    def note(self, host: str, **facts: Any) -> None:
        with self.lock:
            before = self.activity.get(host)
            self.activity[host] = replace(before or Activity(time.time()), **facts)
            self._has_changed |= self.activity[host] != before

    def know_only(self, hosts: Collection[str]) -> None:
        with self.lock:
            new = Activity(time.time())
            self.activity = {host: self.activity.get(host, new) for host in hosts}
            self._has_changed = True

    def save(self) -> bool:
        """Store any changes, and return whether that worked."""
        with self._saving:
            try:
                if self._has_changed or self.error:
                    self.write()
            except FreensError as error:
                if not self.error:
                    logger.error(
                        "%s The relay will not add records until it can write this state file.",
                        error,
                    )
                self.error = str(error)
                return False
            self.error = None
            return True

    def write(self) -> None:
        with self.lock:
            self._has_changed = False
            claims = self.claims()
            hosts = {host: vars(activity) for host, activity in self.activity.items()}
        content = {"format": FORMAT, "records": [each._asdict() for each in claims], "hosts": hosts}
        replace_file(self._path, json.dumps(content, default=show))


def default_path(hosts_file: Path) -> Path:
    return hosts_file.with_name(f"{hosts_file.name}.state")


def _load(path: Path) -> tuple[list[Claim], dict[str, Activity]]:
    with os_errors(f"read {path}"):
        if not path.exists():
            return [], {}
        with path.open("rb") as file:
            # The open file's own size: a running relay may have replaced it since.
            content = file.read(min(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES))
    try:
        stored = json.loads(content)
        if isinstance(stored, list):
            return [_from_format_2(*row) for row in stored], {}
        activity = {host: Activity(**facts) for host, facts in stored["hosts"].items()}
        return [_from_row(row) for row in stored["records"]], activity
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, FreensError):
        cause = "" if content.strip(b"\0") else NO_DATA
        remedy = (
            "Delete the file. Then run `freens-acme sweep --delete` to remove any challenge "
            "records that the relay left behind."
        )
        raise FreensError(f"The relay's state file {path} is damaged.{cause}", remedy) from None


def _from_row(row: dict[str, Any]) -> Claim:
    asked, name = parse_name(row["asked"]), parse_name(row["name"])
    record_name = parse_name_or_wildcard(row["record_name"])
    host, value, made_at = str(row["host"]), str(row["value"]), float(row["made_at"])
    return Claim(host, asked, name, record_name, value, made_at, bool(row["is_confirmed"]))


def _from_format_2(host: str, text: str, value: str) -> Claim:
    """Read a row of format 2. It has no times, so the record gets a whole lifetime from now."""
    name = parse_name(text)
    return Claim(str(host), name, name, name, str(value), time.time(), is_confirmed=True)
