"""Read /etc/freens/status.ini, the configuration file of `freens-acme status`.

A timer or cron job runs the `status` command every day, and the user cannot easily add options to
that job. The user can put two settings in status.ini: extra TLS endpoints to check, and
certificates to ignore. For example:

    served = app.example.com, mail.example.com:993
    ignore = old.example.com
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..freens.diagnosis.findings import Finding, from_error, notice, warning
from ..freens.errors import FreensError
from ..freens.names import Endpoint, parse_endpoint
from ..freens.settings import SAVE_AS_UTF8, file_value, parse_lines, read_file
from .description import CertificateDescription

STATUS_INI = Path("/etc/freens/status.ini")
EXAMPLE = "served = example.com, example.com:993"


@dataclass
class StatusIni:
    """The settings from status.ini.

    `findings` lists the mistakes in the file, for the `status` command to report.
    If a setting appears on several lines, the values of all those lines are combined.
    """

    served: list[Endpoint] = field(default_factory=list)
    # Maps each entry to its file and line number, which messages show.
    ignore: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def find_ignored(
        self, descriptions: Sequence[CertificateDescription]
    ) -> list[CertificateDescription]:
        """Return the certificates that the `ignore` lines of status.ini refer to.

        An `ignore` value can be a certificate's name as shown in the status report, the path of its
        configuration file, or the HOST:PORT of a server.

        Each value must match exactly one certificate. A value that matches none, or several, has no
        effect, and is reported in `self.findings`.
        """
        sources = {each.source for each in descriptions}
        sources_by_label = defaultdict(list)
        for each in descriptions:
            for label in {each.name.lower(), each.source.lower()}:
                sources_by_label[label].append(each.source)
        ignored: set[str] = set()
        for entry, where in self.ignore.items():
            # A name or a path may contain a space. In any other entry, spaces separate names.
            for name in [entry] if entry.lower() in sources_by_label else entry.split():
                matches = [name] if name in sources else sources_by_label.get(name.lower(), [])
                if len(matches) == 1:
                    ignored.update(matches)
                elif matches:
                    self.findings.append(_ambiguous_entry(where, name, matches))
                else:
                    problem = f'{where}: the ignore entry "{name}" matches no certificate.'
                    remedy = "Correct or remove the entry."
                    self.findings.append(notice("settings", problem, remedy))
        return [each for each in descriptions if each.source in ignored]


def ignore_line(source: str) -> str:
    """Return the line for status.ini that makes `status` skip one certificate.

    `source` identifies the certificate. It is either a file path or the HOST:PORT of a server.
    """
    needs_quotes = any(character in source for character in "#;'")
    return f'ignore = "{source}"' if needs_quotes else f"ignore = {source}"


def _ambiguous_entry(where: str, name: str, sources: list[str]) -> Finding:
    problem = (
        f'{where}: the ignore entry "{name}" matches {len(sources)} certificates, so none of them '
        "is ignored."
    )
    remedy = "Replace that entry with the line for the certificate that you want to ignore:"
    return warning("settings", problem, remedy, records=map(ignore_line, sources))


def read_status_ini() -> StatusIni:
    """Read status.ini if it exists. Report an invalid line, but still apply the other lines."""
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
                _apply_setting(ini, name, file_value(value, where), where)
        except FreensError as error:
            ini.findings.append(from_error("settings", error))
    return ini


def _apply_setting(ini: StatusIni, name: str, value: str, where: str) -> None:
    if '"' in value or value.count("'") > 1:
        problem = f"{where}: the value has quotation marks in the wrong place."
        raise FreensError(problem, f"Write the value without quotation marks, like `{EXAMPLE}`.")
    if name == "ignore":
        ini.ignore |= {entry.strip(): where for entry in value.split(",")}
    elif name == "served":
        try:
            ini.served += [parse_endpoint(each, 443) for each in value.replace(",", " ").split()]
        except (ValueError, FreensError):
            problem = (
                f"{where}: the value of `served` must be a comma-separated list of host[:port]."
            )
            raise FreensError(problem, f"Write the line like `{EXAMPLE}`.") from None
    else:
        raise FreensError(
            f"{where}: unknown setting name.", "This file supports only `served` and `ignore`."
        )
