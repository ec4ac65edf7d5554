"""The exception for a request that the relay refuses, and the logging of refused requests."""

from __future__ import annotations

import logging
import re
import threading
import time
from http import HTTPStatus

from dns.name import Name

from ..freens.errors import counted, printable
from ..freens.names import show

logger = logging.getLogger(__name__)

UNKNOWN_HOST = "(unknown)"
SECRET_EXPIRED = (
    "This host's previous secret has expired. Use the new secret that `freens-acme rotate` printed."
)
MAX_UNAUTHENTICATED_LINES = 20
SUMMARY_SECONDS = 10
# This leaves room for a full explanation, followed by the commands that fix the problem.
MAX_LOGGED_CHARACTERS = 4000


class Refusal(Exception):
    """Raised when the relay refuses a request.

    `reason` is sent to the client. If the relay's log should have more details than the client may
    see, pass them as `log_message`, which is then logged instead of `reason`.
    """

    def __init__(
        self, status: HTTPStatus, reason: str, name: Name | None = None, log_message: str = ""
    ) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason
        self.name = name
        self.log_message = log_message or reason

    @staticmethod
    def of(error: Exception) -> Refusal:
        """Convert any exception to a `Refusal`, the error that the relay sends to a client.

        For an unexpected exception, the `Refusal` contains only the name of the exception's class.
        The exception's message is left out, because the message could contain a secret.
        """
        if isinstance(error, Refusal):
            return error
        reason = "The relay had an unexpected internal error."
        log_message = f"{reason} {type(error).__name__}"
        return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, reason, log_message=log_message)

    @property
    def shown_name(self) -> str:
        if self.name is None:
            return ""
        # A label that contains "=" (base64 padding) is not part of a real host name. It may be a
        # secret that the client sent in the wrong field.
        return re.sub(r"[^.]*=", "[hidden]", show(self.name))

    def log(self, host: str, peer: str) -> None:
        client = "an unidentified client" if host == UNKNOWN_HOST else f"host {host}"
        is_relay_error = self.status >= 500
        verb = "Could not complete" if is_relay_error else "Refused"
        subject = f"{verb} a request from {client} at {peer}"
        if self.shown_name:
            subject += f" for the name {self.shown_name}"
        line = " ".join(f"{subject}: {self.log_message}".split())
        level = logging.ERROR if is_relay_error else logging.WARNING
        is_unauthenticated = host == UNKNOWN_HOST or self.status == HTTPStatus.UNAUTHORIZED
        line = printable(line, MAX_LOGGED_CHARACTERS)
        logger.log(level, "%s", line, extra={"is_unauthenticated": is_unauthenticated})


def forbidden(reason: str, name: Name, log_message: str = "") -> Refusal:
    return Refusal(HTTPStatus.FORBIDDEN, reason, name, log_message)


class UnauthenticatedLogFilter(logging.Filter):
    """A log filter that stops unauthenticated requests from flooding the log.

    Anyone can send such requests. The filter lets the first few messages through, and only counts
    the rest.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._count = 0
        self._since = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        if not getattr(record, "is_unauthenticated", False):
            return True
        with self._lock:
            self._count += 1
            return self._count <= MAX_UNAUTHENTICATED_LINES

    def report(self) -> None:
        """Log the number of log messages that this filter has dropped.

        The number is logged at most once every ten seconds.
        """
        if time.monotonic() - self._since < SUMMARY_SECONDS:
            return
        with self._lock:
            unlogged = self._count - MAX_UNAUTHENTICATED_LINES
            # While a flood continues, log only the count, and no individual refusals.
            self._count = MAX_UNAUTHENTICATED_LINES if unlogged > 0 else 0
            self._since = time.monotonic()
        if unlogged > 0:
            logger.warning(
                "Refused %s without a valid secret. They were not logged individually.",
                counted(unlogged, "more request"),
            )


UNAUTHENTICATED_LOG = UnauthenticatedLogFilter()
logger.addFilter(UNAUTHENTICATED_LOG)
