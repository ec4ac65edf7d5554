"""Install a new certificate and its private key together.

lego overwrites the certificate and the key one after the other, so an interruption can leave a
certificate with the wrong key. To prevent that, a renewal has three steps:

1. lego writes its files to a private work directory, LEGO_PATH/lego-renew/work.
2. `verify` checks the files, and `commit` renames the directory to LEGO_PATH/lego-renew/ready.
3. `install` copies the files to LEGO_PATH/certificates, and only then deletes the ready directory.

If step 3 is interrupted, the next run finds the ready directory and repeats that step, without
ordering another certificate.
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
from certbot_dns_freens.key_pair import load_key_pair
from certbot_dns_freens.signals import STOP_SIGNALS

from .accounts import prepare_accounts
from .decision import Need, Order
from .extra_formats import FORMATS, has_key, holds_certificate
from .pfx import open_pfx
from .record import IssuanceRecord, read_json, read_record, record_path, write_record
from .stored import StoredCertificate, target_of

WORK = "lego-renew/work"
READY = "lego-renew/ready"
BASIC_FILES = (".key", ".crt", ".issuer.crt", ".json")
TEMPORARY_ERRORS = (errno.EDQUOT, errno.EIO, errno.ENOSPC)
# After an early renewal that the CA asked for (ARI), the CA is not asked again for this long.
ARI_PAUSE = 2 * DAY


def check_replaceable(stored: StoredCertificate) -> None:
    """Test whether the certificate's files can be overwritten, and raise an error if not.

    This is called before lego orders a certificate, so that no order is wasted on a permission
    problem.
    """
    for stem in stored.stems:
        for extension in BASIC_FILES:
            path = stored.conf.file(stem, extension)
            if os.path.lexists(path):
                _try_draft(target_of(path, stored.stems))


def prepare_work_directory(stored: StoredCertificate, order: Order) -> Path:
    """Create a fresh work directory to use as lego's --path, and return its path.

    If `order` needs the current certificate and key, they are copied into the work directory. The
    subdirectory `accounts` is a symlink to LEGO_PATH/accounts, so that a newly registered ACME
    account is kept even if the order fails.
    """
    directory = stored.conf.directory
    work = directory / WORK
    remove_work_directory(directory)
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
        # Without this .json file, lego 5 would treat the renewal as a first order, and create a new
        # key.
        profile = stored.conf.flag_value("--profile")
        resource.write_text(json.dumps({"domains": stored.record.names, "profile": profile}))
    return work


def remove_work_directory(directory: Path) -> None:
    if (directory / WORK).exists():
        shutil.rmtree(directory / WORK)


def work_file(stored: StoredCertificate, extension: str) -> Path:
    return stored.conf.directory / WORK / "certificates" / f"{stored.conf.stem}{extension}"


def verify(stored: StoredCertificate, order: Order) -> Certificate | None:
    """Check the new certificate that lego wrote to the work directory, and return it.

    Return None if lego wrote no new certificate. Raise an error if the certificate has expired,
    does not match its private key, or differs from what was requested. An invalid .pem or .pfx file
    is not an error: the file is deleted and a warning is logged.
    """
    chain, key = work_file(stored, ".crt"), work_file(stored, ".key")
    if not chain.exists():
        return None
    certificate = read_certificate(chain)
    if stored.certificate and certificate.serial == stored.certificate.serial:
        return None
    load_key_pair(chain, key)
    if missing := [name for name in stored.conf.names if name not in certificate.names]:
        raise FreensError(f"The new certificate does not cover the domain {show(missing[0])}.")
    if certificate.expires < time.time():
        raise FreensError(
            "According to this host's clock, the new certificate has already expired.",
            "Check that the clock is correct.",
        )
    if order.key_type not in ("", certificate.key_type):
        raise FreensError(
            f"The new certificate does not have the requested key type, {order.key_type}."
        )
    if order.keeps_key:
        load_key_pair(chain, stored.file(".key"))
    for path in (work_file(stored, f".{name}") for name in order.extra_formats.formats):
        if not (has_key(path) and holds_certificate(path, certificate, stored.conf.pfx_password)):
            logger.warning(
                "%s: lego did not create a valid %s file, so that file was not installed.",
                stored.conf.path,
                path.suffix,
            )
            path.unlink(missing_ok=True)
    return certificate


def commit(stored: StoredCertificate, order: Order, certificate: Certificate) -> None:
    """Mark a newly obtained certificate as ready to install, and save how it was issued.

    The files are moved to LEGO_PATH/lego-renew/ready. The `install` function later copies them from
    there.
    """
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
        shaping=conf.certificate_flags,
        asked=order.extra_formats.requested,
        received=int(time.time()),
        # A faulty CA may ask for an early renewal of every new certificate. The pause prevents an
        # order on every run.
        no_ari_until=time.time() + ARI_PAUSE if order.need is Need.ARI_CHECK else 0,
    )
    _mark_ready(stored, order, record)


def commit_copies(stored: StoredCertificate, order: Order) -> None:
    """Prepare to update the copy of a certificate that is kept under an old file name.

    lego names its files after the first domain in DOMAINS. If the user changes that domain, a
    server might still read the old files. So `lego-renew` keeps a copy of the current certificate
    under the old file name.

    Call this function if the copy is out of date. The function puts the current certificate in the
    directory LEGO_PATH/lego-renew/ready, and `install` later writes the copy. The CA is not
    contacted.
    """
    prepare_work_directory(stored, order)
    for path in (each for each in order.extra_formats.written if each.stem == stored.stem):
        # A copy of this .pfx file would give the other files a password that is not configured.
        if path.suffix == ".pfx" and not open_pfx(path, stored.conf.pfx_password):
            continue
        if stored.certificate and holds_certificate(
            path, stored.certificate, stored.conf.pfx_password
        ):
            shutil.copyfile(path, work_file(stored, path.suffix))
    _mark_ready(stored, order, stored.record)


def _mark_ready(stored: StoredCertificate, order: Order, record: IssuanceRecord) -> None:
    """Rename lego's work directory to `ready`, to mark the new certificate as ready to install.

    Before the rename, two files are added to the directory. note.json says how the certificate was
    issued, and stems.json says which files to install.
    """
    work = stored.conf.directory / WORK
    files = sorted((work / "certificates").iterdir())
    for path in files:
        _sync(path)
    write_record(work / "note.json", replace(record, is_reloaded=False))
    extra_formats = {f"{stem}.{name}" for stem in stored.stems for name in FORMATS}
    left = sorted(extra_formats - {path.name for path in order.extra_formats.written})
    # "stems" lists the names for the installed files, without extension, such as app.example.com.
    # "files" lists the files that lego wrote. "left" lists the installed .pem and .pfx files that
    # must not be replaced, for example because the user's own hook creates them.
    contents = {"stems": stored.stems, "files": [path.name for path in files], "left": left}
    replace_file(work / "stems.json", json.dumps(contents))
    work.rename(stored.conf.directory / READY)
    _sync(work.parent)


def install(directory: Path) -> None:
    """Install the certificate that is waiting in LEGO_PATH/lego-renew/ready, if there is one.

    `directory` is the LEGO_PATH. It is safe to call this again after an interruption.
    """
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
    # A file that does not exist yet gets the owner and mode of the private key file, because it may
    # contain the private key.
    keys = [served / f"{stem}.key" for stem in stems]
    _replace_all(sources, next(filter(Path.exists, keys), None))
    for stem in stems:
        write_record(record_path(directory, stem), record)
    remove_work_directory(directory)
    # Rename before deleting, so that a half-deleted directory is never taken to be ready.
    ready.rename(directory / WORK)
    remove_work_directory(directory)


def _can_replace(path: Path) -> bool:
    """Return True if a .pem or .pfx file can be replaced.

    On a permanent error, such as a lack of permission, log a warning and return False. The caller
    can still install the .crt and .key files.

    On a temporary error, such as a full disk, raise the `OSError`. The next run of `lego-renew`
    will repeat the installation.
    """
    # Do a trial write that leaves the content unchanged.
    try:
        if path.exists():
            _replace_all({path: path}, None)
        else:
            _try_draft(path)
    except (OSError, FreensError) as error:
        if isinstance(error, OSError) and error.errno in TEMPORARY_ERRORS:
            raise
        reason = getattr(error, "strerror", error)
        logger.warning("Could not write the new certificate to %s: %s", path, reason)
        return False
    return True


def _check_ready(ready: Path, contents: Mapping[str, list[str]], record: IssuanceRecord) -> None:
    """Check a new certificate's files before installing them. Raise an error if one is unusable.

    `ready` is the directory that holds the files. `contents` lists the expected files, and `record`
    says how the certificate was issued.
    """
    stems = contents.get("stems")
    try:
        if not (stems and record.serial):
            raise FreensError(
                "An internal file in that directory (stems.json or note.json) is missing or "
                "damaged."
            )
        directory = ready / "certificates"
        load_key_pair(directory / f"{stems[0]}.crt", directory / f"{stems[0]}.key")
        for name in contents.get("files", [f"{stems[0]}.{each}" for each in record.asked]):
            check_readable(directory / name)
    except FreensError as error:
        raise FreensError(
            f"Cannot install the new certificate from the directory {ready}. {error}",
            f"To abandon that certificate and start over, rename {ready} to any other name. Then "
            "run lego-renew again.",
        ) from None


def _replace_all(sources: Mapping[Path, Path], default_model: Path | None) -> None:
    """Replace several files together. If one cannot be replaced, restore the others.

    `sources` is a mapping of {destination path: source path}.

    An existing file keeps its owner, mode and ACL. For a new file, these are copied from the file
    at the path `default_model`.
    """
    # Write the new contents and the backups to temporary files first. Then only the renames are
    # left, and signals are blocked during those.
    drafts = {target: _draft_of(target) for target in sources}
    backups = {each: each.with_name(f".{each.name}.old") for each in sources if each.exists()}
    try:
        for target, source in sources.items():
            model = target if target in backups else default_model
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
        for directory in {target.parent for target in sources}:
            _sync(directory)
    finally:
        for path in [*drafts.values(), *backups.values()]:
            path.unlink(missing_ok=True)


def _try_draft(target: Path) -> None:
    """Write and delete an empty temporary file, to test that `target` can be replaced."""
    try:
        _write(_draft_of(target), b"", target if target.exists() else None)
    finally:
        _draft_of(target).unlink(missing_ok=True)


def _draft_of(target: Path) -> Path:
    """Return a temporary path next to `target`, such as .app.crt.new for app.crt.

    New content is written to the temporary file first. That file is then renamed to `target`.
    """
    return target.with_name(f".{target.name}.new")


def _write(path: Path, content: bytes, model: Path | None) -> None:
    """Create a file and flush it to disk. It gets the owner, mode and ACL of the file `model`."""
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
