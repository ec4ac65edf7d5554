"""One line of a report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..errors import FOR_THE_RELAYS_OWNER, Diagnosis, FreensError, RetriesExhausted, Unanswered

Status = Literal["ok", "warning", "failure"]
Lines = Iterable[str]


class Finding(NamedTuple):
    status: Status
    step: str
    diagnosis: Diagnosis
    seconds: dict[str, float | None] | None = None  # of a finished probe, by server
    is_transient: bool = False  # something did not answer, which may end with nobody's help
    can_wait: bool = False  # nobody need look yet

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
    """Return a finding that is not ok, and yet calls nobody."""
    return warning(step, problem, remedy, records, commands)._replace(can_wait=True)


def failure(
    step: str, problem: str, remedy: str = "", records: Lines = (), commands: Lines = ()
) -> Finding:
    return Finding("failure", step, Diagnosis(problem, remedy, records, commands))


def from_error(step: str, error: FreensError) -> Finding:
    is_unanswered = isinstance(error, (RetriesExhausted, Unanswered))
    is_transient = is_unanswered and FOR_THE_RELAYS_OWNER not in error.diagnosis.problem
    return Finding("failure", step, error.diagnosis, is_transient=is_transient)


def mark_transient(finding: Finding) -> Finding:
    return finding._replace(is_transient=True)


def worst(findings: Iterable[Finding]) -> Status:
    statuses = {finding.status for finding in findings}
    if "failure" in statuses:
        return "failure"
    if "warning" in statuses:
        return "warning"
    return "ok"
