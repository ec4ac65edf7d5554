"""Handle DNS updates (RFC 2136) that are signed with TSIG (RFC 8945).

This module also answers the SOA queries that clients send first to find the zone's name.
"""

from __future__ import annotations

import base64
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Callable, NamedTuple

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.opcode
import dns.rcode
import dns.rdata
import dns.rdatatype
import dns.rrset
import dns.tsig
import dns.wire
from dns.message import Message
from dns.name import Name
from dns.rcode import Rcode
from dns.rdataclass import ANY, IN, NONE

from ..freens.errors import printable
from ..freens.names import show
from .decision import Change
from .refusals import SECRET_EXPIRED, UNKNOWN_HOST, Refusal
from .relay import Caller, Relay

ALGORITHMS = (dns.tsig.HMAC_SHA256, dns.tsig.HMAC_SHA512)
HEADER_BYTES = 12
OPCODE_BITS = 0x7800
MAX_FUDGE_SECONDS = 300
SOA = "a.freens.ru. hostmaster.invalid. 1 3600 600 86400 60"
RCODES = {
    HTTPStatus.BAD_REQUEST: Rcode.FORMERR,
    HTTPStatus.CONFLICT: Rcode.NOTZONE,
    HTTPStatus.NOT_IMPLEMENTED: Rcode.NOTIMP,
    HTTPStatus.INTERNAL_SERVER_ERROR: Rcode.SERVFAIL,
    HTTPStatus.BAD_GATEWAY: Rcode.SERVFAIL,
    HTTPStatus.SERVICE_UNAVAILABLE: Rcode.SERVFAIL,
}
UNREADABLE = (dns.exception.DNSException, ValueError, LookupError, NotImplementedError)


class _Signature(NamedTuple):
    start: int
    key_name: Name
    rdata: Any


class _BadSignature(Refusal):
    def __init__(self, code: Rcode, reason: str) -> None:
        super().__init__(HTTPStatus.UNAUTHORIZED, reason)
        self.code = code


