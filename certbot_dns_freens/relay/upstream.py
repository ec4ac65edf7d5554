"""The relay's own link to FreeNS, and whether that works."""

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

ZONES_SECONDS = 30  # for which the list of zones is used again
DNS_SECONDS = 30  # and the answers of the DNS. It is longer than any request
LISTING_SECONDS = 30  # and the listings of zones that a request does not write to
HEALTHY_SECONDS = 30
UNHEALTHY_SECONDS = 5
CHECK_SECONDS = 5


class SharingClient(HttpClient):
    """Lets requests share a listing that was sent for after they asked, so none is out of date.

    A hundred hosts that renew at once then cost a few listings, and not hundreds.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.answers: dict[str, tuple[float, Any]] = {}  # by path, with the time of sending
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


class FreensLink:
    """The connections and the answers that all requests share, and the link's health."""

    def __init__(self, load: Callable[[], Settings]) -> None:
        self.http = SharingClient(load())
        self._load = load
        self._lock = threading.Lock()
        self._checked_at = -math.inf
        self._problem: str | None = None
        self._dns_lock = threading.Lock()
        self._dns_clients: list[DnsClient] = []
        self._dns_made_at = -math.inf
        self._zone_locks = KeyedLock()
        self._listings: dict[Zone, tuple[float, ZoneRecords | ApiError]] = {}  # with when each ends

    def recent_listings(
        self, account: Account, zones: Iterable[Zone]
    ) -> dict[Zone, ZoneRecords | FreensError]:
        """Return listings that may be 30 s old. They are only searched for aliases."""
        listing_of = partial(self._recent_listing, account)
        return run_each(account.deadline, listing_of, zones, MAX_CONNECTIONS)

    def dns(self) -> DnsClient:
        """Return the DNS client that requests share, so that each need not walk from the root."""
        with self._dns_lock:
            if time.monotonic() - self._dns_made_at > DNS_SECONDS:
                self._dns_made_at = time.monotonic()
                self._dns_clients.append(DnsClient(self.http.settings, Deadline()))
                if len(self._dns_clients) > 2:  # a request may still be using the one before
                    self._dns_clients.pop(0).close()
            return self._dns_clients[-1]

    def problem(self) -> str | None:
        """Return what is wrong with the link. Anyone may ask, so an answer is kept for a while."""
        with self._lock:
            lifetime = UNHEALTHY_SECONDS if self._problem else HEALTHY_SECONDS
            if time.monotonic() - self._checked_at > lifetime:
                self._check()
            return self._problem

    def subtree_problem(self) -> str | None:
        """Return why no subtree can be served, by the listings that a request would get."""
        account = Account(self.http, Deadline(CHECK_SECONDS), retry_seconds=1)
        try:
            results(self.recent_listings(account, account.all_zones().values()))
        except FreensError:
            return (
                "The relay cannot read the records of one of the FreeNS account's zones, so it "
                "refuses hosts that have a **.NAME grant. See the relay's log for details."
            )
        return None

    def note_failure(self, error: FreensError) -> None:
        """Drop the last good answer, and read the credentials again if the key was rejected."""
        self.http.answers.clear()
        if not self._problem:
            self._checked_at = -math.inf
        if isinstance(error, KeyRejected):
            with suppress(FreensError):
                settings = self._load()
                if settings != self.http.settings:
                    logger.info("Reloaded the FreeNS credentials, because they have changed.")
                    self.http = SharingClient(settings)

    def _recent_listing(self, account: Account, zone: Zone) -> ZoneRecords:
        with self._zone_locks.hold(account.deadline, [zone]):
            now = time.monotonic()
            if zone not in self._listings or now > self._listings[zone][0]:
                try:
                    self._listings[zone] = now + LISTING_SECONDS, account.fresh_listing(zone)
                except ApiError as error:  # kept too, since anyone may ask for the relay's health
                    logger.error("%s", error)
                    self._listings[zone] = time.monotonic() + UNHEALTHY_SECONDS, error
            _, outcome = self._listings[zone]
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
