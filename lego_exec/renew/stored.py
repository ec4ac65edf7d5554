"""The certificate that LEGO_PATH holds for one `lego.conf`, and whether it needs replacing."""

from __future__ import annotations

import hashlib
import time
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from pathlib import Path

from certbot_dns_freens.certificate import (
    DAY,
    Certificate,
    is_staging_server,
    read_certificate,
)
from certbot_dns_freens.freens.errors import Diagnosis, FreensError
from certbot_dns_freens.freens.names import show
from certbot_dns_freens.key_pair import load_pair

from .conf import LegoConf, stem_of, usual_files
from .pfx import serial_in
from .record import IssuanceRecord, read_json, read_record, record_path

FORMATS = ("pem", "pfx")
SHAPING_FLAGS = ("--preferred-chain", "--profile", "--pfx.format")
SHAPING_SWITCHES = ("--no-bundle", "--must-staple")


class Need(Enum):
    """What lego has to get."""

    NEW = "a certificate that follows no earlier one"
    RENEWAL = "a successor, by the same account at the same CA"
    ARI_CHECK = "nothing, unless the CA wants an early renewal"


class StoredCertificate:
    """The files in LEGO_PATH for one certificate, and our record of how it was issued."""

    def __init__(self, conf: LegoConf) -> None:
        self.conf = conf
        found = _stems_on_disk(conf)
        self.stem = found[0] if found else conf.stem
        # Every name under which a service may be reading it. All are kept fresh.
        self.stems = list(dict.fromkeys([conf.stem, conf.typed_stem, *found]))
        self.certificate: Certificate | None = None
        self.has_long_window = False
        with suppress(FreensError):
            self.certificate = self._with_window(read_certificate(self.file(".crt")))
        self.record = self._read_record()

    def file(self, extension: str) -> Path:
        return self.conf.file(self.stem, extension)

    @property
    def has_working_pair(self) -> bool:
        try:
            load_pair(self.file(".crt"), self.file(".key"))
        except FreensError:
            return False
        return True

    @property
    def key_type(self) -> str:
        """Return the key type to ask for, or an empty string for lego's default."""
        asked = self.conf.flag_value("--key-type", "-k") or self.conf.environ.get("LEGO_KEY_TYPE")
        return (asked or self.record.key_type).lower()

    @property
    def formats(self) -> list[str]:
        """Return the further formats to ask for: those in LEGO_FLAGS, and those that it has."""
        wanted = []
        for name in FORMATS:
            is_on = self.conf.switch(f"--{name}")
            if is_on or (is_on is None and name in self.record.formats):
                wanted.append(name)
        return wanted

    @property
    def pfx_password(self) -> str:
        given = self.conf.flag_value("--pfx.pass", "--pfx.password")
        return given or self.conf.environ.get("LEGO_PFX_PASSWORD") or "changeit"

    @property
    def is_staging(self) -> bool:
        issuer = read_json(self.file(".json")).get("certUrl") or self.record.ca
        has_mark = self.certificate is not None and self.certificate.is_staging
        return has_mark or is_staging_server(str(issuer))

    @property
    def window_warning(self) -> Diagnosis:
        return Diagnosis(
            f"--days in {self.conf.path} is about as long as the certificate lasts, so it would "
            "renew at every run. The usual window is used instead.",
            "Remove it from LEGO_FLAGS.",
        )

    def change(self) -> tuple[Need, str] | None:
        """Return what the settings call for and why, if the certificate does not match them."""
        conf = self.conf
        record = self.record
        is_other_ca = record.ca and record.ca.rstrip("/") != conf.ca.rstrip("/")
        is_stuck_on_staging = (
            record.is_taken_over and self.is_staging and not is_staging_server(conf.ca)
        )
        if conf.ca and (is_other_ca or is_stuck_on_staging):
            return Need.NEW, "The certificate is from another CA than the settings name."
        if conf.email != record.email:
            return Need.NEW, "The certificate is from another account than the settings name."
        if sorted(conf.domains) != record.names or self.stem.lower() != conf.stem:
            return Need.NEW, "The certificate's names differ from DOMAINS."
        if self.key_type != record.key_type:
            return Need.NEW, "The certificate's key type differs from LEGO_FLAGS."
        if not set(self.formats) <= set(record.formats) or record.flags != self._hash_flags():
            return Need.RENEWAL, "The certificate's files differ from what LEGO_FLAGS asks for."
        return None

    def need(self, *, force: bool) -> Need:
        if self.certificate is None or not self.has_working_pair:
            return Need.NEW
        if change := self.change():
            return change[0]
        return Need.RENEWAL if force or time.time() >= self.certificate.due else Need.ARI_CHECK

    def refuse_harm(self) -> None:
        """Raise an error if a new certificate with these settings would break a site."""
        if self.certificate is None:
            return
        conf = self.conf
        force = f"If that is meant, run `lego-renew --force {conf.path}`."
        if is_staging_server(conf.ca) and not self.is_staging:
            raise staging_refused(conf)
        if not self.record.is_taken_over:
            return
        if lost := [name for name in self.record.names if name not in conf.domains]:
            problem = f"DOMAINS lacks {', '.join(lost)}, which {self.file('.crt')} has."
            raise FreensError(problem, f"Add that to DOMAINS. {force}")
        pfx = self.file(".pfx")
        if (
            "pfx" in self.formats
            and pfx.exists()
            and not serial_in(pfx.read_bytes(), self.pfx_password)
        ):
            problem = f"A renewal would change the password of {pfx}."
            raise FreensError(problem, f"Give it in LEGO_FLAGS, with --pfx.pass. {force}")

    def record_for(self, certificate: Certificate) -> IssuanceRecord:
        """Return the record for a certificate that has the present settings."""
        return IssuanceRecord(
            serial=certificate.serial,
            former_serial=self.record.serial,
            conf=str(self.conf.path.resolve()),
            ca=self.conf.ca,
            email=self.conf.email,
            names=sorted(self.conf.domains),
            key_type=certificate.key_type,
            formats=self.formats,
            flags=self._hash_flags(),
            is_reloaded=False,
        )

    def _read_record(self) -> IssuanceRecord:
        """Read the record, and bring it up to date with what the files say."""
        conf = self.conf
        record = read_record(record_path(conf.directory, self.stem))
        certificate = self.certificate
        if certificate is None:
            return record
        if certificate.serial != record.serial:
            # Its CA and its account cannot be told, so take them to be those of the settings.
            names = sorted(map(show, certificate.names))
            taken_over = IssuanceRecord(
                certificate.serial, record.serial, ca=conf.ca, email=conf.email
            )
            record = replace(
                taken_over, names=names, is_taken_over=True, is_reloaded=record.is_reloaded
            )
        return replace(
            record,
            conf=str(conf.path.resolve()),
            email=record.email or conf.email,
            key_type=certificate.key_type,
            formats=[name for name in FORMATS if self.file(f".{name}").exists()],
            flags=record.flags or self._hash_flags(),
        )

    def _hash_flags(self) -> str:
        values = [*map(self.conf.flag_value, SHAPING_FLAGS), self.pfx_password]
        switches = [bool(self.conf.switch(name)) for name in SHAPING_SWITCHES]
        return hashlib.sha256(repr([values, switches]).encode()).hexdigest()

    def _with_window(self, certificate: Certificate) -> Certificate:
        days = self.conf.flag_value("--days", "--renew-days")
        if not days.isdecimal():
            return certificate
        custom = replace(certificate, window=int(days) * DAY)
        self.has_long_window = custom.is_always_due
        return certificate if self.has_long_window else custom


