"""The certificates in lego's folders, each with what its files say of its next renewal."""

from __future__ import annotations

import json
import os
import shlex
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key

from lego_exec.renew.accounts import account_directories
from lego_exec.renew.conf import (
    CONFIG_FILE_PATTERN,
    DEFAULT_CONFIG_FILE,
    DEFAULT_LEGO_PATH,
    LegoConf,
    evaluate,
    stem_of,
)
from lego_exec.renew.config_index import ConfigIndex, stems_in
from lego_exec.renew.decision import decide, has_outdated_copies, with_renewal_window
from lego_exec.renew.extra_formats import check_extra_formats
from lego_exec.renew.install import BASIC_FILES, READY
from lego_exec.renew.lego_command import Lego
from lego_exec.renew.stored import StoredCertificate, read_stored

from ..certificate import is_lets_encrypt_server, read_certificate
from ..files import distinct_files, real_path
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import Diagnosis, FreensError
from ..freens.names import show
from ..freens.settings import read_file
from ..key_pair import load_pair
from .description import WatchedCertificate, unclaimed_certificates
from .executables import missing_program


def lego_certificates(paths: Iterable[Path], folders: Iterable[Path]) -> list[WatchedCertificate]:
    """Return these files' certificates, and the unclaimed ones beside them or in `folders`."""
    watchlist = []
    confs = {}
    for path in distinct_files(paths):
        command = shlex.join(["lego-renew", str(path)])
        watched = WatchedCertificate("lego", path.name, str(path), command)
        watchlist.append(watched)
        with watched.checking():
            confs[watched] = LegoConf(path)
    claimed: set[Path] = set()
    config_index = ConfigIndex(list(confs.values()))
    for watched, conf in confs.items():
        with watched.checking():
            config_index.check_main_domain(conf)
            stored = read_stored(conf, config_index)
            for stem in stored.stems:
                claimed.update(real_path(conf.file(stem, each)) for each in (".crt", ".key"))
            _fill(watched, stored)
    directories = map(real_path, [*(conf.directory for conf in confs.values()), *folders])
    return watchlist + list(_unclaimed(dict.fromkeys(directories), claimed))


def usual_folders() -> list[Path]:
    """Return the default LEGO_PATH and that of each usual file, even a blank or a faulty one."""
    folders = [DEFAULT_LEGO_PATH]
    for path in sorted(DEFAULT_CONFIG_FILE.parent.glob(CONFIG_FILE_PATTERN)):
        with suppress(FreensError):
            named = evaluate(read_file(path), path).get("LEGO_PATH", "")
            folders.append(Path(os.path.expanduser(named)))
    return [folder for folder in folders if folder.is_absolute()]


def _unclaimed(
    directories: Iterable[Path], claimed: Collection[Path]
) -> Iterator[WatchedCertificate]:
    names = {
        directory / "certificates" / f"{stem}.crt": stem
        for directory in directories
        for stem in stems_in(directory)
    }
    for watched in unclaimed_certificates("lego", names, claimed):
        watched.explain_lapse = partial(_explain_lapse, watched)
        watched.retiring_commands = partial(_removing_commands, [Path(watched.source)], claimed)
        yield watched


def _explain_lapse(watched: WatchedCertificate, age: str) -> Diagnosis:
    problem = f"{watched.source} {age}, and no settings file that is checked here renews it."
    domains = watched.certificate.names if watched.certificate else ()
    names = sorted(map(show, domains), key=lambda name: stem_of(name) != watched.name)
    if watched.name not in map(stem_of, names):  # a new settings file would write other files
        return Diagnosis(problem, "Whatever reads it needs a certificate that is renewed.")
    directory = shlex.quote(str(Path(watched.source).parents[1]))
    settings = f'LEGO_PATH={directory} and DOMAINS="{" ".join(names)}"'
    return Diagnosis(problem, f"To keep it, write /etc/freens/lego-NAME.conf with {settings}.")


def _removing_commands(certificates: Iterable[Path], spared: Collection[Path] = ()) -> list[str]:
    """Return the command that removes each .crt with its other files. `spared` has real paths."""
    extensions = (*BASIC_FILES, ".pem", ".pfx")
    paths = [path.with_suffix(each) for path in certificates for each in extensions]
    own = [str(path) for path in paths if os.path.lexists(path) and path not in spared]
    return [shlex.join(["rm", *own])]


def _retiring_commands(stored: StoredCertificate) -> list[str]:
    conf = stored.conf
    files = [conf.file(stem, ".crt") for stem in stored.records]
    return [shlex.join(["mv", str(conf.path), f"{conf.path}.retired"]), *_removing_commands(files)]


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
        raise FreensError(problem, "Run:", commands=[watched.renew_command])
    watched.former_serials = lambda: [stored.record.former_serial]
    watched.retiring_commands = partial(_retiring_commands, stored)
    _check_upkeep(watched, stored)
    _check_next_run(watched, stored)


def _check_account(watched: WatchedCertificate, conf: LegoConf) -> None:
    accounts = account_directories(conf)
    if not accounts:
        watched.account = ""
    if len(accounts) != 1:  # with a wrapper around lego, there is no telling which it uses
        return
    [folder] = accounts
    aside = shlex.join(["mv", "-T", "--backup=t", str(folder), f"{conf.directory}/damaged-account"])
    with watched.checking("Restore it, or register anew:", [aside, conf.force_command]):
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


def _check_upkeep(watched: WatchedCertificate, stored: StoredCertificate) -> None:
    conf = stored.conf
    if conf.switch("--must-staple") and is_lets_encrypt_server(conf.ca):
        problem = f"--must-staple in {conf.path} asks for what Let's Encrypt refuses to issue."
        watched.findings.append(failure("renewal", problem, "Remove it from LEGO_FLAGS."))
    if stored.certificate is None:
        return
    watched.certificate, long_window = with_renewal_window(conf, stored.certificate)
    if conf.reload_hook and not stored.record.is_reloaded:
        problem = "RELOAD_HOOK has not worked since the last renewal."
        remedy = "To try it again, and to see its output, run:"
        watched.findings.append(failure("reload", problem, remedy, (), [watched.renew_command]))
    if stored.is_staging:
        remedy = f"See that LEGO_SERVER in {conf.path} names the production CA, and run:"
        watched.warn_of_staging(remedy, [conf.force_command])
    if long_window:
        watched.findings.append(Finding("warning", "renewal", long_window))


def _check_next_run(watched: WatchedCertificate, stored: StoredCertificate) -> None:
    """Raise what `lego-renew` would refuse, and note what it would mend."""
    lego = Lego(stored.conf)
    lego.check_script()
    if unknown := lego.unknown_flags():
        raise FreensError(f"{stored.conf.lego} does not know {unknown[0]}.", "Correct LEGO_FLAGS.")
    order = decide(stored, lego.flags, time.time(), force=False)
    run_it = [watched.renew_command]
    with watched.checking("Run:", run_it):
        read_certificate(stored.file(".crt"))
        load_pair(stored.file(".crt"), stored.file(".key"))
    if order.change:
        watched.findings.append(warning("renewal", order.change, "Run:", commands=run_it))
    if has_outdated_copies(stored, order):
        problem = "The files under an earlier first name are not those of this certificate."
        watched.findings.append(warning("renewal", problem, "Run:", commands=run_it))
    for report in check_extra_formats(stored, order.extra_formats):
        watched.findings.append(Finding("warning", "renewal", report))
