"""How `check` prints its findings: for a person, or as JSON."""

from __future__ import annotations

import json
import os
import shutil
import sys
import textwrap
from typing import Any, Literal

from ..command import say
from ..freens.errors import Diagnosis, counted, printable

Status = Literal["ok", "warning", "failure"]

COLOURS = {"ok": 32, "warning": 33, "failure": 31}
INDENT = " " * 20


class Checklist:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._live = not as_json and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._colour = self._live and not os.environ.get("NO_COLOR")
        self._width = max(shutil.get_terminal_size().columns, 60) - 1
        self._name: str | None = None
        self._findings: list[dict[str, Any]] = []

    def section(self, name: str | None) -> None:
        """Start the findings about one name, or about all of them."""
        self._name = name
        self._print("" if name is None else f"\n{name}")

    def add(self, status: Status, step: str, finding: Diagnosis | str, **figures: object) -> None:
        if isinstance(finding, str):
            finding = Diagnosis(printable(finding))
        self._findings.append(
            {
                "name": self._name,
                "step": step,
                "status": status,
                "message": finding.problem,
                "fix": finding.remedy,
                "records": finding.records,
                **figures,
            }
        )
        first, *rest = textwrap.wrap(
            f"{finding.problem} {finding.remedy}",
            self._width - len(INDENT),
            break_long_words=False,
            break_on_hyphens=False,
        )
        mark = f"\033[{COLOURS[status]}m{status:8}\033[0m" if self._colour else f"{status:8}"
        # Records are never wrapped, so that they can be pasted.
        lines = [INDENT + line for line in rest] + [f"  {record}" for record in finding.records]
        self._print("\n".join([f"{mark}{step:12}{first}", *lines]))

    def progress(self, line: str) -> None:
        """On a terminal, show a line that the next one replaces."""
        if self._live:
            say(f"\r\033[K{printable(line)[: self._width]}", end="")

    def finish(self) -> int:
        statuses = [finding["status"] for finding in self._findings]
        failures, warnings = statuses.count("failure"), statuses.count("warning")
        if self._as_json:
            status = "failure" if failures else "warning" if warnings else "ok"
            say(json.dumps({"status": status, "findings": self._findings}, indent=2))
        self._print(f"\n{counted(failures, 'failure')}, {counted(warnings, 'warning')}")
        return 1 if failures else 0

    def _print(self, text: str) -> None:
        self.progress("")
        if not self._as_json:
            say(text)
