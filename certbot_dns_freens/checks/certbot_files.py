"""The certificates in certbot's folder, each with what its files say of its next renewal."""

from __future__ import annotations

import re
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..certificate import DAY, LETS_ENCRYPT_SERVER, Certificate, read_certificate
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import Diagnosis, FreensError
from ..freens.names import show
from . import certbot_needs
from .job import Job
from .lineage import USUAL_DIRECTORY, Lineage, Override, as_text, cli_files, read_overrides
from .programs import ASSIGNMENT

PLUGIN = "dns-freens"
OLD_WINDOW = 30 * DAY  # before certbot 4
UNIT_SECONDS = {"h": 3600, "d": DAY, "w": 7 * DAY, "mo": 30 * DAY, "y": 365 * DAY, "": DAY}


def certbot_jobs(directory: Path) -> list[Job]:
    """Return a job for each certificate of any authenticator, or one for a folder that fails."""
    whole_folder = Job("certbot", directory.name, str(directory))
    with whole_folder.checking():
        paths = sorted((directory / "renewal").iterdir())
        overrides = read_overrides(cli_files(directory))
        return [_job(directory, path, overrides) for path in paths if path.match("[!.]*.conf")]
    return [whole_folder]


def _job(directory: Path, path: Path, overrides: dict[str, Override]) -> Job:
    command = ["certbot", "renew", "--cert-name", path.stem]
    if directory != USUAL_DIRECTORY:
        command += ["--config-dir", str(directory)]
    job = Job("certbot", path.stem, str(path), shlex.join(command))
    with job.checking("certbot cannot renew it like this. Restore the file, or issue it again."):
        lineage = Lineage(directory, path, overrides)
        if _is_ours(lineage.authenticator, lineage.option("manual_auth_hook")):
            _fill(job, lineage)
        else:
            _fill_other(job, lineage)
    return job


def _is_ours(authenticator: str, hook: str) -> bool:
    return authenticator.endswith(PLUGIN) or (authenticator == "manual" and "certbot-hook" in hook)


def _fill(job: Job, lineage: Lineage) -> None:
    certificate = read_certificate(lineage.file("cert"))
    job.certificate = _with_window(job, certificate, lineage)
    job.names = certificate.names
    job.server = lineage.server
    job.former_serials = lambda: certbot_needs.former_serials(lineage)
    with job.checking("Restore the folder with its links, or issue the certificate again."):
        certbot_needs.check_files(lineage, certificate)
    with job.checking("Restore certbot's accounts folder, or issue the certificate again."):
        job.account = certbot_needs.account_url(lineage)
    with job.checking():
        certbot_needs.check_options(lineage, certificate)
    with job.checking():
        if lineage.authenticator == PLUGIN:
            job.credentials = lineage.option("dns_freens_credentials") or None
            # Only the certbot beside us can load the plugin. A hook's may be another one.
            job.findings += certbot_needs.judge_installer(lineage)
            certbot_needs.check_cli_files(lineage)
        else:
            _read_hook(job, certbot_needs.hook_words(lineage.option("manual_auth_hook")))
            certbot_needs.check_hook_programs(lineage)
    job.findings += certbot_needs.judge_server(lineage)
    job.findings += certbot_needs.judge_hooks(lineage)
    if lineage.option("autorenew").lower() == "false":
        remedy = f"Remove that line of {lineage.source('autorenew')}."
        job.findings.append(warning("renewal", "autorenew is off.", remedy))


def _fill_other(job: Job, lineage: Lineage) -> None:
    """Take the dates of a certificate that does not use FreeNS, and see if it can renew at all."""
    job.other_authenticator = lineage.authenticator
    with suppress(FreensError):
        job.certificate = _with_window(job, read_certificate(lineage.file("cert")), lineage)
    stored = lineage.stored
    if _is_ours(as_text(stored["authenticator"]), as_text(stored.get("manual_auth_hook"))):
        name = "authenticator" if "authenticator" in lineage.overrides else "manual_auth_hook"
        source = lineage.source(name)
        problem = f"{source} makes certbot use {lineage.authenticator} in place of FreeNS."
        job.findings.append(failure("renewal", problem, "Remove that line."))
    elif lineage.authenticator == "manual" and not lineage.option("manual_auth_hook"):
        problem = "It was issued with --manual and no hook, so certbot cannot renew it."
        remedy = "To move it to FreeNS, run this, and add any hook or installer that it had:"
        commands = [_moving_command(lineage, job.certificate)] if job.certificate else []
        job.findings.append(Finding("warning", "renewal", Diagnosis(problem, remedy, (), commands)))


def _moving_command(lineage: Lineage, certificate: Certificate) -> str:
    command = ["certbot", "certonly", "--authenticator", PLUGIN, "--force-renewal"]
    command += ["--cert-name", lineage.path.stem, "-d", ",".join(map(show, certificate.names))]
    if lineage.server != LETS_ENCRYPT_SERVER:
        command += ["--server", lineage.server]
    if lineage.directory != USUAL_DIRECTORY:
        command += ["--config-dir", str(lineage.directory)]
    return shlex.join(command)


def _with_window(job: Job, certificate: Certificate, lineage: Lineage) -> Certificate:
    """Give the certificate the time before expiry at which certbot renews it, if that is fixed."""
    interval = lineage.setting("renew_before_expiry").lower()
    if not interval:
        is_old_certbot = re.match(r"[0-3]\.", lineage.setting("version"))
        return replace(certificate, window=OLD_WINDOW) if is_old_certbot else certificate
    terms = re.findall(r"([0-9]+) *(h|d|w|mo|y|$)", interval)
    custom = replace(certificate, window=sum(int(n) * UNIT_SECONDS[unit] for n, unit in terms))
    setting = f"renew_before_expiry in {lineage.path}"
    if not custom.window:
        problem = f"Cannot tell what {setting} means."
        job.findings.append(warning("renewal", problem, "Write it like `30 days`, or remove it."))
        return certificate
    if custom.is_always_due:
        problem = f"{setting} is about as long as the certificate lasts, or longer."
        remedy = (
            "certbot renews at every run, and will reach the CA's rate limit. Remove that line."
        )
        job.findings.append(warning("renewal", problem, remedy))
    return custom


def _read_hook(job: Job, words: list[str]) -> None:
    job.environ = dict(word.split("=", 1) for word in words if ASSIGNMENT.match(word))
    for word, following in zip(words, [*words[1:], ""]):
        flag, equals, value = word.partition("=")
        if flag.startswith("--c") and "--credentials".startswith(flag):
            job.credentials = value if equals else following
