"""Helpers that are used for reading both certbot's and lego's files."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..certificate import Certificate, read_any_certificate
from ..files import real_path
from ..freens.diagnosis.findings import Finding, failure, from_error, warning
from ..freens.errors import RUN_AS_ROOT, Diagnosis, FreensError, NotPermitted
from .description import CertificateDescription, host_finding


class FindingCollector:
    """Collects the findings for one certificate while its files are being read."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.may_be_obsolete = False

    def add(self, *findings: Finding) -> None:
        self.findings += findings

    def add_staging_warning(self, remedy: str, commands: Iterable[str]) -> None:
        problem = "The certificate uses a staging (test) CA. Browsers do not trust that CA."
        self.add(warning("trust", problem, remedy, commands=commands))
        self.may_be_obsolete = True

    def attach_to(self, description: CertificateDescription) -> CertificateDescription:
        """Return a copy of `description`, with its `findings` set to the collected findings."""
        findings = tuple(self.findings)
        return replace(description, findings=findings, may_be_obsolete=self.may_be_obsolete)

    @contextmanager
    def catch_errors(
        self,
        remedy: str = "",
        commands: Iterable[str] = (),
        *,
        may_be_obsolete: bool = False,
        is_shared: bool = False,
    ) -> Iterator[None]:
        """Catch an error while a certificate's files are being read, and record it as a failure.

        This context manager catches `FreensError` and `OSError`. The optional arguments change how
        a `FreensError` is reported:

        - `remedy` tells the user how to fix the problem. It is shown instead of the fix that the
          error suggests.
        - `commands` are shell commands to show after `remedy`.
        - `may_be_obsolete` means that the certificate might no longer be needed. The report then
          also explains how to delete it.
        - `is_shared` marks the failure as a problem that affects other certificates too.
        """
        try:
            yield
        except NotPermitted as error:
            # A file that this process is not allowed to read might be intact, so do not advise
            # the user to repair or delete anything.
            self.add(host_finding(from_error("renewal", error)))
        except FreensError as error:
            found = error.diagnosis
            if remedy:
                found = Diagnosis(found.problem, remedy, commands=commands)
                self.may_be_obsolete |= may_be_obsolete
            finding = Finding("failure", "renewal", found)
            self.add(host_finding(finding) if is_shared else finding)
        except OSError as error:
            problem = f"Cannot read {error.filename}: {error.strerror}."
            if isinstance(error, PermissionError):
                self.add(host_finding(failure("renewal", problem, RUN_AS_ROOT)))
            else:
                self.add(failure("renewal", problem, "Check that the path is correct."))


def read_unmanaged(
    paths: Iterable[Path], managed: Collection[Path]
) -> Iterator[tuple[Path, Certificate]]:
    """Read the certificate files in `paths`, and yield (path, certificate) pairs.

    Skip these files:

    - Files in `managed`, which certbot or lego renews. `managed` must hold resolved paths.
    - Files that were already read through a different path, for example through a symlink.
    - Files that do not contain a server certificate.
    """
    seen = set(managed)
    for path in sorted(paths, key=_symlinks_last):
        real = real_path(path)
        if real in seen:
            continue
        seen.add(real)
        try:
            certificate = read_any_certificate(path)
        except FreensError:
            continue
        if certificate.names or certificate.addresses:
            yield path, certificate


def _symlinks_last(path: Path) -> tuple[bool, bool]:
    return os.path.islink(path.parent), os.path.islink(path)
