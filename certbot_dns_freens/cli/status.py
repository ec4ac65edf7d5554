"""`freens-acme status`: will this host's certificates renew?"""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

from .. import command
from ..freens.diagnosis.findings import Finding, failure, worst
from ..freens.errors import printable
from ..freens.names import show
from ..renewal.certbot_files import USUAL_DIRECTORY, certbot_jobs
from ..renewal.certificate import Certificate
from ..renewal.job import Job
from ..renewal.lego_conf import USUAL_FILE, lego_job
from ..renewal.outlook import assess, moment
from .checklist import Checklist, as_json

FAILED_RELOAD = Path("/var/lib/freens/reload-failed")  # left by packaging/reload


def run(given: Namespace) -> int:
    command.hide_warnings()
    directory, confs = given.certbot_dir, given.lego_conf
    general = []
    if not (directory or confs):
        # With no way in, the folder may still be there: that is for `certbot_jobs` to report.
        locked = USUAL_DIRECTORY.exists() and not os.access(USUAL_DIRECTORY, os.X_OK)
        directory = USUAL_DIRECTORY if locked or (USUAL_DIRECTORY / "renewal").exists() else None
        confs = sorted(USUAL_FILE.parent.glob("lego*.conf"))
    jobs = [*(certbot_jobs(directory) if directory else []), *map(lego_job, dict.fromkeys(confs))]
    if given.credentials:
        for job in jobs:
            if not (job.credentials or "FREENS_CREDENTIALS" in job.environ):
                job.credentials = given.credentials
    assess(jobs, given.ca)
    if not jobs:
        problem = "Found no certificate that renews through FreeNS, so nothing is being watched."
        general.append(
            failure("search", problem, "Name a place with --certbot-dir or --lego-conf.")
        )
    if os.path.exists(FAILED_RELOAD):
        problem = "The last reload failed, so a service may still be serving an old certificate."
        remedy = f"Run the reload hook again. Once that works, it removes {FAILED_RELOAD}."
        general.append(failure("reload", problem, remedy))

    everything = [*general, *(finding for job in jobs for finding in job.findings)]
    status = worst(everything)
    if given.prometheus:
        command.report(_metrics(jobs, status))
    elif given.quiet and status == "ok":
        pass
    elif given.json:
        findings = [as_json(finding, None) for finding in general]
        findings += [as_json(finding, job.name) for job in jobs for finding in job.findings]
        certificates = list(map(_summary, jobs))
        whole = {"status": status, "certificates": certificates, "findings": findings}
        command.report(json.dumps(whole, indent=2))
    else:
        _print(jobs, general, quiet=given.quiet).total(everything)
    return int(status == "failure")


def _print(jobs: Sequence[Job], general: Sequence[Finding], *, quiet: bool) -> Checklist:
    checklist = Checklist()
    for finding in general:
        checklist.add(finding)
    gap = "\n" if general else ""
    for job in jobs:
        if shown := [finding for finding in job.findings if not quiet or finding.status != "ok"]:
            checklist.print(gap + printable(f"{job.name} ({job.client}, {job.source})"))
            if job.names:
                checklist.print(f"names: {', '.join(map(show, job.names))}")
            for finding in shown:
                checklist.add(finding)
            gap = "\n"
    return checklist


def _summary(job: Job) -> dict[str, Any]:
    certificate = job.certificate
    return {
        "name": job.name,
        "client": job.client,
        "source": job.source,
        "status": worst(job.findings),
        "names": list(map(show, job.names)),
        "expires": certificate and moment(certificate.expires),
        "renewal_due": certificate and moment(certificate.due),
    }


def _metrics(jobs: Sequence[Job], status: str) -> str:
    lines = []

    def gauge(name: str, meaning: str, samples: dict[str, float]) -> None:
        lines.extend([f"# HELP freens_{name} {meaning}", f"# TYPE freens_{name} gauge"])
        lines.extend(f"freens_{name}{labels} {value:.0f}" for labels, value in samples.items())

    def labels(job: Job) -> str:
        pairs = {"client": job.client, "certificate": job.name, "source": job.source}
        # Printable text is escaped in a label just as it is in JSON.
        quoted = (f"{k}={json.dumps(printable(v), ensure_ascii=False)}" for k, v in pairs.items())
        return f"{{{','.join(quoted)}}}"

    def dates(pick: Callable[[Certificate], float]) -> dict[str, float]:
        return {labels(job): pick(job.certificate) for job in jobs if job.certificate}

    def counts(wanted: str) -> dict[str, float]:
        return {labels(job): sum(f.status == wanted for f in job.findings) for job in jobs}

    gauge("status_ok", "1 unless there is a failure.", {"": status != "failure"})
    gauge("status_timestamp_seconds", "When this was written.", {"": time.time()})
    gauge("certificate_failures", "Findings that would stop its renewal.", counts("failure"))
    gauge("certificate_warnings", "Other findings that need a person.", counts("warning"))
    gauge("certificate_expiry_timestamp_seconds", "When it expires.", dates(lambda c: c.expires))
    gauge("certificate_due_timestamp_seconds", "When its renewal is due.", dates(lambda c: c.due))
    return "\n".join(lines)
