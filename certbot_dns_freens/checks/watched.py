"""One certificate that is meant to be kept fresh."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

from dns.name import Name

from ..certificate import Certificate, read_any_certificate
from ..freens.diagnosis.findings import Finding, failure
from ..freens.errors import RUN_AS_ROOT, Diagnosis, FreensError, NotPermitted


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
    is_claimed: bool = True  # by a renewal file or a settings file
    findings: list[Finding] = field(default_factory=list)

    @property
    def uses_freens(self) -> bool:
        return self.is_claimed and not self.other_authenticator

    @contextmanager
    def checking(self, remedy: str = "") -> Iterator[None]:
        """End the block at its first error, and keep that as a failure, with `remedy` if given."""
        try:
            yield
        except FreensError as error:
            found = error.diagnosis
            if remedy and not isinstance(error, NotPermitted):
                found = Diagnosis(found.problem, remedy)
            self.findings.append(Finding("failure", "renewal", found))
        except OSError as error:
            problem = f"Cannot read {error.filename}: {error.strerror}."
            remedy = RUN_AS_ROOT if isinstance(error, PermissionError) else "Check the path."
            self.findings.append(failure("renewal", problem, remedy))


def unclaimed_certificate(
    client: str, name: str, path: Path, explain: Callable[[Certificate], Diagnosis]
) -> WatchedCertificate | None:
    """Watch a file that nothing is known to renew. Return None if it is no site's certificate.

    Something of the owner's may renew it, so it is silent until it is overdue. Once it has
    expired, it is taken for retired.
    """
    try:
        certificate = read_any_certificate(path)
    except FreensError:
        return None
    if not (certificate.names or certificate.addresses):
        return None
    watched = WatchedCertificate(client, name, str(path), certificate=certificate, is_claimed=False)
    if certificate.overdue <= time.time() < certificate.expires:
        watched.findings.append(Finding("warning", "expiry", explain(certificate)))
    return watched
