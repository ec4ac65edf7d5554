"""The commands that move, mend or retire one of certbot's certificates.

None of them is `certonly`. That drops the key settings and the hooks, and beside the remains of a
certificate it makes a second one, NAME-0001, which no server reads.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...certificate import LETS_ENCRYPT_SERVER, read_any_certificate
from ...files import real_path
from ...key_pair import is_pair
from .account import account_directories
from .layout import Layout, leads_into
from .lineage import DEFAULT_CONFIG_DIR, KINDS, PLUGIN, Lineage
from .plugin_query import BUILT_IN, Certbot

AT_ONCE = ("--force-renewal", "--no-random-sleep-on-renew")


def renew_command(directory: Path, name: str, *options: str) -> str:
    command = ["certbot", "renew", "--cert-name", name, *options]
    if directory != DEFAULT_CONFIG_DIR:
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


def production_commands(lineage: Lineage) -> list[str]:
    """Return the command that renews a certificate from Let's Encrypt's production CA."""
    return [_renew_from(lineage, LETS_ENCRYPT_SERVER)]


def new_account_commands(lineage: Lineage) -> Iterator[str]:
    """Yield the commands that renew a certificate whose account is lost or damaged."""
    if lineage.server != lineage.stored_server:  # `cli.ini` may be all that is wrong
        return
    for folder in account_directories(lineage):
        # Out of the CA's own folder, where certbot would load it again.
        yield shlex.join(["mv", str(folder), f"{folder.parent}-damaged-{folder.name}"])
    yield shlex.join(["sed", "-i", "/^account *=/d", str(lineage.path)])
    yield _renew_from(lineage, lineage.server)


def _renew_from(lineage: Lineage, server: str) -> str:
    # The host may have no account there yet.
    options = ["--server", server, "--agree-tos", "--register-unsafely-without-email"]
    return renew_command(lineage.directory, lineage.path.stem, *options, *AT_ONCE)


def rewriting_commands(layout: Layout, cert: Path, certbot: Certbot) -> list[str]:
    """Return the commands that give a folder of `live/` a new renewal file, and renew it.

    There are none if the folder lacks its files, or if they would touch another certificate's.
    """
    directory, name = layout.directory, cert.parent.name
    path, archive = directory / "renewal" / f"{name}.conf", directory / "archive" / name
    own_files = [path] if os.path.lexists(path) else []
    if layout.renewal_files_of(cert) != own_files or layout.is_anothers(archive, cert):
        return []
    links = {kind: cert.absolute().with_name(f"{kind}.pem") for kind in KINDS}
    if not is_pair(links["fullchain"], links["privkey"]):
        return []

    commands = []
    if own_files:  # a slip of the keyboard may be all that is wrong with it
        commands.append(setting_aside_command(path))
    elif not path.parent.exists():
        commands.append(shlex.join(["mkdir", str(path.parent)]))
    if not all(leads_into(link, archive) for link in links.values()):
        commands += relinking_commands(links, archive)
    is_ecdsa = read_any_certificate(links["fullchain"]).key_type.startswith("ec")
    lines = [f"{kind} = {link}" for kind, link in links.items()]
    lines += ["[renewalparams]", "authenticator = manual"]
    lines.append(f"key_type = {'ecdsa' if is_ecdsa else 'rsa'}")
    writing = shlex.join(["printf", "%s\\n", *lines])
    commands.append(f"{writing} >{shlex.quote(str(path))}")
    commands.append(renew_command(directory, name, *_moving_options(certbot)))
    return commands


def relinking_commands(links: Mapping[str, Path], archive: Path) -> list[str]:
    """Return the commands that copy the live files, by kind, into the archive, and link there."""
    numbers = [re.sub(r"\D", "", path.name) for path in archive.glob("*.pem")]
    version = 1 + max(map(int, filter(None, numbers)), default=0)
    commands = [shlex.join(["mkdir", "-p", str(archive)])]
    for kind, link in links.items():
        # Many a copy has only the full chain, which can stand in until it is renewed.
        source = link if link.exists() else links["fullchain"]
        copy = archive / f"{kind}{version}.pem"
        target = os.path.relpath(real_path(copy), real_path(link.parent))
        copying = shlex.join(["cp", "-pL", str(source), str(copy)])
        commands.append(f"{copying} && {shlex.join(['ln', '-sf', target, str(link)])}")
    return commands


def setting_aside_command(renewal_file: Path) -> str:
    return shlex.join(["mv", str(renewal_file), f"{renewal_file}.unused"])


def delete_command(layout: Layout, cert: Path, archive: Path) -> str:
    """Return the command that removes what is left of a certificate.

    `certbot delete` fails on a damaged file, and takes an archive that another folder links to.
    """
    return shlex.join(["rm", "-r", *map(str, layout.own_paths(cert, archive))])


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
    return [*options, "--preferred-challenges", "dns", *AT_ONCE]
