"""Running a command, up to its exit status."""

from __future__ import annotations

from typing import Callable

from . import console, signals
from .console import logger
from .freens.errors import Cancelled, FreensError


def run(action: Callable[[], int], *, verbose: bool = False) -> int:
    """Run a command's body, and turn its failure into a message and a status."""
    console.set_up(verbose=verbose)
    signals.interrupt_on_stop()
    try:
        return action()
    except (KeyboardInterrupt, Cancelled):
        logger.error("Interrupted.")
    except FreensError as error:
        logger.error("%s", error)
    return 1
