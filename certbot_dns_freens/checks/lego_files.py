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
from .job import Job
from .programs import missing_program


def lego_job(path: Path) -> Job:
    job = Job("lego", path.name, str(path), shlex.join(["lego-renew", str(path)]))
    with job.checking():
        _fill(job, LegoConf(path))
    return job


def _fill(job: Job, conf: LegoConf) -> None:
    job.name = conf.domains[0]
    job.names = conf.names
    job.server = conf.ca
    job.environ = {name: text for name, text in conf.environ.items() if os.getenv(name) != text}
    if conf.exposure:
        job.findings.append(Finding("warning", "file", conf.exposure))
    if program := missing_program(conf.reload_hook):
        problem = f"RELOAD_HOOK runs {program}, which is no program."
        job.findings.append(warning("hook", problem, f"Restore it, or correct {job.source}."))
    with job.checking():
        _check_account(job, conf)
    if (conf.directory / READY).exists():
        problem = "A new certificate has not been installed completely."
        raise FreensError(problem, f"Run `{job.renew_command}`.")
    stored = StoredCertificate(conf)
    job.certificate = stored.certificate
    job.former_serials = lambda: [stored.record.former_serial]
    _judge_upkeep(job, stored)
    _check_next_run(job, stored)


def _check_account(job: Job, conf: LegoConf) -> None:
    accounts = conf.accounts()
    if not accounts:
        job.account = ""
    if len(accounts) != 1:  # with a wrapper around lego, there is no telling which it uses
        return
    [folder] = accounts
    with job.checking(f"Restore it, or remove {folder} and run `{job.renew_command} --force`."):
        path = folder / "account.json"
        try:
            registration = json.loads(read_file(path)).get("registration") or {}
            job.account = registration.get("uri") or registration.get("accountURL")
            keys = sorted(folder.rglob("*.key"))
            if not keys:
                raise FreensError(f"{folder} has lost its key.")
            path = keys[0]
            load_pem_private_key(read_file(path).encode(), password=None)
        except (ValueError, TypeError, AttributeError):
            raise FreensError(f"{path} is damaged.") from None


def _judge_upkeep(job: Job, stored: StoredCertificate) -> None:
    if stored.certificate and stored.conf.reload_hook and not stored.record.is_reloaded:
        problem = "RELOAD_HOOK has not worked since the last renewal."
        remedy = f"Run `{job.renew_command}` to try it again, and to see its output."
        job.findings.append(failure("reload", problem, remedy))
    if stored.has_long_window:
        job.findings.append(Finding("warning", "renewal", stored.window_warning))


def _check_next_run(job: Job, stored: StoredCertificate) -> None:
    """Raise what `lego-renew` would refuse, and note what it would mend."""
    lego = Lego(stored.conf)
    lego.check_script()
    if unknown := lego.unknown_flags():
        raise FreensError(f"{stored.conf.lego} does not know {unknown[0]}.", "Correct LEGO_FLAGS.")
    order = decide(stored, lego.flags, time.time(), force=False)
    run_it = f"Run `{job.renew_command}`."
    with job.checking(run_it):
        read_certificate(stored.file(".crt"))
        load_pair(stored.file(".crt"), stored.file(".key"))
    if order.change:
        job.findings.append(warning("renewal", order.change, run_it))
