"""The `grant`, `revoke` and `rotate` commands, which control which machines may use the relay.

Each command edits the relay's hosts.ini. That file lists every relay client, with its secret and
the domain names that it is allowed to get certificates for.
"""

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
from ..freens.errors import FreensError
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
from .decision import AccountSnapshot, Request, decide, domains_of, foreign_alias_targets
from .hosts_file import InvalidHostsFile, editing
from .permissions import SUBTREE, CnameChain, Grant, Grants, describe, new_secret
from .refusals import Refusal


class Names(NamedTuple):
    """The domain names that the user passed to the `grant` command or the `revoke` command.

    `subtrees` holds the names that were written as `**.NAME`, which means NAME and all of its
    subdomains. `domains` holds all other names.
    """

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
    """Allow the relay client `host` to get certificates for `names`.

    The permission is saved in the relay's list of clients, the file at `path`. There are three
    modes:

    - By default, create a new client and print its secret.
    - If `add` is true, add the names to an existing client, and keep its secret.
    - If `replaces` is true, replace both the secret and all names of an existing client.
    """
    placer = Placer(account, dns, for_relay=True)
    sources = dict.fromkeys(map(challenge_name, names.domains))
    chains = tuple(_follow_cnames(placer, dns, source) for source in sources)
    samples = [chain for base in names.subtrees for chain in _sample_chains(placer, account, base)]
    granted = Grant(host, new_secret(), chains, tuple(dict.fromkeys(names.subtrees)))
    with editing(path) as edit:
        if add:
            before = edit.existing(
                host,
                "--add only adds domains to an existing host. To create the host, run the same "
                "command without --add.",
            )
            grant = _merged(before, granted)
            edit.store(host, grant)
        elif host in edit.grants and not replaces:
            raise FreensError(
                f"{path} already has the host {host}, so nothing was changed.",
                "Use --add to grant the host more names. Use --replace to replace all of its "
                "names and create a new secret.",
            )
        else:
            grant = granted
            # Print the secret before the file is replaced. If printing fails, the previous grant
            # stays valid.
            edit.store(host, grant, lambda: report(grant.secret))
            if host in edit.grants:
                _report_replacement(edit.grants[host], grant)
    _report_granted_names(granted, names)
    for other in edit.grants.values():
        if other.host != host:
            _warn_about_overlaps(granted, other)
    all_grants = Grants({**edit.grants, host: grant})
    try:
        _warn_about_refusals(account, all_grants, grant, [*chains, *samples])
    # The grant is already saved, so the command must not report a failure.
    except FreensError as error:
        logger.warning("%s", error)


def _merged(before: Grant, added: Grant) -> Grant:
    """Combine a relay client's current permissions (`before`) with new ones (`added`).

    The client's secret does not change.

    The permission for a domain includes the target of the domain's `_acme-challenge` CNAME record,
    if there is one. If a domain is in both arguments, the newer target from `added` is used.
    """
    sources = {chain[0] for chain in added.chains}
    kept = [chain for chain in before.chains if chain[0] not in sources]
    subtrees = dict.fromkeys([*before.subtrees, *added.subtrees])
    return replace(before, chains=(*kept, *added.chains), subtrees=tuple(subtrees))


def _follow_cnames(placer: Placer, dns: DnsClient, name: Name) -> CnameChain:
    """Follow CNAME records from an `_acme-challenge` name, and return every name in the chain.

    Raise an error if the chain uses a wildcard DNS record. With `*.example.com CNAME
    web.example.com`, for example, the challenges of many domains all end at web.example.com. A
    relay client that can write there could get a certificate for any of them.
    """
    chain = placer.place(name).chain
    for source, target in zip(chain, chain[1:]):
        if target.is_wild():
            raise FreensError(
                f"Cannot grant the domain {show(name.parent())} to a host, because the CNAME "
                f"record at {show(source)} points to the wildcard {show(target)}. If the host "
                "could write TXT records at the wildcard, it could get a certificate for every "
                "name that the wildcard matches.",
                "Point the CNAME record at a name that is not a wildcard and that no other "
                "domain uses.",
            )
        # Reject a name that could not be parsed when the hosts file is read back.
        parse_name(show(target))
        if dns.is_wildcard_cname(source, target):
            raise FreensError(
                f"Cannot grant the domain {show(name.parent())} to a host, because {show(source)} "
                "matches a wildcard CNAME record. That record sends the challenges of many "
                f"domains to {show(target)}, so the host could get certificates for all of those "
                "domains.",
                f"Add a separate CNAME record for {show(source)}, with a target that no other "
                "domain uses.",
            )
    return chain


