"""Changing a name's addresses so that it is never without one.

Resolvers may remember a missing name for an hour. So the new addresses come first, the old go
only once every server shows the new, and a failure takes nothing back.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Callable

from dns.name import Name

from .diagnosis.dead_ends import undelegated
from .diagnosis.delegation import judge_route, still_missing
from .diagnosis.wildcards import hidden_hosts, shadow
from .errors import FreensError
from .lookup.facts import names_of
from .lookup.propagation import Behind, Target, Wait
from .names import base_of, show
from .service.account import Listing
from .service.api import Entry, Record, Zone
from .service.writer import Fate
from .session import Session

logger = logging.getLogger(__name__)

AGAIN = "Run the same command again to finish."


class Switch:
    """With no addresses, it removes those that the name has. `tell` hears of each change."""

    def __init__(
        self,
        session: Session,
        name: Name,
        kind: str,
        addresses: Sequence[str],
        ttl: int | None,
        tell: Callable[[str], None],
    ) -> None:
        self._session, self._core, self._run = session, session.core, session.run
        self._name, self._kind, self._tell = name, kind, tell
        self._ttl = ttl or self._core.settings.ttl
        self._zone = self._find_zone()
        self._servers, self._route = self._core.placer.reach(self._zone, self._run)
        self._listing = session.listing(self._zone)
        self._wanted = [Entry(self._zone, name, kind, text) for text in dict.fromkeys(addresses)]
        present = self._listing.at(name, kind)
        self._new = [entry for entry in self._wanted if not self._listing.find(entry)]
        self._old = [record for record in present if record.entry not in self._wanted]
        self._refuse_what_cannot_work()
        self._warn([record for record in present if record not in self._old] if ttl else [])

    def rehearse(self) -> None:
        for entry in self._new:
            self._tell(f"Would add {entry}, with a TTL of {self._ttl} s")
        for record in self._old:
            self._tell(f"Would remove {record.entry}")
        self._sum_up()

    def perform(self) -> None:
        wanted = {entry.content for entry in self._wanted}
        try:
            self._create(self._new)
            if wanted and self._old:
                self._await("the new address is still missing", wanted)
                # Someone else may be switching this name too.
                self._run.refresh()
                if self._core.writer.missing(self._wanted, self._run):
                    raise FreensError(
                        "FreeNS no longer lists the new address, so the old one stays."
                    )
            self._delete()
            if wanted:
                if self._old:
                    self._run.refresh()
                    self._create(self._core.writer.missing(self._wanted, self._run))
                self._await("the addresses still differ", wanted, lambda other: True)
            elif self._old:
                gone = {record.content for record in self._old} - self._from_a_wildcard()
                self._await("the old address is still", set(), gone.__contains__)
        except FreensError as error:
            found = error.diagnosis
            raise FreensError(
                f"{found.problem} {found.remedy}".strip(), AGAIN, found.records
            ) from None
        except KeyboardInterrupt:
            logger.error("The change may be unfinished. %s", AGAIN)
            raise
        self._sum_up()

    def _find_zone(self) -> Zone:
        if zone := self._session.zone_for(self._name):
            return zone
        account = self._core.account.describe(self._run)
        raise FreensError(f"{show(self._name)} is in no zone of {account}.", "Give the full name.")

    def _refuse_what_cannot_work(self) -> None:
        name = show(self._name)
        if self._zone.granted is not None:
            raise FreensError("A relay changes no addresses.", "Use the account's own key.")
        for alias in self._listing.at(self._name, "CNAME"):
            remedy = "Set the addresses of its target, or first delete the CNAME in FreeNS."
            raise FreensError(f"{name} has a CNAME: `{alias.entry}`.", remedy)
        for record in self._listing.handover(self._name):
            problem = f"{name} is delegated away from the account by `{record.entry}`."
            raise FreensError(problem, "Change it where that zone is kept.")

    def _warn(self, kept: Sequence[Record]) -> None:
        if self._route and self._route.is_elsewhere:  # filling a zone comes before delegating it
            logger.warning("%s", undelegated(self._zone, self._route).problem)
        elif self._route and self._route.is_doubtful:
            logger.warning("%s", judge_route(self._route).diagnosis.problem)
        if self._new and (
            hiding := hidden_hosts(self._listing, self._zone.name, self._name, self._kind)
        ):
            logger.warning("%s", hiding)
        for record in (record for record in kept if record.ttl != self._ttl):
            logger.warning(
                "%s keeps its TTL of %d s: FreeNS cannot edit a record.", record.entry, record.ttl
            )

    def _create(self, entries: list[Entry]) -> None:
        def note(entry: Entry, fate: Fate) -> None:
            if fate is Fate.STORED:
                self._tell(f"Added {entry}, with a TTL of {self._ttl} s")

        self._core.writer.create(entries, self._ttl, self._run, note)

    def _delete(self) -> None:
        with self._core.running() as run:  # the wait may have outlasted the first budget
            failures = self._core.writer.delete(
                self._old, run, lambda r: self._tell(f"Removed {r.entry}")
            )
        for record, error in failures.items():
            raise FreensError(f"Cannot remove {record.entry}. {error}")

    def _await(
        self, fault: str, wanted: set[str], unwanted: Callable[[str], bool] = lambda other: False
    ) -> None:
        if not (limit := self._core.settings.propagation_timeout):
            return
        self._run.progress(f"Waiting up to {limit} s for {names_of(self._servers)}")
        wary = bool(self._route and self._route.walk.blind)
        target = Target(
            self._zone.name, self._name, self._kind, self._servers, wanted, unwanted, wary
        )
        wait = Wait(self._core.authority, self._core.threads, [target], self._run)
        try:
            seconds = wait.run(limit, blind_seconds=0)
        except Behind as behind:
            raise still_missing(fault, limit, behind.servers, self._zone, self._route) from None
        if set(seconds.values()) == {None}:
            raise FreensError(
                "No name server could be asked, so the change is not confirmed.",
                "To go on unchecked, set FREENS_PROPAGATION_TIMEOUT=0.",
            )

    def _from_a_wildcard(self) -> set[str]:
        """What the servers will show at the name once its addresses are gone."""
        rest = Listing([record for record in self._listing.records if record not in self._old])
        _, served = shadow(rest, self._zone.name, self._name)
        return {record.content for record in served if record.type == self._kind}

    def _sum_up(self) -> None:
        subject = f"{show(self._name)} {self._kind}"
        if not (self._new or self._old):
            addresses = ", ".join(entry.content for entry in self._wanted) or "unset"
            self._tell(f"Nothing to change: {subject} is already {addresses}.")
        if not self._old:
            return
        ttl = max(record.ttl for record in self._listing.at(self._name, self._kind))
        self._tell(f"Caches may keep the old address for up to {ttl} s after the change.")
        if self._name.is_wild():
            left = {record.content for record in self._old}
            if stragglers := [
                record
                for record in self._listing.records
                if record.type == self._kind and record.content in left
                if record.name != self._name and record.name.is_subdomain(base_of(self._name))
            ]:
                lines = "".join(f"\n  {record.entry}" for record in stragglers)
                self._tell(f"These names do not follow *, and still have the old address:{lines}")
