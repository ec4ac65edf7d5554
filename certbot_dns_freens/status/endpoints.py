"""Whether an endpoint, on any machine, serves a fresh certificate."""

from __future__ import annotations

import ipaddress
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..certificate import DAY, Certificate
from ..freens.deadline import Deadline
from ..freens.diagnosis.findings import Finding, failure, ok, warning
from ..freens.errors import FreensError
from ..freens.names import Endpoint, is_address, parse_name, show
from ..freens.threads import results, run_each
from ..times import minute
from .description import WatchedCertificate
from .tls import Untrusted, fetch_certificate

PARALLEL_ENDPOINTS = 64
LONGEST_WINDOW = 30 * DAY  # a certificate of a year is not replaced with four months left


def served_certificates(endpoints: Sequence[Endpoint]) -> list[WatchedCertificate]:
    watchlist = run_each(Deadline(), _served_certificate, endpoints, PARALLEL_ENDPOINTS)
    return list(results(watchlist).values())


def _served_certificate(at: Endpoint) -> WatchedCertificate:
    host = f"[{at.host}]" if ":" in at.host else at.host
    watched = WatchedCertificate("served", at.host, f"{host}:{at.port}")
    distrust = None
    try:
        try:
            served = fetch_certificate(at, at.host, verify=True)
        except Untrusted as error:
            distrust = error
            served = fetch_certificate(at, at.host)
    except FreensError as error:
        problem = f"Cannot get a certificate from {watched.source}: {error}."
        watched.findings.append(failure("served", problem, "Check that the service is running."))
        return watched
    watched.certificate = with_likely_window(served)
    watched.names = served.names
    watched.findings += _check_endpoint(at.host, watched.certificate, distrust)
    return watched


def _check_endpoint(
    host: str, served: Certificate, distrust: Untrusted | None
) -> Iterator[Finding]:
    now = time.time()
    if not _is_for(served, host):
        names = ", ".join(map(show, served.names[:3])) or "no domain name"
        problem = f"Its certificate is for {names}, not for {host}."
        yield failure("served", problem, "Get one for this name, or correct the site's settings.")
    if now < served.begins:
        problem = f"Its certificate is valid only from {minute(served.begins)}."
        yield failure("served", problem, "Check the clocks.")
    elif now >= served.overdue:
        problem = f"Renewal is overdue: its certificate {expiry_of(served)}."
        yield failure("served", problem, "Check that it is renewed, and the service reloaded.")
    else:
        yield ok("served", f"its certificate {expiry_of(served)}")
    if distrust and served.begins <= now < served.expires:
        problem = f"This host does not trust its chain, from {served.issuer}: {distrust}."
        yield warning("trust", problem, "Serve the full chain, from a production CA.")


def _is_for(certificate: Certificate, host: str) -> bool:
    if not is_address(host):
        return certificate.covers(parse_name(host))
    addresses = map(ipaddress.ip_address, filter(is_address, certificate.addresses))
    return ipaddress.ip_address(host) in addresses


def expiry_of(served: Certificate) -> str:
    return f"{'expires' if time.time() < served.expires else 'expired'} on {minute(served.expires)}"


def with_likely_window(served: Certificate) -> Certificate:
    """Give a certificate whose client is unknown the time at which most would renew it."""
    return replace(served, window=min(served.expires - served.due, LONGEST_WINDOW))
