"""Read lego's certificates, and check that `lego-renew` will be able to renew them.

The `status` command reads lego config files, such as /etc/freens/lego.conf. A certificate is
"managed" if one of those files renews it. Any other certificate in lego's data directory is
"unmanaged".

To predict the next renewal, this module calls the same decision code as `lego-renew`.
"""

from __future__ import annotations

import json
import os
import shlex
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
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
from lego_exec.renew.decision import decide, outdated_copies, with_renewal_window
from lego_exec.renew.extra_formats import check_extra_formats
from lego_exec.renew.install import BASIC_FILES, READY
from lego_exec.renew.lego_command import Lego
from lego_exec.renew.stored import StoredCertificate, read_stored

from ..certificate import Certificate, is_lets_encrypt_server, read_certificate
from ..files import distinct_files, real_path
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import Diagnosis, FreensError
from ..freens.names import show
from ..freens.settings import read_file
from ..key_pair import load_key_pair
from .description import CertificateDescription, HostFinding, RenewalSettings
from .executables import missing_program
from .reading import FindingCollector, read_unmanaged


def read_lego_certificates(
    config_paths: Iterable[Path], other_directories: Iterable[Path]
) -> list[CertificateDescription]:
    """Return descriptions of lego's certificates.

    The list starts with one description for each lego config file in `config_paths`.

    The function then searches lego's data directories for leftover certificates that have no config
    file, and adds those to the list. It searches every LEGO_PATH that the config files mention, and
    `other_directories`.
    """
    collectors = {path: FindingCollector() for path in distinct_files(config_paths)}
    confs = {}
    for path, collector in collectors.items():
        with collector.catch_errors():
            confs[path] = LegoConf(path)
    config_index = ConfigIndex(list(confs.values()))
    descriptions = []
    managed: set[Path] = set()
    for path, collector in collectors.items():
        command = shlex.join(["lego-renew", str(path)])
        description = CertificateDescription("lego", path.name, str(path), renew_command=command)
        if conf := confs.get(path):
            with collector.catch_errors():
                config_index.check_main_domain(conf)
                stored = read_stored(conf, config_index)
                for stem in stored.stems:
                    managed.update(real_path(conf.file(stem, each)) for each in (".crt", ".key"))
                description = _describe(description, stored, collector)
        descriptions.append(collector.attach_to(description))
    directories = map(real_path, [*(conf.directory for conf in confs.values()), *other_directories])
    return descriptions + list(_describe_unmanaged(dict.fromkeys(directories), managed))


def default_lego_directories() -> list[Path]:
    """Return the directories in which lego normally stores its certificates on this host.

    The result has /var/lib/lego, and the LEGO_PATH of each config file in /etc/freens. A LEGO_PATH
    is included even if other settings in its config file are invalid, because the certificates in
    that directory might still be in use.
    """
    directories = [DEFAULT_LEGO_PATH]
    for path in sorted(DEFAULT_CONFIG_FILE.parent.glob(CONFIG_FILE_PATTERN)):
        with suppress(FreensError):
            named = evaluate(read_file(path), path).get("LEGO_PATH", "")
            directories.append(Path(os.path.expanduser(named)))
    return [directory for directory in directories if directory.is_absolute()]


def _describe_unmanaged(
    directories: Iterable[Path], managed: Collection[Path]
) -> Iterator[CertificateDescription]:
    paths = [
        directory / "certificates" / f"{stem}.crt"
        for directory in directories
        for stem in stems_in(directory)
    ]
    for path, certificate in read_unmanaged(paths, managed):
        yield CertificateDescription(
            "lego",
            path.stem,
            str(path),
            certificate,
            why_unmanaged=_explain_unmanaged(path, certificate),
            delete_commands=(_remove_command([path], managed),),
        )


def _explain_unmanaged(path: Path, certificate: Certificate) -> Diagnosis:
    """Build the message for a lego certificate that has no config file, and so will not be renewed.

    `path` is the certificate's file. The message also tells the user how to fix the problem.
    """
    problem = (
        "This certificate might never be renewed. It does not belong to any of the lego config "
        "files that were checked."
    )
    names = sorted(map(show, certificate.names), key=lambda name: stem_of(name) != path.stem)
    if path.stem not in map(stem_of, names):  # A new config file would write to other paths.
        remedy = (
            "If a service still uses this file, switch the service to a certificate that is "
            "renewed automatically."
        )
        return Diagnosis(problem, remedy)
    directory = shlex.quote(str(path.parents[1]))
    settings = f'LEGO_PATH={directory} and DOMAINS="{" ".join(names)}"'
    remedy = (
        "To renew this certificate automatically, create a config file "
        f"/etc/freens/lego-NAME.conf with {settings}. Then run lego-renew."
    )
    return Diagnosis(problem, remedy)


def _remove_command(certificates: Iterable[Path], keep: Collection[Path] = ()) -> str:
    """Return an `rm` command for the given .crt files and the related files, such as their keys.

    Files whose paths are in `keep` are left out. `keep` must hold resolved paths.
    """
    extensions = (*BASIC_FILES, ".pem", ".pfx")
    paths = [path.with_suffix(each) for path in certificates for each in extensions]
    own = [str(path) for path in paths if os.path.lexists(path) and path not in keep]
    return shlex.join(["rm", *own])


def _delete_commands(stored: StoredCertificate) -> tuple[str, ...]:
    """Return shell commands that delete a lego certificate's files and disable its config file."""
    conf = stored.conf
    files = [conf.file(stem, ".crt") for stem in stored.records]
    return shlex.join(["mv", str(conf.path), f"{conf.path}.retired"]), _remove_command(files)


