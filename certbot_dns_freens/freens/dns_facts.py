"""What the DNS was seen to say, as plain data."""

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
    """This host got no usable answer. Of several such failures, the least certain one stands."""

    certainty = 1


class ResolverFailed(NoAnswer):
    """It was this host's own resolver that did not answer."""


class Intercepted(NoAnswer):
    """A cache answered in the server's place, which says nothing of the server."""

    certainty = 0


class Lame(NoAnswer):
    """The server itself answered, and does not serve the zone."""

    certainty = 2


class NoAddress(Lame):
    """The server's name has no address, by the word of that name's own zone."""

    certainty = 3


def rdata(section: Sequence[Any], name: Name | None, *kinds: str) -> list[Any]:
    """Return the records of these types in a message's section, at `name` or at any name."""
    found: list[Any] = []
    for rrset in section:
        if dns.rdatatype.to_text(rrset.rdtype) in kinds and (name is None or rrset.name == name):
            found += rrset
    return found


def txt_value(item: Any) -> str:
    return b"".join(item.strings).decode(errors="replace")


class Server(NamedTuple):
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
    """A zone, and the servers that its parent delegates it to."""

    name: Name
    servers: tuple[Server, ...]
    parent: ZoneCut | None = None

    @property
    def parent_name(self) -> Name:
        return self.parent.name if self.parent else dns.name.root

    @property
    def is_top(self) -> bool:
        """Tell whether this is the root or a top-level domain, whose servers are never down."""
        return len(self.name) <= 2


ROOT = ZoneCut(dns.name.root, ())


class Lookup(NamedTuple):
    """The last zone that referrals led to, and its answer or why there was none."""

    name: Name
    cut: ZoneCut
    response: Message | None = None
    error: NoAnswer | None = None

    def found(self, *kinds: str) -> list[Any]:
        return rdata(self.response.answer, self.name, *kinds) if self.response else []

    @property
    def is_nxdomain(self) -> bool:
        return self.response is not None and self.response.rcode() == dns.rcode.NXDOMAIN

    @property
    def port_53_blocked(self) -> bool:
        """Tell whether the error is this host's, and says nothing of what a CA would see."""
        return bool(self.error and (self.cut.is_top or isinstance(self.error, Intercepted)))

    @property
    def is_lame(self) -> bool:
        """Tell whether the servers do not exist, or do not serve the zone."""
        return isinstance(self.error, Lame) and not self.port_53_blocked


class Route(NamedTuple):
    """The walk to a zone's SOA record, and which of its last servers are not FreeNS's."""

    lookup: Lookup
    foreign: tuple[Server, ...] = ()

    @property
    def is_doubtful(self) -> bool:
        """Tell whether the walk fell short, or the CA may ask a server that is not FreeNS's."""
        return bool(self.lookup.error or self.foreign)

    @property
    def is_elsewhere(self) -> bool:
        """Tell whether the DNS was seen to lead to anything but a FreeNS that serves the zone."""
        lookup = self.lookup
        cut = lookup.cut
        all_foreign = bool(self.foreign) and self.foreign == cut.servers
        if lookup.error:
            return lookup.is_lame or (all_foreign and cut.name == lookup.name)
        return all_foreign or cut.is_top or not lookup.found("SOA")

    @property
    def servers(self) -> tuple[Server, ...]:
        """Return the servers to wait for. If the walk fell short, FreeNS may still be in reach."""
        lookup = self.lookup
        arrived = not lookup.error or lookup.cut.name == lookup.name
        return lookup.cut.servers if arrived and not self.is_elsewhere else FREENS_SERVERS


class Signing(NamedTuple):
    """A zone's DS records in its parent, and its own answer for DNSKEY if there are any."""

    cut: ZoneCut
    ds: list[Any]
    keys: Lookup | None = None
    error: NoAnswer | None = None
