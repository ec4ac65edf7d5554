"""How `check` and `status` print their findings: for a person, or as JSON."""

from __future__ import annotations

import os
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from ..command import is_terminal, report, say
from ..freens.face import Finding, counted, printable

COLOURS = {"ok": 32, "warning": 33, "failure": 31}
INDENT = " " * 20


def as_json(finding: Finding, name: str | None) -> dict[str, Any]:
    diagnosis = finding.diagnosis
    return {
        "name": name,
        "step": finding.step,
        "status": finding.status,
        "message": diagnosis.problem,
        "fix": diagnosis.remedy,
        "records": diagnosis.records,
        **({"commands": diagnosis.commands} if diagnosis.commands else {}),
        **({} if finding.seconds is None else {"seconds": finding.seconds}),
    }


class Checklist:
    """Text for a person. A `silent` one prints nothing."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._live = not silent and is_terminal() and os.environ.get("TERM") != "dumb"
        self._colour = self._live and not os.environ.get("NO_COLOR")
        self._width = max(shutil.get_terminal_size().columns, 60) - 1

    def add(self, finding: Finding) -> None:
        status, diagnosis = finding.status, finding.diagnosis
        first, *rest = textwrap.wrap(
            f"{diagnosis.problem} {diagnosis.remedy}",
            self._width - len(INDENT),
            break_long_words=False,
            break_on_hyphens=False,
        )
        mark = f"\033[{COLOURS[status]}m{status:8}\033[0m" if self._colour else f"{status:8}"
        # These are never wrapped, so that they can be pasted.
        pastes = [f"  {line}" for line in diagnosis.commands or diagnosis.records]
        self.print(
            "\n".join([f"{mark}{finding.step:12}{first}", *(INDENT + r for r in rest), *pastes])
        )

    def progress(self, line: str) -> None:
        """On a terminal, show a line that the next one replaces."""
        if self._live:
            say(f"\r\033[K{printable(line)[: self._width]}", end="")

    def total(self, findings: Sequence[Finding]) -> None:
        statuses = [finding.status for finding in findings]
        failures, warnings = (counted(statuses.count(s), s) for s in ("failure", "warning"))
        self.print(f"\n{failures}, {warnings}")

    def print(self, text: str) -> None:
        self.progress("")
        if not self._silent:
            report(text)
