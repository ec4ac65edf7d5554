"""The `freens-acme certbot-hook` command. certbot passes the challenge in environment variables."""

from __future__ import annotations

import os
from argparse import Namespace

from .. import console, signals
from ..freens.names import challenge_name, parse_domain, show
from ..freens.records import Challenge
from ..freens.settings import load_settings
from ..freens.solver import Solver
from ..hook import authenticate


def run(args: Namespace) -> int:
    domain = os.environ.get("CERTBOT_IDENTIFIER") or os.environ.get("CERTBOT_DOMAIN")
    value = os.environ.get("CERTBOT_VALIDATION")
    if not domain or not value:
        console.logger.error(
            "The environment variable CERTBOT_DOMAIN or CERTBOT_VALIDATION is not set. This "
            "command must be run by certbot: pass it to certbot with --manual-%s-hook.",
            args.stage,
        )
        return 2
    if os.environ.get("CERTBOT_TOKEN"):
        console.logger.error(
            "certbot chose an http-01 challenge, but this hook supports only dns-01. "
            "Add --preferred-challenges dns to the certbot command."
        )
        return 2
    challenge = Challenge(show(challenge_name(parse_domain(domain))), value)
    settings = load_settings(args.credentials)
    if args.stage == "auth":
        listed = os.environ.get("CERTBOT_ALL_IDENTIFIERS") or os.environ.get(
            "CERTBOT_ALL_DOMAINS", ""
        )
        is_last = os.environ.get("CERTBOT_REMAINING_CHALLENGES", "0") == "0"
        authenticate(settings, challenge, listed.replace(",", " ").split(), is_last=is_last)
    else:
        with Solver(settings, progress=console.say) as solver:
            signals.clean_up(solver, [challenge])
    return 0
