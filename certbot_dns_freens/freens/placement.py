"""Choose the zone and the name for a challenge's TXT record.

The CA looks up a name such as _acme-challenge.app.example.com, and the TXT record is normally
created at that name. There are two exceptions:

- If the `_acme-challenge` name is a CNAME, the record is created at the end of the CNAME chain.
- If app.example.com gets its address from the wildcard DNS record *.example.com, a record at the
  usual name would stop app.example.com from resolving (RFC 4592). So the TXT record is created at
  *.example.com itself. The wildcard then answers the CA's query.

The record goes into the most specific FreeNS zone that contains the chosen name.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from dns.name import Name

from .api import Account
from .diagnosis.misplaced import (
    MAX_ALIASES,
    cname_lookup_failed,
    explain_misplaced,
    extend_chain,
    not_granted,
)
from .dns_client import DnsClient
from .dns_facts import FREENS_SERVERS, Delegation, Lookup, NoAnswer, Server, rdata
from .errors import ApiError, FreensError, Misplaced
from .misplaced_facts import collect_misplaced_facts
from .names import is_digest
from .records import Entry, Record, Zone, ZoneRecords
from .threads import run_each
from .wildcards import WildcardConflict, choose_wildcard, find_wildcard_conflict

PARALLEL_NAMES = 8


@dataclass(frozen=True, eq=False)
class Placement:
    """Describes where a challenge's TXT record is created: its zone, name and name servers."""

    # The challenge name, followed by the target of each CNAME record.
    chain: tuple[Name, ...]
    zone: Zone
    # The zone's records at the time when the location was chosen.
    zone_records: ZoneRecords
    servers: tuple[Server, ...] = ()
    # The zone's delegation, or None if the `nameservers` setting is used.
    zone_delegation: Delegation | None = None
    # The DNS lookups that were made to follow the chain.
    lookups: Sequence[Lookup] = ()
    # The hosts that a TXT record at the challenge name would stop from resolving.
    conflict: WildcardConflict | None = None
    # The name to use instead, to keep those hosts online: a wildcard, or the target of a wildcard
    # CNAME. The user has other records at this name.
    fallback_name: Name | None = None

    @property
    def name(self) -> Name:
        """Return the name at which the CA will look for the TXT record.

        This is the `_acme-challenge` name, or its final target if that name is a CNAME.
        """
        return self.chain[-1]

    @property
    def record_name(self) -> Name:
        """Return the name at which the TXT record is created."""
        return self.fallback_name or self.name

    @property
    def is_at_wildcard(self) -> bool:
        """Return True if the TXT record is stored at a wildcard DNS name, such as *.example.com.

        Suppose that app.example.com gets its address from the wildcard record *.example.com. A
        record at _acme-challenge.app.example.com would make the name app.example.com exist, so the
        wildcard would stop answering for it (RFC 4592). To avoid that outage, the plugin stores the
        TXT record at the wildcard. The CA still finds the record, because the wildcard answers its
        query for the `_acme-challenge` name.
        """
        return bool(self.record_name != self.name)

    @property
    def has_shared_answer(self) -> bool:
        """Return True if the CA reaches the TXT record by following a wildcard CNAME.

        If *.example.com is a CNAME to web.example.com, the challenges for a.example.com and
        b.example.com both end at web.example.com. The CA might cache the TXT answer for
        web.example.com while it validates a.example.com. The CA would then not see the new TXT
        record for b.example.com.
        """
        return self.conflict is not None and self.conflict.name != self.name

    def digests(self, zone_records: ZoneRecords) -> list[Record]:
        """Return the TXT records at `self.record_name` whose value looks like a dns-01 digest."""
        return zone_records.digests(self.record_name, is_fallback_name=bool(self.fallback_name))

    def values(self, zone_records: ZoneRecords) -> set[str]:
        return {record.content for record in self.digests(zone_records)}

    def entry(self, value: str) -> Entry:
        return Entry(self.zone, self.record_name, "TXT", value)

    def missing(self, values: Iterable[str]) -> list[Entry]:
        """Return the TXT records that still need to be created.

        `values` holds the wanted TXT values. Values that already exist at `self.record_name` are
        skipped.
        """
        return [entry for entry in map(self.entry, values) if not self.zone_records.find(entry)]


Values = Mapping[Placement, Collection[str]]


class CnameChain(NamedTuple):
    """The result of following CNAME records from a name."""

    # The name, followed by the target of each CNAME record.
    chain: tuple[Name, ...]
    # The DNS lookups that were made to follow the chain.
    lookups: list[Lookup]
    # The zone of the account that serves the end of the chain, or None if there is no such zone.
    zone: Zone | None


