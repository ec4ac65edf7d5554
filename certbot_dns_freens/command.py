"""What the commands share: output, signals and exit statuses."""

from __future__ import annotations

import io
import logging
import os
import select
import signal
import sys
from collections.abc import Iterable
from typing import Callable

from .freens import Challenge, FreensError, Solver
from .freens.threads import spawn

logger = logging.getLogger("certbot_dns_freens")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {record.getMessage()}"


def run(action: Callable[[], int]) -> int:
    """Run a command's body, and turn its failure into a message and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _interrupt)
    try:
        return action()
    except FreensError as error:
        logger.error("%s", error)
    except KeyboardInterrupt:
        logger.error("Interrupted.")
    return 1


def say(line: str, end: str = "\n") -> None:
    try:
        print(line, end=end, flush=True)
    except OSError:
        # The reader has gone, but there may be records to remove. Nor may exit fail to flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def stop_when_client_dies() -> None:
    """A killed client asks for no clean-up. Its end of our output closing is the only sign."""

    def watch() -> None:
        output = select.poll()
        output.register(1, 0)
        if any(event & select.POLLERR for _, event in output.poll()):
            os.kill(os.getpid(), signal.SIGTERM)

    spawn(watch)


def clean_up(solver: Solver, challenges: Iterable[Challenge]) -> None:
    """Finish even if told to stop: nobody will ask again."""
    _hold_signals()
    solver.cleanup(challenges)


def _interrupt(*_: object) -> None:
    _hold_signals()
    raise KeyboardInterrupt


def _hold_signals() -> None:
    # Supervisors often signal twice, and clean-up has deadlines of its own.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
