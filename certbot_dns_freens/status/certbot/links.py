"""A certificate's links in `live/`, and its files in `archive/`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...certificate import Certificate, read_any_certificate
from ...freens.diagnosis.findings import Finding, failure
from ...freens.errors import FreensError
from ...key_pair import load_pair
from .commands import relinking_commands, setting_aside_command
from .layout import Layout, leads_into
from .lineage import KINDS, Lineage


def check_files(lineage: Lineage, certificate: Certificate) -> None:
    """Check that the four files are one certificate and its key."""
    for kind in KINDS:
        if not lineage.setting(kind):
            problem = f"The renewal configuration file {lineage.path} has no `{kind} = PATH` line."
            raise FreensError(problem)
    load_pair(lineage.file("fullchain"), lineage.file("privkey"))
    read_any_certificate(lineage.file("chain"))
    if read_any_certificate(lineage.file("fullchain")).serial != certificate.serial:
        problem = (
            f"The files {lineage.file('fullchain')} and {lineage.file('cert')} contain different "
            "certificates."
        )
        raise FreensError(problem)


def check_links(lineage: Lineage, layout: Layout) -> Iterator[Finding]:
    """Find a live file that is no link into the archive, where certbot puts each new one."""
    links = {kind: lineage.file(kind) for kind in KINDS}
    cert, archive = links["cert"], lineage.archive
    astray = [link for link in links.values() if not leads_into(link, archive)]
    if not astray:
        return
    problem = (
        f"{astray[0]} is a regular file, but certbot renews a certificate only if its files are "
        "symlinks into the archive directory."
    )
    if astray[0].is_symlink():
        problem = (
            f"The symlinks in {astray[0].parent} point outside the certificate's archive "
            f"directory, {archive}. As a result, certbot requests a new certificate on every run, "
            "but never updates the symlinks."
        )
    if layout.is_anothers(archive, cert):
        remedy = (
            f"Another certificate uses the archive directory {archive}. In {lineage.path}, set "
            "archive_dir to the directory that this certificate's symlinks point to, or to a new "
            "directory."
        )
        yield failure("renewal", problem, remedy)
        return
    others = [path for path in layout.renewal_files_of(cert) if path != lineage.path]
    commands = [*map(setting_aside_command, others), *relinking_commands(links, archive)]
    yield failure("renewal", problem, "To recreate the symlinks, run:", commands=commands)


def archived_serials(archive: Path) -> list[str]:
    """Return the serial numbers of all versions of a certificate in its archive directory."""
    serials = []
    for path in archive.glob("cert[0-9]*.pem"):
        with suppress(FreensError):
            serials.append(read_any_certificate(path).serial)
    return serials
