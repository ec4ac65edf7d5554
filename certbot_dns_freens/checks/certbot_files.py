"""The certificates in certbot's folder, each with what its files say of its next renewal.

None of this imports certbot, so no upgrade of certbot can stop the monitor.
"""

from __future__ import annotations

import functools
import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..certificate import (
    DAY,
    LETS_ENCRYPT_SERVER,
    Certificate,
    is_staging_server,
    read_any_certificate,
    read_certificate,
)
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import Diagnosis, FreensError
from ..freens.settings import RawValue, parse_setting, read_file
from ..key_pair import load_pair
from .lineage import USUAL_DIRECTORY, Lineage, Override, as_text, cli_files, read_overrides
from .programs import ASSIGNMENT, is_program, missing_program
from .watched import WatchedCertificate

PLUGIN = "dns-freens"
OLD_WINDOW = 30 * DAY  # before certbot 4
UNIT_SECONDS = {"h": 3600, "d": DAY, "w": 7 * DAY, "mo": 30 * DAY, "y": 365 * DAY, "": DAY}
KINDS = ("cert", "privkey", "chain", "fullchain")
HOOKS = {"renew_hook": "deploy", "deploy_hook": "deploy", "pre_hook": "pre", "post_hook": "post"}
ACCOUNT_FILES = {"private_key.json": "kty", "meta.json": "creation_dt", "regr.json": "uri"}
CERTBOT = [sys.executable, "-c", "import sys, certbot.main; sys.exit(certbot.main.main())"]
CERTBOT_SECONDS = 60


def certbot_certificates(directory: Path) -> list[WatchedCertificate]:
    """Return the certificates of every authenticator, or one entry for a folder that fails."""
    whole_folder = WatchedCertificate("certbot", directory.name, str(directory))
    with whole_folder.checking():
        paths = sorted((directory / "renewal").iterdir())
        overrides = read_overrides(cli_files(directory))
        return [
            _read_lineage(directory, path, overrides) for path in paths if path.match("[!.]*.conf")
        ]
    return [whole_folder]


def _read_lineage(
    directory: Path, path: Path, overrides: dict[str, Override]
) -> WatchedCertificate:
    command = ["certbot", "renew", "--cert-name", path.stem]
    if directory != USUAL_DIRECTORY:
        command += ["--config-dir", str(directory)]
    watched = WatchedCertificate("certbot", path.stem, str(path), shlex.join(command))
    with watched.checking(
        "certbot cannot renew it like this. Restore the file, or issue it again."
    ):
        lineage = Lineage(directory, path, overrides)
        if _is_ours(lineage.authenticator, lineage.option("manual_auth_hook")):
            _fill(watched, lineage)
        else:
            _fill_other(watched, lineage)
        watched.findings += _judge_forced_renewal(lineage)
    return watched


def _is_ours(authenticator: str, hook: str) -> bool:
    return authenticator.endswith(PLUGIN) or (authenticator == "manual" and "certbot-hook" in hook)


def _fill(watched: WatchedCertificate, lineage: Lineage) -> None:
    certificate = read_certificate(lineage.file("cert"))
    watched.certificate = _with_window(watched, certificate, lineage)
    watched.names = certificate.names
    watched.server = lineage.server
    watched.former_serials = lambda: _former_serials(lineage)
    with watched.checking("Restore the folder with its links, or issue the certificate again."):
        _check_files(lineage, certificate)
    with watched.checking("Restore certbot's accounts folder, or issue the certificate again."):
        watched.account = _account_url(lineage)
    with watched.checking():
        _check_options(lineage, certificate)
    with watched.checking():
        if lineage.authenticator == PLUGIN:
            watched.credentials = lineage.option("dns_freens_credentials") or None
            # Only the certbot beside us can load the plugin. A hook's may be another one.
            watched.findings += _judge_installer(lineage)
            _check_cli_files(lineage)
        else:
            _read_hook(watched, _hook_words(lineage.option("manual_auth_hook")))
            _check_hook_programs(lineage)
    watched.findings += _judge_server(lineage)
    watched.findings += _judge_hooks(lineage)
    if lineage.option("autorenew").lower() == "false":
        remedy = f"Remove that line of {lineage.source('autorenew')}."
        watched.findings.append(warning("renewal", "autorenew is off.", remedy))


def _fill_other(watched: WatchedCertificate, lineage: Lineage) -> None:
    """Take the dates of a certificate that does not use FreeNS, and see if it can renew at all."""
    watched.other_authenticator = lineage.authenticator
    with suppress(FreensError):
        watched.certificate = _with_window(
            watched, read_any_certificate(lineage.file("cert")), lineage
        )
    stored = lineage.stored
    if _is_ours(as_text(stored["authenticator"]), as_text(stored.get("manual_auth_hook"))):
        name = "authenticator" if "authenticator" in lineage.overrides else "manual_auth_hook"
        source = lineage.source(name)
        problem = f"{source} makes certbot use {lineage.authenticator} in place of FreeNS."
        watched.findings.append(failure("renewal", problem, "Remove that line."))
    elif lineage.authenticator == "manual" and not lineage.option("manual_auth_hook"):
        problem = "It was issued with --manual and no hook, so certbot cannot renew it."
        remedy = "To move it to FreeNS, run:"
        commands = [_moving_command(lineage)]
        watched.findings.append(
            Finding("warning", "renewal", Diagnosis(problem, remedy, (), commands))
        )


