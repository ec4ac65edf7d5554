"""What `lego-renew` remembers of a certificate, since lego's own files do not say enough."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from certbot_dns_freens.files import replace_file
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.settings import read_file


@dataclass(frozen=True)
class IssuanceRecord:
    """How the certificate under one name was issued, and what has been decided of its files."""

    serial: str = ""  # of the certificate that the rest is about
    former_serial: str = ""
    conf: str = ""  # the path of the settings file that issued it
    first: str = ""  # the first name that it is renewed under, as lego spells it in a file's name
    ca: str = ""  # empty if a wrapper hid it
    email: str = ""
    names: list[str] = field(default_factory=list)  # as asked for: a CA may add some
    key_type: str = ""
    reuses_key: bool = False
    flags: str = ""  # a hash of the flags that shape the files, which may hold a password
    # These two go by format. The first has lego's files, each with the serial that it holds.
    side_files: dict[str, str] | None = None  # None until that has been decided
    unwritable: dict[str, str] = field(default_factory=dict)  # with the reason
    pfx_format: str = ""
    is_pfx_doubtful: bool = False  # it may be lego's, with a password that we have not been given
    is_taken_over: bool = False  # we did not issue it
    is_reloaded: bool = True
    # Formats 4 and 5 had these in place of `side_files`. They are emptied once that is filled.
    formats: list[str] = field(default_factory=list)
    digests: dict[str, str] | None = None


def record_path(directory: Path, stem: str) -> Path:
    return directory / "lego-renew" / f"{stem.lower()}.json"


def read_record(path: Path) -> IssuanceRecord:
    """Read a record. A missing or damaged one reads as blank."""
    stored = read_json(path)
    if stored.get("is_running"):  # format 3: lego may have replaced the files, with no reload
        stored["is_reloaded"] = False
    return IssuanceRecord(
        **{each.name: stored[each.name] for each in fields(IssuanceRecord) if each.name in stored}
    )


def write_record(path: Path, record: IssuanceRecord) -> None:
    path.parent.mkdir(exist_ok=True)
    replace_file(path, json.dumps(asdict(record), indent=2))


def read_json(path: Path) -> dict[str, Any]:
    with suppress(FreensError, ValueError):
        content = json.loads(read_file(path))
        if isinstance(content, dict):
            return content
    return {}
