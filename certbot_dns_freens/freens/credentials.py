"""Reading the files that hold the key. No message here quotes their content."""

from __future__ import annotations

import configparser
import difflib
import os
import re
import stat
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .errors import FreensError, os_errors

MAX_FILE_BYTES = 64 * 1024
SAVE_AS_UTF8 = "Save the file as UTF-8, not as UTF-16."


class SecretFile(NamedTuple):
    text: str
    exposed: bool


class RawValue(NamedTuple):
    text: str
    source: str  # where it was set, for messages


def read_secret_file(path: str | Path, label: str = "", limit: int = MAX_FILE_BYTES) -> SecretFile:
    """Read a small text file. Messages call it `label`, if its path may not be shown."""
    label = label or str(path)
    with (
        os_errors(f"read {label}", "Check its path and its permissions."),
        # Every valid value is ASCII or UTF-8, so a comment in another encoding can be let go.
        open(path, encoding="utf-8-sig", errors="replace") as file,
    ):
        text = file.read(limit + 1)
        mode = os.fstat(file.fileno()).st_mode
    if len(text) > limit:
        problem = f"Cannot read {label}: it is over {limit // 1024} KiB."
        raise FreensError(problem, "Check that it is the right file.")
    return SecretFile(text, exposed=bool(mode & (stat.S_IROTH | stat.S_IWOTH)))


def parse_credentials(text: str, path: str, known: Collection[str]) -> dict[str, RawValue]:
    """Map each setting's short name, such as `api_key`, to its value."""
    # Each line gets a section of its own, since configparser keeps no line numbers.
    lines = enumerate(text.split("\n"), start=1)
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), strict=False
    )
    try:
        parser.read_string("".join(f"[{number}]\n{line.strip()}\n" for number, line in lines))
    except configparser.ParsingError as error:
        raise FreensError(
            f"{path}, line {error.errors[0][0] // 2}: this is not a `name = value` line.",
            f"Write `dns_freens_api_key = KEY`, and start comments with #. {SAVE_AS_UTF8}",
        ) from None
    values: dict[str, RawValue] = {}
    for number in parser.sections():
        where = f"{path}, line {number}"
        for written_name, written_value in parser.items(number):
            name = _short_name(written_name, known, where)
            value = RawValue(_unquote(written_value, where), f"{where}: dns_freens_{name}")
            if value.text and values.setdefault(name, value).text != value.text:
                raise FreensError(
                    f"{value.source} is set a second time, to another value.", "Keep one line."
                )
    return values


def _short_name(written: str, known: Collection[str], where: str) -> str:
    """Return a setting's short name. Its environment variable will do, as in a shell's file."""
    name = re.sub(r"^(export\s+)?(dns_)?freens_", "", written.replace("-", "_"))
    if name not in known:
        likely = difflib.get_close_matches(name, known, n=1) or ["api_key"]
        remedy = f"Did you mean `dns_freens_{likely[0]} = ...`?"
        raise FreensError(
            f"{where}: unknown setting name.", remedy if name.isprintable() else SAVE_AS_UTF8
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
