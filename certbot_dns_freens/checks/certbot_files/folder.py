"""The certificates in certbot's folder, each with what its files say of its next renewal."""

from __future__ import annotations

import shlex
from contextlib import suppress
from pathlib import Path

from ...certificate import (
    read_any_certificate,
    read_certificate,
)
from ...freens.diagnosis.findings import Finding, failure, warning
from ...freens.errors import Diagnosis, FreensError
from ..watched import WatchedCertificate
from .account import account_url
from .hooks import check_hook_programs, hook_words, judge_hooks, read_hook
from .lineage import PLUGIN, USUAL_DIRECTORY, Lineage, Override, as_text, cli_files, read_overrides
from .links import check_files, former_serials
from .options import check_options, judge_forced_renewal, judge_server, with_window
from .program import check_cli_files, judge_installer
from .remedies import moving_command


def certbot_certificates(directory: Path) -> list[WatchedCertificate]:
    """Return the certificates of every authenticator, or one entry for a folder that fails."""
    whole_folder = WatchedCertificate("certbot", directory.name, str(directory))
    with whole_folder.checking():
        paths = sorted((directory / "renewal").iterdir())
        overrides = read_overrides(cli_files(directory))
        return [
            _read_lineage(directory, path, overrides) for path in paths if path.match("[!.]*.conf")
        ]
    return [whole_folder]


def _read_lineage(
    directory: Path, path: Path, overrides: dict[str, Override]
) -> WatchedCertificate:
    command = ["certbot", "renew", "--cert-name", path.stem]
    if directory != USUAL_DIRECTORY:
        command += ["--config-dir", str(directory)]
    watched = WatchedCertificate("certbot", path.stem, str(path), shlex.join(command))
    with watched.checking(
        "certbot cannot renew it like this. Restore the file, or issue it again."
    ):
        lineage = Lineage(directory, path, overrides)
        if _is_ours(lineage.authenticator, lineage.option("manual_auth_hook")):
            _fill(watched, lineage)
        else:
            _fill_other(watched, lineage)
        watched.findings += judge_forced_renewal(lineage)
    return watched


def _is_ours(authenticator: str, hook: str) -> bool:
    return authenticator.endswith(PLUGIN) or (authenticator == "manual" and "certbot-hook" in hook)


def _fill(watched: WatchedCertificate, lineage: Lineage) -> None:
    certificate = read_certificate(lineage.file("cert"))
    watched.certificate = with_window(watched, certificate, lineage)
    watched.names = certificate.names
    watched.server = lineage.server
    watched.former_serials = lambda: former_serials(lineage)
    with watched.checking("Restore the folder with its links, or issue the certificate again."):
        check_files(lineage, certificate)
    with watched.checking("Restore certbot's accounts folder, or issue the certificate again."):
        watched.account = account_url(lineage)
    with watched.checking():
        check_options(lineage, certificate)
    with watched.checking():
        if lineage.authenticator == PLUGIN:
            watched.credentials = lineage.option("dns_freens_credentials") or None
            # Only the certbot beside us can load the plugin. A hook's may be another one.
            watched.findings += judge_installer(lineage)
            check_cli_files(lineage)
        else:
            read_hook(watched, hook_words(lineage.option("manual_auth_hook")))
            check_hook_programs(lineage)
    watched.findings += judge_server(lineage)
    watched.findings += judge_hooks(lineage)
    if lineage.option("autorenew").lower() == "false":
        remedy = f"Remove that line of {lineage.source('autorenew')}."
        watched.findings.append(warning("renewal", "autorenew is off.", remedy))


def _fill_other(watched: WatchedCertificate, lineage: Lineage) -> None:
    """Take the dates of a certificate that does not use FreeNS, and see if it can renew at all."""
    watched.other_authenticator = lineage.authenticator
    with suppress(FreensError):
        watched.certificate = with_window(
            watched, read_any_certificate(lineage.file("cert")), lineage
        )
    stored = lineage.stored
    if _is_ours(as_text(stored["authenticator"]), as_text(stored.get("manual_auth_hook"))):
        name = "authenticator" if "authenticator" in lineage.overrides else "manual_auth_hook"
        source = lineage.source(name)
        problem = f"{source} makes certbot use {lineage.authenticator} in place of FreeNS."
        watched.findings.append(failure("renewal", problem, "Remove that line."))
    elif lineage.authenticator == "manual" and not lineage.option("manual_auth_hook"):
        problem = "It was issued with --manual and no hook, so certbot cannot renew it."
        remedy = "To move it to FreeNS, run:"
        commands = [moving_command(lineage)]
        watched.findings.append(
            Finding("warning", "renewal", Diagnosis(problem, remedy, (), commands))
        )
