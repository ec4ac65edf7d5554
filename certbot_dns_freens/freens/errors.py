"""What went wrong and what to do about it, in a form that is safe to print."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnosis:
    problem: str
    remedy: str = ""
    records: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n  ".join([f"{self.problem} {self.remedy}".strip(), *self.records])


class FreensError(Exception):
    """Any failure that a user can act on. Its text is the whole message."""

    def __init__(self, problem: str, remedy: str = "", records: Iterable[str] = ()) -> None:
        self.diagnosis = Diagnosis(printable(problem), printable(remedy), tuple(records))
        super().__init__(str(self.diagnosis))


class MissingKey(FreensError):
    """No source supplied an API key."""


class Misplaced(FreensError):
    """The public DNS does not lead from a name to a zone of the account."""


class Undelegated(Misplaced):
    """The zone is in the account, but its parent does not send anyone to FreeNS."""


def printable(text: str) -> str:
    """Keep outside text from moving the cursor or forging a log line."""
    return "".join(character if character.isprintable() else "?" for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
