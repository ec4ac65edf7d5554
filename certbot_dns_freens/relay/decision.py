"""The relay's authorization rules: which DNS records a client is allowed to change and see.

The user grants each client a list of domains. A client must never be able to validate any other
domain. There are two kinds of grant.

A grant for one domain, such as app.example.com, lets the client write TXT records at one name only.
That name is normally `_acme-challenge.app.example.com`. If that name had a CNAME record when the
user granted the domain, the client writes at the CNAME target.

A grant for a subtree, written as `**.example.com`, includes example.com and all of its subdomains.
The relay still refuses a TXT record that would also validate a domain outside the grant. Suppose
that someone else's domain, shop.org, has this record:

    _acme-challenge.shop.org.  CNAME  _acme-challenge.app.example.com.

The CNAME's target is inside the client's subtree, but a TXT record there would validate shop.org
too. So the relay refuses that TXT record.

If a domain gets its address from a DNS wildcard, its TXT record is stored at the wildcard itself,
to avoid an outage (see `freens.wildcards`). The wildcard then returns that TXT record for every
domain that it matches, so the relay allows the record only if the client is granted all of them.

Nothing in this module uses the network. The caller collects the DNS data first.
"""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from dns.name import Name

from ..freens.diagnosis.wildcards import explain_wildcard_refusal
from ..freens.errors import FreensError
from ..freens.names import ancestors, challenge_name, is_challenge_name, is_digest, show
from ..freens.records import Entry, Record, Zone, ZoneRecords
from ..freens.wildcards import (
    WildcardConflict,
    choose_wildcard,
    find_wildcard_conflict,
    names_created_by,
    why_unusable,
)
from .permissions import CnameChain, Grant
from .refusals import forbidden
from .state import OwnedRecord

# A host prints only the first 200 characters of the reason for a refusal, so keep reasons short.
# The commands have placeholders, because long names could push a command past that limit. The
# relay's log allows much longer lines, so a `log_message` can have the real names.
RUN_GRANT = "run `freens-acme grant HOST DOMAIN --add` on the relay's server"
NOT_GRANTED = "The requested name is not granted to this host."
MOVED = (
    "The CNAME or NS records for this name changed after the host was granted access. If that "
    f"change is correct, {RUN_GRANT}."
)


class Change(NamedTuple):
    """A request to add or remove one DNS record."""

    adds: bool
    name: Name
    value: str | None  # None means: remove all of this host's TXT records at the name.
    type: str = "TXT"


class Request(NamedTuple):
    """A relay client's request to publish a TXT value at a DNS name."""

    name: Name
    value: str
    # Maps each name from `challenge_names()` to the end of its CNAME chain. A name that does not
    # resolve to the FreeNS account is left out.
    resolved_names: Mapping[Name, Name]


class AccountSnapshot(NamedTuple):
    """The FreeNS zones, DNS records and settings that are needed to authorize a request."""

    zones: Mapping[Name, Zone]  # The zones that the relay may write to.
    # If the host has a subtree grant, this holds the records of every zone in the account.
    records_by_zone: Mapping[Zone, ZoneRecords | FreensError]
    # The CNAME chains in all hosts' grants. These CNAME records may be at other DNS providers,
    # where the relay cannot list them.
    granted_aliases: Sequence[CnameChain]
    allow_hiding: bool

    def zone_for(self, name: Name) -> Zone | None:
        return next(filter(None, map(self.zones.get, ancestors(name))), None)

    def zone_records(self, zone: Zone) -> ZoneRecords:
        zone_records = self.records_by_zone[zone]
        if isinstance(zone_records, FreensError):
            raise zone_records
        return zone_records


class Decision(NamedTuple):
    """The TXT record that the relay will write for an authorized request."""

    name: Name  # The name that the CA queries after it has followed CNAME records.
    entry: Entry  # The record to write, either at `name` or at the wildcard that matches `name`.
    # The host names that the record would stop from resolving, if any.
    conflict: WildcardConflict | None


