"""The `freens-acme grants` command, which lists the clients that can use the relay.

The output shows each client's allowed domains and recent activity. It never includes a secret.
"""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple

from ..console import logger, report
from ..freens.errors import printable
from ..freens.names import show
from ..relay.hosts_file import read_grants
from ..relay.permissions import Grant, short_hash
from ..relay.state import Activity, OwnedRecord, State, default_path
from ..times import timestamp
from . import DEFAULT_HOSTS_FILE
from .output import gauge

# This must match the --state option in freens-relay.service.
SERVICE_STATE_FILE = Path("/var/lib/freens-relay/state")


class Host(NamedTuple):
    grant: Grant
    activity: Activity
    records: list[OwnedRecord]

    @property
    def overlap_ends(self) -> float | None:
        return self.grant.overlap_ends if len(self.grant.secrets) > 1 else None

    @property
    def uses_old_secret(self) -> bool:
        """Return True if the relay client still uses a secret that has been replaced.

        The answer is based on the last request that the relay accepted from this client.
        """
        return self.activity.secret_used not in ("", short_hash(self.grant.secret))


def run(args: Namespace) -> int:
    grants = read_grants(args.hosts)
    state = State(_state_path(args))
    hosts = {}
    for name, grant in sorted(grants.items()):
        hosts[name] = Host(grant, state.activity.get(name, Activity(time.time())), [])
    for owned in state.owned_records():
        if owned.is_confirmed and owned.host in hosts:
            hosts[owned.host].records.append(owned)
    if args.json:
        report(json.dumps({"hosts": list(map(_as_json, hosts.values()))}, indent=2))
    elif args.prometheus:
        report("\n".join(_metrics(list(hosts.values()))))
    else:
        report(
            "\n\n".join(map(_as_text, hosts.values())) or f"No hosts are listed in {args.hosts}."
        )
    return 0


def _state_path(args: Namespace) -> Path:
    path: Path = args.state or default_path(args.hosts)
    if not (args.state or path.exists()) and args.hosts == DEFAULT_HOSTS_FILE:
        path = SERVICE_STATE_FILE
    if not os.path.exists(path):
        logger.warning(
            "The relay's state file %s was not found, so the hosts' challenges, refusals and "
            "records cannot be shown. If the relay uses another file, pass its path with --state.",
            path,
        )
    return path


def _optional_timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else timestamp(seconds)


def _as_text(host: Host) -> str:
    activity = host.activity
    refusal = "none"
    if activity.refused_at:
        refusal = f"{timestamp(activity.refused_at)}, reason: {activity.refusal}"
    rows = [
        ("names", ", ".join(host.grant.names) or "none"),
        ("last challenge", _optional_timestamp(activity.challenged_at) or "none"),
        ("last refusal", printable(refusal)),
        ("live records", str(len(host.records))),
    ]
    rows += [("", owned.line) for owned in host.records]
    if host.overlap_ends or host.uses_old_secret:
        use = "still in use" if host.uses_old_secret else "not used by the last request"
        end = f"valid until {timestamp(host.overlap_ends)}" if host.overlap_ends else "expired"
        rows.append(("old secret", f"{use}; {end}"))
    return "\n".join([host.grant.host, *(f"  {label:16}{text}" for label, text in rows)])


def _as_json(host: Host) -> dict[str, Any]:
    activity = host.activity
    refusal = None
    if activity.refused_at:
        refusal = {"time": timestamp(activity.refused_at), "reason": activity.refusal}
    records = [
        {"name": show(owned.record_name), "value": owned.value, "added": timestamp(owned.made_at)}
        for owned in host.records
    ]
    return {
        "host": host.grant.host,
        "names": host.grant.names,
        "last_challenge": _optional_timestamp(activity.challenged_at),
        "last_refusal": refusal,
        "records": records,
        "uses_old_secret": host.uses_old_secret,
        "old_secret_until": _optional_timestamp(host.overlap_ends),
    }


def _metrics(hosts: Sequence[Host]) -> Iterator[str]:
    def each_host(name: str, meaning: str, value_of: Callable[[Host], float | None]) -> str:
        values = [({"host": host.grant.host}, value_of(host)) for host in hosts]
        samples = [(labels, value) for labels, value in values if value is not None]
        return gauge(f"relay_host_{name}", meaning, samples)

    yield gauge(
        "relay_timestamp_seconds", "Unix time when these metrics were written.", [({}, time.time())]
    )
    yield each_host(
        "last_challenge_timestamp_seconds",
        "Unix time of the host's last challenge. For a host with no challenge yet, the time when "
        "the relay first read the host's grant.",
        lambda host: host.activity.challenged_at or host.activity.known_since,
    )
    yield each_host(
        "last_refusal_timestamp_seconds",
        "Unix time when the relay last refused a request from the host.",
        lambda host: host.activity.refused_at,
    )
    yield each_host(
        "records",
        "Number of TXT records that the host has added and that are not yet removed.",
        lambda host: len(host.records),
    )
    yield each_host(
        "uses_old_secret",
        "1 if the host's last accepted request used a secret that has been replaced, otherwise 0.",
        lambda host: host.uses_old_secret,
    )
