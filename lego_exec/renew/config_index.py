"""The settings files in sight, and whose each first name is."""

from __future__ import annotations

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from certbot_dns_freens.certificate import certificate_in
from certbot_dns_freens.freens.errors import FreensError

from .conf import CONFIG_FILE_PATTERN, DEFAULT_CONFIG_FILE, LegoConf, is_blank
from .record import read_record, record_path


class ConfigIndex:
    """Some settings files, and the usual ones beside them. Each is read once for a run."""

    def __init__(self, named: Sequence[LegoConf]) -> None:
        self._confs = {conf.identity: conf for conf in named}
        # Reading a file runs it, so a stranger's file in a shared folder is not read.
        trusted = {0, os.geteuid(), *(conf.path.lstat().st_uid for conf in named)}
        for folder in {DEFAULT_CONFIG_FILE.parent, *(conf.path.parent for conf in named)}:
            for path in sorted(folder.glob(CONFIG_FILE_PATTERN)):
                with suppress(FreensError, OSError):
                    if path.lstat().st_uid in trusted and os.path.realpath(path) not in self._confs:
                        self._confs[os.path.realpath(path)] = LegoConf(path)
        self.by_first_name: dict[tuple[Path, str], list[LegoConf]] = defaultdict(list)
        for conf in self._confs.values():
            self.by_first_name[conf.folder, conf.stem].append(conf)
        self._indexes: dict[Path, dict[str, set[str]]] = {}

    def check_main_domain(self, conf: LegoConf) -> None:
        """Raise an error if another file in sight has the same first name, and a better claim."""
        rivals = self.by_first_name[conf.folder, conf.stem]
        owner = min(rivals, key=_weakness_of_claim) if len(rivals) > 1 else conf
        if owner.identity != conf.identity:
            raise FreensError(
                f"The config file {conf.path} has the same main domain ({conf.domains[0]}) and the "
                f"same LEGO_PATH as {owner.path}, so both would write the same certificate files. "
                f"lego-renew skips {conf.path}.",
                "Rename the config file that you do not need. For example:",
                commands=[shlex.join(["mv", "-n", str(conf.path), f"{conf.path}.skipped"])],
            )

    def is_out_of_sight(self, identity: str) -> bool:
        """Tell whether a settings file exists that we have not read, and that may be run."""
        if identity in self._confs or not os.path.isfile(identity):
            return False
        return not (
            Path(identity).parent == DEFAULT_CONFIG_FILE.parent and is_blank(Path(identity))
        )

    def find_stems(self, conf: LegoConf, keys: Iterable[str]) -> set[str]:
        """Return the names of the files whose name or record has had this file, or such a key."""
        index = self._indexes.setdefault(conf.folder, defaultdict(set))
        if not index:
            for stem in stems_in(conf.directory):
                record = read_record(record_path(conf.directory, stem))
                for key in (stem.lower(), record.first, record.conf, record.serial):
                    index[key].add(stem)
        # Kept, since they will not be found by the next certificate's serial.
        index[conf.identity].update(*(index[key] for key in keys if key))
        return index[conf.identity]


def stems_in(directory: Path) -> list[str]:
    """Return the name of each certificate's files in a LEGO_PATH."""
    stems = sorted(path.stem for path in directory.glob("certificates/*.crt"))
    return [stem for stem in stems if not stem.endswith(".issuer")]


def _weakness_of_claim(conf: LegoConf) -> tuple[bool, bool, int, str]:
    """Rank first the file that issued it, then those with all its names, then the shortest."""
    record = read_record(record_path(conf.directory, conf.stem))
    certificate = certificate_in(conf.file(conf.stem, ".crt"))
    drops_a_name = certificate is not None and not set(certificate.names) <= set(conf.names)
    return record.conf != conf.identity, drops_a_name, len(conf.path.name), conf.identity
