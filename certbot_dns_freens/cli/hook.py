"""`freens-acme certbot-hook`, for a certbot that cannot load the plugin."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import suppress

from dns.name import Name

from .. import command
from ..freens.errors import FreensError
from ..freens.names import challenge_name, parse_domain, parse_name, show
from ..freens.records import Challenge
from ..freens.settings import Settings, load_settings
from ..freens.solver import Solver


def run(args: Namespace) -> int:
    domain = os.environ.get("CERTBOT_IDENTIFIER") or os.environ.get("CERTBOT_DOMAIN")
    value = os.environ.get("CERTBOT_VALIDATION")
    if not domain or not value:
        command.logger.error(
            "CERTBOT_DOMAIN and CERTBOT_VALIDATION are not set. "
            "Give this command to certbot as --manual-%s-hook.",
            args.stage,
        )
        return 2
    if os.environ.get("CERTBOT_TOKEN"):
        command.logger.error("This is an http-01 challenge. Add --preferred-challenges dns.")
        return 2
    challenge = Challenge(show(_challenge_name(domain)), value)
    settings = load_settings(args.credentials)
    if args.stage == "auth":
        _authenticate(settings, challenge)
    else:
        with Solver(settings, progress=command.say) as solver:
            command.clean_up(solver, [challenge])
    return 0


def _authenticate(settings: Settings, challenge: Challenge) -> None:
    command.stop_when_client_dies()
    domains = os.environ.get("CERTBOT_ALL_IDENTIFIERS") or os.environ.get("CERTBOT_ALL_DOMAINS", "")
    # One entry for each challenge, so that `wait` can tell this run's values from another's.
    names = [_challenge_name(domain) for domain in domains.split(",") if domain]
    if parse_name(challenge.name) not in names:
        names.append(parse_name(challenge.name))
    is_last = os.environ.get("CERTBOT_REMAINING_CHALLENGES", "0") == "0"
    with Solver(settings, progress=command.say) as solver:
        try:
            solver.present([challenge], wait=False)
        except FreensError:
            # certbot goes on, and with allow-subset-of-names it drops each name that is not ready.
            if is_last and len(names) > 1:
                with suppress(FreensError):
                    solver.wait(map(show, names))
            raise
        if not is_last:
            return
        try:
            # On a timeout the record stays: certbot asks the CA whatever a hook's status.
            solver.wait(map(show, names))
        except KeyboardInterrupt:
            # certbot calls no cleanup hook for a challenge whose auth hook did not finish.
            solver.cleanup([challenge])
            raise


def _challenge_name(domain: str) -> Name:
    return challenge_name(parse_domain(domain))
