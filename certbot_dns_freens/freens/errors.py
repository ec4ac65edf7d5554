"""What went wrong and what to do about it, in a form that is safe to print."""

from __future__ import annotations

from collections.abc import Iterable

MAX_LINE_CHARACTERS = 1000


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

    def __str__(self) -> str:
        sentences = f"{self.problem} {self.remedy}".strip()
        return "\n  ".join([sentences, *(self.commands or self.records)])


class FreensError(Exception):
    """Any failure that a user can act on. Its text is the whole message."""

    def __init__(self, problem: str, remedy: str = "", records: Iterable[str] = ()) -> None:
        self.diagnosis = Diagnosis(problem, remedy, records)
        super().__init__(str(self.diagnosis))


class MissingKey(FreensError):
    """No source supplied an API key."""


class Misplaced(FreensError):
    """The public DNS does not lead from a name to a zone of the account."""


class Undelegated(Misplaced):
    """The zone is in the account, but its parent does not send anyone to FreeNS."""


class Stopped(FreensError):
    """The run was cancelled, or its solver closed."""

    def __init__(self) -> None:
        super().__init__("The run was cancelled.")


def printable(text: str, limit: int = MAX_LINE_CHARACTERS) -> str:
    """Keep outside text from moving the cursor, forging a log line or flooding the screen."""
    shown = text if len(text) <= limit else f"{text[: limit - 3]}..."
    return "".join(character if character.isprintable() else "?" for character in shown)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
