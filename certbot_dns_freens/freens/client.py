"""The connections, the caches and the table of records being written, for any number of calls."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Callable

from .api.account import Account
from .api.http import SETTLE_SECONDS, HttpClient
from .api.writes import ROLL_BACK_SECONDS, Writes
from .context import Context, results
from .lookup.facts import Signing
from .lookup.poller import Target
from .lookup.wait import BLIND_SECONDS, SecondsByServer, Wait
from .lookup.walk import DnsClient
from .placement import PARALLEL_NAMES, Placement, Placer, cuts_on_the_way
from .settings import Settings


class Client:
    """It lives as long as its solver, command or relay. Each operation takes a `Context`."""

    def __init__(
        self, settings: Settings, progress: Callable[[str], None] = lambda line: None
    ) -> None:
        self.settings = settings
        self._progress = progress
        self._http = HttpClient(settings)
        self._dns = DnsClient(settings.resolvers)
        self._root = Context(progress, settings.retry_timeout)
        self._calls: set[Context] = set()
        self._call_ended = threading.Condition()

        account = Account(self._http, settings.zone)
        self.zones = account.zones
        self.try_key = account.try_key
        self.zone_for = account.zone_for
        self.describe_account = account.describe
        self.listing = account.listing
        self.listings = account.listings

        writes = Writes(self._http, account, settings.ttl)
        self.adding = writes.adding
        self.created = writes.created
        self.remove = writes.remove
        self.create = writes.create
        self.delete = writes.delete

        placer = Placer(account, self._dns, settings.nameservers)
        self.place = placer.place
        self.place_all = placer.place_all
        self.find = placer.find
        self.servers = placer.servers
        self.is_wildcard_made = placer.is_wildcard_made

        self.walk = self._dns.walk
        self.ask_zone = self._dns.ask_zone
        self.ask_server = self._dns.ask_server

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def call(self, cancel: threading.Event | None = None) -> Iterator[Context]:
        """The context for one call. Leaving it stops whatever the call has started."""
        with self._call_ended:
            ctx = self._root.child(cancel=cancel).phase()
            self._calls.add(ctx)
        try:
            with ctx:
                yield ctx
        finally:
            with self._call_ended:
                self._calls.discard(ctx)
                self._call_ended.notify_all()

    def close(self) -> None:
        """Cancel the calls in progress, and end all threads and connections. New calls work."""
        with self._call_ended:
            root = self._root
            self._root = Context(self._progress, self.settings.retry_timeout)
            root.cancel()
            cancelled = set(self._calls)
            # They still need the connections, to take their records back.
            self._call_ended.wait_for(
                lambda: self._calls.isdisjoint(cancelled), SETTLE_SECONDS + ROLL_BACK_SECONDS
            )
        root.join()
        self._http.close()

    def signings(self, ctx: Context, placements: Sequence[Placement]) -> list[Signing]:
        """The DNSSEC of each zone on the way to these."""
        cuts = cuts_on_the_way(placements)
        found = ctx.map(lambda cut: self._dns.signing(ctx, cut), cuts, PARALLEL_NAMES)
        return list(results(found).values())

    def wait(
        self,
        ctx: Context,
        targets: Sequence[Target],
        limit: float,
        blind_seconds: float = BLIND_SECONDS,
    ) -> SecondsByServer:
        return Wait(self._dns, targets).run(ctx, limit, blind_seconds)
