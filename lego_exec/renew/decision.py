"""What to ask of lego for one settings file, or why nothing may be asked. It changes no file.

A refusal repeats at every run, until the certificate lapses. So only harm is refused: a lost name,
a lost key that was to be reused, a staging certificate over a real one, another settings file's
certificate, and a loop of orders.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from certbot_dns_freens.certificate import DAY, Certificate, is_staging_server
from certbot_dns_freens.files import content_of
from certbot_dns_freens.freens.errors import Diagnosis, FreensError
from certbot_dns_freens.key_pair import is_pair

from .accounts import account_directories
from .conf import LegoConf
from .extra_formats import ExtraFormatPlan, plan_extra_formats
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
    extra_formats: ExtraFormatPlan

    @property
    def starts_from_old_files(self) -> bool:
        return self.keeps_key or self.need is not Need.NEW


def decide(
    stored: StoredCertificate, lego_flags: Collection[str], now: float, *, force: bool
) -> Order:
    """Return the order that the settings call for, or raise the reason for refusing it."""
    conf = stored.conf
    key_type = (conf.flag_value("--key-type") or stored.record.key_type).lower()
    extra_formats = plan_extra_formats(stored, lego_flags)
    keys = _keys_to_reuse(stored)
    obstacle = _why_key_cannot_stay(stored, keys, key_type, lego_flags) if keys else None
    need, change = _need(stored, key_type, extra_formats, now, force=force)
    if not force:
        if need is not Need.ARI_CHECK and now < stored.record.no_order_until:
            raise hook_moved_files_error(stored)
        _refuse_harm(stored)
        if obstacle:
            problem = (
                f"lego-renew will not order a new certificate: --reuse-key is set in {conf.path}, "
                f"but lego cannot keep the private key {keys[0]}, because {obstacle}."
            )
            raise _refusal(conf, problem, "To get a certificate with a new key")
    return Order(need, change, key_type, bool(keys) and not obstacle, extra_formats)


def with_renewal_window(
    conf: LegoConf, certificate: Certificate
) -> tuple[Certificate, Diagnosis | None]:
    """Give a certificate the window of --days, or return a warning that this is too long."""
    days = conf.flag_value("--days") or ""
    if not days.isdecimal():
        return certificate, None
    custom = replace(certificate, window=int(days) * DAY)
    if not custom.is_always_due:
        return custom, None
    return certificate, Diagnosis(
        f"--days {days} in {conf.path} is too large for the lifetime of this certificate, so the "
        "certificate would be renewed on every run. The default renewal window is used instead.",
        "Remove --days (or --renew-days) from LEGO_FLAGS.",
    )


def has_outdated_copies(stored: StoredCertificate, order: Order) -> bool:
    """Tell whether files under an earlier name need only a copy of the present ones."""
    return order.need is Need.ARI_CHECK and any(
        record.serial != stored.record.serial
        or not is_pair(stored.conf.file(stem, ".crt"), stored.conf.file(stem, ".key"))
        for stem, record in stored.records.items()
        if stem != stored.stem
    )


def staging_refused(conf: LegoConf) -> FreensError:
    problem = (
        "A staging certificate, which browsers do not trust, would replace the production "
        f"certificate for {conf.domains[0]}. lego-renew keeps the production certificate."
    )
    remedy = (
        f"Set LEGO_SERVER in {conf.path} to the production CA, or use a separate LEGO_PATH for "
        "tests. To install a staging certificate anyway"
    )
    return _refusal(conf, problem, remedy)


def hook_moved_files_error(stored: StoredCertificate) -> FreensError:
    problem = (
        f"RELOAD_HOOK has moved or changed the certificate {stored.file('.crt')} or its private "
        "key. To avoid ordering a certificate on every run, lego-renew will not replace these "
        "files until renewal is due."
    )
    remedy = (
        f"Change RELOAD_HOOK in {stored.conf.path} so that it copies the files and leaves the "
        "originals unchanged. Then, to get a new certificate"
    )
    return _refusal(stored.conf, problem, remedy)


def _refusal(conf: LegoConf, problem: str, remedy: str) -> FreensError:
    return FreensError(problem, f"{remedy}, run:", commands=[conf.force_command])


def _need(
    stored: StoredCertificate,
    key_type: str,
    extra_formats: ExtraFormatPlan,
    now: float,
    *,
    force: bool,
) -> tuple[Need, str]:
    """Return what lego has to get, and how the certificate differs from the settings."""
    conf = stored.conf
    record = stored.record
    if stored.certificate is None or not stored.has_pair:
        return Need.NEW, ""
    if _is_from_another_ca(stored):
        return (
            Need.NEW,
            f"The certificate was issued by a different CA than the one in {conf.path}.",
        )
    if conf.email != record.email:
        return Need.NEW, f"EMAIL in {conf.path} has changed since the certificate was issued."
    if sorted(conf.domains) != record.names or stored.stem.lower() != conf.stem:
        return Need.NEW, f"The certificate's domains differ from DOMAINS in {conf.path}."
    if key_type != record.key_type:
        return Need.NEW, f"The certificate's key type differs from --key-type in {conf.path}."
    if extra_formats.needs_order or record.shaping != conf.shaping:
        return Need.RENEWAL, (
            f"A flag in {conf.path} that affects the certificate's files, such as --pfx or "
            "--preferred-chain, has changed since the certificate was issued."
        )
    if force or now >= with_renewal_window(conf, stored.certificate)[0].due:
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


def _keys_to_reuse(stored: StoredCertificate) -> list[Path]:
    """Return the keys under all its names, if the settings have --reuse-key."""
    if not stored.conf.switch("--reuse-key"):
        return []
    keys = [stored.conf.file(stem, ".key") for stem in stored.stems]
    return [key for key in keys if b"PRIVATE KEY" in content_of(key)]


def _why_key_cannot_stay(
    stored: StoredCertificate, keys: list[Path], key_type: str, lego_flags: Collection[str]
) -> str | None:
    """Return why lego cannot keep the key, or None. Only its renewal can, and not always."""
    if not stored.has_pair:
        return "the certificate for that key is missing or damaged"
    if others := [key for key in keys if not is_pair(stored.file(".crt"), key)]:
        return f"the renewal would overwrite a different private key, {others[0]}"
    if key_type != stored.record.key_type:
        return "--key-type asks for a different type of key"
    if ONLY_IN_5 not in lego_flags and not account_directories(stored.conf):
        return "lego 4 always creates a new key when it has to register an ACME account"
    if (dropped := _dropped_names(stored)) and "--force-cert-domains" not in lego_flags:
        return f"this version of lego cannot both reuse the key and remove the domain {dropped[0]}"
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
    if stored.rival:
        problem = (
            f"lego-renew will not renew {stored.file('.crt')} for {conf.path}, because the "
            f"certificate belongs to {stored.rival}, another config file with the same main domain."
        )
        remedy = (
            f"If you no longer use {stored.rival}, delete that file. Or, to replace the "
            "certificate anyway"
        )
        raise _refusal(conf, problem, remedy)
    was_issued_for_conf = record.conf == conf.identity and not record.is_taken_over
    if (dropped := _dropped_names(stored)) and not was_issued_for_conf:
        names = ", ".join(dropped)
        problem = (
            f"lego-renew will not renew {stored.file('.crt')}, because the new certificate would "
            f"no longer cover {names}."
        )
        remedy = f"Add {names} to DOMAINS in {conf.path}. Or, to renew with fewer domains"
        raise _refusal(conf, problem, remedy)
