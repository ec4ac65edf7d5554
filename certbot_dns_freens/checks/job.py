"""One certificate that is meant to be kept fresh."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Callable

from dns.name import Name

from ..certificate import Certificate
from ..freens.diagnosis.findings import Finding


@dataclass(eq=False)
class Job:
    client: str
    name: str
    source: str  # the file that describes it, or the endpoint that serves it
    renew_command: str = ""
    names: tuple[Name, ...] = ()  # what the next renewal will ask for
    certificate: Certificate | None = None
    former_serials: Callable[[], Collection[str]] = tuple
    server: str = ""
    account: str | None = None  # its URL. Empty if one will be registered, None if not known
    credentials: str | None = None
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)  # what it sets itself
    other_authenticator: str = ""  # set if it does not renew through FreeNS
    findings: list[Finding] = field(default_factory=list)

    @property
    def uses_freens(self) -> bool:
        return not self.other_authenticator
