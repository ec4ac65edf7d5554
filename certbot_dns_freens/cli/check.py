"""`freens-acme check`: rehearse issuance a step at a time, with no CA involved."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator

from .. import command
from ..freens import FreensError, Solver, load_settings
from ..freens.face import (
    Finding,
    Inspector,
    inspect_files,
    session_of,
    show,
    without_repeats,
    worst,
)
from .checklist import Checklist, as_json


def run(given: Namespace) -> int:
    command.hide_warnings()
    checklist = Checklist(silent=given.json)
    found: list[tuple[str | None, Finding]] = []
    try:
        for name, finding in _rehearse(given, checklist):
            if found and name != found[-1][0]:
                checklist.print(f"\n{name}" if name else "")
            checklist.add(finding)
            found.append((name, finding))
    finally:
        checklist.progress("")
    findings = [finding for _, finding in found]
    checklist.total(findings)
    if given.json:
        listed = [as_json(finding, name) for name, finding in found]
        command.report(json.dumps({"status": worst(findings), "findings": listed}, indent=2))
    return int(worst(findings) == "failure")


def _rehearse(given: Namespace, checklist: Checklist) -> Iterator[tuple[str | None, Finding]]:
    try:
        settings = load_settings(given.credentials)
    except FreensError as error:
        yield None, Finding("failure", "settings", error.diagnosis)
        return
    yield from ((None, finding) for finding in inspect_files(settings))
    with Solver(settings, progress=checklist.progress) as solver, session_of(solver) as session:
        inspector = Inspector(session)
        checklist.progress("Asking the FreeNS API")
        key = inspector.key()
        yield None, key
        if key.status == "failure":
            return
        checklist.progress("Asking the DNS")
        inspections = inspector.domains((name, given.ca) for names in given.names for name in names)
        for (domain, _), findings in zip(inspections, without_repeats(inspections.values())):
            yield from ((show(domain), finding) for finding in findings)
        placements = [each.placement for each in inspections.values() if each.placement]
        if placements and not given.no_probe:
            yield None, inspector.probe(placements)
