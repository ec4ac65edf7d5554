"""Find the files that belong to each certificate in certbot's configuration directory.

Normally, a certificate called "site" consists of `renewal/site.conf`, `live/site/` and
`archive/site/`. But users rename these paths or replace them with symlinks, so the names cannot be
trusted. For example, after `mv live/site-0001 live/site`, the symlinks in `live/site/` still point
into `archive/site-0001/`. Deleting `archive/site-0001/` would break the site.

This module therefore resolves a symlink such as `live/site/cert.pem`, and identifies the
certificate by the file that the symlink points to.
"""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from ...files import real_path


class Layout:
    """Maps certbot's certificates to their renewal configuration files and archive directories."""

    def __init__(self, directory: Path, certs: Mapping[Path, Path]) -> None:
        """Index the certificates in certbot's configuration directory, such as /etc/letsencrypt.

        `certs` maps each renewal configuration file to its certificate file, for example
        `renewal/site.conf` to `live/site/cert.pem`.
        """
        self.directory = directory
        self._certs = certs
        self.renewal_files: dict[Path, list[Path]] = defaultdict(list)
        self._certs_by_archive: dict[Path, set[Path]] = defaultdict(set)
        for path, cert in certs.items():
            real = real_path(cert)
            self.renewal_files[real].append(path)
            self._certs_by_archive[real.parent].add(real)

    def renewal_files_of(self, cert: Path) -> list[Path]:
        return self.renewal_files.get(real_path(cert), [])

    def is_archive_of_another_certificate(self, archive: Path, cert: Path) -> bool:
        """Return True if a different certbot certificate already uses the directory `archive`.

        A certificate uses the directory if its cert.pem is a symlink to a file there. The
        certificate at the path `cert` is not counted.

        Two certificates must not share an archive directory, because certbot would mix up their
        files.
        """
        return bool(self._certs_by_archive[real_path(archive)] - {real_path(cert)})

    def deletable_paths(self, cert: Path, archive: Path) -> list[Path]:
        """Return the paths to remove in order to delete the certificate `cert`.

        Normally, these are `renewal/NAME.conf`, `live/NAME/` and `archive/NAME/`. If another
        certificate might use the files in `archive/NAME/`, that directory is left out.
        """
        renewal_files = self.renewal_files_of(cert)
        named = [cert.parent, *(self._certs[path].parent for path in renewal_files)]
        real = set(map(real_path, named))
        directories = [self._if_inside("live", each) for each in [*named, *sorted(real)]]
        by_archive = self._live_directories_by_archive
        if by_archive is not None and by_archive[real_path(archive)] <= real:
            directories.append(self._if_inside("archive", archive))
        paths = dict.fromkeys([*renewal_files, *filter(None, directories)])
        return [path for path in paths if os.path.lexists(path)]

    def _if_inside(self, kind: str, directory: Path) -> Path | None:
        """Return `directory` if it is directly inside `live/` or `archive/`, or else None.

        `kind` says which parent is required: "live" or "archive".

        This is a safety check before the user is told to delete `directory`. The path comes from a
        renewal configuration file, so it could be any directory, even /etc.
        """
        parent = self.directory / kind
        return parent / directory.name if real_path(directory.parent) == real_path(parent) else None

    @functools.cached_property
    def _live_directories_by_archive(self) -> dict[Path, set[Path]] | None:
        """Map each archive directory to the `live/` directories that use its files.

        For example, if `live/site/cert.pem` is a symlink to `archive/site/cert1.pem`, the result
        maps `archive/site` to a set that contains `live/site`.

        Return None if a directory in `live/` cannot be read, because it might use any archive.
        """
        directories = defaultdict(set)
        try:
            # Check the permissions first, because `glob` silently skips an unreadable directory.
            for each in self.directory.glob("live/*"):
                if each.is_dir() and not os.access(each, os.R_OK | os.X_OK):
                    return None
            for link in self.directory.glob("live/*/*.pem"):
                directories[real_path(link).parent].add(real_path(link.parent))
        except OSError:
            return None
        return directories


def is_symlink_into(link: Path, directory: Path) -> bool:
    """Return True if `link` is a symlink whose target is in `directory`.

    If the target is itself a symlink, it is not followed.
    """
    try:
        return (link.parent / link.readlink()).parent.samefile(directory)
    except OSError:
        return False
