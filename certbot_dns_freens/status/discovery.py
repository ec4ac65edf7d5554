"""Find certbot's and lego's certificates on this host.

This module also reports two problems that do not belong to any one certificate:

- A service failed to reload after a renewal.
- The host has no certificate to monitor.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lego_exec.renew.conf import default_config_files

from ..freens.diagnosis.findings import Finding, failure
from ..freens.errors import FreensError
from ..freens.settings import read_file
from .certbot.lineage import DEFAULT_CONFIG_DIR
from .certbot.reader import read_certbot_certificates
from .description import CertificateDescription
from .lego import default_lego_directories, read_lego_certificates
from .status_ini import STATUS_INI

FAILED_RELOAD = Path("/var/lib/freens/reload-failed")  # written by packaging/reload


def default_locations() -> tuple[Path | None, list[Path], list[Path]]:
    """Return the default places in which to look for certificates.

    The result has three items:

    1. certbot's configuration directory, or None if certbot is not in use.
    2. lego's configuration files.
    3. lego's data directories.
    """
    # If the user may not enter certbot's directory, assume that certbot is in use. Reading the
    # directory will then report the permission error.
    is_locked = DEFAULT_CONFIG_DIR.exists() and not os.access(DEFAULT_CONFIG_DIR, os.X_OK)
    is_in_use = is_locked or any(
        (DEFAULT_CONFIG_DIR / name).exists() for name in ("renewal", "live")
    )
    return (
        DEFAULT_CONFIG_DIR if is_in_use else None,
        default_config_files(),
        default_lego_directories(),
    )


def read_stored_certificates(
    certbot_dir: Path | None,
    lego_configs: list[Path],
    lego_directories: list[Path],
    credentials: str | None,
) -> list[CertificateDescription]:
    """Return a description of each certbot and lego certificate in the given locations.

    `credentials` is the path of the default FreeNS credentials file. A certificate's certbot or
    lego configuration can override this default.
    """
    descriptions = read_certbot_certificates(certbot_dir) if certbot_dir else []
    if lego_configs or lego_directories:
        descriptions += read_lego_certificates(lego_configs, lego_directories)
    return [_with_default_credentials(each, credentials) for each in descriptions]


def _with_default_credentials(
    description: CertificateDescription, credentials: str | None
) -> CertificateDescription:
    if description.renewal.has_credentials_file:
        return description
    return replace(description, renewal=replace(description.renewal, credentials=credentials))


def check_anything_to_monitor(descriptions: list[CertificateDescription]) -> Iterator[Finding]:
    """Yield a failure if the `status` command has nothing to monitor.

    The command needs at least one certificate that renews through FreeNS, or one TLS endpoint.
    """
    if any(each.uses_freens for each in descriptions):
        return
    problem = "Found no certificate that renews through FreeNS, so there is nothing to monitor."
    first = "Request a certificate with certbot or lego-renew."
    if descriptions:
        first = "To renew an existing certificate through FreeNS, see docs/moving-in.md."
    remedy = (
        f"{first} To monitor a certificate that another ACME client renews, add `served = HOST` "
        f"to {STATUS_INI}, where HOST is a server that presents the certificate. To turn off the "
        "daily `status` job, see docs/monitoring.md#remove-a-site."
    )
    yield failure("search", problem, remedy)


def check_reload() -> Iterator[Finding]:
    """Yield a failure if the reload hook could not reload a service after the last renewal.

    When a reload fails, the hook writes the file `FAILED_RELOAD`. The file's first line lists the
    services that failed, and its second line is the path of the hook.
    """
    if not os.path.exists(FAILED_RELOAD):
        return
    text = ""
    with suppress(FreensError):
        text = read_file(FAILED_RELOAD)
    services, _, hook = text.strip().partition("\n")
    names = ", ".join(services.split()) or "a service"
    problem = f"The last reload of {names} failed, so an old certificate may still be served."
    if os.path.isfile(hook):
        remedy = (
            "Fix and start each affected service, or disable the service if you no longer use "
            "it. Then run the reload hook again to clear this alert:"
        )
        command = [hook]
    else:  # If the disk was full, the marker file is empty.
        remedy = (
            "Fix the configuration of each affected service, and reload the service. Then clear "
            "this alert with:"
        )
        command = ["rm", str(FAILED_RELOAD)]
    yield failure("reload", problem, remedy, commands=[shlex.join(command)])
