"""`freens-acme status`: will the sites have fresh certificates?"""

from __future__ import annotations

import json
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import console
from ..checks.assess import assess
from ..checks.host import judge_host, stored_certificates, usual_places
from ..checks.served import OwnPorts, served_certificates
from ..checks.watched import WatchedCertificate
from ..freens.diagnosis.findings import Finding, worst
from ..freens.errors import Diagnosis, counted, printable
from ..freens.names import show
from ..times import day, timestamp
from .output import Checklist, Sample, as_json, gauge

NAMES_LISTED = 20


def run(args: Namespace) -> int:
    console.hide_warnings()
    directory, confs = args.certbot_dir, args.lego_conf
    lego_folders: list[Path] = []
    if not (directory or confs or args.served):
        directory, confs, lego_folders = usual_places()
    stored = stored_certificates(directory, confs, lego_folders, args.credentials)
    assess(stored, args.ca)
    OwnPorts(stored).inspect()
    endpoints = served_certificates(args.served)
    unchecked = [each for each in stored if _is_healthy_elsewhere(each)]
    watchlist = [each for each in stored if not _is_healthy_elsewhere(each)] + endpoints
    general = list(judge_host(stored + endpoints, has_certificates=bool(stored) or not endpoints))

    everything = general + [finding for watched in watchlist for finding in watched.findings]
    status = worst(everything)
    if args.prometheus:
        console.report("\n".join(_metrics(watchlist, general, status)))
    elif args.quiet and not any(finding.needs_a_person for finding in everything):
        pass
    elif args.json:
        console.report(_as_json(watchlist, unchecked, general, status))
    elif args.all and not args.quiet:
        _print_every_step(watchlist, unchecked, general)
    else:
        _print_summary(watchlist, unchecked, general, quiet=args.quiet)
    return 1 if status == "failure" else 0


def _is_healthy_elsewhere(watched: WatchedCertificate) -> bool:
    return not watched.uses_freens and worst(watched.findings) == "ok"


def _print_summary(
    watchlist: list[WatchedCertificate],
    unchecked: list[WatchedCertificate],
    general: list[Finding],
    *,
    quiet: bool,
) -> None:
    """Print a line for each healthy certificate, and then each cause with all that it affects."""
    checklist = Checklist()
    if not quiet:
        for watched in watchlist:
            if watched.certificate and worst(watched.findings) == "ok":
                expires, due = day(watched.certificate.expires), day(watched.certificate.due)
                checklist.line("ok", f"{_label(watched)}: expires {expires}, renewal due {due}")
        _print_unchecked(checklist, unchecked)
    causes: dict[tuple[str, str, str], list[tuple[WatchedCertificate, Finding]]] = {}
    for watched in watchlist:
        for each in watched.findings:
            if each.needs_a_person or (each.can_wait and not quiet):
                key = (each.severity, each.step, each.diagnosis.problem)
                causes.setdefault(key, []).append((watched, each))
    for finding in general:
        checklist.add(finding)
    for affected in causes.values():
        checklist.add(_merged([finding for _, finding in affected]))
        checklist.explain(_scope(affected))
    firsts = [affected[0][1] for affected in causes.values()]
    count = counted(len(watchlist) + len(unchecked), "certificate")
    checklist.total([*general, *firsts], f"{count}: ")


def _merged(findings: list[Finding]) -> Finding:
    """Return one finding for a cause, with every remedy."""
    found = [finding.diagnosis for finding in findings]
    diagnosis = Diagnosis(
        found[0].problem,
        " ".join(dict.fromkeys(each.remedy for each in found)),
        dict.fromkeys(line for each in found for line in each.records),
        dict.fromkeys(line for each in found for line in each.commands),
    )
    return findings[0]._replace(diagnosis=diagnosis)


def _scope(affected: list[tuple[WatchedCertificate, Finding]]) -> str:
    """Name the certificates that one cause affects, the first to expire first."""
    watchlist = sorted(dict(affected), key=_expiry)
    names = ", ".join(map(_label, watchlist[:NAMES_LISTED]))
    if len(watchlist) > NAMES_LISTED:
        names += f" and {len(watchlist) - NAMES_LISTED} more"
    scope = f"This affects {names}."
    expiries = [day(_expiry(each)) for each in watchlist if each.certificate]
    if expiries and expiries[0] not in affected[0][1].diagnosis.problem:
        scope += f" {'The first' if len(watchlist) > 1 else 'Its'} expiry is on {expiries[0]}."
    return scope


def _expiry(watched: WatchedCertificate) -> float:
    return watched.certificate.expires if watched.certificate else 0


def _print_every_step(
    watchlist: list[WatchedCertificate], unchecked: list[WatchedCertificate], general: list[Finding]
) -> None:
    checklist = Checklist()
    for finding in general:
        checklist.add(finding)
    _print_unchecked(checklist, unchecked)
    for watched in watchlist:
        checklist.heading(printable(f"{watched.name} ({watched.client}, {watched.source})"))
        if watched.names:
            checklist.print(f"names: {', '.join(map(show, watched.names))}")
        for finding in watched.findings:
            checklist.add(finding)
    checklist.total([*general, *(finding for watched in watchlist for finding in watched.findings)])


def _print_unchecked(checklist: Checklist, watchlist: list[WatchedCertificate]) -> None:
    for watched in watchlist:
        reason = f"not checked, since it uses {watched.other_authenticator}"
        if not watched.is_claimed:
            reason = f"nothing is known to renew {watched.source}"
        expiry = f"; expires {day(watched.certificate.expires)}" if watched.certificate else ""
        checklist.line("-", f"{watched.name}: {reason}{expiry}")


def _label(watched: WatchedCertificate) -> str:
    return watched.source if watched.client == "served" else watched.name


def _as_json(
    watchlist: list[WatchedCertificate],
    unchecked: list[WatchedCertificate],
    general: list[Finding],
    status: str,
) -> str:
    findings = [as_json(finding, None) for finding in general]
    for watched in watchlist:
        findings += [as_json(finding, watched.name) for finding in watched.findings]
    report = {
        "status": status,
        "certificates": list(map(_summary, watchlist)),
        "findings": findings,
        "unchecked": [watched.name for watched in unchecked],
    }
    return json.dumps(report, indent=2)


def _summary(watched: WatchedCertificate) -> dict[str, Any]:
    certificate = watched.certificate
    return {
        "name": watched.name,
        "client": watched.client,
        "source": watched.source,
        "status": worst(watched.findings),
        "names": list(map(show, watched.names)),
        "expires": timestamp(certificate.expires) if certificate else None,
        "renewal_due": timestamp(certificate.due) if certificate else None,
    }


def _metrics(
    watchlist: list[WatchedCertificate], general: list[Finding], status: str
) -> Iterator[str]:
    failures: list[Sample] = []
    warnings: list[Sample] = []
    expiries: list[Sample] = []
    due_times: list[Sample] = []
    kinds = _kinds({}, general)
    for watched in watchlist:
        labels = {"client": watched.client, "certificate": watched.name, "source": watched.source}
        severities = Counter(finding.severity for finding in watched.findings)
        failures.append((labels, severities["failure"]))
        warnings.append((labels, severities["warning"]))
        kinds += _kinds(labels, watched.findings)
        if watched.certificate:
            expiries.append((labels, watched.certificate.expires))
            due_times.append((labels, watched.certificate.due))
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
