"""What a failed API call means: an error of the right type, with a remedy and without the key."""

from __future__ import annotations

import json
import re
import ssl
from collections.abc import Mapping
from typing import NamedTuple

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ..errors import ApiError, KeyRejected, RateLimited, Transient
from ..settings import Settings

MAX_ERROR_BYTES = 64 * 1024
MAX_QUOTED_CHARACTERS = 200
CHECK_URL = "Check the api_url setting and any proxy, or try again later."
RATE_LIMIT_WORDS = re.compile(
    r"rate.?limit|too many (requests|calls)|throttl|slow down|слишком (много запросов|часто)",
    re.IGNORECASE,
)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


def status_error(call: str, response: Response, settings: Settings) -> ApiError:
    status = response.status
    detail = f"HTTP {status}"
    if text := _error_text(response):
        detail += f": {_quote(text, settings)}"
    problem = f"The FreeNS API answered {call} with {detail}."
    if status < 400:
        return ApiError(problem, f"Redirects are not followed. {CHECK_URL}", status)
    if status >= 500 or status == 408:
        return _with_retry_after(Transient(problem, "Try again later.", status), response)
    if _is_rate_limit(response):
        return _with_retry_after(RateLimited(problem, "Try again later.", status), response)
    if _is_web_page(response):
        return ApiError(
            f"The answer to {call} is not the API's: it is a web page, with HTTP {status}.",
            f"A firewall or a proxy may be in the way. {CHECK_URL}",
        )
    if status == 401 or (status == 403 and call.startswith("GET")):
        return KeyRejected(f"FreeNS rejected the API key ({detail}).", key_remedy(settings), status)
    return ApiError(problem, "Check the zone in your account, and api_url.", status)


def key_remedy(settings: Settings) -> str:
    remedy = (
        "Check dns_freens_api_key or FREENS_API_KEY against your FreeNS account, or your "
        f"relay's grant. This one is from: {settings.key_source}."
    )
    if re.fullmatch(r"[.~]*/[\w./-]+", settings.api_key):
        remedy += " It looks like the path of a file."
    return remedy


def connection_error(error: BaseException, settings: Settings) -> ApiError:
    cause = error
    while cause.__context__ and not isinstance(cause, ssl.SSLError):
        cause = cause.__context__
    problem = f"Cannot reach {settings.api_url}: {_quote(str(cause), settings)}."
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ApiError(problem, "Check the clock, or name your CA in REQUESTS_CA_BUNDLE.")
    if isinstance(error, ValueError) or not isinstance(error, requests.RequestException):
        return ApiError(problem, "Check api_url, HTTPS_PROXY and REQUESTS_CA_BUNDLE.")
    return Transient(problem, "Check the network and any proxy, or try again later.")


def _is_rate_limit(response: Response) -> bool:
    """Services give a rate limit all kinds of status."""
    if response.status in (420, 429) or "Retry-After" in response.headers:
        return True
    page = response.content[:MAX_ERROR_BYTES].decode(errors="replace")
    return bool(RATE_LIMIT_WORDS.search(_error_text(response) or page))


def _is_web_page(response: Response) -> bool:
    first_character = response.content.lstrip()[:1]
    says_html = "html" in response.headers.get("Content-Type", "")
    return first_character == b"<" or (says_html and first_character != b"{")


def _with_retry_after(error: Transient, response: Response) -> Transient:
    try:
        error.retry_after = Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (InvalidHeader, ValueError, OverflowError):
        error.retry_after = 0
    return error


def _error_text(response: Response) -> str:
    try:
        return str(json.loads(response.content[:MAX_ERROR_BYTES])["error"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""


def _quote(text: str, settings: Settings) -> str:
    # Redact first: a cut could leave part of the key unrecognised.
    return settings.redact(text)[:MAX_QUOTED_CHARACTERS].rstrip(".")
