"""A certificate's `.pem` and `.pfx` files: which are lego's, and which to write or to leave.

Whose a file is gets decided once, and recorded, so a hook may rework it at will. A file that cannot
be written is left and reported, and never stops the renewal of `.crt` and `.key`.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from certbot_dns_freens.certificate import MAX_FILE_BYTES, parse_certificate
from certbot_dns_freens.freens.errors import Diagnosis, FreensError

from . import pfx
from .conf import FORMATS, LegoConf
from .record import IssuanceRecord


@dataclass
class SideFiles:
    """What the next certificate does to its side files."""

    pfx_format: str
    pfx_obstacle: Diagnosis | None  # why this lego cannot make a .pfx with these settings
    formats: set[str] = field(default_factory=set)  # to ask lego for
    left: list[Path] = field(default_factory=list)  # not to be written
    stale: list[Path] = field(default_factory=list)  # to be written, and out of date
    reports: list[Diagnosis] = field(default_factory=list)


def recorded_side_files(conf: LegoConf, record: IssuanceRecord) -> dict[str, str]:
    """Return the formats whose files are lego's by a record of any age, each with its serial."""
    if record.side_files is not None:
        return record.side_files
    asked = [name for name in record.formats if conf.wants(name)]  # format 4 listed any it saw
    names = asked if record.digests is None else record.digests
    return {name: record.serial if name in record.formats else "" for name in names}


def with_side_files(
    conf: LegoConf, stem: str, record: IssuanceRecord, earlier: IssuanceRecord
) -> IssuanceRecord:
    """Return a record that says whose each side file is. `earlier` is the one that was stored."""
    paths = {name: conf.file(stem, f".{name}") for name in FORMATS}
    recorded = recorded_side_files(conf, earlier)
    ours = {name: recorded[name] for name in recorded if paths[name].exists()}
    is_new = earlier.side_files is None or earlier.serial != record.serial
    is_first_sight = not earlier.serial or (earlier.is_taken_over and earlier.digests is None)
    was_doubtful = earlier.is_pfx_doubtful or (is_first_sight and earlier.side_files is None)
    record = replace(record, is_pfx_doubtful=False, formats=[], digests=None)

    if (is_new or conf.wants("pem")) and _is_legos_pem(paths["pem"]):
        ours["pem"] = record.serial
    is_unsettled = "pfx" not in ours and (was_doubtful or conf.wants("pfx"))
    if (is_new or is_unsettled) and _has_key(paths["pfx"]):
        content = content_of(paths["pfx"])
        held = _serial_in_pfx(conf, content, record.serial)
        # By the time that the owner gives a doubtful file's password, we may have renewed.
        if held and (held == record.serial or earlier.is_pfx_doubtful):
            if "pfx" not in ours:  # these are the settings that it was made with
                record = replace(record, pfx_format=pfx.format_of(content), flags=conf.shaping_hash)
            ours["pfx"] = held
        elif not held and "pfx" not in ours:
            record = replace(record, is_pfx_doubtful=was_doubtful)
    return replace(record, side_files=ours)


def plan_side_files(
    conf: LegoConf,
    records: Mapping[str, IssuanceRecord],
    stems: Collection[str],
    lego_flags: Collection[str],
) -> SideFiles:
    """Plan for the files under `stems`, by the settings and the records, the present one first."""
    present = next(iter(records.values()))
    pfx_format = conf.pfx_format or present.pfx_format or pfx.DEFAULT_FORMAT
    if conf.wants("pfx") and not conf.pfx_format and pfx_format not in lego_flags:
        pfx_format = pfx.DEFAULT_FORMAT  # all that this lego can have made of those settings
    plan = SideFiles(pfx_format, _why_no_pfx(conf, pfx_format, lego_flags))
    for name, stem in itertools.product(FORMATS, stems):
        path = conf.file(stem, f".{name}")
        record = records.get(stem, IssuanceRecord())
        held = (record.side_files or {}).get(name)
        asked = conf.wants(name)
        may_be_legos = held is not None or (name == "pfx" and record.is_pfx_doubtful)
        is_wanted = may_be_legos if asked is None else asked
        obstacle = _why_left(path, record) or (plan.pfx_obstacle if name == "pfx" else None)
        if obstacle or asked is False:
            plan.left.append(path)
        if not is_wanted:
            continue
        if not obstacle:
            plan.formats.add(name)
            if stem in records and held != present.serial:
                plan.stale.append(path)
        elif asked or not _is_kept_fresh(conf, path, present.serial):
            plan.reports.append(obstacle)
    return plan


def content_of(path: Path) -> bytes:
    """Return a file's bytes, or none if it cannot be read."""
    if not os.path.isfile(path):  # a pipe would never end
        return b""
    with suppress(OSError), path.open("rb") as file:
        return file.read(MAX_FILE_BYTES)
    return b""


def _is_legos_pem(path: Path) -> bool:
    chain, key = content_of(path.with_suffix(".crt")), content_of(path.with_suffix(".key"))
    return bool(key) and content_of(path).startswith(chain + key)


def _serial_in_pfx(conf: LegoConf, content: bytes, present: str) -> str | None:
    if conf.pfx_format == "PBMAC1" and pfx.may_hold(content, conf.pfx_password, present):
        return present
    return pfx.serial_in(content, conf.pfx_password)


def _has_key(path: Path) -> bool:
    content = content_of(path)
    return b"PRIVATE KEY" in content if path.suffix == ".pem" else pfx.has_key(content)


def _why_left(path: Path, record: IssuanceRecord) -> Diagnosis | None:
    name = path.suffix[1:]
    if not path.exists():
        return None
    remedy = f"Move it away, or put --{name}=false in LEGO_FLAGS."
    if name == "pfx" and record.is_pfx_doubtful:
        problem = f"Cannot tell whether lego made {path}, which does not open with its password."
        remedy = "If lego did, give --pfx.pass in LEGO_FLAGS. If not, put --pfx=false there."
    elif name not in (record.side_files or {}):
        problem = f"lego would replace {path}, which is not known to be its own."
    elif not _has_key(path):  # others may be allowed to read it now
        problem = f"lego would put the private key into {path}, which no longer has one."
    elif name in record.unwritable:
        problem = record.unwritable[name]
        remedy = f"Mend that and run lego-renew, or put --{name}=false in LEGO_FLAGS."
    else:
        return None
    return Diagnosis(f"{problem} That file is not being renewed.", remedy)


def _why_no_pfx(conf: LegoConf, pfx_format: str, lego_flags: Collection[str]) -> Diagnosis | None:
    if pfx_format != pfx.DEFAULT_FORMAT and pfx_format not in lego_flags:
        return Diagnosis(
            f"The .pfx file needs the format {pfx_format}, which this lego does not write.",
            "Install a newer lego, or put --pfx=false in LEGO_FLAGS.",
        )
    if any(ord(character) > 0xFFFF for character in conf.pfx_password):
        problem = "The .pfx password has a character, such as an emoji, that PKCS #12 cannot hold."
        return Diagnosis(problem, "Choose another.")
    return None


def _is_kept_fresh(conf: LegoConf, path: Path, serial: str) -> bool:
    """Tell whether a file that we leave holds the present certificate, as a hook may see to."""
    if path.suffix == ".pfx":
        return pfx.serial_in(content_of(path), conf.pfx_password) == serial
    with suppress(FreensError):
        return parse_certificate(content_of(path)).serial == serial
    return False
