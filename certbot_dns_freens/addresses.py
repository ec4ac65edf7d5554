"""What `set` and `unset` do: change a name's addresses so that it is never without one.

Resolvers may remember a missing name for an hour. So the new addresses come first, the old go
only once every server shows the new, and a failure takes nothing back.
"""

from __future__ import annotations

import errno
import ipaddress
import logging
import shlex
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Callable

from dns.name import Name

from .freens.api import Account
from .freens.diagnosis.dead_ends import undelegated
from .freens.diagnosis.delegation import check_route, still_missing
from .freens.diagnosis.wildcards import with_records
from .freens.dns_client import DnsClient
from .freens.dns_facts import Route, Server, names_of
from .freens.errors import Diagnosis, FreensError
from .freens.names import base_of, below, digest_of, show
from .freens.polling import Lagging, Poll, Target
from .freens.records import ADDRESS_TYPES, Entry, Record, Zone, ZoneRecords
from .freens.wildcards import Hiding, find_hiding, names_created_by
from .freens.writes import delete_records

logger = logging.getLogger(__name__)

AGAIN = "Run the same command again to finish."
TURN_SECONDS = 900


@dataclass(frozen=True)
class Plan:
    zone: Zone
    name: Name
    kind: str
    wanted: list[Entry]  # none, for `unset`
    servers: tuple[Server, ...]
    route: Route | None
    listing: ZoneRecords
    hiding: Hiding | None  # what the new records take from a wildcard
    kept: list[Record]  # addresses that a wildcard gave the names that now come into existence

    @property
    def addresses(self) -> set[str]:
        return {entry.content for entry in self.wanted}

    @property
    def present(self) -> list[Record]:
        return self.listing.at(self.name, self.kind)

    @property
    def other_type(self) -> list[Record]:
        return self.listing.at(self.name, "AAAA" if self.kind == "A" else "A")

    @property
    def new(self) -> list[Entry]:
        return [entry for entry in self.wanted if not self.listing.find(entry)]

    @property
    def additions(self) -> list[Entry]:
        """Return what is to be created, in the order that loses least if it stops halfway.

        A name's first record takes it from the wildcard, so what the wildcard gave comes first.
        """
        served = {record.type for record in self.hiding.records} if self.hiding else set()
        entries = [record.entry for record in self.kept] + self.new
        return sorted(entries, key=lambda e: (len(e.name), e.type not in served, e.type))

    @property
    def old(self) -> list[Record]:
        return [record for record in self.present if record.entry not in self.wanted]

    @property
    def duplicates(self) -> list[Record]:
        """Return the second copies. The lowest id stays, so two writers delete the same ones."""
        duplicates = []
        for entry in self.wanted:
            copies = sorted(self.listing.find(entry), key=lambda record: record.id)
            duplicates += copies[1:]
        return duplicates

    def from_a_wildcard(self) -> set[str]:
        """Return what the servers will show at the name once its addresses are gone."""
        old = set(self.old)
        rest = ZoneRecords(record for record in self.listing.records if record not in old)
        created = names_created_by(rest, self.zone.name, self.name)
        served = rest.at(below(created[0].parent(), "*")) if created else []
        return {record.content for record in served if record.type == self.kind}


def make_plan(
    account: Account, dns: DnsClient, name: Name, kind: str, addresses: Sequence[str]
) -> Plan:
    zone = account.zone_for(name)
    if zone is None:
        problem = f"{show(name)} is in no zone of {account.describe()}."
        raise FreensError(problem, "Give the full name.")
    if zone.granted is not None:
        raise FreensError("A relay changes no addresses.", "Use the account's own key.")
    servers, route = dns.servers(zone.name), dns.route(zone.name)
    listing = account.listing(zone)
    if aliases := listing.at(name, "CNAME"):
        remedy = "Set the addresses of its target, or first delete the CNAME in FreeNS."
        raise FreensError(f"{show(name)} has a CNAME: `{aliases[0].entry}`.", remedy)
    if delegation := listing.delegation(name):
        problem = f"{show(name)} is delegated away from the account by `{delegation[0].entry}`."
        raise FreensError(problem, "Change it where that zone is kept.")
    wanted = [Entry(zone, name, kind, address) for address in dict.fromkeys(addresses)]
    hiding = find_hiding(listing, zone.name, name) if wanted else None
    kept = _addresses_to_keep(hiding, kind) if hiding else []
    return Plan(zone, name, kind, wanted, servers, route, listing, hiding, kept)


