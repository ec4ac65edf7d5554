"""The names by which CAA records allow a CA, from its directory (RFC 8555, 7.1.1)."""

from __future__ import annotations

import json
from urllib.parse import urlsplit

import requests
import urllib3

from ..freens.errors import FreensError, Unanswered
from ..freens.names import parse_name, show

DIRECTORY_SECONDS = 10
MAX_DIRECTORY_BYTES = 64 * 1024
NAME_IT = "Check the records yourself, or give the CA's name with --ca."


def fetch_ca_names(directory: str) -> list[str]:
    """Return the CA's names, or raise the reason why they cannot be told. It takes no account."""
    if not directory.startswith("https://"):
        raise FreensError("the settings do not give the URL of its directory", NAME_IT)
    try:
        host = urlsplit(directory).hostname
        # The empty `auth` keeps ~/.netrc out of it.
        with requests.get(
            directory, auth=lambda request: request, timeout=DIRECTORY_SECONDS, stream=True
        ) as response:
            response.raise_for_status()
            content = json.loads(response.raw.read(MAX_DIRECTORY_BYTES, decode_content=True))
    except (OSError, ValueError, urllib3.exceptions.HTTPError):  # their text may hold a password
        raise Unanswered("its directory did not answer", NAME_IT) from None
    try:
        listed = content["meta"]["caaIdentities"]
        if listed and isinstance(listed, list):
            return [show(parse_name(name)) for name in listed]
    except (LookupError, TypeError, AttributeError, FreensError):
        pass
    raise FreensError(f"the directory at {host} gives no names for CAA", NAME_IT)
