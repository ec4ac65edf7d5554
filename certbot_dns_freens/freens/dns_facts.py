"""Data types and errors for the results of DNS lookups."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import dns.name
import dns.rcode
import dns.rdatatype
from dns.message import Message
from dns.name import Name

from .errors import FreensError
from .names import Endpoint


class NoAnswer(FreensError):
    """This machine got no usable answer to a DNS query.

    The cause can be the name server or the local network.
    """

    # How certain it is that the name server is at fault. If several servers fail, the error with
    # the lowest value is reported, so that the servers are not blamed for a local network problem.
    certainty = 1


class ResolverFailed(NoAnswer):
    """The recursive resolver that this machine uses gave no usable answer."""


class Intercepted(NoAnswer):
    """A query to an authoritative name server was intercepted and answered by a DNS cache."""

    certainty = 0


class NotAuthoritative(NoAnswer):
    """The name server answered, but is not authoritative for the zone (a lame delegation)."""

    certainty = 2


class NoAddress(NotAuthoritative):
    """The name server's host name, such as ns1.example.com, has no A or AAAA record."""

    certainty = 3


def rdata(section: Sequence[Any], name: Name | None, *kinds: str) -> list[Any]:
    """Return the records of the given types from one section of a DNS message.

    If `name` is not None, return only the records with that owner name.
    """
    found: list[Any] = []
    for rrset in section:
        if dns.rdatatype.to_text(rrset.rdtype) in kinds and (name is None or rrset.name == name):
            found += rrset
    return found


def txt_value(item: Any) -> str:
    return b"".join(item.strings).decode(errors="replace")


class Server(NamedTuple):
    """A name server, with any glue addresses that its parent zone supplied."""

    host: str
    port: int = 53
    glue: tuple[str, ...] = ()

    def __str__(self) -> str:
        return str(Endpoint(self.host, self.port))

    @property
    def has_freens_name(self) -> bool:
        return dns.name.from_text(self.host).is_subdomain(FREENS_DOMAIN)


def names_of(servers: Iterable[Server]) -> str:
    return ", ".join(dict.fromkeys(map(str, servers)))


FREENS_DOMAIN = dns.name.from_text("freens.ru")
FREENS_SERVERS = (Server("a.freens.ru"), Server("b.freens.ru"))


class ZoneCut(NamedTuple):
    """A zone, and the name servers that its parent zone delegates it to."""

    name: Name
    servers: tuple[Server, ...]
    parent: ZoneCut | None = None

    @property
    def parent_name(self) -> Name:
        return self.parent.name if self.parent else dns.name.root

    @property
    def is_root_or_tld(self) -> bool:
        """Return True if this is the root zone or a top-level domain, such as com."""
        return len(self.name) <= 2


ROOT = ZoneCut(dns.name.root, ())


class Lookup(NamedTuple):
    """Holds the result of an iterative DNS lookup, which follows referrals from zone to zone.

    `zone_cut` is the last zone that the lookup reached. `response` is the answer from that zone's
    name servers. If they gave no usable answer, `error` says why.
    """

    name: Name
    zone_cut: ZoneCut
    response: Message | None = None
    error: NoAnswer | None = None

    def found(self, *kinds: str) -> list[Any]:
        """Return the records of the given types that the answer contains for the queried name."""
        return rdata(self.response.answer, self.name, *kinds) if self.response else []

    @property
    def is_nxdomain(self) -> bool:
        return self.response is not None and self.response.rcode() == dns.rcode.NXDOMAIN

    @property
    def port_53_blocked(self) -> bool:
        """Return True if the lookup failed because this machine cannot query name servers directly.

        This is assumed if a root or TLD server does not answer, or if a caching resolver intercepts
        the query. The problem is in the local network, so the CA's own lookups can still work.
        """
        # The root and TLD servers are assumed to be always up.
        return bool(
            self.error and (self.zone_cut.is_root_or_tld or isinstance(self.error, Intercepted))
        )

    @property
    def is_not_authoritative(self) -> bool:
        """Return True if the lookup failed because of a lame delegation.

        This means that the zone's name servers do not exist, or are not authoritative for the zone.
        """
        return isinstance(self.error, NotAuthoritative) and not self.port_53_blocked


class Delegation(NamedTuple):
    """The delegation of a zone, as seen in the public DNS.

    `lookup` holds the result of querying the zone's SOA record. `foreign` lists the zone's name
    servers that do not belong to FreeNS, and can be empty.
    """

    lookup: Lookup
    foreign: tuple[Server, ...] = ()

    @property
    def is_unconfirmed(self) -> bool:
        """Return True if the zone has a name server outside FreeNS, or if the lookup failed.

        In both cases, the CA might query a server that does not have the records from FreeNS.
        """
        return bool(self.lookup.error or self.foreign)

    @property
    def is_not_served_by_freens(self) -> bool:
        """Return True if the public DNS shows that FreeNS does not serve the zone.

        The result is True in these cases:

        - The zone is delegated to another provider.
        - The zone is not delegated at all.
        - The FreeNS name servers do not know the zone.

        A timeout alone is not enough for a True result, because it might be a network problem.
        """
        lookup = self.lookup
        zone_cut = lookup.zone_cut
        all_foreign = bool(self.foreign) and self.foreign == zone_cut.servers
        if lookup.error:
            return lookup.is_not_authoritative or (all_foreign and zone_cut.name == lookup.name)
        return all_foreign or zone_cut.is_root_or_tld or not lookup.found("SOA")

    @property
    def servers(self) -> tuple[Server, ...]:
        """Return the name servers to poll for new records in the zone.

        These are normally the servers that the zone is delegated to. If no usable delegation was
        found, return the default FreeNS name servers, which might still be reachable.
        """
        lookup = self.lookup
        arrived = not lookup.error or lookup.zone_cut.name == lookup.name
        return (
            lookup.zone_cut.servers
            if arrived and not self.is_not_served_by_freens
            else FREENS_SERVERS
        )


class DnssecRecords(NamedTuple):
    """The DNSSEC records of a zone.

    - `ds`: the zone's DS records, which come from the parent zone.
    - `keys`: the result of the DNSKEY query, or None if there are no DS records.
    - `error`: the error from the DS query, if that query failed.
    """

    zone_cut: ZoneCut
    ds: list[Any]
    keys: Lookup | None = None
    error: NoAnswer | None = None
