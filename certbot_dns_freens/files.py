"""Helpers to replace a file atomically, and to read files that might be missing or damaged."""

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
    """Replace the contents of a file atomically. The new file is never world-readable.

    The text is written to a temporary file, which is then renamed to `path`. The callback
    `when_written` is called just before the rename. If the callback raises an exception, the old
    file is left unchanged.
    """
    path = path.resolve()
    with os_errors(f"write {path}"):
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                # Keep the owner and group, so that a service such as the relay can still read it.
                with suppress(FileNotFoundError):
                    old = path.stat()
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                    os.fchmod(descriptor, 0o600 if old.st_mode & 0o007 else old.st_mode & 0o660)
                file.write(text)
                file.flush()
                os.fsync(descriptor)
            when_written()
            os.replace(temporary, path)
        except BaseException:
            Path(temporary).unlink(missing_ok=True)  # A signal may arrive just after the rename.
            raise


def stamp(path: Path) -> object:
    """Return a value that changes whenever the file changes, or None if `stat` fails."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_readable(path: Path) -> None:
    """Raise FreensError with the reason if a file is unreadable or empty.

    Call this before passing a file to OpenSSL, whose errors do not give the reason.
    """
    with read_errors(path):
        # This also rejects pipes and devices, where a read could block forever.
        if path.stat().st_size == 0:
            raise FreensError(f"The file {path} is empty.")
        path.open().close()


def read_bytes_or_empty(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Return up to `limit` bytes from the start of a file, or b"" if the file cannot be read."""
    if not os.path.isfile(path):  # Reading from a pipe could block forever.
        return b""
    with suppress(OSError), path.open("rb") as file:
        return file.read(limit)
    return b""


def real_path(path: str | Path) -> Path:
    """Resolve all symlinks in a path. Unlike `Path.resolve`, do not fail on a symlink loop."""
    return Path(os.path.realpath(path))


def distinct_files(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` without duplicates. A symlink and its target count as the same file."""
    return list({real_path(path): path for path in paths}.values())


def is_snap(program: str) -> bool:
    """Return True if the program at the path `program` was installed as a snap package.

    The command of a snap package, such as /snap/bin/certbot, is a symlink to /usr/bin/snap.
    """
    return real_path(program).name == "snap"
