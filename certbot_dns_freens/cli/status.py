"""`freens-acme status`: will the sites have fresh certificates?"""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lego_exec.conf import usual_files

from .. import command
from ..freens.diagnosis.findings import Finding, failure, worst
from ..freens.errors import printable
from ..freens.names import show
from ..renewal.assess import assess
from ..renewal.certbot_files import certbot_jobs
from ..renewal.job import Job
from ..renewal.lego_files import lego_job
from ..renewal.lineage import USUAL_DIRECTORY
from ..renewal.served import OwnPort, endpoint_jobs
from ..times import timestamp
from .checklist import Checklist, as_json
from .metrics import Sample, gauge

FAILED_RELOAD = Path("/var/lib/freens/reload-failed")  # left by packaging/reload


def run(given: Namespace) -> int:
    command.hide_warnings()
    stored = _stored_jobs(given)
    assess([job for job in stored if job.uses_freens], given.ca)
    OwnPort(stored).inspect()
    endpoints = endpoint_jobs(given.served)
    jobs = [job for job in stored if job.uses_freens or job.findings] + endpoints
    general = list(_judge_host(jobs, has_certificates=bool(stored) or not endpoints))

    everything = general + [finding for job in jobs for finding in job.findings]
    if given.prometheus:
        command.report("\n".join(_metrics(jobs, general, everything)))
    elif given.quiet and not any(finding.needs_a_person for finding in everything):
        pass
    elif given.json:
        command.report(_as_json(jobs, general, everything))
    else:
        _print(jobs, general, quiet=given.quiet)
    return 1 if worst(everything) == "failure" else 0


def _stored_jobs(given: Namespace) -> list[Job]:
    directory = given.certbot_dir
    confs = given.lego_conf
    if not (directory or confs or given.served):
        # With no way in, the folder may still be there: that is for `certbot_jobs` to report.
        is_locked = USUAL_DIRECTORY.exists() and not os.access(USUAL_DIRECTORY, os.X_OK)
        if is_locked or (USUAL_DIRECTORY / "renewal").exists():
            directory = USUAL_DIRECTORY
        confs = usual_files()
    jobs = list(certbot_jobs(directory)) if directory else []
    jobs += map(lego_job, dict.fromkeys(confs))
    for job in jobs:
        if not (job.credentials or "FREENS_CREDENTIALS" in job.environ):
            job.credentials = given.credentials
    return jobs


def _judge_host(jobs: Sequence[Job], *, has_certificates: bool) -> Iterator[Finding]:
    if not any(job.uses_freens for job in jobs):
        problem = "Found no certificate that renews through FreeNS, so nothing is being watched."
        yield failure(
            "search", problem, "Name a place with --certbot-dir, --lego-conf or --served."
        )
    if has_certificates and os.path.exists(FAILED_RELOAD):
        problem = "The last reload failed, so a service may still be serving an old certificate."
        remedy = f"Run the reload hook again. Once that works, it removes {FAILED_RELOAD}."
        yield failure("reload", problem, remedy)


def _print(jobs: Sequence[Job], general: Sequence[Finding], *, quiet: bool) -> None:
    checklist = Checklist()
    printed = list(general)
    for finding in general:
        checklist.add(finding)
    for job in jobs:
        shown = [finding for finding in job.findings if finding.needs_a_person or not quiet]
        if not shown:
            continue
        gap = "\n" if printed else ""
        checklist.print(gap + printable(f"{job.name} ({job.client}, {job.source})"))
        if job.names:
            checklist.print(f"names: {', '.join(map(show, job.names))}")
        for finding in shown:
            checklist.add(finding)
        printed += shown
    checklist.total(printed)


def _as_json(jobs: Sequence[Job], general: Sequence[Finding], everything: Sequence[Finding]) -> str:
    findings = [as_json(finding, None) for finding in general]
    for job in jobs:
        findings += [as_json(finding, job.name) for finding in job.findings]
    certificates = list(map(_summary, jobs))
    report = {"status": worst(everything), "certificates": certificates, "findings": findings}
    return json.dumps(report, indent=2)


def _summary(job: Job) -> dict[str, Any]:
    certificate = job.certificate
    return {
        "name": job.name,
        "client": job.client,
        "source": job.source,
        "status": worst(job.findings),
        "names": list(map(show, job.names)),
        "expires": timestamp(certificate.expires) if certificate else None,
        "renewal_due": timestamp(certificate.due) if certificate else None,
    }


def _metrics(
    jobs: Sequence[Job], general: Sequence[Finding], everything: Sequence[Finding]
) -> Iterator[str]:
    failures: list[Sample] = []
    warnings: list[Sample] = []
    expiries: list[Sample] = []
    due_times: list[Sample] = []
    kinds = _kinds({}, general)
    for job in jobs:
        labels = {"client": job.client, "certificate": job.name, "source": job.source}
        severities = Counter(finding.severity for finding in job.findings)
        failures.append((labels, severities["failure"]))
        warnings.append((labels, severities["warning"]))
        kinds += _kinds(labels, job.findings)
        if job.certificate:
            expiries.append((labels, job.certificate.expires))
            due_times.append((labels, job.certificate.due))
    yield gauge("status_ok", "1 unless there is a failure.", [({}, worst(everything) != "failure")])
    yield gauge("status_timestamp_seconds", "When this was written.", [({}, time.time())])
    yield gauge("findings", "What is not ok, by step and severity.", kinds)
    yield gauge("certificate_failures", "Findings that will cost it its freshness.", failures)
    yield gauge("certificate_warnings", "Other findings that need a person.", warnings)
    yield gauge("certificate_expiry_timestamp_seconds", "When it expires.", expiries)
    yield gauge("certificate_due_timestamp_seconds", "When its renewal is due.", due_times)


def _kinds(labels: dict[str, str], findings: Sequence[Finding]) -> list[Sample]:
    counts = Counter((each.step, each.severity) for each in findings if each.status != "ok")
    return [
        ({**labels, "step": step, "severity": severity}, count)
        for (step, severity), count in counts.items()
    ]