def _describe(
    base: CertificateDescription, stored: StoredCertificate, collector: FindingCollector
) -> CertificateDescription:
    """Read the details of a lego certificate and its config file, and return a description.

    The result is a copy of `base` with those details filled in. Problems are added to `collector`.
    """
    conf = stored.conf
    if conf.permissions_warning:
        collector.add(HostFinding("warning", "file", conf.permissions_warning))
    if program := missing_program(conf.reload_hook):
        problem = f"The program {program} in RELOAD_HOOK was not found or is not executable."
        remedy = f"Restore the program, or correct RELOAD_HOOK in {conf.path}."
        collector.add(warning("hook", problem, remedy))
    account = certificate = None
    with collector.catch_errors():
        account = _read_account_url(conf, collector)
    with collector.catch_errors():
        if (conf.directory / READY).exists():
            problem = (
                "lego-renew received a new certificate, but has not finished installing its files."
            )
            raise FreensError(
                problem, "To finish the installation, run:", commands=[base.renew_command]
            )
        certificate = stored.certificate and with_renewal_window(conf, stored.certificate)[0]
        _check_settings_and_reload(stored, base.renew_command, collector)
        _check_next_run(stored, base.renew_command, collector)
    environ = {name: text for name, text in conf.environ.items() if os.getenv(name) != text}
    return replace(
        base,
        name=conf.domains[0],
        certificate=certificate,
        names=conf.names,
        renewal=RenewalSettings(conf.ca, account, environ=environ),
        previous_serial=stored.record.former_serial,
        delete_commands=_delete_commands(stored),
    )


def _read_account_url(conf: LegoConf, collector: FindingCollector) -> str | None:
    """Return the URL of lego's ACME account.

    Return an empty string if lego will register a new account, and None if the URL is unknown. If
    the account's files are damaged, add a failure to `collector`.
    """
    accounts = account_directories(conf)
    if not accounts:
        return ""
    if len(accounts) > 1:  # A wrapper script around lego could choose any of them.
        return None
    url: str | None = None
    [directory] = accounts
    move_account = shlex.join(
        ["mv", "-T", "--backup=t", str(directory), f"{conf.directory}/damaged-account"]
    )
    remedy = (
        "Restore the files of lego's ACME account from a backup. Or, to register a new account "
        "and renew the certificate, run:"
    )
    with collector.catch_errors(remedy, [move_account, conf.force_command]):
        path = directory / "account.json"
        try:
            registration = json.loads(read_file(path)).get("registration") or {}
            url = registration.get("uri") or registration.get("accountURL")
            keys = sorted(directory.rglob("*.key"))
            if not keys:
                raise FreensError(f"The private key of the ACME account in {directory} is missing.")
            path = keys[0]
            load_pem_private_key(read_file(path).encode(), password=None)
        except (ValueError, TypeError, AttributeError):
            raise FreensError(f"The ACME account file {path} is damaged.") from None
    return url


def _check_settings_and_reload(
    stored: StoredCertificate, renew_command: str, collector: FindingCollector
) -> None:
    conf = stored.conf
    if conf.switch("--must-staple") and is_lets_encrypt_server(conf.ca):
        problem = (
            f"The flag --must-staple in {conf.path} requests an OCSP Must-Staple certificate, "
            "which Let's Encrypt refuses to issue."
        )
        collector.add(failure("renewal", problem, "Remove --must-staple from LEGO_FLAGS."))
    if stored.certificate is None:
        return
    _, long_window = with_renewal_window(conf, stored.certificate)
    if conf.reload_hook and not stored.record.is_reloaded:
        problem = (
            "The RELOAD_HOOK command has not succeeded since the last renewal, so the old "
            "certificate may still be served."
        )
        remedy = "To run the hook again and see its output, run:"
        collector.add(failure("reload", problem, remedy, (), [renew_command]))
    if stored.is_staging:
        remedy = (
            f"Make sure that LEGO_SERVER in {conf.path} is the URL of the production CA. Then "
            "replace the certificate with:"
        )
        collector.add_staging_warning(remedy, [conf.force_command])
    if long_window:
        collector.add(Finding("warning", "renewal", long_window))


def _check_next_run(
    stored: StoredCertificate, renew_command: str, collector: FindingCollector
) -> None:
    """Predict the next run of `lego-renew` for a certificate, without changing any file.

    If `lego-renew` would stop with an error, raise that error. If `lego-renew` would repair or
    replace files, add a finding to `collector`.
    """
    lego = Lego(stored.conf)
    lego.check_script()
    if unknown := lego.unknown_flags():
        problem = f"The lego program {stored.conf.lego} does not support the flag {unknown[0]}."
        raise FreensError(problem, f"Correct LEGO_FLAGS in {stored.conf.path}.")
    order = decide(stored, lego.flags, time.time(), force=False)
    renew_commands = [renew_command]
    with collector.catch_errors("To replace the damaged or missing files, run:", renew_commands):
        read_certificate(stored.file(".crt"))
        load_key_pair(stored.file(".crt"), stored.file(".key"))
    if order.change:
        collector.add(
            warning(
                "renewal",
                order.change,
                "To get a new certificate now, run:",
                commands=renew_commands,
            )
        )
    if copies := outdated_copies(stored, order):
        problem = (
            "The first domain in DOMAINS has changed, so this certificate has new file names. "
            "lego-renew keeps a copy under the old file names, for servers that still read them. "
            f"That copy ({copies[0]} and its private key) is out of date."
        )
        remedy = "To update the copy, run:"
        collector.add(warning("renewal", problem, remedy, commands=renew_commands))
    for report in check_extra_formats(stored, order.extra_formats):
        collector.add(Finding("warning", "renewal", report))
