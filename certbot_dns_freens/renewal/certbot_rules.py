"""What the certbot beside us is asked, so that its rules need no copy here. None of it writes.

Its commands will not do: each locks the folder, and `certificates` calls the CA.
"""

from __future__ import annotations

import datetime
import functools
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import acme
import certbot
import configargparse
from acme import messages
from certbot import errors
from certbot._internal import account, constants, renewal, storage
from certbot._internal.plugins import disco

from ..freens.credentials import read_secret_file
from ..freens.errors import FreensError

VERSION: str = certbot.__version__
DEFAULT_SERVER: str = constants.CLI_DEFAULTS["server"]
STAGING_SERVER: str = constants.STAGING_URI
PARSE_SECONDS = 60
PARSE = """
import sys
from certbot._internal import cli
from certbot._internal.plugins import disco
cli.prepare_and_parse_args(disco.PluginsRegistry.find_all(), sys.argv[1:])
"""


def usual_cli_files() -> list[Path]:
    return [Path(name).expanduser() for name in constants.CLI_DEFAULTS["config_files"]]


def read_cli_file(path: Path) -> dict[str, Any]:
    lines = read_secret_file(str(path), str(path)).text.splitlines()
    try:
        return dict(configargparse.DefaultConfigFileParser().parse(lines))
    except configargparse.ConfigFileParserException:  # it quotes the line, which may hold a secret
        raise FreensError(f"{path} has a line that certbot cannot read.") from None


@functools.cache
def accepts_cli_file(path: Path) -> bool:
    """In a process of its own, since the parser prints, exits and changes PATH."""
    command = [sys.executable, "-c", PARSE, "renew", "--config", str(path)]
    try:
        return subprocess.run(command, capture_output=True, timeout=PARSE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        raise FreensError(f"certbot did not finish reading {path} in {PARSE_SECONDS} s.") from None


@functools.cache
def plugins() -> set[str]:
    return {name.rpartition(":")[2] for name in disco.PluginsRegistry.find_all()}


def unusable_option(options: Mapping[str, Any]) -> str | None:
    readers: dict[str, Any] = {"pref_challs": renewal._restore_pref_challs}
    readers |= dict.fromkeys(renewal.BOOL_CONFIG_ITEMS, renewal._restore_bool)
    readers |= dict.fromkeys(renewal.INT_CONFIG_ITEMS, renewal._restore_int)
    for name, read in readers.items():
        try:
            if name in options:
                read(name, options[name])
        except (errors.Error, AttributeError, TypeError):
            return name
    return None


def challenge_types(names: list[str]) -> list[str]:
    """Empty if certbot does not know one of them, which `unusable_option` tells of."""
    try:
        return renewal._restore_pref_challs("pref_challs", names)
    except errors.Error:
        return []


def window_seconds(renew_before_expiry: str) -> float:
    """Zero for words that certbot does not understand."""
    now = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
    return float((storage.add_time_interval(now, renew_before_expiry) - now).total_seconds())


def account_folders(directory: Path, server: str) -> list[Path]:
    url = urlsplit(server)
    places = [(url.netloc + url.path).rstrip("/")]
    if older := constants.LE_REUSE_SERVERS.get(places[0]):
        places.append(older)
    return [directory / constants.ACCOUNTS_DIR / place for place in places]


@functools.cache
def account_url(folder: Path) -> str:
    """Load an account as certbot does."""
    readers = {
        "private_key.json": vars(acme)["jose"].JWK,
        "meta.json": account.Account.Meta,
        "regr.json": messages.RegistrationResource,
    }
    for name, reader in readers.items():
        path = folder / name
        text = read_secret_file(str(path), str(path)).text
        try:
            loaded = reader.json_loads(text)
        except Exception:  # noqa: BLE001 (they raise all kinds, and may quote the key)
            raise FreensError(f"{path} is damaged.") from None
    return str(loaded.uri)
