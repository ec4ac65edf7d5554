"""Replacing a certificate's files as a set.

lego works in a private folder. Once its result is verified, that folder is renamed to READY, and
it stays until every served file has been replaced. So any later run can finish the job.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from certbot_dns_freens.certificate import Certificate, read_certificate
from certbot_dns_freens.files import check_readable, replace_file
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.names import show
from certbot_dns_freens.key_pair import load_pair
from certbot_dns_freens.signals import STOP_SIGNALS

from .conf import FORMATS
from .decision import Order
from .pfx import format_of, may_hold
from .record import IssuanceRecord, read_json, read_record, record_path, write_record
from .stored import StoredCertificate

WORK = "lego-renew/work"
READY = "lego-renew/ready"
BASIC_FILES = (".key", ".crt", ".issuer.crt", ".json")
LASTING_ERRORS = (errno.EACCES, errno.EBUSY, errno.EPERM, errno.EROFS)


def check_replaceable(stored: StoredCertificate) -> None:
    """Try now what installing will need of each file's folder and owner, to waste no order."""
    for stem in stored.stems:
        for extension in BASIC_FILES:
            target = stored.conf.file(stem, extension).resolve()
            if target.exists():
                try:
                    _write(_draft_of(target), b"", target)
                finally:
                    _draft_of(target).unlink(missing_ok=True)


def with_mended_side_files(stored: StoredCertificate) -> StoredCertificate:
    """Try again each side file that could not be written, and forget those that now can."""
    records = {}
    for stem, record in stored.records.items():
        files = {name: stored.conf.file(stem, f".{name}") for name in record.unwritable}
        reasons = {name: _why_unwritable(path) for name, path in files.items()}
        unwritable = {name: reason for name, reason in reasons.items() if reason}
        records[stem] = replace(record, unwritable=unwritable)
    return replace(stored, records=records)


def _why_unwritable(path: Path) -> str | None:
    """Replace a file with itself, and return any lasting reason why that fails."""
    target = path.resolve()
    try:
        if target.is_file():
            _replace_all({target: target}, None)
    except FreensError as error:
        return error.diagnosis.problem
    except OSError as error:
        if error.errno in LASTING_ERRORS:
            return f"Cannot replace {path}: {error.strerror}."
    return None


def prepare_work_folder(stored: StoredCertificate, order: Order) -> Path:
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
    for extension in BASIC_FILES if order.starts_from_old_files else ():
        if stored.file(extension).exists():
            shutil.copyfile(stored.file(extension), work_file(stored, extension))
    resource = work_file(stored, ".json")
    if order.starts_from_old_files and not read_json(resource):
        # Without it lego 5 would make a first order, with a new key.
        resource.write_text(json.dumps({"domains": stored.record.names}))
    return work


def remove_work_folder(directory: Path) -> None:
    if (directory / WORK).exists():
        shutil.rmtree(directory / WORK)


def work_file(stored: StoredCertificate, extension: str) -> Path:
    return stored.conf.directory / WORK / "certificates" / f"{stored.conf.stem}{extension}"


def verify(stored: StoredCertificate, order: Order) -> Certificate | None:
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
    if order.key_type not in ("", certificate.key_type):
        raise FreensError(f"Its key type is not {order.key_type}.")
    if order.keeps_key:
        load_pair(chain, stored.file(".key"))
    pem, pfx = work_file(stored, ".pem"), work_file(stored, ".pfx")
    if "pem" in order.side_files.formats:
        load_pair(pem, pem)
        load_pair(pem, key)
    if "pfx" in order.side_files.formats:
        content = pfx.read_bytes() if pfx.exists() else b""
        if not may_hold(content, stored.conf.pfx_password, certificate.serial):
            raise FreensError(f"{pfx} is missing or damaged.")
    return certificate


def commit(stored: StoredCertificate, order: Order, certificate: Certificate) -> None:
    """Mark the certificate that lego has made, once verified, as ready to install."""
    conf = stored.conf
    pfx = work_file(stored, ".pfx")
    record = IssuanceRecord(
        serial=certificate.serial,
        former_serial=stored.record.serial,
        conf=conf.identity,
        first=conf.stem,
        ca=conf.ca,
        email=conf.email,
        names=sorted(conf.domains),
        key_type=certificate.key_type,
        reuses_key=conf.reuses_key,
        flags=conf.shaping_hash,
        pfx_format=format_of(pfx.read_bytes()) if pfx.exists() else stored.record.pfx_format,
    )
    _mark_ready(stored, order, record)


def commit_copies(stored: StoredCertificate, order: Order) -> None:
    """Mark the present files as ready to install, for the names whose files lag behind."""
    prepare_work_folder(stored, order)
    for path in (stored.file(f".{name}") for name in order.side_files.formats):
        if path.exists() and path not in order.side_files.left:
            shutil.copyfile(path, work_file(stored, path.suffix))
    _mark_ready(stored, order, stored.record)


