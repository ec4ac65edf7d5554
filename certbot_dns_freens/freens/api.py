"""The four FreeNS endpoints, with retries: the zones, a zone's records, create and delete."""

from __future__ import annotations

import ipaddress
import math
import random
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable, TypeVar

from dns.name import Name

from .deadline import Deadline
from .errors import ApiError, FreensError, RateLimited, RetriesExhausted, Transient, WebPage
from .http import CHECK_URL, MAX_CONNECTIONS, MAX_RETRY_AFTER_SECONDS, HttpClient
from .names import ancestors, read_name, show
from .records import Entry, Record, Zone, ZoneRecords
from .threads import Memo, run_each

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8
DUPLICATE_STATUSES = (400, 409, 422)  # how FreeNS may refuse a record that is already there

T = TypeVar("T")
Progress = Callable[[str], None]


class Account:
    """The FreeNS account as one call sees it. The zones and each listing are fetched once."""

    def __init__(
        self,
        http: HttpClient,
        deadline: Deadline,
        progress: Progress = lambda line: None,
        retry_seconds: float = math.inf,
    ) -> None:
        self.http = http
        self.settings = http.settings
        self.deadline = deadline
        self.progress = progress
        self._retry_seconds = min(retry_seconds, self.settings.retry_timeout)
        self._fetched = Memo()
        self._last_success = 0.0
        self._has_retried = False
        self._limiter_statuses: set[int | None] = set()

    def afresh(self) -> Account:
        """Return a view that has fetched nothing yet."""
        return Account(self.http, self.deadline, self.progress, self._retry_seconds)

    def zones(self, names: Iterable[Name] = ()) -> dict[Name, Zone]:
        """Return the zones with these names, or else all that the zone setting allows."""
        zones = self.all_zones()
        named = {}
        for name in names:
            if name not in zones:
                problem = f"{show(name)} is not a zone of the FreeNS account, {_holding(zones)}."
                remedy = "Specify a zone of the account, or omit the zone to use all zones."
                raise FreensError(problem, remedy)
            named[name] = zones[name]
        only_zone = self.settings.zone
        if named or only_zone is None:
            return named or zones
        if only_zone not in zones:
            raise FreensError(
                f"The configured zone is not in the FreeNS account, {_holding(zones)}.",
                f"Correct or remove {self.settings.option('zone')}.",
            )
        return {only_zone: zones[only_zone]}

    def all_zones(self) -> dict[Name, Zone]:
        return self._fetched.get("zones", lambda: self._retry(self._get_zones))

    def zone_for(self, name: Name) -> Zone | None:
        """Return the most specific zone that holds the name."""
        zones = self.zones()
        for above in ancestors(name):
            if zone := zones.get(above):
                return zone
        return None

    def describe(self) -> str:
        if self.settings.zone:
            option = self.settings.option("zone")
            return f"the FreeNS account (limited to {show(self.settings.zone)} by {option})"
        return f"the FreeNS account, {_holding(self.zones())}"

    def listing(self, zone: Zone) -> ZoneRecords:
        """Return the zone's records as they were when this call first asked."""
        return self._fetched.get(zone, lambda: self.fresh_listing(zone))

    def listings(self, zones: Iterable[Zone]) -> dict[Zone, ZoneRecords | FreensError]:
        return run_each(self.deadline, self.listing, zones, MAX_CONNECTIONS)

    def fresh_listing(self, zone: Zone) -> ZoneRecords:
        try:
            return self._retry(lambda: self._get_records(zone))
        except ApiError as error:
            problem = f"Cannot list the records of {show(zone.name)}. {error.diagnosis.problem}"
            raise type(error)(problem, error.diagnosis.remedy, error.status) from None

    def create(
        self,
        entry: Entry,
        ttl: int,
        before_sending: Callable[[], None] = lambda: None,
        on_unanswered: Callable[[Entry], None] = lambda entry: None,
    ) -> None:
        """Create a record. A failed POST may have been stored, so list before sending it again.

        `on_unanswered` hears of a POST that FreeNS may still store at any later time.
        """
        path = f"/domains/{entry.zone.id}/records"
        name = show(entry.name.relativize(entry.zone.name))
        body = {"name": name, "type": entry.type, "content": entry.content, "ttl": ttl}
        failure: Transient | None = None

        def attempt() -> None:
            nonlocal failure
            doubt = failure if failure and self._may_have_stored(failure) else None
            if doubt and self._get_records(entry.zone).find(entry):
                return
            try:
                self.http.request(self.deadline, "POST", path, body, before_sending)
            except Transient as error:
                failure = error
                if doubt and doubt.status == error.status:
                    self._limiter_statuses.add(error.status)
                if error.outcome_unknown:
                    on_unanswered(entry)
                raise

        try:
            self._retry(attempt)
        except ApiError as error:
            is_doubtful = error.status in DUPLICATE_STATUSES or isinstance(error, WebPage)
            if not (is_doubtful and self.fresh_listing(entry.zone).find(entry)):
                raise

    def delete(self, record: Record) -> None:
        """Delete a record. One that is already gone is no error."""
        path = f"/domains/{record.zone.id}/records/{record.id}"
        try:
            self._retry(lambda: self.http.request(self.deadline, "DELETE", path))
        except WebPage:
            if record in self.fresh_listing(record.zone).records:
                raise
        except ApiError as error:
            if error.status != 404:
                raise

    def _may_have_stored(self, failure: Transient) -> bool:
        """Tell whether a failed create calls for a listing before it is sent again.

        A rate limiter may answer with any status, and the listing would then use up every turn.
        So a status is taken for one once it has stored nothing, and come again after the listing.
        At worst that stores a second copy, and clean-up removes every copy.
        """
        return not isinstance(failure, RateLimited) and failure.status not in self._limiter_statuses

    def _retry(self, attempt: Callable[[], T]) -> T:
        """Repeat an attempt until it works, or nothing has worked for the retry timeout.

        The success of any other request restarts the clock, so a rate limit only slows a run down.
        """
        started = time.monotonic()
        backoff = FIRST_BACKOFF_SECONDS
        while True:
            try:
                result = attempt()
            except Transient as error:
                left = max(started, self._last_success) + self._retry_seconds - time.monotonic()
                self._give_up_if_spent(error, left)
                if not self._has_retried:
                    self._has_retried = True
                    problem = error.diagnosis.problem
                    self.progress(
                        f"{problem} Waiting and retrying for up to {self._retry_seconds} s"
                    )
                # With jitter, so that those who failed together do not come back together.
                pause = max(backoff, error.retry_after) * random.uniform(1, 1.25)
                self.deadline.sleep(min(pause, left))
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            else:
                self._last_success = time.monotonic()
                return result

    def _give_up_if_spent(self, error: Transient, seconds_left: float) -> None:
        found = error.diagnosis
        if seconds_left <= 0:
            problem = f"{found.problem} Gave up after {self._retry_seconds} s of retries."
            raise RetriesExhausted(problem, found.remedy, error.status)
        if error.retry_after > min(seconds_left + 1, MAX_RETRY_AFTER_SECONDS):
            limit = min(self._retry_seconds, MAX_RETRY_AFTER_SECONDS)
            problem = (
                f"The FreeNS API asked this client to wait {error.retry_after:.0f} s before "
                f"retrying (Retry-After header). That would exceed the retry limit of {limit} s."
            )
            raise RetriesExhausted(problem, "Try again later.", error.status)

    def _get_zones(self) -> dict[Name, Zone]:
        zones = map(_zone, self._get_list("/domains", "domains", {"name"}))
        return {zone.name: zone for zone in zones if zone}

    def _get_records(self, zone: Zone) -> ZoneRecords:
        path = f"/domains/{zone.id}/records"
        items = self._get_list(path, "records", {"name", "type", "content"})
        return ZoneRecords(filter(None, (_record(zone, item) for item in items)))

    def _get_list(self, path: str, key: str, fields: set[str]) -> list[dict[str, Any]]:
        answer = self.http.get_json(self.deadline, path)
        with suppress(LookupError, TypeError):
            items = answer[key]
            if items is None:  # how some servers write an empty list
                return []
            if isinstance(items, list) and all(_is_item(item, fields) for item in items):
                return items
        problem = f"The FreeNS API's response to GET {path} is not a JSON list of {key}."
        raise ApiError(problem, CHECK_URL)


