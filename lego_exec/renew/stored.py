"""The certificate that LEGO_PATH holds for one settings file, and the names of its files.

1. A first name belongs to the settings file that has it first. No other writes under it.
2. The rest is decided once, when a folder is taken over or the settings change, and recorded.
3. A `.pem` or a `.pfx` never stops a renewal: see `side_files.py`.
4. What these rules miss, `status` sees, since it watches every certificate in the folder.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from certbot_dns_freens.certificate import Certificate, is_staging_server, read_certificate
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.names import show

from .conf import SCHEDULED, LegoConf, stem_of
from .record import IssuanceRecord, read_json, read_record, record_path, write_record
from .side_files import recorded_side_files, with_side_files

Neighbours = dict[str, str]  # the first name of each other settings file of a LEGO_PATH, by path


@dataclass(frozen=True)
class StoredCertificate:
    """One certificate's files and our records of them, as they were when read."""

    conf: LegoConf
    certificate: Certificate | None
    # By each name that it has files under, the present one first. All are kept fresh.
    records: dict[str, IssuanceRecord]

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

    @property
    def is_staging(self) -> bool:
        issuer = read_json(self.file(".json")).get("certUrl") or self.record.ca
        has_mark = self.certificate is not None and self.certificate.is_staging
        return has_mark or is_staging_server(str(issuer))

    def file(self, extension: str) -> Path:
        return self.conf.file(self.stem, extension)


def read_stored(conf: LegoConf, in_sight: Iterable[LegoConf]) -> StoredCertificate:
    """Read a settings file's certificate. `in_sight` are all the settings files that we know."""
    neighbours = {
        other.identity: other.stem
        for other in in_sight
        if other.identity != conf.identity and other.directory.resolve() == conf.directory.resolve()
    }
    stems = _stems(conf, neighbours) or [conf.stem]
    records = {stem: _taken_over(conf, stem) for stem in stems}
    present = records[stems[0]]
    keeper = conf.identity if _inherits(conf, present, neighbours) else present.conf
    reuses_key = conf.reuses_key if keeper == conf.identity else present.reuses_key
    for stem, record in records.items():
        records[stem] = replace(record, conf=keeper, first=stems[0].lower(), reuses_key=reuses_key)
    return StoredCertificate(conf, certificate_at(conf, stems[0]), records)


def save_records(stored: StoredCertificate) -> None:
    """Store what has been decided. Names that differ only in capitals share the first's record."""
    paths = {record_path(stored.conf.directory, stem): stem for stem in reversed(stored.records)}
    for path, stem in paths.items():
        if stored.records[stem].serial and stored.records[stem] != read_record(path):
            write_record(path, stored.records[stem])


def certificate_at(conf: LegoConf, stem: str) -> Certificate | None:
    with suppress(FreensError):
        return read_certificate(conf.file(stem, ".crt"))
    return None


def stems_in(directory: Path) -> list[str]:
    """Return the name of each certificate's files in a LEGO_PATH."""
    stems = sorted(path.stem for path in directory.glob("certificates/*.crt"))
    return [stem for stem in stems if not stem.endswith(".issuer")]


def _stems(conf: LegoConf, neighbours: Neighbours) -> list[str]:
    """Return the names that the certificate has files under: the first, then earlier ones."""
    taken = set(neighbours.values()) - {conf.stem}
    records = {stem: _record_at(conf, stem) for stem in stems_in(conf.directory)}
    own = [stem for stem in records if stem.lower() == conf.stem]
    earlier = [
        stem
        for stem, record in records.items()
        if stem not in own
        and taken.isdisjoint([stem.lower(), record.first])
        and _was_first(conf, stem, record, neighbours)
    ]
    own.sort(key=lambda stem: stem != conf.stem)
    earlier.sort(key=lambda stem: stem.lower() != records[stem].first)
    stems = own + earlier
    # lego may have been run by hand under an earlier name. Writing there must cost it no name.
    expected = set(conf.domains) | (_names_at(conf, stems[0]) if stems else set())
    return [stem for stem in stems if stem in own or _names_at(conf, stem) <= expected]


def _was_first(conf: LegoConf, stem: str, record: IssuanceRecord, neighbours: Neighbours) -> bool:
    """Tell whether the files under another name are this certificate's."""
    if record.first == conf.stem:
        return True
    if record.conf == conf.identity:  # the settings have just changed
        return not set(record.names).isdisjoint(conf.domains)
    if _record_at(conf, conf.stem).first == conf.stem or _has_keeper(conf, record, neighbours):
        return False
    # We are taking over: the record is lost, or the settings file has a new name.
    certificate, present = certificate_at(conf, stem), certificate_at(conf, conf.stem)
    if certificate is None:
        return False
    is_one_of_our_names = not {stem.lower(), record.first}.isdisjoint(map(stem_of, conf.domains))
    if present:
        return certificate.serial == present.serial and (is_one_of_our_names or bool(record.serial))
    return is_one_of_our_names and set(certificate.names) <= set(conf.names)


def _has_keeper(conf: LegoConf, record: IssuanceRecord, neighbours: Neighbours) -> bool:
    """Tell whether the other settings file that a record names still renews its certificate."""
    if record.conf in neighbours:
        return True
    if not os.path.isfile(record.conf):
        return False
    # A trial's file gives way to one that the schedule runs, unless that would lose its key.
    was_a_trial = conf.path.match(SCHEDULED) and not Path(record.conf).match(SCHEDULED)
    return not was_a_trial or (record.reuses_key and not conf.reuses_key)


def _inherits(conf: LegoConf, record: IssuanceRecord, neighbours: Neighbours) -> bool:
    """Tell whether a certificate passes to this settings file, which may then drop its names."""
    has_moved_on = neighbours.get(record.conf, record.first or conf.stem) != conf.stem
    is_free = has_moved_on or not _has_keeper(conf, record, neighbours)
    return is_free and set(record.names) <= set(conf.domains)


def _taken_over(conf: LegoConf, stem: str) -> IssuanceRecord:
    """Return the record under a name, made anew if the certificate there is new to us."""
    earlier = record = _record_at(conf, stem)
    certificate = certificate_at(conf, stem)
    if certificate is None:  # its formats outlast `lego revoke`, which takes the files away
        return replace(record, side_files=recorded_side_files(conf, record))
    if certificate.serial != record.serial:
        # Its CA and its account cannot be told, so take them to be those of the settings.
        names = sorted(_names_at(conf, stem))
        record = replace(record, serial=certificate.serial, former_serial=earlier.serial)
        record = replace(record, names=names, ca=conf.ca, email="", flags="", is_taken_over=True)
    record = replace(
        record,
        email=record.email or conf.email,
        key_type=certificate.key_type,
        flags=record.flags or conf.shaping_hash,
    )
    return with_side_files(conf, stem, record, earlier)


def _record_at(conf: LegoConf, stem: str) -> IssuanceRecord:
    return read_record(record_path(conf.directory, stem))


def _names_at(conf: LegoConf, stem: str) -> set[str]:
    certificate = certificate_at(conf, stem)
    return set(map(show, certificate.names)) if certificate else set()