def _addresses_to_keep(hiding: Hiding, kind: str) -> list[Record]:
    """Return copies of the wildcard's addresses, for the hosts that a new name takes from it."""
    if aliases := [record for record in hiding.records if record.type == "CNAME"]:
        # There are no addresses to copy. Every client can use IPv4, so that much is enough.
        for host in hiding.hosts:
            if host != hiding.name or kind != "A":
                raise FreensError(
                    f"{show(host)} would lose the addresses that it has from `{aliases[0].entry}`.",
                    f"First run `freens-acme set {show(host)} A ADDRESS`.",
                )
    addresses = [each for each in hiding.copies if each.type in ADDRESS_TYPES]
    at_hosts = [each for each in addresses if not each.name.is_wild()]
    return [each for each in at_hosts if (each.name, each.type) != (hiding.name, kind)]


def warnings_for(plan: Plan, asked_ttl: int | None) -> Iterator[str]:
    if plan.route and plan.route.is_elsewhere:  # filling a zone comes before delegating it
        yield undelegated(plan.zone, plan.route).problem
    elif plan.route and plan.route.is_doubtful:
        yield check_route(plan.route).diagnosis.problem
    if plan.hiding and (lost := _lost_records(plan, plan.hiding)):
        problem = (
            f"Once {show(plan.hiding.hosts[0])} has records, the wildcard "
            f"{show(plan.hiding.wildcard)} no longer answers for it or for the names below it."
        )
        yield str(with_records(problem, "If you need the rest, add these records:", lost))
    if plan.old and not plan.wanted and not plan.from_a_wildcard():
        hosts = show(plan.name)
        if plan.name.is_wild():
            hosts = f"Hosts below {show(base_of(plan.name))} that have no records of their own"
        version = "IPv4" if plan.kind == "A" else "IPv6"
        yield f"{hosts} will stop resolving{f' over {version}' if plan.other_type else ''}."
    for entry in plan.wanted:
        if sort := _unreachable_sort(entry.content):
            yield f"{entry.content} is {sort} address, so visitors from elsewhere cannot reach it."
    for record in plan.present:
        if asked_ttl and record.entry in plan.wanted and record.ttl != asked_ttl:
            yield f"{record.entry} keeps its TTL of {record.ttl} s: FreeNS cannot edit a record."


def _unreachable_sort(text: str) -> str:
    address = ipaddress.ip_address(text)
    if address.is_link_local:
        return "a link-local"
    if address.is_loopback:
        return "a loopback"
    if address.is_multicast:
        return "a multicast"
    if address.is_unspecified:
        return "the unspecified"
    return ""


def _lost_records(plan: Plan, hiding: Hiding) -> list[Record]:
    """Return what the wildcard gave the hidden names, and they will have no longer."""
    lost = []
    for record in hiding.copies:
        is_replaced = (record.name, record.type) == (plan.name, plan.kind)
        is_host_address = not record.name.is_wild() and record.type in (*ADDRESS_TYPES, "CNAME")
        if not (is_replaced or is_host_address):
            lost.append(record)
    return lost


def summary(plan: Plan, options: Sequence[str]) -> Iterator[str]:
    """Yield the notes that end the output of `set` and `unset`.

    `options` are command-line options to repeat in any `set` command that a note suggests.
    """
    if not (plan.new or plan.old or plan.duplicates):
        addresses = ", ".join(entry.content for entry in plan.wanted) or "unset"
        yield f"Nothing to change: {show(plan.name)} {plan.kind} is already {addresses}."
    if not (plan.new or plan.old):
        return
    for name in dict.fromkeys(record.name for record in plan.kept):
        yield _copied_addresses_note(plan, name, options)
    if untouched := plan.other_type:
        addresses = ", ".join(record.content for record in untouched)
        kind = untouched[0].type
        yield f"Note: {show(plan.name)} also has {kind} {addresses}, which stays as it is."
    if not plan.old:
        return
    ttl = max(record.ttl for record in plan.present)
    yield f"Caches may keep the old address for up to {ttl} s after the change."
    if plan.name.is_wild() and (stragglers := _stragglers(plan)):
        lines = "".join(f"\n  {record.entry}" for record in stragglers)
        yield f"These names do not follow *, and still have the old address:{lines}"


