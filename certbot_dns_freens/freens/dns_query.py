"""Send one DNS query to one IP address, with retries over UDP and TCP."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import dns.exception
import dns.flags
import dns.message
import dns.query
import dns.rcode
from dns.message import Message
from dns.name import Name

from .deadline import Deadline
from .names import Endpoint

logger = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """The transport and the timeout for one attempt to send a query."""

    tcp: bool
    seconds: float


UDP_FIRST = (Attempt(False, 1), Attempt(True, 2), Attempt(False, 1), Attempt(False, 1))
TCP_ONLY = (Attempt(True, 2), Attempt(True, 3))


def responses(
    deadline: Deadline,
    endpoint: Endpoint,
    name: Name,
    kind: str,
    attempts: Sequence[Attempt] = UDP_FIRST,
    *,
    recursive: bool = False,
) -> Iterator[tuple[Message, Attempt]]:
    """Send a DNS query once for each item of `attempts`, and yield each response.

    Each attempt has a transport (UDP or TCP) and a timeout. `kind` is the record type, such as
    "TXT".

    Truncated responses and network errors are skipped. The caller stops iterating as soon as it has
    a usable response.
    """
    wants_signatures = kind == "DNSKEY"
    query = dns.message.make_query(
        name, kind, use_edns=0, payload=1232, want_dnssec=wants_signatures
    )
    if not recursive:
        query.flags &= ~dns.flags.RD
    host, port = endpoint
    for attempt in attempts:
        deadline.check()
        response = None
        with suppress(dns.exception.DNSException, OSError, EOFError, ValueError):
            if attempt.tcp:
                response = dns.query.tcp(query, host, attempt.seconds, port)
            else:
                response = dns.query.udp(query, host, attempt.seconds, port, ignore_unexpected=True)
        if logger.isEnabledFor(logging.DEBUG):
            way = f"{endpoint} over {'TCP' if attempt.tcp else 'UDP'}"
            logger.debug("DNS query for %s %s, sent to %s: %s", name, kind, way, _summary(response))
        if response is not None and not response.flags & dns.flags.TC:
            yield response, attempt


def is_definite(response: Message) -> bool:
    """Return True if the response code is NOERROR or NXDOMAIN."""
    return response.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)


def _summary(response: Message | None) -> str:
    if response is None:
        return "no answer"
    code = dns.rcode.to_text(response.rcode())
    flags = dns.flags.to_text(response.flags)
    return f"{code} [{flags}], answer records: {sum(map(len, response.answer))}"
