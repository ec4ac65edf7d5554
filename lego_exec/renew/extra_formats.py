"""Side files: the `.pem` and the `.pfx` beside a certificate's `.crt` and `.key`.

1. The settings say which are written. If they say nothing, a `.pem` that is as lego writes it stays
   so. A private key never goes into a file that has none.
2. A side file neither stops an order nor causes one, but for one after it is first asked for.
3. One that holds an older certificate is reported, until it is fresh, gone or declined.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from certbot_dns_freens.certificate import Certificate, certificate_in
from certbot_dns_freens.files import content_of, real_path
from certbot_dns_freens.freens.errors import Diagnosis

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


@dataclass
class ExtraFormatPlan:
    """What the next certificate does to its side files."""

    pfx_format: str
    asked: dict[str, str]  # to be recorded with it
    written: list[Path] = field(default_factory=list)
    obstacles: dict[Path, str] = field(default_factory=dict)  # to those that are wanted in vain
    needs_order: bool = False
    # The .pfx files whose password is unknown. While there are any, no .pfx file is written.
    locked: list[Path] = field(default_factory=list)

    @property
    def formats(self) -> list[str]:
        return sorted({path.suffix[1:] for path in self.written})


def plan_extra_formats(stored: StoredCertificate, lego_flags: Collection[str]) -> ExtraFormatPlan:
    conf, recorded = stored.conf, stored.record.asked
    pfx_format = conf.flag_value("--pfx.format") or pfx_format_of(stored.file(".pfx"))
    no_pfx = _why_no_pfx(conf, pfx_format, lego_flags)
    plan = ExtraFormatPlan(pfx_format, conf.extra_formats)
    wanted = [(name, path) for name, path in _each_file(stored) if _is_wanted(stored, name, path)]
    plan.locked = [path for _, path in wanted if _needs_password(stored, path)]
    for name, path in wanted:
        if name == "pfx" and plan.locked:
            continue
        if os.path.exists(path) and not has_key(path):  # others may be allowed to read it
            plan.obstacles[path] = (
                f"{path} is not renewed, because it has no private key now. A new .{name} file "
                "would contain the private key, and other users may be able to read this file. "
                "Move or delete the file."
            )
        elif name == "pfx" and no_pfx:
            plan.obstacles[path] = f"{path} cannot be written, because {no_pfx}"
        else:
            plan.written.append(path)
            is_new = name in plan.asked and plan.asked[name] != recorded.get(name)
            plan.needs_order |= is_new and not _is_legos_pem(path)
    if plan.locked or (no_pfx and plan.asked.get("pfx") != recorded.get("pfx")):
        plan.asked.pop("pfx", None)  # its one order comes once lego can make it
    return plan


def check_extra_formats(stored: StoredCertificate, plan: ExtraFormatPlan) -> Iterator[Diagnosis]:
    """Yield what is wrong with each file that the settings have not declined."""
    conf = stored.conf
    yield from map(_missing_password, plan.locked)
    for name, path in _each_file(stored):
        if stored.certificate is None or conf.switch(f"--{name}") is False:
            continue
        if name == "pfx" and plan.locked:
            continue
        is_fresh = holds(path, stored.certificate, conf.pfx_password)
        was_delivered = stored.record.asked.get(name) == conf.extra_formats.get(name)
        if _leads_nowhere(path):
            problem = f"{path} is a broken symlink. Fix or delete the symlink."
        elif path in plan.obstacles and not (is_fresh and was_delivered):
            problem = plan.obstacles[path]
        elif is_fresh is False:
            problem = (
                f"{path} holds an older certificate than {stored.file('.crt').name}. "
                f"If you create the .{name} file yourself, update it in RELOAD_HOOK. "
                "If nothing uses the file, delete it."
            )
        elif was_delivered and _was_deleted(stored, name, path):
            problem = (
                f"{path} is missing, although LEGO_FLAGS has --{name}. "
                "If a script moves the file on purpose, run that script as RELOAD_HOOK."
            )
        else:
            continue
        ignore = f"To make lego-renew ignore .{name} files, put --{name}=false in LEGO_FLAGS."
        if name in conf.extra_formats:
            remedy = f"{ignore} To renew the certificate and write a new .{name} file, run:"
            yield Diagnosis(problem, remedy, (), [conf.force_command])
        else:
            flags = "--pfx and --pfx.pass PASSWORD" if name == "pfx" else "--pem"
            remedy = f"To make lego-renew write the file, add {flags} to LEGO_FLAGS. {ignore}"
            yield Diagnosis(problem, remedy)


def holds(path: Path, present: Certificate, password: str) -> bool | None:
    """Return True if a side file is fresh, False if it is stale, and None if it is neither."""
    held = certificate_in(path) if path.suffix == ".pem" else open_pfx(path, password)
    if held and held.serial == present.serial:
        return True
    if held:
        return False if held.begins <= present.begins else None
    if path.suffix == ".pfx" and content_of(path):  # with another password, or an unknown format
        return path.stat().st_mtime >= present.begins
    return None


def has_key(path: Path) -> bool:
    return b"PRIVATE KEY" in content_of(path) if path.suffix == ".pem" else pfx_has_key(path)


def _each_file(stored: StoredCertificate) -> list[tuple[str, Path]]:
    return [(name, stored.conf.file(stem, f".{name}")) for name in FORMATS for stem in stored.stems]


def _is_wanted(stored: StoredCertificate, name: str, path: Path) -> bool:
    is_asked_for = stored.conf.switch(f"--{name}")
    if is_asked_for is not None:
        return is_asked_for
    if path.stem not in stored.records and not os.path.lexists(path):  # a new first name
        return _is_legos_pem(stored.file(path.suffix))
    return _is_legos_pem(path)


def _is_legos_pem(path: Path) -> bool:
    chain, key = content_of(path.with_suffix(".crt")), content_of(path.with_suffix(".key"))
    return path.suffix == ".pem" and bool(key) and content_of(path).startswith(chain + key)


def _leads_nowhere(path: Path) -> bool:
    """Tell whether a path is a link into a folder that has gone, or a loop of links."""
    target = real_path(path)
    return os.path.islink(path) and (os.path.islink(target) or not os.path.isdir(target.parent))


def _why_no_pfx(conf: LegoConf, pfx_format: str, lego_flags: Collection[str]) -> str:
    if pfx_format != DEFAULT_PFX_FORMAT and pfx_format not in lego_flags:
        return (
            f"it needs the format {pfx_format}, which the installed lego does not support. "
            f"Install a newer lego, or put --pfx.format {DEFAULT_PFX_FORMAT} in LEGO_FLAGS. "
            "RELOAD_HOOK can then convert each new file to another format."
        )
    if any(ord(character) > 0xFFFF for character in conf.pfx_password):
        return (
            "the password contains a character that .pfx files do not support, such as an emoji. "
            "Choose another password for --pfx.pass."
        )
    return ""


def _needs_password(stored: StoredCertificate, path: Path) -> bool:
    """Return True if replacing this .pfx file would change the user's password to lego's default.

    A file that `lego-renew` itself wrote with the default password may be replaced. If that file
    now has another password, a hook has re-encrypted it, and will re-encrypt the next file too.
    """
    record = stored.records.get(path.stem)
    with_default = [pfx_digest(DEFAULT_PFX_PASSWORD, each) for each in (None, *PFX_FORMATS)]
    if record and not record.is_taken_over and record.asked.get("pfx") in with_default:
        return False
    return has_unknown_password(stored.conf, path)


def _missing_password(path: Path) -> Diagnosis:
    return Diagnosis(
        f"{path} will not be renewed, because no password is configured for it, and it does not "
        f'open with lego\'s default password, "{DEFAULT_PFX_PASSWORD}".',
        "Add --pfx.pass PASSWORD to LEGO_FLAGS. If RELOAD_HOOK re-encrypts the file, give the "
        "password that the hook opens the file with.",
    )


def _was_deleted(stored: StoredCertificate, name: str, path: Path) -> bool:
    """Return True if a requested .pem or .pfx file is gone, and no hook can have moved it."""
    record = stored.records.get(path.stem)
    was_written = record is not None and name in record.asked
    return was_written and not stored.conf.reload_hook and not os.path.exists(path)
