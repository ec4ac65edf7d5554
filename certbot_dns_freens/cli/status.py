"""`freens-acme status`: will the sites have fresh certificates?"""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lego_exec.renew.conf import usual_files

from .. import command
from ..checks.assess import assess
from ..checks.certbot_files import certbot_jobs
from ..checks.job import Job
from ..checks.lego_files import lego_job
from ..checks.lineage import USUAL_DIRECTORY
from ..checks.served import OwnPorts, endpoint_jobs
from ..freens.diagnosis.findings import Finding, failure, worst
from ..freens.errors import Diagnosis, counted, printable
from ..freens.names import show
from ..times import day, timestamp
from .output import Checklist, Sample, as_json, gauge

FAILED_RELOAD = Path("/var/lib/freens/reload-failed")  # left by packaging/reload
NAMES_LISTED = 20


def run(given: Namespace) -> int:
    command.hide_warnings()
    stored = _stored_jobs(given)
    assess(stored, given.ca)
    OwnPorts(stored).inspect()
    endpoints = endpoint_jobs(given.served)
    unchecked = [job for job in stored if not job.uses_freens and worst(job.findings) == "ok"]
    jobs = [job for job in stored if job.uses_freens or worst(job.findings) != "ok"] + endpoints
    general = list(_judge_host(jobs, has_certificates=bool(stored) or not endpoints))

    everything = general + [finding for job in jobs for finding in job.findings]
    status = worst(everything)
    if given.prometheus:
        command.report("\n".join(_metrics(jobs, general, status)))
    elif given.quiet and not any(finding.needs_a_person for finding in everything):
        pass
    elif given.json:
        command.report(_as_json(jobs, unchecked, general, status))
    elif given.all and not given.quiet:
        _print_every_step(jobs, unchecked, general)
    else:
        _print_summary(jobs, unchecked, general, quiet=given.quiet)
    return 1 if status == "failure" else 0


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


def _judge_host(jobs: list[Job], *, has_certificates: bool) -> Iterator[Finding]:
    if not any(job.uses_freens for job in jobs):
        problem = "Found no certificate that renews through FreeNS, so nothing is being watched."
        yield failure("search", problem, "Name one with --certbot-dir, --lego-conf or --served.")
    if has_certificates and os.path.exists(FAILED_RELOAD):
        problem = "The last reload failed, so a service may still be serving an old certificate."
        remedy = f"Run the reload hook again. Once that works, it removes {FAILED_RELOAD}."
        yield failure("reload", problem, remedy)


def _print_summary(
    jobs: list[Job], unchecked: list[Job], general: list[Finding], *, quiet: bool
) -> None:
    """Print a line for each healthy certificate, and then each cause with all that it affects."""
    checklist = Checklist()
    if not quiet:
        for job in jobs:
            if job.certificate and worst(job.findings) == "ok":
                expires, due = day(job.certificate.expires), day(job.certificate.due)
                checklist.line("ok", f"{_label(job)}: expires {expires}, renewal due {due}")
        _print_unchecked(checklist, unchecked)
    causes: dict[tuple[str, str, str], list[tuple[Job, Finding]]] = {}
    for job in jobs:
        for each in job.findings:
            if each.needs_a_person or (each.can_wait and not quiet):
                key = (each.severity, each.step, each.diagnosis.problem)
                causes.setdefault(key, []).append((job, each))
    for finding in general:
        checklist.add(finding)
    for affected in causes.values():
        checklist.add(_merged(affected))
    firsts = [affected[0][1] for affected in causes.values()]
    checklist.total([*general, *firsts], f"{counted(len(jobs), 'certificate')}: ")


def _merged(affected: list[tuple[Job, Finding]]) -> Finding:
    """Return one finding for a cause, with the certificates that it affects and every remedy."""
    jobs = sorted(dict(affected), key=lambda job: job.certificate.expires if job.certificate else 0)
    names = ", ".join(map(_label, jobs[:NAMES_LISTED]))
    if len(jobs) > NAMES_LISTED:
        names += f" and {len(jobs) - NAMES_LISTED} more"
    scope = f"This affects {names}."
    if expiries := [job.certificate.expires for job in jobs if job.certificate]:
        scope += f" {'The first' if len(jobs) > 1 else 'Its'} expiry is on {day(min(expiries))}."
    found = [finding.diagnosis for _, finding in affected]
    diagnosis = Diagnosis(
        f"{found[0].problem} {scope}",
        " ".join(dict.fromkeys(each.remedy for each in found)),
        dict.fromkeys(line for each in found for line in each.records),
        dict.fromkeys(line for each in found for line in each.commands),
    )
    return affected[0][1]._replace(diagnosis=diagnosis)


def _print_every_step(jobs: list[Job], unchecked: list[Job], general: list[Finding]) -> None:
    checklist = Checklist()
    for finding in general:
        checklist.add(finding)
    _print_unchecked(checklist, unchecked)
    for job in jobs:
        checklist.heading(printable(f"{job.name} ({job.client}, {job.source})"))
        if job.names:
            checklist.print(f"names: {', '.join(map(show, job.names))}")
        for finding in job.findings:
            checklist.add(finding)
    checklist.total([*general, *(finding for job in jobs for finding in job.findings)])


def _print_unchecked(checklist: Checklist, jobs: list[Job]) -> None:
    for job in jobs:
        reason = f"not checked, since it uses {job.other_authenticator}"
        expiry = f"; expires {day(job.certificate.expires)}" if job.certificate else ""
        checklist.line("-", f"{job.name}: {reason}{expiry}")


def _label(job: Job) -> str:
    return job.source if job.client == "served" else job.name


def _as_json(jobs: list[Job], unchecked: list[Job], general: list[Finding], status: str) -> str:
    findings = [as_json(finding, None) for finding in general]
    for job in jobs:
        findings += [as_json(finding, job.name) for finding in job.findings]
    report = {
        "status": status,
        "certificates": list(map(_summary, jobs)),
        "findings": findings,
        "unchecked": [job.name for job in unchecked],
    }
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


def _metrics(jobs: list[Job], general: list[Finding], status: str) -> Iterator[str]:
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
    yield gauge("status_ok", "1 unless there is a failure.", [({}, status != "failure")])
    yield gauge("status_timestamp_seconds", "When this was written.", [({}, time.time())])
    yield gauge("findings", "What is not ok, by step and severity.", kinds)
    yield gauge("certificate_failures", "Findings that will cost it its freshness.", failures)
    yield gauge("certificate_warnings", "Other findings that need a person.", warnings)
    yield gauge("certificate_expiry_timestamp_seconds", "When it expires.", expiries)
    yield gauge("certificate_due_timestamp_seconds", "When its renewal is due.", due_times)


def _kinds(labels: dict[str, str], findings: list[Finding]) -> list[Sample]:
    counts = Counter((each.step, each.severity) for each in findings if each.status != "ok")
    return [
        ({**labels, "step": step, "severity": severity}, count)
        for (step, severity), count in counts.items()
    ]
