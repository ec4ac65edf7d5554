"""Build shell commands that the user can run to repair or delete a certbot certificate.

To get a new certificate, the suggested commands use `certbot renew`. They never use
`certbot certonly`, for two reasons:

- `certbot certonly` discards the key settings and hooks that are saved in the renewal configuration
  file.
- If some of the certificate's files still exist, `certbot certonly` creates a second certificate,
  such as example.com-0001. No server is configured to use that second certificate.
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
from ...key_pair import is_valid_key_pair
from .account import account_directories
from .layout import Layout, is_symlink_into
from .lineage import DEFAULT_CONFIG_DIR, KINDS, PLUGIN, Lineage
from .plugin_query import BUILT_IN, Certbot

RENEW_NOW_OPTIONS = ("--force-renewal", "--no-random-sleep-on-renew")


def renew_command(directory: Path, name: str, *options: str) -> str:
    command = ["certbot", "renew", "--cert-name", name, *options]
    if directory != DEFAULT_CONFIG_DIR:
        command += ["--config-dir", str(directory)]
    return shlex.join(command)


def switch_to_freens_commands(lineage: Lineage, certbot: Certbot) -> list[str]:
    """Return shell commands that switch a certificate's authenticator to FreeNS and renew it."""
    options = _switch_to_freens_options(certbot, lineage.option("dns_freens_credentials"))
    commands = [renew_command(lineage.directory, lineage.path.stem, *options)]
    if lineage.authenticator not in BUILT_IN and certbot.has_plugin(lineage.authenticator) is False:
        # Older certbot versions fail if the file has options for a plugin that is not installed.
        prefix = re.sub(r"\W", "_", lineage.authenticator)
        commands.insert(0, shlex.join(["sed", "-i", f"/^{prefix}_/d", str(lineage.path)]))
    return commands


def production_commands(lineage: Lineage) -> list[str]:
    """Return a list with one shell command, which gets a production Let's Encrypt certificate."""
    return [_renew_from(lineage, LETS_ENCRYPT_SERVER)]


def new_account_commands(lineage: Lineage) -> Iterator[str]:
    """Yield shell commands that replace a missing or damaged ACME account, and then renew."""
    if lineage.server != lineage.stored_server:  # The real problem may be the CA in cli.ini.
        return
    for account_directory in account_directories(lineage):
        # Move the account out of the CA's directory, so that certbot does not load it again.
        yield shlex.join(
            [
                "mv",
                str(account_directory),
                f"{account_directory.parent}-damaged-{account_directory.name}",
            ]
        )
    yield shlex.join(["sed", "-i", "/^account *=/d", str(lineage.path)])
    yield _renew_from(lineage, lineage.server)


def _renew_from(lineage: Lineage, server: str) -> str:
    # These options let certbot register an account if the host has none at this CA yet.
    options = ["--server", server, "--agree-tos", "--register-unsafely-without-email"]
    return renew_command(lineage.directory, lineage.path.stem, *options, *RENEW_NOW_OPTIONS)


def recreate_renewal_file_commands(layout: Layout, cert: Path, certbot: Certbot) -> list[str]:
    """Return shell commands that recreate a renewal configuration file and renew the certificate.

    `cert` is the path of `live/NAME/cert.pem` or `live/NAME/fullchain.pem`. Return an empty list in
    these cases:

    - The certificate or its private key is unusable.
    - The commands would change the files of another certificate.
    """
    directory, name = layout.directory, cert.parent.name
    path, archive = directory / "renewal" / f"{name}.conf", directory / "archive" / name
    own_files = [path] if os.path.lexists(path) else []
    if layout.renewal_files_of(cert) != own_files or layout.is_archive_of_another_certificate(
        archive, cert
    ):
        return []
    links = {kind: cert.absolute().with_name(f"{kind}.pem") for kind in KINDS}
    if not is_valid_key_pair(links["fullchain"], links["privkey"]):
        return []

    commands = []
    if own_files:  # Keep the damaged file, because it may only have a typo.
        commands.append(disable_renewal_file_command(path))
    elif not path.parent.exists():
        commands.append(shlex.join(["mkdir", str(path.parent)]))
    if not all(is_symlink_into(link, archive) for link in links.values()):
        commands += recreate_symlinks_commands(links, archive)
    is_ecdsa = read_any_certificate(links["fullchain"]).key_type.startswith("ec")
    lines = [f"{kind} = {link}" for kind, link in links.items()]
    lines += ["[renewalparams]", "authenticator = manual"]
    lines.append(f"key_type = {'ecdsa' if is_ecdsa else 'rsa'}")
    writing = shlex.join(["printf", "%s\\n", *lines])
    commands.append(f"{writing} >{shlex.quote(str(path))}")
    commands.append(renew_command(directory, name, *_switch_to_freens_options(certbot)))
    return commands


def recreate_symlinks_commands(links: Mapping[str, Path], archive: Path) -> list[str]:
    """Return shell commands that repair a certificate's files in `live/`.

    certbot expects these files to be symlinks into the directory `archive`. Use this function if
    they are regular files, or symlinks that point somewhere else.

    The commands copy each file into `archive` with the next version number, and replace the
    original with a symlink. For example, `live/site/cert.pem` becomes a symlink to
    `archive/site/cert2.pem`.

    `links` maps each kind of file, such as "privkey", to its path in `live/`.
    """
    numbers = [re.sub(r"\D", "", path.name) for path in archive.glob("*.pem")]
    version = 1 + max(map(int, filter(None, numbers)), default=0)
    commands = [shlex.join(["mkdir", "-p", str(archive)])]
    for kind, link in links.items():
        # A copied certificate often has only fullchain.pem and the key. The full chain can replace
        # the missing files until the next renewal.
        source = link if link.exists() else links["fullchain"]
        copy = archive / f"{kind}{version}.pem"
        target = os.path.relpath(real_path(copy), real_path(link.parent))
        copying = shlex.join(["cp", "-pL", str(source), str(copy)])
        commands.append(f"{copying} && {shlex.join(['ln', '-sf', target, str(link)])}")
    return commands


def disable_renewal_file_command(renewal_file: Path) -> str:
    return shlex.join(["mv", str(renewal_file), f"{renewal_file}.unused"])


def delete_command(layout: Layout, cert: Path, archive: Path) -> str:
    """Return an `rm` command that deletes a certificate's files from certbot's directory.

    The result uses `rm` because certbot's own command, `certbot delete`, has two problems:

    - `certbot delete` fails if the renewal configuration file is damaged.
    - `certbot delete` removes `archive/NAME/` even if another certificate uses the files there.
    """
    return shlex.join(["rm", "-r", *map(str, layout.deletable_paths(cert, archive))])


def _switch_to_freens_options(certbot: Certbot, credentials: str = "") -> list[str]:
    """Return the options for `certbot renew` that switch a certificate to FreeNS.

    Normally, the options select the dns-freens plugin, as described in docs/moving-in.md. If
    certbot cannot load that plugin, the options select certbot's manual authenticator, with
    `freens-acme certbot-hook` as the auth hook and the cleanup hook.
    """
    options = ["--authenticator", PLUGIN]
    if certbot.has_plugin(PLUGIN) is False:
        hook = [os.path.realpath(sys.argv[0]), "certbot-hook"]
        if credentials:
            hook += ["--credentials", credentials]
        options = ["--authenticator", "manual"]
        for stage in ("auth", "cleanup"):
            options += [f"--manual-{stage}-hook", shlex.join([*hook, stage])]
    return [*options, "--preferred-challenges", "dns", *RENEW_NOW_OPTIONS]
