"""One line of a report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..errors import Diagnosis

Status = Literal["ok", "warning", "failure"]


class Finding(NamedTuple):
    status: Status
    step: str
    diagnosis: Diagnosis
    seconds: dict[str, float | None] | None = None  # of a finished probe, by server


def ok(step: str, text: str) -> Finding:
    return Finding("ok", step, Diagnosis(text))


def warning(step: str, problem: str, remedy: str = "", records: Iterable[str] = ()) -> Finding:
    return Finding("warning", step, Diagnosis(problem, remedy, records))


def failure(step: str, problem: str, remedy: str = "", records: Iterable[str] = ()) -> Finding:
    return Finding("failure", step, Diagnosis(problem, remedy, records))


def worst(findings: Iterable[Finding]) -> Status:
    statuses = {finding.status for finding in findings}
    if "failure" in statuses:
        return "failure"
    if "warning" in statuses:
        return "warning"
    return "ok"
