"""Common start-up and error handling for all the command-line programs."""

from __future__ import annotations

from typing import Callable

from . import console, signals
from .console import logger
from .freens.errors import Cancelled, FreensError


def run(action: Callable[[], int], *, verbose: bool = False) -> int:
    """Call `action` and return its exit status. On an error or a signal, log it and return 1."""
    console.set_up(verbose=verbose)
    signals.interrupt_on_stop()
    try:
        return action()
    except (KeyboardInterrupt, Cancelled):
        logger.error("Interrupted before the command could finish.")
    except FreensError as error:
        logger.error("%s", error)
    return 1
