"""Decide which `.pem` and `.pfx` files to write, and report outdated files.

lego always writes app.example.com.crt and app.example.com.key. With --pem or --pfx it also writes
the certificate and its private key together, to app.example.com.pem or app.example.com.pfx. These
are the "extra formats". Users also create or change such files themselves, often in a reload hook,
so `lego-renew` must be careful about overwriting them. The rules are:

1. --pem and --pfx in the config file turn a format on. --pem=false and --pfx=false turn it off.
2. If the config file does not mention --pem, an existing .pem file is updated only if lego wrote
   it. lego's .pem file is recognized by its content, which is the .crt and .key files joined.
3. An existing file without a private key is never overwritten. That file might be world-readable,
   and the new content would include the key.
4. A .pfx file is written only if the config file has --pfx. If the existing file has a custom
   password, the config file must also have --pfx.pass. Without that flag, the new file would get
   lego's default password, and a service that expects the custom password could not open it.
5. A problem with one of these files never stops a renewal.
6. lego can create these files only together with a new certificate. So each time the user turns a
   format on or changes its settings, `lego-renew` orders one new certificate. A deleted or outdated
   file does not cause an order.
7. A file that holds an older certificate is reported on every run, until it is updated or deleted,
   or the user sets --pem=false or --pfx=false.

Suppose that a hook exports app.example.com.pfx, and that the config file has no --pfx. `lego-renew`
never writes that file (rule 4). But if the hook stops updating the file, `lego-renew` reports it
(rule 7).
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from certbot_dns_freens.certificate import Certificate, try_read_certificate
from certbot_dns_freens.files import read_bytes_or_empty, real_path
from certbot_dns_freens.freens.errors import Diagnosis, numbered

from .conf import DEFAULT_PFX_PASSWORD, LegoConf, pfx_digest
from .pfx import (
    DEFAULT_PFX_FORMAT,
    PFX_FORMATS,
    has_unknown_password,
    open_pfx,
    pfx_format_of,
    pfx_has_key,
)
from .stored import StoredCertificate

FORMATS = ("pem", "pfx")


class Obstacle(NamedTuple):
    """The reason why a .pem or .pfx file cannot be written, and how to fix that."""

    problem: str
    fix: str  # a sentence, such as "Move or delete the existing file."


@dataclass
class ExtraFormatPlan:
    """Lists the .pem and .pfx files to write when the certificate is next issued.

    It also lists the files that the user wants but that cannot be written.
    """

    pfx_format: str
    # The requested formats, each with a hash of its settings, for the next issuance record.
    requested: dict[str, str]
    written: list[Path] = field(default_factory=list)
    # The files that are requested but cannot be written, each with a message that says why.
    obstacles: dict[Path, Obstacle] = field(default_factory=dict)
    needs_order: bool = False  # True if a newly requested file needs a new certificate now.
    # The .pfx files whose password is unknown. While there are any, no .pfx file is written.
    locked: list[Path] = field(default_factory=list)

    @property
    def formats(self) -> list[str]:
        """Return the formats that lego has to write: "pem", "pfx", both or neither."""
        return sorted({path.suffix[1:] for path in self.written})


def plan_extra_formats(stored: StoredCertificate, lego_flags: Collection[str]) -> ExtraFormatPlan:
    """Decide which .pem and .pfx files to write at the next renewal of this certificate.

    `lego_flags` holds the flags that the installed lego supports.
    """
    conf, recorded = stored.conf, stored.record.asked
    pfx_format = conf.flag_value("--pfx.format") or pfx_format_of(stored.file(".pfx"))
    pfx_obstacle = _why_pfx_cannot_be_written(conf, pfx_format, lego_flags)
    plan = ExtraFormatPlan(pfx_format, conf.extra_formats)
    wanted = [(name, path) for name, path in _each_file(stored) if _is_wanted(stored, name, path)]
    plan.locked = [path for _, path in wanted if _needs_password(stored, path)]
    for name, path in wanted:
        if name == "pfx" and plan.locked:
            continue
        if os.path.exists(path) and not has_key(path):
            plan.obstacles[path] = Obstacle(
                f"{path} was not overwritten, because that could reveal the private key to other "
                "users. The file contains no key now, so its permissions might allow anyone to "
                "read it. Overwriting the file would add the key and keep those permissions.",
                "Move or delete the existing file.",
            )
        elif name == "pfx" and pfx_obstacle:
            problem = f"Cannot create {path}, because {pfx_obstacle.problem}."
            plan.obstacles[path] = Obstacle(problem, pfx_obstacle.fix)
        else:
            plan.written.append(path)
            is_new = name in plan.requested and plan.requested[name] != recorded.get(name)
            plan.needs_order |= is_new and not _is_pem_from_lego(path)
    if plan.locked or (pfx_obstacle and plan.requested.get("pfx") != recorded.get("pfx")):
        # Record that the .pfx file was not written. A new certificate is then ordered as soon as
        # the problem is fixed.
        plan.requested.pop("pfx", None)
    return plan


def check_extra_formats(stored: StoredCertificate, plan: ExtraFormatPlan) -> Iterator[Diagnosis]:
    """Yield a message for each .pem or .pfx file that is outdated, missing or cannot be written.

    A format that is turned off with --pem=false or --pfx=false is not checked.
    """
    conf = stored.conf
    yield from map(_missing_password, plan.locked)
    for name, path in _each_file(stored):
        if stored.certificate is None or conf.switch(f"--{name}") is False:
            continue
        if name == "pfx" and plan.locked:
            continue
        is_up_to_date = holds_certificate(path, stored.certificate, conf.pfx_password)
        was_delivered = stored.record.asked.get(name) == conf.extra_formats.get(name)
        fix = ""
        other_fixes = []
        if _is_broken_symlink(path):
            problem, fix = f"{path} is a broken symlink.", "Fix or delete the symlink."
            if name not in conf.extra_formats:
                other_fixes = ["If nothing uses the symlink, delete it."]
        elif path in plan.obstacles and not (is_up_to_date and was_delivered):
            problem, fix = plan.obstacles[path]
        elif is_up_to_date is False:
            problem = (
                f"{path} holds an older certificate than the current one in "
                f"{stored.file('.crt').name}."
            )
            other_fixes = [
                "If nothing uses the file, delete it.",
                f"If you create the .{name} file yourself, add the command that creates it to "
                "RELOAD_HOOK.",
            ]
        elif was_delivered and _was_deleted(stored, name, path):
            problem = f"{path} is missing, although the config file asks for a .{name} file."
            other_fixes = [
                "If your own script moves the file on purpose, run that script from RELOAD_HOOK. "
                "When RELOAD_HOOK is set, lego-renew does not report a missing file."
            ]
        else:
            continue
        yield _with_advice(conf, name, problem, fix, other_fixes)


def _with_advice(
    conf: LegoConf, name: str, problem: str, first_step: str, other_fixes: list[str]
) -> Diagnosis:
    """Return a message that describes a `problem` with a .pem or .pfx file, and lists the fixes.

    The message always offers two fixes: to turn the format off, or to have lego write a new file.

    - `name`: the format, "pem" or "pfx".
    - `first_step`: what the user must do before lego can write a new file, such as "Fix or delete
      the symlink." It can be empty.
    - `other_fixes`: any further fixes to offer.
    """
    if name in conf.extra_formats:
        turn_off = (
            f"To stop lego-renew from writing and checking .{name} files, put --{name}=false in "
            "LEGO_FLAGS."
        )
        goal, action = f"get a new .{name} file", "renew the certificate with:"
        commands = [conf.force_command]
    else:
        turn_off = f"To make lego-renew ignore .{name} files, put --{name}=false in LEGO_FLAGS."
        flags = "--pfx and --pfx.pass PASSWORD" if name == "pfx" else "--pem"
        goal, action = "make lego-renew update the file", f"add {flags} to LEGO_FLAGS."
        commands = []
    update = f"{first_step} Then, to {goal}, {action}" if first_step else f"To {goal}, {action}"
    remedy = f"Choose one of these fixes: {numbered([*other_fixes, turn_off, update])}"
    return Diagnosis(problem, remedy, commands=commands)


def holds_certificate(path: Path, current: Certificate, password: str) -> bool | None:
    """Check whether the .pem or .pfx file at `path` contains the certificate `current`.

    Return True if it does, and False if it contains an older certificate. Return None if the file
    is missing, or if its contents are something else.

    If `password` does not open a .pfx file, guess from the file's modification time: return True if
    the file was modified after `current` became valid, and False if it was not.
    """
    held = try_read_certificate(path) if path.suffix == ".pem" else open_pfx(path, password)
    if held and held.serial == current.serial:
        return True
    if held:
        return False if held.begins <= current.begins else None
    # The file has another password, or a format that the cryptography library cannot read.
    if path.suffix == ".pfx" and read_bytes_or_empty(path):
        return path.stat().st_mtime >= current.begins
    return None


def has_key(path: Path) -> bool:
    """Return True if the .pem or .pfx file contains a private key."""
    return (
        b"PRIVATE KEY" in read_bytes_or_empty(path) if path.suffix == ".pem" else pfx_has_key(path)
    )


def _each_file(stored: StoredCertificate) -> list[tuple[str, Path]]:
    """List the paths that the certificate's .pem and .pfx files would have, as (format, path).

    The files do not have to exist.

    lego names its files after the first domain in DOMAINS. If the user has changed that domain, the
    list can have paths for both the old and the new domain.
    """
    return [(name, stored.conf.file(stem, f".{name}")) for name in FORMATS for stem in stored.stems]


def _is_wanted(stored: StoredCertificate, name: str, path: Path) -> bool:
    """Return True if the user wants this .pem or .pfx file to be written at each renewal.

    `name` is the format, "pem" or "pfx". If the config file turns --pem or --pfx on or off, that
    setting is used. If the config file does not mention the flag:

    - A .pem file is wanted if lego has written one for this certificate before.
    - A .pfx file is not wanted.
    """
    is_asked_for = stored.conf.switch(f"--{name}")
    if is_asked_for is not None:
        return is_asked_for
    # If the main domain has changed, write new.example.com.pem if lego wrote old.example.com.pem.
    if path.stem not in stored.records and not os.path.lexists(path):
        return _is_pem_from_lego(stored.file(path.suffix))
    return _is_pem_from_lego(path)


def _is_pem_from_lego(path: Path) -> bool:
    """Return True if this .pem file looks as if lego wrote it.

    lego's app.example.com.pem starts with the contents of app.example.com.crt, followed by the
    contents of app.example.com.key.
    """
    chain, key = (
        read_bytes_or_empty(path.with_suffix(".crt")),
        read_bytes_or_empty(path.with_suffix(".key")),
    )
    return path.suffix == ".pem" and bool(key) and read_bytes_or_empty(path).startswith(chain + key)


def _is_broken_symlink(path: Path) -> bool:
    """Return True if `path` is a symlink that cannot be used to write a file.

    Either the symlink is part of a loop, or the directory of its target does not exist.
    """
    target = real_path(path)
    return os.path.islink(path) and (os.path.islink(target) or not os.path.isdir(target.parent))


def _why_pfx_cannot_be_written(
    conf: LegoConf, pfx_format: str, lego_flags: Collection[str]
) -> Obstacle | None:
    """Return the reason why lego cannot write a .pfx file, or None if it can.

    The reason is worded to follow "Cannot create FILE, because".

    `pfx_format` is the encryption format that is needed, such as "SHA256". `lego_flags` lists what
    the installed lego supports.
    """
    if pfx_format != DEFAULT_PFX_FORMAT and pfx_format not in lego_flags:
        return Obstacle(
            f"the installed lego does not support the .pfx format {pfx_format}",
            "Install a version of lego that supports this format, or choose another format with "
            f"--pfx.format in LEGO_FLAGS (all versions support {DEFAULT_PFX_FORMAT}).",
        )
    if any(ord(character) > 0xFFFF for character in conf.pfx_password):
        return Obstacle(
            "the password in --pfx.pass contains an unsupported character, such as an emoji",
            "Choose another password.",
        )
    return None


def _needs_password(stored: StoredCertificate, path: Path) -> bool:
    """Return True if an existing .pfx file has a custom password, but --pfx.pass is not set.

    lego would encrypt the renewed file with its default password, so a service that uses the custom
    password could not open the file.
    """
    record = stored.records.get(path.stem)
    with_default = [pfx_digest(DEFAULT_PFX_PASSWORD, each) for each in (None, *PFX_FORMATS)]
    # If `lego-renew` wrote the file with the default password, it is safe to replace. If the file
    # now has another password, a hook has re-encrypted it, and will re-encrypt the next file too.
    if record and not record.is_taken_over and record.asked.get("pfx") in with_default:
        return False
    return has_unknown_password(stored.conf, path)


def _missing_password(path: Path) -> Diagnosis:
    return Diagnosis(
        f"Cannot renew {path}, because lego-renew cannot open the file. The file probably has a "
        "password that lego-renew does not know.",
        "To have the file replaced, choose a password for the new file, and add --pfx.pass "
        "PASSWORD to LEGO_FLAGS. If your RELOAD_HOOK or another program expects a certain "
        "password, choose that one.",
    )


def _was_deleted(stored: StoredCertificate, name: str, path: Path) -> bool:
    """Return True if an earlier run wrote this .pem or .pfx file, but the file no longer exists.

    `name` is the format, "pem" or "pfx". If a reload hook is configured, the result is always
    False, because the hook might move the file on purpose.
    """
    record = stored.records.get(path.stem)
    was_written = record is not None and name in record.asked
    return was_written and not stored.conf.reload_hook and not os.path.exists(path)
