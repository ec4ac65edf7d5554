"""`freens-acme set` and `unset`: a name's addresses of one type."""

from __future__ import annotations

import ipaddress
from argparse import Namespace
from contextlib import suppress

from ..command import report, say
from ..freens import FreensError, Solver, load_settings
from ..freens.face import Switch, session_of


def run(given: Namespace) -> int:
    addresses = [_address(given, text) for text in vars(given).get("addresses", [])]
    settings = load_settings(given.credentials)
    lost: list[FreensError] = []

    def tell(line: str) -> None:
        try:
            report(line)
        except FreensError as error:  # no reason to stop halfway
            lost.append(error)

    with Solver(settings, progress=say) as solver, session_of(solver) as session:
        switch = Switch(session, given.name, given.type, addresses, vars(given).get("ttl"), tell)
        if given.dry_run:
            switch.rehearse()
        else:
            switch.perform()
    if lost:
        raise lost[0]
    return 0


def _address(given: Namespace, text: str) -> str:
    version = 4 if given.type == "A" else 6
    with suppress(ValueError):
        if "%" not in text and (address := ipaddress.ip_address(text)).version == version:
            return str(address)
    return str(
        given.refuse(f"{text[:100]!r} is not an IPv{version} address, as {given.type} needs")
    )
