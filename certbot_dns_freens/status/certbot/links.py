"""Check a certificate's files in certbot's `live/` and `archive/` directories."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...certificate import Certificate, read_any_certificate
from ...freens.diagnosis.findings import Finding, failure
from ...freens.errors import FreensError
from ...key_pair import load_key_pair
from .commands import disable_renewal_file_command, recreate_symlinks_commands
from .layout import Layout, is_symlink_into
from .lineage import KINDS, Lineage


def check_files(lineage: Lineage, certificate: Certificate) -> None:
    """Raise `FreensError` if cert.pem, chain.pem, fullchain.pem or privkey.pem is unusable.

    A file is unusable if it is missing, is damaged, or does not match the other files.
    """
    for kind in KINDS:
        if not lineage.setting(kind):
            problem = f"The renewal configuration file {lineage.path} has no `{kind} = PATH` line."
            raise FreensError(problem)
    load_key_pair(lineage.file("fullchain"), lineage.file("privkey"))
    read_any_certificate(lineage.file("chain"))
    if read_any_certificate(lineage.file("fullchain")).serial != certificate.serial:
        problem = (
            f"The first certificate in {lineage.file('fullchain')} does not match the certificate "
            f"in {lineage.file('cert')}."
        )
        raise FreensError(problem)


def check_links(lineage: Lineage, layout: Layout) -> Iterator[Finding]:
    """Check that a certificate's files in `live/` are symlinks into its archive directory.

    certbot needs these symlinks to renew the certificate. If a symlink is missing or wrong, yield a
    finding that explains how to repair it.
    """
    links = {kind: lineage.file(kind) for kind in KINDS}
    cert, archive = links["cert"], lineage.archive
    bad_links = [link for link in links.values() if not is_symlink_into(link, archive)]
    if not bad_links:
        return
    problem = (
        f"{bad_links[0]} is a regular file, but certbot renews a certificate only if its files are "
        "symlinks into the archive directory."
    )
    if bad_links[0].is_symlink():
        problem = (
            f"The symlinks in {bad_links[0].parent} do not point into the configured archive "
            f"directory, {archive}. As a result, certbot requests a new certificate on every run, "
            "but never updates the symlinks."
        )
    if layout.is_archive_of_another_certificate(archive, cert):
        remedy = (
            f"Another certificate also uses {archive}, so the archive_dir setting in "
            f"{lineage.path} is probably wrong. Set archive_dir to the directory that the "
            f"symlinks in {cert.parent} point into. If you cannot tell which directory that is, "
            "set archive_dir to a new, unused path. Then run `freens-acme status` again to see "
            "the next step."
        )
        yield failure("renewal", problem, remedy)
        return
    others = [path for path in layout.renewal_files_of(cert) if path != lineage.path]
    commands = [
        *map(disable_renewal_file_command, others),
        *recreate_symlinks_commands(links, archive),
    ]
    remedy = "To recreate the symlinks, run:"
    if others:
        remedy = (
            f"This certificate also has a duplicate renewal configuration file, {others[0]}. To "
            "disable the duplicate and recreate the symlinks, run:"
        )
    yield failure("renewal", problem, remedy, commands=commands)


def archived_serials(archive: Path) -> list[str]:
    """Return the serial numbers of all versions of a certificate in its archive directory."""
    serials = []
    for path in archive.glob("cert[0-9]*.pem"):
        with suppress(FreensError):
            serials.append(read_any_certificate(path).serial)
    return serials
