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

from ..command import logger
from ..freens import FreensError, Solver, load_settings
from ..freens.face import Endpoint, Inspector, Threads, session_of
from ..relay.claims import Claims
from ..relay.decision import Relay
from ..relay.dns_server import DnsServer
from ..relay.grants import Hosts
from ..relay.peers import Peers
from ..relay.web import Application

RETRY_SECONDS = 20  # so that a failure is told before lego, at 30 s, stops listening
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
        settings, retry_timeout=min(settings.retry_timeout, RETRY_SECONDS)
    )
    hosts = Hosts(given.hosts)
    state = given.state or given.hosts.with_name(f"{given.hosts.name}.state")
    claims, peers = Claims(state, hosts.current().grants), Peers()
    try:
        with Solver(settings) as solver, ExitStack() as stack:
            relay = Relay(solver, hosts, claims)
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
            Threads().spawn(_try_the_key, solver)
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
        Threads().spawn(server.serve)
        yield
    finally:
        server.stop()


def _try_the_key(solver: Solver) -> None:
    """Only a message: the relay must start while FreeNS is down."""
    with session_of(solver) as session:
        if (key := Inspector(session).key()).status != "ok" and not session.run.stopped:
            logger.error("%s", key.diagnosis)
