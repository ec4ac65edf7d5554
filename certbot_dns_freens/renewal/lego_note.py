"""What `lego-renew` remembers of a certificate, since lego's own files do not say enough."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..files import replace_file
from ..freens.credentials import read_secret_file
from ..freens.errors import FreensError
from ..freens.names import show
from .certificate import Certificate
from .lego_conf import LETS_ENCRYPT_SERVER, LegoConf


@dataclass(frozen=True)
class Note:
    serial: str = ""  # of the certificate that the rest is about
    former_serial: str = ""
    ca: str = ""  # empty if a wrapper hid it
    email: str = ""
    account: str = ""  # its URL, if lego's files tell
    names: list[str] = field(default_factory=list)  # as asked for: a CA may add some
    is_taken_over: bool = False  # the above was inferred from lego's files
    is_reloaded: bool = True
    is_running: bool = False  # lego was started, and its end was not seen


class Account(NamedTuple):
    folder: Path
    url: str


def read_note(conf: LegoConf, certificate: Certificate | None) -> Note:
    """The note on this certificate. If there is none, lego's files stand in for it."""
    try:
        note = Note(**_read_json(_path(conf)))
    except TypeError:
        note = Note()
    if certificate is None or certificate.serial == note.serial:
        return replace(note, is_running=False)
    is_reloaded = note.is_reloaded and not note.is_running
    return replace(_infer(conf, certificate), former_serial=note.serial, is_reloaded=is_reloaded)


def write_note(conf: LegoConf, note: Note) -> None:
    _path(conf).parent.mkdir(exist_ok=True)
    replace_file(_path(conf), json.dumps(asdict(note), indent=2))


def note_for(conf: LegoConf, certificate: Certificate) -> Note:
    """For a certificate that has been issued with these settings."""
    account = issuing_account(conf)
    return Note(
        serial=certificate.serial,
        ca=conf.ca,
        email=conf.email,
        account=account.url if account else "",
        names=sorted(conf.domains),
    )


def what_changed(conf: LegoConf, note: Note) -> str | None:
    """Why the settings need another certificate than the one in the note."""
    if note.ca and _normal(conf.ca) != _normal(note.ca):
        return "The certificate is from another CA than the settings name."
    has_gone = note.account and not any(each.url in ("", note.account) for each in accounts(conf))
    if conf.email != note.email or has_gone:
        return "The certificate is from another CA or account than the settings name."
    if sorted(conf.domains) != note.names:
        return "The certificate's names differ from DOMAINS."
    return None


def accounts(conf: LegoConf) -> Iterator[Account]:
    """Those that lego may use with these settings."""
    host = urlsplit(conf.ca).netloc.replace(":", "_")  # none in a short name, as lego 5 takes
    for server in sorted(conf.directory.glob("accounts/*")):
        path = server / conf.email / "account.json"
        if host in ("", server.name) and path.exists():
            registration = _read_json(path).get("registration")
            url = ""
            if isinstance(registration, dict):
                url = str(registration.get("uri") or registration.get("accountURL") or "")
            yield Account(path.parent, url)


def issuing_account(conf: LegoConf) -> Account | None:
    """One of them that is at the CA where lego says that it got the certificate."""
    resource = _read_json(conf.file(".json", conf.stored_stem()))
    issuer = _host(str(resource.get("certUrl", "")))
    for account in accounts(conf):
        if not (issuer and account.url) or _host(account.url) == issuer:
            return account
    return None


def _infer(conf: LegoConf, certificate: Certificate) -> Note:
    names = sorted(map(show, certificate.names))
    if issuing_account(conf) is None:
        return Note(certificate.serial, names=names, is_taken_over=True)
    return replace(note_for(conf, certificate), names=names, is_taken_over=True)


def _path(conf: LegoConf) -> Path:
    return conf.directory / "lego-renew" / f"{conf.stem}.json"


def _host(url: str) -> str:
    found = re.match(r"https://([^/]+)", url)
    return found[1].lower() if found else ""


def _normal(ca: str) -> str:
    return LETS_ENCRYPT_SERVER if ca == "letsencrypt" else ca.rstrip("/")


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(FreensError, ValueError):
        content = json.loads(read_secret_file(str(path), str(path)).text)
        if isinstance(content, dict):
            return content
    return {}