def _holding(zones: Iterable[Name]) -> str:
    names = sorted(map(show, zones))
    if not names:
        return "which holds no zones"
    if len(names) > 3:
        return f"which holds {', '.join(names[:3])} and {len(names) - 3} more"
    return f"which holds {', '.join(names)}"


def _is_item(item: Any, fields: set[str]) -> bool:
    # An id goes into a URL, so nothing but an integer will do.
    return isinstance(item, dict) and _integer(item, "id") is not None and item.keys() >= fields


def _integer(item: dict[str, Any], field: str) -> int | None:
    value = item.get(field)
    return value if type(value) is int else None


def _zone(item: dict[str, Any]) -> Zone | None:
    name = read_name(str(item["name"] or ""))
    if name is None or len(name) < 2:
        return None
    zone = Zone(item["id"], name, item.get("is_active") not in (False, 0))
    granted = item.get("relay_grants")
    subtrees = item.get("relay_subtrees")
    if granted is None and subtrees is None:
        return zone
    return replace(zone, granted=frozenset(_names(granted)), subtrees=tuple(_names(subtrees)))


def _names(texts: Any) -> list[Name]:
    if not isinstance(texts, list):
        return []
    return list(filter(None, (read_name(str(text)) for text in texts)))


def _record(zone: Zone, item: dict[str, Any]) -> Record | None:
    name = read_name(str(item["name"] or "@"), zone.name)
    if name is None:
        return None
    kind = str(item["type"]).upper()
    content = str(item["content"])
    if kind == "TXT" and len(content) > 1 and content[0] == content[-1] == '"':
        content = content[1:-1]
    if kind == "AAAA":  # one address has many spellings
        with suppress(ValueError):
            content = str(ipaddress.IPv6Address(content))
    ttl = _integer(item, "ttl") or 60
    return Record(zone, item["id"], name, kind, content, ttl, _integer(item, "priority"))
