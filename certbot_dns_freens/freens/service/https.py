"""One API call, with its deadline, size limit and retries. The key leaves from here alone."""

from __future__ import annotations

import itertools
import json
import logging
import random
import re
import ssl
import time
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ... import __version__
from ..errors import FreensError
from ..run import TICK_SECONDS, Run
from ..settings import Settings
from ..threads import SETTLE_SECONDS, Threads
from .lanes import Lane, Lanes

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 3  # for each address, so that one that swallows packets gives way to the next
MAX_BACKOFF_SECONDS = 8
MAX_RETRY_AFTER_SECONDS = 60
LAST_CALL_SECONDS = 5  # past the budget, for records that have not had their one try
MAX_RESPONSE_BYTES = 16 * 1024 * 1024
MAX_ERROR_BYTES = 64 * 1024
MAX_QUOTED_CHARACTERS = 200
CHECK_URL = "Check the api_url setting and any proxy, or try again later."


class ApiError(FreensError):
    """`status` is None unless the API itself has answered."""

    def __init__(self, problem: str, remedy: str, status: int | None = None) -> None:
        super().__init__(problem, remedy)
        self.status = status


class Transient(ApiError):
    """Worth another attempt."""

    retry_after = 0.0


class Https:
    def __init__(self, settings: Settings, threads: Threads) -> None:
        self._settings = settings
        self._threads = threads
        self._lanes = Lanes()

    def close(self) -> None:
        self._lanes.close()

    def call(self, method: str, path: str, run: Run, body: dict[str, Any] | None = None) -> bytes:
        """Return the body of a 2xx answer.

        A POST that may have been stored is not repeated: it raises `Transient`. urllib3's own
        retries cannot share a budget or a pause, or be stopped.
        """
        for failures in itertools.count(1):
            try:
                content = self._attempt(method, path, run, body)
                break
            except Transient as error:
                if method == "POST" and error.status != 429:
                    raise
                self.back_off(error, failures, run)
        run.succeeded(f"{method} {path} {body}")
        return content

    def back_off(self, error: Transient, failures: int, run: Run) -> None:
        """Pause before the next attempt, or give up."""
        run.check()
        is_first = run.failed(error)
        if run.patience <= 0:
            raise _given_up(error, run)
        if error.retry_after > min(run.patience + 1, MAX_RETRY_AFTER_SECONDS):
            raise _too_long(error.retry_after, run)
        if is_first:
            run.progress(f"{error.diagnosis.problem} Waiting, and retrying for {run.budget} s")
        usual = min(2 ** min(failures - 2, 9), MAX_BACKOFF_SECONDS) * random.uniform(0.8, 1.2)
        # Those that were all told the same time must not all come back at it.
        asked = error.retry_after and error.retry_after + random.random()
        pause = min(asked or usual, run.patience)
        if error.status in (429, 503):  # that is about the service, not about this call
            self._lanes.hold_back(pause)
        run.sleep(pause)

    def redact(self, text: str) -> str:
        return text.replace(self._settings.api_key, "[key]")

    def _attempt(self, method: str, path: str, run: Run, body: dict[str, Any] | None) -> bytes:
        failure = run.last_failure
        if isinstance(failure, ApiError) and run.patience < -LAST_CALL_SECONDS:
            raise _given_up(failure, run)
        if self._lanes.pause > max(run.patience, 0) + 2:
            raise _too_long(self._lanes.pause, run)
        lane = self._lanes.take(run)
        started, outcome = time.monotonic(), "abandoned"
        try:
            response, content = self._within_deadline(lane, method, path, run, body)
            outcome = f"HTTP {response.status_code}, {len(content)} bytes"
        except ApiError as error:
            outcome = error.diagnosis.problem
            raise
        finally:
            subject = f" ({body['name']} {body['type']})" if body else ""
            took = time.monotonic() - started
            logger.debug("API %s %s%s, %.0f ms: %s", method, path, subject, took * 1000, outcome)
        if 200 <= response.status_code < 300:
            return content
        raise self._refusal(f"{method} {path}", response, content)

    def _within_deadline(
        self, lane: Lane, method: str, path: str, run: Run, body: dict[str, Any] | None
    ) -> tuple[requests.Response, bytes]:
        """requests times each read, so only a thread bounds an answer that trickles in."""
        seconds = self._settings.http_timeout
        deadline = time.monotonic() + seconds
        try:
            exchange = self._threads.spawn(self._exchange, lane, method, path, body)
        except FreensError:
            self._lanes.give_back(lane)
            raise
        try:
            while not wait([exchange], TICK_SECONDS).done and time.monotonic() < deadline:
                if run.stopped:
                    deadline = min(deadline, time.monotonic() + SETTLE_SECONDS * (method != "GET"))
        finally:
            if not (finished := exchange.done()):
                lane.abort()
            exchange.add_done_callback(lambda _: self._lanes.give_back(lane))
        try:
            if finished:
                return exchange.result()
        except requests.ReadTimeout:
            pass
        except (OSError, ValueError) as error:
            raise self._connection_error(error) from None
        problem = f"The FreeNS API did not answer {method} {path} within {seconds} s."
        raise Transient(problem, "Try again later, or raise http_timeout.")

    def _exchange(
        self, lane: Lane, method: str, path: str, body: dict[str, Any] | None
    ) -> tuple[requests.Response, bytes]:
        seconds = self._settings.http_timeout
        content = bytearray()
        with lane.request(
            method,
            self._settings.api_url + path,
            json=body,
            auth=self._sign,  # which also keeps requests from sending a login from ~/.netrc
            timeout=(min(CONNECT_SECONDS, seconds / 2), seconds),
            stream=True,
        ) as answer:
            for chunk in answer.iter_content(16 * 1024):
                content += chunk
                if len(content) > MAX_RESPONSE_BYTES:
                    raise ApiError(
                        f"The answer to {method} {path} is over the limit of "
                        f"{MAX_RESPONSE_BYTES // 1024**2} MiB.",
                        CHECK_URL,
                    )
            # urllib3 1 does not notice an early end, and with no stated length nothing does.
            unsized = "Content-Length" not in answer.headers and method == "GET"
            unclosed = content[:1] == b"{" and not content[-99:].rstrip().endswith(b"}")
            if answer.raw.length_remaining or (unsized and unclosed):
                raise Transient(f"The answer to {method} {path} was cut short.", CHECK_URL)
        return answer, bytes(content)

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["X-API-Key"] = self._settings.api_key
        request.headers["Accept"] = "application/json"
        request.headers["User-Agent"] = f"certbot-dns-freens/{__version__}"
        return request

    def _refusal(self, call: str, response: requests.Response, content: bytes) -> ApiError:
        status = response.status_code
        detail = f"HTTP {status}{self._error_text(content)}"
        problem = f"The FreeNS API answered {call} with {detail}."
        if status in (408, 429) or status >= 500:
            error = Transient(problem, "Try again later.", status)
            with suppress(InvalidHeader, ValueError, OverflowError):
                header = response.headers.get("Retry-After", "0")
                error.retry_after = float(Retry().parse_retry_after(header))
            if error.retry_after:
                self._lanes.hold_back(min(error.retry_after, MAX_RETRY_AFTER_SECONDS))
            return error
        if status < 400:
            return ApiError(problem, f"Redirects are not followed. {CHECK_URL}", status)
        is_page = "html" in response.headers.get("Content-Type", "") and content[:1] != b"{"
        if is_page or content.lstrip()[:1] == b"<":
            return ApiError(
                f"The answer to {call} is not the API's: it is a web page, with HTTP {status}.",
                f"A firewall or a proxy may be in the way. {CHECK_URL}",
            )
        if status == 401 or (status == 403 and call.startswith("GET")):
            looks_like_path = re.fullmatch(r"[.~]*/[\w./-]+", self._settings.api_key)
            return ApiError(
                f"FreeNS rejected the API key ({detail}).",
                "Check dns_freens_api_key or FREENS_API_KEY against your FreeNS account, or your "
                f"relay's grant. This one is from: {self._settings.key_source}."
                + (" It looks like the path of a file." if looks_like_path else ""),
                status,
            )
        return ApiError(problem, "Check the zone in your account, and api_url.", status)

    def _connection_error(self, error: BaseException) -> ApiError:
        cause = error
        while cause.__context__ and not isinstance(cause, ssl.SSLError):
            cause = cause.__context__
        problem = f"Cannot reach {self._settings.api_url}: {self._quote(str(cause))}."
        if isinstance(cause, ssl.SSLCertVerificationError):
            return ApiError(problem, "Check the clock, or name your CA in REQUESTS_CA_BUNDLE.")
        if isinstance(error, ValueError) or not isinstance(error, requests.RequestException):
            return ApiError(problem, "Check api_url, HTTPS_PROXY and REQUESTS_CA_BUNDLE.")
        return Transient(problem, "Check the network and any proxy, or try again later.")

    def _error_text(self, content: bytes) -> str:
        try:
            return ": " + self._quote(str(json.loads(content[:MAX_ERROR_BYTES])["error"]))
        except (ValueError, LookupError, TypeError, RecursionError):
            return ""

    def _quote(self, text: str) -> str:
        # Redact first: a cut could leave part of the key unrecognised.
        return self.redact(text)[:MAX_QUOTED_CHARACTERS].rstrip(".")


def _given_up(error: ApiError, run: Run) -> ApiError:
    problem = f"{error.diagnosis.problem} Gave up after {run.budget} s of retries."
    return ApiError(problem, error.diagnosis.remedy, error.status)


def _too_long(pause: float, run: Run) -> ApiError:
    limit = min(run.budget, MAX_RETRY_AFTER_SECONDS)
    return ApiError(
        f"The FreeNS API asks for a pause of {pause:.0f} s (Retry-After), "
        f"which would take the retries over the limit of {limit} s.",
        "Try again later.",
        429,
    )
