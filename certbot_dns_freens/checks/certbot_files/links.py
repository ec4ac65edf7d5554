"""A certificate's links in `live/`, and its files in `archive/`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ...certificate import (
    Certificate,
    read_any_certificate,
)
from ...freens.diagnosis.findings import Finding
from ...freens.errors import Diagnosis, FreensError
from ...key_pair import load_pair
from .lineage import KINDS, Lineage
from .remedies import relinking_commands


def check_files(lineage: Lineage, certificate: Certificate) -> None:
    """Check that the four files are one certificate and its key."""
    for kind in KINDS:
        if not lineage.setting(kind):
            raise FreensError(f"{lineage.path} has no line for {kind}.")
    load_pair(lineage.file("fullchain"), lineage.file("privkey"))
    read_any_certificate(lineage.file("chain"))
    if read_any_certificate(lineage.file("fullchain")).serial != certificate.serial:
        raise FreensError(f"{lineage.file('fullchain')} holds another certificate.")


def judge_links(lineage: Lineage) -> Finding | None:
    """Find a live file that is no link into the archive, where certbot puts each new one."""
    for link in map(lineage.file, KINDS):
        if not link.is_symlink():
            problem = f"{link} is a plain file, where certbot needs a link."
        elif not _leads_into(link, lineage.archive):
            problem = (
                f"The links in {link.parent} lead outside {lineage.archive}, so certbot gets a "
                "certificate at each run, and never puts it live."
            )
        else:
            continue
        diagnosis = Diagnosis(problem, "To mend that, run:", (), relinking_commands(lineage))
        return Finding("failure", "renewal", diagnosis)
    return None


def former_serials(lineage: Lineage) -> list[str]:
    serials = []
    for path in lineage.file("cert").resolve().parent.glob("cert[0-9]*.pem"):
        with suppress(FreensError):
            serials.append(read_any_certificate(path).serial)
    return serials


def _leads_into(link: Path, folder: Path) -> bool:
    """Tell whether a path is a link to a file of this folder."""
    try:
        return (link.parent / link.readlink()).parent.samefile(folder)
    except OSError:
        return False
