"""`freens-acme grant` and `revoke`: give a host a secret for its own names, or take it away."""

from __future__ import annotations

import logging
from argparse import Namespace

from dns.name import Name

from ..command import logger, report
from ..freens.client import Client
from ..freens.context import Context
from ..freens.diagnosis.wildcards import hidden_hosts
from ..freens.errors import FreensError
from ..freens.names import challenge_name, show
from ..freens.settings import load_settings
from ..relay.grants import Chain, Grant, changing, describe, new_secret, parse_host


def run(given: Namespace) -> int:
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        host = parse_host(given.host)
    except FreensError as error:
        given.refuse(str(error))
    if given.command == "revoke":
        with changing(given.hosts, host, None) as before:
            if host not in before:
                raise FreensError(f"{given.hosts} has no host {host}.", "Nothing was revoked.")
        logger.info("Revoked %s.", host)
        return 0

    sources = dict.fromkeys(challenge_name(name) for names in given.names for name in names)
    with Client(load_settings(given.credentials)) as client, client.call() as ctx:
        grant = Grant(host, new_secret(), tuple(_follow(ctx, client, name) for name in sources))
    with changing(given.hosts, host, grant) as before:
        report(grant.secret)  # if nobody gets it, the old grant stands
    if before.pop(host, None):
        logger.info("This replaces the earlier secret and names of %s.", host)
    for chain in grant.chains:
        logger.info(
            "%s may write TXT records at %s, for %s.",
            host,
            show(chain[-1]),
            show(chain[0].parent()),
        )
        for other in before.values():
            for theirs in other.chains:
                if theirs[-1] == chain[-1] and theirs[0] != chain[0]:
                    logger.warning(
                        "%s writes there too (%s), so each can get the other's certificate.",
                        other.host,
                        describe(theirs),
                    )
    return 0


def _follow(ctx: Context, client: Client, name: Name) -> Chain:
    placement = client.place(ctx, name)
    for source, target in zip(placement.chain, placement.chain[1:]):
        if client.is_wildcard_made(ctx, source, target):
            raise FreensError(
                f"{show(source)} leads to {show(target)} through a * CNAME, which is no alias: "
                "a host that could write there could get a certificate for every name under it.",
                f"Add a CNAME at {show(source)} itself, with a target of its own.",
            )
    zone = placement.zone
    if hiding := hidden_hosts(client.listing(ctx, zone), zone.name, placement.name):
        logger.warning("%s", hiding)
    return placement.chain