def _sample_chains(placer: Placer, account: Account, base: Name) -> list[CnameChain]:
    """Make up a subdomain of `base`, and look up where its challenge record would go.

    Use this to test whether a relay client could get certificates for new subdomains. If `base` is
    example.com, look up _acme-challenge.any-new-name.example.com.

    - If FreeNS hosts `base`, return a list with one item: the CNAME chain of the made-up name.
    - If FreeNS hosts only some subdomains of `base`, there is nothing to test. Return an empty
      list.
    - If FreeNS hosts no part of `base`, raise an error.
    """
    if account.zone_for(base):
        return [placer.place(challenge_name(below(base, "any-new-name"))).chain]
    if not any(zone.is_subdomain(base) for zone in account.zones()):
        raise FreensError(
            f"Cannot grant {SUBTREE}{show(base)} (the domain and all its subdomains), because "
            f"{show(base)} is not in {account.describe()}.",
            f"If {show(base)} is hosted elsewhere, and sends its challenges to FreeNS with a CNAME "
            f"record, grant {show(base)} without the prefix `{SUBTREE}`.",
        )
    return []


def _report_replacement(before: Grant, grant: Grant) -> None:
    logger.info("Host %s now has a new secret and a new list of granted names.", grant.host)
    sources = {chain[0] for chain in grant.chains}
    domains = [chain[0].parent() for chain in before.chains if chain[0] not in sources]
    lost = [show(domain) for domain in domains if not grant.covers(domain)]
    lost += [SUBTREE + show(base) for base in before.subtrees if not grant.covers(base)]
    if lost:
        logger.warning(
            "Because of --replace, host %s can no longer get certificates for %s. To undo this, "
            "run `freens-acme grant` again for those names, with --add instead of --replace. The "
            "host then keeps its other names and its new secret.",
            grant.host,
            ", ".join(lost),
        )


def _report_granted_names(grant: Grant, names: Names) -> None:
    for chain in grant.chains:
        logger.info(
            "Host %s may write TXT records at %s, to get certificates for %s.",
            grant.host,
            show(chain[-1]),
            show(chain[0].parent()),
        )
    for base in grant.subtrees:
        logger.info(
            "Host %s may get certificates for %s and all of its subdomains.", grant.host, show(base)
        )
    for domain in names.domains:
        if domain.is_wild() and not grant.covers(domain):
            base = domain.parent()
            logger.info(
                f"The grant {show(domain)} allows a wildcard certificate, and a certificate for "
                f"{show(base)} itself. It does not allow separate certificates for subdomains, "
                f"such as www.{show(base)}. To allow those too, grant '{SUBTREE}{show(base)}', "
                "with two asterisks."
            )


def _names_within(grant: Grant, base: Name) -> list[str]:
    """Return those of a relay client's domains that fall under `base`, as strings.

    A domain falls under `base` through its own name, or through its CNAME target. For example, if
    `base` is example.com, the result can include:

    - app.example.com, because it is a subdomain of `base`.
    - shop.org, if _acme-challenge.shop.org is a CNAME to acme.example.com.
    """
    chains = [chain for chain in grant.chains if any(name.is_subdomain(base) for name in chain)]
    subtrees = [subtree for subtree in grant.subtrees if subtree.is_subdomain(base)]
    return [*map(describe, chains), *(SUBTREE + show(subtree) for subtree in subtrees)]


def _warn_about_overlaps(grant: Grant, other: Grant) -> None:
    for chain in grant.chains:
        for other_chain in other.chains:
            if other_chain[-1] == chain[-1] and other_chain[0] != chain[0]:
                logger.warning(
                    f"Hosts {grant.host} and {other.host} can get certificates for each other's "
                    f"domains. Host {grant.host} is granted {show(chain[0].parent())}, and host "
                    f"{other.host} is granted {show(other_chain[0].parent())}. Because of a CNAME "
                    f"record, both domains have their TXT records at {show(chain[-1])}."
                )
    for outer, inner in [(grant, other), (other, grant)]:
        for base in outer.subtrees:
            if names := ", ".join(_names_within(inner, base)):
                logger.warning(
                    f"The grants of hosts {outer.host} and {inner.host} overlap. Host {outer.host} "
                    f"is granted {show(base)} and all its subdomains. Host {inner.host} is "
                    f"granted {names}."
                )
        # dns-01 validates example.com and *.example.com with the same TXT record.
        bases = {chain[0].parent() for chain in outer.chains}
        for domain in [*(chain[0].parent() for chain in inner.chains), *inner.subtrees]:
            if domain.parent() in bases:
                logger.warning(
                    f"Host {outer.host} can get a certificate for *.{show(domain.parent())}. That "
                    f"certificate is also valid for {show(domain)}, which is granted to host "
                    f"{inner.host}."
                )


