"""What to ask of lego for one settings file, or why nothing may be asked. It touches no file.

A CA allows five certificates a week for the same names. So whatever would do harm, or would make
us reject the result, is refused here, before the order.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from certbot_dns_freens.certificate import is_staging_server
from certbot_dns_freens.freens.errors import FreensError

from . import pfx
from .conf import FORMATS, LegoConf
from .stored import StoredCertificate


class Need(Enum):
    """What lego has to get."""

    NEW = "a certificate that follows no earlier one"
    RENEWAL = "a successor, by the same account at the same CA"
    ARI_CHECK = "nothing, unless the CA wants an early renewal"


@dataclass(frozen=True)
class Order:
    """All that lego is told beyond the settings, and that its result is held to."""

    need: Need
    change: str  # how the certificate differs from the settings, if it does
    key_type: str  # empty for lego's default
    keeps_key: bool
    formats: list[str]
    pfx_format: str

    @property
    def starts_from_old_files(self) -> bool:
        return self.keeps_key or self.need is not Need.NEW


def decide(
    stored: StoredCertificate, lego_flags: Collection[str], now: float, *, force: bool
) -> Order:
    """Return the order that the settings call for, or raise the reason for refusing it."""
    conf = stored.conf
    key_type = conf.key_type or stored.record.key_type
    formats = _wanted_formats(stored)
    pfx_format = conf.pfx_format or stored.record.pfx_format or pfx.DEFAULT_FORMAT
    wants_same_key = bool(stored.keys_to_reuse)
    obstacle = _why_key_cannot_stay(stored, key_type, lego_flags) if wants_same_key else None

    _refuse_foreign_files(stored, formats)
    if "pfx" in formats:
        _refuse_unwritable_pfx(conf, pfx_format, lego_flags)
    if not force:
        _refuse_harm(stored)
        if obstacle:
            key = stored.keys_to_reuse[0]
            problem = f"--reuse-key cannot keep the key {key}, since {obstacle}."
            raise FreensError(problem, f"To get a new key, run `{conf.force_command}`.")

    need, change = _need(stored, key_type, formats, now, force=force)
    return Order(need, change, key_type, wants_same_key and not obstacle, formats, pfx_format)


def staging_refused(conf: LegoConf) -> FreensError:
    return FreensError(
        "A staging certificate, which no browser trusts, would replace a real one.",
        "Correct LEGO_SERVER, or rehearse with another LEGO_PATH. If that is meant, run "
        f"`{conf.force_command}`.",
    )


def _wanted_formats(stored: StoredCertificate) -> list[str]:
    """Return the further formats to ask for: those in the settings, and those that it has."""
    wanted = []
    for name in FORMATS:
        is_on = stored.conf.wants_format(name)
        if is_on or (is_on is None and name in stored.own_formats):
            wanted.append(name)
    return wanted


def _need(
    stored: StoredCertificate, key_type: str, formats: list[str], now: float, *, force: bool
) -> tuple[Need, str]:
    """Return what lego has to get, and how the certificate differs from the settings."""
    conf = stored.conf
    record = stored.record
    if stored.certificate is None or not stored.has_working_pair:
        return Need.NEW, ""
    if _is_from_another_ca(stored):
        return Need.NEW, "The certificate is from another CA than the settings name."
    if conf.email != record.email:
        return Need.NEW, "The certificate is from another account than the settings name."
    if sorted(conf.domains) != record.names or stored.stem.lower() != conf.stem:
        return Need.NEW, "The certificate's names differ from DOMAINS."
    if key_type != record.key_type:
        return Need.NEW, "The certificate's key type differs from LEGO_FLAGS."
    if not set(formats) <= set(record.formats) or record.flags != conf.shaping_hash:
        return Need.RENEWAL, "The certificate's files differ from what LEGO_FLAGS asks for."
    if force or now >= stored.certificate.due:
        return Need.RENEWAL, ""
    return Need.ARI_CHECK, ""


def _is_from_another_ca(stored: StoredCertificate) -> bool:
    wanted = stored.conf.ca
    recorded = stored.record.ca
    if not wanted:  # a wrapper hides it
        return False
    if stored.record.is_taken_over and stored.is_staging and not is_staging_server(wanted):
        return True
    return bool(recorded) and recorded.rstrip("/") != wanted.rstrip("/")


def _why_key_cannot_stay(
    stored: StoredCertificate, key_type: str, lego_flags: Collection[str]
) -> str | None:
    """Return why lego cannot keep the key, or None. Only its `renew` can, and not always."""
    if stored.certificate is None or not stored.has_working_pair:
        return "its certificate is missing or damaged"
    if stored.unmatched_keys:
        return f"it would replace another, {stored.unmatched_keys[0]}"
    if key_type != stored.record.key_type:
        return "the settings ask for another key type"
    if not stored.has_account:
        return "lego has to register an account, and then makes a new key"
    if stored.dropped_names and "--force-cert-domains" not in lego_flags:
        return f"this lego would then keep {stored.dropped_names[0]} too"
    return None


def _refuse_harm(stored: StoredCertificate) -> None:
    """Raise an error if a new certificate with these settings would break a site."""
    if stored.certificate is None:
        return
    conf = stored.conf
    record = stored.record
    force = f"If that is meant, run `{conf.force_command}`."
    if is_staging_server(conf.ca) and not stored.is_staging:
        raise staging_refused(conf)
    if stored.dropped_names and not stored.was_issued_for_conf:
        problem = (
            f"DOMAINS lacks {', '.join(stored.dropped_names)}, which {stored.file('.crt')} has."
        )
        if record.conf and not record.is_taken_over:
            problem += f" That certificate was issued for {record.conf}."
        raise FreensError(problem, f"Add that to DOMAINS. {force}")
    # It may be lego's, which would go stale if it were left alone in silence.
    if stored.has_unexplained_pfx and conf.wants_format("pfx") is None:
        raise FreensError(
            f"Cannot tell whether lego made {stored.file('.pfx')}, since it does not open with the "
            "password of the settings.",
            "If lego did, give --pfx.pass in LEGO_FLAGS. If not, put --pfx=false there.",
        )


def _refuse_foreign_files(stored: StoredCertificate, formats: list[str]) -> None:
    for name in formats:
        for path in stored.foreign_files[name]:
            remedy = f"Move it away, or put --{name}=false in LEGO_FLAGS."
            if name == "pfx":
                remedy += " If lego made it, give its password with --pfx.pass."
            raise FreensError(
                f"lego would replace {path}, which is not known to be its own.", remedy
            )


def _refuse_unwritable_pfx(conf: LegoConf, pfx_format: str, lego_flags: Collection[str]) -> None:
    if pfx_format != pfx.DEFAULT_FORMAT and "--pfx.format" not in lego_flags:
        raise FreensError(
            f"The .pfx file needs the format {pfx_format}, and this lego writes only RC2.",
            "Install a newer lego, or put --pfx=false in LEGO_FLAGS.",
        )
    if any(ord(character) > 0xFFFF for character in conf.pfx_password):
        problem = "The .pfx password has a character, such as an emoji, that PKCS #12 cannot hold."
        raise FreensError(problem, "Choose another.")
