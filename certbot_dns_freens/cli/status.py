"""`freens-acme status`: will the sites have fresh certificates?"""

from __future__ import annotations

import json
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import console
from ..freens.diagnosis.findings import Finding, worst
from ..freens.errors import Diagnosis, counted, printable
from ..freens.names import show
from ..status.description import WatchedCertificate
from ..status.discovery import check_reload, check_search, stored_certificates, usual_places
from ..status.endpoints import served_certificates
from ..status.local_ports import check_local_ports
from ..status.renewal_checks import assess
from ..status.status_ini import STATUS_INI, StatusIni, read_status_ini
from ..times import day, timestamp
from .output import Checklist, Sample, as_json, gauge

NAMES_LISTED = 20


class Report(NamedTuple):
    watchlist: list[WatchedCertificate]
    unchecked: list[WatchedCertificate]  # they do not use FreeNS, and have no finding
    ignored: list[WatchedCertificate]
    general: list[Finding]  # about no single certificate

    @property
    def findings(self) -> list[Finding]:
        return self.general + [each for watched in self.watchlist for each in watched.findings]


def run(args: Namespace) -> int:
    console.hide_warnings()
    report = _inspect(args)
    if args.prometheus:
        console.report("\n".join(_metrics(report)))
    elif args.quiet and not any(finding.needs_attention for finding in report.findings):
        pass
    elif args.json:
        console.report(_as_json(report))
    elif args.all and not args.quiet:
        _print_every_step(report)
    else:
        _print_summary(report, quiet=args.quiet)
    return 1 if worst(report.findings) == "failure" else 0


def _inspect(args: Namespace) -> Report:
    directory, confs = args.certbot_dir, args.lego_conf
    lego_folders: list[Path] = []
    ini = StatusIni()
    if not (directory or confs or args.served):
        directory, confs, lego_folders = usual_places()
        ini = read_status_ini()
    stored = stored_certificates(directory, confs, lego_folders, args.credentials)
    endpoints = served_certificates(args.served + ini.served)
    ignored = ini.find_ignored(stored + endpoints)
    judged = [each for each in stored + endpoints if each not in ignored]
    assess([each for each in judged if each.client != "served"], args.ca)
    check_local_ports(stored)

    general = ini.findings
    if not ignored:  # or the owner's word would only bring on another alarm
        general += check_search(judged)
    if stored or not args.served:
        general += check_reload()
    unchecked = [each for each in judged if _is_healthy_elsewhere(each)]
    watchlist = [each for each in judged if not _is_healthy_elsewhere(each)]
    return Report(watchlist, unchecked, ignored, general)


def _is_healthy_elsewhere(watched: WatchedCertificate) -> bool:
    return not watched.uses_freens and worst(watched.findings) == "ok"


def _print_summary(report: Report, *, quiet: bool) -> None:
    """Print a line for each healthy certificate, and then each cause with all that it affects."""

    def is_shown(finding: Finding) -> bool:
        return finding.needs_attention or (finding.can_wait and not quiet)

    checklist = Checklist()
    if not quiet:
        for watched in report.watchlist:
            if watched.certificate and worst(watched.findings) == "ok":
                expires, due = day(watched.certificate.expires), day(watched.certificate.due)
                checklist.line("ok", f"{_label(watched)}: expires {expires}, renewal due {due}")
        _print_unjudged(checklist, report)
    causes: dict[tuple[str, str, str], list[tuple[WatchedCertificate, Finding]]] = {}
    for watched in report.watchlist:
        for each in filter(is_shown, watched.findings):
            key = (each.severity, each.step, each.diagnosis.problem)
            causes.setdefault(key, []).append((watched, each))
    general = list(filter(is_shown, report.general))
    for finding in general:
        checklist.add(finding)
    for affected in causes.values():
        checklist.add(_merged([finding for _, finding in affected]))
        checklist.explain(_scope(affected))
    _print_ways_out(checklist, report.watchlist)
    firsts = [affected[0][1] for affected in causes.values()]
    count = len(report.watchlist) + len(report.unchecked) + len(report.ignored)
    checklist.total([*general, *firsts], f"{counted(count, 'certificate')}: ")


def _print_ways_out(checklist: Checklist, watchlist: list[WatchedCertificate]) -> None:
    """Say how an alarm ends without being mended. It is apart, so that nobody pastes both ways."""
    for watched in watchlist:
        if commands := watched.offered_retirement:
            checklist.heading(printable(f"Or, if nothing reads {watched.name}, retire it:"))
            checklist.commands(commands)
    if any(each.needs_attention for watched in watchlist for each in watched.findings):
        checklist.heading(f"To have the daily check skip one, add `ignore = NAME` to {STATUS_INI}.")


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


def _print_every_step(report: Report) -> None:
    checklist = Checklist()
    for finding in report.general:
        checklist.add(finding)
    _print_unjudged(checklist, report)
    for watched in report.watchlist:
        checklist.heading(printable(f"{watched.name} ({watched.client}, {watched.source})"))
        if watched.names:
            checklist.print(f"names: {', '.join(map(show, watched.names))}")
        for finding in watched.findings:
            checklist.add(finding)
    _print_ways_out(checklist, report.watchlist)
    checklist.total(report.findings)


def _print_unjudged(checklist: Checklist, report: Report) -> None:
    def line(watched: WatchedCertificate, reason: str) -> None:
        expiry = f"; expires {day(watched.certificate.expires)}" if watched.certificate else ""
        checklist.line("-", f"{_label(watched)}: {reason}{expiry}")

    for watched in report.unchecked:
        if watched.is_managed:
            line(watched, f"not checked, since it uses {watched.other_authenticator}")
        else:
            line(watched, f"nothing is known to renew {watched.source}")
    for watched in report.ignored:
        line(watched, "ignored")


def _label(watched: WatchedCertificate) -> str:
    return watched.source if watched.client == "served" else watched.name


def _as_json(report: Report) -> str:
    findings = [as_json(finding, None) for finding in report.general]
    for watched in report.watchlist:
        findings += [as_json(finding, watched.name) for finding in watched.findings]
    fields = {
        "status": worst(report.findings),
        "certificates": list(map(_summary, report.watchlist)),
        "findings": findings,
        "unchecked": [watched.name for watched in report.unchecked],
        "ignored": [watched.name for watched in report.ignored],
    }
    return json.dumps(fields, indent=2)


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
        "retire": watched.offered_retirement,
    }


def _metrics(report: Report) -> Iterator[str]:
    status = worst(report.findings)
    failures: list[Sample] = []
    warnings: list[Sample] = []
    expiries: list[Sample] = []
    due_times: list[Sample] = []
    kinds = _kinds({}, report.general)
    for watched in report.watchlist:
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
