"""The relay's own link to FreeNS, and whether that works."""

from __future__ import annotations

import concurrent.futures
import logging
import math
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Callable

from ..freens.client import Client
from ..freens.context import Context
from ..freens.errors import Cancelled, FreensError, KeyRejected
from ..freens.settings import Settings

logger = logging.getLogger(__name__)

UNHEARD = "The FreeNS API has not answered the relay yet."
TRUST_SECONDS = 30
DOUBT_SECONDS = 5
PATIENCE_SECONDS = 2


class Upstream:
    def __init__(self, load: Callable[[], Settings]) -> None:
        self.client = Client(load())
        self._load = load
        self._ctx = Context()
        self._lock = threading.Lock()
        self._check: Future[None] | None = None
        self._checked_at = -math.inf
        self._trouble: str | None = UNHEARD

    def trouble(self) -> str | None:
        """Anyone may ask, so an answer is kept for a while. A slow one counts when it comes."""
        with self._lock:
            lifetime = DOUBT_SECONDS if self._trouble else TRUST_SECONDS
            is_stale = time.monotonic() - self._checked_at > lifetime
            if self._check is None or (is_stale and self._check.done()):
                self._check = self._ctx.spawn(self._find_out)
            check = self._check
        concurrent.futures.wait([check], PATIENCE_SECONDS)
        return self._trouble

    def doubt(self) -> None:
        """A host's call has failed, so the last good answer no longer counts."""
        if not self._trouble:
            self._checked_at = -math.inf

    def close(self) -> None:
        self.client.close()

    def _find_out(self) -> None:
        error = self._try_key()
        if isinstance(error, KeyRejected) and self._take_new_key():
            error = self._try_key()
        if isinstance(error, Cancelled):
            return
        trouble = None
        if isinstance(error, KeyRejected):
            trouble = "FreeNS rejects the relay's own key."
        elif error:
            trouble = "The FreeNS API does not answer the relay."
        if trouble and trouble != self._trouble:
            logger.error("%s", error)
        self._trouble = trouble
        self._checked_at = time.monotonic()

    def _try_key(self) -> FreensError | None:
        try:
            with self.client.call() as ctx:
                self.client.try_key(ctx.phase(retry_seconds=1))
        except FreensError as error:
            return error
        return None

    def _take_new_key(self) -> bool:
        with suppress(FreensError):
            settings = self._load()
            if settings != self.client.settings:
                logger.info("Using the new credentials.")
                rejected = self.client
                self.client = Client(settings)
                rejected.close()
                return True
        return False
