"""`freens-acme check`: rehearse issuance a step at a time, with no CA involved."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator

from .. import command
from ..checks.caa import LETS_ENCRYPT
from ..checks.domains import Inspector, covered_names, inspect_files
from ..checks.probe import probe
from ..freens.connection import open_account, open_dns
from ..freens.diagnosis.findings import Finding, worst
from ..freens.errors import Diagnosis, FreensError
from ..freens.names import show
from ..freens.settings import load_settings
from .output import Checklist, as_json

ZONE_STEPS = ("zone", "delegation", "server", "dnssec", "leftovers")


def run(args: Namespace) -> int:
    command.hide_warnings()
    checklist = Checklist(silent=args.json)
    found: list[tuple[str | None, Finding]] = []
    first_with: dict[tuple[str, str], tuple[str | None, Finding]] = {}
    try:
        for name, finding in _rehearse(args, checklist):
            if found and name != found[-1][0]:
                checklist.print(f"\n{name}" if name else "")
            found.append((name, finding))
            key = (finding.step, str(finding.diagnosis))
            first_name, _ = first_with.setdefault(key, (name, finding))
            if first_name != name and finding.status != "ok":
                finding = finding._replace(diagnosis=Diagnosis(f"The same as for {first_name}."))
            checklist.add(finding)
    finally:
        checklist.progress("")
    findings = [finding for _, finding in found]
    checklist.total([finding for _, finding in first_with.values()])
    if args.json:
        listed = [as_json(finding, name) for name, finding in found]
        command.report(json.dumps({"status": worst(findings), "findings": listed}, indent=2))
    return 1 if worst(findings) == "failure" else 0


def _rehearse(args: Namespace, checklist: Checklist) -> Iterator[tuple[str | None, Finding]]:
    try:
        settings = load_settings(args.credentials)
    except FreensError as error:
        yield None, Finding("failure", "settings", error.diagnosis)
        return
    for finding in inspect_files(settings):
        yield None, finding
    with open_account(settings, checklist.progress) as account, open_dns(account) as dns:
        inspector = Inspector(account, dns)
        checklist.progress("Asking the FreeNS API")
        key = inspector.key()
        yield None, key
        if key.status == "failure":
            return
        checklist.progress("Asking the DNS")
        domains = [name for names in args.names for name in names]
        inspections = inspector.domains(domains, args.ca)
        covered = covered_names(domains) if args.ca == LETS_ENCRYPT else {}
        said = set()
        for domain, (findings, placement, _) in inspections.items():
            if domain in covered:
                yield show(domain), covered[domain]
            for finding in findings:
                about = placement.zone if placement and finding.step in ZONE_STEPS else domain
                statement = (about, finding.step, str(finding.diagnosis))
                if statement not in said:
                    said.add(statement)
                    yield show(domain), finding
        usable = [each for each in inspections.values() if not each.is_refused]
        placements = [each.placement for each in usable if each.placement]
        if placements and not args.no_probe:
            yield None, probe(account, dns, placements)
