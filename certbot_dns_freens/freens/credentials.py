"""Reading the files that hold the key. No message here quotes their content."""

from __future__ import annotations

import configparser
import difflib
import os
import re
import stat
from collections.abc import Collection
from typing import NamedTuple

from .context import Context
from .errors import DeadlineExceeded, FreensError

MAX_FILE_BYTES = 64 * 1024
READ_SECONDS = 10


class SecretFile(NamedTuple):
    text: str
    exposed: bool


class RawValue(NamedTuple):
    text: str
    source: str  # where it was set, for messages


def read_secret_file(path: str, label: str, limit: int = MAX_FILE_BYTES) -> SecretFile:
    def read() -> tuple[bytes, int]:
        with open(path, "rb") as file:
            return file.read(limit + 1), os.fstat(file.fileno()).st_mode

    try:
        # A pipe or a network mount can stall.
        with Context() as ctx:
            content, mode = ctx.child(READ_SECONDS).result(ctx.spawn(read))
    except DeadlineExceeded:
        raise FreensError(
            f"Cannot read {label}: nothing came in {READ_SECONDS} s.", "Use a regular file."
        ) from None
    except OSError as error:
        raise FreensError(
            f"Cannot read {label}: {error.strerror}.", "Check its path and its permissions."
        ) from None
    if len(content) > limit:
        raise FreensError(
            f"Cannot read {label}: it is over {limit // 1024} KiB.",
            "Check that it is the right file.",
        )
    # Every valid value is ASCII or UTF-8, so a comment in another encoding can be let go.
    text = content.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise FreensError(
            f"Cannot read {label}, line 1: it is UTF-16 or binary.", "Save it as UTF-8."
        )
    return SecretFile(text, exposed=bool(mode & (stat.S_IROTH | stat.S_IWOTH)))


def parse_credentials(text: str, path: str, known: Collection[str]) -> dict[str, RawValue]:
    """Map each setting's short name, such as `api_key`, to its value."""
    values: dict[str, RawValue] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        where = f"{path}, line {number}"
        for written_name, written_value in _parse_line(line, where):
            name = _short_name(written_name, known, where)
            value = RawValue(_unquote(written_value, where), f"{where}: dns_freens_{name}")
            if value.text and values.setdefault(name, value).text != value.text:
                raise FreensError(
                    f"{value.source} is set a second time, to another value.", "Keep one line."
                )
    return values


def _parse_line(line: str, where: str) -> list[tuple[str, str]]:
    # A line at a time: configparser keeps no line numbers, and glues indented lines together.
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), strict=False
    )
    try:
        parser.read_string(f"[line]\n{line.strip()}")
    except configparser.Error:
        raise FreensError(
            f"{where}: this is not a `name = value` line.",
            "Write the key as `dns_freens_api_key = KEY`, and start comments with #.",
        ) from None
    return parser.items("line")


def _short_name(written: str, known: Collection[str], where: str) -> str:
    """Also accepts the setting's environment variable, as in a file made for a shell."""
    name = re.sub(r"^(export\s+)?(dns_)?freens_", "", written.replace("-", "_"))
    if name not in known:
        likely = difflib.get_close_matches(name, known, n=1) or ["api_key"]
        raise FreensError(
            f"{where}: unknown setting name.", f"Did you mean `dns_freens_{likely[0]} = ...`?"
        )
    return name


def _unquote(value: str, where: str) -> str:
    if quoted := re.fullmatch(r"""(["'])(.*?)\1([#;].*)?""", value):
        return quoted[2].strip()
    if re.search("[\"'#]", value):
        raise FreensError(
            f"{where}: the value has a stray quote or #.",
            "Put the whole value in quotes, and a space before a comment.",
        )
    return value
