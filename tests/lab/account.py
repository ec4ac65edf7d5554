"""The zones and records of the fake FreeNS account, and their propagation to two name servers.

Each name server serves the records as they were some time ago. For example, after
`account.lag["b"] = 2`, a record that is created through the API appears on b.freens.ru two seconds
later. With a lag of `NEVER`, it does not appear until the test calls `catch_up`.
"""

import itertools
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

import dns.exception
import dns.name

IDNA = dns.name.IDNA_2008_Practical
NEVER = 1e9
LONG_AGO = -2 * NEVER


@dataclass
class Record:
    id: int
    name: str
    type: str
    content: str
    ttl: int = 60
    created: float = LONG_AGO
    deleted: float = float("inf")

    def zone_file_line(self, origin):
        target = "@" if self.content == "@" else f"{self.content.rstrip('.')}."
        data = {"TXT": f'"{self.content}"', "CNAME": target}
        owner = dns.name.from_text(self.name or "@", origin)
        return f"{owner} {self.ttl} {self.type} {data.get(self.type, self.content)}"


@dataclass
class Zone:
    id: int
    name: str
    listed: bool = True  # False if the zone belongs to another FreeNS account
    served: bool = True
    active: bool = True
    history: list = field(default_factory=list)

    def records(self, at=NEVER):
        return [record for record in self.history if record.created <= at < record.deleted]


class Account:
    def __init__(self, servers):
        self.lock = threading.RLock()
        self._written = threading.Condition(self.lock)
        self.zones = {}
        self.lag = dict.fromkeys(servers, 0)
        self._servers = servers
        self._due = {label: [] for label in servers}
        self._publishing = {label: threading.Lock() for label in servers}
        self._ids = itertools.count(100)
        for label in servers:
            threading.Thread(target=self._follow, args=[label], daemon=True).start()

    def reset(self):
        with self.lock:
            self.zones.clear()
            for label in self._servers:
                self.lag[label] = 0
                self._due[label].clear()

    def add_zone(self, name, *records, **traits):
        """Add a zone with records such as "www A 192.0.2.1". Call `publish` to serve them."""
        with self.lock:
            self.zones[name] = Zone(next(self._ids), name, **traits)
        self.add(name, *records)

    def add(self, zone, *records):
        with self.lock:
            self.zones[zone].history += [
                Record(next(self._ids), *record.split(" ", 2)) for record in records
            ]

    def create(self, zone, **fields):
        zone.history.append(Record(next(self._ids), **fields, created=self._changed()))

    def delete(self, record):
        record.deleted = self._changed()

    def contents(self, kind=None):
        with self.lock:
            return sorted(
                f"{zone.name}: {record.name} {record.type} {record.content}"
                for zone in self.zones.values()
                for record in zone.records()
                if kind in (None, record.type)
            )

    def txt(self):
        return self.contents("TXT")

    def catch_up(self):
        """Make both name servers serve the current records now, whatever their lag."""
        with self.lock:
            for zone in self.zones.values():
                zone.history = [replace(record, created=LONG_AGO) for record in zone.records()]
        self.publish()

    def publish(self, *labels):
        for label in labels or self._servers:
            with self._publishing[label]:
                with self.lock:
                    zones = dict(self._zone_files(time.monotonic() - self.lag[label]))
                self._servers[label].serve(zones)

    def _zone_files(self, moment):
        for zone in self.zones.values():
            with suppress(dns.exception.DNSException):  # Some tests add zones with invalid names.
                origin = dns.name.from_text(zone.name, idna_codec=IDNA).canonicalize()
                lines = [record.zone_file_line(origin) for record in zone.records(moment)]
                if zone.served:
                    yield origin.to_text(), ["@ NS a.freens.ru.", "@ NS b.freens.ru.", *lines]

    def _changed(self):
        now = time.monotonic()
        with self.lock:
            for label, due in self._due.items():
                if self.lag[label] != NEVER:
                    due.append(now + self.lag[label])
                    self._written.notify_all()
        return now

    def _follow(self, label):
        while True:
            with self.lock:
                due = self._due[label]
                self._written.wait(min([60, *(moment - time.monotonic() for moment in due)]))
                now = time.monotonic()
                is_due = any(moment <= now for moment in due)
                due[:] = [moment for moment in due if moment > now]
            if is_due:
                self.publish(label)
