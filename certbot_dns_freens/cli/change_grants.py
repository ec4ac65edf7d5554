"""The commands `freens-acme grant`, `revoke` and `rotate`.

These commands manage the clients of the relay. The relay is a server that creates dns-01 challenge
records for other machines.

- `grant` and `revoke` change the domains that a client is allowed to validate.
- `rotate` replaces the secret that a client uses to authenticate to the relay.
"""

from __future__ import annotations

import logging
from argparse import Namespace
from collections.abc import Iterable

from ..console import logger
from ..freens.connection import open_account, open_dns
from ..freens.errors import FreensError
from ..freens.names import parse_domain, parse_name
from ..freens.settings import load_settings
from ..relay.administration import Names, grant_names, revoke, rotate
from ..relay.permissions import SUBTREE, parse_host


def run(args: Namespace) -> int:
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        host = parse_host(args.host)
        names = _parse_names(args.names)
    except FreensError as error:
        args.refuse(str(error))
    if args.command == "grant":
        with open_account(load_settings(args.credentials)) as account, open_dns(account) as dns:
            grant_names(account, dns, args.hosts, host, names, add=args.add, replaces=args.replace)
    elif args.command == "rotate":
        rotate(args.hosts, host, args.overlap)
    else:
        revoke(args.hosts, host, names)
    return 0


def _parse_names(arguments: Iterable[str]) -> Names:
    names = Names([], [])
    for argument in arguments:
        for item in argument.replace(",", " ").split() or [""]:
            if item.startswith(SUBTREE):
                names.subtrees.append(parse_name(item.removeprefix(SUBTREE)))
            else:
                names.domains.append(parse_domain(item))
    return names
