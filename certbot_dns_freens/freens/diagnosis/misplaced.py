"""Explain why a challenge record cannot be created in the FreeNS account, and suggest a fix.

The CA looks up a name such as _acme-challenge.app.example.com, and follows any CNAME records. The
CNAME chain must end in one of the account's zones, and that zone must be delegated to FreeNS.

When this rule is broken, this module finds the cause and suggests the safest fix. For example,
example.com might be hosted at another DNS provider. Adding one CNAME record at that provider is
safer than moving the whole domain.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dns.name import Name

from ..dns_facts import Delegation, Lookup, NoAddress, ResolverFailed, names_of
from ..errors import Diagnosis, FreensError, Misplaced, Unanswered, Undelegated, counted, numbered
from ..names import CHALLENGE_LABEL, ancestors, below, is_challenge_name, show
from ..records import Record, Zone, record_line
from .delegation import (
    INACTIVE,
    delegation_records,
    explain_failed_lookup,
    is_registry,
    where_to_change,
)

MAX_ALIASES = 10


class MisplacedName(NamedTuple):
    """Facts for an error message about a challenge that is outside the user's FreeNS zones.

    The facts include the CNAME chain of the `_acme-challenge` name, and the name servers at the end
    of that chain.
    """

    # The challenge name, followed by the target of each CNAME record.
    chain: Sequence[Name]
    # The iterative lookup of the name at the end of the CNAME chain.
    lookup: Lookup
    # The zone of the account that contains the end of the chain, and the delegation of that zone.
    zone: Zone | None
    zone_delegation: Delegation | None
    # The NS records in that zone that delegate the end of the chain to other name servers.
    subzone_ns_records: Sequence[Record]
    # True if the challenge name itself is in a zone that FreeNS serves for the account.
    starts_in_account: bool
    # Some zones of the account that a new CNAME record could point to.
    alias_target_zones: Mapping[Name, Delegation | None]
    # The records to add with that CNAME record, so that hosts under a wildcard still resolve.
    host_records: Sequence[str]
    # A description of the account, for messages.
    account: str
    through_relay: bool
    # True if the `zone` setting limits the search to one zone of the account.
    is_limited_to_one_zone: bool


def explain_misplaced(facts: MisplacedName) -> Misplaced:
    """Build the error for an `_acme-challenge` name that the user's FreeNS zones do not serve.

    The error says why the CA would not find the TXT record at FreeNS, and how to fix that.
    """
    zone = facts.zone
    error_class = Misplaced
    if facts.subzone_ns_records:
        found = _explain_delegated_subzone(facts)
    elif zone and facts.zone_delegation and zone.name.is_subdomain(facts.lookup.zone_cut.name):
        error_class = Undelegated
        found = explain_undelegated(zone, facts.zone_delegation, _suggest_alias(facts))
    elif facts.through_relay:
        found = not_granted(facts.chain[-1:]).diagnosis
    else:
        found = _explain_name_outside_account(facts)
    problem = found.problem
    if len(facts.chain) > 1:
        first, last = show(facts.chain[0]), show(facts.chain[-1])
        problem = f"{first} is an alias (CNAME) of {last}. {problem}"
    return error_class(problem, found.remedy, found.records)


def explain_undelegated(
    zone: Zone, zone_delegation: Delegation, alias: Diagnosis | None = None
) -> Diagnosis:
    """Explain that a FreeNS zone is not delegated to FreeNS, and suggest a fix.

    The usual fix is to change the zone's NS records.

    If the zone is a registered domain (example.com) that another DNS provider serves, new NS
    records could break its website and mail. The message then recommends an `_acme-challenge` CNAME
    record instead. `alias` holds the instructions for adding that record.
    """
    lookup = zone_delegation.lookup
    zone_cut = lookup.zone_cut
    name = show(zone.name)
    servers = names_of(zone_cut.servers[:4])
    records = delegation_records(zone.name)
    if unregistered := _explain_unregistered_domain(lookup):
        return unregistered
    replace_ns = f"{where_to_change(zone_cut)}, replace the NS records of {name} with:"
    if zone_cut.name == zone.name and isinstance(lookup.error, NoAddress):
        problem = f"The zone {name} is delegated to name servers that do not exist: {servers}."
        return Diagnosis(problem, replace_ns, records)
    if zone_cut.name == zone.name and zone_delegation.foreign == zone_cut.servers:
        problem = f"The zone {name} is delegated to {servers}, not to FreeNS."
        if alias and is_registry(zone_cut.parent_name) and not lookup.error:
            remedy = (
                "You can keep that DNS provider, and redirect just the challenges to FreeNS. This "
                "is safer than moving the whole domain (see docs/zone.md#move-a-whole-domain). "
                f"{alias.remedy}"
            )
            return Diagnosis(problem, remedy, alias.records)
        return Diagnosis(
            problem, f"First copy the records of {name} to FreeNS. {replace_ns}", records
        )
    at_freens = zone_delegation.foreign != zone_cut.servers and not isinstance(
        lookup.error, NoAddress
    )
    if at_freens and not zone_cut.is_root_or_tld and (lookup.error or zone_cut.name == zone.name):
        inactive = "" if zone.active else f" {INACTIVE}"
        cause = lookup.error or "they return no SOA record"
        return Diagnosis(
            f"The name servers of {name} do not serve that zone: {cause}.{inactive}",
            "Check the zone in your FreeNS account. If you have just created the zone, "
            "try again in a minute.",
        )
    if lookup.error:
        return _explain_zone_not_served(lookup)
    problem = f"The zone {name} is in your FreeNS account, but is not delegated to FreeNS."
    delete_copy = ""
    if lookup.found("SOA"):
        problem += (
            f" Instead, the DNS provider of {show(zone_cut.name)} serves its own copy of the zone."
        )
        delete_copy = f" Next, delete the other provider's copy of {name}."
    return Diagnosis(
        problem,
        f"First copy any existing records of {name} and its subdomains to FreeNS.{delete_copy} "
        f"Then add these NS records to the zone {show(zone_cut.name)}:",
        records,
    )


def not_granted(chain: Sequence[Name]) -> Misplaced:
    """Build the error for a TXT record that this machine has no permission to create.

    The error occurs only if this machine sends its API requests through a relay server, which
    allows only certain names. `chain` is the `_acme-challenge` name, followed by any CNAME targets.
    """
    subject = " -> ".join(map(show, chain))
    return Misplaced(
        f"The relay does not let this host write TXT records at {subject}.",
        "If you have added the domain recently, or changed its _acme-challenge CNAME record, run "
        "`freens-acme grant HOST DOMAIN --add` on the relay's server.",
    )


def extend_chain(chain: Sequence[Name], target: Name) -> tuple[Name, ...]:
    """Return a chain of CNAME names with `target` appended.

    Raise `Misplaced` if the target is invalid, creates a loop, or makes the chain too long.
    """
    if len(target) < 2:
        raise Misplaced(
            f"The CNAME record at {show(chain[-1])} does not point to a valid domain name.",
            "Correct the target of that record.",
        )
    if target in chain:
        loop = " -> ".join(map(show, [*chain, target]))
        raise Misplaced(f"CNAME loop: {loop}.", "Remove one of these CNAME records.")
    if len(chain) > MAX_ALIASES:
        raise Misplaced(
            f"The name {show(chain[0])} starts a chain of more than {MAX_ALIASES} CNAME records, "
            "which is too long.",
            f"Point the CNAME record {show(chain[0])} directly at the last name in the chain.",
        )
    return (*chain, target.canonicalize())


def cname_lookup_failed(lookup: Lookup, account: str, cause: FreensError) -> Unanswered:
    """Build the error for an `_acme-challenge` name whose CNAME record could not be looked up.

    The name is hosted outside FreeNS, so it needs a CNAME record that points to FreeNS. Call this
    after two lookups of that record have failed: a direct query to the name servers, and a query
    through the local resolver.

    - `lookup`: the result of the direct query.
    - `account`: text that describes the user's zones, such as "any zone of your FreeNS account".
    - `cause`: the error from the local resolver.
    """
    found = explain_failed_lookup(lookup, "record", "").diagnosis
    problem = (
        f"The name {show(lookup.name)} is not in {account}. The name might be a CNAME that points "
        f"to FreeNS, but this could not be checked: {cause}."
    )
    # If both attempts failed because of the resolver, one explanation is enough.
    if not isinstance(lookup.error, ResolverFailed):
        problem += f" A direct lookup at the name servers failed too. {found.problem.strip()}"
    return Unanswered(problem, found.remedy)


def _explain_delegated_subzone(facts: MisplacedName) -> Diagnosis:
    """Explain that NS records delegate the challenge name away from FreeNS.

    For example, the user's FreeNS zone example.com might delegate app.example.com to another DNS
    provider. The CA would ask that provider for _acme-challenge.app.example.com.
    """
    name = facts.chain[-1]
    ns_record = facts.subzone_ns_records[0]
    records = "; ".join(
        record_line(r.name, r.type, r.content) for r in facts.subzone_ns_records[:4]
    )
    problem = (
        f"Cannot create {show(name)} in your FreeNS account, because the name is delegated to "
        f"other name servers by `{records}`."
    )
    if facts.lookup.error and not facts.lookup.port_53_blocked:
        problem += f" The delegation does not work: {facts.lookup.error}."
    else:
        problem += (
            " The delegated zone may be at another DNS provider or in another FreeNS account."
        )
        if not is_challenge_name(ns_record.name):
            # Deleting the NS records would take a working subzone offline.
            alias = _suggest_alias(facts)
            return Diagnosis(problem, alias.remedy, alias.records)
    return Diagnosis(
        problem, "If nothing else needs the delegation, delete that NS record in FreeNS."
    )


def _explain_name_outside_account(facts: MisplacedName) -> Diagnosis:
    name = facts.chain[-1]
    alias = _suggest_alias(facts)
    fault = _explain_unregistered_domain(facts.lookup)
    if not fault and facts.lookup.error:
        fault = _explain_zone_not_served(facts.lookup)
    if fault and len(facts.chain) == 1:
        return fault
    problem = fault.problem if fault else f"The name {show(name)} is not in {facts.account}."
    if len(facts.chain) > 1 and facts.starts_in_account:
        return Diagnosis(
            problem, "If nothing else needs the alias, delete that CNAME record in FreeNS."
        )
    remedy = alias.remedy
    if facts.is_limited_to_one_zone and not fault:
        remedy = (
            "If that setting is wrong, correct or remove it. If the setting is right, you need a "
            f"CNAME record. {remedy}"
        )
    return Diagnosis(problem, remedy, alias.records)


def _suggest_alias(facts: MisplacedName) -> Diagnosis:
    """Return instructions for pointing an `_acme-challenge` name to FreeNS with a CNAME record.

    The CNAME target must be in a zone that is delegated to FreeNS. If the account has no such zone,
    the instructions first explain how to delegate a zone.
    """
    source = facts.chain[0]
    domain = show(source).removeprefix(f"{CHALLENGE_LABEL}.")
    if len(facts.chain) == 1:
        action = "add the CNAME record below"
    else:
        action = "replace the existing CNAME record with the one below"
    steps = []
    records = []
    zones = facts.alias_target_zones
    ready = [
        zone
        for zone, zone_delegation in zones.items()
        if not (zone_delegation and zone_delegation.is_not_served_by_freens)
    ]
    # A name that does not exist yet can be delegated without taking anything offline.
    unused = [
        zone
        for zone, zone_delegation in zones.items()
        if zone_delegation
        and zone_delegation.lookup.is_nxdomain
        and not is_registry(zone_delegation.lookup.zone_cut.name)
    ]
    candidates = ready or unused
    target_zone = candidates[0] if candidates else below(source.parent(), "acme")
    if facts.host_records:
        steps.append(
            f"At the DNS provider of {domain}, add the first "
            f"{counted(len(facts.host_records), 'record')} below. {domain} depends on a wildcard "
            "record, and would otherwise stop resolving when you add the CNAME record."
        )
    if not (ready or unused):
        steps.append(f"Add the zone {show(target_zone)} to your FreeNS account.")
    if not ready:
        steps.append(
            f"At the DNS provider of {show(target_zone.parent())}, add the NS records below, "
            f"which delegate {show(target_zone)} to FreeNS."
        )
        records = delegation_records(target_zone)
    steps.append(
        f"At the DNS provider of {domain}, {action}. The new record points to a name inside your "
        f"FreeNS zone {show(target_zone)}, where the TXT record will be created."
    )
    records.append(f"{source} CNAME {CHALLENGE_LABEL}.{domain}.{target_zone}")
    remedy = steps[0]
    if len(steps) > 1:
        remedy = f"Follow these steps to send the challenges to FreeNS: {numbered(steps)}"
    return Diagnosis("", remedy, [*facts.host_records, *records])


def _explain_unregistered_domain(lookup: Lookup) -> Diagnosis | None:
    """Return an error message if a DNS lookup shows that the domain is not registered.

    This is the case if the root or TLD name servers answered NXDOMAIN. For any other lookup result,
    return None.
    """
    if not (lookup.is_nxdomain and is_registry(lookup.zone_cut.name)):
        return None
    if len(lookup.zone_cut.name) == 1:
        return Diagnosis(
            f"There is no top-level domain {lookup.name.split(2)[1]}",
            "Check the spelling of the domain name.",
        )
    domain = [name for name in ancestors(lookup.name) if not is_registry(name)] or [lookup.name]
    return Diagnosis(
        f"The domain {show(domain[-1])} is not registered, or is suspended. The name servers of "
        f".{show(lookup.zone_cut.name)} answer that the domain does not exist.",
        "Check the spelling. If the domain has expired or is on hold, renew it at its registrar.",
    )


def _explain_zone_not_served(lookup: Lookup) -> Diagnosis:
    zone_cut = lookup.zone_cut
    zone = show(zone_cut.name)
    return Diagnosis(
        f"Cannot get an answer for the zone {zone} from its name servers "
        f"({names_of(zone_cut.servers[:4])}): {lookup.error}.",
        f"Check that the zone exists at its DNS provider. {where_to_change(zone_cut)}, "
        f"check the NS records of {zone}.",
    )
