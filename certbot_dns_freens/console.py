"""Print results and progress to standard output, and log messages to standard error."""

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


class BrokenOutputPipe(FreensError):
    """Standard output is a pipe, and the program that read from it (such as `head`) has exited."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {record.getMessage()}"


def set_up(*, verbose: bool) -> None:
    """Set up standard output, standard error and logging for a command-line program.

    Log messages go to standard error. If `verbose` is true, debug messages are logged too.
    """
    # If a standard stream is closed, the first socket would reuse its file descriptor and receive
    # the output. So open /dev/null in place of each closed stream.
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
    """Print a command's result to standard output. Raise FreensError if it cannot be written."""
    with _output_lock:
        if sys.stdout is None:
            raise FreensError(
                "Cannot write the output: standard output is closed, or an earlier write failed."
            )
        try:
            print(text, end=end, flush=True)
        except OSError as error:
            # Redirect to /dev/null, so that Python does not fail again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sys.stdout = None
            kind = BrokenOutputPipe if isinstance(error, BrokenPipeError) else FreensError
            raise kind(f"Cannot write the output: {error.strerror}.") from None


def say(line: str, end: str = "\n") -> None:
    """Print a progress message, and ignore any error in writing it.

    A closed pipe must not stop a command that still has DNS records to remove.
    """
    with suppress(FreensError):
        report(line, end)


def is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def hide_warnings() -> None:
    """Stop logging warnings. This is for commands that include the warnings in their own report."""
    for handler in logger.handlers:
        handler.addFilter(lambda record: record.levelno != logging.WARNING)
