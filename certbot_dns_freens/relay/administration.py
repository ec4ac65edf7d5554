"""Granting, revoking and rotating: the rules for a host's names and its secret."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dns.name import Name

from ..console import logger, report
from ..freens.api import Account
from ..freens.dns_client import DnsClient
from ..freens.errors import Diagnosis, FreensError
from ..freens.names import (
    base_of,
    below,
    challenge_name,
    parse_name,
    placeholder_digest,
    show,
)
from ..freens.placement import Placer
from ..times import timestamp
from .decision import Facts, Request, decide, foreign_alias_targets
from .hosts_file import Damaged, editing
from .permissions import SUBTREE, Chain, Grant, Grants, describe, new_secret
from .refusals import Refusal


class Names(NamedTuple):
    """The names that a command gives or takes."""

    domains: list[Name]
    subtrees: list[Name]


def grant_names(
    account: Account,
    dns: DnsClient,
    path: Path,
    host: str,
    names: Names,
    *,
    add: bool,
    replaces: bool,
) -> None:
    """Give a host these names and print its new secret, or with `add`, add them to its grant."""
    placer = Placer(account, dns, for_relay=True)
    sources = dict.fromkeys(map(challenge_name, names.domains))
    chains = tuple(_follow(placer, dns, source) for source in sources)
    samples = [chain for base in names.subtrees for chain in _try_subtree(placer, account, base)]
    granted = Grant(host, new_secret(), chains, tuple(dict.fromkeys(names.subtrees)))
    with editing(path) as edit:
        if add:
            before = edit.existing(host, "Grant it its names without --add.")
            grant = _merged(before, granted)
            edit.store(host, grant)
        elif host in edit.grants and not replaces:
            raise FreensError(
                f"{path} already has the host {host}, so nothing was changed.",
                "Use --add to give it more names, or --replace to end its secret and its names.",
            )
        else:
            grant = granted
            # If nobody gets the secret, the old grant stands.
            edit.store(host, grant, lambda: report(grant.secret))
            if host in edit.grants:
                _tell_of_losses(edit.grants[host], grant)
    _tell_of_names(granted, names)
    for other in edit.grants.values():
        if other.host != host:
            _warn_of_sharing(granted, other)
    everyone = Grants({**edit.grants, host: grant})
    try:
        _warn_of_refusals(account, everyone, grant, [*chains, *samples])
    except FreensError as error:  # the grant is stored, so this must not look like a failure
        logger.warning("%s", error)


def _merged(before: Grant, added: Grant) -> Grant:
    """Add names to a grant. One that is given again gets its alias as that is now."""
    sources = {chain[0] for chain in added.chains}
    kept = [chain for chain in before.chains if chain[0] not in sources]
    subtrees = dict.fromkeys([*before.subtrees, *added.subtrees])
    return replace(before, chains=(*kept, *added.chains), subtrees=tuple(subtrees))


def _follow(placer: Placer, dns: DnsClient, name: Name) -> Chain:
    """Return a name's aliases, unless a value at their end would prove other names too."""
    chain = placer.place(name).chain
    for source, target in zip(chain, chain[1:]):
        if target.is_wild():
            raise FreensError(
                f"{show(source)} is an alias of {show(target)}, a wildcard: a host that could "
                "write there could get a certificate for every name under it.",
                "Point that CNAME at a name of its own.",
            )
        parse_name(show(target))  # or the hosts file could not be read again
        if dns.is_wildcard_cname(source, target):
            raise FreensError(
                f"{show(source)} leads to {show(target)} through a * CNAME, which is no alias: "
                "a host that could write there could get a certificate for every name under it.",
                f"Add a CNAME at {show(source)} itself, with a target of its own.",
            )
    return chain


def _try_subtree(placer: Placer, account: Account, base: Name) -> list[Chain]:
    """Place a new name in a subtree, as its host will."""
    if account.zone_for(base):
        return [placer.place(challenge_name(below(base, "any-new-name"))).chain]
    if not any(zone.is_subdomain(base) for zone in account.zones()):
        raise FreensError(
            f"{show(base)} is in no zone of {account.describe()}.",
            "A subtree has to be at FreeNS. Grant a name that has an alias by itself.",
        )
    return []


def _tell_of_losses(before: Grant, grant: Grant) -> None:
    logger.info("This replaces the earlier secret and names of %s.", grant.host)
    sources = {chain[0] for chain in grant.chains}
    domains = [chain[0].parent() for chain in before.chains if chain[0] not in sources]
    lost = [show(domain) for domain in domains if not grant.covers(domain)]
    lost += [SUBTREE + show(base) for base in before.subtrees if not grant.covers(base)]
    if lost:
        logger.warning("It took away %s. With --add, names and secret stay.", ", ".join(lost))


