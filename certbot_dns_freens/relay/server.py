"""Start the relay, and run it until it gets a stop signal or one of its threads fails."""

from __future__ import annotations

import dataclasses
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from ..console import logger
from ..freens.deadline import Deadline
from ..freens.errors import FreensError
from ..freens.names import Endpoint
from ..freens.settings import Settings, load_settings
from ..freens.threads import submit
from ..signals import set_event_on_stop_signals
from .cleanup import RecordCleaner
from .hosts_file import HostsFile
from .refusals import UNAUTHENTICATED_LOG
from .relay import Relay
from .sockets import ConnectionTracker, DnsServer
from .state import State
from .upstream import Upstream

RETRY_SECONDS = 20
# The timeout for one API request. It leaves time to retry before the host's request times out.
CALL_SECONDS = 9
DRAIN_SECONDS = 10
POLL_SECONDS = 0.2
STOPPING = "The relay is exiting, so that the service manager can restart it."
INSTALL = (
    "To install the relay's dependencies, run `pip install '.[relay]'` in the certbot-dns-freens "
    "source directory. Use the same pip that installed freens-acme."
)


class Listener(NamedTuple):
    kind: str  # https, http or dns
    at: Endpoint
    pair: tuple[Path, Path] | None = None  # The TLS certificate and private key, for https only.

    def __str__(self) -> str:
        return f"{self.kind} at {self.at.host} port {self.at.port}"


def open_relay(credentials: str | None, hosts_file: Path, state_file: Path) -> Relay:
    """Load the credentials, the list of clients and the state file, and return the relay.

    `credentials` is the path of the FreeNS credentials file. `hosts_file` lists the relay's
    clients.

    Raise an error if one of the files is invalid, or if the state file cannot be written.
    """
    upstream = Upstream(lambda: _settings(credentials))
    state = State(state_file)
    hosts = HostsFile(hosts_file, had_hosts=bool(state.activity or state.owned_records()))
    try:
        state.write()
    except FreensError as error:
        remedy = "Use --state to choose a state file that the relay can write."
        raise FreensError(str(error), remedy) from None
    return Relay(upstream, hosts, state)


def serve(relay: Relay, listeners: Sequence[Listener], record_lifetime: int) -> None:
    """Serve requests until the process gets a stop signal.

    Raise an error if a listener, or the thread that removes expired records, stops unexpectedly.
    """
    tracker = ConnectionTracker()
    stop = set_event_on_stop_signals()
    running = Deadline()
    with ExitStack() as stack:
        stack.callback(relay.state.save)
        pool = stack.enter_context(ThreadPoolExecutor(1 + len(listeners)))
        stack.callback(time.sleep, 0.1)  # Allow time to send the last replies.
        stack.callback(relay.wait_until_idle, DRAIN_SECONDS)
        stack.callback(running.cancel)
        servers = {}
        for listener in listeners:
            server = _listen(listener, relay, tracker)
            stack.callback(server.stop)
            servers[listener] = server, submit(pool, server.serve)
        cleaner = submit(pool, RecordCleaner(relay, record_lifetime).run, running)
        places = ", ".join(map(str, listeners))
        logger.info("Serving %s, for the hosts in %s", places, relay.hosts.path)
        while not stop.is_set():
            time.sleep(POLL_SECONDS)
            tracker.drop_idle()
            UNAUTHENTICATED_LOG.report()
            relay.state.save()
            for listener, (server, task) in servers.items():
                if task.done() or not _is_listening(server.socket):
                    raise FreensError(
                        f"The relay unexpectedly stopped listening for {listener}.", STOPPING
                    )
            if cleaner.done():
                raise FreensError(
                    "The thread that removes expired records stopped unexpectedly.", STOPPING
                )
    logger.info("Stopped.")


def _settings(credentials: str | None) -> Settings:
    settings = load_settings(credentials)
    return dataclasses.replace(
        settings,
        retry_timeout=min(settings.retry_timeout, RETRY_SECONDS),
        http_timeout=min(settings.http_timeout, CALL_SECONDS),
    )


def _listen(listener: Listener, relay: Relay, tracker: ConnectionTracker) -> Any:
    kind, at, pair = listener
    try:
        if kind == "dns":
            return DnsServer(at, relay, tracker)
        from .web import HttpServer, Tls

        return HttpServer(at, relay, tracker, Tls(*pair) if pair else None)
    except ImportError:
        raise FreensError(
            "The relay needs the Python package cheroot to serve HTTP, but cheroot is not "
            "installed.",
            INSTALL,
        ) from None
    except OSError as error:
        raise FreensError(f"Cannot listen at {at.host} port {at.port}: {error}.") from None


def _is_listening(sock: socket.socket) -> bool:
    """Return True if the socket is still listening for connections.

    The HTTP server library, cheroot, does not detect that a socket has stopped listening. Without
    this check, cheroot would keep trying to accept connections forever.
    """
    return sock.fileno() >= 0 and bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
