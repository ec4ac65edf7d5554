"""certbot's manual auth hook, for a certbot that cannot load the plugin."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from . import console, signals
from .freens.errors import Cancelled, FreensError
from .freens.names import challenge_name, parse_domain, parse_name, show
from .freens.records import Challenge
from .freens.settings import Settings
from .freens.solver import Solver


def authenticate(
    settings: Settings, challenge: Challenge, domains: Sequence[str], *, is_last: bool
) -> None:
    """Present one challenge of an order for `domains`. The last call waits for them all."""
    # One entry for each challenge, so that `wait` can tell this run's values from another's.
    names = [challenge_name(parse_domain(domain)) for domain in domains]
    if parse_name(challenge.name) not in names:
        names.append(parse_name(challenge.name))
    with signals.presenting() as stop, Solver(settings, progress=console.say) as solver:
        try:
            solver.present([challenge], wait=False, cancel=stop)
        except FreensError:
            # certbot goes on, and with allow-subset-of-names it drops each name that is not ready.
            if is_last and len(names) > 1:
                with suppress(FreensError):
                    solver.wait(map(show, names), cancel=stop)
            raise
        if not is_last:
            return
        try:
            # On a timeout the record stays: certbot asks the CA whatever a hook's status.
            solver.wait(map(show, names), cancel=stop)
        except Cancelled:
            # certbot calls no cleanup hook for a challenge whose auth hook did not finish.
            solver.cleanup([challenge])
            raise
