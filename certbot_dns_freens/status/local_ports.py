"""Check that this host's web and mail servers do not serve outdated certificates.

After a renewal, a server keeps serving its old certificate until the server is reloaded. To detect
this problem, the `status` command connects to this host's TLS ports, such as 443 and 993. It sends
each domain name as SNI, and compares the server's certificate with certbot's and lego's files.

This module reports three problems:

1. A certificate has been renewed on disk, but the server sends an older version. This is a warning.
   It becomes a failure when the older version is overdue for renewal.
2. The server sends a certificate that is overdue for renewal and was not found on disk. This is a
   failure.
3. A certificate on disk is overdue for renewal, and neither certbot nor lego renews it.
   `_check_unmanaged` decides whether this is a failure, a warning, or harmless.
"""

from __future__ import annotations

import ipaddress
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dns.name import Name

from ..certificate import Certificate
from ..freens.deadline import Deadline
from ..freens.diagnosis.findings import Finding, failure, notice, ok, warning
from ..freens.errors import FreensError
from ..freens.names import Endpoint, below, show
from ..freens.threads import results, run_each
from .certbot.links import archived_serials
from .connection import Unreachable
from .description import CertificateDescription
from .endpoints import describe_expiry, with_typical_renewal_window
from .status_ini import STATUS_INI
from .tls import CertificateFetcher

LOCAL_TLS_PORTS = (443, 25, 465, 587, 993, 995)
PARALLEL_NAMES = 8
MAX_HOSTS_PER_WILDCARD = 1000
LISTENING = "0A"  # the TCP state LISTEN, as /proc/net/tcp shows it
RELOAD_ADVICE = (
    "Reload the service that uses the old version, so that it loads the renewed certificate. To "
    "do this after every renewal, add the service to your reload hook."
)
SWITCH_ADVICE = (
    "Find the service that listens on that port. Configure the service to use a certificate that "
    "is renewed automatically, and then reload the service."
)


class ServedCertificate(NamedTuple):
    """A certificate that was received from a local TLS port.

    `name` is the domain name that was requested. The certificate always covers that name.
    """

    name: Name
    port: int
    certificate: Certificate


class PortResult(NamedTuple):
    """The result of checking which ports of this machine serve a given certificate.

    `ports` are the ports that serve the certificate. `findings` include problems such as "port 443
    still serves an older certificate".
    """

    ports: frozenset[int]
    findings: list[Finding]


NOT_SERVED = PortResult(frozenset(), [])


def check_local_ports(
    descriptions: Sequence[CertificateDescription], wildcard_hosts: Iterable[Name]
) -> dict[str, PortResult]:
    """Compare the certificates on disk with the certificates that this machine's TLS ports serve.

    - `descriptions`: the certificates on disk.
    - `wildcard_hosts`: host names to send as SNI when checking a wildcard certificate, such as
      app.example.com for *.example.com.

    Return a dict with one result for each certificate, keyed by its `source` field. A result
    lists the ports that serve the certificate, and any problems.
    """
    stored = {each: each.certificate for each in descriptions if each.certificate}
    hosts_by_wildcard = defaultdict(list)
    for host in sorted(wildcard_hosts):
        hosts_by_wildcard[below(host.parent(), "*")].append(host)
    names = [name for certificate in stored.values() for name in certificate.names]
    answers = _fetch_with_wildcard_hosts(names, hosts_by_wildcard)
    every_answer = [answer for found in answers.values() for answer in found]
    ports = defaultdict(set)
    for answer in every_answer:
        ports[answer.certificate.serial].add(answer.port)
    fresh_names = _fresh_names(every_answer)
    serials = {certificate.serial for certificate in stored.values()}
    # Two certificates, such as an RSA and an ECDSA one, can have the same names. If a port serves
    # any certificate that certbot or lego renews, accept it: renewal_checks.py checks its dates.
    renewed = {certificate.serial for each, certificate in stored.items() if each.is_managed}

    port_results = {}
    for description, certificate in stored.items():
        serving = ports[certificate.serial]
        found = [answer for name in certificate.names for answer in answers[name]]
        others = [each for each in found if each.certificate.serial not in renewed]
        findings = list(_check_served_instead(description, certificate, others, serials))
        findings += _check_unmanaged(description, certificate, serving, fresh_names)
        findings += _check_host_limit(certificate, hosts_by_wildcard)
        if serving and not findings:
            findings.append(
                ok("served", f"This host serves the certificate on {describe_ports(serving)}.")
            )
        port_results[description.source] = PortResult(frozenset(serving), findings)
    return port_results


