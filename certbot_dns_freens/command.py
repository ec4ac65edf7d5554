"""What the commands share: output, signals and exit statuses."""

from __future__ import annotations

import io
import logging
import os
import select
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Callable

from .freens.errors import Cancelled, FreensError
from .freens.records import Challenge
from .freens.solver import Solver

logger = logging.getLogger("certbot_dns_freens")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_output_lock = threading.Lock()


class ReaderGone(FreensError):
    """The output is a pipe whose reader has ended, as `head` does."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {record.getMessage()}"


def run(action: Callable[[], int], *, verbose: bool = False) -> int:
    """Run a command's body, and turn its failure into a message and a status."""
    # A closed standard stream's number would go to the first socket.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    if verbose or os.environ.get("FREENS_DEBUG", "").lower() not in ("", "0", "false", "no"):
        logger.setLevel(logging.DEBUG)
    for number in STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, _interrupt)
    try:
        return action()
    except (KeyboardInterrupt, Cancelled):
        logger.error("Interrupted.")
    except FreensError as error:
        logger.error("%s", error)
    return 1


def report(text: str, end: str = "\n") -> None:
    """Print what the command was run for, or fail."""
    with _output_lock:
        if sys.stdout is None:
            raise FreensError("Cannot write the output: it is closed, or a write has failed.")
        try:
            print(text, end=end, flush=True)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or exit would fail to flush it again
            sys.stdout = None
            kind = ReaderGone if isinstance(error, BrokenPipeError) else FreensError
            raise kind(f"Cannot write the output: {error.strerror}.") from None


def say(line: str, end: str = "\n") -> None:
    """Print progress. The reader may have gone while there are still records to remove."""
    with suppress(FreensError):
        report(line, end)


def is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def hide_warnings() -> None:
    """Stop printing warnings, for commands that give them as findings instead."""
    for handler in logger.handlers:
        handler.addFilter(lambda record: record.levelno != logging.WARNING)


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
