"""The certificate that LEGO_PATH holds for one settings file, and the names of its files.

1. A first name belongs to the settings file that has it first. No other writes under it.
2. When another name is put first, the files under the earlier one are kept fresh too.
3. What these rules miss, `status` sees, since it watches every certificate in the folder.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from certbot_dns_freens.certificate import Certificate, certificate_in, is_staging_server
from certbot_dns_freens.files import real_path
from certbot_dns_freens.freens.names import show
from certbot_dns_freens.key_pair import is_pair

from .conf import LegoConf, stem_of
from .config_index import ConfigIndex
from .pfx import has_unknown_password
from .record import IssuanceRecord, read_json, read_record, record_path, write_record


@dataclass(frozen=True)
class StoredCertificate:
    """One certificate's files and our records of them, as they were when read."""

    conf: LegoConf
    certificate: Certificate | None
    # By each name that it has files under, the present one first. All are kept fresh.
    records: dict[str, IssuanceRecord]
    rival: str  # a settings file out of sight that has issued it under the same first name

    @property
    def stem(self) -> str:
        return next(iter(self.records))

    @property
    def record(self) -> IssuanceRecord:
        return self.records[self.stem]

    @property
    def stems(self) -> list[str]:
        """Return every name to write the next certificate under."""
        return list(dict.fromkeys([self.conf.stem, self.conf.typed_stem, *self.records]))

    @cached_property
    def has_pair(self) -> bool:
        """Tell whether a server could load the certificate with its key."""
        return self.certificate is not None and is_pair(self.file(".crt"), self.file(".key"))

    @property
    def is_staging(self) -> bool:
        issuer = read_json(self.file(".json")).get("certUrl") or self.record.ca
        has_mark = self.certificate is not None and self.certificate.is_staging
        return has_mark or is_staging_server(str(issuer))

    def file(self, extension: str) -> Path:
        return self.conf.file(self.stem, extension)

    def save_records(self, **changes: Any) -> None:
        """Store the records. Names that differ only in capitals share the first's."""
        paths = {record_path(self.conf.directory, stem): stem for stem in reversed(self.records)}
        for path, stem in paths.items():
            record = replace(self.records[stem], **changes)
            if record.serial and record != read_record(path):
                write_record(path, record)


class _Files:
    """The certificate and the record under one name."""

    def __init__(self, conf: LegoConf, stem: str) -> None:
        self.stem = stem
        self.record = read_record(record_path(conf.directory, stem))
        self.certificate = certificate_in(conf.file(stem, ".crt"))
        self.names = set(map(show, self.certificate.names)) if self.certificate else set()
        if self.certificate and self.certificate.serial == self.record.serial:
            self.names = set(self.record.names)  # less any that the CA has added


def read_stored(conf: LegoConf, config_index: ConfigIndex) -> StoredCertificate:
    found = _find_files(conf, config_index)
    records = {files.stem: _taken_over(conf, files) for files in found}
    stem, certificate = found[0].stem, found[0].certificate
    present = records[stem]
    is_contested = present.first == conf.stem and config_index.is_out_of_sight(present.conf)
    is_contested &= conf.identity == os.path.abspath(conf.path)  # a link may have led to that file
    # With all its names, this file takes the issuer's place, and may later drop some.
    issuer = conf.identity if set(present.names) <= set(conf.domains) else present.conf
    records = {
        name: replace(each, conf=issuer, first=stem.lower()) for name, each in records.items()
    }
    if certificate:  # one that a CA has dated far back must not be due on arrival
        certificate = replace(certificate, begins=max(certificate.begins, present.received))
    return StoredCertificate(conf, certificate, records, present.conf if is_contested else "")


