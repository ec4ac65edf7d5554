"""What to ask of lego for one settings file, or why nothing may be asked. It changes no file.

A refusal repeats at every run, until the certificate lapses. So only harm is refused: a lost name,
a lost key that was to be reused, a staging certificate over a real one, and a wasted order.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from certbot_dns_freens.certificate import DAY, Certificate, is_staging_server
from certbot_dns_freens.freens.errors import Diagnosis, FreensError
from certbot_dns_freens.key_pair import is_pair

from .accounts import account_folders
from .conf import LegoConf
from .side_files import SideFiles, content_of, plan_side_files
from .stored import StoredCertificate

ONLY_IN_5 = "--deploy-hook"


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
    side_files: SideFiles

    @property
    def starts_from_old_files(self) -> bool:
        return self.keeps_key or self.need is not Need.NEW


def decide(
    stored: StoredCertificate, lego_flags: Collection[str], now: float, *, force: bool
) -> Order:
    """Return the order that the settings call for, or raise the reason for refusing it."""
    conf = stored.conf
    key_type = conf.key_type or stored.record.key_type
    side_files = plan_side_files(conf, stored.records, stored.stems, lego_flags)
    keys = _keys_to_reuse(stored)
    obstacle = _why_key_cannot_stay(stored, keys, key_type, lego_flags) if keys else None

    # With nothing to lapse yet, the order would only have to be made again.
    if side_files.pfx_obstacle and conf.wants("pfx") and not stored.record.serial:
        raise FreensError.of(side_files.pfx_obstacle)
    if not force:
        _refuse_harm(stored)
        if obstacle:
            problem = f"--reuse-key cannot keep the key {keys[0]}, since {obstacle}."
            raise FreensError(problem, f"To get a new key, run `{conf.force_command}`.")

    need, change = _need(stored, key_type, side_files, now, force=force)
    return Order(need, change, key_type, bool(keys) and not obstacle, side_files)


def with_window(conf: LegoConf, certificate: Certificate) -> tuple[Certificate, Diagnosis | None]:
    """Give a certificate the window of --days, or return a warning that this is too long."""
    days = conf.flag_value("--days") or ""
    if not days.isdecimal():
        return certificate, None
    custom = replace(certificate, window=int(days) * DAY)
    if not custom.is_always_due:
        return custom, None
    return certificate, Diagnosis(
        f"--days in {conf.path} is about as long as the certificate lasts, so it would "
        "renew at every run. The usual window is used instead.",
        "Remove it from LEGO_FLAGS.",
    )


def has_lagging_copies(stored: StoredCertificate, order: Order) -> bool:
    """Tell whether files under an earlier name need only a copy of the present ones."""
    is_behind = any(each.serial != stored.record.serial for each in stored.records.values())
    return order.need is Need.ARI_CHECK and (is_behind or bool(order.side_files.stale))


def staging_refused(conf: LegoConf) -> FreensError:
    return FreensError(
        "A staging certificate, which no browser trusts, would replace a real one.",
        "Correct LEGO_SERVER, or rehearse with another LEGO_PATH. If that is meant, run "
        f"`{conf.force_command}`.",
    )


def _need(
    stored: StoredCertificate, key_type: str, side_files: SideFiles, now: float, *, force: bool
) -> tuple[Need, str]:
    """Return what lego has to get, and how the certificate differs from the settings."""
    conf = stored.conf
    record = stored.record
    if stored.certificate is None or not is_pair(stored.file(".crt"), stored.file(".key")):
        return Need.NEW, ""
    if _is_from_another_ca(stored):
        return Need.NEW, "The certificate is from another CA than the settings name."
    if conf.email != record.email:
        return Need.NEW, "The certificate is from another account than the settings name."
    if sorted(conf.domains) != record.names or stored.stem.lower() != conf.stem:
        return Need.NEW, "The certificate's names differ from DOMAINS."
    if key_type != record.key_type:
        return Need.NEW, "The certificate's key type differs from LEGO_FLAGS."
    if _lacks_a_format(stored, side_files) or record.flags != conf.shaping_hash:
        return Need.RENEWAL, "The certificate's files differ from what LEGO_FLAGS asks for."
    if force or now >= with_window(conf, stored.certificate)[0].due:
        return Need.RENEWAL, ""
    return Need.ARI_CHECK, ""


def _lacks_a_format(stored: StoredCertificate, side_files: SideFiles) -> bool:
    """Tell whether a side file is missing or stale, with none under the first name to copy."""
    sources = {stored.file(path.suffix) for path in side_files.stale}
    unusable = [*side_files.stale, *side_files.left]
    return any(source in unusable or not source.exists() for source in sources)


def _is_from_another_ca(stored: StoredCertificate) -> bool:
    wanted = stored.conf.ca
    recorded = stored.record.ca
    if not wanted:  # a wrapper hides it
        return False
    if stored.record.is_taken_over and stored.is_staging and not is_staging_server(wanted):
        return True
    return bool(recorded) and recorded.rstrip("/") != wanted.rstrip("/")


def _keys_to_reuse(stored: StoredCertificate) -> list[Path]:
    """Return the readable keys under all its names, if the settings have --reuse-key."""
    if not stored.conf.reuses_key:
        return []
    keys = [stored.conf.file(stem, ".key") for stem in stored.stems]
    return [key for key in keys if _is_private_key(content_of(key))]


def _is_private_key(pem: bytes) -> bool:
    try:
        load_pem_private_key(pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return False
    return True


def _why_key_cannot_stay(
    stored: StoredCertificate, keys: list[Path], key_type: str, lego_flags: Collection[str]
) -> str | None:
    """Return why lego cannot keep the key, or None. Only its renewal can, and not always."""
    chain = stored.file(".crt")
    if stored.certificate is None or not is_pair(chain, stored.file(".key")):
        return "its certificate is missing or damaged"
    if others := [key for key in keys if not is_pair(chain, key)]:
        return f"it would replace another, {others[0]}"
    if key_type != stored.record.key_type:
        return "the settings ask for another key type"
    if ONLY_IN_5 not in lego_flags and not account_folders(stored.conf):
        return "lego has to register an account, and then makes a new key"
    if (dropped := _dropped_names(stored)) and "--force-cert-domains" not in lego_flags:
        return f"this lego would then keep {dropped[0]} too"
    return None


def _dropped_names(stored: StoredCertificate) -> list[str]:
    return [name for name in stored.record.names if name not in stored.conf.domains]


def _refuse_harm(stored: StoredCertificate) -> None:
    """Raise an error if a new certificate with these settings would break a site."""
    if stored.certificate is None:
        return
    conf = stored.conf
    record = stored.record
    if is_staging_server(conf.ca) and not stored.is_staging:
        raise staging_refused(conf)
    was_issued_for_conf = record.conf == conf.identity and not record.is_taken_over
    if (dropped := _dropped_names(stored)) and not was_issued_for_conf:
        problem = f"DOMAINS lacks {', '.join(dropped)}, which {stored.file('.crt')} has."
        if record.conf and not record.is_taken_over:
            problem += f" That certificate was issued for {record.conf}."
        remedy = f"Add that to DOMAINS. If that is meant, run `{conf.force_command}`."
        raise FreensError(problem, remedy)