def staging_refused(conf: LegoConf) -> FreensError:
    return FreensError(
        "A staging certificate, which no browser trusts, would replace a real one.",
        "Correct LEGO_SERVER, or rehearse with another LEGO_PATH. If that is meant, run "
        f"`lego-renew --force {conf.path}`.",
    )


def _stems_on_disk(conf: LegoConf) -> list[str]:
    """Return the names of the certificate's files: its first name's, then those it had before."""
    stems = sorted(path.stem for path in conf.directory.glob("certificates/*.crt"))
    own = [stem for stem in stems if stem.lower() == conf.stem]
    own.sort(key=lambda stem: stem != conf.stem)
    others = [stem for stem in stems if stem not in own and not stem.endswith(".issuer")]
    former = [stem for stem in others if _was_ours(conf, stem, has_own_files=bool(own))]
    if former:
        taken = _stems_of_other_confs(conf)
        former = [stem for stem in former if stem.lower() not in taken]
    return own + former


def _was_ours(conf: LegoConf, stem: str, *, has_own_files: bool) -> bool:
    """Tell whether files under another name are from before the first name was changed."""
    record = read_record(record_path(conf.directory, stem))
    if record.conf == str(conf.path.resolve()):
        return not set(record.names).isdisjoint(conf.domains)
    is_anothers = bool(record.conf) and Path(record.conf).exists()
    if is_anothers or has_own_files or stem.lower() not in map(stem_of, conf.domains):
        return False
    try:
        return set(read_certificate(conf.file(stem, ".crt")).names) <= set(conf.names)
    except FreensError:
        return False


def _stems_of_other_confs(conf: LegoConf) -> set[str]:
    stems = set()
    for path in {*usual_files(), *conf.path.parent.glob("lego*.conf")}:
        if path.resolve() != conf.path.resolve():
            with suppress(FreensError):
                other = LegoConf(path)
                if other.directory.resolve() == conf.directory.resolve():
                    stems.add(other.stem)
    return stems
