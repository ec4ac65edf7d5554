"""Whether each certificate will renew: its dates, and the read-only part of `check`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..caa import LETS_ENCRYPT
from ..certificate import DAY, Certificate
from ..checks import Inspector, Subject, covered_names, inspect_files, without_repeats
from ..freens.api import open_account
from ..freens.diagnosis.findings import Finding, failure, from_error, ok, warning
from ..freens.errors import FreensError, KeyRejected, MissingKey
from ..freens.placement import PARALLEL_NAMES, Placer, open_placer
from ..freens.responses import key_remedy
from ..freens.settings import Settings, load_settings
from ..freens.threads import results, run_each
from ..times import minute
from .job import Job

KEY_VARIABLES = ("FREENS_API_KEY", "FREENS_API_KEY_FILE")
URGENT_BEFORE_DUE = 7 * DAY


def assess(jobs: Sequence[Job], other_ca: str) -> None:
    """Add the findings to each job. Jobs with the same settings share their API calls."""
    groups: dict[Settings, dict[Job, Settings]] = {}
    for job in jobs:
        if job.certificate:
            job.findings += _judge_certificate(job, job.certificate)
        if not job.names:
            continue
        try:
            settings = _settings(job)
        except FreensError as error:
            job.findings.append(from_error("settings", error))
            continue
        job.findings += inspect_files(settings)
        groups.setdefault(settings, {})[job] = settings
    for settings, members in groups.items():
        with open_account(settings) as account, open_placer(account) as placer:
            _inspect(placer, members, other_ca)
    for job in jobs:
        job.findings = [_weigh(finding, job.certificate) for finding in job.findings]


def _weigh(finding: Finding, certificate: Certificate | None) -> Finding:
    """A fault that may pass by itself needs nobody until renewal is near."""
    if not (finding.is_transient and certificate):
        return finding
    if time.time() >= certificate.due - URGENT_BEFORE_DUE:
        return finding
    found = finding.diagnosis
    remedy = f"{found.remedy} This needs nobody until a week before renewal is due."
    return warning(finding.step, found.problem, remedy, found.records)._replace(can_wait=True)


def _judge_certificate(job: Job, certificate: Certificate) -> Iterator[Finding]:
    if certificate.is_staging or "staging" in job.server:
        problem = "Its CA is a staging one, whose certificates no browser trusts."
        yield warning("trust", problem, "Issue it again from the production CA.")
    now = time.time()
    expiry = minute(certificate.expires)
    due = minute(certificate.due)
    if now < replace(certificate, follows_ari=False).overdue:
        yield ok("expiry", f"expires {expiry}; renewal is due from {due}")
        return
    if now < certificate.overdue:
        problem = f"It expires on {expiry}, and is late unless the CA has chosen a later time."
        remedy = f"This needs nobody until {minute(certificate.overdue)}."
        yield warning("expiry", problem, remedy)._replace(can_wait=True)
        return
    verb = "expires" if now < certificate.expires else "expired"
    yield failure(
        "expiry",
        f"Renewal is overdue: it was due on {due}, and the certificate {verb} on {expiry}.",
        f"Run `{job.renew_command}`, and check that its timer or cron entry runs.",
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


def _inspect(placer: Placer, members: Mapping[Job, Settings], other_ca: str) -> None:
    try:
        placer.account.zones()
    except KeyRejected as error:
        for job, settings in members.items():  # each may have the key from a file of its own
            job.findings.append(failure("key", error.diagnosis.problem, key_remedy(settings)))
        return
    except FreensError as error:
        for job in members:
            job.findings.append(from_error("key", error))
        return
    inspector = Inspector(placer)

    def inspect(job: Job) -> None:
        job.findings.append(inspector.key())
        job.findings += _inspect_names(inspector, job, other_ca)

    results(run_each(placer.account.deadline, inspect, members, PARALLEL_NAMES))


def _inspect_names(inspector: Inspector, job: Job, other_ca: str) -> list[Finding]:
    is_lets_encrypt = f".{LETS_ENCRYPT}/" in job.server or job.server.startswith("letsencrypt")
    ca = LETS_ENCRYPT if is_lets_encrypt else other_ca
    inspections = inspector.domains([Subject(name, ca, job.account) for name in job.names])
    distinct = {}
    for findings in without_repeats(inspections.values()):
        for finding in findings:
            if finding.step != "leftovers":  # some renewal may be using them right now
                distinct[finding.step, str(finding.diagnosis)] = finding
    if is_lets_encrypt:
        return [*distinct.values(), *covered_names(job.names).values()]
    return list(distinct.values())
