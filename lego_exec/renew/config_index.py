"""Find config files that would overwrite each other's certificate.

lego names a certificate's files after its main domain, the first entry in DOMAINS. So if two config
files have the same LEGO_PATH and the same main domain, they would overwrite each other's
certificate. This often happens with a backup:

    lego.conf       DOMAINS="app.example.com www.example.com"
    lego-old.conf   DOMAINS="app.example.com"

Both config files would write app.example.com.crt. `lego-renew` checks which config file produced
the current certificate. It uses that file, and prints an error for the other file. If neither file
produced the certificate, `_ownership_rank` decides which file is used.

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
    """An index of `lego-renew` config files, used to detect conflicts between them.

    Two config files conflict if they would write the same certificate file, such as
    /var/lib/lego/certificates/app.example.com.crt.

    The index reads each of the following config files once:

    - the config files that are passed to the constructor
    - any other lego*.conf files in the same directories
    - /etc/freens/lego*.conf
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

        Two config files conflict if they have the same LEGO_PATH and the same first domain in
        DOMAINS. Only one of them can own the certificate, and `_ownership_rank` decides which. The
        error is raised if `conf` is not the owner.
        """
        candidates = self.by_main_domain[conf.certificates_directory, conf.stem]
        owner = min(candidates, key=_ownership_rank) if len(candidates) > 1 else conf
        if owner.identity != conf.identity:
            raise FreensError(
                f"The config file {conf.path} has the same main domain ({conf.domains[0]}) and the "
                f"same LEGO_PATH as {owner.path}, so both would write the same certificate files. "
                f"lego-renew skips {conf.path}.",
                "Disable the config file that you do not need, by renaming it so that its name "
                "does not end in .conf. For example:",
                commands=[shlex.join(["mv", "-n", str(conf.path), f"{conf.path}.skipped"])],
            )

    def is_unindexed_config(self, identity: str) -> bool:
        """Return True if the given config file exists, but is not in this index.

        `identity` is the file's path, with all symlinks resolved. A file that is not in the index
        might still be in use, for example by a separate cron job.
        """
        if identity in self._confs or not os.path.isfile(identity):
            return False
        # A sample config file in /etc/freens is not in use until the user fills it in.
        return not (
            Path(identity).parent == DEFAULT_CONFIG_FILE.parent and is_blank(Path(identity))
        )

    def find_stems(self, conf: LegoConf, search_terms: Iterable[str]) -> set[str]:
        """Search LEGO_PATH for certificates that might belong to the config file `conf`.

        Return their file names without extension, such as {"app.example.com"}. A certificate is
        included in either of these cases:

        - `lego-renew` obtained the certificate with `conf`.
        - `search_terms` contains the certificate's first domain or its serial number.
        """
        index = self._indexes.setdefault(conf.certificates_directory, defaultdict(set))
        if not index:
            for stem in stems_in(conf.directory):
                record = read_record(record_path(conf.directory, stem))
                for key in (stem.lower(), record.first, record.conf, record.serial):
                    index[key].add(stem)
        # Remember the matches. After a renewal the serial number is different, so the same search
        # would no longer find them.
        index[conf.identity].update(*(index[term] for term in search_terms if term))
        return index[conf.identity]


def stems_in(directory: Path) -> list[str]:
    """List the certificates in DIRECTORY/certificates, by file name without ".crt"."""
    stems = sorted(path.stem for path in directory.glob("certificates/*.crt"))
    return [stem for stem in stems if not stem.endswith(".issuer")]


def _ownership_rank(conf: LegoConf) -> tuple[bool, bool, int, str]:
    """Return a sort key that ranks conflicting config files, best first.

    If several config files would write the same certificate file, only the best one is run. The
    preferences are, in this order:

    1. The config file that was used to obtain the current certificate.
    2. A config file that lists all the domains of that certificate.
    3. The config file with the shortest name, because a backup usually has a longer name.
    """
    record = read_record(record_path(conf.directory, conf.stem))
    certificate = try_read_certificate(conf.file(conf.stem, ".crt"))
    drops_a_name = certificate is not None and not set(certificate.names) <= set(conf.names)
    return record.conf != conf.identity, drops_a_name, len(conf.path.name), conf.identity
