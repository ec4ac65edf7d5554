"""Turning a failed API request into an error of the right type, with a remedy and no secret."""

from __future__ import annotations

import json
import re
import ssl
from collections.abc import Mapping
from typing import NamedTuple

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from .errors import ApiError, KeyRejected, RateLimited, Transient, WebPage
from .settings import Settings

MAX_ERROR_BYTES = 64 * 1024
MAX_QUOTED_CHARACTERS = 200
CHECK_URL = "Check the api_url setting and any proxy, or try again later."
RELAY_REALM = 'realm="freens-acme"'  # in WWW-Authenticate, when a relay refuses a secret
# Phrases, or a first word: an error may quote a record's name, which can hold any word.
RATE_LIMIT_WORDS = re.compile(
    r"^(rate.?limit|throttl)(?!\S*\.\w)|rate limit|too many (requests|calls)|slow down"
    r"|(is|was|being) throttled|слишком (много запросов|часто)",
    re.IGNORECASE,
)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


def check_response(method: str, path: str, response: Response, settings: Settings) -> None:
    """Raise the error that a response stands for, unless it is the API's own success."""
    status = response.status
    call = f"{method} {path}"
    is_markup = response.content.lstrip().startswith(b"<")
    if 200 <= status < 300:
        if is_markup and method != "GET":
            raise _web_page(call, status)
        return
    text = _error_text(response)
    detail = f"HTTP {status}: {_quote(text, settings)}" if text else f"HTTP {status}"
    problem = f"The FreeNS API answered {call} with {detail}."
    if status < 400:
        raise ApiError(problem, f"Redirects are not followed. {CHECK_URL}", status)
    if status >= 500 or status == 408:
        raise _with_retry_after(Transient(problem, "Try again later.", status), response)
    if status in (420, 429) or "Retry-After" in response.headers or RATE_LIMIT_WORDS.search(text):
        raise _with_retry_after(RateLimited(problem, "Try again later.", status), response)
    if is_markup or ("html" in response.headers.get("Content-Type", "") and not text):
        raise _web_page(call, status)
    if RELAY_REALM in response.headers.get("WWW-Authenticate", ""):
        problem = f"The relay refused this host's secret ({detail})."
        raise KeyRejected(problem, key_remedy(settings), status)
    if status == 401 or (status == 403 and method == "GET"):
        raise KeyRejected(f"FreeNS rejected the API key ({detail}).", key_remedy(settings), status)
    raise ApiError(problem, "Check the zone in your account, and api_url.", status)


def key_remedy(settings: Settings) -> str:
    remedy = (
        "Check dns_freens_api_key or FREENS_API_KEY against your FreeNS account, or your "
        f"relay's grant. This one is from: {settings.key_source}."
    )
    if re.fullmatch(r"[.~]*/[\w./-]+", settings.api_key):
        remedy += " It looks like the path of a file."
    return remedy


def connection_error(error: BaseException, settings: Settings) -> ApiError:
    """Return the error for a request that got no response."""
    check_settings = "Check api_url, HTTPS_PROXY and REQUESTS_CA_BUNDLE."
    cause = error
    while cause.__context__ and not isinstance(cause, ssl.SSLError):
        cause = cause.__context__
    problem = f"Cannot reach {settings.api_url}: {_quote(str(cause), settings)}."
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ApiError(problem, "Check the clock, or name your CA in REQUESTS_CA_BUNDLE.")
    if isinstance(error, ValueError):  # its text may quote the proxy's URL, password and all
        return ApiError(f"Cannot reach {settings.api_url}: {type(error).__name__}.", check_settings)
    if not isinstance(error, requests.RequestException):
        return ApiError(problem, check_settings)
    return Transient(problem, "Check the network and any proxy, or try again later.")


def _web_page(call: str, status: int) -> WebPage:
    return WebPage(
        f"The answer to {call} is not the API's: it is a web page, with HTTP {status}.",
        f"A firewall or a proxy may be in the way. {CHECK_URL}",
    )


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
