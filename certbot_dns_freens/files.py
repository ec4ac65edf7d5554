"""Replacing a private file all at once, and looking at files that may be in any state."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Callable

from .freens.errors import FreensError, os_errors, read_errors

MAX_FILE_BYTES = 1024 * 1024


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


def content_of(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's first bytes, or none if it cannot be read."""
    if not os.path.isfile(path):  # a pipe would never end
        return b""
    with suppress(OSError), path.open("rb") as file:
        return file.read(limit)
    return b""


def real_path(path: str | Path) -> Path:
    """Follow all links. `Path.resolve` would raise an error at a loop."""
    return Path(os.path.realpath(path))


def distinct_files(paths: Iterable[Path]) -> list[Path]:
    """Return one path for each file, since a link may lead to another of them."""
    return list({real_path(path): path for path in paths}.values())


def is_snap(program: str) -> bool:
    return real_path(program).name == "snap"
