"""Where the renewal files really lead, which tells whose each folder is."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from ...files import real_path


class Layout:
    """One of certbot's folders. A certificate goes by its file in `live/`, past all links."""

    def __init__(self, directory: Path, certs: Mapping[Path, Path]) -> None:
        """`certs` has the certificate that each renewal file names."""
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

    def is_anothers(self, archive: Path, cert: Path) -> bool:
        """Tell whether certbot would take a new file in this archive for another certificate's."""
        return bool(self._certs_by_archive[real_path(archive)] - {real_path(cert)})

    def own_paths(self, cert: Path, archive: Path) -> list[Path]:
        """Return the renewal files and the folders that serve this certificate and no other."""
        renewal_files = self.renewal_files_of(cert)
        named = [cert.parent, *(self._certs[path].parent for path in renewal_files)]
        real = set(map(real_path, named))
        folders = [self._within("live", each) for each in [*named, *sorted(real)]]
        if self._linking_folders[real_path(archive)] <= real:
            folders.append(self._within("archive", archive))
        paths = dict.fromkeys([*renewal_files, *filter(None, folders)])
        return [path for path in paths if os.path.lexists(path)]

    def _within(self, kind: str, folder: Path) -> Path | None:
        """Return a folder if it is one of certbot's. A renewal file may name any, such as /etc."""
        parent = self.directory / kind
        return parent / folder.name if real_path(folder.parent) == real_path(parent) else None

    @functools.cached_property
    def _linking_folders(self) -> dict[Path, set[Path]]:
        """Return the folders of `live/` that have a link into each archive."""
        folders = defaultdict(set)
        for link in self.directory.glob("live/*/*.pem"):
            folders[real_path(link).parent].add(real_path(link.parent))
        return folders


def leads_into(link: Path, folder: Path) -> bool:
    """Tell whether a path is a link to a file of this folder."""
    try:
        return (link.parent / link.readlink()).parent.samefile(folder)
    except OSError:
        return False
