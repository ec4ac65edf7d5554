"""The `freens-acme check` command, which tests the dns-01 set-up without contacting a CA."""

from __future__ import annotations

import json
from argparse import Namespace

from .. import console
from ..checks.runner import run_checks
from ..freens.diagnosis.findings import Finding, worst
from ..freens.errors import Diagnosis
from .output import Checklist, as_json


def run(args: Namespace) -> int:
    console.hide_warnings()
    checklist = Checklist(silent=args.json)
    found: list[tuple[str | None, Finding]] = []
    first_seen: dict[tuple[str, str], tuple[str | None, Finding]] = {}
    domains = [name for names in args.names for name in names]
    steps = run_checks(
        args.credentials, domains, args.ca, checklist.progress, with_probe=not args.no_probe
    )
    try:
        for name, finding in steps:
            if found and name != found[-1][0]:
                checklist.print(f"\n{name}" if name else "")
            found.append((name, finding))
            key = (finding.step, str(finding.diagnosis))
            earlier_domain, _ = first_seen.setdefault(key, (name, finding))
            if earlier_domain != name and finding.status != "ok":
                problem = f"This domain has the same problem as {earlier_domain} above."
                finding = finding._replace(diagnosis=Diagnosis(problem))
            checklist.add(finding)
    finally:
        checklist.progress("")
    findings = [finding for _, finding in found]
    checklist.total([finding for _, finding in first_seen.values()])
    if args.json:
        listed = [as_json(finding, name) for name, finding in found]
        console.report(json.dumps({"status": worst(findings), "findings": listed}, indent=2))
    return 1 if worst(findings) == "failure" else 0
