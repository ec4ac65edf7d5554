"""One certificate that is meant to be kept fresh."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

from dns.name import Name

from ..certificate import Certificate, read_any_certificate
from ..files import real_path
from ..freens.diagnosis.findings import Finding, failure, warning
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
    is_managed: bool = True  # by a renewal file or a settings file
    # For one that is not claimed. It takes the words for its age, such as "is overdue".
    explain_lapse: Callable[[str], Diagnosis] = Diagnosis
    retiring_commands: Callable[[], list[str]] = list
    may_retire: bool = False  # what was found suggests that it is no longer needed
    is_served: bool = False  # on this host's own ports
    findings: list[Finding] = field(default_factory=list)

    @property
    def uses_freens(self) -> bool:
        return self.is_managed and not self.other_authenticator

    @property
    def offered_retirement(self) -> list[str]:
        """Return the commands that retire it, unless they are not called for or would do harm."""
        return self.retiring_commands() if self.may_retire and not self.is_served else []

    def warn_of_staging(self, remedy: str, commands: Iterable[str]) -> None:
        problem = "Its CA is a staging one, whose certificates no browser trusts."
        self.findings.append(warning("trust", problem, remedy, commands=commands))
        self.may_retire = True

    @contextmanager
    def checking(
        self, remedy: str = "", commands: Iterable[str] = (), *, may_retire: bool = False
    ) -> Iterator[None]:
        """End the block at its first error, and keep that as a failure, with `remedy` if given."""
        try:
            yield
        except FreensError as error:
            found = error.diagnosis
            if remedy and not isinstance(error, NotPermitted):
                found = Diagnosis(found.problem, remedy, commands=commands)
                self.may_retire |= may_retire
            self.findings.append(Finding("failure", "renewal", found))
        except OSError as error:
            problem = f"Cannot read {error.filename}: {error.strerror}."
            remedy = RUN_AS_ROOT if isinstance(error, PermissionError) else "Check the path."
            self.findings.append(failure("renewal", problem, remedy))


def unclaimed_certificates(
    client: str, names: Mapping[Path, str], claimed: Collection[Path]
) -> Iterator[WatchedCertificate]:
    """Yield each site's certificate among some files, once, unless it is really a claimed one.

    `names` has the name to list each file by, and `claimed` has real paths.
    """
    seen = set(claimed)
    for path in sorted(names, key=_is_alias):
        real = real_path(path)
        if real in seen:
            continue
        seen.add(real)
        try:
            certificate = read_any_certificate(path)
        except FreensError:
            continue
        if certificate.names or certificate.addresses:
            yield WatchedCertificate(
                client, names[path], str(path), certificate=certificate, is_managed=False
            )


def _is_alias(path: Path) -> tuple[bool, bool]:
    return os.path.islink(path.parent), os.path.islink(path)
