"""`lego-renew`: get the certificates that some files describe, or renew those that are due."""

from __future__ import annotations

import argparse
import fcntl
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from certbot_dns_freens import __version__, command, console
from certbot_dns_freens.certificate import is_staging_server
from certbot_dns_freens.console import logger
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.times import day

from . import install
from .conf import USUAL_FILE, LegoConf, usual_files
from .decision import Need, Order, decide, staging_refused
from .lego import Lego, Run
from .record import read_json, read_record, record_path
from .reload import run_reload_hook
from .stored import StoredCertificate, certificate_at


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
    for conf in confs:
        try:
            with _using(conf.directory):
                statuses.append(_renew(conf, force=force))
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


def _renew(conf: LegoConf, *, force: bool) -> int:
    if conf.exposure:
        logger.warning("%s", conf.exposure)
    install.install(conf.directory)
    lego = Lego(conf)
    stored = StoredCertificate(conf)
    if stored.has_long_window:
        logger.warning("%s", stored.window_warning)
    order = decide(stored, lego.flags, time.time(), force=force)
    stored.save_record()
    status = 0
    if stored.certificate and order.need is Need.ARI_CHECK and not lego.can_ask(stored.certificate):
        if console.is_terminal():
            due = day(stored.certificate.due)
            console.say(f"{conf.domains[0]} is not due for renewal until {due}.")
    else:
        try:
            status = _obtain(stored, lego, order, force=force)
        finally:
            install.remove_work_folder(conf.directory)
        install.install(conf.directory)

    stored = StoredCertificate(conf)
    if not stored.record.is_reloaded and stored.has_working_pair:
        run_reload_hook(stored)
        stored.record = replace(stored.record, is_reloaded=True)
        stored.save_record()
    return status


def _obtain(stored: StoredCertificate, lego: Lego, order: Order, *, force: bool) -> int:
    """Run lego, verify what it made, and mark that as ready. Return lego's status."""
    conf = stored.conf
    lego.check_script()
    if order.need is not Need.ARI_CHECK:
        install.check_replaceable(stored, order)
    run = _run_lego(stored, lego, order)
    is_idle = order.need is Need.ARI_CHECK and not run.has_begun
    if is_idle and run.status:
        return 0  # if the CA is out of reach, that can wait until renewal is due
    # lego exits 0 after our script's warnings, and after a failed clean-up.
    needs_a_person = run.status or re.search(r"(?<!acme: )\b(warning|error): ", run.output)
    if needs_a_person and not (is_idle or console.is_terminal()):
        print(run.output, end="", file=sys.stderr)
    if run.status:
        logger.error("%s: lego failed, and no certificate was replaced.", conf.path)
        return run.status if run.status > 0 else 128 - run.status
    try:
        certificate = install.verify(stored, order)
    except FreensError as error:
        raise FreensError(f"lego's new certificate was not installed. {error}") from None
    if certificate is None:
        if is_idle:
            return 0
        raise FreensError("lego reported success, but made no new certificate.")
    # A wrapper around lego may have chosen the CA.
    issuer = str(read_json(install.work_file(stored, ".json")).get("certUrl"))
    is_staging = certificate.is_staging or is_staging_server(issuer)
    if is_staging and stored.certificate and not (stored.is_staging or force):
        raise staging_refused(conf)
    install.commit(stored, certificate)
    return 0


def _run_lego(stored: StoredCertificate, lego: Lego, order: Order) -> Run:
    """Run lego. If a renewal fails before its first challenge, try once more as a plain order.

    A CA that refuses the predecessor (ARI), or an account that has gone, would fail at every run.
    """
    run = lego.run(order, install.prepare_work_folder(stored, order))
    is_renewal = order.need is Need.RENEWAL or (order.need is Need.ARI_CHECK and run.has_begun)
    if not is_renewal or run.status <= 0 or run.has_challenged:
        return run
    plain = replace(order, need=Need.NEW)
    second = lego.run(plain, install.prepare_work_folder(stored, plain))
    return second._replace(output=run.output + second.output) if second.status else second
