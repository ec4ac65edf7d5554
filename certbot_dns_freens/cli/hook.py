"""`freens-acme certbot-hook`, for a certbot that cannot load the plugin."""

from __future__ import annotations

import os

from .. import command
from ..freens import Challenge, Solver, load_settings
from ..freens.names import challenge_name


def run(credentials: str | None, stage: str) -> int:
    domain = os.environ.get("CERTBOT_IDENTIFIER") or os.environ.get("CERTBOT_DOMAIN")
    value = os.environ.get("CERTBOT_VALIDATION")
    if not domain or not value:
        command.logger.error(
            "CERTBOT_DOMAIN and CERTBOT_VALIDATION are not set. "
            "Give this command to certbot as --manual-%s-hook.",
            stage,
        )
        return 2
    if os.environ.get("CERTBOT_TOKEN"):
        command.logger.error("This is an http-01 challenge. Add --preferred-challenges dns.")
        return 2
    challenge = Challenge(challenge_name(domain), value)
    with Solver(load_settings(credentials), progress=command.say) as solver:
        if stage == "auth":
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
    try:
        # On a timeout the record stays: certbot asks the CA whatever a hook's status.
        solver.wait([challenge.name, *map(challenge_name, filter(None, domains.split(",")))])
    except KeyboardInterrupt:
        # certbot calls no cleanup hook for a challenge whose auth hook did not finish.
        solver.cleanup([challenge])
        raise
