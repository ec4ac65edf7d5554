"""The certificates that this host stores, and what is wrong with the host as a whole."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lego_exec.renew.conf import usual_files, usual_folders

from ..freens.diagnosis.findings import Finding, failure
from ..freens.errors import FreensError
from ..freens.settings import read_file
from .certbot_files.folder import certbot_certificates
from .certbot_files.lineage import USUAL_DIRECTORY
from .lego_files import lego_certificates
from .watched import WatchedCertificate

FAILED_RELOAD = Path("/var/lib/freens/reload-failed")  # left by packaging/reload


def usual_places() -> tuple[Path | None, list[Path], list[Path]]:
    """Return certbot's folder if it is in use, the settings files of lego, and its folders."""
    # With no way in, the folder may still be there: reading it will report that.
    is_locked = USUAL_DIRECTORY.exists() and not os.access(USUAL_DIRECTORY, os.X_OK)
    is_in_use = is_locked or any((USUAL_DIRECTORY / name).exists() for name in ("renewal", "live"))
    return USUAL_DIRECTORY if is_in_use else None, usual_files(), usual_folders()


def stored_certificates(
    directory: Path | None, confs: Iterable[Path], folders: Iterable[Path], credentials: str | None
) -> list[WatchedCertificate]:
    """Read the certificates. `credentials` is for those that name no file of their own."""
    watchlist = certbot_certificates(directory) if directory else []
    watchlist += lego_certificates(confs, folders)
    for watched in watchlist:
        if not (watched.credentials or "FREENS_CREDENTIALS" in watched.environ):
            watched.credentials = credentials
    return watchlist


def judge_host(watchlist: list[WatchedCertificate], *, has_certificates: bool) -> Iterator[Finding]:
    """Judge the host. `watchlist` has all that was found, the endpoints too."""
    if not any(watched.uses_freens for watched in watchlist):
        problem = "Found no certificate that renews through FreeNS, so nothing is being watched."
        remedy = "Get one, or name one with --certbot-dir, --lego-conf or --served."
        if watchlist:
            remedy = "To move one in, see docs/moving-in.md."
        yield failure("search", problem, remedy)
    if has_certificates and os.path.exists(FAILED_RELOAD):
        yield _failed_reload()


def _failed_reload() -> Finding:
    """Read the hook's marker: a line of services, and a line with the hook's path."""
    text = ""
    with suppress(FreensError):
        text = read_file(FAILED_RELOAD)
    services, _, hook = text.strip().partition("\n")
    names = ", ".join(services.split()) or "a service"
    problem = f"The last reload of {names} failed, so an old certificate may still be served."
    command = f"`{shlex.quote(hook)}`" if hook else "the reload hook"  # a full disk leaves it empty
    return failure("reload", problem, f"Mend that service, and run {command}.")
