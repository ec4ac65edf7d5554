"""Handle SIGINT, SIGTERM and SIGHUP so that an interrupted command leaves no TXT record behind.

The commands that answer a challenge are `lego-freens` and `freens-acme certbot-hook`. For them, the
effect of these signals depends on what the command is doing:

- While it adds challenge records and waits for the name servers, a signal only sets a
  `threading.Event`. For example, if the user presses Ctrl-C during `lego-freens present`, the
  command sees the event, removes the records that it has added, and exits.
- After that wait, and while the command removes records, all three signals are ignored.
- At any other time, the first signal raises `KeyboardInterrupt`, and later signals are ignored.
"""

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
    """Make the first SIGINT, SIGTERM or SIGHUP raise `KeyboardInterrupt`, and ignore later ones.

    Under nohup, SIGHUP stays ignored.
    """
    for number in STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, _interrupt)


def set_event_on_stop_signals() -> threading.Event:
    """Make SIGINT, SIGTERM and SIGHUP set an event instead of raising, and return that event."""
    stop = threading.Event()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is _interrupt:
            signal.signal(number, lambda *_: stop.set())
    return stop


@contextmanager
def presenting() -> Iterator[threading.Event]:
    """Handle SIGINT, SIGTERM and SIGHUP safely while challenge TXT records are being added.

    Yield a `threading.Event` that is set when one of these signals arrives. Pass the event to
    `Solver.present` as `cancel`, so that the solver removes its records and fails.

    From the end of the `with` block until the process exits, these signals are ignored. This
    prevents a late signal from turning a successful command into a failed one.
    """
    stop = set_event_on_stop_signals()
    _stop_when_client_dies()
    try:
        yield stop
    except FreensError as error:
        if not stop.is_set() or isinstance(error, Cancelled):
            raise
        logger.error("%s", error)
        raise KeyboardInterrupt from None
    finally:
        # While exiting, Python restores the default action of a signal that has a handler. An
        # ignored signal stays ignored.
        _ignore_stop_signals()


def clean_up(solver: Solver, challenges: Iterable[Challenge]) -> None:
    """Remove the challenges' TXT records, and ignore SIGINT, SIGTERM and SIGHUP from now on.

    The ACME client calls cleanup only once, so an interrupted cleanup would leave records behind.
    """
    _ignore_stop_signals()
    solver.cleanup(challenges)


def _stop_when_client_dies() -> None:
    """Start a thread that stops this process if certbot or lego is killed.

    The calling program (certbot or lego) reads the output of this process through a pipe. When that
    pipe closes, the thread sends SIGTERM to this process. The process then removes the TXT records
    that it added.
    """
    output = select.poll()
    # Watch a duplicate, because `console.report` replaces descriptor 1 after a failed write.
    output.register(os.dup(1), 0)

    def watch() -> None:
        if any(event & select.POLLERR for _, event in output.poll()):
            os.kill(os.getpid(), signal.SIGTERM)

    # If no thread can be started, the solver will fail for the same reason and report the error.
    with suppress(RuntimeError):
        threading.Thread(target=watch, daemon=True).start()


def _interrupt(*_: object) -> None:
    _ignore_stop_signals()
    raise KeyboardInterrupt


def _ignore_stop_signals() -> None:
    # Process supervisors often send a second signal. It is safe to ignore, because cleanup has its
    # own time limits.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
