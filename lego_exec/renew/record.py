"""Read and write the JSON files that record how each certificate was issued.

lego's own files do not say which config file, account or flags a certificate was issued with.
`lego-renew` needs those facts to notice a changed setting, so it stores them in one JSON file for
each certificate, such as LEGO_PATH/lego-renew/app.example.com.json.
"""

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
    """Describes how a certificate was issued: with which config file, CA, domains and flags.

    The record is saved as a JSON file. The field names are the keys of that file, so they must not
    be changed. Times are in seconds since the epoch.
    """

    serial: str = ""  # The serial number of the certificate that this record describes.
    former_serial: str = ""  # The serial number of the previous certificate.
    conf: str = ""  # The resolved path of the config file that issued the certificate.
    # The certificate's current main domain, as lego writes it in file names (_ in place of *).
    first: str = ""
    ca: str = ""  # The ACME directory URL, or "" if a wrapper script may have chosen the CA.
    email: str = ""
    # The domains that were requested. The CA may have added others to the certificate.
    names: list[str] = field(default_factory=list)
    key_type: str = ""
    # The flags that affected the certificate or its chain, such as --profile. None if unknown.
    shaping: list[str] | None = None
    # The extra formats that were requested ("pem", "pfx"), each with a hash of its settings.
    asked: dict[str, str] = field(default_factory=dict)
    received: float = 0  # When lego received the certificate.
    # After an early renewal that the CA asked for (ARI), the CA is not asked again until this time.
    no_ari_until: float = 0
    # If the reload hook has moved the files away, no certificate is ordered until this time.
    no_order_until: float = 0
    is_taken_over: bool = False  # True if the certificate was not issued through `lego-renew`.
    is_reloaded: bool = True  # False until the reload hook has succeeded for this certificate.


def record_path(directory: Path, stem: str) -> Path:
    """Return the path of the JSON file that records how a certificate was issued.

    For example, if `stem` is app.example.com, the path is
    DIRECTORY/lego-renew/app.example.com.json.
    """
    return directory / "lego-renew" / f"{stem.lower()}.json"


def read_record(path: Path) -> IssuanceRecord:
    """Read the JSON file that records how a certificate was issued.

    Files from earlier releases of `lego-renew` are also accepted. If the file is missing or
    damaged, return a record with default values.
    """
    stored = read_json(path)
    # In stored format 3, this key means that a run was interrupted. lego may have replaced the
    # files, and the reload hook has not run since.
    if stored.get("is_running"):
        stored["is_reloaded"] = False
    # Stored formats 4 to 6 list the .pem and .pfx files that lego wrote, but not their settings.
    made = stored.get("side_files") or stored.get("formats") or []
    stored.setdefault("asked", dict.fromkeys(made, ""))
    return IssuanceRecord(
        **{each.name: stored[each.name] for each in fields(IssuanceRecord) if each.name in stored}
    )


def write_record(path: Path, record: IssuanceRecord) -> None:
    path.parent.mkdir(exist_ok=True)
    replace_file(path, json.dumps(asdict(record), indent=2))


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file is missing or damaged."""
    with suppress(FreensError, ValueError):
        content = json.loads(read_file(path))
        if isinstance(content, dict):
            return content
    return {}
