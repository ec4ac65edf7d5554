"""The `freens-acme serve` command, which runs the relay.

The relay is a server that creates dns-01 challenge records for other machines, so that those
machines do not need the FreeNS API key.
"""

from __future__ import annotations

import ipaddress
import logging
from argparse import Namespace

import dns.version

from ..console import logger
from ..freens.errors import FreensError
from ..relay.server import INSTALL, Listener, open_relay, serve
from ..relay.state import default_path


def run(args: Namespace) -> int:
    _check_flags(args)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    listeners = [Listener("https", at, (args.cert, args.key)) for at in args.https]
    listeners += [Listener("http", at) for at in args.http]
    listeners += [Listener("dns", at) for at in args.dns]
    relay = open_relay(args.credentials, args.hosts, args.state or default_path(args.hosts))
    serve(relay, list(dict.fromkeys(listeners)), args.record_lifetime)
    return 0


def _check_flags(args: Namespace) -> None:
    if not (args.https or args.http or args.dns):
        args.refuse("specify where to listen with at least one of --https, --http and --dns")
    if len({bool(args.https), bool(args.cert), bool(args.key)}) > 1:
        args.refuse("--https, --cert and --key must be used together")
    if not all(ipaddress.ip_address(at.host).is_loopback for at in args.http):
        args.refuse(
            "--http accepts only a loopback address, because plain HTTP does not encrypt the "
            "hosts' secrets. Use --https for other addresses."
        )
    if args.dns and (dns.version.MAJOR, dns.version.MINOR) < (2, 3):
        raise FreensError("--dns needs dnspython 2.3 or later.", INSTALL)
