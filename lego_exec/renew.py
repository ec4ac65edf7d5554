"""`lego-renew`: get the certificate that lego.conf describes, or renew it if it is due."""

from __future__ import annotations

import argparse
import fcntl
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from certbot_dns_freens import __version__, command
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.renewal.certificate import Certificate
from certbot_dns_freens.renewal.lego_conf import USUAL_FILE, LegoConf
from certbot_dns_freens.renewal.lego_note import (
    Note,
    note_for,
    read_note,
    what_changed,
    write_note,
)
from certbot_dns_freens.renewal.lego_program import Lego, Need, output_of

from .provider import USED_RECORDS
from .reload import run_reload_hook

EXTENSIONS = (".key", ".issuer.crt", ".json", ".pem", ".pfx", ".crt")
RECIPE = {
    "LEGO_DISABLE_CNAME_SUPPORT": "true",
    "LEGO_DNS_PROPAGATION_DISABLE_RNS": "true",
    "LEGO_DNS_PROPAGATION_DISABLE_ANS": "true",
}


class Attempt(NamedTuple):
    status: int  # negative for a signal
    output: str  # empty on a terminal, where lego has shown it already
    has_begun: bool  # lego got as far as a challenge


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lego-renew",
        description="Get the certificate that CONFIG describes, or renew it if it is due, with "
        "lego 4 or 5. Without a terminal, it prints only what needs a person.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lego-renew {__version__}")
    parser.add_argument("--force", action="store_true", help="renew even if it is not due")
    parser.add_argument(
        "config",
        metavar="CONFIG",
        nargs="?",
        type=Path,
        default=USUAL_FILE,
        help="the settings, in shell syntax (default: %(default)s)",
    )
    given = parser.parse_args(arguments)
    return command.run(lambda: _run_alone(LegoConf(given.config), force=given.force))


def _run_alone(conf: LegoConf, *, force: bool) -> int:
    try:
        conf.directory.mkdir(parents=True, exist_ok=True)
        with (conf.directory / "renew.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _renew(conf, force=force)
    except BlockingIOError:
        raise FreensError(f"lego-renew: another run is using {conf.directory}") from None
    except OSError as error:
        problem = f"Cannot use {error.filename}: {error.strerror}."
        raise FreensError(problem, "Check LEGO, LEGO_PATH and EXEC_PATH in lego.conf.") from None


def _renew(conf: LegoConf, *, force: bool) -> int:
    lego = Lego(conf)
    _move_to_lower_case(conf, conf.stored_stem())
    old = _stored_certificate(conf)
    note = read_note(conf, old)
    need = _need(conf, old, note, force=force)
    status = 0
    if need is Need.ASK and old and not lego.can_ask(old):
        if command.is_terminal():
            command.say("The certificate is not due.")
    else:
        write_note(conf, replace(note, is_running=True))
        status = _obtain(conf, lego, need, may_replace=not note.is_taken_over)
        new = _stored_certificate(conf)
        if new and new != old:
            note = replace(note_for(conf, new), former_serial=note.serial, is_reloaded=False)
            _move_to_lower_case(conf, conf.typed_stem)
    write_note(conf, note)
    if not note.is_reloaded:
        run_reload_hook(conf)
        write_note(conf, replace(note, is_reloaded=True))
    return status


def _stored_certificate(conf: LegoConf) -> Certificate | None:
    try:
        return conf.certificate()
    except FreensError:
        return None


def _need(conf: LegoConf, certificate: Certificate | None, note: Note, *, force: bool) -> Need:
    if certificate is None or what_changed(conf, note):
        return Need.NEW
    if not force and time.time() < certificate.due:
        return Need.ASK
    if "--reuse-key" in conf.flags and not _has_key(conf):
        return Need.NEW
    return Need.RENEWAL


def _has_key(conf: LegoConf) -> bool:
    path = conf.file(".key")
    return path.is_file() and b"PRIVATE KEY-----" in path.read_bytes()


def _move_to_lower_case(conf: LegoConf, stem: str) -> None:
    """lego is given names in lower case. A service may know the files by another spelling."""
    if stem == conf.stem:
        return
    for extension in EXTENSIONS:
        spelled = conf.file(extension, stem)
        lower = conf.file(extension)
        if spelled.is_symlink():
            continue
        if spelled.exists():
            spelled.replace(lower)
        if lower.exists():
            spelled.symlink_to(lower.name)


def _obtain(conf: LegoConf, lego: Lego, need: Need, *, may_replace: bool) -> int:
    line = lego.command(need, may_replace=may_replace)
    attempt = _run_lego(conf, line)
    # A CA that refuses an order for the predecessor that it names would do so at every run.
    plain_line = lego.command(need, may_replace=False)
    if attempt.status > 0 and not attempt.has_begun and plain_line != line:
        attempt = _run_lego(conf, plain_line)
    if need is Need.ASK and not attempt.has_begun:
        return 0  # if the CA is out of reach, that can wait until renewal is due
    # lego exits 0 after our script's warnings, and after a failed clean-up.
    if attempt.status or re.search(r"\b(warning|error): ", attempt.output):
        print(attempt.output, end="", file=sys.stderr)
    if attempt.status < 0:
        return 128 - attempt.status
    return attempt.status


def _run_lego(conf: LegoConf, line: Sequence[str]) -> Attempt:
    output = None
    errors = None
    if not command.is_terminal():
        output = subprocess.PIPE
        errors = subprocess.STDOUT
    with tempfile.TemporaryDirectory() as used:
        environ = _environment(conf, used)
        with subprocess.Popen(
            line, env=environ, stdout=output, stderr=errors, errors="replace"
        ) as lego:
            try:
                text = lego.communicate()[0] or ""
            finally:
                lego.terminate()  # if we are told to stop. Its script then removes its own record
        return Attempt(lego.returncode, text, has_begun=any(Path(used).iterdir()))


def _environment(conf: LegoConf, used: str) -> dict[str, str]:
    quick = {"EXEC_POLLING_INTERVAL": "1"}
    # The script of this release pauses by itself, and only where names share a record.
    if output_of(conf, conf.script, "--version").split()[-1:] == [__version__]:
        quick |= {"EXEC_SEQUENCE_INTERVAL": "0", USED_RECORDS: used}
    return {**quick, **conf.environ, **RECIPE, "EXEC_PATH": conf.script}
