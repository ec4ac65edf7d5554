"""The certificate of a `lego.conf`, with what lego's files say of its next renewal."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key

from ..freens.credentials import read_secret_file
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import FreensError
from .certificate import check_key
from .job import Job
from .lego_conf import LegoConf
from .lego_note import Account, accounts, issuing_account, read_note, what_changed
from .lego_program import Lego
from .programs import is_program, missing_program


def lego_job(path: Path) -> Job:
    job = Job("lego", path.name, str(path), shlex.join(["lego-renew", str(path)]))
    try:
        conf = LegoConf(path)
    except FreensError as error:
        job.findings.append(Finding("failure", "renewal", error.diagnosis))
        return job
    job.name = conf.domains[0]
    job.names = conf.names
    job.server = conf.ca
    job.environ = {name: text for name, text in conf.environ.items() if os.getenv(name) != text}
    for check in (_check_programs, _check_account, _check_certificate):
        try:
            check(job, conf)
        except FreensError as error:
            job.findings.append(Finding("failure", "renewal", error.diagnosis))
        except OSError as error:
            problem = f"Cannot read {error.filename}: {error.strerror}."
            job.findings.append(failure("renewal", problem, "Run this as lego's user."))
    return job


def _check_programs(job: Job, conf: LegoConf) -> None:
    if program := missing_program(conf.reload_hook):
        problem = f"RELOAD_HOOK runs {program}, which is no program."
        job.findings.append(warning("hook", problem, f"Restore it, or correct {job.source}."))
    if not is_program(conf.script):
        raise FreensError(f"{conf.script} is no program.", f"Correct EXEC_PATH in {job.source}.")
    if unknown := Lego(conf).unknown_flags():
        raise FreensError(f"{conf.lego} does not know {unknown[0]}.", "Correct LEGO_FLAGS.")


def _check_account(job: Job, conf: LegoConf) -> None:
    account = issuing_account(conf) or next(accounts(conf), None)
    if account is None:
        job.account = ""
        return
    job.account = account.url or None
    try:
        _load_account(account)
    except FreensError as error:
        remedy = f"Restore it, or remove {account.folder} and run `{job.renew_command}`."
        raise FreensError(error.diagnosis.problem, remedy) from None


def _load_account(account: Account) -> None:
    path = account.folder / "account.json"
    try:
        json.loads(read_secret_file(str(path), str(path)).text)
        keys = sorted(account.folder.rglob("*.key"))
        if not keys:
            raise FreensError(f"{account.folder} has lost its key.")
        path = keys[0]
        load_pem_private_key(read_secret_file(str(path), str(path)).text.encode(), password=None)
    except (ValueError, TypeError):
        raise FreensError(f"{path} is damaged.") from None


def _check_certificate(job: Job, conf: LegoConf) -> None:
    run_it = f"Run `{job.renew_command}`."
    try:
        job.certificate = conf.certificate()
    except FreensError as error:
        raise FreensError(error.diagnosis.problem, run_it) from None
    note = read_note(conf, job.certificate)
    job.former_serials = lambda: [note.former_serial]
    if change := what_changed(conf, note):
        job.findings.append(warning("renewal", change, run_it))
    if conf.reload_hook and not note.is_reloaded:
        problem = "RELOAD_HOOK has not worked since the last renewal."
        remedy = f"Run `{job.renew_command}` to try it again, and to see its output."
        job.findings.append(failure("reload", problem, remedy))
    stem = conf.stored_stem()
    try:
        check_key(conf.file(".crt", stem), conf.file(".key", stem))
    except FreensError as error:
        remedy = f"Restore it, or run `{job.renew_command} --force`."
        raise FreensError(error.diagnosis.problem, remedy) from None
