"""Change the A or AAAA records of a name, for `freens-acme set` and `freens-acme unset`.

If a name has no address even for a moment, resolvers can cache the negative answer for an hour. So
the `set` command works in this order:

1. Add the new address record.
2. Wait until every authoritative name server returns the new record.
3. Delete the old address record.

After a failure nothing is rolled back. The user runs the same command again to finish the change.

The command also keeps parent domains online. Suppose that b.example.com gets its address from the
wildcard record *.example.com, and that the user adds a.b.example.com. As soon as a record exists
below b.example.com, the wildcard stops answering for b.example.com (RFC 4592). So `set` first
copies the wildcard's addresses to b.example.com.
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
from .freens.diagnosis.delegation import check_delegation, propagation_timeout_error
from .freens.diagnosis.misplaced import explain_undelegated
from .freens.diagnosis.wildcards import with_records
from .freens.dns_client import DnsClient
from .freens.dns_facts import Delegation, Server, names_of
from .freens.errors import Diagnosis, FreensError, numbered
from .freens.names import base_of, below, digest_of, show
from .freens.polling import Lagging, Poll, Target
from .freens.propagation import timeout_remedy
from .freens.records import ADDRESS_TYPES, Entry, Record, Zone, ZoneRecords
from .freens.wildcards import WildcardConflict, find_wildcard_conflict, names_created_by
from .freens.writes import delete_records

logger = logging.getLogger(__name__)

RUN_AGAIN = "To finish the change, run the same command again."
LOCK_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Plan:
    """Describes a change to the A or AAAA records of one name.

    It holds the addresses that the user asked for, and the records that the zone has now.
    """

    zone: Zone
    name: Name
    kind: str  # "A" or "AAAA"
    wanted: list[Entry]  # the requested address records; empty for `unset`
    servers: tuple[Server, ...]
    zone_delegation: Delegation | None
    zone_records: ZoneRecords
    # the hosts for which a wildcard will stop answering, if there are any
    conflict: WildcardConflict | None
    wildcard_copies: list[Record]  # copies of that wildcard's addresses, to add at those hosts

    @property
    def addresses(self) -> set[str]:
        return {entry.content for entry in self.wanted}

    @property
    def ip_version(self) -> str:
        return "IPv4" if self.kind == "A" else "IPv6"

    @property
    def present(self) -> list[Record]:
        return self.zone_records.at(self.name, self.kind)

    @property
    def other_type(self) -> list[Record]:
        return self.zone_records.at(self.name, "AAAA" if self.kind == "A" else "A")

    @property
    def new(self) -> list[Entry]:
        return [entry for entry in self.wanted if not self.zone_records.find(entry)]

    @property
    def additions(self) -> list[Entry]:
        """Return the DNS records to create, with parent domains before their subdomains."""
        # Suppose that b.example.com resolves through *.example.com. The wildcard stops matching as
        # soon as b.example.com or a subdomain of it has a record. Two rules keep b.example.com
        # resolving, even if the command is interrupted. First, parent names come before their
        # subdomains. Second, at each name, the record types that the wildcard has come first.
        served = {record.type for record in self.conflict.records} if self.conflict else set()
        entries = [record.entry for record in self.wildcard_copies] + self.new
        return sorted(entries, key=lambda e: (len(e.name), e.type not in served, e.type))

    @property
    def old(self) -> list[Record]:
        return [record for record in self.present if record.entry not in self.wanted]

    @property
    def duplicates(self) -> list[Record]:
        """Return the duplicate address records that the caller should delete.

        If the zone has several identical records for a requested address, return all except the one
        with the lowest id. Choosing by id ensures that two commands that run at the same time keep
        the same record.
        """
        duplicates = []
        for entry in self.wanted:
            copies = sorted(self.zone_records.find(entry), key=lambda record: record.id)
            duplicates += copies[1:]
        return duplicates

    def wildcard_addresses(self) -> set[str]:
        """Return the addresses that a domain will get from a wildcard if its records are deleted.

        Suppose that the user deletes the only record of app.example.com. That name then resolves
        through *.example.com, so the result holds the addresses of *.example.com. If no wildcard
        will match the name, the result is empty.
        """
        old = set(self.old)
        rest = ZoneRecords(record for record in self.zone_records.records if record not in old)
        created = names_created_by(rest, self.zone.name, self.name)
        served = rest.at(below(created[0].parent(), "*")) if created else []
        return {record.content for record in served if record.type == self.kind}


def make_plan(
    account: Account, dns: DnsClient, name: Name, kind: str, addresses: Sequence[str]
) -> Plan:
    """Read the zone and plan how to point `name` to `addresses`.

    `kind` is the record type, "A" or "AAAA". Raise FreensError if the change is not safe.
    """
    zone = account.zone_for(name)
    if zone is None:
        problem = f"{show(name)} is not in {account.describe()}."
        raise FreensError(problem, "Use the full domain name, including the name of the zone.")
    if zone.granted is not None:
        raise FreensError(
            "Address records cannot be changed through a relay.",
            "Run this command with the API key of the FreeNS account, not with a relay secret.",
        )
    servers, zone_delegation = dns.servers(zone.name), dns.zone_delegation(zone.name)
    zone_records = account.zone_records(zone)
    if aliases := zone_records.at(name, "CNAME"):
        raise FreensError(
            f"{show(name)} has a CNAME record, `{aliases[0].entry}`, so it cannot have address "
            "records.",
            "Change the addresses of the CNAME's target instead, or first delete the CNAME record "
            "in FreeNS.",
        )
    if delegation := zone_records.delegation(name):
        raise FreensError(
            f"Cannot change the addresses of {show(name)} in FreeNS, because the record "
            f"`{delegation[0].entry}` delegates that name to other name servers.",
            "Change the addresses at the DNS provider that hosts the delegated zone.",
        )
    wanted = [Entry(zone, name, kind, address) for address in dict.fromkeys(addresses)]
    conflict = find_wildcard_conflict(zone_records, zone.name, name) if wanted else None
    copies = _addresses_to_copy(conflict, kind) if conflict else []
    return Plan(zone, name, kind, wanted, servers, zone_delegation, zone_records, conflict, copies)


def _addresses_to_copy(conflict: WildcardConflict, kind: str) -> list[Record]:
    """Return the A and AAAA records that `freens-acme set` must copy from a wildcard.

    A wildcard such as *.example.com matches only names that do not exist (RFC 4592). Adding a
    record makes its own name and all parent names exist. Each of those new names needs a copy of
    the wildcard's addresses.

    For example, in a zone that has only the wildcard, the user sets the A record of
    db.lab.example.com:

    - lab.example.com gets copies of the wildcard's A and AAAA records.
    - db.lab.example.com gets copies of the AAAA records only, because the user sets the A record.

    `kind` is the record type that the user sets, "A" or "AAAA".
    """
    if aliases := [record for record in conflict.records if record.type == "CNAME"]:
        # A wildcard CNAME has no addresses to copy. The change is safe only if each affected host
        # gets an A record from this command, because every client can use IPv4.
        for host in conflict.hosts:
            if host != conflict.name or kind != "A":
                raise FreensError(
                    f"Nothing was changed, because {show(host)} would lose its IPv4 address. That "
                    f"address comes from the wildcard record `{aliases[0].entry}`. Adding the "
                    "record that you asked for would stop the wildcard from applying to "
                    f"{show(host)} (RFC 4592).",
                    f"First give {show(host)} an IPv4 address of its own, with "
                    f"`freens-acme set {show(host)} A ADDRESS`.",
                )
    addresses = [each for each in conflict.copies if each.type in ADDRESS_TYPES]
    at_hosts = [each for each in addresses if not each.name.is_wild()]
    # If the user is setting the IPv4 address of an affected host itself, copy only the wildcard's
    # IPv6 addresses to that host, and the other way round.
    return [each for each in at_hosts if (each.name, each.type) != (conflict.name, kind)]


def warnings_for(plan: Plan, asked_ttl: int | None) -> Iterator[str]:
    """Yield the warnings to print before making the change. `asked_ttl` is the --ttl option."""
    # A missing delegation is only a warning, because users add records before delegating a zone.
    if plan.zone_delegation and plan.zone_delegation.is_not_served_by_freens:
        yield explain_undelegated(plan.zone, plan.zone_delegation).problem
    elif plan.zone_delegation and plan.zone_delegation.is_unconfirmed:
        yield check_delegation(plan.zone_delegation).diagnosis.problem
    if plan.conflict and (lost := _lost_records(plan, plan.conflict)):
        host = show(plan.conflict.hosts[0])
        problem = (
            f"Adding a record for {show(plan.name)} stops the wildcard "
            f"{show(plan.conflict.wildcard)} from applying to {host} and its subdomains (RFC "
            "4592). Some of those names will lose records that they now get from the wildcard."
        )
        remedy = "To keep the records, add these copies to the zone:"
        yield str(with_records(problem, remedy, lost))
    if plan.old and not plan.wanted and not plan.wildcard_addresses():
        hosts = show(plan.name)
        if plan.name.is_wild():
            hosts = f"the names that depend on the wildcard {show(plan.name)}"
        effect = f"have no {plan.ip_version} address" if plan.other_type else "stop resolving"
        yield f"After this change, {hosts} will {effect}."
    for entry in plan.wanted:
        if kind := _unroutable_kind(entry.content):
            yield f"{entry.content} is {kind} address, so clients on other networks cannot use it."
    for record in plan.present:
        if asked_ttl and record.entry in plan.wanted and record.ttl != asked_ttl:
            yield (
                f"The record {record.entry} already exists and keeps its TTL of {record.ttl} s. "
                "--ttl applies only to new records, because FreeNS cannot edit a record."
            )


def _unroutable_kind(text: str) -> str:
    """Describe an unroutable IP address for a warning, or return "" for a normal address.

    For example, 127.0.0.1 gives "a loopback", to be used in "127.0.0.1 is a loopback address".
    """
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


def _lost_records(plan: Plan, conflict: WildcardConflict) -> list[Record]:
    """Return the wildcard records that will be lost when `freens-acme set` adds a new name.

    Suppose that b.example.com has no records, so it gets the MX record of *.example.com. If the
    user gives b.example.com an address, the wildcard stops matching that name. b.example.com would
    lose the MX record, so this function returns that record.
    """
    lost = []
    for record in conflict.copies:
        is_replaced = (record.name, record.type) == (plan.name, plan.kind)
        is_host_address = not record.name.is_wild() and record.type in (*ADDRESS_TYPES, "CNAME")
        if not (is_replaced or is_host_address):
            lost.append(record)
    return lost


def summary(plan: Plan, options: Sequence[str]) -> Iterator[str]:
    """Yield the notes that `freens-acme set` and `freens-acme unset` print at the end.

    Some notes suggest another `freens-acme set` command. `options` holds extra arguments to append
    to the suggested command.
    """
    if not (plan.new or plan.old or plan.duplicates):
        addresses = ", ".join(entry.content for entry in plan.wanted)
        state = f"already points to {addresses}" if addresses else f"has no {plan.kind} records"
        yield f"Nothing to change: {show(plan.name)} {state}."
    if not (plan.new or plan.old):
        return
    if plan.conflict:
        for name in dict.fromkeys(record.name for record in plan.wildcard_copies):
            yield _copied_addresses_note(plan, plan.conflict.wildcard, name, options)
    if untouched := plan.other_type:
        addresses = ", ".join(record.content for record in untouched)
        kind = untouched[0].type
        yield (
            f"Note: {show(plan.name)} also has {kind} records ({addresses}). "
            f"This command does not change {kind} records."
        )
    if not plan.old:
        return
    ttl = max(record.ttl for record in plan.present)
    yield f"Resolvers may cache the old address for up to {ttl} s after the change."
    if plan.name.is_wild() and (unchanged := _other_records_with_old_address(plan)):
        lines = "".join(f"\n  {record.entry}" for record in unchanged)
        yield (
            "These names have records of their own, so changing the wildcard does not affect them. "
            f"They still point to the old address:{lines}"
        )


def _copied_addresses_note(plan: Plan, wildcard: Name, name: Name, options: Sequence[str]) -> str:
    """Return a note that tells the user why `freens-acme set` has copied some address records.

    Suppose that app.example.com (`name`) has no records, and resolves through *.example.com
    (`wildcard`). When the user adds db.app.example.com, the wildcard stops matching app.example.com
    (RFC 4592). To keep app.example.com online, the command gives it a copy of the wildcard's
    addresses.

    The note can end with a suggested `freens-acme set` command. `options` holds extra arguments for
    that command.
    """
    copies = [record for record in plan.wildcard_copies if record.name == name]
    host = show(name)
    listed = ", ".join(f"{record.type} {record.content}" for record in copies)
    note = (
        f"Note: {host} has been getting its addresses from the wildcard {show(wildcard)}. After "
        "this change, the wildcard no longer applies to that name (RFC 4592). So this command also "
        f"copies these records from the wildcard to {host}: {listed}. If you change the wildcard "
        "later, update the copies too."
    )
    same_type = {record.content for record in copies if record.type == plan.kind}
    if name == plan.name or same_type == plan.addresses:
        return note
    addresses = [entry.content for entry in plan.wanted]
    command = shlex.join(["freens-acme", "set", host, plan.kind, *addresses, *options])
    other_types = [record.type for record in copies if record.type != plan.kind]
    offer = f"If {host} should use the new {plan.ip_version} addresses too, run"
    if other_types:
        offer += f" this command, which leaves its {other_types[0]} records unchanged"
    return f"{note}\n{offer}:\n  {command}"


def _other_records_with_old_address(plan: Plan) -> list[Record]:
    """Return the DNS records that still point to the old address of a wildcard.

    Suppose that the user changes *.example.com from 192.0.2.1 to 192.0.2.2. If www.example.com has
    its own record for 192.0.2.1, that record is returned. The search covers example.com and its
    subdomains.
    """
    old = {(record.type, record.content) for record in plan.old}
    same = [each for each in plan.zone_records.records if (each.type, each.content) in old]
    base = base_of(plan.name)
    return [each for each in same if each.name != plan.name and each.name.is_subdomain(base)]


@contextmanager
def address_lock(account: Account, name: Name, kind: str) -> Iterator[None]:
    """Lock the address records of `name` against other commands on this machine.

    `kind` is the record type to lock, "A" or "AAAA".

    The lock is a Unix socket in the abstract namespace. Unlike a lock file, it needs no
    world-writable directory, and it disappears when the process exits.
    """
    subject = f"{show(name)} {kind}"
    records = f"the {kind} records of {show(name)}"
    with socket.socket(socket.AF_UNIX) as lock:
        for seconds in range(LOCK_TIMEOUT_SECONDS):
            try:
                lock.bind(f"\0freens-acme set {digest_of(subject)}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    problem = f"Cannot get the lock for changing {records}: {error.strerror}."
                    raise FreensError(problem) from None
            if not seconds:
                account.progress(
                    f"Another command on this machine is changing {records}. "
                    "Waiting for that command to finish."
                )
            account.deadline.sleep(1)
        else:
            raise FreensError(
                f"After {LOCK_TIMEOUT_SECONDS} s, another command on this machine is still "
                f"changing {records}, so this command changed nothing.",
                "Try again when the other command has finished.",
            )
        yield


class AddressChange:
    """Changes the A or AAAA records of a name, and prints each record that it adds or removes."""

    def __init__(self, account: Account, dns: DnsClient, plan: Plan, ttl: int) -> None:
        self._account = account
        self._dns = dns
        self._plan = plan
        self._ttl = ttl
        self._progress = account.progress

    def dry_run(self) -> None:
        for entry in self._plan.additions:
            self._progress(f"Would add {entry}, with a TTL of {self._ttl} s")
        for record in self._plan.old + self._plan.duplicates:
            self._progress(f"Would remove {self._describe(record)}")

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
            logger.error(
                "%s", self._unfinished(f"The change to {show(self._plan.name)} was interrupted.")
            )
            raise

    def _unfinished(self, problem: str, records: Sequence[str] = ()) -> Diagnosis:
        """Return the error message for a `set` or `unset` command that did not finish.

        The message says what went wrong (`problem`), and how to finish the change. If the user must
        add DNS records to solve the problem, pass them as `records`.
        """
        # Some changes copy addresses from a wildcard, such as from *.example.com to b.example.com.
        # A second run might skip that step, because the first run has already created
        # b.example.com.
        if not self._plan.wildcard_copies:
            return Diagnosis(problem, RUN_AGAIN, records)
        alarm = (
            "The change did not finish, so names that depend on a wildcard record may have lost "
            "their addresses."
        )
        steps = numbered([RUN_AGAIN, "Then restore the addresses that may have been lost:"])
        remedy = f"Follow these steps in order: {steps}"
        text = " ".join([alarm, problem, *records])
        return with_records(text, remedy, self._plan.wildcard_copies)

    def _set(self) -> None:
        plan = self._plan
        self._create(plan.additions)
        if plan.old:
            self._wait_for_servers("the new address is still missing", plan.addresses)
        if plan.old or plan.duplicates:
            # FreeNS has no locking, so another machine may have changed this name during the wait.
            now = self._reread_zone()
            if now.new:
                raise self._conflict_error(f"removed {now.new[0].content}", now)
            known = {record.content for record in plan.old}
            if added := [each.content for each in now.old if each.content not in known]:
                raise self._conflict_error(f"added {added[0]}", now)
            self._delete(now.old + now.duplicates)
            self._restore_new_records()
        problem = f"{show(plan.name)} still does not have exactly the requested addresses"
        self._wait_for_servers(problem, plan.addresses, lambda other: True)

    def _unset(self) -> None:
        if old := self._plan.old:
            self._delete(old)
            gone = {record.content for record in old} - self._plan.wildcard_addresses()
            self._wait_for_servers(
                "the old address is still present", set(), lambda other: other in gone
            )

    def _restore_new_records(self) -> None:
        """Check that no other API client has interfered with the newly added address records.

        If another client has deleted one of the new records, add the record again. If another
        client has added a different address to the same name, raise FreensError.
        """
        now = self._reread_zone()
        if now.new:
            lost = ", ".join(entry.content for entry in now.new)
            logger.warning(
                "Another API client has just removed %s from %s. Adding the address again.",
                lost,
                show(now.name),
            )
            try:
                self._create(now.new)
            except FreensError as error:
                if now.present:
                    raise
                alarm = f"{show(now.name)} NOW HAS NO {now.ip_version} ADDRESS."
                problem = (
                    f"{alarm} Another API client has deleted the new address, {lost}, and this "
                    "command could not add it again. "
                    f"{error.diagnosis.problem}"
                )
                raise FreensError(problem, error.diagnosis.remedy) from None
        if now.old:
            raise self._conflict_error(f"added {now.old[0].content}", now)

    def _reread_zone(self) -> Plan:
        return replace(self._plan, zone_records=self._account.fetch_zone_records(self._plan.zone))

    def _conflict_error(self, change: str, now: Plan) -> FreensError:
        addresses = ", ".join(record.content for record in now.present)
        state = (
            f"now points to {addresses}" if addresses else f"NOW HAS NO {now.ip_version} ADDRESS"
        )
        name = show(now.name)
        return FreensError(
            f"Another API client is also changing {name}, and has {change}, so this command has "
            f"stopped. The name {state}.",
            "Make sure that only one machine changes this name at a time.",
        )

    def _create(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._account.create(entry, self._ttl)
            self._progress(f"Added {entry}, with a TTL of {self._ttl} s")

    def _delete(self, records: list[Record]) -> None:
        def done(record: Record) -> None:
            self._progress(f"Removed {self._describe(record)}")

        for record, error in delete_records(self._account, records, done).items():
            problem = f"Cannot remove the record `{record.entry}`. {error.diagnosis.problem}"
            raise FreensError(problem, error.diagnosis.remedy)

    def _describe(self, record: Record) -> str:
        prefix = "a duplicate of the record " if record.entry in self._plan.wanted else ""
        return f"{prefix}{record.entry}"

    def _wait_for_servers(
        self,
        problem: str,
        wanted: set[str],
        is_unwanted: Callable[[str], bool] = lambda other: False,
    ) -> None:
        """Wait until every name server returns the expected addresses.

        - `problem`: text for the timeout error, such as "the new address is still missing".
        - `wanted`: the addresses that every server must return.
        - `is_unwanted`: a function that returns True for an address that no server may return.
        """
        plan = self._plan
        limit = self._account.settings.propagation_timeout
        if not limit:
            return
        self._progress(f"Waiting up to {limit} s for the change to reach {names_of(plan.servers)}")
        target = Target(
            plan.zone.name,
            plan.name,
            plan.kind,
            plan.servers,
            plan.zone_delegation,
            wanted,
            is_unwanted,
        )
        try:
            seconds = Poll(self._dns, [target], self._progress).run(limit)
        except Lagging as lagging:
            remedy = timeout_remedy(self._account.settings)
            raise propagation_timeout_error(
                problem, limit, lagging.servers, plan.zone, plan.zone_delegation, remedy
            ) from None
        if set(seconds.values()) == {None}:
            problem = (
                f"Cannot confirm the change to {show(plan.name)}, because none of the zone's name "
                "servers could be queried from this machine."
            )
            if plan.wanted and plan.old:
                problem += (
                    " The new addresses have been added in FreeNS, but the old addresses might "
                    "still be there too."
                )
            raise FreensError(
                problem,
                "Make the name servers reachable from this machine, or set "
                "FREENS_PROPAGATION_TIMEOUT=0 to skip this check.",
            )
