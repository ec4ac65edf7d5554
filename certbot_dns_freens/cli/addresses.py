"""`freens-acme set` and `unset`: a name's addresses of one type."""

from __future__ import annotations

import ipaddress
from argparse import Namespace
from contextlib import ExitStack, suppress

from ..addresses.plan import make_plan, summary, warnings_for
from ..addresses.switch import Switch, taking_turns
from ..command import logger, report, say
from ..freens.api import open_account
from ..freens.errors import FreensError
from ..freens.placement import open_placer
from ..freens.settings import load_settings


def run(given: Namespace) -> int:
    addresses = [_address(given, text) for text in given.addresses]
    settings = load_settings(given.credentials)
    lost: list[FreensError] = []

    def tell(line: str) -> None:
        try:
            report(line)
        except FreensError as error:  # no reason to stop halfway
            lost.append(error)

    with (
        open_account(settings, say) as account,
        open_placer(account) as placer,
        ExitStack() as stack,
    ):
        if not given.dry_run:
            stack.enter_context(taking_turns(account, given.name, given.type))
        plan = make_plan(placer, given.name, given.type, addresses)
        for warning in warnings_for(plan, given.ttl):
            logger.warning("%s", warning)
        switch = Switch(placer, plan, given.ttl or settings.ttl, tell)
        if given.dry_run:
            switch.rehearse()
        else:
            switch.perform()
    for line in summary(plan):
        tell(line)
    if lost:
        raise lost[0]
    return 0


def _address(given: Namespace, text: str) -> str:
    version = 4 if given.type == "A" else 6
    with suppress(ValueError):
        address = ipaddress.ip_address(text)
        if address.version == version and "%" not in text:
            return str(address)
    problem = f"{text[:100]!r} is not an IPv{version} address, as {given.type} needs"
    return str(given.refuse(problem))
