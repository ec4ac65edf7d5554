"""The relay's connection to the FreeNS API and the DNS, with its caches and its health check."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Callable

from ..freens.api import Account
from ..freens.deadline import Deadline
from ..freens.dns_client import DnsClient
from ..freens.errors import ApiError, FreensError, KeyRejected
from ..freens.http import MAX_CONNECTIONS, HttpClient
from ..freens.records import Zone, ZoneRecords
from ..freens.settings import Settings
from ..freens.threads import KeyedLock, results, run_each

logger = logging.getLogger(__name__)

ZONES_SECONDS = 30  # How long the list of zones is cached.
DNS_SECONDS = 30  # How long DNS answers are cached. This is longer than any request takes.
# How long to cache the records of zones that a request does not write to.
ZONE_RECORDS_SECONDS = 30
HEALTHY_SECONDS = 30
UNHEALTHY_SECONDS = 5
CHECK_SECONDS = 5


class CoalescingClient(HttpClient):
    """An API client that merges identical GET requests from concurrent threads.

    If a hundred relay clients renew at the same time, FreeNS receives only a few requests.

    A request that has already been sent is never shared, because its response might miss a record
    that a thread has just added. Instead, all waiting threads share the next request.

    The list of zones rarely changes, so it is simply cached for 30 seconds.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # Maps each path to the time when the request was sent, and the response.
        self.answers: dict[str, tuple[float, Any]] = {}
        self._paths = KeyedLock()

    def get_json(
        self, deadline: Deadline, path: str, before_sending: Callable[[], None] = lambda: None
    ) -> Any:
        oldest = time.monotonic() - (ZONES_SECONDS if path == "/domains" else 0)
        with self._paths.hold(deadline, [path]):
            sent_at, answer = self.answers.get(path, (-math.inf, None))
            if sent_at < oldest:

                def note_time() -> None:
                    nonlocal sent_at
                    before_sending()
                    sent_at = time.monotonic()

                answer = super().get_json(deadline, path, note_time)
                self.answers[path] = sent_at, answer
            return answer


class Upstream:
    """The API client, DNS client and caches that all of the relay's requests share.

    This class also tracks whether the FreeNS API is working, for the `/healthz` endpoint.
    """

    def __init__(self, load: Callable[[], Settings]) -> None:
        self.http = CoalescingClient(load())
        self._load = load
        self._lock = threading.Lock()
        self._checked_at = -math.inf
        self._problem: str | None = None
        self._dns_lock = threading.Lock()
        self._dns_clients: list[DnsClient] = []
        self._dns_made_at = -math.inf
        self._zone_locks = KeyedLock()
        # Maps each zone to the expiry time of the cache entry, and the zone's records or the error.
        self._records_by_zone: dict[Zone, tuple[float, ZoneRecords | ApiError]] = {}

    def recent_records_by_zone(
        self, account: Account, zones: Iterable[Zone]
    ) -> dict[Zone, ZoneRecords | FreensError]:
        """Return each zone's DNS records, from a cache that might be up to 30 seconds old.

        If a zone's records cannot be fetched, the result holds the error for that zone.
        """
        records_of = partial(self._recent_zone_records, account)
        return run_each(account.deadline, records_of, zones, MAX_CONNECTIONS)

    def dns(self) -> DnsClient:
        """Return the DNS client that all requests share.

        Sharing its cache means that most lookups do not have to start at the root servers.
        """
        with self._dns_lock:
            if time.monotonic() - self._dns_made_at > DNS_SECONDS:
                self._dns_made_at = time.monotonic()
                self._dns_clients.append(DnsClient(self.http.settings, Deadline()))
                # Keep the previous client open, because a request may still be using it.
                if len(self._dns_clients) > 2:
                    self._dns_clients.pop(0).close()
            return self._dns_clients[-1]

    def problem(self) -> str | None:
        """Return a message if the relay cannot use the FreeNS API, or None if the API works.

        The result is cached, because anyone can trigger this check through `/healthz`.
        """
        with self._lock:
            lifetime = UNHEALTHY_SECONDS if self._problem else HEALTHY_SECONDS
            if time.monotonic() - self._checked_at > lifetime:
                self._check()
            return self._problem

    def subtree_problem(self) -> str | None:
        """Check that the relay can read every zone in the FreeNS account.

        Return an error message if a zone cannot be read, or None if all zones can be read.
        """
        # Before the relay serves a client with a `**.NAME` grant, it searches every zone for CNAME
        # records that point into that subtree. So one unreadable zone blocks all such clients.
        # Use the same cache as the authorization code, so that this check fails at the same time as
        # the clients' requests.
        account = Account(self.http, Deadline(CHECK_SECONDS), retry_seconds=1)
        try:
            results(self.recent_records_by_zone(account, account.all_zones().values()))
        except FreensError:
            return (
                "The relay cannot read the records of one of the FreeNS account's zones, so it "
                "refuses hosts that have a **.NAME grant. If FreeNS returned an error, the error "
                "is in the relay's log."
            )
        return None

    def note_failure(self, error: FreensError) -> None:
        """Clear the cached API responses after a request to FreeNS has failed.

        If the last health check passed, also discard its cached result. The next request for
        `/healthz` then tests the API again.

        If FreeNS rejected the API key, reload the credentials, because they might now contain a new
        key.
        """
        self.http.answers.clear()
        if not self._problem:
            self._checked_at = -math.inf
        if isinstance(error, KeyRejected):
            with suppress(FreensError):
                settings = self._load()
                if settings != self.http.settings:
                    logger.info("Reloaded the FreeNS credentials, because they have changed.")
                    self.http = CoalescingClient(settings)

    def _recent_zone_records(self, account: Account, zone: Zone) -> ZoneRecords:
        with self._zone_locks.hold(account.deadline, [zone]):
            now = time.monotonic()
            if zone not in self._records_by_zone or now > self._records_by_zone[zone][0]:
                try:
                    self._records_by_zone[zone] = (
                        now + ZONE_RECORDS_SECONDS,
                        account.fetch_zone_records(zone),
                    )
                # Cache the error too, because anyone can trigger this request through `/healthz`.
                except ApiError as error:
                    logger.error("%s", error)
                    self._records_by_zone[zone] = time.monotonic() + UNHEALTHY_SECONDS, error
            _, outcome = self._records_by_zone[zone]
        if isinstance(outcome, ApiError):
            raise outcome.with_traceback(None)
        return outcome

    def _check(self) -> None:
        problem = None
        self.http.answers.clear()
        try:
            Account(self.http, Deadline(CHECK_SECONDS), retry_seconds=1).all_zones()
        except FreensError as error:
            self.note_failure(error)
            problem = "The relay's requests to the FreeNS API are failing."
            if isinstance(error, KeyRejected):
                problem = "FreeNS rejected the relay's API key."
            if problem != self._problem:
                logger.error("%s", error)
        self._problem = problem
        self._checked_at = time.monotonic()
