"""How the commands take a signal, so that none leaves a record behind."""

from __future__ import annotations

import os
import select
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from .console import logger
from .freens.errors import Cancelled, FreensError
from .freens.records import Challenge
from .freens.solver import Solver

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt_on_stop() -> None:
    """Make each stop signal raise `KeyboardInterrupt`, once."""
    for number in STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, _interrupt)


def note_stop_signals() -> threading.Event:
    """Return an event that signals set from now on, so that they cut no step short."""
    stop = threading.Event()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is _interrupt:
            signal.signal(number, lambda *_: stop.set())
    return stop


@contextmanager
def presenting() -> Iterator[threading.Event]:
    """Yield the event that cancels a `present`. No signal ends the process from now on.

    So a run either fails, having rolled back, or succeeds, and then its client cleans up.
    """
    stop = note_stop_signals()
    _stop_when_client_dies()
    try:
        yield stop
    except FreensError as error:
        if not stop.is_set() or isinstance(error, Cancelled):
            raise
        logger.error("%s", error)
        raise KeyboardInterrupt from None
    finally:
        _hold_signals()  # Python gives a handled signal its default back as it exits


def clean_up(solver: Solver, challenges: Iterable[Challenge]) -> None:
    """Clean up, even if told to stop: nobody will ask again."""
    _hold_signals()
    solver.cleanup(challenges)


def _stop_when_client_dies() -> None:
    """Stop, and so roll back, once our output is closed. A killed client gives no other sign."""
    output = select.poll()
    output.register(os.dup(1), 0)  # a copy, since `report` replaces the original once it fails

    def watch() -> None:
        if any(event & select.POLLERR for _, event in output.poll()):
            os.kill(os.getpid(), signal.SIGTERM)

    with suppress(RuntimeError):  # with no thread to be had, the run itself will fail and say so
        threading.Thread(target=watch, daemon=True).start()


def _interrupt(*_: object) -> None:
    _hold_signals()
    raise KeyboardInterrupt


def _hold_signals() -> None:
    # Supervisors often signal twice, and clean-up has deadlines of its own.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