class Exchange:
    """Handles one DNS query or update that the relay has received, and builds the reply."""

    def __init__(
        self,
        relay: Relay,
        wire: bytes,
        peer: str,
        has_disconnected: Callable[[], bool] = lambda: False,
    ) -> None:
        self._relay = relay
        self._has_disconnected = has_disconnected
        self._wire = wire
        self._peer = peer
        self._host = UNKNOWN_HOST
        self._signature: _Signature | None = None
        self._key: dns.tsig.Key | None = None  # Set after the signature has been verified.

    def reply(self) -> bytes | None:
        flags = int.from_bytes(self._wire[2:4], "big")
        if len(self._wire) < HEADER_BYTES or flags & dns.flags.QR:
            return None  # Replying to a response could start an endless loop.
        response = Message(int.from_bytes(self._wire[:2], "big"))
        # Keep the opcode as raw bits, because dnspython 2.3 cannot represent unassigned opcodes.
        opcode = flags & OPCODE_BITS
        response.flags = dns.flags.Flag(dns.flags.QR | opcode | (flags & dns.flags.RD))
        tsig_error = Rcode.NOERROR
        try:
            if opcode not in map(dns.opcode.to_flags, [dns.opcode.QUERY, dns.opcode.UPDATE]):
                raise Refusal(
                    HTTPStatus.NOT_IMPLEMENTED,
                    "The relay supports only the DNS opcodes QUERY and UPDATE.",
                )
            message, caller = self._read(response)
            if message.opcode() == dns.opcode.UPDATE:
                self._update(message, caller)
            else:
                self._query(message, response)
        except _BadSignature as fault:
            self._relay.refuse(fault, self._host, self._peer)
            response.set_rcode(Rcode.NOTAUTH)
            tsig_error = fault.code
        except Exception as error:  # noqa: BLE001 (the client must get a reply after any error)
            refusal = self._relay.refuse(error, self._host, self._peer)
            response.set_rcode(RCODES.get(refusal.status, Rcode.REFUSED))
        self._sign(response, tsig_error)
        return response.to_wire(max_size=65535)

    def _read(self, response: Message) -> tuple[Message, Caller | None]:
        try:
            response.question = dns.message.from_wire(self._wire, question_only=True).question[:1]
            self._signature = _find_signature(self._wire)
            caller = self._verify(self._signature) if self._signature else None
            message = dns.message.from_wire(self._wire, keyring=self._key, one_rr_per_rrset=True)
        except UNREADABLE:
            raise Refusal(HTTPStatus.BAD_REQUEST, "The DNS message is malformed.") from None
        return message, caller

    def _verify(self, signature: _Signature) -> Caller:
        _, name, signed = signature
        grant = self._relay.hosts.current().by_host.get(show(name.canonicalize()))
        # Do not log the key name, because it may be a secret that was sent in the wrong field.
        if grant is None:
            raise _BadSignature(
                Rcode.BADKEY,
                "The TSIG key name is unknown. In the client, set the key name to the HOST "
                "argument that you passed to `freens-acme grant`, such as web1.",
            )
        self._host = grant.host
        if signed.algorithm not in ALGORITHMS:
            raise _BadSignature(
                Rcode.BADKEY,
                f"The TSIG algorithm {printable(show(signed.algorithm), 40)} is not supported. "
                "Configure the client to use hmac-sha256. The setting is tsigAlgorithm in "
                "cert-manager, RFC2136_TSIG_ALGORITHM in lego, dns_rfc2136_algorithm in certbot, "
                "and `algorithm` in nsupdate's key file.",
            )
        secret = self._signing_secret(signature, [grant.secret, grant.old_secret])
        if secret is None:
            raise _BadSignature(
                Rcode.BADSIG, "The TSIG signature does not match that host's secret."
            )
        if secret not in grant.secrets:
            raise _BadSignature(Rcode.BADSIG, SECRET_EXPIRED)
        self._key = _key(signature, secret)
        if abs(time.time() - signed.time_signed) > min(signed.fudge, MAX_FUDGE_SECONDS):
            raise _BadSignature(
                Rcode.BADTIME,
                "The time in the TSIG signature differs too much from the relay's clock. "
                "Synchronize the clocks of the host and the relay.",
            )
        return Caller(grant.host, secret, self._peer, self._has_disconnected)

    def _signing_secret(self, signature: _Signature, secrets: list[str]) -> str | None:
        start, name, signed = signature
        for secret in filter(None, secrets):
            key = _key(signature, secret)
            # Validate against the message's own timestamp, so that a wrong clock is not reported as
            # a wrong secret.
            with suppress(dns.exception.DNSException):
                dns.tsig.validate(self._wire, key, name, signed, signed.time_signed, b"", start)
                return secret
        return None

    def _sign(self, response: Message, error: Rcode) -> None:
        if self._signature is None:
            return
        _, name, signed = self._signature
        if self._key and not error:
            response.use_tsig(self._key)
            response.request_mac = signed.mac
        # Sign the BADTIME error with the client's timestamp, so that the client can verify the
        # reply (RFC 8945, section 5.2.3).
        elif self._key:
            draft = signed.replace(error=error, other=int(time.time()).to_bytes(6, "big"))
            wire = response.to_wire()
            tsig, _ = dns.tsig.sign(wire, self._key, draft, signed.time_signed, signed.mac)
            response.additional.append(dns.rrset.from_rdata(name, 0, tsig))
        # Send the error unsigned, because the client and the relay have no key in common.
        elif error:
            unsigned = signed.replace(mac=b"", error=error, other=b"")
            response.additional.append(dns.rrset.from_rdata(name, 0, unsigned))

    def _update(self, message: Message, caller: Caller | None) -> None:
        zones, prerequisites, updates, _ = message.sections
        first = updates[0].name if updates else None
        if caller is None:
            raise Refusal(
                HTTPStatus.UNAUTHORIZED, "The DNS update is not signed with a TSIG key.", first
            )
        if prerequisites:
            raise Refusal(
                HTTPStatus.NOT_IMPLEMENTED,
                "The relay does not support prerequisites in DNS updates.",
                first,
            )
        if len(zones) != 1:
            raise Refusal(
                HTTPStatus.BAD_REQUEST, "A DNS update must specify exactly one zone.", first
            )
        changes = list(map(_change, updates))
        for change in changes:
            if not change.name.is_subdomain(zones[0].name):
                raise Refusal(
                    HTTPStatus.CONFLICT,
                    "The record name is not inside the zone that is given in the DNS update. "
                    "Check the zone setting of the client.",
                    change.name,
                )
        with self._relay.serve(caller) as request:
            request.apply(changes)

    def _query(self, message: Message, response: Message) -> None:
        if len(message.question) != 1:
            raise Refusal(
                HTTPStatus.NOT_IMPLEMENTED, "A DNS query must contain exactly one question."
            )
        [question] = message.question
        is_soa = (question.rdclass, question.rdtype) == (IN, dns.rdatatype.SOA)
        apex = self._relay.apex_of(question.name) if is_soa else None
        if apex is None:
            reason = (
                "This is a DNS query that the relay does not support. The relay answers only SOA "
                "queries, and only for names that have been granted with `freens-acme grant`."
            )
            raise Refusal(HTTPStatus.FORBIDDEN, reason, question.name)
        response.flags |= dns.flags.AA
        section = response.answer if apex == question.name else response.authority
        section.append(dns.rrset.from_text(apex, 60, "IN", "SOA", SOA))


def _key(signature: _Signature, secret: str) -> dns.tsig.Key:
    return dns.tsig.Key(signature.key_name, base64.b64decode(secret), signature.rdata.algorithm)


def _find_signature(wire: bytes) -> _Signature | None:
    """Return the TSIG record of a raw DNS message without verifying it, or None if there is none.

    dnspython's parser is not used here, because it always verifies the signature. If the signature
    is invalid, that parser does not return the TSIG record.
    """
    parser = dns.wire.Parser(wire, 4)
    questions, *sections = parser.get_struct("!4H")

    def read_name() -> Name:
        name, size = dns.name.from_wire(wire, parser.current)
        parser.get_bytes(size)
        return name

    for _ in range(questions):
        read_name()
        parser.get_bytes(4)
    for _ in range(sum(sections)):
        start = parser.current
        name = read_name()
        kind, rdclass, _, length = parser.get_struct("!HHIH")
        if kind == dns.rdatatype.TSIG and rdclass == ANY and parser.remaining() == length:
            return _Signature(start, name, dns.rdata.from_wire_parser(rdclass, kind, parser))
        parser.get_bytes(length)
    return None


def _change(update: Any) -> Change:
    name = update.name.canonicalize()
    if update.deleting == ANY and update.rdtype in (dns.rdatatype.TXT, dns.rdatatype.ANY):
        return Change(False, name, None)
    if update.rdtype != dns.rdatatype.TXT or update.rdclass != IN or len(update) != 1:
        return Change(not update.deleting, name, "", type="another")
    value = b" ".join(update[0].strings).decode("latin-1")
    return Change(update.deleting != NONE, name, value)
