"""Decide whether to order a new certificate for a config file. Nothing here changes a file.

`decide` compares the certificate on disk with the config file. The function either returns an
`Order` that says what to ask lego for, or raises an error to refuse the renewal.

A refusal is serious: it is repeated on every run, and the certificate expires unless the user acts.
For this reason, a renewal is refused only in these cases:

- The certificate came from elsewhere, such as a manual run of lego, and has a domain that the
  config file does not list. The renewal would remove that domain.
- The renewal would replace a private key that --reuse-key is meant to keep.
- The renewal would replace a production certificate with a staging certificate.
- The renewal would overwrite a certificate that belongs to another config file.
- The user's reload hook moves each new certificate out of LEGO_PATH, so every run would order
  another certificate.

The user can order a certificate anyway with `lego-renew --force`.

The module `config_index` makes a separate check for duplicate config files. --force does not skip
that check.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from certbot_dns_freens.certificate import DAY, Certificate, is_staging_server
from certbot_dns_freens.files import read_bytes_or_empty
from certbot_dns_freens.freens.errors import Diagnosis, FreensError
from certbot_dns_freens.key_pair import is_valid_key_pair

from .accounts import account_directories
from .conf import LegoConf
from .extra_formats import ExtraFormatPlan, plan_extra_formats
from .stored import StoredCertificate

# lego 5 is recognized by this flag, which lego 4 does not have.
LEGO_5_FLAG = "--deploy-hook"


class Need(Enum):
    """What lego must do: get a new certificate, renew the existing one, or check ARI (RFC 9773)."""

    NEW = "order a certificate that is not linked to an earlier certificate"
    RENEWAL = "renew the stored certificate, with the same account at the same CA"
    ARI_CHECK = "renew only if the CA asks for an early renewal through ARI (RFC 9773)"


@dataclass(frozen=True)
class Order:
    """Describes the certificate request for one run of lego.

    Afterwards, the certificate that lego obtained is checked against these values.
    """

    need: Need
    # A message that says how the stored certificate differs from the config file, or "".
    change: str
    key_type: str  # An empty string means lego's default key type.
    keeps_key: bool
    extra_formats: ExtraFormatPlan

    @property
    def starts_from_old_files(self) -> bool:
        """Return True if lego has to read the existing certificate and key for this request.

        lego needs them to renew the certificate, or to reuse the private key.
        """
        return self.keeps_key or self.need is not Need.NEW


def decide(
    stored: StoredCertificate, lego_flags: Collection[str], now: float, *, force: bool
) -> Order:
    """Decide whether a new certificate is needed, and return an `Order` that says how to run lego.

    Raise an error if a new certificate could break a website, for example by dropping a domain.
    With `force`, that check is skipped, and a new certificate is always requested.

    `lego_flags` holds the flags that the installed lego supports.
    """
    conf = stored.conf
    key_type = (conf.flag_value("--key-type") or stored.record.key_type).lower()
    extra_formats = plan_extra_formats(stored, lego_flags)
    keys = _keys_to_reuse(stored)
    obstacle = _why_key_cannot_be_reused(stored, keys, key_type, lego_flags) if keys else None
    need, change = _need(stored, key_type, extra_formats, now, force=force)
    if not force:
        if need is not Need.ARI_CHECK and now < stored.record.no_order_until:
            raise hook_moved_files_error(stored)
        _check_safe_to_replace(stored)
        if obstacle:
            problem = (
                "lego-renew will not renew the certificate, because --reuse-key is set in "
                f"{conf.path} and the private key {keys[0]} cannot be reused. {obstacle}"
            )
            raise _refusal(
                conf, problem, "To ignore --reuse-key once and get a certificate with a new key"
            )
    return Order(need, change, key_type, bool(keys) and not obstacle, extra_formats)


def with_renewal_window(
    conf: LegoConf, certificate: Certificate
) -> tuple[Certificate, Diagnosis | None]:
    """Apply lego's --days flag to a `Certificate` object, and return (certificate, warning).

    For example, with --days 20, the returned object is due for renewal 20 days before it expires,
    and the warning is None.

    If --days is so large that renewal would always be due, ignore the flag and return a warning.
    """
    days = conf.flag_value("--days") or ""
    if not days.isdecimal():
        return certificate, None
    custom = replace(certificate, window=int(days) * DAY)
    if not custom.is_always_due:
        return custom, None
    return certificate, Diagnosis(
        f"The flag --days {days} in {conf.path} is ignored, because it would renew this "
        "certificate on every run. The default renewal window is used instead.",
        "Remove --days (or --renew-days) from LEGO_FLAGS.",
    )


def outdated_copies(stored: StoredCertificate, order: Order) -> list[Path]:
    """Return the paths of a certificate's outdated copies.

    lego names its files after the first domain in DOMAINS. If the user changes that domain, a
    server might still read the old file. So `lego-renew` keeps a copy of the current certificate
    under the old file name. (The module `stored` decides which old files count as copies.)

    A copy is outdated if it holds a different certificate, or if its private key does not match.

    If the certificate is about to be renewed, return an empty list. The renewal replaces every copy
    anyway.
    """
    if order.need is not Need.ARI_CHECK:
        return []
    outdated = []
    for stem, record in stored.records.items():
        if stem == stored.stem:
            continue
        copy, key = stored.conf.file(stem, ".crt"), stored.conf.file(stem, ".key")
        if record.serial != stored.record.serial or not is_valid_key_pair(copy, key):
            outdated.append(copy)
    return outdated


def staging_replacement_error(conf: LegoConf) -> FreensError:
    """Return the error to raise if a staging certificate would replace a production certificate."""
    problem = (
        f"lego-renew will not replace the production certificate for {conf.domains[0]} with a "
        "staging certificate, which browsers do not trust."
    )
    remedy = (
        f"Set LEGO_SERVER in {conf.path} to the production CA, or use a separate LEGO_PATH for "
        "tests. To install a staging certificate anyway"
    )
    return _refusal(conf, problem, remedy)


def hook_moved_files_error(stored: StoredCertificate) -> FreensError:
    """Build the error that says that RELOAD_HOOK moved or changed the certificate's files."""
    problem = (
        f"The command in RELOAD_HOOK has moved or changed the certificate {stored.file('.crt')} "
        "or its private key. lego-renew will not order a new certificate until the normal "
        "renewal date, because ordering one on every run would use up the CA's rate limit."
    )
    remedy = (
        f"Change RELOAD_HOOK in {stored.conf.path} so that it copies the files and leaves the "
        "originals unchanged. Then, if you need a new certificate before that date"
    )
    return _refusal(stored.conf, problem, remedy)


