"""What a host may write and see. Every rule of the relay is here, and none uses the network."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from dns.name import Name

from ..freens.diagnosis.wildcards import hiding_refused
from ..freens.errors import FreensError
from ..freens.names import ancestors, challenge_name, is_challenge_name, is_digest, show
from ..freens.records import Entry, Record, Zone, ZoneRecords
from ..freens.wildcards import Hiding, choose_wildcard, find_hiding, names_created_by, why_unusable
from .permissions import Chain, Grant
from .refusals import forbidden
from .state import Claim

NOT_GRANTED = "The requested name is not granted to this host."
GRANT_THE_NAME = (
    "To allow the request, run `freens-acme grant HOST NAME --add` on the relay's server."
)
MOVED = (
    "The CNAME record or the delegation of the requested name has changed since the name was "
    "granted. If the change is intended, run `freens-acme grant HOST NAME --add` on the relay's "
    "server."
)


class Change(NamedTuple):
    adds: bool
    name: Name
    value: str | None  # None removes all of the host's own values at the name
    type: str = "TXT"


class Request(NamedTuple):
    """A value that a host wants at a name."""

    name: Name
    value: str
    leads_to: Mapping[Name, Name]  # where the DNS takes each of `challenge_names`, if anywhere


class Facts(NamedTuple):
    """What the relay knows of the account."""

    zones: Mapping[Name, Zone]  # those that it may write in
    listings: Mapping[Zone, ZoneRecords | FreensError]  # of every zone, for a grant with a subtree
    granted_aliases: Sequence[Chain]  # of all hosts, since they may be at other DNS hosts
    allow_hiding: bool

    def zone_for(self, name: Name) -> Zone | None:
        return next(filter(None, map(self.zones.get, ancestors(name))), None)

    def listing(self, zone: Zone) -> ZoneRecords:
        listing = self.listings[zone]
        if isinstance(listing, FreensError):
            raise listing
        return listing


class Decision(NamedTuple):
    name: Name  # where the CA ends up asking
    entry: Entry  # the record to write: at that name, or at the wildcard that answers for it
    hiding: Hiding | None  # what that record hides


def decide(grant: Grant, request: Request, facts: Facts, pending: Iterable[Claim] = ()) -> Decision:
    """Return the record to write for a request, or raise a `Refusal`.

    `pending` are the relay's own records, which may be on their way and so not yet listed.
    """
    check_change(grant, Change(True, request.name, request.value))
    name = _granted_target(grant, request, facts)
    zone = facts.zone_for(name)
    if zone is None:
        raise forbidden(MOVED, request.name)
    listing = facts.listing(zone)
    hiding = find_hiding(listing, zone.name, name)
    wildcard = choose_wildcard(hiding, allow_hiding=facts.allow_hiding)
    if not (hiding and wildcard):
        return Decision(name, Entry(zone, name, "TXT", request.value), hiding)

    values = [request.value, *(claim.value for claim in pending if claim.record_name == wildcard)]
    if reason := _why_not_at(wildcard, values, grant, zone, facts):
        # Short, since a host shows only the start of it. The log has the commands.
        raise forbidden(
            f"The challenge record would stop {show(hiding.hosts[0])} from resolving. Give that "
            "name its own address records with `freens-acme set`. See the relay's log for details.",
            request.name,
            hiding_refused(hiding, reason),
        )
    return Decision(name, Entry(zone, wildcard, "TXT", request.value), None)


def check_change(grant: Grant, change: Change) -> None:
    """Refuse what can be refused with no look at FreeNS or the DNS."""
    name = change.name
    if change.type != "TXT":
        raise forbidden("Only TXT records can be changed through the relay.", name)
    if not challenge_names(grant, name):
        if is_challenge_name(name):
            raise forbidden(f"{NOT_GRANTED} {GRANT_THE_NAME}", name)
        hint = (
            "If lego or Traefik found the name by following a wildcard CNAME record, "
            "set LEGO_DISABLE_CNAME_SUPPORT=true."
        )
        raise forbidden(f"{NOT_GRANTED} {hint}", name)
    if change.value is not None and not is_digest(change.value):
        raise forbidden(
            "The TXT value is not a dns-01 digest. It must be 43 base64url characters.", name
        )


def challenge_names(grant: Grant, name: Name) -> list[Name]:
    """Return the granted challenge names that a client may mean. It may have followed an alias."""
    names = [chain[0] for chain in grant.chains_for(name)]
    return [*names, name] if grant.covers_challenge(name) else names


def foreign_alias_targets(grant: Grant, facts: Facts) -> set[Name]:
    """Return every name at which the CA may end up asking for a name outside the grant."""
    own_sources = {chain[0] for chain in grant.chains}

    def is_foreign(source: Name) -> bool:
        return source not in own_sources and not grant.covers(source.parent())

    listings = [facts.listing(zone) for zone in facts.listings]
    pending: list[Name] = []
    for chain in facts.granted_aliases:
        if is_foreign(chain[0]):
            pending += chain[1:]
    for listing in listings:
        for source, targets in listing.aliases.items():
            if (is_challenge_name(source) or source.is_wild()) and is_foreign(source):
                pending += targets
    found = set()
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            for listing in listings:
                for source in [name, *listing.wildcards_above(name)]:
                    pending += listing.aliases.get(source, [])
    return found


def visible_records(
    grant: Grant, zone: Zone, facts: Facts, claims: Iterable[Claim]
) -> list[Record]:
    """Return what a host may see: its values, its aliases, and the wildcards that it would hide."""
    listing = facts.listing(zone)
    shown = []
    for claim in claims:  # a value at a wildcard is shown at the name that it is for
        for record in listing.find(Entry(zone, claim.record_name, "TXT", claim.value)):
            shown.append(record._replace(name=claim.name))
    names = {name for chain in grant.chains for name in chain}
    names.update(map(challenge_name, grant.subtrees))
    names = {name for name in names if name.is_subdomain(zone.name)}
    on_the_way = {above for name in names for above in ancestors(name)}
    for record in listing.records:
        if record.type in ("CNAME", "NS") and not record.name.is_wild():
            is_needed = record.name in (names if record.type == "CNAME" else on_the_way)
            if record.name != zone.name and (is_needed or grant.covers(record.name)):
                shown.append(record)

    hidings = (find_hiding(listing, zone.name, name) for name in names)
    wildcards = {hiding.wildcard for hiding in hidings if hiding}
    wildcards.update(each for each in listing.wildcards if grant.covers(each.parent()))
    for wildcard in sorted(wildcards):
        if facts.allow_hiding or not _why_not_at(wildcard, [], grant, zone, facts):
            continue
        for record in listing.owners_records(wildcard):
            shown.append(record._replace(content="") if record.type == "TXT" else record)
        # Of the host's names beside it, only that they exist, and so are not hidden.
        for name in listing.permanent_names:
            is_beside = name.labels[1:] == wildcard.labels[1:] and not name.is_wild()
            if is_beside and (name in on_the_way or grant.covers(name)):
                shown.append(Record(zone, 0, name, "TXT", ""))
    return shown


def _granted_target(grant: Grant, request: Request, facts: Facts) -> Name:
    """Return where the request's name leads now, if the host may have a value there."""
    for chain in grant.chains_for(request.name):
        if request.leads_to.get(chain[0]) == chain[-1]:
            return chain[-1]
    target = request.leads_to.get(request.name)
    if not grant.covers_challenge(request.name):
        places = ", ".join(map(show, request.leads_to.values()))
        raise forbidden(MOVED, request.name, f"The name now points to {places}." if places else "")
    if target is None:
        reason = (
            "The requested name does not resolve to a zone in the relay's FreeNS account. "
            "Check the name's delegation and CNAME records."
        )
        raise forbidden(reason, request.name)
    if not grant.may_write(target):
        reason = (
            "The requested name has a CNAME record that points outside this host's grant. "
            f"{GRANT_THE_NAME}"
        )
        raise forbidden(reason, request.name, f"The name points to {show(target)}.")
    if target in foreign_alias_targets(grant, facts):
        reason = (
            "Because of a CNAME record, the TXT record would also validate a domain outside this "
            f"host's grant. {GRANT_THE_NAME}"
        )
        raise forbidden(reason, request.name)
    return target


def _why_not_at(
    wildcard: Name, values: Collection[str], grant: Grant, zone: Zone, facts: Facts
) -> str | None:
    """Return why a host may not put values at a wildcard, or None if it may.

    A value there proves every name that the wildcard answers for, and each alias that ends at one.
    """
    base = wildcard.parent()
    if not grant.covers(base):
        return "a TXT record at the wildcard would also validate domains outside this host's grant"
    listing = facts.listing(zone)
    for target in foreign_alias_targets(grant, facts):
        if target.is_subdomain(base):
            missing = names_created_by(listing, zone.name, target)
            if target == wildcard or (missing and missing[0].parent() == base):
                return (
                    "a TXT record at the wildcard would also validate a domain outside this "
                    f"host's grant, whose CNAME record points to {show(target)}"
                )
    return why_unusable(listing, wildcard, values)
