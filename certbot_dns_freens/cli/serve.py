"""`freens-acme serve`: run the relay until it is told to stop."""

from __future__ import annotations

import dataclasses
import ipaddress
import logging
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Callable

import dns.version

from ..checks import Inspector
from ..command import logger
from ..freens.client import Client
from ..freens.context import Context
from ..freens.errors import FreensError
from ..freens.names import Endpoint
from ..freens.settings import load_settings
from ..relay.claims import Claims
from ..relay.decision import Relay
from ..relay.dns_server import DnsServer
from ..relay.grants import Hosts
from ..relay.peers import Peers
from ..relay.web import Application

RETRY_SECONDS = 20
CALL_SECONDS = 9  # so that a call that hangs can be made again within a request's time
DRAIN_SECONDS = 10
INSTALL = (
    "Install the extra: `pip install '.[relay]'` in the project's folder, with the pip of this "
    "installation."
)


def run(given: Namespace) -> int:
    if not (given.https or given.http or given.dns):
        given.refuse("give at least one of --https, --http and --dns")
    if len({bool(given.https), bool(given.cert), bool(given.key)}) > 1:
        given.refuse("--https, --cert and --key go together")
    if given.http and not ipaddress.ip_address(given.http.host).is_loopback:
        given.refuse("--http sends secrets in the clear, so it binds only to loopback: use --https")
    if given.dns and (dns.version.MAJOR, dns.version.MINOR) < (2, 3):
        raise FreensError("--dns needs dnspython 2.3 or later.", INSTALL)
    if given.https or given.http:
        try:
            from ..relay.http_server import HttpServer, Tls
        except ImportError:
            raise FreensError("The relay's HTTP server, cheroot, is missing.", INSTALL) from None

    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    settings = load_settings(given.credentials)
    settings = dataclasses.replace(
        settings,
        retry_timeout=min(settings.retry_timeout, RETRY_SECONDS),
        http_timeout=min(settings.http_timeout, CALL_SECONDS),
    )
    hosts = Hosts(given.hosts)
    state = given.state or given.hosts.with_name(f"{given.hosts.name}.state")
    claims, peers = Claims(state, hosts.current().grants), Peers()
    try:
        with Client(settings) as client, ExitStack() as stack:
            relay = Relay(client, hosts, claims)
            stack.callback(time.sleep, 0.1)  # for the last replies to be sent
            stack.callback(relay.await_quiet, DRAIN_SECONDS)
            web = Application(relay, peers)
            makers: dict[str, Callable[[Endpoint], Any]] = {
                "https": lambda at: HttpServer(at, web, peers, Tls(given.cert, given.key)),
                "http": lambda at: HttpServer(at, web, peers, None),
                "dns": lambda at: DnsServer(at, relay, peers),
            }
            chosen = {kind: at for kind in makers if (at := getattr(given, kind))}
            for kind, at in chosen.items():
                stack.enter_context(_listening(makers[kind], at))
            places = ", ".join(f"{kind} at {at.host} port {at.port}" for kind, at in chosen.items())
            logger.info("Serving %s, for the hosts in %s", places, given.hosts)
            Context().spawn(_try_the_key, client)
            while True:
                time.sleep(0.5)
                peers.drop_idle()
                hosts.current()  # so that a damaged file is told of at once
    except KeyboardInterrupt:
        logger.info("Stopped.")
    return 0


@contextmanager
def _listening(make: Callable[[Endpoint], Any], at: Endpoint) -> Iterator[None]:
    try:
        server = make(at)
    except OSError as error:
        raise FreensError(f"Cannot listen at {at.host} port {at.port}: {error}.") from None
    try:
        Context().spawn(server.serve)
        yield
    finally:
        server.stop()


def _try_the_key(client: Client) -> None:
    """Only a message: the relay must start while FreeNS is down."""
    with client.call() as ctx:
        if (key := Inspector(client).key(ctx)).status != "ok" and not ctx.stopped:
            logger.error("%s", key.diagnosis)
