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
from .description import WatchedCertificate

KEY_VARIABLES = ("FREENS_API_KEY", "FREENS_API_KEY_FILE")
URGENT_BEFORE_DUE = 7 * DAY


def assess(watchlist: Sequence[WatchedCertificate], other_ca: str | None) -> None:
    """Add the findings to each certificate. Those with the same settings share their API calls.

    `other_ca` is the name in CAA records of any CA that is not Let's Encrypt.
    """
    directories = Memo()

    def names_of_ca(watched: WatchedCertificate) -> list[str]:
        if _is_from_lets_encrypt(watched):
            return [LETS_ENCRYPT]
        if other_ca:
            return [other_ca]
        return directories.get(watched.server, lambda: fetch_ca_names(watched.server))

    groups: dict[Settings, dict[WatchedCertificate, Settings]] = {}
    for watched in watchlist:
        if watched.certificate and watched.is_managed:
            watched.findings.append(_check_dates(watched, watched.certificate))
        if not watched.names:
            continue
        try:
            settings = _settings(watched)
        except FreensError as error:
            watched.findings.append(from_error("settings", error))
            continue
        watched.findings += inspect_files(settings)
        groups.setdefault(settings, {})[watched] = settings
    for settings, members in groups.items():
        with open_account(settings) as account, open_dns(account) as dns:
            _inspect(account, dns, members, names_of_ca)
    for watched in watchlist:
        watched.findings = [_weigh(finding, watched.certificate) for finding in watched.findings]


def _weigh(finding: Finding, certificate: Certificate | None) -> Finding:
    """Turn a transient fault into a notice, until renewal is near."""
    if not (finding.is_transient and certificate):
        return finding
    if time.time() >= certificate.due - URGENT_BEFORE_DUE:
        return finding
    found = finding.diagnosis
    remedy = f"{found.remedy} This needs nobody until a week before renewal is due."
    return notice(finding.step, found.problem, remedy, found.records, found.commands)


def _check_dates(watched: WatchedCertificate, certificate: Certificate) -> Finding:
    now = time.time()
    if now < certificate.overdue:
        dates = f"expires {day(certificate.expires)}; renewal is due from {day(certificate.due)}"
        return ok("expiry", dates)
    # No dates or names in the sentences, so that certificates with this one cause are grouped.
    problem = "Renewal is overdue." if now < certificate.expires else "The certificate has expired."
    remedy = "Check that the timer or the cron entry runs, and see why this fails:"
    watched.may_retire |= not watched.uses_freens
    return failure("expiry", problem, remedy, commands=[watched.renew_command])


def _settings(watched: WatchedCertificate) -> Settings:
    """Load a certificate's settings. A key in this shell must not hide that its own is revoked."""
    if watched.credentials or "FREENS_CREDENTIALS" in watched.environ:
        inherited = {name: text for name, text in os.environ.items() if name not in KEY_VARIABLES}
        try:
            return load_settings(watched.credentials, {**inherited, **watched.environ})
        except MissingKey:
            pass
    return load_settings(watched.credentials, {**os.environ, **watched.environ})


def _inspect(
    account: Account,
    dns: DnsClient,
    members: Mapping[WatchedCertificate, Settings],
    names_of_ca: Callable[[WatchedCertificate], list[str]],
) -> None:
    try:
        account.zones()
    except FreensError as error:
        for watched, settings in members.items():
            if isinstance(error, KeyRejected):  # each may have the key from a file of its own
                watched.findings.append(
                    failure("key", error.diagnosis.problem, key_remedy(settings))
                )
            else:
                watched.findings.append(from_error("key", error))
        return
    inspector = Inspector(account, dns)

    def inspect(watched: WatchedCertificate) -> None:
        watched.findings.append(inspector.key())
        watched.findings += _inspect_names(inspector, watched, partial(names_of_ca, watched))

    results(run_each(account.deadline, inspect, members, PARALLEL_NAMES))


def _is_from_lets_encrypt(watched: WatchedCertificate) -> bool:
    if watched.server:
        return is_lets_encrypt_server(watched.server)
    # A wrapper around lego hides the server.
    return watched.certificate is not None and "Let's Encrypt" in watched.certificate.issuer


def _inspect_names(
    inspector: Inspector, watched: WatchedCertificate, ca_names: CaNames
) -> list[Finding]:
    inspections = inspector.domains(watched.names, ca_names, watched.account)
    distinct = {}
    for inspection in inspections.values():
        for finding in inspection.findings:
            if finding.step != "leftovers":  # some renewal may be using them right now
                distinct[finding.step, str(finding.diagnosis)] = finding
    if _is_from_lets_encrypt(watched):
        return [*distinct.values(), *covered_names(watched.names).values()]
    return list(distinct.values())
