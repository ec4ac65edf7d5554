"""`freens-acme serve`: run the relay until it is told to stop, or a part of it dies."""

from __future__ import annotations

import dataclasses
import ipaddress
import logging
import socket
import time
from argparse import Namespace
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import dns.version

from ..command import logger, note_stop_signals
from ..freens.deadline import Deadline
from ..freens.errors import FreensError
from ..freens.names import Endpoint
from ..freens.settings import Settings, load_settings
from ..freens.threads import submit
from ..relay.hosts_file import Hosts
from ..relay.janitor import Janitor
from ..relay.refusals import STRANGERS
from ..relay.relay import Relay
from ..relay.sockets import DnsServer, Peers
from ..relay.state import State, default_path
from ..relay.upstream import Upstream
from ..relay.web import Application

RETRY_SECONDS = 20
CALL_SECONDS = 9  # so that a call that hangs can be made again within a request's time
DRAIN_SECONDS = 10
ROUND_SECONDS = 0.2
INSTALL = (
    "Install the extra: `pip install '.[relay]'` in the project's folder, with the pip of this "
    "installation."
)


class Listener(NamedTuple):
    place: str
    task: Future[None]
    socket: socket.socket

    @property
    def is_alive(self) -> bool:
        """Tell whether it still listens. cheroot would go on trying a socket that does not."""
        if self.task.done() or self.socket.fileno() < 0:
            return False
        return bool(self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def run(given: Namespace) -> int:
    _check_flags(given)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    upstream = Upstream(lambda: _settings(given.credentials))
    state = State(given.state or default_path(given.hosts))
    hosts = Hosts(given.hosts, had_hosts=bool(state.activity or state.claims()))
    try:
        state.write()
    except FreensError as error:
        raise FreensError(
            str(error), "Name a file that the relay can write with --state."
        ) from None
    relay = Relay(upstream, hosts, state)
    peers = Peers()
    stop = note_stop_signals()
    with ExitStack() as stack:
        stack.callback(state.save)
        pool = stack.enter_context(
            ThreadPoolExecutor(1 + len(given.https + given.http + given.dns))
        )
        stack.callback(time.sleep, 0.1)  # for the last replies to be sent
        stack.callback(relay.wait_until_idle, DRAIN_SECONDS)
        listeners = _listen(pool, stack, given, relay, peers)
        running = Deadline()
        stack.callback(running.cancel)
        janitor = submit(pool, Janitor(relay, given.record_lifetime).run, running)
        places = ", ".join(listener.place for listener in listeners)
        logger.info("Serving %s, for the hosts in %s", places, given.hosts)
        while not stop.is_set():
            time.sleep(ROUND_SECONDS)
            peers.drop_idle()
            STRANGERS.report()
            state.save()
            _stop_if_dead(listeners, janitor)
    logger.info("Stopped.")
    return 0


def _check_flags(given: Namespace) -> None:
    if not (given.https or given.http or given.dns):
        given.refuse("give at least one of --https, --http and --dns")
    if len({bool(given.https), bool(given.cert), bool(given.key)}) > 1:
        given.refuse("--https, --cert and --key go together")
    if not all(ipaddress.ip_address(at.host).is_loopback for at in given.http):
        given.refuse("--http sends secrets in the clear, so it binds only to loopback: use --https")
    if given.dns and (dns.version.MAJOR, dns.version.MINOR) < (2, 3):
        raise FreensError("--dns needs dnspython 2.3 or later.", INSTALL)


def _settings(credentials: str | None) -> Settings:
    settings = load_settings(credentials)
    return dataclasses.replace(
        settings,
        retry_timeout=min(settings.retry_timeout, RETRY_SECONDS),
        http_timeout=min(settings.http_timeout, CALL_SECONDS),
    )


def _listen(
    pool: ThreadPoolExecutor, stack: ExitStack, given: Namespace, relay: Relay, peers: Peers
) -> list[Listener]:
    def start(kind: str, at: Endpoint) -> Any:
        if kind == "dns":
            return DnsServer(at, relay, peers)
        try:
            from ..relay.http_server import HttpServer, Tls
        except ImportError:
            raise FreensError("The relay's HTTP server, cheroot, is missing.", INSTALL) from None
        tls = Tls(given.cert, given.key) if kind == "https" else None
        return HttpServer(at, Application(relay, peers), peers, tls)

    listeners = []
    for kind in ("https", "http", "dns"):
        for at in dict.fromkeys(getattr(given, kind)):
            place = f"at {at.host} port {at.port}"
            try:
                server = start(kind, at)
            except OSError as error:
                raise FreensError(f"Cannot listen {place}: {error}.") from None
            stack.callback(server.stop)
            listeners.append(Listener(f"{kind} {place}", submit(pool, server.serve), server.socket))
    return listeners


def _stop_if_dead(listeners: list[Listener], janitor: Future[None]) -> None:
    remedy = "Stopping, so that the service manager starts the relay again."
    for listener in listeners:
        if not listener.is_alive:
            raise FreensError(f"The listener for {listener.place} has died.", remedy)
    if janitor.done():
        raise FreensError("The removal of expired records has died.", remedy)
