"""`freens-acme set` and `unset`: a name's addresses of one type."""

from __future__ import annotations

import ipaddress
from argparse import Namespace
from contextlib import ExitStack, suppress

from ..addresses import Switch, make_plan, summary, taking_turns, warnings_for
from ..console import logger, report, say
from ..freens.connection import open_account, open_dns
from ..freens.settings import load_settings


def run(args: Namespace) -> int:
    addresses = [_address(args, text) for text in args.addresses]
    settings = load_settings(args.credentials)
    with open_account(settings, say) as account, open_dns(account) as dns, ExitStack() as stack:
        if not args.dry_run:
            stack.enter_context(taking_turns(account, args.name, args.type))
        plan = make_plan(account, dns, args.name, args.type, addresses)
        for warning in warnings_for(plan, args.ttl):
            logger.warning("%s", warning)
        switch = Switch(account, dns, plan, args.ttl or settings.ttl)
        if args.dry_run:
            switch.rehearse()
        else:
            switch.perform()
    options = ["--credentials", args.credentials] if args.credentials else []
    if args.ttl:
        options += ["--ttl", str(args.ttl)]
    # This fails if any of the output was lost, which was no reason to stop halfway.
    report("".join(f"{line}\n" for line in summary(plan, options)), end="")
    return 0


def _address(args: Namespace, text: str) -> str:
    version = 4 if args.type == "A" else 6
    with suppress(ValueError):
        address = ipaddress.ip_address(text)
        if address.version == version and "%" not in text:
            return str(address)
    problem = f"{text[:100]!r} is not an IPv{version} address, as {args.type} needs"
    return str(args.refuse(problem))
