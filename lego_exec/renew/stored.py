"""Find the certificate files that belong to a `lego-renew` config file.

lego names a certificate's files after its main domain, the first entry in DOMAINS. The file name
without its extension is called the "stem" here. For example, the main domain *.example.com has the
stem _.example.com, and the files _.example.com.crt and _.example.com.key.

One certificate can have several stems. Suppose that the user changes

    DOMAINS="app.example.com"

to

    DOMAINS="www.example.com app.example.com"

lego now writes www.example.com.crt. But the web server might still read app.example.com.crt, and
the certificate in that file would expire unnoticed. So `lego-renew` writes each new certificate to
both files.

`lego-renew` does not overwrite app.example.com.crt in these two cases:

1. app.example.com is the main domain of another config file.
2. app.example.com.crt also covers a domain that was never in DOMAINS, for example because the user
   ran lego by hand. Overwriting the certificate would lose that domain.

In those cases, app.example.com.crt might no longer be renewed. The `freens-acme status` command
checks every certificate in LEGO_PATH, and reports such a certificate before it expires.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from certbot_dns_freens.certificate import Certificate, is_staging_server, try_read_certificate
from certbot_dns_freens.files import real_path
from certbot_dns_freens.freens.names import show
from certbot_dns_freens.key_pair import is_valid_key_pair

from .conf import LegoConf, stem_of
from .config_index import ConfigIndex
from .pfx import has_unknown_password
from .record import IssuanceRecord, read_json, read_record, record_path, write_record


@dataclass(frozen=True)
class StoredCertificate:
    """The certificate that is currently on disk for one `lego-renew` config file.

    The object also holds the details of how the certificate was issued, such as the CA.
    """

    conf: LegoConf
    certificate: Certificate | None
    # The issuance record for each stem (file name without extension) that the certificate is stored
    # under. The first stem is the one that `certificate` was read from.
    records: dict[str, IssuanceRecord]
    # The path of another config file that issued this certificate for the same main domain, if that
    # file still exists and is not in the `ConfigIndex`. Otherwise "".
    conflicting_config: str

    @property
    def stem(self) -> str:
        """Return the name of the current certificate's file without ".crt", such as example.com."""
        return next(iter(self.records))

    @property
    def record(self) -> IssuanceRecord:
        return self.records[self.stem]

    @property
    def stems(self) -> list[str]:
        """Return the file names, without extension, that the next renewal will write to.

        lego names its files after the first domain in the DOMAINS setting, so there is normally one
        file name. If the user has changed that domain, a server might still read the old file. The
        renewal then writes to both the old and the new file name.
        """
        return list(dict.fromkeys([self.conf.stem, self.conf.typed_stem, *self.records]))

    @cached_property
    def has_pair(self) -> bool:
        """Return True if the certificate and its private key both exist and match each other."""
        return self.certificate is not None and is_valid_key_pair(
            self.file(".crt"), self.file(".key")
        )

    @property
    def is_staging(self) -> bool:
        issuer = read_json(self.file(".json")).get("certUrl") or self.record.ca
        has_mark = self.certificate is not None and self.certificate.is_staging
        return has_mark or is_staging_server(str(issuer))

    def file(self, extension: str) -> Path:
        return self.conf.file(self.stem, extension)

    def save_records(self, **changes: Any) -> None:
        """Save metadata about how this certificate was issued, in JSON files in LEGO_PATH.

        `changes` gives new values for fields in those files. For example, `is_reloaded=True` notes
        that the reload hook has succeeded.
        """
        # Stems that differ only in letter case share one record file. The order is reversed so that
        # the first stem's record is the one that is written.
        paths = {record_path(self.conf.directory, stem): stem for stem in reversed(self.records)}
        for path, stem in paths.items():
            record = replace(self.records[stem], **changes)
            if record.serial and record != read_record(path):
                write_record(path, record)


class _StoredFiles:
    """Holds the certificate from one .crt file, and the details of how it was issued."""

    def __init__(self, conf: LegoConf, stem: str) -> None:
        self.stem = stem
        self.record = read_record(record_path(conf.directory, stem))
        self.certificate = try_read_certificate(conf.file(stem, ".crt"))
        self.names = set(map(show, self.certificate.names)) if self.certificate else set()
        if self.certificate and self.certificate.serial == self.record.serial:
            # Use the requested domains, to leave out any that the CA added.
            self.names = set(self.record.names)


def read_stored(conf: LegoConf, config_index: ConfigIndex) -> StoredCertificate:
    """Load the current certificate for the config file `conf`.

    The result includes the saved details of how the certificate was issued, such as the CA.
    """
    found = _find_files(conf, config_index)
    records = {files.stem: _completed_record(conf, files) for files in found}
    stem, certificate = found[0].stem, found[0].certificate
    present = records[stem]
    is_contested = present.first == conf.stem and config_index.is_unindexed_config(present.conf)
    # If this config file is a symlink, the recorded file may be its earlier target, which is no
    # conflict.
    is_contested &= conf.identity == os.path.abspath(conf.path)
    # If this config file lists all the certificate's domains, it becomes the certificate's owner.
    # Only the owner may remove domains later without --force.
    issuer = conf.identity if set(present.names) <= set(conf.domains) else present.conf
    records = {
        name: replace(each, conf=issuer, first=stem.lower()) for name, each in records.items()
    }
    # Count the lifetime from when the certificate was received. Otherwise a certificate that the CA
    # has backdated a lot would be due for renewal at once.
    if certificate:
        certificate = replace(certificate, begins=max(certificate.begins, present.received))
    return StoredCertificate(conf, certificate, records, present.conf if is_contested else "")