def _check_served_instead(
    description: CertificateDescription,
    stored: Certificate,
    others: list[ServedCertificate],
    serials: Collection[str],
) -> Iterator[Finding]:
    """Report local TLS ports that serve an outdated certificate instead of the current one.

    - `stored`: the current certificate, as read from certbot's or lego's files.
    - `others`: the certificates that the local TLS ports serve for the same domains.
    - `serials`: the serial numbers of all certificates on disk.

    Two kinds of served certificate are reported:

    1. An earlier version of `stored`. The server was not reloaded after a renewal.
    2. A certificate that matches none of the files on disk, and is overdue for renewal.
    """
    former_serials = {description.previous_serial}
    if others and description.archive:
        former_serials.update(archived_serials(description.archive))
    older, overdue = [], []
    for answer in others:
        served = answer.certificate
        if served.serial in former_serials:
            older.append(answer)
        elif served.serial not in serials and not _is_fresh(served):
            overdue.append(answer)
    if older:
        problem = _describe(older, "still serves an older certificate for {}")
        oldest = replace(min(older, key=_expiry).certificate, window=stored.window)
        make_finding = failure if time.time() >= oldest.overdue else warning
        yield make_finding("served", problem, RELOAD_ADVICE)
    if overdue:
        problem = _describe(
            overdue,
            "serves a different certificate for {}, and that certificate was not renewed in time",
        )
        yield failure("served", problem, SWITCH_ADVICE)


def _check_unmanaged(
    description: CertificateDescription,
    certificate: Certificate,
    ports: set[int],
    fresh_names: set[Name],
) -> Iterator[Finding]:
    """Check a certificate that neither certbot nor lego renews.

    If the certificate is overdue for renewal or has expired, the first matching rule applies:

    1. If a local port serves the certificate (`ports` is not empty), yield a failure.
    2. If the certificate has already expired, assume that it is unused, and yield nothing.
    3. If the certificate has been replaced, yield nothing. It counts as replaced if it contains no
       IP address, and all its domains are in `fresh_names`. That set holds the domains for which
       this machine serves an up-to-date certificate.
    4. Otherwise, yield a warning, because some other service might use the certificate.
    """
    now = time.time()
    found = description.why_unmanaged
    # Until the certificate is overdue, a job that `status` does not know may still renew it.
    if found is None or now < certificate.overdue:
        return
    has_expired = now >= certificate.expires
    is_replaced = not certificate.addresses and fresh_names.issuperset(certificate.names)
    subject = description.source
    if description.client == "certbot":
        subject = str(Path(subject).parent)
    state = "has expired" if has_expired else "is overdue for renewal"
    problem = f"The certificate in {subject} {state}. {found.problem}"
    if ports:
        problem += f" This host serves the certificate on {describe_ports(ports)}."
        remedy = (
            f"{found.remedy} After you have renewed or replaced the certificate, reload the "
            "service that uses it."
        )
        yield failure("expiry", problem, remedy, commands=found.commands)
    elif not (has_expired or is_replaced):
        yield warning("expiry", problem, found.remedy, commands=found.commands)


def _check_host_limit(
    certificate: Certificate, hosts_by_wildcard: Mapping[Name, list[Name]]
) -> Iterator[Finding]:
    """Yield a notice if a wildcard certificate covers too many host names to check them all.

    `hosts_by_wildcard` maps each wildcard, such as *.example.com, to the matching host names in
    FreeNS. `status` checks at most `MAX_HOSTS_PER_WILDCARD` of them.
    """
    for name in certificate.names:
        count = len(hosts_by_wildcard.get(name, ()))
        if count > MAX_HOSTS_PER_WILDCARD:
            problem = (
                f"The certificate's wildcard name {show(name)} covers {count} names in the DNS "
                f"zone. Only the first {MAX_HOSTS_PER_WILDCARD} were tested to see which "
                "certificate they serve."
            )
            remedy = f"To check another name, add `served = HOST` to {STATUS_INI}."
            yield notice("served", problem, remedy)


