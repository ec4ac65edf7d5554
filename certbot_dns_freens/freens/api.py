"""A client for the FreeNS API: list zones, list records, create a record and delete a record.

Requests that fail temporarily are retried with exponential backoff. Creating a record needs extra
care, because FreeNS might store the record even though the request fails. For example, if the POST
for _acme-challenge.app.example.com returns HTTP 502, the client lists the zone's records, and
repeats the POST only if the record is not there.
"""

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
# FreeNS may respond with any of these statuses if the record already exists.
DUPLICATE_STATUSES = (400, 409, 422)

T = TypeVar("T")
Progress = Callable[[str], None]


class Account:
    """Reads and changes the zones and records of a FreeNS account.

    An instance caches the list of zones and each zone's records, so use a new instance for each
    operation.

    A failed request is retried for as long as the user's settings allow. To give up sooner, pass
    `retry_seconds` to the constructor. To receive progress messages, pass a function as `progress`.
    """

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
        self._cache = Memo()
        self._last_success = 0.0
        self._has_retried = False
        self._rate_limit_statuses: set[int | None] = set()

    def with_empty_cache(self) -> Account:
        """Return a new Account with the same connections and deadline, and an empty cache."""
        return Account(self.http, self.deadline, self.progress, self._retry_seconds)

    def zones(self, names: Iterable[Name] = ()) -> dict[Name, Zone]:
        """Return the zones to work on, keyed by zone name.

        - If `names` is not empty, return the zones with those names.
        - If `names` is empty and the user has set `dns_freens_zone`, return only that zone.
        - In all other cases, return every zone of the FreeNS account.

        Raise FreensError if a requested zone is not in the account.
        """
        zones = self.all_zones()
        named = {}
        for name in names:
            if name not in zones:
                problem = (
                    f"{show(name)} is not a zone of your FreeNS account. {_describe_zones(zones)}."
                )
                remedy = "Specify a zone of the account, or omit the zone."
                raise FreensError(problem, remedy)
            named[name] = zones[name]
        only_zone = self.settings.zone
        if named or only_zone is None:
            return named or zones
        if only_zone not in zones:
            raise FreensError(
                f"The configured zone is not in your FreeNS account. {_describe_zones(zones)}.",
                f"Correct or remove {self.settings.option('zone')}.",
            )
        return {only_zone: zones[only_zone]}

    def all_zones(self) -> dict[Name, Zone]:
        """Return every zone in the account, ignoring the `zone` setting."""
        return self._cache.get("zones", lambda: self._retry(self._get_zones))

    def zone_for(self, name: Name) -> Zone | None:
        """Return the most specific zone that contains `name`, or None if no zone contains it."""
        zones = self.zones()
        for above in ancestors(name):
            if zone := zones.get(above):
                return zone
        return None

    def describe(self) -> str:
        """Describe the zones that were searched, for an error message.

        The text completes the sentence "NAME is not in ...". It usually starts with "any zone of
        your FreeNS account", and goes on to list the account's zones. It has no final period.
        """
        if self.settings.zone:
            option = self.settings.option("zone")
            return (
                f"the zone {show(self.settings.zone)}, which is the only zone that {option} allows"
            )
        return f"any zone of your FreeNS account. {_describe_zones(self.zones())}"

    def zone_records(self, zone: Zone) -> ZoneRecords:
        """Return the zone's records. They are fetched from the API once and then cached."""
        return self._cache.get(zone, lambda: self.fetch_zone_records(zone))

    def records_by_zone(self, zones: Iterable[Zone]) -> dict[Zone, ZoneRecords | FreensError]:
        """Fetch the records of several zones in parallel.

        The result maps each zone to its records, or to the error if that zone could not be read.
        """
        return run_each(self.deadline, self.zone_records, zones, MAX_CONNECTIONS)

    def fetch_zone_records(self, zone: Zone) -> ZoneRecords:
        """Fetch the zone's current records from the API, bypassing the cache."""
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
        """Create a DNS record, retrying after temporary failures.

        FreeNS might store the record even though the POST fails. To avoid duplicates, the zone's
        records are checked before the POST is repeated.

        There are two optional callbacks:

        - `before_sending` runs just before each POST. It can raise an error to prevent the POST.
        - `on_unanswered` runs when FreeNS does not answer a POST. FreeNS might still store that
          record later.
        """
        path = f"/domains/{entry.zone.id}/records"
        name = show(entry.name.relativize(entry.zone.name))
        body = {"name": name, "type": entry.type, "content": entry.content, "ttl": ttl}
        failure: Transient | None = None

        def attempt() -> None:
            nonlocal failure
            uncertain_failure = failure if failure and self._may_have_stored(failure) else None
            if uncertain_failure and self._get_records(entry.zone).find(entry):
                return
            try:
                self.http.request(self.deadline, "POST", path, body, before_sending)
            except Transient as error:
                failure = error
                if uncertain_failure and uncertain_failure.status == error.status:
                    self._rate_limit_statuses.add(error.status)
                if error.outcome_unknown:
                    on_unanswered(entry)
                raise

        try:
            self._retry(attempt)
        except ApiError as error:
            may_exist = error.status in DUPLICATE_STATUSES or isinstance(error, WebPage)
            if not (may_exist and self.fetch_zone_records(entry.zone).find(entry)):
                raise

    def delete(self, record: Record) -> None:
        """Delete a DNS record. It is not an error if the record has already been deleted."""
        path = f"/domains/{record.zone.id}/records/{record.id}"
        try:
            self._retry(lambda: self.http.request(self.deadline, "DELETE", path))
        except WebPage:
            if record in self.fetch_zone_records(record.zone).records:
                raise
        except ApiError as error:
            if error.status != 404:
                raise

    def _may_have_stored(self, failure: Transient) -> bool:
        """Return True if the failed POST might have created the DNS record anyway.

        Return False for a rate limit error, because a rate-limited request changes nothing.
        """
        # After True, the caller lists the zone's records. Under a strict rate limit, those extra
        # requests could use up the whole quota.
        # A rate limiter may respond with any HTTP status. If a POST fails twice with the same
        # status, and the record was not created in between, `create` adds that status to
        # `_rate_limit_statuses`. If that guess is wrong, the record is created twice, and clean-up
        # removes both copies.
        return (
            not isinstance(failure, RateLimited) and failure.status not in self._rate_limit_statuses
        )

    def _retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it succeeds or the retry timeout expires, and return its result.

        Only temporary errors are retried.

        The timeout restarts whenever a request in any thread succeeds. That success shows that the
        API works, and that this thread is only waiting for its share of the API's rate limit.
        """
        started = time.monotonic()
        backoff = FIRST_BACKOFF_SECONDS
        while True:
            try:
                result = attempt()
            except Transient as error:
                left = max(started, self._last_success) + self._retry_seconds - time.monotonic()
                self._raise_if_out_of_time(error, left)
                if not self._has_retried:
                    self._has_retried = True
                    problem = error.diagnosis.problem
                    self.progress(
                        f"{problem} Waiting and retrying for up to {self._retry_seconds} s"
                    )
                # Add jitter, so that requests that failed together are not retried together.
                pause = max(backoff, error.retry_after) * random.uniform(1, 1.25)
                self.deadline.sleep(min(pause, left))
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            else:
                self._last_success = time.monotonic()
                return result

    def _raise_if_out_of_time(self, error: Transient, seconds_left: float) -> None:
        """Raise RetriesExhausted if there is no time left for another retry.

        Also raise RetriesExhausted if the API's Retry-After header asks for too long a delay.
        """
        found = error.diagnosis
        if seconds_left <= 0:
            problem = found.problem
            if self._retry_seconds:
                problem += f" The time allowed for retries ({self._retry_seconds} s) has run out."
            raise RetriesExhausted(problem, found.remedy, error.status)
        if error.retry_after > min(seconds_left + 1, MAX_RETRY_AFTER_SECONDS):
            limit = min(self._retry_seconds, MAX_RETRY_AFTER_SECONDS)
            problem = (
                f"The FreeNS API asked this client to wait {error.retry_after:.0f} s before "
                f"retrying (Retry-After header). That would exceed the retry limit of {limit} s."
            )
            raise RetriesExhausted(problem, "Try again later.", error.status)

    def _get_zones(self) -> dict[Name, Zone]:
        zones = map(_parse_zone, self._get_list("/domains", "domains", {"name"}))
        return {zone.name: zone for zone in zones if zone}

    def _get_records(self, zone: Zone) -> ZoneRecords:
        path = f"/domains/{zone.id}/records"
        items = self._get_list(path, "records", {"name", "type", "content"})
        return ZoneRecords(filter(None, (_parse_record(zone, item) for item in items)))

    def _get_list(self, path: str, key: str, fields: set[str]) -> list[dict[str, Any]]:
        answer = self.http.get_json(self.deadline, path)
        with suppress(LookupError, TypeError):
            items = answer[key]
            if items is None:  # Some servers encode an empty list as null.
                return []
            if isinstance(items, list) and all(_is_valid_item(item, fields) for item in items):
                return items
        problem = f"The FreeNS API's response to GET {path} is not a JSON list of {key}."
        raise ApiError(problem, CHECK_URL)


def _describe_zones(zones: Iterable[Name]) -> str:
    names = sorted(map(show, zones))
    if not names:
        return "The account has no zones"
    if len(names) > 3:
        return f"The account has these zones: {', '.join(names[:3])} and {len(names) - 3} more"
    which = "this zone" if len(names) == 1 else "these zones"
    return f"The account has only {which}: {', '.join(names)}"


def _is_valid_item(item: Any, fields: set[str]) -> bool:
    # The id becomes part of a URL, so only an integer is accepted.
    return isinstance(item, dict) and _integer(item, "id") is not None and item.keys() >= fields


def _integer(item: dict[str, Any], field: str) -> int | None:
    value = item.get(field)
    return value if type(value) is int else None


def _parse_zone(item: dict[str, Any]) -> Zone | None:
    name = read_name(str(item["name"] or ""))
    if name is None or len(name) < 2:
        return None
    zone = Zone(item["id"], name, item.get("is_active") not in (False, 0))
    granted = item.get("relay_grants")
    subtrees = item.get("relay_subtrees")
    if granted is None and subtrees is None:
        return zone
    return replace(
        zone, granted=frozenset(_parse_names(granted)), subtrees=tuple(_parse_names(subtrees))
    )


def _parse_names(texts: Any) -> list[Name]:
    if not isinstance(texts, list):
        return []
    return list(filter(None, (read_name(str(text)) for text in texts)))


def _parse_record(zone: Zone, item: dict[str, Any]) -> Record | None:
    name = read_name(str(item["name"] or "@"), zone.name)
    if name is None:
        return None
    kind = str(item["type"]).upper()
    content = str(item["content"])
    if kind == "TXT" and len(content) > 1 and content[0] == content[-1] == '"':
        content = content[1:-1]
    if kind == "AAAA":  # Normalize, because an IPv6 address can be written in many ways.
        with suppress(ValueError):
            content = str(ipaddress.IPv6Address(content))
    ttl = _integer(item, "ttl") or 60
    return Record(zone, item["id"], name, kind, content, ttl, _integer(item, "priority"))