def _refusal(conf: LegoConf, problem: str, remedy: str) -> FreensError:
    """Return an error that explains why `lego-renew` will not order a certificate.

    The message gives `problem`, then `remedy`, and then the command `lego-renew --force CONFIG`.
    """
    return FreensError(problem, f"{remedy}, run:", commands=[conf.force_command])


def _need(
    stored: StoredCertificate,
    key_type: str,
    extra_formats: ExtraFormatPlan,
    now: float,
    *,
    force: bool,
) -> tuple[Need, str]:
    """Decide whether lego has to order a certificate now, and explain the decision.

    Return a `Need` and a message. If a changed setting requires a new certificate, the message
    describes the change, such as "EMAIL in lego.conf has changed ...". In all other cases, the
    message is empty.
    """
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
    if extra_formats.needs_order or record.shaping != conf.certificate_flags:
        return Need.RENEWAL, (
            f"The certificate's files do not match the flags in {conf.path}, such as --pfx or "
            "--preferred-chain."
        )
    if force or now >= with_renewal_window(conf, stored.certificate)[0].due:
        return Need.RENEWAL, ""
    return Need.ARI_CHECK, ""


def _is_from_another_ca(stored: StoredCertificate) -> bool:
    wanted = stored.conf.ca
    recorded = stored.record.ca
    if not wanted:  # A wrapper script may choose the CA, so there is nothing to compare.
        return False
    if stored.record.is_taken_over and stored.is_staging and not is_staging_server(wanted):
        return True
    return bool(recorded) and recorded.rstrip("/") != wanted.rstrip("/")


def _keys_to_reuse(stored: StoredCertificate) -> list[Path]:
    """Return the paths of the certificate's private key and of any copies of that key.

    Return an empty list if --reuse-key is not set.
    """
    if not stored.conf.switch("--reuse-key"):
        return []
    keys = [stored.conf.file(stem, ".key") for stem in stored.stems]
    return [key for key in keys if b"PRIVATE KEY" in read_bytes_or_empty(key)]


def _why_key_cannot_be_reused(
    stored: StoredCertificate, keys: list[Path], key_type: str, lego_flags: Collection[str]
) -> str | None:
    """Return the reason why lego cannot reuse the private key, or None if it can.

    For example, lego cannot reuse the key if the key's certificate is missing, or if --key-type has
    changed.

    `keys` lists the private key file and any copies of it. `key_type` is the type of key to
    request. `lego_flags` holds the flags that the installed lego supports.
    """
    if not stored.has_pair:
        return (
            "lego needs the existing certificate in order to reuse the key, and that certificate "
            "is missing or damaged."
        )
    if others := [key for key in keys if not is_valid_key_pair(stored.file(".crt"), key)]:
        return f"The renewal would overwrite a different private key, {others[0]}."
    if key_type != stored.record.key_type:
        return "That key does not have the type that --key-type asks for."
    if LEGO_5_FLAG not in lego_flags and not account_directories(stored.conf):
        return (
            "lego 4 can reuse a key only with an existing ACME account, and there is no account "
            "yet for the configured EMAIL and CA."
        )
    if (dropped := _dropped_names(stored)) and "--force-cert-domains" not in lego_flags:
        return (
            f"This version of lego can reuse a key only if no domain is removed, but {dropped[0]} "
            "was removed from DOMAINS."
        )
    return None


def _dropped_names(stored: StoredCertificate) -> list[str]:
    """Return the domains that the current certificate has, but the config file does not list."""
    return [name for name in stored.record.names if name not in stored.conf.domains]


def _check_safe_to_replace(stored: StoredCertificate) -> None:
    """Raise an error if replacing the stored certificate could break a site that uses it."""
    if stored.certificate is None:
        return
    conf = stored.conf
    record = stored.record
    if is_staging_server(conf.ca) and not stored.is_staging:
        raise staging_replacement_error(conf)
    if stored.conflicting_config:
        problem = (
            f"lego-renew will not renew {stored.file('.crt')}, because the certificate belongs to "
            f"another config file, {stored.conflicting_config}. The two config files would write "
            "the same certificate file, because their DOMAINS start with the same domain."
        )
        remedy = (
            f"If you no longer use {stored.conflicting_config}, delete that config file. Or, to "
            "replace the certificate anyway"
        )
        raise _refusal(conf, problem, remedy)
    was_issued_for_conf = record.conf == conf.identity and not record.is_taken_over
    if (dropped := _dropped_names(stored)) and not was_issued_for_conf:
        problem = (
            f"lego-renew will not renew {stored.file('.crt')}, because the new certificate would "
            f"no longer cover {', '.join(dropped)}."
        )
        remedy = (
            f"Add each missing domain to DOMAINS in {conf.path}. Or, to renew with fewer domains"
        )
        raise _refusal(conf, problem, remedy)