def _copied_addresses_note(plan: Plan, name: Name, options: Sequence[str]) -> str:
    """Return a note that `name` keeps the wildcard's addresses, with a command to change them."""
    copies = [record for record in plan.kept if record.name == name]
    host = show(name)
    listed = ", ".join(f"{record.type} {record.content}" for record in copies)
    note = (
        f"Note: {host} keeps {listed}, copied from the wildcard record. "
        f"Later changes to the wildcard will not apply to {host}."
    )
    same_type = {record.content for record in copies if record.type == plan.kind}
    if name == plan.name or same_type == plan.addresses:
        return note
    other_types = [record.type for record in copies if record.type != plan.kind]
    caveat = f" (its {other_types[0]} records have to be changed separately)" if other_types else ""
    addresses = [entry.content for entry in plan.wanted]
    command = shlex.join(["freens-acme", "set", host, plan.kind, *addresses, *options])
    return f"{note} To point {host} to the new address too{caveat}, run:\n  {command}"


def _stragglers(plan: Plan) -> list[Record]:
    """Return the records of other names below the wildcard that hold one of its old addresses."""
    old = {(record.type, record.content) for record in plan.old}
    same = [each for each in plan.listing.records if (each.type, each.content) in old]
    base = base_of(plan.name)
    return [each for each in same if each.name != plan.name and each.name.is_subdomain(base)]


@contextmanager
def taking_turns(account: Account, name: Name, kind: str) -> Iterator[None]:
    """Hold this machine's lock for the name's addresses.

    It is an abstract socket, which needs no folder that all users can write to, and which goes
    with its process.
    """
    subject = f"{show(name)} {kind}"
    with socket.socket(socket.AF_UNIX) as lock:
        for seconds in range(TURN_SECONDS):
            try:
                lock.bind(f"\0freens-acme set {digest_of(subject)}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise FreensError(f"Cannot lock {subject}: {error.strerror}.") from None
            if not seconds:
                account.progress(f"Another command on this machine is changing {subject}. Waiting")
            account.deadline.sleep(1)
        else:
            raise FreensError(f"It has not finished in {TURN_SECONDS} s.", AGAIN)
        yield


class Switch:
    """Applies a plan, and reports each change as progress."""

    def __init__(self, account: Account, dns: DnsClient, plan: Plan, ttl: int) -> None:
        self._account = account
        self._dns = dns
        self._plan = plan
        self._ttl = ttl
        self._tell = account.progress

    def rehearse(self) -> None:
        for entry in self._plan.additions:
            self._tell(f"Would add {entry}, with a TTL of {self._ttl} s")
        for record in self._plan.old + self._plan.duplicates:
            self._tell(f"Would remove {self._describe(record)}")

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
            known = {record.content for record in plan.old}
            if added := [each.content for each in now.old if each.content not in known]:
                raise self._other_writer(f"added {added[0]}", now)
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
            self._tell(f"Removed {self._describe(record)}")

        for record, error in delete_records(self._account, records, done).items():
            problem = f"Cannot remove {record.entry}. {error.diagnosis.problem}"
            raise FreensError(problem, error.diagnosis.remedy)

    def _describe(self, record: Record) -> str:
        return f"{'a second copy of ' if record.entry in self._plan.wanted else ''}{record.entry}"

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
        self._tell(f"Waiting up to {limit} s for {names_of(plan.servers)}")
        target = Target(
            plan.zone.name, plan.name, plan.kind, plan.servers, plan.route, wanted, is_unwanted
        )
        try:
            seconds = Poll(self._dns, [target], self._tell).run(limit)
        except Lagging as lagging:
            raise still_missing(fault, limit, lagging.servers, plan.zone, plan.route) from None
        if set(seconds.values()) == {None}:
            raise FreensError(
                "No name server could be asked, so the change is not confirmed.",
                "To go on unchecked, set FREENS_PROPAGATION_TIMEOUT=0.",
            )