def _find_files(conf: LegoConf, config_index: ConfigIndex) -> list[_Files]:
    """Return the certificate's files under each name: the first, then earlier ones."""
    first = _Files(conf, conf.stem)
    serial = first.certificate.serial if first.certificate else ""
    stems = config_index.find_stems(conf, [serial, *map(stem_of, conf.domains)])
    stems = (stems | {conf.typed_stem}) - {conf.stem}
    candidates = [first, *(_Files(conf, stem) for stem in sorted(stems))]
    own, earlier = [], []
    for files in (each for each in candidates if os.path.lexists(conf.file(each.stem, ".crt"))):
        first_names = {files.stem.lower(), files.record.first} - {conf.stem}
        is_taken = any(config_index.by_first_name[conf.folder, each] for each in first_names)
        if files.stem.lower() == conf.stem:
            own.append(files)
        elif not is_taken and _was_first(conf, files, first):
            earlier.append(files)
    earlier.sort(key=lambda files: files.stem.lower() != files.record.first)
    if not (own or earlier):
        return [first]
    # lego may have been run by hand under an earlier name. Writing there must cost it no name.
    expected = set(conf.domains) | (own + earlier)[0].names
    return own + [files for files in earlier if files.names <= expected]


def _was_first(conf: LegoConf, other: _Files, first: _Files) -> bool:
    """Tell whether the files under another name are this certificate's."""
    record = other.record
    if record.first == conf.stem:
        return True
    if record.conf == conf.identity:  # the settings have just changed
        return not set(record.names).isdisjoint(conf.domains)
    if first.record.first == conf.stem or os.path.isfile(record.conf) or not other.certificate:
        return False
    # We are taking over: the record is lost, or the settings file has a new name.
    is_our_name = not {other.stem.lower(), record.first}.isdisjoint(map(stem_of, conf.domains))
    if first.certificate:
        is_copy = other.certificate.serial == first.certificate.serial
        return is_copy and (is_our_name or bool(record.serial))
    return is_our_name and other.names <= set(conf.domains)


def _taken_over(conf: LegoConf, files: _Files) -> IssuanceRecord:
    """Return the record under a name. What it cannot tell is taken to be as the settings say."""
    record, certificate = files.record, files.certificate
    if certificate is None:
        return record
    if certificate.serial != record.serial:
        record = replace(record, serial=certificate.serial, former_serial=record.serial)
        record = replace(record, names=sorted(files.names), ca=conf.ca, email="", shaping=None)
        record = replace(record, received=0, is_taken_over=True)
    asked = {}
    for name, digest in conf.extra_formats.items():
        path = conf.file(files.stem, f".{name}")
        if record.shaping is None and (name in record.asked or _can_take_over(conf, path)):
            asked[name] = digest
        elif name in record.asked:
            asked[name] = record.asked[name]
    return replace(
        record,
        email=record.email or conf.email,
        key_type=certificate.key_type,
        shaping=conf.shaping if record.shaping is None else record.shaping,
        asked=asked,
    )


def _can_take_over(conf: LegoConf, path: Path) -> bool:
    """Return True if an existing .pem or .pfx file may have been written with this config."""
    return os.path.exists(path) and not has_unknown_password(conf, path)


def target_of(path: Path, stems: Collection[str]) -> Path:
    """Return the file to replace: that behind a link, unless it is another certificate's."""
    folder = real_path(path.parent)
    targets = (folder / path.readlink(), real_path(path)) if path.is_symlink() else ()
    for target in targets:
        stem = re.sub(r"(\.issuer)?\.\w+$", "", target.name)
        if real_path(target.parent) == folder:
            is_foreign = stem not in stems and _is_first_name(folder, stem)
        else:
            is_foreign = _is_lego_directory(target.parent) and _is_first_name(target.parent, stem)
        if is_foreign or target.match("archive/*/*.pem"):
            return folder / path.name
    return real_path(path)


def _is_lego_directory(directory: Path) -> bool:
    """Return True if this is the `certificates` directory of a LEGO_PATH."""
    is_certificates = real_path(directory / "../certificates") == real_path(directory)
    return is_certificates and os.path.isdir(directory / "../accounts")


def _is_first_name(folder: Path, stem: str) -> bool:
    """Return True if STEM.crt in the directory is named after one of its own domains."""
    certificate = certificate_in(folder / f"{stem}.crt")
    names = [stem_of(show(name)) for name in certificate.names] if certificate else []
    return stem.lower() in names
