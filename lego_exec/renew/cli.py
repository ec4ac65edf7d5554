"""`lego-renew`: get the certificates that some files describe, or renew those that are due."""

from __future__ import annotations

import argparse
import fcntl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from certbot_dns_freens import __version__, command, console
from certbot_dns_freens.console import logger
from certbot_dns_freens.freens.errors import FreensError

from . import install
from .conf import USUAL_FILE, LegoConf, usual_files, with_neighbours
from .record import read_record, record_path
from .renewal import renew
from .stored import certificate_at


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lego-renew",
        description="Get the certificate that each CONFIG describes, or renew it if it is due, "
        "with lego 4 or 5. Without a terminal, it prints only what needs a person.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lego-renew {__version__}")
    parser.add_argument(
        "--force",
        action="store_true",
        help=f"issue even if it is not due, or was refused; with no CONFIG, for {USUAL_FILE} alone",
    )
    parser.add_argument(
        "configs",
        metavar="CONFIG",
        nargs="*",
        type=Path,
        help=f"the settings, in shell syntax (default: {USUAL_FILE.parent}/lego*.conf)",
    )
    args = parser.parse_args(arguments)
    paths = args.configs or ([USUAL_FILE] if args.force else usual_files())
    # The schedule is silent while the sample is blank. Anyone else is told what is missing.
    if not paths and (console.is_terminal() or not USUAL_FILE.exists()):
        paths = [USUAL_FILE]
    return command.run(lambda: _renew_all(paths, force=args.force))


def _renew_all(paths: Sequence[Path], *, force: bool) -> int:
    """Renew each certificate, whatever becomes of the others. Return the first failure's status."""
    confs, errors = _read_all(paths)
    statuses = []
    for problem in errors:
        logger.error("%s", problem)
        statuses.append(1)
    # Before any reload, since one service may read several of the certificates.
    for conf in confs:
        with suppress(FreensError), _using(conf.directory):
            install.install(conf.directory)
    in_sight = with_neighbours(confs)
    for conf in confs:
        try:
            with _using(conf.directory):
                statuses.append(renew(conf, in_sight, force=force))
        except FreensError as error:
            logger.error("%s: %s", conf.path, error)
            statuses.append(1)
    return next(filter(None, statuses), 0)


def _read_all(paths: Sequence[Path]) -> tuple[list[LegoConf], list[FreensError]]:
    """Return one settings file for each certificate, and an error for each of the others."""
    errors = []
    by_certificate: dict[Path, list[LegoConf]] = {}
    for path in dict.fromkeys(paths):
        try:
            conf = LegoConf(path)
        except FreensError as error:
            errors.append(error)
        else:
            by_certificate.setdefault(conf.file(conf.stem, ".crt").resolve(), []).append(conf)
    chosen = []
    for rivals in by_certificate.values():
        first, *others = sorted(rivals, key=_weakness_of_claim)
        chosen.append(first)
        for other in others:
            problem = f"{other.path} has the same first name and LEGO_PATH as {first.path}."
            remedy = "It is skipped. If it is a backup, give it a name that does not end in .conf."
            errors.append(FreensError(problem, remedy))
    return chosen, errors


def _weakness_of_claim(conf: LegoConf) -> tuple[bool, bool, int]:
    """Rank first the file that issued it, then those with all its names, then the shortest."""
    record = read_record(record_path(conf.directory, conf.stem))
    certificate = certificate_at(conf, conf.stem)
    drops_a_name = certificate is not None and not set(certificate.names) <= set(conf.names)
    return record.conf != conf.identity, drops_a_name, len(conf.path.name)


@contextmanager
def _using(directory: Path) -> Iterator[None]:
    """Lock a LEGO_PATH, and word any failure of the file system."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "renew.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    except BlockingIOError:
        raise FreensError(f"Another run is using {directory}.") from None
    except OSError as error:
        path = error.filename2 or error.filename or directory
        remedy = "Check the disk and the permissions, and run lego-renew again."
        raise FreensError(f"Cannot use {path}: {error.strerror}.", remedy) from None
