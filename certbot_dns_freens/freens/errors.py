"""What went wrong and what to do about it, in a form that is safe to print."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

MAX_LINE_CHARACTERS = 1000

E = TypeVar("E", bound="FreensError")


class Diagnosis:
    """`records` are in zone-file form. `commands`, if any, are what a shell takes to add them."""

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

    def __str__(self) -> str:
        return "\n  ".join([self.sentences, *(self.commands or self.records)])


class FreensError(Exception):
    """Any failure that a user can act on. Its text is the whole message."""

    def __init__(self, problem: str, remedy: str = "", records: Iterable[str] = ()) -> None:
        self.diagnosis = Diagnosis(problem, remedy, records)
        super().__init__(str(self.diagnosis))

    def reworded(self: E, problem: str, remedy: str, records: Iterable[str] = ()) -> E:
        """A copy in other words, which callers can still tell by its type."""
        error = type(self).__new__(type(self))
        vars(error).update(vars(self))
        FreensError.__init__(error, problem, remedy, records)
        return error


class MissingKey(FreensError):
    """No source supplied an API key."""


class Misplaced(FreensError):
    """The public DNS does not lead from a name to a zone of the account."""


class Undelegated(Misplaced):
    """The zone is in the account, but its parent does not send anyone to FreeNS."""


class Unanswered(FreensError):
    """A name may well lead to the account, but the servers on the way did not answer."""


class StillMissing(FreensError):
    """The wait is over, and a name server has not caught up."""


class GaveUp(FreensError):
    """A caller has reached a limit of its own, which says nothing to any other caller."""


class Cancelled(GaveUp):
    """The call was cancelled, or its solver closed."""


class DeadlineExceeded(GaveUp):
    """The call's time has run out."""


class ApiError(FreensError):
    """`status` is None unless the API itself has answered."""

    def __init__(self, problem: str, remedy: str, status: int | None = None) -> None:
        super().__init__(problem, remedy)
        self.status = status


class KeyRejected(ApiError):
    """The API does not accept the key."""


class Transient(ApiError):
    """Worth another attempt."""

    retry_after = 0.0


class RateLimited(Transient):
    """The service says that it has turned the call away, so the call has changed nothing."""


class RetriesSpent(ApiError, GaveUp):
    """The API went on failing for as long as the caller would retry."""


def printable(text: str, limit: int = MAX_LINE_CHARACTERS) -> str:
    """Keep outside text from moving the cursor, forging a log line or flooding the screen."""
    if len(text) > limit:
        text = f"{text[: limit - 3]}..."
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
