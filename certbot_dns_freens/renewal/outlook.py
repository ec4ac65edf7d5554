"""Whether each certificate will renew: its dates, and the read-only part of `check`."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from ..caa import LETS_ENCRYPT
from ..checks import Inspector, Subject, inspect_files, without_repeats
from ..freens.client import Client
from ..freens.context import Context
from ..freens.diagnosis.findings import Finding, failure, ok
from ..freens.errors import FreensError, MissingKey
from ..freens.settings import Settings, load_settings
from .certificate import Certificate
from .job import Job

KEY_VARIABLES = ("FREENS_API_KEY", "FREENS_API_KEY_FILE")


def assess(jobs: Sequence[Job], other_ca: str) -> None:
    """Add the findings to each job. Jobs with the same settings share their API calls."""
    groups: dict[Settings, list[Job]] = {}
    for job in jobs:
        if job.certificate:
            job.findings.append(_judge_dates(job.certificate, job.renew_command))
        if job.names:
            try:
                settings = _settings(job)
            except FreensError as error:
                job.findings.append(Finding("failure", "settings", error.diagnosis))
                continue
            job.findings += inspect_files(settings)
            groups.setdefault(settings, []).append(job)
    for settings, members in groups.items():
        with Client(settings) as client, client.call() as ctx:
            _inspect(ctx, Inspector(client), members, other_ca)


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _judge_dates(certificate: Certificate, renew_command: str) -> Finding:
    now = time.time()
    expiry, due = (moment(t)[:16].replace("T", " ") for t in (certificate.expires, certificate.due))
    if now < certificate.overdue:
        return ok("expiry", f"expires {expiry} UTC; renewal is due from {due} UTC")
    verb = "expires" if now < certificate.expires else "expired"
    return failure(
        "expiry",
        f"Renewal is overdue: it was due on {due} UTC, and the certificate {verb} on {expiry} UTC.",
        f"Run `{renew_command}`, and check that its timer or cron entry runs.",
    )


def _settings(job: Job) -> Settings:
    """A key in this shell must not hide that the one in the job's own file has been revoked."""
    if job.credentials or "FREENS_CREDENTIALS" in job.environ:
        inherited = {name: text for name, text in os.environ.items() if name not in KEY_VARIABLES}
        try:
            return load_settings(job.credentials, {**inherited, **job.environ})
        except MissingKey:
            pass
    return load_settings(job.credentials, {**os.environ, **job.environ})


def _inspect(ctx: Context, inspector: Inspector, jobs: Sequence[Job], other_ca: str) -> None:
    def ca_of(job: Job) -> str:
        return LETS_ENCRYPT if not job.server or f".{LETS_ENCRYPT}/" in job.server else other_ca

    key = inspector.key(ctx)
    for job in jobs:
        job.findings.append(key)
    if key.status == "failure":
        return
    for job in jobs:
        inspections = inspector.domains(ctx, [Subject(name, ca_of(job)) for name in job.names])
        own = without_repeats(inspections.values())
        # A few challenge records are no fault: some renewal may be using them right now.
        found = (each for findings in own for each in findings if each.step != "leftovers")
        job.findings += {(each.step, str(each.diagnosis)): each for each in found}.values()
