"""The certificate that LEGO_PATH holds for one settings file, and which files there are its own."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from certbot_dns_freens.certificate import (
    DAY,
    MAX_FILE_BYTES,
    Certificate,
    is_staging_server,
    read_certificate,
)
from certbot_dns_freens.freens.errors import Diagnosis, FreensError
from certbot_dns_freens.freens.names import show
from certbot_dns_freens.key_pair import load_pair

from . import pfx
from .conf import FORMATS, LegoConf, stem_of, usual_files
from .record import IssuanceRecord, read_json, read_record, record_path, write_record


class StoredCertificate:
    """The files in LEGO_PATH for one certificate, and our record of it, as they were when read."""

    def __init__(self, conf: LegoConf) -> None:
        self.conf = conf
        found = _stems_on_disk(conf)
        self.stem = found[0] if found else conf.stem
        # Every name under which a service may be reading it. All are kept fresh.
        self.stems = list(dict.fromkeys([conf.stem, conf.typed_stem, *found]))
        self.has_long_window = False
        self.certificate = self._read_certificate()
        self.keys_to_reuse = self._keys_to_reuse()
        chain = self.file(".crt")
        self.unmatched_keys = [key for key in self.keys_to_reuse if not _is_pair(chain, key)]
        self.has_working_pair = _is_pair(chain, self.file(".key"))
        self.has_account = bool(conf.accounts())
        self.foreign_files = {name: self._foreign_files(name) for name in FORMATS}

        earlier = read_record(record_path(conf.directory, self.stem))
        self.record = self._updated(earlier)
        self.own_formats = self._own_formats()
        self.is_staging = self._is_staging()
        is_first_sight = not earlier.serial or (earlier.is_taken_over and earlier.digests is None)
        self.has_unexplained_pfx = is_first_sight and self._has_locked_pfx()

    def file(self, extension: str) -> Path:
        return self.conf.file(self.stem, extension)

    def save_record(self) -> None:
        """Store the record if it has changed. Copies under other names follow its settings file."""
        for stem in self.stems:
            path = record_path(self.conf.directory, stem)
            stored = read_record(path)
            if stem.lower() == self.stem.lower():
                updated = self.record
            elif stored.serial and stored.serial == self.record.serial:
                updated = replace(stored, conf=self.record.conf)
            else:
                continue
            if updated != stored:
                write_record(path, updated)

    @property
    def dropped_names(self) -> list[str]:
        """Return the certificate's names that the settings lack."""
        return [name for name in self.record.names if name not in self.conf.domains]

    @property
    def was_issued_for_conf(self) -> bool:
        return self.record.conf == self.conf.identity and not self.record.is_taken_over

    @property
    def window_warning(self) -> Diagnosis:
        return Diagnosis(
            f"--days in {self.conf.path} is about as long as the certificate lasts, so it would "
            "renew at every run. The usual window is used instead.",
            "Remove it from LEGO_FLAGS.",
        )

    def _read_certificate(self) -> Certificate | None:
        """Read the certificate, with the window of --days unless that is too long."""
        certificate = certificate_at(self.conf, self.stem)
        days = self.conf.flag_value("--days", "--renew-days") or ""
        if certificate is None or not days.isdecimal():
            return certificate
        custom = replace(certificate, window=int(days) * DAY)
        self.has_long_window = custom.is_always_due
        return certificate if self.has_long_window else custom

    def _keys_to_reuse(self) -> list[Path]:
        """Return the readable keys under all its names, if the settings have --reuse-key."""
        if not self.conf.switch("--reuse-key"):
            return []
        keys = [self.conf.file(stem, ".key") for stem in self.stems]
        return [key for key in keys if _is_private_key(_content(key))]

    def _updated(self, record: IssuanceRecord) -> IssuanceRecord:
        """Return the record as the files now have it, taking the certificate over if need be."""
        conf = self.conf
        certificate = self.certificate
        if certificate is None:
            return record
        own = {name: _content(self.file(f".{name}")) for name in FORMATS if self._has_own(name)}
        fresh = [name for name in own if self._is_fresh(name, record, certificate)]
        if certificate.serial != record.serial:
            # Its CA and its account cannot be told, so take them to be those of the settings.
            record = IssuanceRecord(
                serial=certificate.serial,
                former_serial=record.serial,
                conf=record.conf,
                ca=conf.ca,
                names=sorted(map(show, certificate.names)),
                is_taken_over=True,
                is_reloaded=record.is_reloaded,
            )
        # A file that has been renamed, and still has every name, keeps its certificate.
        is_heir = not os.path.isfile(record.conf) and set(record.names) <= set(conf.domains)
        return replace(
            record,
            conf=conf.identity if is_heir else record.conf,
            email=record.email or conf.email,
            key_type=certificate.key_type,
            formats=fresh,
            pfx_format=pfx.format_of(own["pfx"]) if "pfx" in own else "",
            digests={name: checksum_of(content) for name, content in own.items()},
            flags=record.flags or conf.shaping_hash,
        )

    def _own_formats(self) -> list[str]:
        """Return the formats that it has, or had before `lego revoke` took its files away."""
        if self.certificate:
            return list(self.record.digests or ())
        return [name for name in self.record.formats if not self.foreign_files[name]]

    def _has_own(self, name: str) -> bool:
        path = self.file(f".{name}")
        return path.exists() and path not in self.foreign_files[name]

    def _is_fresh(self, name: str, record: IssuanceRecord, certificate: Certificate) -> bool:
        """Tell whether our file of a format holds this certificate, as the settings want it."""
        is_recorded = name in record.formats and record.serial == certificate.serial
        if name == "pem" and is_recorded:  # whatever a hook has made of it since
            return True
        return _looks_like_legos(self.conf, self.stem, name)

    def _foreign_files(self, name: str) -> list[Path]:
        stems = [stem for stem in self.stems if self.conf.file(stem, f".{name}").exists()]
        foreign = [stem for stem in stems if not _is_ours(self.conf, stem, name)]
        return [self.conf.file(stem, f".{name}") for stem in foreign]

    def _has_locked_pfx(self) -> bool:
        path = self.file(".pfx")
        return path.exists() and not pfx.serial_in(_content(path), self.conf.pfx_password)

    def _is_staging(self) -> bool:
        issuer = read_json(self.file(".json")).get("certUrl") or self.record.ca
        has_mark = self.certificate is not None and self.certificate.is_staging
        return has_mark or is_staging_server(str(issuer))


