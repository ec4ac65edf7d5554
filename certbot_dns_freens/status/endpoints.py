"""Check the certificates of TLS endpoints, such as mail.example.com:993.

The user lists the endpoints with the --served option or in status.ini. An endpoint can be on any
machine, and its certificate can come from any ACME client.
"""

from __future__ import annotations

import ipaddress
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..certificate import DAY, Certificate
from ..freens.deadline import Deadline
from ..freens.diagnosis.findings import Finding, failure, ok, warning
from ..freens.errors import FreensError
from ..freens.names import Endpoint, is_address, parse_name, show
from ..freens.threads import results, run_each
from ..times import minute
from .description import CertificateDescription
from .tls import CertificateFetcher, Untrusted

PARALLEL_ENDPOINTS = 64
# Without this limit, a one-year certificate would be due for renewal four months before it expires.
MAX_RENEWAL_WINDOW = 30 * DAY


def read_endpoints(endpoints: Sequence[Endpoint]) -> list[CertificateDescription]:
    """Connect to each TLS endpoint, and describe the certificate that it serves."""
    deadline = Deadline()
    read = partial(_read_endpoint, CertificateFetcher(deadline))
    descriptions = run_each(deadline, read, endpoints, PARALLEL_ENDPOINTS)
    return list(results(descriptions).values())


def _read_endpoint(fetcher: CertificateFetcher, at: Endpoint) -> CertificateDescription:
    source = f"[{at.host}]:{at.port}" if ":" in at.host else f"{at.host}:{at.port}"
    trust_error = None
    try:
        try:
            served = fetcher.fetch(at, at.host, verify=True)
        except Untrusted as error:
            trust_error = error
            served = fetcher.fetch(at, at.host)
    except FreensError as error:
        problem = f"Cannot fetch the certificate from {source}: {error}."
        remedy = "Check that the service is running with TLS, and that this host can reach it."
        finding = failure("served", problem, remedy)
        return CertificateDescription("served", at.host, source, findings=(finding,))
    served = with_typical_renewal_window(served)
    findings = tuple(_check_endpoint(at.host, served, trust_error))
    return CertificateDescription("served", at.host, source, served, findings, served.names)


def _check_endpoint(
    host: str, served: Certificate, trust_error: Untrusted | None
) -> Iterator[Finding]:
    now = time.time()
    if not _covers_host(served, host):
        names = ", ".join(map(show, served.names[:3]))
        problem = f"The served certificate is not valid for {host}. Its names include {names}."
        if not names:
            problem = f"The served certificate is not valid for {host}. It lists no DNS names."
        remedy = (
            "Configure the server to use a certificate that is valid for this host name or address."
        )
        yield failure("served", problem, remedy)
    if now < served.begins:
        problem = (
            f"The served certificate is not valid yet. It becomes valid on {minute(served.begins)}."
        )
        yield failure("served", problem, "Check that this host's clock is correct.")
    elif now >= served.overdue:
        problem = f"Renewal is overdue: the served certificate {describe_expiry(served)}."
        remedy = (
            "Check that the certificate is being renewed, and that the server is reloaded after "
            "each renewal."
        )
        yield failure("served", problem, remedy)
    else:
        yield ok("served", f"the served certificate {describe_expiry(served)}")
    if trust_error and served.begins <= now < served.expires:
        problem = (
            f"This host does not trust the served certificate (issuer: {served.issuer}). The "
            f"verification error is: {trust_error}."
        )
        remedy = (
            "Configure the server to send the full certificate chain, and check that the "
            "certificate is from a production CA."
        )
        yield warning("trust", problem, remedy)


def _covers_host(certificate: Certificate, host: str) -> bool:
    if not is_address(host):
        return certificate.covers(parse_name(host))
    addresses = map(ipaddress.ip_address, filter(is_address, certificate.addresses))
    return ipaddress.ip_address(host) in addresses


def describe_expiry(served: Certificate) -> str:
    """Return the text "expires on DATE" or "expired on DATE" for a certificate."""
    return f"{'expires' if time.time() < served.expires else 'expired'} on {minute(served.expires)}"


def with_typical_renewal_window(served: Certificate) -> Certificate:
    """Return a copy of a certificate, with an estimate of its renewal window.

    The renewal window is the period before expiry in which the ACME client renews the certificate.
    Use this function when that client is unknown.

    The estimate is the last third of the certificate's lifetime, or the last half for a short-lived
    certificate. The window is at most 30 days long.
    """
    return replace(served, window=min(served.expires - served.due, MAX_RENEWAL_WINDOW))
