"""The object graph, wired once, and shared by every thread that uses a solver."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable

from .lookup.authority import Authority
from .placement import Placer
from .run import Run
from .service.account import Account
from .service.api import Api
from .service.https import Https
from .service.ledger import ROLL_BACK_SECONDS, Ledger
from .service.writer import Writer
from .settings import Settings
from .threads import SETTLE_SECONDS, Threads


class Core:
    def __init__(self, settings: Settings, progress: Callable[[str], None]) -> None:
        self.settings = settings
        self.threads = Threads()
        self.https = Https(settings, self.threads)
        api = Api(self.https)
        self.account = Account(api, self.threads, settings.zone)
        self.writer = Writer(self.https, api, self.account, self.threads)
        self.ledger = Ledger(self.account, self.writer, self.threads, settings.ttl)
        self.authority = Authority(settings.resolvers, self.threads)
        self.placer = Placer(self.account, self.authority, self.threads, settings.nameservers)
        self._progress = progress
        self._ended = threading.Condition()
        self._runs: set[Run] = set()

    @contextmanager
    def running(self, cancel: threading.Event | None = None) -> Iterator[Run]:
        run = Run(self.settings.retry_timeout, self._progress, cancel)
        with self._ended:
            self._runs.add(run)
        try:
            yield run
        finally:
            run.stop()  # and with it whatever it had started in the background
            with self._ended:
                self._runs.discard(run)
                self._ended.notify_all()

    def close(self) -> None:
        with self._ended:
            for run in self._runs:
                run.stop()
            # They still need the connections, to take their records back.
            self._ended.wait_for(lambda: not self._runs, SETTLE_SECONDS + ROLL_BACK_SECONDS)
        self.https.close()
        self.threads.close()
