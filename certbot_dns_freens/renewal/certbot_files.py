"""The certificates in certbot's folder, each with what its files say of its next renewal."""

from __future__ import annotations

import datetime
import os
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..certificate import DAY, Certificate, read_certificate
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import FreensError
from ..times import minute
from . import certbot_needs, certbot_rules
from .job import Job
from .lineage import USUAL_DIRECTORY, Lineage, Override, as_text, cli_files, read_overrides
from .programs import ASSIGNMENT

PLUGIN = "dns-freens"
OLD_WINDOW = 30 * DAY  # before certbot 4
WEB_AUTHENTICATORS = ("webroot", "standalone", "nginx", "apache")


def certbot_jobs(directory: Path) -> Iterator[Job]:
    """Those of other authenticators come too, since one `certbot renew` serves them all."""
    whole_folder = Job("certbot", directory.name, str(directory))
    try:
        names = sorted(os.listdir(directory / "renewal"))
        overrides = read_overrides(cli_files(directory))
    except OSError as error:
        problem = f"Cannot read {error.filename}: {error.strerror}."
        finding = failure("renewal", problem, "Check the path, and run this as certbot's user.")
        yield replace(whole_folder, findings=[finding])
    except FreensError as error:
        yield replace(whole_folder, findings=[Finding("failure", "renewal", error.diagnosis)])
    else:
        for name in names:
            if name.endswith(".conf") and not name.startswith("."):
                yield _job(directory, directory / "renewal" / name, overrides)


def _job(directory: Path, path: Path, overrides: dict[str, Override]) -> Job:
    command = ["certbot", "renew", "--cert-name", path.stem]
    if directory != USUAL_DIRECTORY:
        command += ["--config-dir", str(directory)]
    job = Job("certbot", path.stem, str(path), shlex.join(command))
    try:
        lineage = Lineage(directory, path, overrides)
        if _is_ours(lineage.authenticator, lineage.option("manual_auth_hook")):
            _fill(job, lineage)
        else:
            _fill_other(job, lineage)
    except FreensError as error:
        remedy = "certbot cannot renew it like this. Restore the file, or issue it again."
        job.findings.append(failure("renewal", error.diagnosis.problem, remedy))
    return job


def _is_ours(authenticator: str, hook: str) -> bool:
    return authenticator.endswith(PLUGIN) or (authenticator == "manual" and "certbot-hook" in hook)


@contextmanager
def _noting_failure(job: Job) -> Iterator[None]:
    try:
        yield
    except FreensError as error:
        job.findings.append(Finding("failure", "renewal", error.diagnosis))


def _fill(job: Job, lineage: Lineage) -> None:
    certificate = read_certificate(lineage.file("cert"))
    job.certificate = certificate
    job.names = certificate.names
    job.server = lineage.server
    job.former_serials = lambda: certbot_needs.former_serials(lineage)
    with _noting_failure(job):
        job.certificate = _with_window(certificate, lineage)
    with _noting_failure(job):
        certbot_needs.check_files(lineage, certificate)
    with _noting_failure(job):
        job.account = certbot_needs.account_url(lineage)
    with _noting_failure(job):
        certbot_needs.check_options(lineage)
        certbot_needs.check_challenge(lineage, certificate)
    with _noting_failure(job):
        if lineage.authenticator == PLUGIN:
            job.credentials = lineage.option("dns_freens_credentials") or None
            _check_our_certbot(job, lineage)
        else:
            _read_hook(job, certbot_needs.hook_words(lineage.option("manual_auth_hook")))
            certbot_needs.check_hook_programs(lineage)
    job.findings += certbot_needs.judge_server(lineage)
    job.findings += certbot_needs.judge_hooks(lineage)
    if lineage.option("autorenew").lower() == "false":
        remedy = f"Remove that line of {lineage.source('autorenew')}."
        job.findings.append(warning("renewal", "autorenew is off.", remedy))