def _tell_of_names(grant: Grant, names: Names) -> None:
    for chain in grant.chains:
        place = f"at {show(chain[-1])}, for {show(chain[0].parent())}"
        logger.info("%s may write TXT records %s.", grant.host, place)
    for base in grant.subtrees:
        logger.info("%s may get certificates for %s and all below it.", grant.host, show(base))
    for domain in names.domains:
        if domain.is_wild() and not grant.covers(domain):
            base = domain.parent()
            logger.info(
                f"{show(domain)} covers that wildcard's certificate and {show(base)}, but no "
                f"certificate for a name below it. For those, grant '{SUBTREE}{show(base)}'."
            )


def _warn_of_sharing(grant: Grant, other: Grant) -> None:
    for chain in grant.chains:
        for theirs in other.chains:
            if theirs[-1] == chain[-1] and theirs[0] != chain[0]:
                logger.warning(
                    "%s writes there too (%s), so each can get the other's certificate.",
                    other.host,
                    describe(theirs),
                )
    for outer, inner in [(grant, other), (other, grant)]:
        inside = [describe(chain) for chain in inner.chains if any(map(outer.covers, chain))]
        inside += [SUBTREE + show(base) for base in inner.subtrees if outer.covers(base)]
        if inside:
            names = ", ".join(inside)
            logger.warning("The subtree of %s takes in %s, of %s.", outer.host, names, inner.host)
        # dns-01 proves a name and its wildcard with the same record.
        bases = {chain[0].parent() for chain in outer.chains}
        for domain in [*(chain[0].parent() for chain in inner.chains), *inner.subtrees]:
            if domain.parent() in bases:
                logger.warning(
                    f"{outer.host} can get a certificate for *.{show(domain.parent())}, which "
                    f"covers {show(domain)}, of {inner.host}."
                )


def _warn_of_refusals(account: Account, grants: Grants, grant: Grant, chains: list[Chain]) -> None:
    """Ask the relay's rules now, so that the owner can act before a renewal is refused."""
    zones = account.all_zones() if grant.subtrees else account.zones()
    listings = account.listings(zones.values())
    facts = Facts(account.zones(), listings, grants.aliases, account.settings.allow_hiding)
    shared = foreign_alias_targets(grant, facts)
    for chain in chains:
        try:
            decide(grant, Request(chain[0], placeholder_digest(0), {chain[0]: chain[-1]}), facts)
        except Refusal as refusal:
            advice = refusal.detail if isinstance(refusal.detail, Diagnosis) else refusal.reason
            logger.warning("The relay will refuse %s. %s", show(chain[0].parent()), advice)
        else:
            if chain[-1] in shared:
                problem = f"The alias of another name leads to {show(chain[-1])} too"
                logger.warning("%s, so %s can prove that name.", problem, grant.host)


def rotate(path: Path, host: str, overlap: int) -> None:
    """Print a new secret for a host. The old one works for `overlap` seconds more."""
    with editing(path) as edit:
        before = edit.existing(host, "Nothing was changed.")
        ends = math.ceil(time.time()) + overlap if overlap else 0
        grant = replace(before, secret=new_secret(), old_secret=before.secret, overlap_ends=ends)
        edit.store(host, grant, lambda: report(grant.secret))
    if before.old_secret in before.secrets:
        logger.warning("The secret from before the last rotation has now ended.")
    if overlap:
        logger.info("The old secret of %s works until %s.", host, timestamp(ends))
    else:
        logger.info("The old secret of %s has ended.", host)


def revoke(path: Path, host: str, names: Names) -> None:
    """Take these names from a host, or remove the host if there are none."""
    try:
        with editing(path) as edit:
            before = edit.existing(host, "Nothing was revoked.")
            grant = _without(before, names) if any(names) else None
            edit.store(host, grant)
    except Damaged as error:
        consequence = f"Nothing was revoked, so the secret of {host} still works."
        raise FreensError(
            f"{error.diagnosis.sentences} {consequence}",
            f"To end it now, delete the [{host}] section by hand: a running relay heeds that even "
            "in a damaged file.",
        ) from None
    if grant is None:
        logger.info("Revoked %s.", host)
        return
    logger.info("%s now has: %s.", host, ", ".join(grant.names) or "no names")
    for name in [*map(base_of, names.domains), *names.subtrees]:
        if grant.covers(name):
            logger.warning("A subtree of %s still covers %s.", host, show(name))


def _without(grant: Grant, names: Names) -> Grant:
    sources = list(map(challenge_name, names.domains))
    held = [chain[0] for chain in grant.chains]
    unknown = [show(source.parent()) for source in sources if source not in held]
    unknown += [SUBTREE + show(base) for base in names.subtrees if base not in grant.subtrees]
    if unknown:
        raise FreensError(
            f"{unknown[0]} is not among the names of {grant.host}, so nothing was revoked.",
            f"It has: {', '.join(grant.names) or 'none'}. A subtree can only go as a whole.",
        )
    chains = tuple(chain for chain in grant.chains if chain[0] not in sources)
    subtrees = tuple(base for base in grant.subtrees if base not in names.subtrees)
    return replace(grant, chains=chains, subtrees=subtrees)
