"""The certificates in certbot's folder, each with what its files say of its next renewal."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...certificate import Certificate, read_any_certificate, read_certificate
from ...freens.diagnosis.findings import Finding, failure, from_error, warning
from ...freens.errors import Diagnosis, FreensError, NotPermitted
from ..watched import WatchedCertificate, unclaimed_certificate
from .account import account_url
from .hooks import check_hook_programs, hook_words, judge_hooks, read_hook
from .lineage import PLUGIN, Lineage, as_text, cli_files, read_overrides
from .links import check_files, former_serials, judge_links
from .options import check_options, judge_common_options, judge_server, with_window
from .plugins import judge_plugins
from .program import Certbot, ask_certbot
from .remedies import renew_command, retiring_command, rewriting_commands

REWRITE = "or write a new one and renew through FreeNS, adding --server for another CA:"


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
    lineages: dict[WatchedCertificate, Lineage] = {}
    watchlist = []
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask_certbot, ini_files)  # it starts while the files are being read
        for path in (path for path in paths if path.match("[!.]*.conf")):
            command = renew_command(directory, path.stem)
            watched = WatchedCertificate("certbot", path.stem, str(path), command)
            watchlist.append(watched)
            try:
                lineages[watched] = Lineage(directory, path, overrides)
            except FreensError as error:
                watched.findings.append(_unreadable(directory, path.stem, error, answer.result()))
            else:
                _fill(watched, lineages[watched])
    certbot = answer.result()
    for watched, lineage in lineages.items():
        watched.findings += judge_plugins(lineage, certbot)
    claimed = [live / watched.name for watched in watchlist]
    claimed += [lineage.file("cert").parent for lineage in lineages.values()]
    return watchlist + _unclaimed(directory, folders, claimed, certbot)


def _unreadable(directory: Path, name: str, error: FreensError, certbot: Certbot) -> Finding:
    """Return the failure for a renewal file that certbot cannot use."""
    if isinstance(error, NotPermitted):
        return from_error("renewal", error)
    retire = f"If the site is gone, run `{retiring_command(directory, name)}`."
    diagnosis = Diagnosis(error.diagnosis.problem, f"{retire} Otherwise restore the file.")
    with suppress(FreensError):
        certificate = read_certificate(directory / "live" / name / "cert.pem")
        commands = rewriting_commands(directory, name, certificate, certbot)
        remedy = f"{retire} Otherwise restore the file, {REWRITE}"
        diagnosis = Diagnosis(error.diagnosis.problem, remedy, (), commands)
    return Finding("failure", "renewal", diagnosis)


def _unclaimed(
    directory: Path, folders: list[Path], claimed: Iterable[Path], certbot: Certbot
) -> list[WatchedCertificate]:
    """Return the certificates in `live/` that have no renewal file."""

    def explain(name: str, certificate: Certificate) -> Diagnosis:
        return Diagnosis(
            f"{directory / 'live' / name} is overdue, and has no renewal file.",
            f"To retire it, run `{retiring_command(directory, name)}`. To keep it, restore "
            f"renewal/{name}.conf, {REWRITE}",
            commands=rewriting_commands(directory, name, certificate, certbot),
        )

    names = {folder.name for folder in claimed}
    found = [
        unclaimed_certificate("certbot", each.name, each / "cert.pem", partial(explain, each.name))
        for each in folders
        if each.name not in names and os.path.basename(os.path.realpath(each)) not in names
    ]
    return [watched for watched in found if watched]


def _fill(watched: WatchedCertificate, lineage: Lineage) -> None:
    if not _is_ours(lineage.authenticator, lineage.option("manual_auth_hook")):
        watched.other_authenticator = lineage.authenticator
        watched.findings += _judge_displaced(lineage)
    try:
        certificate = read_any_certificate(lineage.file("cert"))
        watched.certificate = with_window(watched, certificate, lineage)
        watched.findings += judge_common_options(lineage, certificate)
        if watched.uses_freens:
            _fill_ours(watched, lineage, certificate)
        check_files(lineage, certificate)
    except NotPermitted as error:
        watched.findings.append(from_error("renewal", error))
    except FreensError as error:
        retire = retiring_command(lineage.directory, watched.name)
        remedy = f"Restore it. Or run `{retire}`, and issue it again if it is still needed."
        watched.findings.append(failure("renewal", error.diagnosis.problem, remedy))
    else:
        if finding := judge_links(lineage):
            watched.findings.append(finding)


def _is_ours(authenticator: str, hook: str) -> bool:
    return authenticator.endswith(PLUGIN) or (authenticator == "manual" and "certbot-hook" in hook)


def _fill_ours(watched: WatchedCertificate, lineage: Lineage, certificate: Certificate) -> None:
    watched.names = certificate.names
    watched.server = lineage.server
    watched.former_serials = lambda: former_serials(lineage)
    with watched.checking("Restore certbot's accounts folder, or issue the certificate again."):
        watched.account = account_url(lineage)
    with watched.checking():
        check_options(lineage, certificate)
    with watched.checking():
        if lineage.authenticator == PLUGIN:
            watched.credentials = lineage.option("dns_freens_credentials") or None
        else:
            read_hook(watched, hook_words(lineage.option("manual_auth_hook")))
            check_hook_programs(lineage)
    watched.findings += judge_server(lineage)
    watched.findings += judge_hooks(lineage)
    if lineage.option("autorenew").lower() == "false":
        remedy = f"Remove that line of {lineage.source('autorenew')}."
        watched.findings.append(warning("renewal", "autorenew is off.", remedy))


def _judge_displaced(lineage: Lineage) -> list[Finding]:
    """Find a `cli.ini` that makes certbot renew one of our certificates in another way."""
    stored = lineage.stored
    if not _is_ours(as_text(stored["authenticator"]), as_text(stored.get("manual_auth_hook"))):
        return []
    name = "authenticator" if "authenticator" in lineage.overrides else "manual_auth_hook"
    problem = (
        f"{lineage.source(name)} makes certbot use {lineage.authenticator} in place of FreeNS."
    )
    return [failure("renewal", problem, "Remove that line.")]
