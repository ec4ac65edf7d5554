"""`freens-acme certbot-hook`, for a certbot that cannot load the plugin."""

from __future__ import annotations

import os
from argparse import Namespace

from .. import command
from ..freens.names import challenge_name, parse_domain, show
from ..freens.records import Challenge
from ..freens.settings import load_settings
from ..freens.solver import Solver


def run(given: Namespace) -> int:
    domain = os.environ.get("CERTBOT_IDENTIFIER") or os.environ.get("CERTBOT_DOMAIN")
    value = os.environ.get("CERTBOT_VALIDATION")
    if not domain or not value:
        command.logger.error(
            "CERTBOT_DOMAIN and CERTBOT_VALIDATION are not set. "
            "Give this command to certbot as --manual-%s-hook.",
            given.stage,
        )
        return 2
    if os.environ.get("CERTBOT_TOKEN"):
        command.logger.error("This is an http-01 challenge. Add --preferred-challenges dns.")
        return 2
    challenge = Challenge(_record_name(domain), value)
    with Solver(load_settings(given.credentials), progress=command.say) as solver:
        if given.stage == "auth":
            _authenticate(solver, challenge)
        else:
            command.clean_up(solver, [challenge])
    return 0


def _authenticate(solver: Solver, challenge: Challenge) -> None:
    command.stop_when_client_dies()
    solver.present([challenge], wait=False)
    if os.environ.get("CERTBOT_REMAINING_CHALLENGES", "0") != "0":
        return
    domains = os.environ.get("CERTBOT_ALL_IDENTIFIERS") or os.environ.get("CERTBOT_ALL_DOMAINS", "")
    # One entry for each challenge, so that `wait` can tell this run's values from another's.
    names = [_record_name(domain) for domain in domains.split(",") if domain]
    try:
        # On a timeout the record stays: certbot asks the CA whatever a hook's status.
        solver.wait(names if challenge.name in names else [*names, challenge.name])
    except KeyboardInterrupt:
        # certbot calls no cleanup hook for a challenge whose auth hook did not finish.
        solver.cleanup([challenge])
        raise


def _record_name(domain: str) -> str:
    return show(challenge_name(parse_domain(domain)))
