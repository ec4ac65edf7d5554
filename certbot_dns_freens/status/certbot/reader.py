"""The certificates in certbot's folder, each with what its files say of its next renewal."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ...certificate import (
    Certificate,
    certificate_in,
    is_lets_encrypt_server,
    is_staging_server,
    read_any_certificate,
)
from ...files import real_path
from ...freens.diagnosis.findings import Finding, failure, from_error, warning
from ...freens.errors import Diagnosis, FreensError, NotPermitted
from ..description import WatchedCertificate, unclaimed_certificates
from .account import account_url
from .commands import (
    new_account_commands,
    production_commands,
    renew_command,
    retiring_commands,
    rewriting_commands,
    setting_aside_command,
)
from .hooks import check_hook_programs, check_hooks, hook_words, read_hook
from .layout import Layout, leads_into
from .lineage import PLUGIN, Lineage, as_text, cli_files, read_overrides
from .links import check_files, check_links, former_serials
from .options import check_common_options, check_options, check_server, with_renewal_window
from .plugin_query import Certbot, ask_certbot
from .plugins import check_plugins

REWRITE = "Or write a new one and renew through FreeNS, adding --server for another CA:"


def certbot_certificates(directory: Path) -> list[WatchedCertificate]:
    """Return every certificate in the folder, or one entry for a folder that fails."""
    whole_folder = WatchedCertificate("certbot", directory.name, str(directory))
    with whole_folder.checking():
        return _read_folder(directory)
    return [whole_folder]


def _read_folder(directory: Path) -> list[WatchedCertificate]:
    live, renewal = directory / "live", directory / "renewal"
    folders = sorted(live.iterdir()) if live.exists() else []
    paths = sorted(renewal.iterdir()) if renewal.exists() or not folders else []
    ini_files = cli_files(directory)
    overrides = read_overrides(ini_files)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask_certbot, ini_files)  # it starts while the files are being read
        lineages, errors = {}, {}
        for path in (path for path in paths if path.match("[!.]*.conf")):
            try:
                lineages[path] = Lineage(directory, path, overrides)
            except FreensError as error:
                errors[path] = error
        certs = {path: lineage.file("cert") for path, lineage in lineages.items()}
        certs |= {path: _certificate_path(live / path.stem) for path in errors}
        layout = Layout(directory, certs)
        judged = {each: _judge(each, layout) for each in _one_for_each(lineages, layout)}
    certbot = answer.result()
    for lineage, watched in judged.items():
        watched.findings += check_plugins(lineage, certbot)
    watchlist = list(judged.values())
    watchlist += [_unreadable(path, error, layout, certbot) for path, error in errors.items()]
    watchlist.sort(key=lambda watched: watched.source)
    return watchlist + list(_unclaimed(folders, lineages.values(), layout, certbot))


def _certificate_path(folder: Path) -> Path:
    """Return the path of a folder's certificate. A copy may have only the full chain."""
    cert, fullchain = folder / "cert.pem", folder / "fullchain.pem"
    return fullchain if os.path.exists(fullchain) and not os.path.exists(cert) else cert


def _one_for_each(lineages: dict[Path, Lineage], layout: Layout) -> Iterator[Lineage]:
    """Yield one renewal file for each certificate: the one that renews it, if any does."""

    def distance(lineage: Lineage) -> tuple[bool, bool]:
        cert = lineage.file("cert")
        return not leads_into(cert, lineage.archive), os.path.islink(cert.parent)

    for paths in layout.renewal_files.values():
        sound = [lineages[path] for path in paths if path in lineages]
        if len(sound) > 1:
            sound.sort(key=distance)
        yield from sound[:1]


def _unreadable(
    path: Path, error: FreensError, layout: Layout, certbot: Certbot
) -> WatchedCertificate:
    """Watch a renewal file that certbot cannot use."""
    command = renew_command(layout.directory, path.stem)
    watched = WatchedCertificate("certbot", path.stem, str(path), command)
    cert = _certificate_path(layout.directory / "live" / path.stem)
    problem = error.diagnosis.problem
    if isinstance(error, NotPermitted):
        finding = from_error("renewal", error)
    elif len(layout.renewal_files_of(cert)) > 1:
        remedy = f"Another renewal file leads to {cert.parent} too, so set this one aside:"
        finding = failure("renewal", problem, remedy, commands=[setting_aside_command(path)])
    else:
        found = _explain_keeping(problem, "Restore the file.", cert, layout, certbot)
        finding = Finding("failure", "renewal", found)
        archive = layout.directory / "archive" / path.stem
        watched.retiring_commands = partial(retiring_commands, layout, cert, archive)
        watched.may_retire = True
        watched.certificate = certificate_in(cert)
    watched.findings.append(finding)
    return watched


