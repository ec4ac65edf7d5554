"""Output formats for the results of checks: text, JSON and Prometheus metrics."""

from __future__ import annotations

import json
import os
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..console import is_terminal, report, say
from ..freens.diagnosis.findings import Finding
from ..freens.errors import counted, printable

COLOURS = {"ok": 32, "warning": 33, "failure": 31}
INDENT = " " * 20

Sample = tuple[Mapping[str, str], float]


def as_json(finding: Finding, name: str | None) -> dict[str, Any]:
    diagnosis = finding.diagnosis
    fields: dict[str, Any] = {
        "name": name,
        "step": finding.step,
        "status": finding.status,
        "message": diagnosis.problem,
        "fix": diagnosis.remedy,
        "records": diagnosis.records,
    }
    if finding.can_wait:
        fields["can_wait"] = True
    if diagnosis.commands:
        fields["commands"] = diagnosis.commands
    if finding.seconds is not None:
        fields["seconds"] = finding.seconds
    return fields


class Checklist:
    """Prints the results of checks as aligned text. If `silent` is true, it prints nothing."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._has_printed = False
        self._live = not silent and is_terminal() and os.environ.get("TERM") != "dumb"
        self._colour = self._live and not os.environ.get("NO_COLOR")
        self._width = max(shutil.get_terminal_size().columns, 60) - 1

    def add(self, finding: Finding, heading: str = "") -> None:
        """Print the result of a check, with an optional `heading` line above the explanation."""
        diagnosis = finding.diagnosis
        # The advice starts on a new line, so that it is easy to find in a long message.
        paragraphs = [printable(heading), diagnosis.problem, *diagnosis.remedy_lines]
        first, *rest = [line for paragraph in paragraphs for line in self._wrap(paragraph)]
        lines = [f"{self._mark(finding.status)}{finding.step:12}{first}"]
        lines += [INDENT + line for line in rest]
        self.print("\n".join(lines))
        self.commands(diagnosis.commands or diagnosis.records)

    def commands(self, lines: Iterable[str]) -> None:
        """Print commands or DNS records without wrapping, so that the user can copy them."""
        for line in lines:
            self.print(f"  {printable(line)}")

    def line(self, status: str, text: str) -> None:
        self.print(self._mark(status) + printable(text))

    def heading(self, text: str) -> None:
        self.print(f"\n{text}" if self._has_printed else text)

    def progress(self, line: str) -> None:
        """Show a temporary progress line, which the next output overwrites.

        Do nothing if the output is not a terminal.
        """
        if self._live:
            say(f"\r\033[K{printable(line)[: self._width]}", end="")

    def total(self, findings: Sequence[Finding], lead: str = "") -> None:
        """Print the number of failures and warnings, with `lead` as a prefix."""
        statuses = [finding.status for finding in findings]
        failures = counted(statuses.count("failure"), "failure")
        warnings = counted(statuses.count("warning"), "warning")
        self.heading(f"{lead}{failures}, {warnings}")

    def print(self, text: str) -> None:
        self.progress("")
        if not self._silent:
            report(text)
        self._has_printed = True

    def _wrap(self, text: str) -> list[str]:
        width = self._width - len(INDENT)
        return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)

    def _mark(self, status: str) -> str:
        if self._colour and status in COLOURS:
            return f"\033[{COLOURS[status]}m{status:8}\033[0m"
        return f"{status:8}"


def gauge(name: str, meaning: str, samples: Iterable[Sample]) -> str:
    """Return a Prometheus gauge called `freens_{name}`, in the Prometheus text format.

    `meaning` is the gauge's HELP text.
    """
    lines = [f"# HELP freens_{name} {meaning}", f"# TYPE freens_{name} gauge"]
    for labels, value in samples:
        # For printable characters, Prometheus labels use the same escaping as JSON strings.
        texts = (json.dumps(printable(text), ensure_ascii=False) for text in labels.values())
        pairs = ",".join(f"{label}={text}" for label, text in zip(labels, texts))
        selector = "{" + pairs + "}" if pairs else ""
        lines.append(f"freens_{name}{selector} {value:.0f}")
    return "\n".join(lines)