def _warn_about_refusals(
    account: Account, grants: Grants, grant: Grant, chains: list[CnameChain]
) -> None:
    """Simulate a challenge for each newly granted domain, and warn about any problem.

    Log a warning in two cases:

    - The relay would refuse the challenge.
    - The client could also get a certificate for a domain that was not granted. This happens if a
      CNAME record sends that domain's challenges to a name where the client can write.
    """
    zones = account.all_zones() if grant.subtrees else account.zones()
    records_by_zone = account.records_by_zone(zones.values())
    snapshot = AccountSnapshot(
        account.zones(), records_by_zone, grants.aliases, account.settings.allow_hiding
    )
    shared = foreign_alias_targets(grant, snapshot)
    for chain in chains:
        try:
            decide(grant, Request(chain[0], placeholder_digest(0), {chain[0]: chain[-1]}), snapshot)
        except Refusal as refusal:
            domain = show(chain[0].parent())
            if chain not in grant.chains:
                domain = f"new subdomains, such as {domain}"
            logger.warning(
                "The relay will refuse challenges for %s, with this error: %s",
                domain,
                refusal.log_message,
            )
        else:
            if alias := shared.get(chain[-1]):
                logger.warning(
                    f"Host {grant.host} can also get certificates for {domains_of(alias)}, which "
                    f"you did not grant. This is because {show(alias)} is an alias (CNAME) of "
                    f"{show(chain[-1])}, where {grant.host} can write TXT records. To prevent "
                    "this, change the target of that CNAME record. Other domains that you did not "
                    "grant may have the same CNAME target, so check those too."
                )


def rotate(path: Path, host: str, overlap: int) -> None:
    """Create and print a new secret for the relay client `host`.

    The previous secret remains valid for `overlap` more seconds.
    """
    with editing(path) as edit:
        before = edit.existing(host, "Nothing was changed.")
        expires_at = math.ceil(time.time()) + overlap if overlap else 0
        grant = replace(
            before, secret=new_secret(), old_secret=before.secret, overlap_ends=expires_at
        )
        edit.store(host, grant, lambda: report(grant.secret))
    if before.old_secret in before.secrets:
        logger.warning(
            "Host %s still had an older secret from an earlier rotation. That older secret has "
            "now been revoked.",
            host,
        )
    if overlap:
        logger.info(
            "The previous secret for host %s remains valid until %s.", host, timestamp(expires_at)
        )
    else:
        logger.info("The previous secret for host %s has been revoked.", host)


def revoke(path: Path, host: str, names: Names) -> None:
    """Withdraw the permission of the relay client `host` to get certificates for `names`.

    If `names` is empty, remove the client and its secret from the hosts file at `path`.
    """
    try:
        with editing(path) as edit:
            before = edit.existing(host, "Nothing was revoked.")
            grant = _without(before, names) if any(names) else None
            edit.store(host, grant)
    except InvalidHostsFile as error:
        raise FreensError(
            f"Nothing was revoked, so the secret for host {host} is still valid. The relay's "
            f"hosts file has an error. {error.diagnosis.sentences}",
            f"To revoke the secret now, open {path} in an editor and delete the [{host}] section. "
            "A running relay applies that change even if the rest of the file is invalid.",
        ) from None
    if grant is None:
        logger.info("Revoked host %s. The relay no longer accepts its secret.", host)
        return
    logger.info("Names now granted to host %s: %s.", host, ", ".join(grant.names) or "none")
    for name in [*map(base_of, names.domains), *names.subtrees]:
        if grant.covers(name):
            logger.warning(
                f"Host {host} can still get certificates for {show(name)}, because one of the "
                f"host's {SUBTREE}NAME grants includes that name."
            )


def _without(grant: Grant, names: Names) -> Grant:
    sources = list(map(challenge_name, names.domains))
    held = [chain[0] for chain in grant.chains]
    unknown = [show(source.parent()) for source in sources if source not in held]
    unknown += [SUBTREE + show(base) for base in names.subtrees if base not in grant.subtrees]
    if unknown:
        remedy = f"The host's granted names are: {', '.join(grant.names) or 'none'}."
        if grant.subtrees:
            remedy += (
                f" An entry that starts with `{SUBTREE}` includes all subdomains, and can be "
                "revoked only as a whole."
            )
        raise FreensError(
            f"Nothing was revoked, because {unknown[0]} is not one of the names granted to host "
            f"{grant.host}.",
            remedy,
        )
    chains = tuple(chain for chain in grant.chains if chain[0] not in sources)
    subtrees = tuple(base for base in grant.subtrees if base not in names.subtrees)
    return replace(grant, chains=chains, subtrees=subtrees)
