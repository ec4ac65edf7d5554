"""Exception classes, and helpers that build error messages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# This must leave room for the longest advice, which has four steps that each contain a domain name.
MAX_LINE_CHARACTERS = 2000
# A relay appends this sentence to an error that retrying will not fix.
NEEDS_RELAY_ADMIN = "The relay's administrator must fix this."
# The relay sends that sentence to its hosts in the following form. Hosts search for the exact text,
# and may run another release than the relay, so do not change it.
FOR_THE_RELAYS_OWNER = "The relay's owner has to mend this."
RUN_AS_ROOT = "Run the command as root, or as another user who has read permission."


class Diagnosis:
    """A message that describes a problem and gives advice on how to fix it.

    The advice can end with a list of shell commands (`commands`) or a list of DNS records
    (`records`). If both lists are given, only the commands are printed.
    """

    def __init__(
        self,
        problem: str,
        remedy: str = "",
        records: Iterable[str] = (),
        commands: Iterable[str] = (),
    ) -> None:
        self.problem = printable(problem)
        self.remedy = printable(remedy)
        self.records = tuple(map(printable, records))
        self.commands = tuple(map(printable, commands))

    @property
    def sentences(self) -> str:
        return f"{self.problem} {self.remedy}".strip()

    @property
    def remedy_lines(self) -> list[str]:
        """Return the advice as lines. Each numbered item, such as "(2) ...", starts a new line."""
        return re.split(r"(?<=[.:]) (?=\(\d\) )", self.remedy.strip())

    def __str__(self) -> str:
        text = " ".join([self.problem, "\n".join(self.remedy_lines)]).strip()
        return "\n  ".join([text, *(self.commands or self.records)])


class FreensError(Exception):
    """The base class for errors that are shown to the user. `str(error)` is the full message."""

    def __init__(
        self,
        problem: str,
        remedy: str = "",
        records: Iterable[str] = (),
        commands: Iterable[str] = (),
    ) -> None:
        self.diagnosis = Diagnosis(problem, remedy, records, commands)
        super().__init__(str(self.diagnosis))

    def __reduce__(self) -> tuple[object, ...]:
        """Support pickling, for example to return the error from a process pool.

        By default, unpickling would call the constructor with the full message as its only
        argument, which does not work for subclasses that require more arguments.
        """
        return Exception.__new__, (type(self), *self.args), vars(self)

    @classmethod
    def of(cls, diagnosis: Diagnosis) -> FreensError:
        """Create an error from an existing Diagnosis."""
        error = cls(diagnosis.problem)
        error.diagnosis = diagnosis
        error.args = (str(diagnosis),)
        return error


class NotPermitted(FreensError):
    """The current user does not have permission to read a file. The file itself may be valid."""


class MissingKey(FreensError):
    """No API key was found in the credentials file or in the environment."""


class Misplaced(FreensError):
    """The CA would look for the challenge's TXT record outside the zones of the FreeNS account."""


class Undelegated(Misplaced):
    """The zone is in the FreeNS account, but its parent zone does not delegate it to FreeNS."""


class Unanswered(FreensError):
    """A check could not be completed because a server did not answer. The setup may be correct."""


class BrokenDnssec(FreensError):
    """DNSSEC validation would fail, because a zone is not signed with the key in its DS record."""


class Cancelled(FreensError):
    """The operation was cancelled, or the `Solver` object that was running it was closed."""


class ApiError(FreensError):
    """An API request failed.

    `status` is the HTTP status code of the API's error response. It is None if there was no
    response, or if the response was unusable, such as a web page from a firewall.
    """

    def __init__(self, problem: str, remedy: str, status: int | None = None) -> None:
        super().__init__(problem, remedy)
        self.status = status


class WebPage(ApiError):
    """An API request returned an HTML page instead of JSON, for example from a firewall."""


class KeyRejected(ApiError):
    """The server rejected the API key."""


class Transient(ApiError):
    """An API request failed for a reason that may be temporary, so the request can be retried."""

    retry_after = 0.0

    @property
    def outcome_unknown(self) -> bool:
        """Return True if the API might have processed the request, or might still process it.

        This is the case if there was no response, or only a gateway error (HTTP 502 or 504).
        """
        return self.status in (None, 502, 504)


class RateLimited(Transient):
    """The API rejected the request because of a rate limit, so the request changed nothing."""


class RetriesExhausted(ApiError):
    """An API request kept failing until the time allowed for retries ran out."""


@contextmanager
def os_errors(action: str, remedy: str = "") -> Iterator[None]:
    """Convert an OSError into a FreensError such as "Cannot write /tmp/x: Permission denied."

    `action` is the text after "Cannot", and `remedy` is the advice that follows the message.
    """
    try:
        yield
    except OSError as error:
        raise FreensError(f"Cannot {action}: {error.strerror}.", remedy) from None


@contextmanager
def read_errors(what: object, remedy: str = "") -> Iterator[None]:
    """Convert an OSError into a FreensError such as "Cannot read /tmp/x: Is a directory."

    `what` is the file to mention in the message.

    For a PermissionError, raise `NotPermitted`. Its message tells the user to run the command as
    root. It does not suggest `chmod`, because the file might contain a secret key.
    """
    with os_errors(f"read {what}", remedy):
        try:
            yield
        except PermissionError as error:
            raise NotPermitted(f"Cannot read {what}: {error.strerror}.", RUN_AS_ROOT) from None


def printable(text: str, limit: int = MAX_LINE_CHARACTERS) -> str:
    """Truncate `text` to `limit` characters and replace unprintable characters with "?".

    This stops untrusted text from moving the cursor, forging a log line or flooding the screen.
    """
    if len(text) > limit:
        text = f"{text[: limit - 3]}..."
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def numbered(items: Iterable[str]) -> str:
    """Join items into one line of text, such as "(1) First. (2) Second."

    Use the result as the `remedy` of an error. The code that prints the error later puts each item
    on its own line. For that to work, each item must end with a period or a colon.
    """
    return " ".join(f"({number}) {item}" for number, item in enumerate(items, start=1))


def counted(number: int, noun: str) -> str:
    """Return a number with a singular or plural noun, such as "1 record" or "2 records"."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
