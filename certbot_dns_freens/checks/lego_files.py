"""The certificates in lego's folders, each with what its files say of its next renewal."""

from __future__ import annotations

import json
import os
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key

from lego_exec.renew.accounts import account_folders
from lego_exec.renew.conf import LegoConf, stem_of, with_neighbours
from lego_exec.renew.decision import decide, has_lagging_copies, with_window
from lego_exec.renew.install import READY
from lego_exec.renew.lego import Lego
from lego_exec.renew.stored import StoredCertificate, read_stored, stems_in

from ..certificate import Certificate, is_lets_encrypt_server, read_certificate
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import Diagnosis, FreensError
from ..freens.names import show
from ..freens.settings import read_file
from ..key_pair import load_pair
from .programs import missing_program
from .watched import WatchedCertificate, unclaimed_certificate


def lego_certificates(paths: Iterable[Path], folders: Iterable[Path]) -> list[WatchedCertificate]:
    """Return these files' certificates, and the unclaimed ones beside them or in `folders`."""
    watchlist = []
    confs = {}
    for path in dict.fromkeys(paths):
        command = shlex.join(["lego-renew", str(path)])
        watched = WatchedCertificate("lego", path.name, str(path), command)
        watchlist.append(watched)
        with watched.checking():
            confs[watched] = LegoConf(path)
    in_sight = with_neighbours(list(confs.values())) if confs else []
    stored = {}
    for watched, conf in confs.items():
        with watched.checking():
            stored[conf.identity] = read_stored(conf, in_sight)
            _fill(watched, stored[conf.identity])
    for conf in (conf for conf in in_sight if conf.identity not in stored):
        with suppress(OSError):  # it is not being asked about
            stored[conf.identity] = read_stored(conf, in_sight)
    directories = [*(conf.directory for conf in confs.values()), *folders]
    for directory in dict.fromkeys(each.resolve() for each in directories):
        watchlist += _unclaimed(directory, list(stored.values()))
    return watchlist


def _unclaimed(directory: Path, stored: list[StoredCertificate]) -> list[WatchedCertificate]:
    claimed = {each.conf.file(stem, ".crt").resolve() for each in stored for stem in each.stems}
    paths = [directory / "certificates" / f"{stem}.crt" for stem in stems_in(directory)]
    found = [
        unclaimed_certificate("lego", path.stem, path, partial(_explain_unclaimed, path, stored))
        for path in paths
        if path.resolve() not in claimed
    ]
    return [watched for watched in found if watched]


def _explain_unclaimed(
    path: Path, stored: list[StoredCertificate], certificate: Certificate
) -> Diagnosis:
    problem = f"{path} is overdue, and no settings file renews it."
    retire = f"To retire it, run `{shlex.join(['rm', str(path)])}`."
    for other in stored:
        if other.certificate and set(certificate.names) <= set(other.certificate.names):
            commands = [
                shlex.join(["ln", "-sf", str(other.file(suffix)), str(path.with_suffix(suffix))])
                for suffix in (".key", ".crt")
            ]
            remedy = f"{other.conf.path} renews its names, so link to those files, and reload:"
            return Diagnosis(problem, f"{retire} Otherwise, {remedy}", (), commands)
    names = sorted(map(show, certificate.names), key=lambda name: stem_of(name) != path.stem)
    directory = shlex.quote(str(path.parents[1]))
    settings = f'LEGO_PATH={directory} and DOMAINS="{" ".join(names)}"'
    remedy = f"To renew it, run lego-renew on a new /etc/freens/lego-NAME.conf with {settings}."
    return Diagnosis(problem, f"{retire} {remedy}")


def _fill(watched: WatchedCertificate, stored: StoredCertificate) -> None:
    conf = stored.conf
    watched.name = conf.domains[0]
    watched.names = conf.names
    watched.server = conf.ca
    watched.environ = {name: text for name, text in conf.environ.items() if os.getenv(name) != text}
    if conf.exposure:
        watched.findings.append(Finding("warning", "file", conf.exposure))
    if program := missing_program(conf.reload_hook):
        problem = f"RELOAD_HOOK runs {program}, which is no program."
        watched.findings.append(
            warning("hook", problem, f"Restore it, or correct {watched.source}.")
        )
    with watched.checking():
        _check_account(watched, conf)
    if (conf.directory / READY).exists():
        problem = "A new certificate has not been installed completely."
        raise FreensError(problem, f"Run `{watched.renew_command}`.")
    watched.former_serials = lambda: [stored.record.former_serial]
    _judge_upkeep(watched, stored)
    _check_next_run(watched, stored)


def _check_account(watched: WatchedCertificate, conf: LegoConf) -> None:
    accounts = account_folders(conf)
    if not accounts:
        watched.account = ""
    if len(accounts) != 1:  # with a wrapper around lego, there is no telling which it uses
        return
    [folder] = accounts
    with watched.checking(
        f"Restore it, or remove {folder} and run `{watched.renew_command} --force`."
    ):
        path = folder / "account.json"
        try:
            registration = json.loads(read_file(path)).get("registration") or {}
            watched.account = registration.get("uri") or registration.get("accountURL")
            keys = sorted(folder.rglob("*.key"))
            if not keys:
                raise FreensError(f"{folder} has lost its key.")
            path = keys[0]
            load_pem_private_key(read_file(path).encode(), password=None)
        except (ValueError, TypeError, AttributeError):
            raise FreensError(f"{path} is damaged.") from None


def _judge_upkeep(watched: WatchedCertificate, stored: StoredCertificate) -> None:
    conf = stored.conf
    if conf.wants("must-staple") and is_lets_encrypt_server(conf.ca):
        problem = f"--must-staple in {conf.path} asks for what Let's Encrypt refuses to issue."
        watched.findings.append(failure("renewal", problem, "Remove it from LEGO_FLAGS."))
    if stored.certificate is None:
        return
    watched.certificate, long_window = with_window(conf, stored.certificate)
    if conf.reload_hook and not stored.record.is_reloaded:
        problem = "RELOAD_HOOK has not worked since the last renewal."
        remedy = f"Run `{watched.renew_command}` to try it again, and to see its output."
        watched.findings.append(failure("reload", problem, remedy))
    if long_window:
        watched.findings.append(Finding("warning", "renewal", long_window))


def _check_next_run(watched: WatchedCertificate, stored: StoredCertificate) -> None:
    """Raise what `lego-renew` would refuse, and note what it would mend."""
    lego = Lego(stored.conf)
    lego.check_script()
    if unknown := lego.unknown_flags():
        raise FreensError(f"{stored.conf.lego} does not know {unknown[0]}.", "Correct LEGO_FLAGS.")
    order = decide(stored, lego.flags, time.time(), force=False)
    run_it = f"Run `{watched.renew_command}`."
    with watched.checking(run_it):
        read_certificate(stored.file(".crt"))
        load_pair(stored.file(".crt"), stored.file(".key"))
    if order.change:
        watched.findings.append(warning("renewal", order.change, run_it))
    if has_lagging_copies(stored, order):
        problem = "The files under an earlier first name hold an older certificate."
        watched.findings.append(warning("renewal", problem, run_it))
    watched.findings += [Finding("warning", "renewal", each) for each in order.side_files.reports]