def decide(
    grant: Grant, request: Request, snapshot: AccountSnapshot, pending: Iterable[OwnedRecord] = ()
) -> Decision:
    """Decide whether a relay client is allowed to create a TXT record.

    Return the record to write, or raise `Refusal`.

    `pending` lists the TXT records that the relay has already accepted, but that the FreeNS API
    might not show yet. These records count towards the limit on the number of TXT records at one
    name.
    """
    check_change(grant, Change(True, request.name, request.value))
    name = _granted_target(grant, request, snapshot)
    zone = snapshot.zone_for(name)
    if zone is None:
        raise forbidden(MOVED, request.name)
    zone_records = snapshot.zone_records(zone)
    conflict = find_wildcard_conflict(zone_records, zone.name, name)
    wildcard = choose_wildcard(conflict, allow_hiding=snapshot.allow_hiding)
    if not (conflict and wildcard):
        return Decision(name, Entry(zone, name, "TXT", request.value), conflict)

    values = [request.value, *(owned.value for owned in pending if owned.record_name == wildcard)]
    if reason := _wildcard_refusal_reason(wildcard, values, grant, zone, snapshot):
        # A host prints only the start of the reason, so the full explanation goes to the log.
        raise forbidden(
            "The TXT record would stop the DNS wildcard from resolving "
            f"{show(conflict.hosts[0])}. The relay's log explains how to fix this with "
            "`freens-acme set`.",
            request.name,
            str(explain_wildcard_refusal(conflict, wildcard, reason)),
        )
    return Decision(name, Entry(zone, wildcard, "TXT", request.value), None)


def check_change(grant: Grant, change: Change) -> None:
    """Check the record type, name and value of a DNS change that a relay client has requested.

    The type must be TXT, the name must be allowed by `grant`, and the value must be a dns-01
    digest. Raise `Refusal` if a check fails. These checks need no API request and no DNS query.
    """
    name = change.name
    if change.type != "TXT":
        raise forbidden("Only TXT records can be changed through the relay.", name)
    if not challenge_names(grant, name):
        if is_challenge_name(name):
            raise forbidden(f"{NOT_GRANTED} To allow the request, {RUN_GRANT}.", name)
        hint = (
            "The host's ACME client may have followed a wildcard CNAME to this name. If the "
            "client is lego or Traefik, set LEGO_DISABLE_CNAME_SUPPORT=true for it."
        )
        raise forbidden(f"{NOT_GRANTED} {hint}", name)
    if change.value is not None and not is_digest(change.value):
        raise forbidden(
            "The TXT value is not a dns-01 digest. It must be 43 base64url characters.", name
        )


def challenge_names(grant: Grant, name: Name) -> list[Name]:
    """Translate the DNS name in a client's request to a list of `_acme-challenge` names.

    Suppose that _acme-challenge.app.example.com is a CNAME to acme.example.com. A client can send
    either of the two as `name`. In both cases, the result is [_acme-challenge.app.example.com].

    If several domains share the same CNAME target, the result has one item for each domain. Domains
    that `grant` does not allow are left out.
    """
    names = [chain[0] for chain in grant.chains_for(name)]
    return [*names, name] if grant.covers_challenge(name) else names


