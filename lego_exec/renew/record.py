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
    """How the certificate under one name was issued. Times are in seconds since the epoch."""

    serial: str = ""  # of the certificate that the rest is about
    former_serial: str = ""
    conf: str = ""  # the path of the settings file that issued it
    first: str = ""  # the first name that it is renewed under, as lego spells it in a file's name
    ca: str = ""  # empty if a wrapper hid it
    email: str = ""
    names: list[str] = field(default_factory=list)  # as asked for: a CA may add some
    key_type: str = ""
    shaping: list[str] | None = None  # None if the settings that it was issued with are unknown
    asked: dict[str, str] = field(default_factory=dict)  # as `LegoConf.side_files` had them
    received: float = 0
    no_ari_until: float = 0  # the CA has just had it renewed early
    no_order_until: float = 0  # the reload hook has taken its files away
    is_taken_over: bool = False  # we did not issue it
    is_reloaded: bool = True


def record_path(directory: Path, stem: str) -> Path:
    return directory / "lego-renew" / f"{stem.lower()}.json"


def read_record(path: Path) -> IssuanceRecord:
    """Read a record of any format. A missing or damaged one reads as blank."""
    stored = read_json(path)
    if stored.get("is_running"):  # format 3: lego may have replaced the files, with no reload
        stored["is_reloaded"] = False
    # Formats 4 to 6 list the side files that lego made, but not the settings for them.
    made = stored.get("side_files") or stored.get("formats") or []
    stored.setdefault("asked", dict.fromkeys(made, ""))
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
