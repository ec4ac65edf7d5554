"""The `freens-acme status` command, which reports certificates that are at risk of expiring.

This module formats the report as text, JSON or Prometheus metrics. The checks are in `status/`.
"""

from __future__ import annotations

import json
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import console
from ..freens.diagnosis.findings import Finding, worst
from ..freens.errors import Diagnosis, counted, printable
from ..freens.names import show
from ..status.description import CertificateDescription
from ..status.local_ports import describe_ports
from ..status.report import Report, Result, build_report
from ..status.status_ini import STATUS_INI, ignore_line
from ..times import day, timestamp
from .output import Checklist, Sample, as_json, gauge

NAMES_LISTED = 20
NOT_SEEN = (
    "The certificate was not seen on this host's web and mail ports, which is normal if you use "
    "it elsewhere."
)


def run(args: Namespace) -> int:
    console.hide_warnings()
    report = build_report(args.certbot_dir, args.lego_conf, args.served, args.credentials, args.ca)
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


def _print_summary(report: Report, *, quiet: bool) -> None:
    """Print one line for each healthy certificate, and then print the problems.

    If several certificates have the same problem, print that problem only once. If `quiet` is true,
    leave out the healthy certificates and the minor notices.
    """

    def is_shown(finding: Finding) -> bool:
        return finding.needs_attention or (finding.can_wait and not quiet)

    checklist = Checklist()
    if not quiet:
        for result in report.checked:
            certificate = result.description.certificate
            if certificate and not any(each.needs_attention for each in result.findings):
                # A certificate with a notice was not checked completely, so it is not "ok".
                mark = "ok" if worst(result.findings) == "ok" else "-"
                checklist.line(
                    mark,
                    f"{_title(result.description)} expires on {day(certificate.expires)} (renewal "
                    f"is due on {day(certificate.due)}).{_where_seen(result)}",
                )
        _print_unchecked(checklist, report)
    causes: dict[tuple[str, str, str], list[tuple[CertificateDescription, Finding]]] = {}
    for result in report.checked:
        for each in filter(is_shown, result.findings):
            key = (each.severity, each.step, each.diagnosis.problem)
            causes.setdefault(key, []).append((result.description, each))
    general = list(filter(is_shown, report.general))
    for finding in general:
        checklist.add(finding)
    for affected in causes.values():
        merged = _merge_findings([finding for _, finding in affected])
        checklist.add(merged, heading=_describe_affected(affected))
    _print_alternatives(checklist, report)
    firsts = [affected[0][1] for affected in causes.values()]
    count = len(report.checked) + len(report.unchecked) + len(report.ignored)
    checklist.total([*general, *firsts], f"{counted(count, 'certificate')}: ")


def _print_alternatives(checklist: Checklist, report: Report) -> None:
    """Print how to delete a failing certificate, or how to make `status` skip it.

    Call this at the end of the report. If the delete commands were next to the repair commands, a
    user might paste them all, and delete a certificate by accident.
    """
    for result in report.checked:
        name = result.description.name
        if result.delete_commands:
            advice = (
                f'If no program uses the certificate "{name}" any more, you can delete it instead:'
            )
            checklist.heading(printable(advice))
            checklist.commands(result.delete_commands)
        elif result.may_be_obsolete:
            advice = (
                f'If you no longer need the certificate "{name}", remove it from your server\'s '
                "configuration, and then delete it. See docs/monitoring.md#remove-a-site."
            )
            checklist.heading(printable(advice))
    ignorable = [result.description.source for result in report.checked if result.has_own_alert]
    if ignorable and report.uses_status_ini:
        checklist.heading(
            f"To make `status` skip a certificate, add its `ignore` line to {STATUS_INI}:"
        )
        for source in ignorable:  # These lines are indented further than shell commands.
            checklist.print(f"    {printable(ignore_line(source))}")


