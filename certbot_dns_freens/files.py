"""Replacing a private file all at once, and looking at a file without reading it."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Callable

from .freens.errors import FreensError, os_errors, read_errors


def replace_file(path: Path, text: str, when_written: Callable[[], None] = lambda: None) -> None:
    """Replace a file's text. If `when_written` fails, the old text stays."""
    path = path.resolve()
    with os_errors(f"write {path}"):
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                with suppress(FileNotFoundError):  # so that the relay's user can still read it
                    old = path.stat()
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                    os.fchmod(descriptor, 0o600 if old.st_mode & 0o007 else old.st_mode & 0o660)
                file.write(text)
                file.flush()
                os.fsync(descriptor)
            when_written()
            os.replace(draft, path)
        except BaseException:
            Path(draft).unlink(missing_ok=True)  # a signal may come just after it has been moved
            raise


def stamp(path: Path) -> object:
    """Return something that changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_readable(path: Path) -> None:
    """Raise an error that says why a file cannot be read, which OpenSSL would not."""
    with read_errors(path):
        if path.stat().st_size == 0:  # a pipe or a device too, which would never end
            raise FreensError(f"{path} is empty.")
        path.open().close()
