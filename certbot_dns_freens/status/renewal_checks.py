"""Whether each certificate will renew: its dates, and the read-only part of `check`."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Callable

from ..certificate import DAY, Certificate, is_lets_encrypt_server
from ..checks.caa import LETS_ENCRYPT, CaNames
from ..checks.domains import Inspector, covered_names, inspect_files
from ..freens.api import Account
from ..freens.connection import open_account, open_dns
from ..freens.diagnosis.findings import Finding, failure, from_error, notice, ok
from ..freens.dns_client import DnsClient
from ..freens.errors import FreensError, KeyRejected, MissingKey
from ..freens.http import key_remedy
from ..freens.placement import PARALLEL_NAMES
from ..freens.settings import Settings, load_settings
from ..freens.threads import Memo, results, run_each
from ..times import day
from .ca_directory import fetch_ca_names
from .description import CertificateDescription, RenewalSettings

KEY_VARIABLES = ("FREENS_API_KEY", "FREENS_API_KEY_FILE")
URGENT_BEFORE_DUE = 7 * DAY


def check_renewals(
    descriptions: Sequence[CertificateDescription], other_ca: str | None
) -> dict[str, list[Finding]]:
    """Check each certificate's dates, API key and domains. Return the findings by source.

    Certificates with the same settings share their API calls. `other_ca` is the domain that CAA
    records use for any CA other than Let's Encrypt.
    """
    directories = Memo()

    def names_of_ca(description: CertificateDescription) -> list[str]:
        if _is_from_lets_encrypt(description):
            return [LETS_ENCRYPT]
        if other_ca:
            return [other_ca]
        server = description.renewal.server
        return directories.get(server, lambda: fetch_ca_names(server))

    findings: dict[CertificateDescription, list[Finding]] = {each: [] for each in descriptions}
    groups: dict[Settings, dict[CertificateDescription, Settings]] = {}
    for description in descriptions:
        if description.certificate and description.is_managed:
            findings[description].append(_check_dates(description, description.certificate))
        if not description.names:
            continue
        try:
            settings = _settings(description.renewal)
        except FreensError as error:
            findings[description].append(from_error("settings", error))
            continue
        findings[description] += inspect_files(settings)
        groups.setdefault(settings, {})[description] = settings
    for settings, members in groups.items():
        with open_account(settings) as account, open_dns(account) as dns:
            for description, found in _check_account(account, dns, members, names_of_ca).items():
                findings[description] += found
    return {
        description.source: [_weigh(finding, description.certificate) for finding in found]
        for description, found in findings.items()
    }


def _weigh(finding: Finding, certificate: Certificate | None) -> Finding:
    """Turn a transient fault into a notice, until renewal is near."""
    if not (finding.is_transient and certificate):
        return finding
    if time.time() >= certificate.due - URGENT_BEFORE_DUE:
        return finding
    found = finding.diagnosis
    remedy = f"{found.remedy} This needs nobody until a week before renewal is due."
    return notice(finding.step, found.problem, remedy, found.records, found.commands)


def _check_dates(description: CertificateDescription, certificate: Certificate) -> Finding:
    now = time.time()
    if now < certificate.overdue:
        dates = f"expires {day(certificate.expires)}; renewal is due from {day(certificate.due)}"
        return ok("expiry", dates)
    # No dates or names in the sentences, so that certificates with this one cause are grouped.
    problem = "Renewal is overdue." if now < certificate.expires else "The certificate has expired."
    remedy = "Check that the timer or the cron entry runs, and see why this fails:"
    return failure("expiry", problem, remedy, commands=[description.renew_command])


def _settings(renewal: RenewalSettings) -> Settings:
    """Load the FreeNS settings that a certificate's renewal will use.

    If the certificate's credentials file has an API key, a key in the current environment is not
    used, because it would hide that the certificate's own key was revoked.
    """
    if renewal.has_credentials_file:
        inherited = {name: text for name, text in os.environ.items() if name not in KEY_VARIABLES}
        try:
            return load_settings(renewal.credentials, {**inherited, **renewal.environ})
        except MissingKey:
            pass
    return load_settings(renewal.credentials, {**os.environ, **renewal.environ})


def _check_account(
    account: Account,
    dns: DnsClient,
    members: Mapping[CertificateDescription, Settings],
    names_of_ca: Callable[[CertificateDescription], list[str]],
) -> dict[CertificateDescription, list[Finding]]:
    """Check the API key and the domains of the certificates that use one FreeNS account."""
    try:
        account.zones()
    except KeyRejected as error:
        # Each certificate may have read the same key from a different file.
        return {
            description: [failure("key", error.diagnosis.problem, key_remedy(settings))]
            for description, settings in members.items()
        }
    except FreensError as error:
        return {description: [from_error("key", error)] for description in members}
    inspector = Inspector(account, dns)

    def inspect(description: CertificateDescription) -> list[Finding]:
        ca_names = partial(names_of_ca, description)
        return [inspector.key(), *_inspect_names(inspector, description, ca_names)]

    return results(run_each(account.deadline, inspect, members, PARALLEL_NAMES))


def _is_from_lets_encrypt(description: CertificateDescription) -> bool:
    if description.renewal.server:
        return is_lets_encrypt_server(description.renewal.server)
    # The server is unknown if lego runs through a wrapper script.
    return description.certificate is not None and "Let's Encrypt" in description.certificate.issuer


def _inspect_names(
    inspector: Inspector, description: CertificateDescription, ca_names: CaNames
) -> list[Finding]:
    inspections = inspector.domains(description.names, ca_names, description.renewal.account)
    distinct = {}
    for inspection in inspections.values():
        for finding in inspection.findings:
            if finding.step != "leftovers":  # some renewal may be using them right now
                distinct[finding.step, str(finding.diagnosis)] = finding
    if _is_from_lets_encrypt(description):
        return [*distinct.values(), *covered_names(description.names).values()]
    return list(distinct.values())
