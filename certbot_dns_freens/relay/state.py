"""Read and write the relay's state file.

The file stores each client's recent activity, and the owner of each TXT record. The owner is the
client that created the record. The relay must know the owner, so that one client cannot delete
another client's records. FreeNS itself cannot store this information.
"""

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


class OwnedRecord(NamedTuple):
    """A TXT record that the relay has created, or is about to create, for a client.

    The field names are keys in the state file, so they must not be renamed.
    """

    host: str
    asked: Name  # The name in the host's request, which may have a CNAME record.
    name: Name  # The name that the CA queries after it has followed CNAME records.
    record_name: Name  # Where the record is stored: `name`, or the wildcard that matches `name`.
    value: str
    made_at: float
    is_confirmed: bool = False  # True once FreeNS is known to have stored the record.

    @property
    def key(self) -> tuple[Name, str]:
        return self.record_name, self.value

    @property
    def line(self) -> str:
        return record_line(self.record_name, "TXT", self.value)


@dataclass(frozen=True)
class Activity:
    """Describes a relay client's last challenge and last refused request.

    `freens-acme grants` shows this data. The field names are keys in the state file, so they must
    not be renamed.
    """

    known_since: float
    challenged_at: float | None = None
    refused_at: float | None = None
    refusal: str = ""
    secret_used: str = ""  # A short hash of the secret in the host's last accepted request.


class State:
    """The in-memory copy of the relay's state file, which all request threads share.

    Call `save()` to write the changes to disk.
    """

    def __init__(self, path: Path) -> None:
        self.lock = threading.RLock()
        self.error: str | None = None
        self._path = path
        self._saving = threading.Lock()
        self._has_changed = True
        owned_records, self.activity = _load(path)
        self._records = {owned.key: owned for owned in owned_records}

    def owned_records(self, host: str | None = None) -> list[OwnedRecord]:
        with self.lock:
            return [owned for owned in self._records.values() if host in (None, owned.host)]

    def find_record(self, record_name: Name, value: str) -> OwnedRecord | None:
        return self._records.get((record_name, value))

    def track(self, owned: OwnedRecord) -> None:
        """Add a TXT record to the relay's state, or update the record if it is already there.

        Once a record is marked as stored in FreeNS (`is_confirmed`), an update never removes that
        mark.
        """
        with self.lock:
            is_confirmed = owned.is_confirmed or self._records.get(owned.key, owned).is_confirmed
            self._records[owned.key] = owned._replace(is_confirmed=is_confirmed)
            self._has_changed = True

    def forget(self, owned: OwnedRecord) -> None:
        """Remove a TXT record from the relay's state, unless it has changed in the meantime.

        `owned` is the record as the caller last saw it. If another thread has updated the record
        since then, it is kept.
        """
        with self.lock:
            if self._records.get(owned.key) == owned:
                del self._records[owned.key]
                self._has_changed = True

    def note(self, host: str, **fields: Any) -> None:
        with self.lock:
            before = self.activity.get(host)
            self.activity[host] = replace(before or Activity(time.time()), **fields)
            self._has_changed |= self.activity[host] != before

    def set_hosts(self, hosts: Collection[str]) -> None:
        with self.lock:
            new = Activity(time.time())
            self.activity = {host: self.activity.get(host, new) for host in hosts}
            self._has_changed = True

    def save(self) -> bool:
        """Write the state file if anything has changed. Return False if the write failed."""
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
            owned_records = self.owned_records()
            hosts = {host: vars(activity) for host, activity in self.activity.items()}
        content = {
            "format": FORMAT,
            "records": [each._asdict() for each in owned_records],
            "hosts": hosts,
        }
        replace_file(self._path, json.dumps(content, default=show))


def default_path(hosts_file: Path) -> Path:
    return hosts_file.with_name(f"{hosts_file.name}.state")


def _load(path: Path) -> tuple[list[OwnedRecord], dict[str, Activity]]:
    with os_errors(f"read {path}"):
        if not path.exists():
            return [], {}
        with path.open("rb") as file:
            # Use the size of the open file, because a running relay may already have replaced the
            # file at this path.
            content = file.read(min(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES))
    try:
        stored = json.loads(content)
        if isinstance(stored, list):
            return [_from_format_2(*row) for row in stored], {}
        activity = {host: Activity(**fields) for host, fields in stored["hosts"].items()}
        return [_from_row(row) for row in stored["records"]], activity
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, FreensError):
        cause = "" if content.strip(b"\0") else NO_DATA
        remedy = (
            "Delete the file. Then run `freens-acme sweep --delete` to remove any challenge "
            "records that the relay left behind."
        )
        raise FreensError(f"The relay's state file {path} is damaged.{cause}", remedy) from None


def _from_row(row: dict[str, Any]) -> OwnedRecord:
    asked, name = parse_name(row["asked"]), parse_name(row["name"])
    record_name = parse_name_or_wildcard(row["record_name"])
    host, value, made_at = str(row["host"]), str(row["value"]), float(row["made_at"])
    return OwnedRecord(host, asked, name, record_name, value, made_at, bool(row["is_confirmed"]))


def _from_format_2(host: str, text: str, value: str) -> OwnedRecord:
    """Build an `OwnedRecord` from an entry in an old state file (format version 2).

    `host` is the relay client, `text` is the record's DNS name, and `value` is the TXT value.
    Version 2 has no timestamps, so the current time is used as the record's creation time.
    """
    name = parse_name(text)
    return OwnedRecord(str(host), name, name, name, str(value), time.time(), is_confirmed=True)
