"""lego's accounts, in the layouts of lego 4 and of lego 5."""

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
    """Return the folders of the accounts that lego may use with these settings."""
    return [each for each in _possible_folders(conf) if (each / "account.json").exists()]


def _possible_folders(conf: LegoConf) -> list[Path]:
    host = urlsplit(conf.ca).netloc.replace(":", "_")  # none in a short name, as lego 5 takes
    name = conf.flag_value("--account-id") or conf.email
    cas = sorted(conf.directory.glob("accounts/*"))
    return [each / name for each in cas if host in ("", each.name)]


def check_layout(conf: LegoConf, *, is_version_5: bool) -> None:
    """Raise an error if this lego would not find the account's key, and so would make another."""
    for folder in account_directories(conf):
        is_for_5 = any(folder.glob("*.key"))
        if is_for_5 and not is_version_5:
            raise FreensError(
                f"The ACME account in {conf.directory} is stored in the format of lego 5, but the "
                f"program {conf.lego} is lego 4, which cannot read that format.",
                f"Install lego 5, or correct LEGO in {conf.path}.",
            )
        if is_version_5 and not is_for_5 and any(folder.glob("keys/*.key")):
            raise FreensError(
                f"The ACME account in {conf.directory} is stored in the format of lego 4. "
                "lego 5 would not find this account, and would register a new one.",
                "Back up the directory. Then, to convert it for lego 5, run:",
                commands=[shlex.join([conf.lego, "migrate", "--path", str(conf.directory)])],
            )


def prepare_accounts(conf: LegoConf) -> None:
    """Remove the empty files of a full disk, which are fatal to lego, and protect a lone key."""
    for folder in _possible_folders(conf):
        for path in folder.rglob("*"):
            if path.is_file() and not path.stat().st_size:
                path.unlink()
        # With this file, lego 5 looks the key up at the CA. Without, it would overwrite the key.
        if any(folder.glob("*.key")) and not (folder / "account.json").exists():
            account = {"id": folder.name, "email": conf.email, "registration": None}
            replace_file(folder / "account.json", json.dumps(account))


def set_failed_registration_aside(conf: LegoConf, output: str) -> bool:
    """Move an account that was never registered, if lego's output has the CA's word for that.

    lego 5 saves an account before it registers, and from then on only looks its key up.
    """
    if "accountDoesNotExist" not in output:
        return False
    folders = account_directories(conf)
    if len(folders) > 1:  # at several CAs, so the output has to say which one answered
        folders = [each for each in folders if f"//{each.parent.name.replace('_', ':')}/" in output]
    accounts = {each: read_json(each / "account.json") for each in folders}
    unregistered = [each for each in folders if accounts[each].get("registration", {}) is None]
    for folder in unregistered:
        aside = Path(tempfile.mkdtemp(prefix="unregistered-", dir=conf.directory), folder.name)
        shutil.move(folder, aside)
        if any(aside.glob("*.key")):  # lego 5 has not tried lego 4's key, which the CA may know
            for key in aside.glob("keys/*.key"):
                folder.mkdir(0o700, exist_ok=True)
                shutil.copy(key, folder)
    return bool(unregistered)
