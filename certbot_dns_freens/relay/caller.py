"""Who is asking, and whether they still are."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Callable

from dns.name import Name

from .grants import Grant
from .hosts import Hosts
from .refusals import Refusal

# Some clients close their sending side and then wait, which looks the same as hanging up.
HANG_UP_AFTER_SECONDS = 1


@dataclass(frozen=True)
class Caller:
    """A host whose secret has been checked."""

    host: str
    secret: str = field(repr=False)
    peer: str
    has_hung_up: Callable[[], bool] = lambda: False
    arrived_at: float = field(default_factory=time.monotonic)

    def grant(self, hosts: Hosts) -> Grant:
        """As it is now, which may not be as it was when the request came."""
        grant = hosts.named(self.host)
        if grant is None or self.secret not in grant.secrets:
            raise Refusal(HTTPStatus.UNAUTHORIZED, "The secret has just been revoked.")
        return grant


class Withdrawal(threading.Event):
    """Cancels a context once its records are no longer wanted, or no longer allowed.

    It looks whenever it is asked, so it is up to date just before each create.
    """

    def __init__(self, caller: Caller, grant: Grant, hosts: Hosts) -> None:
        super().__init__()
        self.names: list[Name] = []  # where the records are to go
        self.refusal: Refusal | None = None
        self._caller = caller
        self._subtrees = grant.subtrees
        self._hosts = hosts

    def is_set(self) -> bool:
        try:
            self._check()
        except Refusal as refusal:
            self.refusal = self.refusal or refusal
        return self.refusal is not None

    def _check(self) -> None:
        caller = self._caller
        waited = time.monotonic() - caller.arrived_at
        if waited > HANG_UP_AFTER_SECONDS and caller.has_hung_up():
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The client hung up, so nothing was added.")
        grant = caller.grant(self._hosts)
        for name in self.names:
            if not grant.may_write(name):
                raise Refusal(HTTPStatus.FORBIDDEN, "That name has just been revoked.", name)
            # The host may have kept the name, but its value may be bound for the wildcard.
            if any(name.is_subdomain(base) and not grant.covers(base) for base in self._subtrees):
                raise Refusal(HTTPStatus.FORBIDDEN, "Its subtree has just been revoked.", name)
