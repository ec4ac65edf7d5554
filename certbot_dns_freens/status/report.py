"""Read all certificates, check them, and collect the results in a `Report`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..freens.diagnosis.findings import Finding, worst
from ..freens.names import Endpoint
from .description import CertificateDescription, HostFinding
from .discovery import (
    check_anything_to_monitor,
    check_reload,
    default_locations,
    read_stored_certificates,
)
from .endpoints import read_endpoints
from .local_ports import NOT_SERVED, check_local_ports
from .renewal_checks import check_renewals
from .status_ini import StatusIni, read_status_ini


class Result(NamedTuple):
    """One certificate, with everything that the `status` command has found about it."""

    description: CertificateDescription
    findings: list[Finding]
    ports: frozenset[int]  # the ports of this host on which the certificate was seen
    may_be_obsolete: bool  # the findings suggest that the certificate is no longer needed

    @property
    def delete_commands(self) -> tuple[str, ...]:
        """Return shell commands that delete the certificate, if it seems to be no longer needed.

        Return no commands if a TLS server on this machine still uses the certificate.
        """
        return self.description.delete_commands if self.may_be_obsolete and not self.ports else ()

    @property
    def has_own_alert(self) -> bool:
        """Return True if this certificate has a problem of its own, such as a damaged file.

        A problem that is shared by several certificates, such as a bad API key, does not count.

        The report suggests excluding a certificate from future checks only if the result is True.
        """
        # If there is also a general failure, such as a rejected API key, return False. The user
        # should fix that failure first.
        alerts = [each for each in self.findings if each.needs_attention]
        shared = [each for each in alerts if isinstance(each, HostFinding) or each.is_transient]
        return len(shared) < len(alerts) and worst(shared) != "failure"


class Report(NamedTuple):
    """The results of one run of the `status` command."""

    checked: list[Result]
    unchecked: list[Result]  # certificates that do not use FreeNS and have no problem
    ignored: list[CertificateDescription]
    general: list[Finding]  # findings that belong to no certificate
    uses_status_ini: bool

    @property
    def findings(self) -> list[Finding]:
        return self.general + [each for result in self.checked for each in result.findings]


def build_report(
    certbot_dir: Path | None,
    lego_configs: list[Path],
    endpoints: list[Endpoint],
    credentials: str | None,
    other_ca: str | None,
) -> Report:
    """Check the certificates, and return the results.

    If `certbot_dir`, `lego_configs` and `endpoints` are all empty, search the default locations and
    read status.ini. If any of the three is given, check only what is given.

    `credentials` and `other_ca` are the values of the --credentials and --ca options.
    """
    lego_directories: list[Path] = []
    ini = StatusIni()
    uses_defaults = not (certbot_dir or lego_configs or endpoints)
    if uses_defaults:
        certbot_dir, lego_configs, lego_directories = default_locations()
        ini = read_status_ini()
    stored = read_stored_certificates(certbot_dir, lego_configs, lego_directories, credentials)
    served = read_endpoints(endpoints + ini.served)
    ignored = ini.find_ignored(stored + served)
    results = _check_stored(stored, {each.source for each in ignored}, other_ca)
    results += [
        Result(each, list(each.findings), frozenset(), may_be_obsolete=False)
        for each in served
        if each not in ignored
    ]

    general = ini.findings
    if not ignored:  # Ignoring the last certificate must not raise a new alert.
        general += check_anything_to_monitor(stored + served)
    if stored or not endpoints:
        general += check_reload()
    unchecked = [each for each in results if _is_healthy_without_freens(each)]
    checked = [each for each in results if not _is_healthy_without_freens(each)]
    return Report(checked, unchecked, ignored, general, uses_status_ini=uses_defaults)


def _check_stored(
    stored: Sequence[CertificateDescription], ignored_sources: set[str], other_ca: str | None
) -> list[Result]:
    wanted = [each for each in stored if each.source not in ignored_sources]
    renewals = check_renewals(wanted, other_ca)
    # Ignored certificates are included, so that they are recognized if a port serves them.
    local = check_local_ports(stored, renewals.wildcard_hosts)
    results = []
    for each in wanted:
        ports, port_findings = local.get(each.source, NOT_SERVED)
        findings = [*each.findings, *renewals.findings[each.source], *port_findings]
        is_overdue = any(one.step == "expiry" and one.needs_attention for one in findings)
        may_be_obsolete = each.may_be_obsolete or (is_overdue and not each.uses_freens)
        may_be_obsolete |= each.source in renewals.abandoned
        results.append(Result(each, findings, ports, may_be_obsolete))
    return results


def _is_healthy_without_freens(result: Result) -> bool:
    return not result.description.uses_freens and worst(result.findings) == "ok"
