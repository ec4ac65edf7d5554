"""One certificate that is meant to be kept fresh."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Callable

from dns.name import Name

from ..certificate import Certificate
from ..freens.diagnosis.findings import Finding, failure
from ..freens.errors import FreensError


@dataclass(eq=False)
class WatchedCertificate:
    """A certificate that `status` looks at, with what it has found."""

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

    @contextmanager
    def checking(self, remedy: str = "") -> Iterator[None]:
        """End the block at its first error, and keep that as a failure, with `remedy` if given."""
        try:
            yield
        except FreensError as error:
            found = error.diagnosis
            self.findings.append(failure("renewal", found.problem, remedy or found.remedy))
        except OSError as error:
            problem = f"Cannot read {error.filename}: {error.strerror}."
            remedy = "Check the path, and run this as the user that renews."
            self.findings.append(failure("renewal", problem, remedy))
