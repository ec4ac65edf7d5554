"""The command line of `lego-renew`, and the loop over its config files."""

from __future__ import annotations

import argparse
import fcntl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from certbot_dns_freens import __version__, command, console
from certbot_dns_freens.console import logger
from certbot_dns_freens.files import distinct_files
from certbot_dns_freens.freens.errors import FreensError

from . import install
from .conf import DEFAULT_CONFIG_FILE, LegoConf, default_config_files
from .config_index import ConfigIndex
from .renewal import renew


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lego-renew",
        description="Obtain the certificate that each config file describes, or renew the "
        "certificate if it is due. Works with lego 4 and lego 5. When it is not run from a "
        "terminal, as in a cron job, lego-renew prints only warnings and errors.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lego-renew {__version__}")
    parser.add_argument(
        "--force",
        action="store_true",
        help="order a new certificate even if renewal is not due, and skip the safety "
        "checks that can refuse an order. If no CONFIG is given, --force applies only to the "
        f"certificate that {DEFAULT_CONFIG_FILE} describes",
    )
    parser.add_argument(
        "configs",
        metavar="CONFIG",
        nargs="*",
        type=Path,
        help="a config file that describes one certificate, with shell variables such as EMAIL "
        f"and DOMAINS (default: {DEFAULT_CONFIG_FILE.parent}/lego*.conf)",
    )
    args = parser.parse_args(arguments)
    paths = args.configs or ([DEFAULT_CONFIG_FILE] if args.force else default_config_files())
    # If no config file is filled in, the timer or cron job stays silent. A user at a terminal gets
    # an error that says what is missing from the default config file.
    if not paths and console.is_terminal():
        paths = [DEFAULT_CONFIG_FILE]
    return command.run(lambda: _renew_all(paths, force=args.force))


def _renew_all(paths: Sequence[Path], *, force: bool) -> int:
    """Process each config file, and continue with the next file after a failure.

    Return the exit status of the first failure, or 0 if there was none.
    """
    confs, statuses = [], []
    for path in distinct_files(paths):
        try:
            confs.append(LegoConf(path))
        except FreensError as error:
            logger.error("%s", error)
            statuses.append(1)
    # Finish all interrupted installations before any reload hook runs, because one service may read
    # several of the certificates.
    for directory in dict.fromkeys(conf.directory for conf in confs):
        with suppress(FreensError), _locked(directory):
            install.install(directory)
    config_index = ConfigIndex(confs)
    for conf in confs:
        try:
            with _locked(conf.directory):
                statuses.append(renew(conf, config_index, force=force))
        except FreensError as error:
            logger.error("%s: %s", conf.path, error)
            statuses.append(1)
    return next(filter(None, statuses), 0)


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Lock lego's data directory (LEGO_PATH) for the duration of a `with` block.

    The lock keeps other `lego-renew` processes out. The directory is created if it is missing. An
    `OSError` inside the block becomes a `FreensError`.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "renew.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    except BlockingIOError:
        problem = f"Another lego-renew process is using the directory {directory}."
        raise FreensError(problem, "Try again when that process has finished.") from None
    except OSError as error:
        path = error.filename2 or error.filename or directory
        remedy = "Check the permissions and the free disk space, then run lego-renew again."
        raise FreensError(f"Cannot read or write {path}: {error.strerror}.", remedy) from None
