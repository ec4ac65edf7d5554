"""Find and repair lego's ACME accounts.

lego stores each account in LEGO_PATH/accounts/CA_HOST/EMAIL/, with its details in account.json.
lego 4 keeps the account's private key in the subdirectory `keys`, and lego 5 keeps the key next to
account.json. If lego does not find the key where it expects it, lego creates a new account.
"""

from __future__ import annotations

import json
import shlex
import shutil
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from certbot_dns_freens.files import replace_file
from certbot_dns_freens.freens.errors import FreensError

from .conf import LegoConf
from .record import read_json


def account_directories(conf: LegoConf) -> list[Path]:
    """Return the directories of the existing ACME accounts that match this config file."""
    return [
        each for each in _possible_account_directories(conf) if (each / "account.json").exists()
    ]


def _possible_account_directories(conf: LegoConf) -> list[Path]:
    """Return the directories where lego would keep the ACME account for this config file.

    Each path has the form LEGO_PATH/accounts/CA_HOST/EMAIL, and does not have to exist. If the CA's
    host name is unknown, the result has one path for each CA in LEGO_PATH/accounts.
    """
    # The host is empty if LEGO_SERVER is one of lego 5's short CA names, or if the CA is unknown.
    host = urlsplit(conf.ca).netloc.replace(":", "_")
    name = conf.flag_value("--account-id") or conf.email
    cas = sorted(conf.directory.glob("accounts/*"))
    return [each / name for each in cas if host in ("", each.name)]


def check_layout(conf: LegoConf, *, is_version_5: bool) -> None:
    """Raise an error if the ACME account was stored by a different major version of lego.

    lego 4 and lego 5 keep the account's private key in different directories. Without this check,
    the installed lego would not find the key, and would register a new account.
    """
    for account_directory in account_directories(conf):
        is_for_5 = any(account_directory.glob("*.key"))
        if is_for_5 and not is_version_5:
            raise FreensError(
                f"The ACME account in {conf.directory} is stored in the format of lego 5, but the "
                f"program {conf.lego} is lego 4, which cannot read that format.",
                f"Install lego 5, or correct LEGO in {conf.path}.",
            )
        if is_version_5 and not is_for_5 and any(account_directory.glob("keys/*.key")):
            raise FreensError(
                f"The ACME account in {conf.directory} is stored in the format of lego 4. "
                "lego 5 would not find this account, and would register a new one.",
                "Back up the directory. Then, to convert it for lego 5, run:",
                commands=[shlex.join([conf.lego, "migrate", "--path", str(conf.directory)])],
            )


def prepare_accounts(conf: LegoConf) -> None:
    """Repair the ACME account files that an interrupted run of lego can leave behind.

    - A full disk can leave empty files. These files are deleted, because lego cannot load them.
    - If an account has a private key but no account.json, a minimal account.json is created.
    """
    for account_directory in _possible_account_directories(conf):
        for path in account_directory.rglob("*"):
            if path.is_file() and not path.stat().st_size:
                path.unlink()
        # If account.json exists, lego 5 looks up the account at the CA by its key. If the file is
        # missing, lego 5 overwrites the key.
        if (
            any(account_directory.glob("*.key"))
            and not (account_directory / "account.json").exists()
        ):
            account = {"id": account_directory.name, "email": conf.email, "registration": None}
            replace_file(account_directory / "account.json", json.dumps(account))


def move_unregistered_account(conf: LegoConf, output: str) -> bool:
    """Move an unregistered ACME account to another directory, so that lego can register a new one.

    lego 5 saves an account to disk before registering it with the CA. If the registration fails,
    lego 5 does not try again. Every later run then fails with the error accountDoesNotExist.

    If lego's `output` contains that error, move the account to LEGO_PATH/unregistered-*. Return
    True if an account was moved.
    """
    if "accountDoesNotExist" not in output:
        return False
    directories = account_directories(conf)
    # If there are accounts at several CAs, the output shows which CA has answered.
    if len(directories) > 1:
        directories = [
            each for each in directories if f"//{each.parent.name.replace('_', ':')}/" in output
        ]
    accounts = {each: read_json(each / "account.json") for each in directories}
    unregistered = [each for each in directories if accounts[each].get("registration", {}) is None]
    for account_directory in unregistered:
        aside = Path(
            tempfile.mkdtemp(prefix="unregistered-", dir=conf.directory), account_directory.name
        )
        shutil.move(account_directory, aside)
        # If lego 5 created its own key next to a key of lego 4, the CA may still know the older
        # key. Put the older key where lego 5 will try it next.
        if any(aside.glob("*.key")):
            for key in aside.glob("keys/*.key"):
                account_directory.mkdir(0o700, exist_ok=True)
                shutil.copy(key, account_directory)
    return bool(unregistered)