def foreign_alias_targets(grant: Grant, snapshot: AccountSnapshot) -> dict[Name, Name]:
    """Find the DNS names where a relay client's TXT record would validate someone else's domain.

    Suppose that shop.org does not belong to the client, and has this record:

        _acme-challenge.shop.org.  CNAME  acme.example.com.

    If the client could write a TXT record at acme.example.com, it could get a certificate for
    shop.org. The result maps each such target to the name of the CNAME record:

        {acme.example.com: _acme-challenge.shop.org}

    Wildcard CNAME records and longer CNAME chains are included too.
    """
    own_sources = {chain[0] for chain in grant.chains}

    def is_foreign(source: Name) -> bool:
        return source not in own_sources and not grant.covers(source.parent())

    records_by_zone = [snapshot.zone_records(zone) for zone in snapshot.records_by_zone]
    pending: list[tuple[Name, Name]] = []
    for chain in snapshot.granted_aliases:
        if is_foreign(chain[0]):
            pending += [(target, chain[0]) for target in chain[1:]]
    for zone_records in records_by_zone:
        for source, targets in zone_records.aliases.items():
            if (is_challenge_name(source) or source.is_wild()) and is_foreign(source):
                pending += [(target, source) for target in targets]
    found: dict[Name, Name] = {}
    while pending:
        name, origin = pending.pop()
        if name not in found:
            found[name] = origin
            for zone_records in records_by_zone:
                for source in [name, *zone_records.wildcards_above(name)]:
                    pending += [(each, origin) for each in zone_records.aliases.get(source, [])]
    return found


def domains_of(alias: Name) -> str:
    """Return text that says which domains have their challenges redirected by a CNAME record.

    `alias` is the name of the CNAME record. For example:

    - A CNAME record at _acme-challenge.example.com gives "example.com".
    - A CNAME record at *.example.com gives "subdomains of example.com".
    """
    domain = show(alias.parent())
    return f"subdomains of {domain}" if alias.is_wild() else domain


def visible_records(
    grant: Grant, zone: Zone, snapshot: AccountSnapshot, owned_records: Iterable[OwnedRecord]
) -> list[Record]:
    """Return the DNS records that a relay client is allowed to see in a zone.

    The client sees:

    - The TXT records that the client has created.
    - The CNAME and NS records that affect the client's domains.
    - Some wildcard DNS records, as explained below.

    If app.example.com gets its address from *.example.com, creating _acme-challenge.app.example.com
    would stop app.example.com from resolving (RFC 4592). When the relay would refuse a challenge
    for this reason, it shows the wildcard, so that the client can explain the problem to the user.
    """
    zone_records = snapshot.zone_records(zone)
    shown = []
    # A TXT record that was added to a wildcard name is shown with the name that the CA queries.
    for owned in owned_records:
        for record in zone_records.find(Entry(zone, owned.record_name, "TXT", owned.value)):
            shown.append(record._replace(name=owned.name))
    names = {name for chain in grant.chains for name in chain}
    names.update(map(challenge_name, grant.subtrees))
    names = {name for name in names if name.is_subdomain(zone.name)}
    names_and_parents = {above for name in names for above in ancestors(name)}
    for record in zone_records.records:
        if record.type in ("CNAME", "NS") and not record.name.is_wild():
            is_needed = record.name in (names if record.type == "CNAME" else names_and_parents)
            if record.name != zone.name and (is_needed or grant.covers(record.name)):
                shown.append(record)

    conflicts = (find_wildcard_conflict(zone_records, zone.name, name) for name in names)
    wildcards = {conflict.wildcard for conflict in conflicts if conflict}
    wildcards.update(each for each in zone_records.wildcards if grant.covers(each.parent()))
    for wildcard in sorted(wildcards):
        # A challenge record can stop a wildcard from matching a host, which then goes offline. The
        # relay refuses the record unless the user accepts the outage (`allow_hiding`), or the relay
        # can avoid the outage by writing the TXT record at the wildcard.
        if snapshot.allow_hiding or not _wildcard_refusal_reason(
            wildcard, [], grant, zone, snapshot
        ):
            continue
        for record in zone_records.user_records(wildcard):
            shown.append(record._replace(content="") if record.type == "TXT" else record)
        # The host also needs to know which of its names exist at the wildcard's level, because
        # those names do not depend on the wildcard. An empty TXT record shows that a name exists
        # without revealing its data.
        for name in zone_records.permanent_names:
            is_sibling = name.labels[1:] == wildcard.labels[1:] and not name.is_wild()
            if is_sibling and (name in names_and_parents or grant.covers(name)):
                shown.append(Record(zone, 0, name, "TXT", ""))
    return shown


