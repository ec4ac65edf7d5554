"""The `freens-acme set` and `unset` commands, which change the A or AAAA records of a name."""

from __future__ import annotations

import ipaddress
from argparse import Namespace
from contextlib import ExitStack, suppress

from ..addresses import AddressChange, address_lock, make_plan, summary, warnings_for
from ..console import logger, report, say
from ..freens.connection import open_account, open_dns
from ..freens.settings import load_settings


def run(args: Namespace) -> int:
    addresses = [_parse_address(args, text) for text in args.addresses]
    settings = load_settings(args.credentials)
    with open_account(settings, say) as account, open_dns(account) as dns, ExitStack() as stack:
        if not args.dry_run:
            stack.enter_context(address_lock(account, args.name, args.type))
        plan = make_plan(account, dns, args.name, args.type, addresses)
        for warning in warnings_for(plan, args.ttl):
            logger.warning("%s", warning)
        change = AddressChange(account, dns, plan, args.ttl or settings.ttl)
        if args.dry_run:
            change.dry_run()
        else:
            change.perform()
    options = ["--credentials", args.credentials] if args.credentials else []
    if args.ttl:
        options += ["--ttl", str(args.ttl)]
    # If writing a progress line failed, the change was still completed. This call then fails too,
    # so that the exit status shows that output was lost.
    report("".join(f"{line}\n" for line in summary(plan, options)), end="")
    return 0


def _parse_address(args: Namespace, text: str) -> str:
    """Return an IP address in canonical form, or exit with a usage error if it is not valid."""
    version = 4 if args.type == "A" else 6
    with suppress(ValueError):
        address = ipaddress.ip_address(text)
        if address.version == version and "%" not in text:
            return str(address)
    problem = f"the record type {args.type} needs an IPv{version} address, not {text[:100]!r}"
    return str(args.refuse(problem))
