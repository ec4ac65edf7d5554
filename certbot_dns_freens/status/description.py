"""Data classes that describe a certificate and its renewal settings for the `status` command."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dns.name import Name

from ..certificate import Certificate
from ..freens.diagnosis.findings import Finding
from ..freens.errors import Diagnosis


class HostFinding(Finding):
    """A problem that affects several certificates, such as a bad API key or an error in cli.ini.

    The `status` report does not suggest the `ignore` setting for such a problem. Ignoring one
    certificate would not help, because the others would still raise the same alert.
    """


def host_finding(finding: Finding) -> HostFinding:
    return HostFinding(*finding)


@dataclass(frozen=True)
class RenewalSettings:
    """The CA, ACME account and FreeNS credentials for a certificate's next renewal."""

    server: str = ""  # the ACME directory URL, or empty if it is unknown
    # The URL of the ACME account. Empty if the client will register a new account, and None if
    # the account is unknown.
    account: str | None = None
    credentials: str | None = None  # the path of the credentials file
    # The environment variables that the certificate's hook or config file sets.
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def has_credentials_file(self) -> bool:
        return bool(self.credentials) or "FREENS_CREDENTIALS" in self.environ


@dataclass(frozen=True, eq=False)
class CertificateDescription:
    """Holds the details of one certificate, as read from its files or from a TLS endpoint.

    Use `source` (a file path or HOST:PORT) as the unique key. `name` is not unique: certbot and
    lego can each have a certificate called app.example.com.
    """

    client: str  # "certbot", "lego", or "served" for a TLS endpoint
    name: str
    source: str  # the path of the file that describes the certificate, or HOST:PORT
    certificate: Certificate | None = None  # None if it is missing or cannot be read
    findings: tuple[Finding, ...] = ()  # problems that were found while reading the certificate

    # The domains that the next renewal through FreeNS will request, or that an endpoint serves.
    names: tuple[Name, ...] = ()
    renewal: RenewalSettings = RenewalSettings()
    renew_command: str = ""
    other_authenticator: str = ""  # set if certbot renews the certificate without FreeNS
    why_unmanaged: Diagnosis | None = None  # set if no known configuration renews the certificate

    # Where to find earlier versions, so that a server that was not reloaded can be recognized.
    previous_serial: str = ""  # from the record that lego-renew keeps
    archive: Path | None = None  # certbot's archive directory

    delete_commands: tuple[str, ...] = ()
    may_be_obsolete: bool = False  # True if the findings suggest that it is no longer needed

    @property
    def is_managed(self) -> bool:
        return self.why_unmanaged is None

    @property
    def uses_freens(self) -> bool:
        return self.is_managed and not self.other_authenticator
