"""The results that `freens-acme check` and `freens-acme status` report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..errors import NEEDS_RELAY_ADMIN, Diagnosis, FreensError, RetriesExhausted, Unanswered

Status = Literal["ok", "warning", "failure"]
Lines = Iterable[str]


class Finding(NamedTuple):
    """The result of one check: its status, the name of the check, and the message for the user."""

    status: Status
    step: str
    diagnosis: Diagnosis
    # For the test record of `check`: how long each name server took to serve the record.
    seconds: dict[str, float | None] | None = None
    # True if a server did not answer, so the problem may go away by itself.
    is_transient: bool = False
    # True if the finding is only a notice, which does not raise an alert.
    can_wait: bool = False

    @property
    def severity(self) -> str:
        return "notice" if self.can_wait else self.status

    @property
    def needs_attention(self) -> bool:
        return self.severity in ("warning", "failure")


def ok(step: str, text: str) -> Finding:
    return Finding("ok", step, Diagnosis(text))


def warning(
    step: str, problem: str, remedy: str = "", records: Lines = (), commands: Lines = ()
) -> Finding:
    return Finding("warning", step, Diagnosis(problem, remedy, records, commands))


def notice(
    step: str, problem: str, remedy: str = "", records: Lines = (), commands: Lines = ()
) -> Finding:
    """Return a notice: a minor problem that does not raise an alert.

    A notice has the status "warning", but `freens-acme status --quiet` does not print it.
    """
    return warning(step, problem, remedy, records, commands)._replace(can_wait=True)


def failure(
    step: str, problem: str, remedy: str = "", records: Lines = (), commands: Lines = ()
) -> Finding:
    return Finding("failure", step, Diagnosis(problem, remedy, records, commands))


def from_error(step: str, error: FreensError) -> Finding:
    """Convert an error to a check result with the status "failure".

    If the error means that a server did not answer, the failure is marked as temporary.
    """
    # A relay answers with HTTP 502 or 503 both for an outage and for a fault in its own set-up. It
    # adds NEEDS_RELAY_ADMIN to the second kind, which will not go away by itself.
    is_unanswered = isinstance(error, (RetriesExhausted, Unanswered))
    is_transient = is_unanswered and NEEDS_RELAY_ADMIN not in error.diagnosis.problem
    return Finding("failure", step, error.diagnosis, is_transient=is_transient)


def mark_transient(finding: Finding) -> Finding:
    return finding._replace(is_transient=True)


def worst(findings: Iterable[Finding]) -> Status:
    """Return the most severe status among the findings, or "ok" if there are no findings."""
    statuses = {finding.status for finding in findings}
    if "failure" in statuses:
        return "failure"
    if "warning" in statuses:
        return "warning"
    return "ok"