def _where_seen(result: Result) -> str:
    """Return a sentence that says which local ports serve a certificate.

    An example is " It is served on port 443."

    Return an empty string for a certificate from a server in --served or status.ini, because the
    report already shows that server's host and port.
    """
    if result.description.client == "served":
        return ""
    if result.ports:
        return f" It is served on {describe_ports(result.ports)}."
    return f" {NOT_SEEN}"


def _merge_findings(findings: list[Finding]) -> Finding:
    """Merge findings that have the same problem text into one finding, keeping all the advice."""
    found = [finding.diagnosis for finding in findings]
    diagnosis = Diagnosis(
        found[0].problem,
        " ".join(dict.fromkeys(each.remedy for each in found)),
        dict.fromkeys(line for each in found for line in each.records),
        dict.fromkeys(line for each in found for line in each.commands),
    )
    return findings[0]._replace(diagnosis=diagnosis)


def _describe_affected(affected: list[tuple[CertificateDescription, Finding]]) -> str:
    """Return a heading that lists the certificates that share the same problem.

    An example is `Certificates "shop", "mail" (earliest expiry date 2030-01-31):`. The certificate
    that expires first is listed first.
    """
    descriptions = sorted(dict(affected), key=_expiry)
    names = ", ".join(f'"{_label(each)}"' for each in descriptions[:NAMES_LISTED])
    if len(descriptions) > NAMES_LISTED:
        names += f" and {len(descriptions) - NAMES_LISTED} more"
    heading = f"{_noun_for(descriptions)} {names}"
    finding = affected[0][1]
    expiries = [day(_expiry(each)) for each in descriptions if each.certificate]
    if expiries and expiries[0] not in finding.diagnosis.problem:
        label = "expiry date" if len(descriptions) == 1 else "earliest expiry date"
        # The problem may be about an older version that a server still uses.
        if finding.step == "served" and descriptions[0].client != "served":
            label = f"stored on this host, with {label}"
        heading += f" ({label} {expiries[0]})"
    return f"{heading}:"


def _noun_for(descriptions: list[CertificateDescription]) -> str:
    """Return the words that introduce the affected certificates in a message.

    The words depend on how the certificates are identified:

    - By name: "Certificates", as in `Certificates "shop", "mail"`.
    - By server: "Certificates served at", followed by each HOST:PORT.
    - By config file: "Certificates configured in", followed by each file's name.
    - By directory: "Certificates in certbot's directory", followed by the directory's path.
    """
    noun = "Certificates" if len(descriptions) > 1 else "Certificate"
    if all(each.client == "served" for each in descriptions):
        return f"{noun} served at"
    if all(map(_is_certbot_directory, descriptions)):
        return "Certificates in certbot's directory"
    # If a config file cannot be read, its name is used as the label.
    if all(each.name == Path(each.source).name for each in descriptions):
        return f"{noun} configured in"
    return noun


def _expiry(description: CertificateDescription) -> float:
    return description.certificate.expires if description.certificate else 0


def _print_every_step(report: Report) -> None:
    """Print the result of every check for every certificate, as the --all option requests."""
    checklist = Checklist()
    for finding in report.general:
        checklist.add(finding)
    _print_unchecked(checklist, report)
    for result in report.checked:
        description = result.description
        title = f"{description.name} ({description.client}, {description.source})"
        checklist.heading(printable(title))
        if description.names:
            checklist.print(f"names: {', '.join(map(show, description.names))}")
        for finding in result.findings:
            checklist.add(finding)
        if description.certificate and description.client != "served" and not result.ports:
            checklist.line("-", f"{'served':12}{NOT_SEEN}")
    _print_alternatives(checklist, report)
    checklist.total(report.findings)


def _print_unchecked(checklist: Checklist, report: Report) -> None:
    """Print one line for each certificate that the `status` command has skipped.

    A certificate is skipped if it does not renew through FreeNS, or if the user has listed it under
    `ignore` in status.ini.
    """

    def line(description: CertificateDescription, reason: str, ending: str = "") -> None:
        certificate = description.certificate
        expiry = ""
        if certificate:
            expiry = f" Its expiry date is {day(certificate.expires)}."
        checklist.line("-", f"{_title(description)} {reason}.{expiry}{ending}")

    for result in report.unchecked:
        description = result.description
        if description.is_managed:
            reason = (
                f"is renewed by certbot with the {description.other_authenticator} authenticator "
                "instead of FreeNS, so its renewal was not checked"
            )
        else:
            reason = (
                f"({description.source}) has no known certbot or lego configuration to renew it"
            )
        line(description, reason, _where_seen(result))
    for description in report.ignored:
        line(description, f"is on the ignore list in {STATUS_INI.name}, so it was not checked")


