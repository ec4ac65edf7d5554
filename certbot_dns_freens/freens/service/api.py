"""The four FreeNS endpoints. Asks the DNS nothing."""

from __future__ import annotations

import concurrent.futures
import json
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Callable, NamedTuple, TypeVar

from dns.name import Name

from ..errors import FreensError
from ..names import read_name, show
from ..settings import Settings
from ..threads import spawn
from .https import CHECK_URL, ApiError, Https

MAX_PARALLEL_CALLS = 4
SETTLE_SECONDS = 5

T = TypeVar("T")


class Zone(NamedTuple):
    id: int
    name: Name
    active: bool


class Record(NamedTuple):
    zone: Zone
    id: int
    name: Name
    type: str
    content: str


class Txt(NamedTuple):
    """A TXT record that should exist, or should not."""

    zone: Zone
    name: Name
    value: str


class Api:
    def __init__(self, settings: Settings) -> None:
        self._ttl = settings.ttl
        self._https = Https(settings)

    def close(self) -> None:
        self._https.close()

    def zones(self) -> list[Zone]:
        return [
            Zone(item["id"], name, item.get("is_active") not in (False, 0))
            for item in self._list("/domains", "domains", "name")
            if (name := read_name(str(item["name"] or ""))) and len(name) > 1
        ]

    def records(self, zone: Zone) -> list[Record]:
        records = []
        for item in self._list(f"/domains/{zone.id}/records", "records", "name", "type", "content"):
            kind, content = str(item["type"]).upper(), str(item["content"])
            if kind == "TXT" and len(content) > 1 and content[0] == content[-1] == '"':
                content = content[1:-1]
            if name := read_name(str(item["name"] or "@"), zone.name):
                records.append(Record(zone, item["id"], name, kind, content))
        return records

    def create(self, records: Collection[Txt]) -> None:
        """Create them all, or raise the first failure."""
        for failure in _each(self._create, records, stop_on_failure=True).values():
            raise failure

    def delete(self, records: Collection[Record]) -> dict[Record, FreensError]:
        """Try every record, and return the failures."""
        return _each(self._delete, records, stop_on_failure=False)

    def _create(self, txt: Txt, stop: threading.Event) -> None:
        def is_there() -> bool:
            wanted = (txt.name, "TXT", txt.value)
            return any((r.name, r.type, r.content) == wanted for r in self.records(txt.zone))

        path, name = f"/domains/{txt.zone.id}/records", show(txt.name.relativize(txt.zone.name))
        body = {"name": name, "type": "TXT", "content": txt.value, "ttl": self._ttl}
        try:
            self._https.call("POST", path, body, stop=stop, took_effect=is_there)
        except ApiError as error:
            # Another host may have just made the same record, and FreeNS may refuse a twin.
            if error.status not in (400, 409, 422) or not is_there():
                raise

    def _delete(self, record: Record, stop: threading.Event) -> None:
        try:
            self._https.call("DELETE", f"/domains/{record.zone.id}/records/{record.id}", stop=stop)
        except ApiError as error:
            if error.status != 404:
                raise

    def _list(self, path: str, key: str, *fields: str) -> list[dict[str, Any]]:
        content = self._https.call("GET", path)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            items = json.loads(content)[key]
            if items is None:  # how some servers write an empty list
                return []
            # An id goes into a URL, so nothing but an integer will do.
            if isinstance(items, list) and all(
                type(item["id"]) is int and item.keys() >= set(fields) for item in items
            ):
                return items
        raise FreensError(f"The answer to GET {path} is not a JSON list of {key}.", CHECK_URL)


def _each(
    action: Callable[[T, threading.Event], None], items: Collection[T], *, stop_on_failure: bool
) -> dict[T, FreensError]:
    queue = deque(items)
    failures: dict[T, FreensError] = {}
    stop = threading.Event()

    def work() -> None:
        while not stop.is_set():
            try:
                item = queue.popleft()
            except IndexError:
                return
            try:
                action(item, stop)
            except FreensError as error:
                failures[item] = error
                if stop_on_failure:
                    stop.set()

    workers = []
    try:
        for _ in range(min(MAX_PARALLEL_CALLS, len(items))):
            workers.append(spawn(work))
        for worker in workers:
            worker.result()
    finally:
        # After a signal, let calls in flight land, or clean-up's listing would miss them.
        stop.set()
        concurrent.futures.wait(workers, SETTLE_SECONDS)
    return failures
