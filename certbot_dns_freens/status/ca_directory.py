"""The names by which CAA records allow a CA, from its directory (RFC 8555, 7.1.1)."""

from __future__ import annotations

import json
import queue
import threading
from urllib.parse import urlsplit

from ..freens.errors import FreensError, Unanswered
from ..freens.http import BoundedSession, Response
from ..freens.names import parse_name, show

DIRECTORY_SECONDS = 10
MAX_DIRECTORY_BYTES = 64 * 1024
NAME_IT = "Check the records yourself, or give the CA's name with --ca."


def fetch_ca_names(directory: str) -> list[str]:
    """Return the CA's names, or raise the reason why they cannot be told. It takes no account."""
    if not directory.startswith("https://"):
        raise FreensError("the settings do not give the URL of its directory", NAME_IT)
    response = _get_in_time(directory)
    if response is None or response.status >= 400:
        raise Unanswered("its directory did not answer", f"Check its URL. {NAME_IT}")
    try:
        listed = json.loads(response.content)["meta"]["caaIdentities"]
        if listed and isinstance(listed, list):
            return [show(parse_name(name)) for name in listed]
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError, FreensError):
        pass
    host = urlsplit(directory).hostname
    raise FreensError(f"the directory at {host} gives no names for CAA", NAME_IT)


def _get_in_time(url: str) -> Response | None:
    """Return the answer, if it comes within the limits.

    A socket's timeout is for each read alone, so a thread is left behind with one that trickles.
    """
    answers: queue.SimpleQueue[Response | None] = queue.SimpleQueue()
    threading.Thread(target=lambda: answers.put(_get(url)), daemon=True).start()
    try:
        return answers.get(timeout=DIRECTORY_SECONDS)
    except queue.Empty:
        return None


def _get(url: str) -> Response | None:
    with BoundedSession() as session:
        session.auth = lambda request: request  # this keeps ~/.netrc out of it
        try:
            return session.fetch("GET", url, MAX_DIRECTORY_BYTES, timeout=DIRECTORY_SECONDS)
        except (OSError, ValueError):  # their text may hold a password
            return None
