"""Run the steps of `freens-acme check` in order: settings, API key, DNS, and a test record."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dns.name import Name

from ..freens.api import Progress
from ..freens.connection import open_account, open_dns
from ..freens.diagnosis.findings import Finding
from ..freens.errors import FreensError
from ..freens.names import show
from ..freens.settings import load_settings
from .caa import LETS_ENCRYPT
from .domains import Inspector, covered_names, inspect_files
from .probe import probe

ZONE_STEPS = ("zone", "delegation", "server", "dnssec", "leftovers")


def run_checks(
    credentials: str | None,
    domains: Sequence[Name],
    ca: str,
    progress: Progress,
    *,
    with_probe: bool,
) -> Iterator[tuple[str | None, Finding]]:
    """Run all checks for the domains, and yield (domain, finding) pairs as they become available.

    The domain is None for a general finding, such as one about the API key. `ca` is the CA's issuer
    domain name for the CAA check, such as "letsencrypt.org". If `with_probe` is true, the last
    check creates and deletes a test record.
    """
    try:
        settings = load_settings(credentials)
    except FreensError as error:
        yield None, Finding("failure", "settings", error.diagnosis)
        return
    for finding in inspect_files(settings):
        yield None, finding
    with open_account(settings, progress) as account, open_dns(account) as dns:
        inspector = Inspector(account, dns, credentials)
        progress("Checking the API key")
        key = inspector.key()
        yield None, key
        if key.status == "failure":
            return
        progress("Checking the DNS records")
        inspections = inspector.domains(domains, lambda: [ca])
        covered = covered_names(domains) if ca == LETS_ENCRYPT else {}
        reported = set()
        for domain, (findings, placement, _) in inspections.items():
            if domain in covered:
                yield show(domain), covered[domain]
            for finding in findings:
                about = placement.zone if placement and finding.step in ZONE_STEPS else domain
                statement = (about, finding.step, str(finding.diagnosis))
                if statement not in reported:
                    reported.add(statement)
                    yield show(domain), finding
        usable = [each for each in inspections.values() if not each.is_refused]
        placements = [each.placement for each in usable if each.placement]
        if placements and with_probe:
            yield None, probe(account, dns, placements)