def _fresh_names(answers: Iterable[ServedCertificate]) -> set[Name]:
    """Return the domain names for which this host serves an up-to-date certificate.

    A 90-day certificate counts as up to date until about three weeks before it expires.
    """
    names = set()
    for answer in answers:
        if _is_fresh(answer.certificate):
            names.add(answer.name)
            # Count the certificate's wildcard names too. The server uses them, even if it has no
            # site for the made-up name freens-status.DOMAIN.
            names.update(name for name in answer.certificate.names if name.is_wild())
    return names


def _is_fresh(served: Certificate) -> bool:
    return time.time() < with_typical_renewal_window(served).overdue


def _describe(answers: list[ServedCertificate], template: str) -> str:
    name, _, oldest = min(answers, key=_expiry)
    ports = describe_ports({answer.port for answer in answers})
    action = template.format(show(name))
    return f"On {ports}, this host {action}. The served certificate {describe_expiry(oldest)}."


def _expiry(answer: ServedCertificate) -> float:
    return answer.certificate.expires


def describe_ports(numbers: Collection[int]) -> str:
    """Return text such as "port 443" or "ports 25, 443"."""
    return f"port{'s' if len(numbers) > 1 else ''} {', '.join(map(str, sorted(numbers)))}"


def _fetch_with_wildcard_hosts(
    names: Sequence[Name], hosts_by_wildcard: Mapping[Name, list[Name]]
) -> dict[Name, list[ServedCertificate]]:
    """Return the certificates that this machine's TLS ports serve for each domain name.

    A wildcard such as *.example.com cannot be sent as SNI. To check a wildcard, this function sends
    real host names from `hosts_by_wildcard`, such as app.example.com. The certificates for
    app.example.com are then listed under *.example.com in the result.
    """
    hosts = {name: found[:MAX_HOSTS_PER_WILDCARD] for name, found in hosts_by_wildcard.items()}
    answers = _fetch_from_local_ports(
        [*names, *(host for found in hosts.values() for host in found)]
    )
    for wildcard, covered in hosts.items():
        # One answer for each port and certificate is enough, however many hosts share it.
        distinct: dict[tuple[int, str], ServedCertificate] = {}
        for name in [*covered, wildcard]:
            for answer in answers[name]:
                distinct.setdefault((answer.port, answer.certificate.serial), answer)
        answers[wildcard] = list(distinct.values())
    return answers


def _fetch_from_local_ports(names: Iterable[Name]) -> dict[Name, list[ServedCertificate]]:
    """Fetch the certificates for each domain name from this host's TLS ports.

    Connect to each port, and send the name as SNI. There are three special cases:

    - For a wildcard such as *.example.com, send the made-up name freens-status.example.com.
    - If the server's certificate is not valid for the name, leave it out of the result.
    - If a port is closed or does not answer, do not try that port again with the other names.
    """
    loopback = [Endpoint(host, port) for port in LOCAL_TLS_PORTS for host in ("127.0.0.1", "::1")]
    is_alive = dict.fromkeys([*loopback, *_listeners_on_specific_addresses()], True)
    deadline = Deadline()
    fetcher = CertificateFetcher(deadline)

    def ask(name: Name) -> list[ServedCertificate]:
        answers = []
        for endpoint in filter(is_alive.get, is_alive):
            try:
                served = fetcher.fetch(endpoint, show(name).replace("*", "freens-status"))
            except Unreachable:
                is_alive[endpoint] = False
            except FreensError:  # The server has no site with this name.
                pass
            else:
                if served.covers(name):  # This skips the certificate of a default site.
                    answers.append(ServedCertificate(name, endpoint.port, served))
        return answers

    return results(run_each(deadline, ask, names, PARALLEL_NAMES))


def _listeners_on_specific_addresses() -> Iterator[Endpoint]:
    """Yield the local web and mail servers that are bound to a single non-loopback IP address.

    Each result is an address and a port, such as 192.0.2.1:443. Servers that listen on 0.0.0.0 or
    on :: are skipped, because the caller already reaches them through 127.0.0.1 and ::1.
    """
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, state, *_ = line.split()
                digits, port = local.split(":")
                if state != LISTENING or int(port, 16) not in LOCAL_TLS_PORTS:
                    continue
                words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
                address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                if not (address.is_loopback or address.is_unspecified):
                    yield Endpoint(str(address), int(port, 16))