def checksum_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _is_ours(conf: LegoConf, stem: str, name: str) -> bool:
    """Tell whether lego wrote a `.pem` or `.pfx` file. Its name alone says nothing."""
    record = read_record(record_path(conf.directory, stem))
    content = _content(conf.file(stem, f".{name}"))
    if record.digests and name in record.digests:
        if checksum_of(content) == record.digests[name]:
            return True
        # A hook may have reworked it, as by adding parameters. An export has no key of ours.
        if name == "pem":
            return b"PRIVATE KEY" in content
        return pfx.serial_in(content, conf.pfx_password) is not None
    certificate = certificate_at(conf, stem)
    is_new_to_us = record.digests is None or (certificate and certificate.serial != record.serial)
    may_take_over = is_new_to_us or conf.wants_format(name)
    return bool(may_take_over) and _looks_like_legos(conf, stem, name)


def _looks_like_legos(conf: LegoConf, stem: str, name: str) -> bool:
    """Tell whether a file is what lego would have written for the certificate beside it."""
    content = _content(conf.file(stem, f".{name}"))
    certificate = certificate_at(conf, stem)
    if certificate is None:
        return False
    if name == "pfx":
        return pfx.serial_in(content, conf.pfx_password) == certificate.serial
    chain, key = _content(conf.file(stem, ".crt")), _content(conf.file(stem, ".key"))
    return bool(key) and content.startswith(chain + key)


def _stems_on_disk(conf: LegoConf) -> list[str]:
    """Return the names of the certificate's files: its first name's, then those it had before."""
    stems = sorted(path.stem for path in conf.directory.glob("certificates/*.crt"))
    own = [stem for stem in stems if stem.lower() == conf.stem]
    own.sort(key=lambda stem: stem != conf.stem)
    others = [stem for stem in stems if stem not in own and not stem.endswith(".issuer")]
    current = certificate_at(conf, own[0]) if own else None
    former = [stem for stem in others if _was_ours(conf, stem, current)]
    # Once we have dropped a name, its files are for any settings file that has it first.
    dropped = {stem.lower() for stem in former} - set(map(stem_of, conf.domains))
    given_up = dropped & _stems_of_other_confs(conf) if dropped else set()
    return own + [stem for stem in former if stem.lower() not in given_up]


def _was_ours(conf: LegoConf, stem: str, current: Certificate | None) -> bool:
    """Tell whether files under another name are from before the first name was changed."""
    record = read_record(record_path(conf.directory, stem))
    if record.conf != conf.identity and os.path.isfile(record.conf):
        return False
    certificate = certificate_at(conf, stem)
    if certificate is None:
        return False
    if record.conf == conf.identity and record.serial == certificate.serial:
        return not set(record.names).isdisjoint(conf.domains)
    # Its settings file has been renamed, or its record is lost.
    is_one_of_our_names = stem.lower() in map(stem_of, conf.domains)
    if current:
        is_known = is_one_of_our_names or record.serial == certificate.serial
        return is_known and certificate.serial == current.serial
    return is_one_of_our_names and set(certificate.names) <= set(conf.names)


def _stems_of_other_confs(conf: LegoConf) -> set[str]:
    stems = set()
    for path in {*usual_files(), *conf.path.parent.glob("lego*.conf")}:
        if path.resolve() != conf.path.resolve():
            with suppress(FreensError):
                other = LegoConf(path)
                if other.directory.resolve() == conf.directory.resolve():
                    stems.add(other.stem)
    return stems


def certificate_at(conf: LegoConf, stem: str) -> Certificate | None:
    with suppress(FreensError):
        return read_certificate(conf.file(stem, ".crt"))
    return None


def _content(path: Path) -> bytes:
    """Return a file's bytes, or none if it cannot be read."""
    if not os.path.isfile(path):  # a pipe would never end
        return b""
    with suppress(OSError), path.open("rb") as file:
        return file.read(MAX_FILE_BYTES)
    return b""


def _is_private_key(pem: bytes) -> bool:
    try:
        load_pem_private_key(pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return False
    return True


def _is_pair(chain: Path, key: Path) -> bool:
    try:
        load_pair(chain, key)
    except FreensError:
        return False
    return True
