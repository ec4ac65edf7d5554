"""lego's accounts, in the layouts of lego 4 and of lego 5."""

from __future__ import annotations

import shlex
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from certbot_dns_freens.freens.errors import FreensError

from .conf import LegoConf
from .record import read_json


def account_folders(conf: LegoConf) -> list[Path]:
    """Return the folders of the accounts that lego may use with these settings."""
    host = urlsplit(conf.ca).netloc.replace(":", "_")  # none in a short name, as lego 5 takes
    folders = [each / conf.email for each in sorted(conf.directory.glob("accounts/*"))]
    folders = [each for each in folders if host in ("", each.parent.name)]
    return [each for each in folders if (each / "account.json").exists()]


def check_layout(conf: LegoConf, *, is_version_5: bool) -> None:
    """Raise an error if this lego would not find the account's key, and so would make another."""
    for folder in account_folders(conf):
        is_for_5 = any(folder.glob("*.key"))
        if is_for_5 and not is_version_5:
            raise FreensError(
                f"{conf.directory} is laid out for lego 5, and {conf.lego} is lego 4.",
                f"Install lego 5, or correct LEGO in {conf.path}.",
            )
        if is_version_5 and not is_for_5 and any(folder.glob("keys/*.key")):
            migrate = shlex.join([conf.lego, "migrate", "--path", str(conf.directory)])
            raise FreensError(
                f"{conf.directory} is laid out for lego 4, so lego 5 would make a new account.",
                f"Back it up, and run `{migrate}`.",
            )


def discard_failed_registration(conf: LegoConf, output: str) -> bool:
    """Delete an account that was never registered, if lego's output has the CA's word for that.

    lego 5 saves an account before it registers, and from then on only looks its key up.
    """
    if "accountDoesNotExist" not in output:
        return False
    folders = account_folders(conf)
    if len(folders) > 1:  # at several CAs, so the output has to say which one answered
        folders = [each for each in folders if f"//{each.parent.name.replace('_', ':')}/" in output]
    unregistered = [each for each in folders if _is_unregistered(each)]
    for folder in unregistered:
        shutil.rmtree(folder)
    return bool(unregistered)


def _is_unregistered(folder: Path) -> bool:
    account = read_json(folder / "account.json")
    return "registration" in account and account["registration"] is None
