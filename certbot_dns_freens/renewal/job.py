"""One certificate that this host is meant to keep renewed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dns.name import Name

from ..freens.diagnosis.findings import Finding
from .certificate import Certificate


@dataclass
class Job:
    client: str
    name: str
    source: str  # the file that describes it
    renew_command: str = ""
    names: tuple[Name, ...] = ()  # what the next renewal will ask for
    certificate: Certificate | None = None
    server: str = ""
    credentials: str | None = None
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)  # what it sets itself
    findings: list[Finding] = field(default_factory=list)