def _title(description: CertificateDescription) -> str:
    if description.client == "served":
        return f"The certificate at {description.source}"
    return f'Certificate "{description.name}"'


def _label(description: CertificateDescription) -> str:
    if description.client == "served" or _is_certbot_directory(description):
        return description.source
    return description.name


def _is_certbot_directory(description: CertificateDescription) -> bool:
    """Return True if this report entry is for an unreadable certbot directory.

    Normally, each entry describes one certificate. If /etc/letsencrypt cannot be read, there is a
    single entry for that directory.
    """
    return description.client == "certbot" and description.name == Path(description.source).name


def _as_json(report: Report) -> str:
    findings = [as_json(finding, None) for finding in report.general]
    for result in report.checked:
        findings += [as_json(finding, result.description.name) for finding in result.findings]
    fields = {
        "status": worst(report.findings),
        "certificates": list(map(_summary, report.checked)),
        "findings": findings,
        "unchecked": [result.description.name for result in report.unchecked],
        "ignored": [description.name for description in report.ignored],
    }
    return json.dumps(fields, indent=2)


def _summary(result: Result) -> dict[str, Any]:
    description = result.description
    certificate = description.certificate
    return {
        "name": description.name,
        "client": description.client,
        "source": description.source,
        "status": worst(result.findings),
        "names": list(map(show, description.names)),
        "expires": timestamp(certificate.expires) if certificate else None,
        "renewal_due": timestamp(certificate.due) if certificate else None,
        "retire": result.delete_commands,
    }


def _metrics(report: Report) -> Iterator[str]:
    status = worst(report.findings)
    failures: list[Sample] = []
    warnings: list[Sample] = []
    expiries: list[Sample] = []
    due_times: list[Sample] = []
    kinds = _count_findings({}, report.general)
    for result in report.checked:
        description = result.description
        labels = {
            "client": description.client,
            "certificate": description.name,
            "source": description.source,
        }
        severities = Counter(finding.severity for finding in result.findings)
        failures.append((labels, severities["failure"]))
        warnings.append((labels, severities["warning"]))
        kinds += _count_findings(labels, result.findings)
        if description.certificate:
            expiries.append((labels, description.certificate.expires))
            due_times.append((labels, description.certificate.due))
    yield gauge(
        "status_ok", "1 if the last run found no failure, otherwise 0.", [({}, status != "failure")]
    )
    yield gauge("status_timestamp_seconds", "Unix time of the last run.", [({}, time.time())])
    yield gauge("findings", "Number of problems found, by step and severity.", kinds)
    yield gauge(
        "certificate_failures",
        "Number of checks that currently fail for the certificate.",
        failures,
    )
    yield gauge(
        "certificate_warnings",
        "Number of checks that currently give a warning for the certificate.",
        warnings,
    )
    yield gauge(
        "certificate_expiry_timestamp_seconds",
        "Unix time at which the certificate expires.",
        expiries,
    )
    yield gauge(
        "certificate_due_timestamp_seconds",
        "Unix time from which the certificate is due for renewal.",
        due_times,
    )


def _count_findings(labels: dict[str, str], findings: list[Finding]) -> list[Sample]:
    """Count the problems in `findings`, and return the counts as Prometheus samples.

    There is one sample for each combination of check name and severity, such as "caa" and
    "warning". Checks that passed are not counted.
    """
    counts = Counter((each.step, each.severity) for each in findings if each.status != "ok")
    return [
        ({**labels, "step": step, "severity": severity}, count)
        for (step, severity), count in counts.items()
    ]
