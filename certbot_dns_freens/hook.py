"""The hook that certbot runs through --manual-auth-hook to add challenge records.

The hook is for certbot installations that cannot load the FreeNS plugin.
"""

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
    """Add the TXT record for one challenge of a certificate order.

    certbot runs the hook once for each challenge. `domains` lists all the domains of the order.
    In the last call (`is_last`), also wait until the name servers return the records of all the
    domains.
    """
    # Duplicate names are kept. From the number of challenges at a name, `wait` can detect that
    # some of the TXT values there belong to another run.
    names = [challenge_name(parse_domain(domain)) for domain in domains]
    if parse_name(challenge.name) not in names:
        names.append(parse_name(challenge.name))
    with signals.presenting() as stop, Solver(settings, progress=console.say) as solver:
        try:
            solver.present([challenge], wait=False, cancel=stop)
        except FreensError:
            # certbot continues after a failed hook. With --allow-subset-of-names it drops every
            # domain that fails validation, so the records of the other domains must be ready.
            if is_last and len(names) > 1:
                with suppress(FreensError):
                    solver.wait(map(show, names), cancel=stop)
            raise
        if not is_last:
            return
        try:
            # After a timeout the record is kept, because certbot asks the CA to validate the
            # challenge even if the hook fails.
            solver.wait(map(show, names), cancel=stop)
        except Cancelled:
            # certbot does not run the cleanup hook for a challenge whose auth hook did not finish.
            solver.cleanup([challenge])
            raise
