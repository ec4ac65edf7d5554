"""The certificates that this host stores, and what is wrong with the host as a whole."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lego_exec.renew.conf import usual_files

from ..freens.diagnosis.findings import Finding, failure
from .certbot_files import certbot_certificates
from .lego_files import lego_certificate
from .lineage import USUAL_DIRECTORY
from .watched import WatchedCertificate

FAILED_RELOAD = Path("/var/lib/freens/reload-failed")  # left by packaging/reload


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
        problem = "The last reload failed, so a service may still be serving an old certificate."
        remedy = f"Run the reload hook again. Once that works, it removes {FAILED_RELOAD}."
        yield failure("reload", problem, remedy)
