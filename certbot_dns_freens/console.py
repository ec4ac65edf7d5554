"""What the commands print: results, progress and the log."""

from __future__ import annotations

import io
import logging
import os
import sys
import threading
from contextlib import suppress

from .freens.errors import FreensError

logger = logging.getLogger("certbot_dns_freens")
_output_lock = threading.Lock()


class ReaderGone(FreensError):
    """The output is a pipe whose reader has ended, as `head` does."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {record.getMessage()}"


def set_up(*, verbose: bool) -> None:
    """Make the standard streams safe to write to, and send the log to the error stream."""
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
