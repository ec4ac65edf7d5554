"""`freens-acme serve`: run the relay until it is told to stop, or a part of it dies."""

from __future__ import annotations

import dataclasses
import ipaddress
import logging
import socket
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import dns.version

from ..command import logger, note_stop_signals
from ..freens.deadline import Deadline
from ..freens.errors import FreensError
from ..freens.names import Endpoint
from ..freens.settings import Settings, load_settings
from ..freens.threads import submit
from ..relay.hosts_file import Hosts
from ..relay.janitor import Janitor
from ..relay.link import FreensLink
from ..relay.refusals import STRANGERS
from ..relay.relay import Relay
from ..relay.sockets import DnsServer, Peers
from ..relay.state import State, default_path

KINDS = ("https", "http", "dns")
RETRY_SECONDS = 20
CALL_SECONDS = 9  # so that a call that hangs can be made again within a request's time
DRAIN_SECONDS = 10
ROUND_SECONDS = 0.2
STOPPING = "Stopping, so that the service manager starts the relay again."
INSTALL = (
    "Install the extra: `pip install '.[relay]'` in the project's folder, with the pip of this "
    "installation."
)


def run(args: Namespace) -> int:
    _check_flags(args)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    link = FreensLink(lambda: _settings(args.credentials))
    state = State(args.state or default_path(args.hosts))
    hosts = Hosts(args.hosts, had_hosts=bool(state.activity or state.claims()))
    try:
        state.write()
    except FreensError as error:
        remedy = "Name a file that the relay can write with --state."
        raise FreensError(str(error), remedy) from None
    relay = Relay(link, hosts, state)
    peers = Peers()
    stop = note_stop_signals()
    running = Deadline()
    places = [(kind, at) for kind in KINDS for at in dict.fromkeys(getattr(args, kind))]
    with ExitStack() as stack:
        stack.callback(state.save)
        pool = stack.enter_context(ThreadPoolExecutor(1 + len(places)))
        stack.callback(time.sleep, 0.1)  # for the last replies to be sent
        stack.callback(relay.wait_until_idle, DRAIN_SECONDS)
        stack.callback(running.cancel)
        listeners = {}
        for kind, at in places:
            server = _listen(args, kind, at, relay, peers)
            stack.callback(server.stop)
            listeners[f"{kind} at {at.host} port {at.port}"] = server, submit(pool, server.serve)
        janitor = submit(pool, Janitor(relay, args.record_lifetime).run, running)
        logger.info("Serving %s, for the hosts in %s", ", ".join(listeners), args.hosts)
        while not stop.is_set():
            time.sleep(ROUND_SECONDS)
            peers.drop_idle()
            STRANGERS.report()
            state.save()
            for place, (server, task) in listeners.items():
                if task.done() or not _is_listening(server.socket):
                    raise FreensError(f"The listener for {place} has died.", STOPPING)
            if janitor.done():
                raise FreensError("The removal of expired records has died.", STOPPING)
    logger.info("Stopped.")
    return 0


def _check_flags(args: Namespace) -> None:
    if not (args.https or args.http or args.dns):
        args.refuse("give at least one of --https, --http and --dns")
    if len({bool(args.https), bool(args.cert), bool(args.key)}) > 1:
        args.refuse("--https, --cert and --key go together")
    if not all(ipaddress.ip_address(at.host).is_loopback for at in args.http):
        args.refuse("--http sends secrets in the clear, so it binds only to loopback: use --https")
    if args.dns and (dns.version.MAJOR, dns.version.MINOR) < (2, 3):
        raise FreensError("--dns needs dnspython 2.3 or later.", INSTALL)


def _settings(credentials: str | None) -> Settings:
    settings = load_settings(credentials)
    return dataclasses.replace(
        settings,
        retry_timeout=min(settings.retry_timeout, RETRY_SECONDS),
        http_timeout=min(settings.http_timeout, CALL_SECONDS),
    )


def _listen(args: Namespace, kind: str, at: Endpoint, relay: Relay, peers: Peers) -> Any:
    try:
        if kind == "dns":
            return DnsServer(at, relay, peers)
        from ..relay.web import HttpServer, Tls

        return HttpServer(at, relay, peers, Tls(args.cert, args.key) if kind == "https" else None)
    except ImportError:
        raise FreensError("The relay's HTTP server, cheroot, is missing.", INSTALL) from None
    except OSError as error:
        raise FreensError(f"Cannot listen at {at.host} port {at.port}: {error}.") from None


def _is_listening(sock: socket.socket) -> bool:
    """Tell whether a socket still listens. cheroot would go on trying one that does not."""
    return sock.fileno() >= 0 and bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
