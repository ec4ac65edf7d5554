"""What every protocol calls: it gives each request its turn and its time limit."""

from __future__ import annotations

import concurrent.futures
import time
from http import HTTPStatus
from typing import Callable, TypeVar

from dns.name import Name

from ..freens.client import Client
from ..freens.context import Context
from ..freens.errors import FreensError, printable
from ..freens.names import ancestors
from .caller import Caller
from .grants import hint_of
from .hosts import Hosts
from .refusals import STRANGER, Refusal, upstream_failure
from .request import HostRequest
from .state import State
from .turns import Turns
from .upstream import Upstream
from .writer import UNWRITABLE

# lego stops listening after 30 s. Work stops sooner, so that there is time to say why.
ANSWER_SECONDS = 24
WORK_SECONDS = 21
STATE_CHECK_SECONDS = 2

T = TypeVar("T")


class Relay:
    def __init__(self, upstream: Upstream, hosts: Hosts, state: State) -> None:
        self.hosts = hosts
        self.turns = Turns()
        self._upstream = upstream
        self._state = state

    def serve(self, caller: Caller, action: Callable[[HostRequest], T]) -> T:
        def work(ctx: Context, client: Client) -> T:
            return action(HostRequest(ctx, caller, client, self.hosts, self._state))

        self._state.note(caller.host, secret_used=hint_of(caller.secret))
        return self._in_time(caller.host, work)

    def refuse(self, error: Exception, host: str, peer: str) -> Refusal:
        """Log it, and keep it for `freens-acme grants`."""
        refusal = Refusal.of(error)
        refusal.log(host, peer)
        if refusal.status == HTTPStatus.BAD_GATEWAY:
            self._upstream.doubt()
        if host in self.hosts.grants.by_host:
            text = ": ".join(filter(None, [refusal.shown_name, refusal.reason]))
            self._state.note(host, refused_at=time.time(), refusal=printable(text))
        return refusal

    def troubles(self) -> list[str]:
        """Why it cannot serve its hosts, in words that a stranger may read."""
        troubles = [self.hosts.refresh(), self._upstream.trouble()]
        self._state.save(or_after=STATE_CHECK_SECONDS)
        if self._state.trouble:
            troubles.append(UNWRITABLE)
        return [trouble for trouble in troubles if trouble]

    def apex_of(self, name: Name) -> Name | None:
        """The zone that an RFC 2136 client should name, if some grant concerns it."""
        name = name.canonicalize()
        if not self.hosts.grants.granted_domain_above(name):  # it may have just been granted
            self.hosts.refresh()
        grants = self.hosts.grants
        if not any(len(above) > 2 and grants.leads_to_a_grant(above) for above in ancestors(name)):
            return None
        zone = self._in_time(STRANGER, lambda ctx, client: client.zone_for(ctx, name))
        if zone and grants.leads_to_a_grant(zone.name):
            return zone.name
        return grants.granted_domain_above(name)

    def _in_time(self, host: str, work: Callable[[Context, Client], T]) -> T:
        """The work has a thread of its own, so that its roll-back does not hold up the answer."""
        client = self._upstream.client

        def take_turn() -> T:
            with (
                client.call() as call,
                call.child(WORK_SECONDS) as ctx,
                self.turns.turn(ctx, host),
            ):
                return work(ctx, client)

        try:
            with self.turns.place_in_queue(host), client.call() as call:
                return call.spawn(take_turn).result(ANSWER_SECONDS)
        except concurrent.futures.TimeoutError:
            raise upstream_failure(FreensError(f"No answer in {ANSWER_SECONDS} s.")) from None
        except FreensError as error:
            raise upstream_failure(error) from None