def _mark_ready(stored: StoredCertificate, order: Order, record: IssuanceRecord) -> None:
    conf = stored.conf
    work = conf.directory / WORK
    files = sorted((work / "certificates").iterdir())
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    # The files not to write, each with the reason if that is not already known.
    left = dict.fromkeys((path.name for path in order.side_files.left), "")
    suffixes = [path.suffix for path in files if path.suffix[1:] in FORMATS]
    for path in (conf.file(stem, suffix) for stem in stored.stems for suffix in suffixes):
        if path.name not in left and (reason := _why_unwritable(path)):
            left[path.name] = reason
    write_record(work / "note.json", replace(record, is_reloaded=False))
    contents = {"stems": stored.stems, "files": [path.name for path in files], "left": left}
    replace_file(work / "stems.json", json.dumps(contents))
    work.rename(conf.directory / READY)
    _sync(work.parent)


def install(directory: Path) -> None:
    """Put the files that are ready in place of the served ones, if any are ready."""
    ready = directory / READY
    if not ready.exists():
        return
    stems = _check_ready(ready)
    served = directory / "certificates"
    served.mkdir(0o700, exist_ok=True)
    left = read_json(ready / "stems.json").get("left", {})
    sources = {}
    for stem in stems:
        for source in sorted((ready / "certificates").iterdir()):
            name = source.name.replace(stems[0], stem, 1)
            if name not in left:
                sources[(served / name).resolve()] = source
    # A file that is new gets the owner and the mode of the key, since it may hold the key.
    keys = [served / f"{stem}.key" for stem in stems]
    _replace_all(sources, next(filter(Path.exists, keys), None))
    for stem in stems:
        _record_installed(directory, stem, left)
    remove_work_folder(directory)
    ready.rename(directory / WORK)  # so that no half-deleted folder passes for a ready one
    remove_work_folder(directory)


def _record_installed(directory: Path, stem: str, left: Mapping[str, str]) -> None:
    """Record the new certificate under one name, with what was decided of the side files there."""
    ready = directory / READY
    note, before = read_record(ready / "note.json"), read_record(record_path(directory, stem))
    side_files, unwritable = dict(before.side_files or {}), dict(before.unwritable)
    for name in FORMATS:
        if reason := left.get(f"{stem}.{name}"):
            unwritable[name] = reason
        elif f"{stem}.{name}" not in left and any(ready.glob(f"certificates/*.{name}")):
            side_files[name] = note.serial
    record = replace(note, side_files=side_files, unwritable=unwritable)
    record = replace(record, is_pfx_doubtful=before.is_pfx_doubtful)
    write_record(record_path(directory, stem), record)


def _check_ready(ready: Path) -> list[str]:
    """Return the names to install the ready files under, or raise an error if any is missing."""
    contents = read_json(ready / "stems.json")
    record = read_record(ready / "note.json")
    stems: list[str] = contents.get("stems", [])
    try:
        if not (stems and record.serial):
            raise FreensError("Its stems.json or its note.json is missing or damaged.")
        folder = ready / "certificates"
        load_pair(folder / f"{stems[0]}.crt", folder / f"{stems[0]}.key")
        for name in contents.get("files", [f"{stems[0]}.{each}" for each in record.formats]):
            check_readable(folder / name)
    except FreensError as error:
        raise FreensError(
            f"The certificate that waits in {ready} cannot be installed. {error}",
            "Delete that folder, and run lego-renew again.",
        ) from None
    return stems


def _replace_all(sources: Mapping[Path, Path], usual_model: Path | None) -> None:
    """Replace each target with its source. All the writing comes first, and then only renames."""
    drafts = {target: _draft_of(target) for target in sources}
    backups = {each: each.with_name(f".{each.name}.old") for each in sources if each.exists()}
    try:
        for target, source in sources.items():
            model = target if target in backups else usual_model
            _write(drafts[target], source.read_bytes(), model)
        for target, backup in backups.items():
            _write(backup, target.read_bytes(), target)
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


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.new")


def _write(path: Path, content: bytes, model: Path | None) -> None:
    """Write a new file to the disk, with the owner, the mode and the ACL of `model`."""
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        if model:
            _give_owner(file.fileno(), model)
            shutil.copystat(model, path)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _give_owner(descriptor: int, model: Path) -> None:
    status = model.stat()
    try:
        os.fchown(descriptor, status.st_uid, status.st_gid)
    except PermissionError:
        if status.st_uid != os.geteuid():
            problem = f"Cannot replace {model} and keep its owner, who is another user."
            raise FreensError(problem, "Run lego-renew as that user, or as root.") from None
        group = str(status.st_gid)
        with suppress(KeyError):
            group = model.group()
        problem = f"Cannot replace {model} and keep its group, {group}."
        raise FreensError(problem, "Add this user to that group, or run as root.") from None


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
