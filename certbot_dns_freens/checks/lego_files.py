"""The certificate of a `lego.conf`, with what lego's files say of its next renewal."""

from __future__ import annotations

import json
import os
import shlex
import time
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key

from lego_exec.renew.conf import LegoConf
from lego_exec.renew.decision import decide
from lego_exec.renew.install import READY
from lego_exec.renew.lego import Lego
from lego_exec.renew.stored import StoredCertificate

from ..certificate import read_certificate
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import FreensError
from ..freens.settings import read_file
from ..key_pair import load_pair
from .programs import missing_program
from .watched import WatchedCertificate


def lego_certificate(path: Path) -> WatchedCertificate:
    watched = WatchedCertificate(
        "lego", path.name, str(path), shlex.join(["lego-renew", str(path)])
    )
    with watched.checking():
        _fill(watched, LegoConf(path))
    return watched


def _fill(watched: WatchedCertificate, conf: LegoConf) -> None:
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
    stored = StoredCertificate(conf)
    watched.certificate = stored.certificate
    watched.former_serials = lambda: [stored.record.former_serial]
    _judge_upkeep(watched, stored)
    _check_next_run(watched, stored)


def _check_account(watched: WatchedCertificate, conf: LegoConf) -> None:
    accounts = conf.accounts()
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
    if stored.certificate and stored.conf.reload_hook and not stored.record.is_reloaded:
        problem = "RELOAD_HOOK has not worked since the last renewal."
        remedy = f"Run `{watched.renew_command}` to try it again, and to see its output."
        watched.findings.append(failure("reload", problem, remedy))
    if stored.has_long_window:
        watched.findings.append(Finding("warning", "renewal", stored.window_warning))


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
