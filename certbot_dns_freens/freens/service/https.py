"""One API call, with its deadline, size limit and retries. The key leaves from here alone."""

from __future__ import annotations

import concurrent.futures
import json
import random
import ssl
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, Callable

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ... import __version__
from ..errors import FreensError
from ..settings import Settings
from ..threads import spawn

MAX_ATTEMPTS = 5
FIRST_BACKOFF_SECONDS = 0.5
MAX_RETRY_AFTER_SECONDS = 60
MAX_RESPONSE_BYTES = 16 * 1024 * 1024
MAX_QUOTED_CHARACTERS = 200
CHECK_URL = "Check the api_url setting and any proxy, or try again later."


class ApiError(FreensError):
    def __init__(self, problem: str, remedy: str, status: int | None = None) -> None:
        super().__init__(problem, remedy)
        self.status = status


class _Transient(ApiError):
    """Worth another attempt."""


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """See no redirect, which requests would read without limit, and send the key after."""


class Https:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._session = _Session()
        self._session.headers["X-API-Key"] = settings.api_key
        self._session.headers["Accept"] = "application/json"
        self._session.headers["User-Agent"] = f"certbot-dns-freens/{__version__}"
        self._not_before = 0.0
        self._rate_limited = False
        self._turn = threading.RLock()

    def close(self) -> None:
        self._session.close()

    def call(
        self,
        method: str,
        path: str,
        body: dict[str, Any] | None = None,
        *,
        stop: threading.Event | None = None,
        took_effect: Callable[[], bool] = lambda: False,
    ) -> bytes:
        """Return the body of a 2xx answer.

        urllib3's own retries cannot refuse a long Retry-After, be stopped, or ask `took_effect`
        whether a call that seemed to fail has worked after all.
        """
        stop = stop or threading.Event()
        attempt = 0
        with ExitStack() as held:
            while True:
                attempt += 1
                if self._rate_limited:  # one caller at a time from now on, so that none starves
                    held.enter_context(self._turn)
                self._honour_retry_after(stop)
                try:
                    return self._attempt(method, path, body)
                except _Transient as error:
                    last = attempt == MAX_ATTEMPTS
                    if not last:
                        stop.wait(FIRST_BACKOFF_SECONDS * 2**attempt * random.uniform(0.4, 0.6))
                    if error.status != 429 and not stop.is_set() and took_effect():
                        return b""
                    if last:
                        problem = f"{error.diagnosis.problem} Gave up after {attempt} attempts."
                        raise ApiError(problem, error.diagnosis.remedy) from None

    def _honour_retry_after(self, stop: threading.Event) -> None:
        pause = self._not_before - time.monotonic()
        if pause > MAX_RETRY_AFTER_SECONDS:
            raise ApiError(
                f"The FreeNS API asks for a pause of {pause:.0f} s (Retry-After), "
                f"over the limit of {MAX_RETRY_AFTER_SECONDS} s.",
                "Try again later.",
            )
        if stop.wait(max(pause, 0)):
            raise ApiError("The call was abandoned.", "")

    def _attempt(self, method: str, path: str, body: dict[str, Any] | None) -> bytes:
        seconds = self._settings.http_timeout
        try:
            # requests times each read, so only a thread bounds an answer that trickles in.
            response, content = spawn(self._exchange, method, path, body).result(seconds)
        except (concurrent.futures.TimeoutError, requests.Timeout):
            problem = f"The FreeNS API did not answer {method} {path} within {seconds} s."
            raise _Transient(problem, "Try again later, or raise http_timeout.") from None
        except (OSError, ValueError) as error:
            raise self._connection_error(error) from None
        status = response.status_code
        if 200 <= status < 300:
            return content

        detail = f"HTTP {status}{self._error_text(content)}"
        if status in (401, 403):
            raise ApiError(
                f"FreeNS rejected the API key ({detail}).",
                "Check dns_freens_api_key or FREENS_API_KEY against your FreeNS account.",
                status,
            )
        problem = f"The FreeNS API answered {method} {path} with {detail}."
        if 300 <= status < 400:
            raise ApiError(problem, f"Redirects are not followed. {CHECK_URL}", status)
        if status not in (408, 429) and status < 500:
            raise ApiError(problem, "Check the zone in your account, and api_url.", status)
        self._rate_limited |= status == 429
        with suppress(InvalidHeader, ValueError, OverflowError):
            pause = Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
            self._not_before = max(self._not_before, time.monotonic() + pause)
        raise _Transient(problem, "Try again later.", status)

    def _exchange(
        self, method: str, path: str, body: dict[str, Any] | None
    ) -> tuple[requests.Response, bytes]:
        url, seconds = self._settings.api_url + path, self._settings.http_timeout
        content = bytearray()
        with self._session.request(method, url, json=body, timeout=seconds, stream=True) as answer:
            for chunk in answer.iter_content(16 * 1024):
                content += chunk
                if len(content) > MAX_RESPONSE_BYTES:
                    raise ApiError(
                        f"The answer to {method} {path} is over the limit of "
                        f"{MAX_RESPONSE_BYTES // 1024**2} MiB.",
                        CHECK_URL,
                    )
        return answer, bytes(content)

    def _connection_error(self, error: BaseException) -> ApiError:
        cause = error
        while cause.__context__ and not isinstance(cause, ssl.SSLError):
            cause = cause.__context__
        problem = f"Cannot reach {self._settings.api_url}: {self._quote(str(cause))}."
        if isinstance(cause, ssl.SSLCertVerificationError):
            return ApiError(problem, "Check the clock, or name your CA in REQUESTS_CA_BUNDLE.")
        if isinstance(error, ValueError) or not isinstance(error, requests.RequestException):
            return ApiError(problem, "Check api_url, HTTPS_PROXY and REQUESTS_CA_BUNDLE.")
        return _Transient(problem, "Check the network and any proxy, or try again later.")

    def _error_text(self, content: bytes) -> str:
        try:
            return ": " + self._quote(str(json.loads(content)["error"]))
        except (ValueError, LookupError, TypeError, RecursionError):
            return ""

    def _quote(self, text: str) -> str:
        # Redact first: a cut could leave part of the key unrecognised.
        return text.replace(self._settings.api_key, "[key]")[:MAX_QUOTED_CHARACTERS].rstrip(".")
