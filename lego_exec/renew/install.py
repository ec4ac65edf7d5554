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
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from certbot_dns_freens.certificate import DAY, Certificate, read_certificate
from certbot_dns_freens.console import logger
from certbot_dns_freens.files import check_readable, replace_file
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.names import show
from certbot_dns_freens.key_pair import load_pair
from certbot_dns_freens.signals import STOP_SIGNALS

from .accounts import prepare_accounts
from .decision import Need, Order
from .extra_formats import FORMATS, has_key, holds
from .pfx import open_pfx
from .record import IssuanceRecord, read_json, read_record, record_path, write_record
from .stored import StoredCertificate, target_of

WORK = "lego-renew/work"
READY = "lego-renew/ready"
BASIC_FILES = (".key", ".crt", ".issuer.crt", ".json")
PASSING_ERRORS = (errno.EDQUOT, errno.EIO, errno.ENOSPC)
ARI_PAUSE = 2 * DAY


def check_replaceable(stored: StoredCertificate) -> None:
    """Try now what installing will need of each file's folder and owner, to waste no order."""
    for stem in stored.stems:
        for extension in BASIC_FILES:
            path = stored.conf.file(stem, extension)
            if os.path.lexists(path):
                _try_draft(target_of(path, stored.stems))


def prepare_work_folder(stored: StoredCertificate, order: Order) -> Path:
    """Make the folder for lego to work in. The account is shared, so it outlasts a failure."""
    directory = stored.conf.directory
    work = directory / WORK
    remove_work_folder(directory)
    work.mkdir(0o700, parents=True)
    (work / "certificates").mkdir()
    (directory / "accounts").mkdir(0o700, exist_ok=True)
    (work / "accounts").symlink_to(directory / "accounts")
    prepare_accounts(stored.conf)
    for extension in BASIC_FILES if order.starts_from_old_files else ():
        if stored.file(extension).exists():
            shutil.copyfile(stored.file(extension), work_file(stored, extension))
    resource = work_file(stored, ".json")
    if order.starts_from_old_files and not read_json(resource):
        # Without it lego 5 would make a first order, with a new key.
        profile = stored.conf.flag_value("--profile")
        resource.write_text(json.dumps({"domains": stored.record.names, "profile": profile}))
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
        raise FreensError(f"The certificate does not cover the domain {show(missing[0])}.")
    if certificate.expires < time.time():
        raise FreensError("The certificate has already expired.", "Check this host's clock.")
    if order.key_type not in ("", certificate.key_type):
        raise FreensError(f"The certificate's key type is not {order.key_type}, as was requested.")
    if order.keeps_key:
        load_pair(chain, stored.file(".key"))
    for path in (work_file(stored, f".{name}") for name in order.extra_formats.formats):
        if not (has_key(path) and holds(path, certificate, stored.conf.pfx_password)):
            logger.warning(
                "%s: lego did not create a valid %s file. The new certificate is installed "
                "without that file.",
                stored.conf.path,
                path.suffix,
            )
            path.unlink(missing_ok=True)
    return certificate


def commit(stored: StoredCertificate, order: Order, certificate: Certificate) -> None:
    """Mark the certificate that lego has made, once verified, as ready to install."""
    conf = stored.conf
    record = IssuanceRecord(
        serial=certificate.serial,
        former_serial=stored.record.serial,
        conf=conf.identity,
        first=conf.stem,
        ca=conf.ca,
        email=conf.email,
        names=sorted(conf.domains),
        key_type=certificate.key_type,
        shaping=conf.shaping,
        asked=order.extra_formats.asked,
        received=int(time.time()),
        # A CA may say of each new certificate too that it should be renewed at once.
        no_ari_until=time.time() + ARI_PAUSE if order.need is Need.ARI_CHECK else 0,
    )
    _mark_ready(stored, order, record)


def commit_copies(stored: StoredCertificate, order: Order) -> None:
    """Mark the present files as ready to install, for the names whose files lag behind."""
    prepare_work_folder(stored, order)
    for path in (each for each in order.extra_formats.written if each.stem == stored.stem):
        # A copy of this .pfx file would give the other files a password that is not configured.
        if path.suffix == ".pfx" and not open_pfx(path, stored.conf.pfx_password):
            continue
        if stored.certificate and holds(path, stored.certificate, stored.conf.pfx_password):
            shutil.copyfile(path, work_file(stored, path.suffix))
    _mark_ready(stored, order, stored.record)


