"""The commands that move, mend or retire one of certbot's certificates.

None of them is `certonly`. That drops the key settings and the hooks, and beside the remains of a
certificate it makes a second one, NAME-0001, which no server reads.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
from pathlib import Path

from ...certificate import Certificate
from .lineage import KINDS, PLUGIN, USUAL_DIRECTORY, Lineage
from .program import BUILT_IN, Certbot


def renew_command(directory: Path, name: str, *options: str) -> str:
    command = ["certbot", "renew", "--cert-name", name, *options]
    if directory != USUAL_DIRECTORY:
        command += ["--config-dir", str(directory)]
    return shlex.join(command)


def moving_commands(lineage: Lineage, certbot: Certbot) -> list[str]:
    """Return the commands that renew a certificate through FreeNS, now and from now on."""
    options = _moving_options(certbot, lineage.option("dns_freens_credentials"))
    commands = [renew_command(lineage.directory, lineage.path.stem, *options)]
    if lineage.authenticator not in BUILT_IN and certbot.has(lineage.authenticator) is False:
        # An older certbot fails on the stored options of a plugin that it lacks.
        prefix = re.sub(r"\W", "_", lineage.authenticator)
        commands.insert(0, shlex.join(["sed", "-i", f"/^{prefix}_/d", str(lineage.path)]))
    return commands


def rewriting_commands(
    directory: Path, name: str, certificate: Certificate, certbot: Certbot
) -> list[str]:
    """Return the commands that give a folder of `live/` a new renewal file, and renew it."""
    live = directory.absolute() / "live" / name
    lines = [f"{kind} = {live / kind}.pem" for kind in KINDS]
    if (live / "cert.pem").is_symlink():
        lines.append(f"archive_dir = {(live / 'cert.pem').resolve().parent}")
    key_type = "ecdsa" if certificate.key_type.startswith("ec") else "rsa"
    lines += ["[renewalparams]", "authenticator = manual", f"key_type = {key_type}"]
    path = directory / "renewal" / f"{name}.conf"
    writing = shlex.join(["printf", "%s\\n", *lines])
    commands = [
        f"{writing} >{shlex.quote(str(path))}",
        renew_command(directory, name, *_moving_options(certbot)),
    ]
    if path.exists():  # a slip of the keyboard may be all that is wrong with it
        commands.insert(0, shlex.join(["mv", str(path), f"{path}.damaged"]))
    elif not path.parent.exists():
        commands.insert(0, shlex.join(["mkdir", str(path.parent)]))
    return commands


def relinking_commands(lineage: Lineage) -> list[str]:
    """Return the commands that copy the live files into the archive, and link them there."""
    archive = lineage.archive
    numbers = [re.sub(r"\D", "", path.name) for path in archive.glob("*.pem")]
    version = 1 + max(map(int, filter(None, numbers)), default=0)
    commands = [shlex.join(["mkdir", "-p", str(archive)])]
    for kind in KINDS:
        link, copy = lineage.file(kind), archive / f"{kind}{version}.pem"
        target = os.path.relpath(copy.resolve(), link.parent.resolve())
        copying = shlex.join(["cp", "-pL", str(link), str(copy)])
        commands.append(f"{copying} && {shlex.join(['ln', '-sf', target, str(link)])}")
    return commands


def retiring_command(directory: Path, name: str) -> str:
    """Return the command that removes what is left of a certificate.

    `certbot delete` fails on a damaged file, and takes an archive that another folder links to.
    """
    live, archive = directory / "live" / name, directory / "archive" / name
    paths = [directory / "renewal" / f"{name}.conf", live]
    if _folders_by_archive(directory).get(os.path.realpath(archive), set()) <= {live}:
        paths.append(archive)
    return shlex.join(["rm", "-r", *(str(path) for path in paths if os.path.lexists(path))])


@functools.cache
def _folders_by_archive(directory: Path) -> dict[str, set[Path]]:
    """Return the folders of `live/` that have a link into each archive."""
    folders: dict[str, set[Path]] = {}
    for link in directory.glob("live/*/*.pem"):
        folders.setdefault(os.path.dirname(os.path.realpath(link)), set()).add(link.parent)
    return folders


def _moving_options(certbot: Certbot, credentials: str = "") -> list[str]:
    """Return the options of docs/moving-in.md, with our hooks where the plugin cannot load."""
    options = ["--authenticator", PLUGIN]
    if certbot.has(PLUGIN) is False:
        hook = [os.path.realpath(sys.argv[0]), "certbot-hook"]
        if credentials:
            hook += ["--credentials", credentials]
        options = ["--authenticator", "manual"]
        for stage in ("auth", "cleanup"):
            options += [f"--manual-{stage}-hook", shlex.join([*hook, stage])]
    return [
        *options,
        *["--preferred-challenges", "dns", "--force-renewal", "--no-random-sleep-on-renew"],
    ]
