"""Whether a fresh certificate is in use: on this host's own ports, or at any endpoint."""

from __future__ import annotations

import functools
import ipaddress
import smtplib
import socket
import ssl
import struct
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dns.name import Name

from ..certificate import DAY, Certificate, parse_certificate
from ..freens.deadline import Deadline
from ..freens.diagnosis.findings import Finding, failure, ok, warning
from ..freens.errors import FreensError
from ..freens.names import Endpoint, is_address, parse_name, show
from ..freens.threads import results, run_each
from ..times import minute
from .watched import WatchedCertificate

WATCHED_PORTS = (443, 25, 465, 587, 993, 995)
PARALLEL_ENDPOINTS = 64
PARALLEL_LOCAL = 8
LONGEST_WINDOW = 30 * DAY  # a certificate of a year is not replaced with four months left
LISTENING = "0A"
RELOAD = "Reload the service there, and add it to the reload hook."
CONNECT_SECONDS = 4  # for each address
HANDSHAKE_SECONDS = 6
STARTTLS_PORTS = (25, 587)
GREETING_SECONDS = 20  # mail servers make strangers wait


class OwnPorts:
    """This host's web and mail ports. One at which nobody answers is asked no more."""

    def __init__(self, watchlist: Sequence[WatchedCertificate]) -> None:
        self._watchlist = [watched for watched in watchlist if watched.uses_freens]
        # One of these may be for the same names, as an RSA certificate beside an ECDSA one is.
        claimed = [watched.certificate for watched in watchlist if watched.is_claimed]
        self._current = {certificate.serial for certificate in claimed if certificate}
        loopback = [Endpoint(host, port) for port in WATCHED_PORTS for host in ("127.0.0.1", "::1")]
        self._endpoints = dict.fromkeys([*loopback, *_other_listeners()], True)

    def inspect(self) -> None:
        results(run_each(Deadline(), self._judge, self._watchlist, PARALLEL_LOCAL))

    def _judge(self, watched: WatchedCertificate) -> None:
        stored = watched.certificate
        if stored is None:
            return
        fresh = set()
        stale: dict[int, tuple[Name, Certificate]] = {}
        for port, name, served in self._answers(stored.names):
            if served.serial == stored.serial:
                fresh.add(port)
            elif self._is_predecessor(served, stored, watched):
                stale.setdefault(port, (name, replace(served, window=stored.window)))
        if stale:
            name, oldest = min(stale.values(), key=lambda each: each[1].expires)
            old = f"an older certificate for {show(name)}, which {_expiry(oldest)}"
            problem = f"On {_ports(stale)}, this host still serves {old}."
            judge = failure if time.time() >= oldest.overdue else warning
            watched.findings.append(judge("served", problem, RELOAD))
        elif fresh:
            watched.findings.append(ok("served", f"this host serves it on {_ports(fresh)}"))

    def _answers(self, names: Sequence[Name]) -> Iterator[tuple[int, Name, Certificate]]:
        for name in names:
            asked = show(name).replace("*", "freens-status")
            for endpoint, is_alive in self._endpoints.items():
                try:
                    if is_alive:
                        yield endpoint.port, name, _fetch(endpoint, asked)
                except Unreachable:
                    self._endpoints[endpoint] = False
                except FreensError:  # it has no site of this name
                    pass

    def _is_predecessor(
        self, served: Certificate, stored: Certificate, watched: WatchedCertificate
    ) -> bool:
        if served.serial in self._current:
            return False
        if set(served.names) == set(stored.names) and served.begins <= stored.begins:
            return True
        shares_a_name = not set(served.names).isdisjoint(stored.names)
        return shares_a_name and served.serial in watched.former_serials()


def served_certificates(endpoints: Sequence[Endpoint]) -> list[WatchedCertificate]:
    watchlist = run_each(Deadline(), _served_certificate, endpoints, PARALLEL_ENDPOINTS)
    return list(results(watchlist).values())


