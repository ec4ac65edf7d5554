"""What certbot needs in order to renew a certificate, and to deploy it.

None of this imports certbot, so no upgrade of certbot can stop the monitor.
"""

from __future__ import annotations

import functools
import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..certificate import LETS_ENCRYPT_SERVER, Certificate, load_pair, read_any_certificate
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import FreensError
from ..freens.settings import RawValue, parse_setting, read_file
from .lineage import USUAL_DIRECTORY, Lineage, as_text
from .programs import ASSIGNMENT, is_program, missing_program

KINDS = ("cert", "privkey", "chain", "fullchain")
HOOKS = {"renew_hook": "deploy", "deploy_hook": "deploy", "pre_hook": "pre", "post_hook": "post"}
ACCOUNT_FILES = {"private_key.json": "kty", "meta.json": "creation_dt", "regr.json": "uri"}
CERTBOT = [sys.executable, "-c", "import sys, certbot.main; sys.exit(certbot.main.main())"]
CERTBOT_SECONDS = 60


def check_files(lineage: Lineage, certificate: Certificate) -> None:
    """Check the four links, and that they lead to one certificate and its key."""
    for kind in KINDS:
        link = lineage.file(kind)
        if not lineage.setting(kind):
            raise FreensError(f"{lineage.path} has no line for {kind}.")
        if link.exists() and not link.is_symlink():
            raise FreensError(f"{link} is a plain file, where certbot needs a link.")
    load_pair(lineage.file("fullchain"), lineage.file("privkey"))
    read_any_certificate(lineage.file("chain"))
    if read_any_certificate(lineage.file("fullchain")).serial != certificate.serial:
        raise FreensError(f"{lineage.file('fullchain')} holds another certificate.")


def former_serials(lineage: Lineage) -> list[str]:
    serials = []
    for path in lineage.file("cert").resolve().parent.glob("cert[0-9]*.pem"):
        with suppress(FreensError):
            serials.append(read_any_certificate(path).serial)
    return serials


def check_options(lineage: Lineage, certificate: Certificate) -> None:
    if seconds := lineage.option("dns_freens_propagation_seconds"):
        where = f"The propagation seconds in {lineage.source('dns_freens_propagation_seconds')}"
        parse_setting("propagation_timeout", RawValue(seconds, where))
    if lineage.is_on("dry_run"):
        problem = f"{lineage.source('dry_run')} sets dry-run, so certbot saves no certificate."
        raise FreensError(problem, "Remove that line.")
    preferred = lineage.option("pref_challs").replace(",", " ").split()
    # The hook can be given either kind, and only a wildcard leaves the CA no choice.
    is_hook = lineage.authenticator == "manual"
    needs_first_place = is_hook and not all(name.is_wild() for name in certificate.names)
    usable = preferred[:1] if needs_first_place else preferred or ["dns"]
    if {"dns", "dns-01"}.isdisjoint(usable):
        problem = f"{lineage.source('pref_challs')} does not make certbot choose dns-01."
        raise FreensError(problem, "Set the preferred challenges to dns-01.")


def check_cli_files(lineage: Lineage) -> None:
    for path in dict.fromkeys(override.path for override in lineage.overrides.values()):
        if not _accepts_cli_file(path):
            remedy = f"Run `certbot plugins --config {shlex.quote(str(path))}` to see why."
            raise FreensError(f"certbot does not accept {path}.", remedy)


def check_hook_programs(lineage: Lineage) -> None:
    """Check the manual hooks. certbot refuses one unless its very first word is a program."""
    for name in ("manual_auth_hook", "manual_cleanup_hook"):
        line = lineage.option(name)
        words = hook_words(line)
        programs = [word for word in words if word.endswith("freens-acme")]
        if words and not (lineage.is_on("disable_hook_validation") and ASSIGNMENT.match(line)):
            programs.append(line.split()[0])
        for program in programs:
            if not is_program(program):
                shown = program.partition("=")[0]  # what is assigned may be the key
                problem = f"{name} in {lineage.source(name)} runs {shown}, which is no program."
                raise FreensError(problem, "Correct that line.")


def judge_installer(lineage: Lineage) -> Iterator[Finding]:
    name = lineage.option("installer").rpartition(":")[2]
    if name and name not in _plugins():
        problem = (
            f"Its installer, {name}, is not installed, so certbot will not reload the service."
        )
        remedy = f"Install that plugin beside certbot, or correct {lineage.source('installer')}."
        yield warning("hook", problem, remedy)


def account_url(lineage: Lineage) -> str | None:
    """Return the account's URL: empty if certbot will register one, and None if it is unclear."""
    directory = lineage.directory
    if directory == USUAL_DIRECTORY:  # another one has to be named to certbot, and then counts
        directory = Path(lineage.option("config_dir") or directory)
    url = urlsplit(lineage.server)
    wanted = lineage.option("account")
    # certbot also finds an account that was made for the first version of Let's Encrypt's API.
    for host in (url.netloc, url.netloc.replace("acme-v02", "acme-v01")):
        folder = directory / "accounts" / f"{host}{url.path}"
        with suppress(FileNotFoundError, NotADirectoryError):
            found = [path for path in folder.iterdir() if path.name == wanted or not wanted]
            if found:
                return _load_account(found[0]) if len(found) == 1 else None
    if not wanted and lineage.is_on("agree_tos"):
        return ""
    raise FreensError(f"{directory / 'accounts'} does not hold this certificate's account.")


def judge_server(lineage: Lineage) -> Iterator[Finding]:
    stored = as_text(lineage.stored.get("server")) or LETS_ENCRYPT_SERVER
    if lineage.server == stored:
        return
    problem = f"{lineage.source('server')} changes the CA from {stored} to {lineage.server}."
    if "staging" in lineage.server and "staging" not in stored:
        yield failure("renewal", problem, "Remove that line.")
    else:
        yield warning("renewal", problem, "Remove that line, or issue the certificate again.")


def judge_hooks(lineage: Lineage) -> Iterator[Finding]:
    for name, kind in HOOKS.items():
        if program := missing_program(lineage.option(name)):
            problem = f"Its {kind} hook runs {program}, which is no program."
            # certbot does not start with such a hook in cli.ini, but only logs a stored one.
            judge = failure if name in lineage.overrides else warning
            yield judge("hook", problem, f"Restore it, or correct {lineage.source(name)}.")


def hook_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise FreensError("A manual hook has an unclosed quote.", "Correct it.") from None


@functools.cache
def _load_account(folder: Path) -> str:
    values: dict[str, Any] = {}
    for name, field in ACCOUNT_FILES.items():
        path = folder / name
        try:
            values[field] = json.loads(read_file(path))[field]
        except (ValueError, LookupError, TypeError):
            raise FreensError(f"{path} is damaged.") from None
    return str(values["uri"])


@functools.cache
def _accepts_cli_file(path: Path) -> bool:
    """Ask certbot itself, with folders of its own so that it locks and writes nothing of ours."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [f"--{kind}-dir={scratch}" for kind in ("config", "work", "logs")]
            command = [*CERTBOT, "plugins", "--config", os.fspath(path), *folders]
            run = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=CERTBOT_SECONDS
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FreensError(f"Cannot ask certbot about {path}: {error}.") from None
    return run.returncode == 0


@functools.cache
def _plugins() -> set[str]:
    points = [each for found in importlib.metadata.distributions() for each in found.entry_points]
    return {point.name for point in points if point.group == "certbot.plugins"}
