"""The hosts file as a running relay sees it."""

from __future__ import annotations

import logging
import re
import threading
import time
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Callable

from ..files import stamp
from ..freens.errors import FreensError
from .grants import Grant, Grants
from .hosts_file import COMMENT, parse_sections, read_sections
from .refusals import Refusal

logger = logging.getLogger(__name__)

REWRITE_SECONDS = 1
UNREADABLE = "The relay cannot read its hosts file."
DAMAGED = "The relay's hosts file is damaged."


class Hosts:
    """A change is read at once, which is quick. Only a host whose own section has changed then
    waits for the file to be parsed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reading = threading.Lock()
        self._parsing = threading.Lock()
        self._stamp = stamp(path)
        self._sections = read_sections(path)
        self._parsed_sections = self._sections
        self._parsed = parse_sections(self._sections, path)
        self._unchanged = {grant.host: grant for grant in self._parsed.values()}
        self._read_error = ""
        self._is_damaged = False
        self.grants = Grants(self._unchanged)  # as last parsed

    def find(self, look_up: Callable[[Grants], Grant | None]) -> Grant | None:
        self._read_if_changed()
        if self._read_error:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, UNREADABLE)
        grant = look_up(self.grants)
        if grant and self._unchanged.get(grant.host) is grant:
            return grant
        self.refresh()
        return look_up(self.grants)

    def named(self, host: str) -> Grant | None:
        return self.find(lambda grants: grants.by_host.get(host))

    def refresh(self) -> str | None:
        """Bring `grants` up to date. Returns what is wrong with the file, if anything is."""
        self._read_if_changed()
        with self._parsing:
            sections = self._sections
            if sections is not self._parsed_sections:
                self._parse(sections)
                self._parsed_sections = sections
        if self._read_error:
            return UNREADABLE
        return DAMAGED if self._is_damaged else None

    def _read_if_changed(self) -> None:
        with self._reading:
            if stamp(self._path) == self._stamp and not self._read_error:
                return
            try:
                now, self._sections = self._read()
            except FreensError as error:
                if str(error) != self._read_error:
                    logger.error("%s No host is served until it can be read.", error)
                self._read_error = str(error)
                return
            self._stamp = now
            self._read_error = ""
            self._note_unchanged()

    def _read(self) -> tuple[object, list[str]]:
        """An editor that writes in place empties the file first, which revokes nobody."""
        deadline = time.monotonic() + REWRITE_SECONDS
        while True:
            now = stamp(self._path)
            sections = read_sections(self._path)
            if any(sections) or time.monotonic() > deadline:
                return now, sections
            time.sleep(0.01)

    def _note_unchanged(self) -> None:
        grants = filter(None, map(self._parsed.get, self._sections))
        self._unchanged = {grant.host: grant for grant in grants}

    def _parse(self, sections: list[str]) -> None:
        try:
            parsed = parse_sections(sections, self._path, self._parsed)
        except FreensError as error:
            logger.error("%s Only the hosts that are still in it keep their grants.", error)
            self._is_damaged = True
            self.grants = Grants(_still_in(sections, self.grants))
            return
        logger.info("Read %s again: %d hosts", self._path, len(parsed))
        grants = Grants({grant.host: grant for grant in parsed.values()})
        with self._reading:
            self._is_damaged = False
            self._parsed = parsed
            self.grants = grants
            self._note_unchanged()


def _still_in(sections: list[str], grants: Grants) -> dict[str, Grant]:
    """Renewals go on, but a slip of the editor must not undo a revocation."""
    text = COMMENT.sub("", "".join(sections))
    words = set(re.findall(r"[A-Za-z0-9+/]+={0,2}", text))
    kept = {}
    for host, grant in grants.by_host.items():
        if grant.secret in words:
            kept[host] = grant if grant.old_secret in words else replace(grant, old_secret="")
    return kept