def _granted_target(grant: Grant, request: Request, snapshot: AccountSnapshot) -> Name:
    """Return the name where the CA will find the requested TXT record.

    This is normally the name in the request. If that name is a CNAME, return the final target of
    the CNAME chain. Raise `Refusal` if the client is not allowed to write a TXT record there.
    """
    for chain in grant.chains_for(request.name):
        if request.resolved_names.get(chain[0]) == chain[-1]:
            return chain[-1]
    target = request.resolved_names.get(request.name)
    if not grant.covers_challenge(request.name):
        log_message = " ".join(
            f"A CNAME or NS record has changed since you granted {show(source.parent())} to this "
            f"host. The CA now looks for the TXT record at {show(end)}, where the grant does not "
            f"allow it. If the change is correct, run `{_grant_command(grant, source.parent())}`."
            for source, end in request.resolved_names.items()
        )
        raise forbidden(MOVED, request.name, log_message)
    if target is None:
        reason = (
            "The requested name does not resolve to a zone in the relay's FreeNS account. "
            "Check the name's delegation and CNAME records."
        )
        raise forbidden(reason, request.name)
    if not grant.may_write(target):
        reason = (
            "The requested name is a CNAME, and this host may not write TXT records at its target. "
            f"To allow that, {RUN_GRANT}."
        )
        log_message = (
            f"The requested name is a CNAME to {show(target)}, where the host is not allowed to "
            "write TXT records. To allow the host to write at the CNAME's target, run "
            f"`{_grant_command(grant, request.name.parent())}`."
        )
        raise forbidden(reason, request.name, log_message)
    if alias := foreign_alias_targets(grant, snapshot).get(target):
        reason = (
            "A TXT record at this name would also validate another domain (see the relay's log). "
            f"To accept that, {RUN_GRANT}."
        )
        log_message = (
            f"The TXT record would also validate {domains_of(alias)}, which the host's grant does "
            f"not include. This is because {show(alias)} is an alias (CNAME) of {show(target)}. "
            "To fix this, point that CNAME at another name. To accept the risk instead, turn off "
            "this check for the requested domain with "
            f"`{_grant_command(grant, request.name.parent())}`."
        )
        raise forbidden(reason, request.name, log_message)
    return target


def _grant_command(grant: Grant, domain: Name) -> str:
    return shlex.join(["freens-acme", "grant", grant.host, show(domain), "--add"])


def _wildcard_refusal_reason(
    wildcard: Name, values: Collection[str], grant: Grant, zone: Zone, snapshot: AccountSnapshot
) -> str | None:
    """Check whether a relay client is allowed to write a TXT record at a wildcard DNS name.

    Return None if the record is allowed, or else the reason for refusing it.

    A wildcard such as *.example.com answers the `_acme-challenge` queries for many domains, so one
    TXT record there validates all of them. The client therefore needs permission for all of those
    domains.
    """
    # A TXT record at the wildcard would also validate an unrelated domain if that domain has a
    # CNAME record such as `_acme-challenge.example.org CNAME x.example.com`.
    base = wildcard.parent()
    if not grant.covers(base):
        return (
            f"that record would validate every name under {show(base)}, and host {grant.host} is "
            "not granted all of those names"
        )
    zone_records = snapshot.zone_records(zone)
    for target, alias in foreign_alias_targets(grant, snapshot).items():
        if target.is_subdomain(base):
            missing = names_created_by(zone_records, zone.name, target)
            if target == wildcard or (missing and missing[0].parent() == base):
                return (
                    f"that record would also validate {domains_of(alias)}, which the host's grant "
                    f"does not include. This is because {show(alias)} is an alias (CNAME) of "
                    f"{show(target)}, which matches {show(wildcard)}"
                )
    return why_unusable(zone_records, wildcard, values)
