"""The relay's own link to FreeNS, and whether that works."""

from __future__ import annotations

import logging
import math
import threading
import time
from contextlib import suppress
from typing import Any, Callable

from ..freens.api import Account
from ..freens.deadline import Deadline
from ..freens.dns_client import DnsClient
from ..freens.errors import FreensError, KeyRejected
from ..freens.http import HttpClient
from ..freens.settings import Settings
from ..freens.threads import KeyedLock

logger = logging.getLogger(__name__)

ZONES_SECONDS = 30  # for which the list of zones is used again
DNS_SECONDS = 30  # and the answers of the DNS. It is longer than any request
HEALTHY_SECONDS = 30
UNHEALTHY_SECONDS = 5
CHECK_SECONDS = 5


class SharingClient(HttpClient):
    """Lets requests share a listing that was sent for after they asked, so none is out of date.

    A hundred hosts that renew at once then cost a few listings, and not hundreds.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.answers: dict[str, tuple[float, bytes]] = {}  # by path, with the time of sending
        self._paths = KeyedLock()

    def request(
        self,
        deadline: Deadline,
        method: str,
        path: str,
        body: dict[str, Any] | None = None,
        before_sending: Callable[[], None] = lambda: None,
    ) -> bytes:
        if method != "GET":
            return super().request(deadline, method, path, body, before_sending)
        oldest = time.monotonic() - (ZONES_SECONDS if path == "/domains" else 0)
        with self._paths.hold(deadline, [path]):
            sent_at, content = self.answers.get(path, (-math.inf, b""))
            if sent_at < oldest:

                def note_time() -> None:
                    nonlocal sent_at
                    sent_at = time.monotonic()

                content = super().request(deadline, method, path, before_sending=note_time)
                self.answers[path] = sent_at, content
            return content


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

    def note_failure(self, error: FreensError) -> None:
        """Drop the last good answer, and read the credentials again if the key was rejected."""
        self.http.answers.clear()
        if not self._problem:
            self._checked_at = -math.inf
        if isinstance(error, KeyRejected):
            with suppress(FreensError):
                settings = self._load()
                if settings != self.http.settings:
                    logger.info("Using the new credentials.")
                    self.http = SharingClient(settings)

    def _check(self) -> None:
        problem = None
        self.http.answers.clear()
        try:
            Account(self.http, Deadline(CHECK_SECONDS), retry_seconds=1).all_zones()
        except FreensError as error:
            self.note_failure(error)
            problem = "The FreeNS API does not answer the relay."
            if isinstance(error, KeyRejected):
                problem = "FreeNS rejects the relay's own key."
            if problem != self._problem:
                logger.error("%s", error)
        self._problem = problem
        self._checked_at = time.monotonic()