def _check_our_certbot(job: Job, lineage: Lineage) -> None:
    """Only the certbot beside us can load the plugin. A hook's certbot may have other plugins."""
    job.findings += certbot_needs.judge_installer(lineage)
    for path in dict.fromkeys(override.path for override in lineage.overrides.values()):
        if not certbot_rules.accepts_cli_file(path):
            remedy = f"Run `certbot certificates --config {shlex.quote(str(path))}` to see why."
            raise FreensError(f"certbot does not accept {path}.", remedy)


def _fill_other(job: Job, lineage: Lineage) -> None:
    job.uses_freens = False
    with suppress(FreensError):
        job.certificate = read_certificate(lineage.file("cert"))
    stored = {name: as_text(value) for name, value in lineage.stored.items()}
    if _is_ours(stored["authenticator"], stored.get("manual_auth_hook", "")):
        job.findings.append(_judge_overridden(lineage, job.certificate))
    elif job.certificate and job.certificate.expires < time.time():
        problem = (
            f"It expired on {minute(job.certificate.expires)}. It is by {lineage.authenticator}, "
            "but the same `certbot renew` renews it."
        )
        remedy = f"Run `{job.renew_command}`, or `certbot delete` if it is not needed."
        job.findings.append(warning("expiry", problem, remedy))


def _judge_overridden(lineage: Lineage, certificate: Certificate | None) -> Finding:
    other = lineage.authenticator
    source = lineage.source("authenticator")
    if "authenticator" not in lineage.overrides:
        source = lineage.source("manual_auth_hook")
    problem = f"{source} makes certbot use {other} in place of FreeNS"
    has_wildcard = certificate is not None and any(name.is_wild() for name in certificate.names)
    if other not in certbot_rules.plugins():
        fault = "is not installed"
    elif other in WEB_AUTHENTICATORS and has_wildcard:
        fault = "cannot prove a wildcard"
    elif other == "webroot" and not lineage.option("webroot_path"):
        fault = "has no webroot-path"
    elif other == "manual" and not lineage.option("manual_auth_hook"):
        fault = "has no hook"
    else:
        return warning("renewal", f"{problem}, which was not checked.", "Remove that line.")
    return failure("renewal", f"{problem}, and that {fault}.", "Remove that line.")


def _with_window(certificate: Certificate, lineage: Lineage) -> Certificate:
    interval = lineage.setting("renew_before_expiry")
    if interval is not None:
        window = certbot_rules.window_seconds(interval) if isinstance(interval, str) else 0
        if window <= 0:
            problem = f"certbot does not understand renew_before_expiry in {lineage.path}."
            raise FreensError(problem, "Write it like `30 days`, or remove that line.")
        return replace(certificate, window=window)
    if _has_lately_asked_the_ca(lineage):
        return replace(certificate, follows_ari=True)
    versions = [as_text(lineage.setting("version"))]
    if lineage.authenticator == PLUGIN:
        versions.append(certbot_rules.VERSION)
    if any(re.match(r"[0-3]\.", version) for version in versions):
        return replace(certificate, window=OLD_WINDOW)
    return certificate


def _has_lately_asked_the_ca(lineage: Lineage) -> bool:
    """certbot stores when it may next ask for ARI, but not the time that the CA gave."""
    next_question = as_text(lineage.section("acme_renewal_info").get("ari_retry_after"))
    if not next_question:
        return False
    try:
        return datetime.datetime.fromisoformat(next_question).timestamp() > time.time() - DAY
    except ValueError:
        problem = f"certbot cannot read ari_retry_after in {lineage.path}."
        raise FreensError(problem, "Remove that line.") from None


def _read_hook(job: Job, words: list[str]) -> None:
    job.environ = dict(word.split("=", 1) for word in words if ASSIGNMENT.match(word))
    for word, following in zip(words, [*words[1:], ""]):
        flag, equals, value = word.partition("=")
        if flag.startswith("--c") and "--credentials".startswith(flag):
            job.credentials = value if equals else following
