"""`status.ini`, which gives the daily check what flags cannot, since a schedule has none."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..freens.diagnosis.findings import Finding, from_error, notice
from ..freens.errors import FreensError
from ..freens.names import Endpoint, parse_endpoint
from ..freens.settings import SAVE_AS_UTF8, file_value, parse_lines, read_file
from .description import CertificateDescription

STATUS_INI = Path("/etc/freens/status.ini")
EXAMPLE = "served = example.com, example.com:993"


@dataclass
class StatusIni:
    """What the file asks for, and its mistakes. Lines with one name add up."""

    served: list[Endpoint] = field(default_factory=list)
    ignore: dict[str, str] = field(default_factory=dict)  # each name with its line, for messages
    findings: list[Finding] = field(default_factory=list)

    def find_ignored(
        self, watchlist: Sequence[CertificateDescription]
    ) -> list[CertificateDescription]:
        """Return the certificates that it names, and note each name that matches none."""
        listed = {label for watched in watchlist for label in _labels(watched)}
        names = set()
        for entry, where in self.ignore.items():
            # A folder's name may have a space. Otherwise, spaces part names as commas do.
            for name in [entry] if entry.lower() in listed else entry.split():
                names.add(name.lower())
                if name.lower() not in listed:
                    problem = f"{where}: no certificate is listed as {name}."
                    self.findings.append(notice("settings", problem, "Correct or remove it."))
        return [watched for watched in watchlist if not names.isdisjoint(_labels(watched))]


def read_status_ini() -> StatusIni:
    """Read the file, if there is one. A mistake costs only its own line."""
    ini = StatusIni()
    try:
        text = read_file(STATUS_INI) if os.path.lexists(STATUS_INI) else ""
        if "\0" in text:
            raise FreensError(f"{STATUS_INI} is not UTF-8.", SAVE_AS_UTF8)
    except FreensError as error:
        return StatusIni(findings=[from_error("settings", error)])
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            for name, value, where in parse_lines(line, STATUS_INI, EXAMPLE, number):
                _take(ini, name, file_value(value, where), where)
        except FreensError as error:
            ini.findings.append(from_error("settings", error))
    return ini


def _take(ini: StatusIni, name: str, value: str, where: str) -> None:
    if '"' in value or value.count("'") > 1:
        raise FreensError(f"{where}: the list has stray quotes.", "Leave them out.")
    if name == "ignore":
        ini.ignore |= {entry.strip(): where for entry in value.split(",")}
    elif name == "served":
        try:
            ini.served += [parse_endpoint(each, 443) for each in value.replace(",", " ").split()]
        except (ValueError, FreensError):
            problem = f"{where}: served must be a comma-separated list of host[:port]."
            raise FreensError(problem, f"Write it like `{EXAMPLE}`.") from None
    else:
        raise FreensError(f"{where}: unknown setting name.", "The names are served and ignore.")


def _labels(watched: CertificateDescription) -> tuple[str, str]:
    return watched.name.lower(), watched.source.lower()