def _mark_ready(stored: StoredCertificate, order: Order, record: IssuanceRecord) -> None:
    work = stored.conf.directory / WORK
    files = sorted((work / "certificates").iterdir())
    for path in files:
        _sync(path)
    write_record(work / "note.json", replace(record, is_reloaded=False))
    extra_formats = {f"{stem}.{name}" for stem in stored.stems for name in FORMATS}
    left = sorted(extra_formats - {path.name for path in order.extra_formats.written})
    contents = {"stems": stored.stems, "files": [path.name for path in files], "left": left}
    replace_file(work / "stems.json", json.dumps(contents))
    work.rename(stored.conf.directory / READY)
    _sync(work.parent)


def install(directory: Path) -> None:
    """Put the files that are ready in place of the served ones, if any are ready."""
    ready = directory / READY
    if not ready.exists():
        return
    contents, record = read_json(ready / "stems.json"), read_record(ready / "note.json")
    _check_ready(ready, contents, record)
    stems, left = contents["stems"], contents.get("left", [])
    served = directory / "certificates"
    served.mkdir(0o700, exist_ok=True)
    sources = {}
    for stem in stems:
        for source in sorted((ready / "certificates").iterdir()):
            path = served / source.name.replace(stems[0], stem, 1)
            target = target_of(path, stems)
            if path.name not in left and (path.suffix[1:] not in FORMATS or _can_replace(target)):
                sources[target] = source
    # A file that is new gets the owner and the mode of the key, since it may hold the key.
    keys = [served / f"{stem}.key" for stem in stems]
    _replace_all(sources, next(filter(Path.exists, keys), None))
    for stem in stems:
        write_record(record_path(directory, stem), record)
    remove_work_folder(directory)
    ready.rename(directory / WORK)  # so that no half-deleted folder passes for a ready one
    remove_work_folder(directory)


def _can_replace(side_file: Path) -> bool:
    """Replace a side file with itself, so that one that cannot be replaced stops no other."""
    try:
        if side_file.exists():
            _replace_all({side_file: side_file}, None)
        else:
            _try_draft(side_file)
    except (OSError, FreensError) as error:
        if isinstance(error, OSError) and error.errno in PASSING_ERRORS:
            raise
        reason = getattr(error, "strerror", error)
        logger.warning("Could not write the new certificate to %s: %s", side_file, reason)
        return False
    return True


def _check_ready(ready: Path, contents: Mapping[str, list[str]], record: IssuanceRecord) -> None:
    """Raise an error if anything is missing from the ready folder."""
    stems = contents.get("stems")
    try:
        if not (stems and record.serial):
            raise FreensError(f"The file stems.json or note.json in {ready} is missing or damaged.")
        folder = ready / "certificates"
        load_pair(folder / f"{stems[0]}.crt", folder / f"{stems[0]}.key")
        for name in contents.get("files", [f"{stems[0]}.{each}" for each in record.asked]):
            check_readable(folder / name)
    except FreensError as error:
        raise FreensError(
            f"The new certificate in {ready} cannot be installed. {error}",
            f"Move the directory {ready} to another place, then run lego-renew again.",
        ) from None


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
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for target, draft in drafts.items():
                draft.replace(target)
        except OSError:
            for target in (each for each in backups if not drafts[each].exists()):
                backups[target].replace(target)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for folder in {target.parent for target in sources}:
            _sync(folder)
    finally:
        for path in [*drafts.values(), *backups.values()]:
            path.unlink(missing_ok=True)


def _try_draft(target: Path) -> None:
    try:
        _write(_draft_of(target), b"", target if target.exists() else None)
    finally:
        _draft_of(target).unlink(missing_ok=True)


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.new")


def _write(path: Path, content: bytes, model: Path | None) -> None:
    """Write a new file to the disk, with the owner, the mode and the ACL of `model`."""
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        if model:
            try:
                os.fchown(file.fileno(), model.stat().st_uid, model.stat().st_gid)
            except PermissionError:
                raise FreensError(
                    f"Cannot replace {model}, because the current user may not give the new file "
                    "the same owner and group.",
                    "Run lego-renew as root, or as the file's owner. The owner must be a member "
                    "of the file's group.",
                ) from None
            shutil.copystat(model, path)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
