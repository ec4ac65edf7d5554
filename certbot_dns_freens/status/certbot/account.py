"""The ACME account with which certbot will renew a certificate."""

from __future__ import annotations

import functools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...freens.errors import FreensError
from ...freens.settings import read_file
from .lineage import DEFAULT_CONFIG_DIR, Lineage

ACCOUNT_FILES = {"private_key.json": "kty", "meta.json": "creation_dt", "regr.json": "uri"}


def account_url(lineage: Lineage) -> str | None:
    """Return the account's URL: empty if certbot will register one, and None if it is unclear."""
    if found := account_directories(lineage):
        return _load_account(found[0]) if len(found) == 1 else None
    if not lineage.option("account") and lineage.is_on("agree_tos"):
        return ""
    raise FreensError(f"The certificate's ACME account is missing from {_accounts(lineage)}.")


def account_directories(lineage: Lineage) -> list[Path]:
    """Return the account that the renewal file names, or else all those at its CA."""
    url = urlsplit(lineage.server)
    wanted = lineage.option("account")
    # certbot also finds an account that was made for the first version of Let's Encrypt's API.
    for host in (url.netloc, url.netloc.replace("acme-v02", "acme-v01")):
        folder = _accounts(lineage) / f"{host}{url.path}"
        with suppress(FileNotFoundError, NotADirectoryError):
            if found := [path for path in folder.iterdir() if path.name == wanted or not wanted]:
                return found
    return []


def _accounts(lineage: Lineage) -> Path:
    directory = lineage.directory
    if directory == DEFAULT_CONFIG_DIR:  # another one has to be named to certbot, and then counts
        directory = Path(lineage.option("config_dir") or directory)
    return directory / "accounts"


@functools.cache
def _load_account(folder: Path) -> str:
    values: dict[str, Any] = {}
    for name, field in ACCOUNT_FILES.items():
        path = folder / name
        try:
            values[field] = json.loads(read_file(path))[field]
        except (ValueError, LookupError, TypeError):
            raise FreensError(f"The ACME account file {path} is damaged.") from None
    return str(values["uri"])
