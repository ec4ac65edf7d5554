"""What went wrong and what to do about it, in a form that is safe to print."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_LINE_CHARACTERS = 1000
# A relay ends its reason with this when waiting will not mend the fault.
FOR_THE_RELAYS_OWNER = "The relay's owner has to mend this."
RUN_AS_ROOT = "Run the command as root, or as another user who has read permission."


class Diagnosis:
    """A problem and its remedy, with any records to add and any shell commands to run."""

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
        """Let it be pickled. By default its constructor would get the whole text, and no more."""
        return Exception.__new__, (type(self), *self.args), vars(self)

    @classmethod
    def of(cls, diagnosis: Diagnosis) -> FreensError:
        error = cls(diagnosis.problem)
        error.diagnosis = diagnosis
        error.args = (str(diagnosis),)
        return error


class NotPermitted(FreensError):
    """This user may not read a file, which says nothing of the file's health."""


class MissingKey(FreensError):
    """No source supplied an API key."""


class Misplaced(FreensError):
    """The public DNS does not lead from a name to a zone of the account."""


class Undelegated(Misplaced):
    """The zone is in the account, but its parent does not send anyone to FreeNS."""


class Unanswered(FreensError):
    """A name may well lead to the account, but the servers on the way did not answer."""


class BrokenDnssec(FreensError):
    """A zone on the way is not signed with the key in its DS record."""


class Cancelled(FreensError):
    """The call was cancelled, or its solver closed."""


class ApiError(FreensError):
    """An API request failed. `status` is None unless the API itself has answered."""

    def __init__(self, problem: str, remedy: str, status: int | None = None) -> None:
        super().__init__(problem, remedy)
        self.status = status


class WebPage(ApiError):
    """A web page came in place of the API's answer."""


class KeyRejected(ApiError):
    """The API does not accept the key."""


class Transient(ApiError):
    """The request is worth another attempt."""

    retry_after = 0.0

    @property
    def outcome_unknown(self) -> bool:
        """Tell whether the request may still be on its way: no answer came, or only a gateway's."""
        return self.status in (None, 502, 504)


class RateLimited(Transient):
    """The service says that it has turned the call away, so the call has changed nothing."""


class RetriesExhausted(ApiError):
    """The API went on failing for as long as the caller would retry."""


@contextmanager
def os_errors(action: str, remedy: str = "") -> Iterator[None]:
    """Turn an `OSError` into the message "Cannot ACTION: its reason."."""
    try:
        yield
    except OSError as error:
        raise FreensError(f"Cannot {action}: {error.strerror}.", remedy) from None


@contextmanager
def read_errors(what: object, remedy: str = "") -> Iterator[None]:
    """Do as `os_errors` for a read. A private file is meant to be so, and needs another user."""
    with os_errors(f"read {what}", remedy):
        try:
            yield
        except PermissionError as error:
            raise NotPermitted(f"Cannot read {what}: {error.strerror}.", RUN_AS_ROOT) from None


def printable(text: str, limit: int = MAX_LINE_CHARACTERS) -> str:
    """Keep outside text from moving the cursor, forging a log line or flooding the screen."""
    if len(text) > limit:
        text = f"{text[: limit - 3]}..."
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
