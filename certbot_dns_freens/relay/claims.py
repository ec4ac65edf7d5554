"""Which host made which record. FreeNS cannot store that, and a restart must not lose it."""

from __future__ import annotations

import json
import threading
from collections.abc import Collection
from pathlib import Path

from dns.name import Name

from ..files import replacing
from ..freens.credentials import read_secret_file
from ..freens.errors import FreensError
from ..freens.names import parse_name, show

MAX_FILE_BYTES = 64 * 1024 * 1024

Pair = tuple[Name, str]


class Claims:
    def __init__(self, path: Path, hosts: Collection[str]) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._owners: dict[Pair, str] = {}
        text = (
            read_secret_file(str(path), str(path), MAX_FILE_BYTES).text if path.exists() else "[]"
        )
        try:
            rows = [(host, parse_name(name), value) for host, name, value in json.loads(text)]
            owners = {(name, value): host for host, name, value in rows if host in hosts}
        except (ValueError, TypeError, AttributeError, FreensError):
            remedy = "Delete it, and run `freens-acme sweep --delete` for the records that it knew."
            raise FreensError(f"{path} is damaged.", remedy) from None
        try:
            self._save(owners)
        except FreensError as error:
            raise FreensError(
                str(error), "Name a file that the relay can write with --state."
            ) from None

    def owner(self, pair: Pair) -> str | None:
        return self._owners.get(pair)

    def of(self, host: str) -> list[Pair]:
        return [pair for pair, owner in self._owners.items() if owner == host]

    def claim(self, host: str, pairs: Collection[Pair]) -> None:
        """A pair stays with whoever had it first."""
        with self._lock:
            if any(pair not in self._owners for pair in pairs):
                self._save({**dict.fromkeys(pairs, host), **self._owners})

    def release(self, pairs: Collection[Pair]) -> None:
        with self._lock:
            if any(pair in self._owners for pair in pairs):
                self._save({pair: host for pair, host in self._owners.items() if pair not in pairs})

    def _save(self, owners: dict[Pair, str]) -> None:
        rows = [(host, show(name), value) for (name, value), host in owners.items()]
        with replacing(self._path, json.dumps(rows)):
            pass
        self._owners = owners  # replaced whole, so readers need no lock
