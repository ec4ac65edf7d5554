"""Replacing a certificate's files as a set.

lego works in a private folder. Once its result is verified, that folder is renamed to READY, and
it stays until every served file has been replaced. So any later run can finish the job.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from certbot_dns_freens.certificate import Certificate, read_certificate
from certbot_dns_freens.command import STOP_SIGNALS
from certbot_dns_freens.files import replace_file
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.names import show
from certbot_dns_freens.key_pair import load_pair

from .pfx import serial_in
from .record import IssuanceRecord, read_json, read_record, record_path, write_record
from .stored import StoredCertificate

WORK = "lego-renew/work"
READY = "lego-renew/ready"
BASIC_FILES = (".key", ".crt", ".issuer.crt", ".json")


def prepare_work_folder(stored: StoredCertificate, *, with_certificate: bool) -> Path:
    """Make the folder for lego to work in. The account is shared, so it outlasts a failure."""
    directory = stored.conf.directory
    work = directory / WORK
    remove_work_folder(directory)
    work.mkdir(0o700, parents=True)
    (work / "certificates").mkdir()
    accounts = directory / "accounts"
    accounts.mkdir(0o700, exist_ok=True)
    (work / "accounts").symlink_to(accounts)
    for path in accounts.rglob("*"):
        if path.is_file() and not path.stat().st_size:  # left by a full disk, and fatal to lego
            path.unlink()
    for extension in BASIC_FILES if with_certificate else ():
        if stored.file(extension).exists():
            shutil.copyfile(stored.file(extension), work_file(stored, extension))
    return work


def remove_work_folder(directory: Path) -> None:
    if (directory / WORK).exists():
        shutil.rmtree(directory / WORK)


def work_file(stored: StoredCertificate, extension: str) -> Path:
    return stored.conf.directory / WORK / "certificates" / f"{stored.conf.stem}{extension}"


def verify(stored: StoredCertificate) -> Certificate | None:
    """Return lego's new certificate, or None if it made none. Raise an error if it is unfit."""
    chain, key = work_file(stored, ".crt"), work_file(stored, ".key")
    if not chain.exists():
        return None
    certificate = read_certificate(chain)
    if stored.certificate and certificate.serial == stored.certificate.serial:
        return None
    load_pair(chain, key)
    if missing := [name for name in stored.conf.names if name not in certificate.names]:
        raise FreensError(f"It lacks the name {show(missing[0])}.")
    if certificate.expires < time.time():
        raise FreensError("It has expired.")
    if stored.key_type not in ("", certificate.key_type):
        raise FreensError(f"Its key type is not {stored.key_type}.")
    pem, pfx = work_file(stored, ".pem"), work_file(stored, ".pfx")
    if "pem" in stored.formats:
        load_pair(pem, pem)
        load_pair(pem, key)
    if "pfx" in stored.formats and not (
        pfx.exists() and serial_in(pfx.read_bytes(), stored.pfx_password)
    ):
        raise FreensError(f"{pfx} is missing or damaged.")
    return certificate


def commit(stored: StoredCertificate, record: IssuanceRecord) -> None:
    """Mark the verified files as ready to install."""
    directory = stored.conf.directory
    work = directory / WORK
    for path in (work / "certificates").iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    write_record(work / "note.json", record)
    replace_file(work / "stems.json", json.dumps({"stems": stored.stems}))
    work.rename(directory / READY)
    _sync(work.parent)


def install(directory: Path) -> None:
    """Put the files that are ready in place of the served ones, if any are ready."""
    ready = directory / READY
    if not ready.exists():
        return
    stems = read_json(ready / "stems.json")["stems"]
    served = directory / "certificates"
    served.mkdir(0o700, exist_ok=True)
    sources = {}
    for stem in stems:
        for source in sorted((ready / "certificates").iterdir()):
            sources[(served / source.name.replace(stems[0], stem, 1)).resolve()] = source
    # A file that is new gets the owner and the mode of the key, since it may hold the key.
    keys = [served / f"{stem}.key" for stem in stems]
    _replace_all(sources, next(filter(Path.exists, keys), None))
    for stem in stems:
        write_record(record_path(directory, stem), read_record(ready / "note.json"))
    remove_work_folder(directory)
    ready.rename(directory / WORK)  # so that no half-deleted folder passes for a ready one
    remove_work_folder(directory)


def _replace_all(sources: Mapping[Path, Path], usual_model: Path | None) -> None:
    """Replace each target with its source. All the writing comes first, and then only renames."""
    drafts = {target: target.with_name(f".{target.name}.new") for target in sources}
    backups = {each: each.with_name(f".{each.name}.old") for each in sources if each.exists()}
    try:
        for target, source in sources.items():
            _copy(source, drafts[target], target if target in backups else usual_model)
        for target, backup in backups.items():
            _copy(target, backup, target)
        with _signals_blocked():
            replaced = []
            try:
                for target, draft in drafts.items():
                    draft.replace(target)
                    replaced.append(target)
            except OSError:
                for target in backups.keys() & replaced:
                    backups[target].replace(target)
                raise
        for folder in {target.parent for target in sources}:
            _sync(folder)
    finally:
        for path in [*drafts.values(), *backups.values()]:
            path.unlink(missing_ok=True)


def _copy(source: Path, copy: Path, model: Path | None) -> None:
    """Write a copy to the disk, with the owner, the mode and the ACL of `model`."""
    copy.unlink(missing_ok=True)
    with open(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        if model:
            owner = model.stat()
            os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
            shutil.copystat(model, copy)
        file.write(source.read_bytes())
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
