"""Check that no certbot or lego renewal is overdue, and that the next renewal will work.

This module runs the read-only checks of `freens-acme check` on each certificate's domains. It uses
the same FreeNS API key as the certificate's next renewal.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Callable, NamedTuple

from dns.name import Name

from ..certificate import DAY, Certificate, is_lets_encrypt_server
from ..checks.caa import LETS_ENCRYPT, CaNames
from ..checks.domains import Inspector, covered_names, inspect_files
from ..freens.api import Account
from ..freens.connection import open_account, open_dns
from ..freens.deadline import Deadline
from ..freens.diagnosis.findings import Finding, failure, from_error, notice, ok, worst
from ..freens.dns_client import DnsClient
from ..freens.errors import FreensError, KeyRejected, Misplaced, MissingKey
from ..freens.http import key_remedy
from ..freens.names import challenge_name
from ..freens.placement import PARALLEL_NAMES, Placer
from ..freens.settings import Settings, load_settings
from ..freens.threads import Memo, results, run_each
from ..times import day
from .ca_directory import fetch_ca_names
from .description import CertificateDescription, RenewalSettings, host_finding
from .wildcard_hosts import find_covered_hosts

KEY_VARIABLES = ("FREENS_API_KEY", "FREENS_API_KEY_FILE")
URGENT_BEFORE_DUE = 7 * DAY


class RenewalResults(NamedTuple):
    """The results of checking the certificates' dates, API keys and domains."""

    findings: dict[str, list[Finding]]  # by the certificate's source
    abandoned: set[str]  # the sources of the certificates that have no domain left at FreeNS
    wildcard_hosts: set[Name]  # the host names in the zones that the certificates' wildcards cover


def check_renewals(
    descriptions: Sequence[CertificateDescription], other_ca: str | None
) -> RenewalResults:
    """Check that each certificate is renewed on time, and that its next renewal can succeed.

    The checks cover the expiry date, the FreeNS API key, and the DNS and CAA records of the
    domains. Certificates that have the same FreeNS settings are checked together, to avoid repeated
    API calls.

    `other_ca` is used for certificates that are not from Let's Encrypt. It is the CA's name in CAA
    records, such as "pki.goog". By default, the name is read from the CA's ACME directory.
    """
    directories = Memo()

    def get_ca_names(description: CertificateDescription, deadline: Deadline) -> list[str]:
        if _is_from_lets_encrypt(description):
            return [LETS_ENCRYPT]
        if other_ca:
            return [other_ca]
        server = description.renewal.server
        return directories.get(server, lambda: fetch_ca_names(server, deadline))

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
            findings[description].append(host_finding(from_error("settings", error)))
            continue
        findings[description] += map(host_finding, inspect_files(settings))
        groups.setdefault(settings, {})[description] = settings
    certificates = filter(None, (each.certificate for each in descriptions))
    wildcards = {name for each in certificates for name in each.names if name.is_wild()}
    outcome = RenewalResults({}, set(), set())
    for settings, members in groups.items():
        with open_account(settings) as account, open_dns(account) as dns:
            for description, found in _check_account(account, dns, members, get_ca_names).items():
                findings[description] += found
                # If there is no certificate to read, there is also no way to see if it is served.
                if not description.certificate or worst(found) != "failure":
                    continue
                if _has_no_domain_at_freens(description, Placer(account, dns)):
                    outcome.abandoned.add(description.source)
            outcome.wildcard_hosts.update(find_covered_hosts(account, wildcards))
    for description, found in findings.items():
        outcome.findings[description.source] = [
            _downgrade_if_not_urgent(each, description) for each in found
        ]
    return outcome


def _has_no_domain_at_freens(description: CertificateDescription, placer: Placer) -> bool:
    """Return True if none of a certificate's domains can be validated through the FreeNS account.

    For example, the result is True if the user has deleted the certificate's DNS zone at FreeNS, or
    if the domain's registration has expired.
    """
    for name in description.names:
        try:
            placer.place(challenge_name(name))
        except Misplaced:
            continue
        except FreensError:  # An outage or a rejected API key says nothing about the domain.
            pass
        return False
    return True


def _downgrade_if_not_urgent(finding: Finding, description: CertificateDescription) -> Finding:
    """Turn a temporary problem into a notice, unless the problem is urgent.

    A notice does not alert the user. An example of a temporary problem is a server that does not
    answer. A problem is urgent if it would make the renewal fail, and the renewal is due within a
    week.

    Return `finding` unchanged if the problem is urgent or permanent, or if the certificate cannot
    be read.
    """
    certificate = description.certificate
    if not (finding.is_transient and certificate):
        return finding
    found = finding.diagnosis
    remedy = found.remedy
    # A temporary warning means only that a check could not run, so it is never urgent.
    if finding.status == "failure":
        if time.time() >= certificate.due - URGENT_BEFORE_DUE:
            return finding
        remedy += (
            " This problem might be temporary, so it is only a warning for now. It will be "
            "reported as a failure if it still exists one week before renewal is due."
        )
    return notice(finding.step, found.problem, remedy, found.records, found.commands)


def _check_dates(description: CertificateDescription, certificate: Certificate) -> Finding:
    now = time.time()
    if now < certificate.overdue:
        dates = (
            f"The certificate expires on {day(certificate.expires)} (renewal is due on "
            f"{day(certificate.due)})."
        )
        return ok("expiry", dates)
    # The text has no date or name, so that the summary groups the certificates with this problem.
    problem = "The certificate has expired."
    if now < certificate.expires:
        problem = "Renewal is overdue: the certificate was not renewed when it was due."
    remedy = (
        "Check that the timer or cron job for renewals is running. To renew now, or to see why "
        "the renewal fails, run:"
    )
    return failure("expiry", problem, remedy, commands=[description.renew_command])


def _settings(renewal: RenewalSettings) -> Settings:
    """Load the FreeNS settings for a certificate's next renewal.

    An API key in the certificate's credentials file takes priority over an API key in the
    environment. This lets the `status` command notice when the API key in the file stops working.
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
    get_ca_names: Callable[[CertificateDescription, Deadline], list[str]],
) -> dict[CertificateDescription, list[Finding]]:
    """Check one FreeNS account: its API key, and the domains of the certificates that use it.

    `members` maps each of those certificates to its FreeNS settings. `get_ca_names` is a function
    that returns the CAA issuer names of a certificate's CA, such as ["letsencrypt.org"].
    """
    try:
        account.zones()
    except KeyRejected as error:
        # Each certificate may have read the same key from a different file.
        return {
            description: [
                host_finding(failure("key", error.diagnosis.problem, key_remedy(settings)))
            ]
            for description, settings in members.items()
        }
    except FreensError as error:
        return {description: [host_finding(from_error("key", error))] for description in members}
    inspector = Inspector(account, dns)

    def inspect(description: CertificateDescription) -> list[Finding]:
        ca_names = partial(get_ca_names, description, account.deadline)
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
            # Challenge records are not reported, because a renewal may be using them right now.
            if finding.step != "leftovers":
                distinct[finding.step, str(finding.diagnosis)] = finding
    if _is_from_lets_encrypt(description):
        return [*distinct.values(), *covered_names(description.names).values()]
    return list(distinct.values())
