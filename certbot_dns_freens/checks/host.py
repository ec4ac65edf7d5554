"""The certificates that this host stores, and what is wrong with the host as a whole."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lego_exec.renew.conf import usual_files

from ..freens.diagnosis.findings import Finding, failure
from ..freens.errors import FreensError
from ..freens.settings import read_file
from .certbot_files.folder import certbot_certificates
from .certbot_files.lineage import USUAL_DIRECTORY
from .lego_files import lego_certificate
from .watched import WatchedCertificate

FAILED_RELOAD = Path("/var/lib/freens/reload-failed")  # left by packaging/reload
USUAL_HOOKS = ("/etc/letsencrypt/renewal-hooks/deploy/reload", "/etc/freens/reload")


def usual_places() -> tuple[Path | None, list[Path]]:
    """Return certbot's folder, if it is in use, and the settings files of `lego-renew`."""
    # With no way in, the folder may still be there: reading it will report that.
    is_locked = USUAL_DIRECTORY.exists() and not os.access(USUAL_DIRECTORY, os.X_OK)
    is_in_use = is_locked or (USUAL_DIRECTORY / "renewal").exists()
    return USUAL_DIRECTORY if is_in_use else None, usual_files()


def stored_certificates(
    directory: Path | None, confs: Iterable[Path], credentials: str | None
) -> list[WatchedCertificate]:
    """Read the certificates. `credentials` is for those that name no file of their own."""
    watchlist = certbot_certificates(directory) if directory else []
    watchlist += map(lego_certificate, dict.fromkeys(confs))
    for watched in watchlist:
        if not (watched.credentials or "FREENS_CREDENTIALS" in watched.environ):
            watched.credentials = credentials
    return watchlist


def judge_host(watchlist: list[WatchedCertificate], *, has_certificates: bool) -> Iterator[Finding]:
    if not any(watched.uses_freens for watched in watchlist):
        problem = "Found no certificate that renews through FreeNS, so nothing is being watched."
        yield failure("search", problem, "Name one with --certbot-dir, --lego-conf or --served.")
    if has_certificates and os.path.exists(FAILED_RELOAD):
        yield _failed_reload()


def _failed_reload() -> Finding:
    """Read the hook's marker: a line of services and, from a newer hook, a line with its path."""
    text = ""
    with suppress(FreensError):
        text = read_file(FAILED_RELOAD)
    services, _, path = text.strip().partition("\n")
    hook = path or next(filter(os.path.exists, USUAL_HOOKS), USUAL_HOOKS[0])
    names = ", ".join(services.split()) or "a service"
    problem = f"The last reload of {names} failed, so an old certificate may still be served."
    return failure("reload", problem, f"Mend that service, and run `{shlex.quote(hook)}`.")