def _unclaimed(
    folders: list[Path], lineages: Iterable[Lineage], layout: Layout, certbot: Certbot
) -> Iterator[WatchedCertificate]:
    """Yield the certificates in `live/` that no renewal file leads to."""

    def explain(cert: Path, age: str) -> Diagnosis:
        problem = f"{cert.parent} {age}, and has no renewal file."
        return _explain_keeping(problem, "To keep it, restore that file.", cert, layout, certbot)

    names = {_certificate_path(folder): folder.name for folder in folders}
    claimed = set(layout.renewal_files)
    if any(cert.name == "fullchain.pem" for cert in names):
        claimed.update(real_path(lineage.file("fullchain")) for lineage in lineages)
    for watched in unclaimed_certificates("certbot", names, claimed):
        cert, archive = Path(watched.source), layout.directory / "archive" / watched.name
        watched.explain_lapse = partial(explain, cert)
        watched.retiring_commands = partial(retiring_commands, layout, cert, archive)
        yield watched


def _explain_keeping(
    problem: str, remedy: str, cert: Path, layout: Layout, certbot: Certbot
) -> Diagnosis:
    commands = rewriting_commands(layout, cert, certbot)
    return Diagnosis(problem, f"{remedy} {REWRITE}" if commands else remedy, commands=commands)


def _judge(lineage: Lineage, layout: Layout) -> WatchedCertificate:
    name, cert = lineage.path.stem, lineage.file("cert")
    command = renew_command(lineage.directory, name)
    watched = WatchedCertificate("certbot", name, str(lineage.path), command)
    watched.former_serials = partial(former_serials, lineage)
    watched.retiring_commands = partial(retiring_commands, layout, cert, lineage.archive)
    if not _is_ours(lineage.authenticator, lineage.option("manual_auth_hook")):
        watched.other_authenticator = lineage.authenticator
        watched.findings += _check_displaced(lineage)
    with watched.checking("Restore it. Or retire it, and issue it again.", may_retire=True):
        certificate = read_any_certificate(cert)
        watched.certificate = with_renewal_window(watched, certificate, lineage)
        watched.findings += check_common_options(lineage, certificate)
        if watched.uses_freens:
            _fill_ours(watched, lineage, certificate)
        check_files(lineage, certificate)
        watched.findings += check_links(lineage, layout)
    return watched


def _is_ours(authenticator: str, hook: str) -> bool:
    return authenticator.endswith(PLUGIN) or (authenticator == "manual" and "certbot-hook" in hook)


def _fill_ours(watched: WatchedCertificate, lineage: Lineage, certificate: Certificate) -> None:
    watched.names = certificate.names
    watched.server = lineage.server
    if certificate.is_staging or is_staging_server(lineage.stored_server):
        _warn_of_staging(watched, lineage)
    remedy = "Restore certbot's accounts folder, or renew with another account."
    with watched.checking(remedy, new_account_commands(lineage)):
        watched.account = account_url(lineage)
    with watched.checking():
        check_options(lineage, certificate)
    with watched.checking():
        if lineage.authenticator == PLUGIN:
            watched.credentials = lineage.option("dns_freens_credentials") or None
        else:
            read_hook(watched, hook_words(lineage.option("manual_auth_hook")))
            check_hook_programs(lineage)
    watched.findings += check_server(lineage)
    watched.findings += check_hooks(lineage)
    if lineage.option("autorenew").lower() == "false":
        remedy = f"Remove that line of {lineage.source('autorenew')}."
        watched.findings.append(warning("renewal", "autorenew is off.", remedy))


def _warn_of_staging(watched: WatchedCertificate, lineage: Lineage) -> None:
    remedy, commands = "Renew it from the production CA:", production_commands(lineage)
    if not is_lets_encrypt_server(lineage.stored_server):
        remedy, commands = "To move it to the production CA, see docs/another-ca.md.", []
    if "server" in lineage.overrides and is_staging_server(lineage.server):
        remedy = f"Take the staging CA out of {lineage.source('server')}. {remedy}"
    watched.warn_of_staging(remedy, commands)


def _check_displaced(lineage: Lineage) -> list[Finding]:
    """Find a `cli.ini` that makes certbot renew one of our certificates in another way."""
    stored = lineage.stored
    if not _is_ours(as_text(stored["authenticator"]), as_text(stored.get("manual_auth_hook"))):
        return []
    name = "authenticator" if "authenticator" in lineage.overrides else "manual_auth_hook"
    problem = (
        f"{lineage.source(name)} makes certbot use {lineage.authenticator} in place of FreeNS."
    )
    return [failure("renewal", problem, "Remove that line.")]
