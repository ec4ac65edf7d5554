"""Saying no: to the client, and in the log."""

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

STRANGER = "(unknown)"
OVERLAP_ENDED = (
    "This host's previous secret has expired. Use the new secret that `freens-acme rotate` printed."
)
STRANGERS_LINES = 20
SUMMARY_SECONDS = 10


class Refusal(Exception):
    """A request is refused. `reason` is for the reply, and `detail` for the log alone."""

    def __init__(
        self, status: HTTPStatus, reason: str, name: Name | None = None, detail: object = ""
    ) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason
        self.name = name
        self.detail = detail

    @staticmethod
    def of(error: Exception) -> Refusal:
        """Return the refusal for any error. An unexpected one's text may hold a secret."""
        if isinstance(error, Refusal):
            return error
        reason = "The relay had an unexpected internal error."
        return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, reason, detail=type(error).__name__)

    @property
    def shown_name(self) -> str:
        if self.name is None:
            return ""
        # A label with base64's padding is no host's name, but may be a secret in the wrong field.
        return re.sub(r"[^.]*=", "[hidden]", show(self.name))

    def log(self, host: str, peer: str) -> None:
        subject = f"refused {self.shown_name}".strip()
        line = " ".join(f"{host} at {peer}: {subject}: {self.reason} {self.detail}".split())
        level = logging.ERROR if self.status >= 500 else logging.WARNING
        is_stranger = host == STRANGER or self.status == HTTPStatus.UNAUTHORIZED
        logger.log(level, "%s", printable(line), extra={"is_strangers": is_stranger})


def forbidden(reason: str, name: Name, detail: object = "") -> Refusal:
    return Refusal(HTTPStatus.FORBIDDEN, reason, name, detail)


class StrangerSummary(logging.Filter):
    """Logs the first few refusals of strangers and counts the rest: anyone can send packets."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._count = 0
        self._since = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        if not getattr(record, "is_strangers", False):
            return True
        with self._lock:
            self._count += 1
            return self._count <= STRANGERS_LINES

    def report(self) -> None:
        """Log the count, once its period is over."""
        if time.monotonic() - self._since < SUMMARY_SECONDS:
            return
        with self._lock:
            unlogged = self._count - STRANGERS_LINES
            self._count = STRANGERS_LINES if unlogged > 0 else 0  # only counts, while a flood lasts
            self._since = time.monotonic()
        if unlogged > 0:
            logger.warning(
                "Refused %s without a valid secret. They were not logged individually.",
                counted(unlogged, "more request"),
            )


STRANGERS = StrangerSummary()
logger.addFilter(STRANGERS)