def _served_certificate(at: Endpoint) -> WatchedCertificate:
    host = f"[{at.host}]" if ":" in at.host else at.host
    watched = WatchedCertificate("served", at.host, f"{host}:{at.port}")
    distrust = None
    try:
        try:
            served = _fetch(at, at.host, verify=True)
        except Untrusted as error:
            distrust = error
            served = _fetch(at, at.host)
    except FreensError as error:
        problem = f"Cannot get a certificate from {watched.source}: {error}."
        watched.findings.append(failure("served", problem, "Check that the service is running."))
        return watched
    window = min(served.expires - served.due, LONGEST_WINDOW)
    watched.certificate = replace(served, window=window)
    watched.names = served.names
    watched.findings += _judge_endpoint(at.host, watched.certificate, distrust)
    return watched


def _judge_endpoint(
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
        problem = f"Renewal is overdue: its certificate {_expiry(served)}."
        yield failure("served", problem, "Check that it is renewed, and the service reloaded.")
    else:
        yield ok("served", f"its certificate {_expiry(served)}")
    if distrust and served.begins <= now < served.expires:
        problem = f"This host does not trust its chain, from {served.issuer}: {distrust}."
        yield warning("trust", problem, "Serve the full chain, from a production CA.")


def _is_for(certificate: Certificate, host: str) -> bool:
    if not is_address(host):
        return certificate.covers(parse_name(host))
    addresses = map(ipaddress.ip_address, filter(is_address, certificate.addresses))
    return ipaddress.ip_address(host) in addresses


def _expiry(served: Certificate) -> str:
    return f"{'expires' if time.time() < served.expires else 'expired'} on {minute(served.expires)}"


def _ports(numbers: Collection[int]) -> str:
    return f"port{'s' if len(numbers) > 1 else ''} {', '.join(map(str, sorted(numbers)))}"


def _other_listeners() -> Iterator[Endpoint]:
    """Yield the watched ports that are bound to one outside address, and not to loopback."""
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, state, *_ = line.split()
                digits, port = local.split(":")
                if state != LISTENING or int(port, 16) not in WATCHED_PORTS:
                    continue
                words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
                address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                if not (address.is_loopback or address.is_unspecified):
                    yield Endpoint(str(address), int(port, 16))


class Unreachable(FreensError):
    """No certificate is to be had there, whatever the name."""


class Untrusted(FreensError):
    """The chain does not lead to a CA that this host trusts."""


def _fetch(at: Endpoint, name: str, *, verify: bool = False) -> Certificate:
    """Return the certificate that an endpoint presents for a name."""
    try:
        der = _handshake(at, name, verify)
    except socket.timeout:
        raise Unreachable("it did not answer in time") from None
    except ssl.SSLCertVerificationError as error:
        raise Untrusted(error.verify_message) from None
    except ssl.SSLError as error:
        raise FreensError(f"the TLS handshake failed ({error.reason or 'closed'})") from None
    except smtplib.SMTPException:
        raise Unreachable("it does not offer STARTTLS") from None
    except (ConnectionResetError, BrokenPipeError):
        raise FreensError("it hung up") from None
    except OSError as error:
        raise Unreachable(str(error.strerror)) from None
    return parse_certificate(ssl.DER_cert_to_PEM_cert(der).encode())


def _handshake(at: Endpoint, name: str, verify: bool) -> bytes:
    with socket.create_connection(at, CONNECT_SECONDS) as plain:
        if at.port in STARTTLS_PORTS:
            _ask_for_tls(plain)
        plain.settimeout(HANDSHAKE_SECONDS)
        with _context(verify).wrap_socket(plain, server_hostname=name) as secured:
            return secured.getpeercert(binary_form=True) or b""


def _ask_for_tls(plain: socket.socket) -> None:
    """Speak SMTP up to STARTTLS. `SMTP.starttls` would name the address, and not the site."""
    plain.settimeout(GREETING_SECONDS)
    smtp = smtplib.SMTP(local_hostname="localhost")
    smtp.sock = plain
    with plain.makefile("rb") as smtp.file:
        if smtp.getreply()[0] != 220 or smtp.ehlo()[0] != 250 or smtp.docmd("STARTTLS")[0] != 220:
            raise smtplib.SMTPNotSupportedError


@functools.cache
def _context(verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # a wrong name is a finding of its own
    if verify:
        context.load_default_certs()
    else:
        context.verify_mode = ssl.CERT_NONE
    return context
