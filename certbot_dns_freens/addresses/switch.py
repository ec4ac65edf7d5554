"""Changing a name's addresses so that it is never without one.

Resolvers may remember a missing name for an hour. So the new addresses come first, the old go
only once every server shows the new, and a failure takes nothing back.
"""

from __future__ import annotations

import errno
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Callable

from dns.name import Name

from ..freens.api import Account
from ..freens.deadline import TICK_SECONDS
from ..freens.diagnosis.delegation import still_missing
from ..freens.diagnosis.wildcards import with_records
from ..freens.dns_facts import names_of
from ..freens.errors import Diagnosis, FreensError
from ..freens.names import digest_of, show
from ..freens.placement import Placer
from ..freens.polling import Lagging, Poll, Target
from ..freens.records import Entry, Record
from ..freens.writes import delete_records
from .plan import Plan

logger = logging.getLogger(__name__)

AGAIN = "Run the same command again to finish."
TURN_SECONDS = 900


@contextmanager
def taking_turns(account: Account, name: Name, kind: str) -> Iterator[None]:
    """Hold this machine's lock for the name's addresses.

    It is an abstract socket, which needs no folder that all users can write to, and which goes
    with its process.
    """
    subject = f"{show(name)} {kind}"
    with socket.socket(socket.AF_UNIX) as lock:

        def acquire() -> bool:
            try:
                lock.bind(f"\0freens-acme set {digest_of(subject)}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise FreensError(f"Cannot lock {subject}: {error.strerror}.") from None
                return False
            return True

        if not acquire():
            account.progress(f"Another command on this machine is changing {subject}. Waiting")
            deadline = time.monotonic() + TURN_SECONDS
            while not acquire():
                if time.monotonic() > deadline:
                    raise FreensError(f"It has not finished in {TURN_SECONDS} s.", AGAIN)
                account.deadline.sleep(TICK_SECONDS)
        yield


class Switch:
    """Applies a plan. `tell` hears of each change."""

    def __init__(self, placer: Placer, plan: Plan, ttl: int, tell: Callable[[str], None]) -> None:
        self._account = placer.account
        self._dns = placer.dns
        self._plan = plan
        self._ttl = ttl
        self._tell = tell

    def rehearse(self) -> None:
        for entry in self._plan.additions:
            self._tell(f"Would add {entry}, with a TTL of {self._ttl} s")
        for record in self._plan.old:
            self._tell(f"Would remove {record.entry}")
        for record in self._plan.duplicates:
            self._tell(f"Would remove a second copy of {record.entry}")

    def perform(self) -> None:
        try:
            if self._plan.wanted:
                self._set()
            else:
                self._unset()
        except FreensError as error:
            found = error.diagnosis
            raise FreensError.of(self._unfinished(found.sentences, found.records)) from None
        except KeyboardInterrupt:
            logger.error("%s", self._unfinished("The change may be unfinished."))
            raise

    def _unfinished(self, problem: str, records: Sequence[str] = ()) -> Diagnosis:
        """Say how to finish. Once the name exists, no later run can tell what `*` gave it."""
        if not self._plan.kept:
            return Diagnosis(problem, AGAIN, records)
        remedy = f"{AGAIN} Then run these, to keep what the wildcard gave:"
        return with_records(" ".join([problem, *records]), remedy, self._plan.kept)

    def _set(self) -> None:
        plan = self._plan
        self._create(plan.additions)
        if plan.old:
            self._await("the new address is still missing", plan.addresses)
        if plan.old or plan.duplicates:
            # FreeNS has no lock, and another machine may be switching this name too.
            now = self._look_again()
            if now.new:
                raise self._other_writer(f"removed {now.new[0].content}", now)
            self._refuse_additions(now)
            self._delete(now.old + now.duplicates)
            self._repair()
        self._await("the addresses still differ", plan.addresses, lambda other: True)

    def _unset(self) -> None:
        if old := self._plan.old:
            self._delete(old)
            gone = {record.content for record in old} - self._plan.from_a_wildcard()
            self._await("the old address is still", set(), lambda other: other in gone)

    def _repair(self) -> None:
        """Make the new addresses again, if another writer took them while the old ones went."""
        now = self._look_again()
        if now.new:
            lost = ", ".join(entry.content for entry in now.new)
            logger.warning("Another writer removed %s from %s just now.", lost, show(now.name))
            try:
                self._create(now.new)
            except FreensError as error:
                if now.present:
                    raise
                alarm = f"{show(now.name)} NOW HAS NO {now.kind} ADDRESS."
                problem = f"{alarm} Adding it again failed. {error.diagnosis.problem}"
                raise FreensError(problem, error.diagnosis.remedy) from None
        if now.old:
            raise self._other_writer(f"added {now.old[0].content}", now)

    def _look_again(self) -> Plan:
        return replace(self._plan, listing=self._account.fresh_listing(self._plan.zone))

    def _refuse_additions(self, now: Plan) -> None:
        known = {record.content for record in self._plan.old}
        for record in now.old:
            if record.content not in known:
                raise self._other_writer(f"added {record.content}", now)

    def _other_writer(self, deed: str, now: Plan) -> FreensError:
        addresses = ", ".join(record.content for record in now.present)
        state = f"It now has {addresses}." if addresses else f"IT NOW HAS NO {now.kind} ADDRESS."
        return FreensError(
            f"Another writer is changing {show(now.name)}, and has {deed}. {state}",
            "Nothing more was removed. Agree on which of you sets it.",
        )

    def _create(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._account.create(entry, self._ttl)
            self._tell(f"Added {entry}, with a TTL of {self._ttl} s")

    def _delete(self, records: list[Record]) -> None:
        def done(record: Record) -> None:
            if record.entry in self._plan.wanted:
                self._tell(f"Removed a second copy of {record.entry}")
            else:
                self._tell(f"Removed {record.entry}")

        for record, error in delete_records(self._account, records, done).items():
            problem = f"Cannot remove {record.entry}. {error.diagnosis.problem}"
            raise FreensError(problem, error.diagnosis.remedy)

    def _await(
        self,
        fault: str,
        wanted: set[str],
        is_unwanted: Callable[[str], bool] = lambda other: False,
    ) -> None:
        plan = self._plan
        limit = self._account.settings.propagation_timeout
        if not limit:
            return
        self._account.progress(f"Waiting up to {limit} s for {names_of(plan.servers)}")
        target = Target(
            plan.zone.name, plan.name, plan.kind, plan.servers, plan.route, wanted, is_unwanted
        )
        try:
            seconds = Poll(self._dns, [target], self._account.progress).run(limit)
        except Lagging as lagging:
            raise still_missing(fault, limit, lagging.servers, plan.zone, plan.route) from None
        if set(seconds.values()) == {None}:
            raise FreensError(
                "No name server could be asked, so the change is not confirmed.",
                "To go on unchecked, set FREENS_PROPAGATION_TIMEOUT=0.",
            )