def _moving_command(lineage: Lineage) -> str:
    """Return the command of docs/moving-in.md. `certonly` would drop the key and the hooks."""
    command = ["certbot", "renew", "--cert-name", lineage.path.stem, "--authenticator", PLUGIN]
    command += ["--preferred-challenges", "dns", "--force-renewal", "--no-random-sleep-on-renew"]
    if lineage.directory != USUAL_DIRECTORY:
        command += ["--config-dir", str(lineage.directory)]
    return shlex.join(command)


def _with_window(
    watched: WatchedCertificate, certificate: Certificate, lineage: Lineage
) -> Certificate:
    """Give the certificate the time before expiry at which certbot renews it, if that is fixed."""
    interval = lineage.setting("renew_before_expiry").lower()
    if not interval:
        is_old_certbot = re.match(r"[0-3]\.", lineage.setting("version"))
        return replace(certificate, window=OLD_WINDOW) if is_old_certbot else certificate
    terms = re.findall(r"([0-9]+) *(h|d|w|mo|y|$)", interval)
    custom = replace(certificate, window=sum(int(n) * UNIT_SECONDS[unit] for n, unit in terms))
    setting = f"renew_before_expiry in {lineage.path}"
    if not custom.window:
        problem = f"Cannot tell what {setting} means."
        watched.findings.append(
            warning("renewal", problem, "Write it like `30 days`, or remove it.")
        )
        return certificate
    if custom.is_always_due:
        problem = f"{setting} is about as long as the certificate lasts, or longer."
        remedy = "certbot renews at every run, and will reach the CA's rate limit. Remove it."
        watched.findings.append(warning("renewal", problem, remedy))
    return custom


def _read_hook(watched: WatchedCertificate, words: list[str]) -> None:
    watched.environ = dict(word.split("=", 1) for word in words if ASSIGNMENT.match(word))
    for word, following in zip(words, [*words[1:], ""]):
        flag, equals, value = word.partition("=")
        if flag.startswith("--c") and "--credentials".startswith(flag):
            watched.credentials = value if equals else following


def _check_hook_programs(lineage: Lineage) -> None:
    """Check the manual hooks. certbot refuses one unless its very first word is a program."""
    for name in ("manual_auth_hook", "manual_cleanup_hook"):
        line = lineage.option(name)
        where = f"{name} in {lineage.source(name)}"
        programs = [word for word in _hook_words(line) if word.endswith("freens-acme")]
        if not ASSIGNMENT.match(line):
            programs += line.split()[:1]
        elif not lineage.is_on("disable_hook_validation"):
            raise FreensError(f"{where} does not start with a program.", "Put `env` before it.")
        for program in programs:
            if not is_program(program):
                shown = program.partition("=")[0]  # what is assigned may be the key
                problem = f"{where} runs {shown}, which is no program."
                raise FreensError(problem, "Correct that line.")


def _hook_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise FreensError("A manual hook has an unclosed quote.", "Correct it.") from None


def _check_files(lineage: Lineage, certificate: Certificate) -> None:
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


def _former_serials(lineage: Lineage) -> list[str]:
    serials = []
    for path in lineage.file("cert").resolve().parent.glob("cert[0-9]*.pem"):
        with suppress(FreensError):
            serials.append(read_any_certificate(path).serial)
    return serials


def _check_options(lineage: Lineage, certificate: Certificate) -> None:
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


def _check_cli_files(lineage: Lineage) -> None:
    for path in dict.fromkeys(override.path for override in lineage.overrides.values()):
        if not _accepts_cli_file(path):
            remedy = f"Run `certbot plugins --config {shlex.quote(str(path))}` to see why."
            raise FreensError(f"certbot does not accept {path}.", remedy)


def _judge_installer(lineage: Lineage) -> Iterator[Finding]:
    name = lineage.option("installer").rpartition(":")[2]
    if name and name not in _plugins():
        problem = f"Its installer, {name}, is not installed, so certbot will reload nothing."
        remedy = f"Install that plugin beside certbot, or correct {lineage.source('installer')}."
        yield warning("hook", problem, remedy)


def _account_url(lineage: Lineage) -> str | None:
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


def _judge_server(lineage: Lineage) -> Iterator[Finding]:
    stored = as_text(lineage.stored.get("server")) or LETS_ENCRYPT_SERVER
    if lineage.server == stored:
        return
    problem = f"{lineage.source('server')} changes the CA from {stored} to {lineage.server}."
    if is_staging_server(lineage.server) and not is_staging_server(stored):
        yield failure("renewal", problem, "Remove that line.")
    else:
        yield warning("renewal", problem, "Remove that line, or issue the certificate again.")


def _judge_forced_renewal(lineage: Lineage) -> Iterator[Finding]:
    for name in ("force_renewal", "renew_by_default"):
        if name in lineage.overrides and lineage.is_on(name):
            line = f"The line {name.replace('_', '-')} in {lineage.source(name)}"
            problem = f"{line} makes certbot renew at every run, up to the CA's rate limit."
            yield warning("renewal", problem, "Remove that line.")


def _judge_hooks(lineage: Lineage) -> Iterator[Finding]:
    for name, kind in HOOKS.items():
        if program := missing_program(lineage.option(name)):
            problem = f"Its {kind} hook runs {program}, which is no program."
            # certbot does not start with such a hook in cli.ini, but only logs a stored one.
            judge = failure if name in lineage.overrides else warning
            yield judge("hook", problem, f"Restore it, or correct {lineage.source(name)}.")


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
