"""The public way in: present many challenges, wait for them once, and clean them up."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Callable, NamedTuple

from .core import Core
from .errors import FreensError
from .names import parse_name, show
from .publisher import Pair, Publisher
from .session import Session
from .settings import Settings


class Challenge(NamedTuple):
    """A TXT record's full name, such as `_acme-challenge.dev.example.com`, and its value."""

    name: str
    value: str


class Solver:
    """Serves any number of threads, for any length of time.

    Progress lines go to `progress`, from any thread, and warnings to the `certbot_dns_freens`
    logger. Setting a `cancel` event makes the call that was given it fail.
    """

    def __init__(
        self, settings: Settings, *, progress: Callable[[str], None] = lambda line: None
    ) -> None:
        self._core = Core(settings, progress)

    def __enter__(self) -> Solver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the calls in progress, and end all threads and connections.

        Records that were presented stay until `cleanup`.
        """
        self._core.close()

    def locate(self, name: str) -> str:
        """The name at which a record for `name` would go, past any aliases. Writes nothing."""
        with session_of(self) as session:
            return show(session.place(parse_name(name)).name)

    def present(
        self,
        challenges: Iterable[Challenge],
        *,
        wait: bool = True,
        cancel: threading.Event | None = None,
    ) -> dict[str, float | None]:
        """Create the records that are not there yet, and wait until every server has them.

        Returns the seconds that each server took, with None for one that could not be asked.
        If it fails or is interrupted, it first removes the records that it created, except for
        those that another call still needs.
        """
        with session_of(self, cancel) as session:
            return Publisher(session).present(_parse(challenges), wait=wait)

    def wait(
        self, names: Iterable[str], *, cancel: threading.Event | None = None
    ) -> dict[str, float | None]:
        """Wait for every dns-01 value now listed at these names, whoever presented it."""
        with session_of(self, cancel) as session:
            return Publisher(session).wait([parse_name(name) for name in names])

    def cleanup(self, challenges: Iterable[Challenge]) -> None:
        """Delete the TXT records with these names and values. Tries all before it raises."""
        with session_of(self) as session:
            Publisher(session).cleanup(_parse(challenges))


@contextmanager
def session_of(solver: Solver, cancel: threading.Event | None = None) -> Iterator[Session]:
    with solver._core.running(cancel) as run:
        yield Session(solver._core, run)


def _parse(challenges: Iterable[Challenge]) -> list[Pair]:
    parsed = [(parse_name(name), value) for name, value in challenges]
    for name, value in parsed:
        # How FreeNS would store quotes, backslashes or a second string is not known.
        if not re.fullmatch(r"[ !#-\[\]-~]{1,255}", value):
            raise FreensError(
                f"The value for {show(name)} cannot be used.",
                "Give 1 to 255 printable ASCII characters, with no quote or backslash.",
            )
    return parsed
