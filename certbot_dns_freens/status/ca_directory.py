"""Look up the domain names that identify a CA in CAA records.

A CA publishes these names in the `caaIdentities` field of its ACME directory (RFC 8555, 7.1.1).
"""

from __future__ import annotations

import json
from urllib.parse import urlsplit

from ..freens.deadline import Deadline
from ..freens.errors import FreensError, Unanswered
from ..freens.http import BoundedSession, Response
from ..freens.names import parse_name, show
from .time_limit import call_with_time_limit

DIRECTORY_SECONDS = 10
MAX_DIRECTORY_BYTES = 64 * 1024
CHECK_MANUALLY = (
    "Check the CAA records yourself, or pass the CA's CAA identifier to `freens-acme status` with "
    "--ca."
)


def fetch_ca_names(directory: str, deadline: Deadline) -> list[str]:
    """Return the domain names that identify a CA in CAA records, such as letsencrypt.org.

    `directory` is the CA's ACME directory URL. The request needs no ACME account.

    If the names cannot be fetched, raise a `FreensError`. The error's text gives only the reason,
    so that the caller can use that text as part of a longer message.
    """
    if not directory.startswith("https://"):
        raise FreensError(
            "the certificate's configuration has no ACME directory URL for the CA", CHECK_MANUALLY
        )
    try:
        response = call_with_time_limit(lambda: _get(directory), DIRECTORY_SECONDS, deadline)
    except (OSError, ValueError):  # The error's text is not shown, because it may hold a password.
        response = None
    if response is None or response.status >= 400:
        raise Unanswered(
            "the CA's ACME directory did not answer",
            "The ACME directory URL in the certificate's configuration might be wrong, or the CA "
            f"might be down. {CHECK_MANUALLY}",
        )
    try:
        listed = json.loads(response.content)["meta"]["caaIdentities"]
        if listed and isinstance(listed, list):
            return [show(parse_name(name)) for name in listed]
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError, FreensError):
        pass
    host = urlsplit(directory).hostname
    raise FreensError(
        f"the response from the ACME server {host} has no CAA identifier (caaIdentities)",
        CHECK_MANUALLY,
    )


def _get(url: str) -> Response | None:
    with BoundedSession() as session:
        session.auth = lambda request: request  # This stops requests from reading ~/.netrc.
        return session.fetch("GET", url, MAX_DIRECTORY_BYTES, timeout=DIRECTORY_SECONDS)