class Placer:
    """Finds where each challenge's TXT record belongs, using the FreeNS API and the public DNS."""

    def __init__(self, account: Account, dns: DnsClient, *, for_relay: bool = False) -> None:
        self._account = account
        self._dns = dns
        self._for_relay = for_relay

    def place_all(self, names: Sequence[Name]) -> dict[Name, Placement | FreensError]:
        """For each challenge name, return where its TXT record should be created, or an error."""
        if names:
            self._prefetch(names[0])
        return run_each(self._account.deadline, self.place, names, PARALLEL_NAMES, ApiError)

    def place(self, name: Name) -> Placement:
        """Decide where to create the TXT record for a challenge.

        `name` is a challenge name, such as _acme-challenge.app.example.com. CNAME records are
        followed.

        Raise `Misplaced` in these cases:

        - The TXT record would be outside the zones of the FreeNS account.
        - API requests go through a relay server, and the relay does not allow the record's name.
        """
        chain, lookups, zone = self._follow((name,))
        if zone is None:
            is_inside = self._zone_serving(name) is not None
            raise explain_misplaced(
                collect_misplaced_facts(
                    self._account, self._dns, chain, lookups, starts_in_account=is_inside
                )
            )
        if not zone.allows(chain[-1]):
            raise not_granted(chain)
        placement = self._place_in(zone, chain, lookups)
        # A TXT value at the target of a wildcard CNAME is valid for every name under the wildcard.
        # A relay therefore never creates such a value for one of its clients.
        if self._for_relay or zone.granted is not None:
            return placement
        return self._follow_wildcard_cname(placement)

    def find(self, name: Name, value: str) -> list[Entry]:
        """Find a challenge's existing TXT records in the FreeNS account.

        First search the account for records with this `name` and `value`. If there are none, `name`
        might be a CNAME at another DNS provider. So look up the CNAME's target in the public DNS,
        and search the account for records with the target's name.
        """
        entries = self._listed_entries(name, value)
        if not entries:
            # The CNAME records may have been changed into a loop since the record was created.
            with suppress(Misplaced):
                for target in self._follow((name,)).chain[1:]:
                    entries += self._listed_entries(target, value)
        return entries

    def _place_in(
        self, zone: Zone, chain: tuple[Name, ...], lookups: Sequence[Lookup]
    ) -> Placement:
        zone_records = self._account.zone_records(zone)
        conflict = find_wildcard_conflict(zone_records, zone.name, chain[-1])
        wildcard = choose_wildcard(conflict, allow_hiding=self._account.settings.allow_hiding)
        servers = self._dns.servers(zone.name)
        zone_delegation = self._dns.zone_delegation(zone.name)
        return Placement(
            chain, zone, zone_records, servers, zone_delegation, lookups, conflict, wildcard
        )

    def _follow_wildcard_cname(self, start: Placement) -> Placement:
        """Move a planned TXT record from a wildcard CNAME to the target of that CNAME.

        `start` is the planned location of the record. It can be a DNS wildcard such as
        *.example.com. If that wildcard is a CNAME, it cannot have a TXT record too. The CA follows
        the CNAME, so return a new `Placement` at the CNAME's target.

        Return `start` if there is no such CNAME record, or if the CNAME's target does not exist in
        the FreeNS account.
        """
        # If the target does not exist, the `preflight` function reports the error later.
        end = start
        while targets := end.zone_records.aliases.get(end.record_name):
            zone = self._zone_serving(targets[0])
            if zone is None or targets[0] in end.chain or len(end.chain) > MAX_ALIASES:
                return start
            zone_delegation = self._dns.zone_delegation(zone.name)
            lookups = [*end.lookups, zone_delegation.lookup] if zone_delegation else end.lookups
            end = self._place_in(zone, (*end.chain, targets[0]), lookups)
        if end is start or end.record_name not in end.zone_records.permanent_names:
            return start
        return replace(end, conflict=start.conflict, fallback_name=end.record_name)

    def _prefetch(self, name: Name) -> None:
        """Fetch data in advance, so that `place(name)` is faster.

        DNS lookups run in the background. Meanwhile, the FreeNS API is asked for the records of the
        zone that contains `name`.
        """
        dns = self._dns
        if not self._account.settings.nameservers:
            dns.start(dns.top_level_domain, name)
            for server in FREENS_SERVERS:
                dns.start(dns.endpoints, server)
        if zone := self._account.zone_for(name):
            dns.start(dns.zone_delegation, zone.name)
            # `place` raises the same error later, if it needs this zone's records.
            with suppress(FreensError):
                self._account.zone_records(zone)

    def _listed_entries(self, name: Name, value: str) -> list[Entry]:
        """Find the TXT records that have a challenge's `value`, using only the FreeNS API.

        First search at `name`, such as _acme-challenge.app.example.com, and at any wildcard that
        could match `name`, such as *.example.com. If nothing is found, follow any CNAME records at
        `name` and at the wildcards, and search again.
        """
        names = [name]
        # The loop appends CNAME targets to `names`, and visits them too.
        for each in names:
            zone = self._account.zone_for(each)
            if zone is None:
                continue
            zone_records = self._account.zone_records(zone)
            # The zone may have changed since the record was created, so search every wildcard that
            # could have applied to the name.
            places = [each, *zone_records.wildcards_above(each)] if is_digest(value) else [each]
            entries = [Entry(zone, place, "TXT", value) for place in places]
            if found := [entry for entry in entries if zone_records.find(entry)]:
                return found
            for place in places:
                names += [
                    target for target in zone_records.aliases.get(place, []) if target not in names
                ]
        return []

    def _follow(self, chain: tuple[Name, ...]) -> CnameChain:
        """Extend a partial CNAME chain until it reaches a name that has no CNAME record.

        `chain` lists the names that have been followed so far. The result has those names, followed
        by each CNAME target that is found.
        """
        lookups = []
        while True:
            name = chain[-1]
            zone = self._zone_serving(name)
            if zone:
                if zone_delegation := self._dns.zone_delegation(zone.name):
                    lookups.append(zone_delegation.lookup)
                # Use the records from the API, because a DNS answer does not show whether a CNAME
                # comes from a wildcard.
                targets = self._account.zone_records(zone).aliases.get(name, [])
            else:
                lookup, targets = self._aliases_outside(name)
                lookups.append(lookup)
            if not targets:
                return CnameChain(chain, lookups, zone)
            chain = extend_chain(chain, targets[0])

    def _zone_serving(self, name: Name) -> Zone | None:
        """Return the FreeNS zone that is authoritative for `name`.

        Return None in these cases:

        - No zone of the account contains `name`.
        - A zone contains `name`, but that zone is not delegated to FreeNS.
        - `name` is in a subdomain with its own NS records.
        """
        zone = self._account.zone_for(name)
        if zone and (zone_delegation := self._dns.zone_delegation(zone.name)):
            is_away = zone_delegation.is_not_served_by_freens or self._account.zone_records(
                zone
            ).delegation(name)
            return None if is_away else zone
        return zone

    def _aliases_outside(self, name: Name) -> tuple[Lookup, list[Name]]:
        """Look up the CNAME record of a name that is hosted outside the FreeNS account.

        Return the lookup result and a list with the CNAME's target. The list is empty if `name` has
        no CNAME record.
        """
        zone = self._account.zone_for(name)
        zone_delegation = self._dns.zone_delegation(zone.name) if zone else None
        is_delegated_away = (
            zone_delegation is not None and not zone_delegation.is_not_served_by_freens
        )
        lookup = self._dns.lookup(name, "CNAME")
        aliases = lookup.found("CNAME")
        # If the authoritative servers do not answer, ask the local resolver in two cases: the name
        # is outside all zones of the account, or it is in a delegated subdomain of such a zone and
        # the local network blocks direct queries.
        is_unanswered = lookup.error and not lookup.is_not_authoritative
        if is_unanswered and (zone is None or (is_delegated_away and lookup.port_53_blocked)):
            try:
                aliases = rdata(self._dns.resolve(name, "CNAME"), name, "CNAME")
            except NoAnswer as cause:
                if zone is None:
                    raise cname_lookup_failed(lookup, self._account.describe(), cause) from None
            if not aliases and zone is None:
                # The resolver has answered, so the failed iterative lookup no longer matters.
                lookup = lookup._replace(error=None)
        targets = [Name(alias.target.labels) for alias in aliases]
        # If the zone is not delegated to FreeNS yet, a wildcard CNAME at the old provider may match
        # the name. Ignore that CNAME, so that the missing delegation is reported.
        if targets and zone and self._is_foreign_wildcard_cname(name, targets[0]):
            return lookup, []
        return lookup, targets

    def _is_foreign_wildcard_cname(self, name: Name, target: Name) -> bool:
        """Return True if `name` matches a wildcard CNAME that points outside the FreeNS account.

        `target` is the CNAME target that the public DNS returned for `name`.
        """
        return not self._account.zone_for(target) and self._dns.is_wildcard_cname(name, target)