def _find_files(conf: LegoConf, config_index: ConfigIndex) -> list[_StoredFiles]:
    """Load the certificates in LEGO_PATH that belong to this config file.

    lego names a certificate's files after the first domain in DOMAINS, so the result normally has
    one item. If the user has changed the first domain, files can exist under both the new and the
    old name. The item for the new name then comes first.

    If there is no certificate yet, return one item whose `certificate` is None.
    """
    current = _StoredFiles(conf, conf.stem)
    serial = current.certificate.serial if current.certificate else ""
    stems = config_index.find_stems(conf, [serial, *map(stem_of, conf.domains)])
    stems = (stems | {conf.typed_stem}) - {conf.stem}
    candidates = [current, *(_StoredFiles(conf, stem) for stem in sorted(stems))]
    own, earlier = [], []
    for files in (each for each in candidates if os.path.lexists(conf.file(each.stem, ".crt"))):
        main_domains = {files.stem.lower(), files.record.first} - {conf.stem}
        is_taken = any(
            config_index.by_main_domain[conf.certificates_directory, each] for each in main_domains
        )
        if files.stem.lower() == conf.stem:
            own.append(files)
        elif not is_taken and _is_under_earlier_main_domain(conf, files, current):
            earlier.append(files)
    earlier.sort(key=lambda files: files.stem.lower() != files.record.first)
    if not (own or earlier):
        return [current]
    # The user may have run lego by hand for an earlier main domain, with additional domains. Do not
    # overwrite such a certificate, because those domains would be lost.
    expected = set(conf.domains) | (own + earlier)[0].names
    return own + [files for files in earlier if files.names <= expected]


def _is_under_earlier_main_domain(
    conf: LegoConf, other: _StoredFiles, current: _StoredFiles
) -> bool:
    """Return True if `other` is this config file's own certificate, under an old file name.

    lego names its files after the first domain in DOMAINS. Suppose that the user has changed
    DOMAINS in the config file `conf` from "a.example.com" to "b.example.com a.example.com". Then
    `current` is b.example.com.crt, and the function returns True if `other` is a.example.com.crt.

    If the old and the new DOMAINS have no domain in common, they describe two unrelated
    certificates, and the function returns False.
    """
    record = other.record
    if record.first == conf.stem:
        return True
    # The main domain in this config file has changed since the last renewal.
    if record.conf == conf.identity:
        return not set(record.names).isdisjoint(conf.domains)
    if current.record.first == conf.stem or os.path.isfile(record.conf) or not other.certificate:
        return False
    # No record links the files to an existing config file: the record was lost, or the config file
    # was renamed. So compare the certificates themselves.
    is_configured_domain = not {other.stem.lower(), record.first}.isdisjoint(
        map(stem_of, conf.domains)
    )
    if current.certificate:
        is_copy = other.certificate.serial == current.certificate.serial
        return is_copy and (is_configured_domain or bool(record.serial))
    return is_configured_domain and other.names <= set(conf.domains)


def _completed_record(conf: LegoConf, files: _StoredFiles) -> IssuanceRecord:
    """Return the details of how a certificate was issued, such as the CA and the email address.

    The details normally come from a JSON file that `lego-renew` saved. If the user ran lego by
    hand, that file is missing or describes an older certificate. The details are then taken from
    the config file.
    """
    # If the details stayed empty, `lego-renew` would conclude that a setting had changed, and would
    # renew unnecessarily.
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
        shaping=conf.certificate_flags if record.shaping is None else record.shaping,
        asked=asked,
    )


def _can_take_over(conf: LegoConf, path: Path) -> bool:
    """Return True if `lego-renew` can update an existing .pem or .pfx file at future renewals.

    Return False if the file is missing, or if it is a .pfx file with an unknown password.
    """
    return os.path.exists(path) and not has_unknown_password(conf, path)


def target_of(path: Path, stems: Collection[str]) -> Path:
    """Return the path to write to when installing a certificate file at `path`.

    - If `path` is not a symlink, return `path`.
    - If `path` is a symlink, normally return its target, so that the symlink is preserved.
    - If the symlink points to another certificate's file, return `path`. The symlink is then
      replaced, and the other certificate is not harmed.

    `stems` lists this certificate's own file names without extension, such as ["app.example.com"].
    """
    directory = real_path(path.parent)
    targets = (directory / path.readlink(), real_path(path)) if path.is_symlink() else ()
    for target in targets:
        stem = re.sub(r"(\.issuer)?\.\w+$", "", target.name)
        if real_path(target.parent) == directory:
            is_foreign = stem not in stems and _is_named_after_own_domain(directory, stem)
        else:
            is_foreign = _is_lego_directory(target.parent) and _is_named_after_own_domain(
                target.parent, stem
            )
        if is_foreign or target.match("archive/*/*.pem"):
            return directory / path.name
    return real_path(path)


def _is_lego_directory(directory: Path) -> bool:
    """Return True if this is the `certificates` directory of a LEGO_PATH."""
    is_certificates = real_path(directory / "../certificates") == real_path(directory)
    return is_certificates and os.path.isdir(directory / "../accounts")


def _is_named_after_own_domain(directory: Path, stem: str) -> bool:
    """Return True if DIRECTORY/STEM.crt is named in the way that lego names its files.

    lego names each file after a domain in the certificate. For example, it stores a certificate for
    *.example.com in _.example.com.crt.
    """
    certificate = try_read_certificate(directory / f"{stem}.crt")
    names = [stem_of(show(name)) for name in certificate.names] if certificate else []
    return stem.lower() in names
