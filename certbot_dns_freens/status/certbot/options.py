"""Check for certbot options that would make a renewal fail or have an unexpected result."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ...certificate import (
    DAY,
    Certificate,
    is_lets_encrypt_server,
    is_staging_server,
)
from ...freens.diagnosis.findings import Finding, failure, from_error, warning
from ...freens.errors import FreensError
from ...freens.settings import RawValue, parse_setting
from ..description import host_finding
from ..reading import FindingCollector
from .lineage import Lineage

REMOVE_OPTION = "Remove the option from that file."
OLD_WINDOW = 30 * DAY  # the default renewal window before certbot 4
UNIT_SECONDS = {"h": 3600, "d": DAY, "w": 7 * DAY, "mo": 30 * DAY, "y": 365 * DAY, "": DAY}


def with_renewal_window(
    certificate: Certificate, lineage: Lineage, collector: FindingCollector
) -> Certificate:
    """Work out how long before expiry certbot will renew a certificate.

    Return a copy of `certificate` with that duration in its `window` attribute. The duration comes
    from the option renew_before_expiry in the renewal configuration file. If that option is not
    set, certbot's default is used.

    If renew_before_expiry is invalid or too long, add a warning to `collector`.
    """
    interval = lineage.setting("renew_before_expiry").lower()
    if not interval:
        is_old_certbot = re.match(r"[0-3]\.", lineage.setting("version"))
        return replace(certificate, window=OLD_WINDOW) if is_old_certbot else certificate
    terms = re.findall(r"([0-9]+) *(h|d|w|mo|y|$)", interval)
    custom = replace(certificate, window=sum(int(n) * UNIT_SECONDS[unit] for n, unit in terms))
    setting = f"renew_before_expiry in {lineage.path}"
    if not custom.window:
        problem = f"Cannot interpret the value of {setting}."
        remedy = "Use a value such as `30 days`, or remove the option."
        collector.add(warning("renewal", problem, remedy))
        return certificate
    if custom.is_always_due:
        problem = f"The value of {setting} is close to the certificate's lifetime, or longer."
        remedy = (
            "As a result, certbot renews the certificate on every run, and will reach the CA's "
            "rate limit. Remove the option."
        )
        collector.add(warning("renewal", problem, remedy))
    return custom


def check_options(lineage: Lineage, certificate: Certificate) -> Iterator[Finding]:
    """Report each certbot option that would stop a renewal through FreeNS."""
    if seconds := lineage.option("dns_freens_propagation_seconds"):
        where = lineage.describe_option("dns_freens_propagation_seconds")
        try:
            parse_setting("propagation_timeout", RawValue(seconds, where))
        except FreensError as error:
            yield lineage.mark_if_shared(
                "dns_freens_propagation_seconds", from_error("renewal", error)
            )
    if lineage.is_on("dry_run"):
        problem = (
            f"{lineage.describe_option('dry_run')} stops certbot from saving renewed certificates."
        )
        yield lineage.mark_if_shared("dry_run", failure("renewal", problem, REMOVE_OPTION))
    preferred = lineage.option("pref_challs").replace(",", " ").split()
    # The manual authenticator supports both http-01 and dns-01, so dns-01 must be listed first. The
    # exception is a certificate with only wildcard names, for which the CA offers only dns-01.
    is_hook = lineage.authenticator == "manual"
    needs_first_place = is_hook and not all(name.is_wild() for name in certificate.names)
    usable = preferred[:1] if needs_first_place else preferred or ["dns"]
    if {"dns", "dns-01"}.isdisjoint(usable):
        problem = (
            f"With the options in {lineage.source('pref_challs')}, certbot might choose a "
            "challenge type other than dns-01. Only dns-01 works through FreeNS."
        )
        option = "preferred-challenges" if "pref_challs" in lineage.overrides else "pref_challs"
        remedy = f"In that file, set the option {option} to dns-01."
        yield lineage.mark_if_shared("pref_challs", failure("renewal", problem, remedy))


def check_server(lineage: Lineage) -> Iterator[Finding]:
    """Yield a finding if cli.ini and the renewal configuration file select different CAs."""
    stored = lineage.stored_server
    if lineage.server == stored:
        return
    problem = (
        f"The file {lineage.source('server')} changes the CA for renewals from {stored} to "
        f"{lineage.server}."
    )
    remedy = "In that file, remove the option that selects the CA (server, staging or test-cert)."
    if is_staging_server(lineage.server) and not is_staging_server(stored):
        yield host_finding(failure("renewal", problem, remedy))
    else:
        remedy += (
            " If you want a certificate from the new CA, request it with --server on certbot's "
            "command line."
        )
        yield host_finding(warning("renewal", problem, remedy))


def check_common_options(lineage: Lineage, certificate: Certificate) -> Iterator[Finding]:
    """Yield a finding for each harmful certbot option, such as force-renewal in cli.ini.

    These options cause problems whether or not the certificate uses FreeNS.
    """
    remedy = REMOVE_OPTION
    for name in ("force_renewal", "renew_by_default"):
        if name in lineage.overrides and lineage.is_on(name):
            effect = (
                "makes certbot renew every certificate on every run, until it reaches the CA's "
                "rate limit"
            )
            yield lineage.mark_if_shared(
                name, warning("renewal", f"{lineage.describe_option(name)} {effect}.", remedy)
            )
    if lineage.is_on("must_staple") and is_lets_encrypt_server(lineage.server):
        effect = "requests an OCSP Must-Staple certificate, which Let's Encrypt refuses to issue"
        yield lineage.mark_if_shared(
            "must_staple",
            failure("renewal", f"{lineage.describe_option('must_staple')} {effect}.", remedy),
        )
    if "cert_name" in lineage.overrides and lineage.option("cert_name") != lineage.path.stem:
        effect = "makes certbot renew only the certificate with that name, and skip all others"
        yield lineage.mark_if_shared(
            "cert_name",
            failure("renewal", f"{lineage.describe_option('cert_name')} {effect}.", remedy),
        )
    keeps_key = lineage.is_on("reuse_key") and not lineage.is_on("new_key")
    asked = lineage.option("key_type").lower() if "key_type" in lineage.overrides else ""
    if keeps_key and asked and (asked == "rsa") != certificate.key_type.startswith("rsa"):
        effect = (
            "requests a different key type, but reuse-key tells certbot to keep the current key. "
            "certbot refuses to renew the certificate while these options conflict"
        )
        remedy = "To keep the current key, remove key-type from that file."
        yield lineage.mark_if_shared(
            "key_type",
            failure("renewal", f"{lineage.describe_option('key_type')} {effect}.", remedy),
        )
