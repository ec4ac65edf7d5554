"""Find and check the ACME account that certbot will use to renew a certificate."""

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
    """Return the URL of the ACME account that certbot will use to renew a certificate.

    Return an empty string if certbot will register a new account. Return None if there are several
    possible accounts.

    Raise `FreensError` if the account's files are missing or damaged.
    """
    if found := account_directories(lineage):
        return _load_account(found[0]) if len(found) == 1 else None
    if not lineage.option("account") and lineage.is_on("agree_tos"):
        return ""
    raise FreensError(
        f"The certificate's ACME account is missing from {_accounts_directory(lineage)}."
    )


def account_directories(lineage: Lineage) -> list[Path]:
    """Return the directories of the ACME accounts that certbot could use for a certificate.

    If the certificate's `account` option is set, return only that account's directory. If the
    option is not set, return the directories of all accounts for the certificate's CA.
    """
    url = urlsplit(lineage.server)
    wanted = lineage.option("account")
    # certbot also finds an account that was registered with Let's Encrypt's ACME v1 API.
    for host in (url.netloc, url.netloc.replace("acme-v02", "acme-v01")):
        directory = _accounts_directory(lineage) / f"{host}{url.path}"
        with suppress(FileNotFoundError, NotADirectoryError):
            if found := [path for path in directory.iterdir() if path.name == wanted or not wanted]:
                return found
    return []


def _accounts_directory(lineage: Lineage) -> Path:
    directory = lineage.directory
    # Any other directory has to be passed with --config-dir, which overrides the stored option.
    if directory == DEFAULT_CONFIG_DIR:
        directory = Path(lineage.option("config_dir") or directory)
    return directory / "accounts"


@functools.cache
def _load_account(directory: Path) -> str:
    values: dict[str, Any] = {}
    for name, field in ACCOUNT_FILES.items():
        path = directory / name
        try:
            values[field] = json.loads(read_file(path))[field]
        except (ValueError, LookupError, TypeError):
            raise FreensError(f"The ACME account file {path} is damaged.") from None
    return str(values["uri"])
