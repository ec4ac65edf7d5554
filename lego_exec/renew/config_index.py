"""Deciding which config file owns a certificate's files, when there are several config files.

lego names a certificate's files after its main domain, the first entry in DOMAINS. So if two config
files have the same LEGO_PATH and the same main domain, they would overwrite each other's
certificate. This often happens with a backup:

    lego.conf       DOMAINS="app.example.com www.example.com"
    lego-old.conf   DOMAINS="app.example.com"

Both config files would write app.example.com.crt. `lego-renew` runs only the config file that
issued the current certificate, and reports the other config file. If neither of them issued the
certificate, `_ownership_rank` decides which one runs.

The user might give only one config file on the command line. To notice a conflict in that case too,
`ConfigIndex` also reads the lego*.conf files in the same directory and in /etc/freens.
"""

from __future__ import annotations

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from certbot_dns_freens.certificate import try_read_certificate
from certbot_dns_freens.freens.errors import FreensError

from .conf import CONFIG_FILE_PATTERN, DEFAULT_CONFIG_FILE, LegoConf, is_blank
from .record import read_record, record_path


class ConfigIndex:
    """Finds the `lego-renew` config files that would write the same certificate files.

    The config files are indexed by their certificate directory and by the first domain in DOMAINS.
    The index contains the config files in `named`, the lego*.conf files in the same directories,
    and /etc/freens/lego*.conf. Each file is read once.
    """

    def __init__(self, named: Sequence[LegoConf]) -> None:
        self._confs = {conf.identity: conf for conf in named}
        # A config file is a shell script, so reading it runs its commands. Skip files that belong
        # to other users, which may exist in a shared directory such as /tmp.
        trusted = {0, os.geteuid(), *(conf.path.lstat().st_uid for conf in named)}
        for directory in {DEFAULT_CONFIG_FILE.parent, *(conf.path.parent for conf in named)}:
            for path in sorted(directory.glob(CONFIG_FILE_PATTERN)):
                with suppress(FreensError, OSError):
                    if path.lstat().st_uid in trusted and os.path.realpath(path) not in self._confs:
                        self._confs[os.path.realpath(path)] = LegoConf(path)
        self.by_main_domain: dict[tuple[Path, str], list[LegoConf]] = defaultdict(list)
        for conf in self._confs.values():
            self.by_main_domain[conf.certificates_directory, conf.stem].append(conf)
        self._indexes: dict[Path, dict[str, set[str]]] = {}

    def check_main_domain(self, conf: LegoConf) -> None:
        """Raise an error if `conf` would overwrite the certificate of another config file.

        Two config files write the same files if they have the same LEGO_PATH and the same first
        domain in DOMAINS. Only one of them passes this check, normally the config file that issued
        the current certificate.
        """
        candidates = self.by_main_domain[conf.certificates_directory, conf.stem]
        owner = min(candidates, key=_ownership_rank) if len(candidates) > 1 else conf
        if owner.identity != conf.identity:
            raise FreensError(
                f"The config file {conf.path} has the same main domain ({conf.domains[0]}) and the "
                f"same LEGO_PATH as {owner.path}, so both would write the same certificate files. "
                f"lego-renew skips {conf.path}.",
                "Rename the config file that you do not need. For example:",
                commands=[shlex.join(["mv", "-n", str(conf.path), f"{conf.path}.skipped"])],
            )

    def is_unindexed_config(self, identity: str) -> bool:
        """Return True if a config file exists at the path `identity`, but is not in this index.

        `identity` is a path with its symlinks resolved. A config file outside the index might still
        be in use, for example by a separate cron job.

        The result is False for a sample config file in /etc/freens that the user has not filled in.
        """
        if identity in self._confs or not os.path.isfile(identity):
            return False
        return not (
            Path(identity).parent == DEFAULT_CONFIG_FILE.parent and is_blank(Path(identity))
        )

    def find_stems(self, conf: LegoConf, keys: Iterable[str]) -> set[str]:
        """Return the names of the certificate files that might belong to this config file.

        The names have no extension, for example {"app.example.com"}. A certificate file is included
        if it was issued with `conf`, or if `keys` contains one of these strings:

        - the name of the file
        - the serial number of the certificate
        - the name of the original file, if this file is a copy
        """
        index = self._indexes.setdefault(conf.certificates_directory, defaultdict(set))
        if not index:
            for stem in stems_in(conf.directory):
                record = read_record(record_path(conf.directory, stem))
                for key in (stem.lower(), record.first, record.conf, record.serial):
                    index[key].add(stem)
        # Remember the matches. After a renewal the serial number is different, so the same search
        # would no longer find them.
        index[conf.identity].update(*(index[key] for key in keys if key))
        return index[conf.identity]


def stems_in(directory: Path) -> list[str]:
    """Return the file name, without ".crt", of each certificate in the LEGO_PATH `directory`."""
    stems = sorted(path.stem for path in directory.glob("certificates/*.crt"))
    return [stem for stem in stems if not stem.endswith(".issuer")]


def _ownership_rank(conf: LegoConf) -> tuple[bool, bool, int, str]:
    """Return a sort key for choosing between config files that write the same certificate file.

    The config file with the lowest key is chosen. The config file that issued the current
    certificate sorts first. Next come config files that list all of the certificate's domains.
    After that, the shortest file name wins, because a backup usually has a longer name than the
    original.
    """
    record = read_record(record_path(conf.directory, conf.stem))
    certificate = try_read_certificate(conf.file(conf.stem, ".crt"))
    drops_a_name = certificate is not None and not set(certificate.names) <= set(conf.names)
    return record.conf != conf.identity, drops_a_name, len(conf.path.name), conf.identity
