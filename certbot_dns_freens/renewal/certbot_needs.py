"""What certbot needs from its folder in order to renew a certificate, and to deploy it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from ..certificate import Certificate, check_key, read_any_certificate
from ..freens.credentials import RawValue
from ..freens.diagnosis.findings import Finding, failure, warning
from ..freens.errors import FreensError
from ..freens.settings import parse_setting
from . import certbot_rules
from .lineage import USUAL_DIRECTORY, Lineage, as_text
from .programs import ASSIGNMENT, is_program, missing_program

KINDS = ("cert", "privkey", "chain", "fullchain")
HOOKS = {"renew_hook": "deploy", "deploy_hook": "deploy", "pre_hook": "pre", "post_hook": "post"}
RESTORE = "Restore the folder with its links, or remove the certificate and issue it again."


def check_files(lineage: Lineage, certificate: Certificate) -> None:
    archive = _archive(lineage)
    for kind in KINDS:
        link = lineage.file(kind)
        if not lineage.setting(kind):
            raise FreensError(f"{lineage.path} has no line for {kind}.", RESTORE)
        try:
            link.stat()
        except OSError as error:
            raise FreensError(f"Cannot read {link}: {error.strerror}.", RESTORE) from None
        if not link.is_symlink():
            raise FreensError(f"{link} is a plain file, where certbot needs a link.", RESTORE)
        target = link.parent / os.readlink(link)
        is_numbered = re.fullmatch(rf"{kind}[0-9]+\.pem", target.name)
        if not is_numbered or target.parent.resolve() != archive.resolve():
            problem = f"{link} does not lead to a numbered {kind} file in {archive}."
            raise FreensError(problem, RESTORE)
    if not set.intersection(*(set(_versions(archive, kind)) for kind in KINDS)):
        raise FreensError(f"{archive} has no whole set of four files.", RESTORE)
    try:
        check_key(lineage.file("fullchain"), lineage.file("privkey"))
        read_any_certificate(lineage.file("chain"))
        if read_any_certificate(lineage.file("fullchain")).serial != certificate.serial:
            raise FreensError(f"{lineage.file('fullchain')} holds another certificate.")
    except FreensError as error:
        raise FreensError(error.diagnosis.problem, RESTORE) from None
    if lineage.is_on("reuse_key") and not lineage.is_on("new_key"):
        _check_reused_key(lineage)


def former_serials(lineage: Lineage) -> list[str]:
    serials = []
    for path in _versions(_archive(lineage), "cert").values():
        with suppress(FreensError):
            serials.append(read_any_certificate(path).serial)
    return serials


def check_options(lineage: Lineage) -> None:
    stored = {name: text for name, text in lineage.stored.items() if name not in lineage.overrides}
    if name := certbot_rules.unusable_option(stored):
        raise FreensError(f"certbot cannot read {name} in {lineage.path}.", "Correct that line.")
    if seconds := lineage.option("dns_freens_propagation_seconds"):
        where = f"The propagation seconds in {lineage.source('dns_freens_propagation_seconds')}"
        parse_setting("propagation_timeout", RawValue(seconds, where))
    if lineage.is_on("dry_run"):
        problem = f"{lineage.source('dry_run')} sets dry-run, so certbot saves no certificate."
        raise FreensError(problem, "Remove that line.")


def check_challenge(lineage: Lineage, certificate: Certificate) -> None:
    names = certbot_rules.challenge_types(lineage.option("pref_challs").replace(",", " ").split())
    is_hook = lineage.authenticator == "manual"
    # The hook can be given either kind, and only a wildcard leaves the CA no choice.
    needs_first_place = is_hook and not all(name.is_wild() for name in certificate.names)
    usable = names[:1] if needs_first_place else names or ["dns-01"]
    if "dns-01" not in usable:
        problem = f"{lineage.source('pref_challs')} does not make certbot choose dns-01."
        raise FreensError(problem, "Set the preferred challenges to dns-01.")


def check_hook_programs(lineage: Lineage) -> None:
    """certbot refuses to start a manual hook unless its very first word is a program."""
    for name in ("manual_auth_hook", "manual_cleanup_hook"):
        line = lineage.option(name)
        words = hook_words(line)
        programs = [word for word in words if word.endswith("freens-acme")]
        if words and not (lineage.is_on("disable_hook_validation") and ASSIGNMENT.match(line)):
            programs.append(line.split()[0])
        for program in programs:
            if not is_program(program):
                problem = f"{name} in {lineage.source(name)} runs {_shown(program)}, "
                raise FreensError(f"{problem}which is no program.", "Correct that line.")


def judge_installer(lineage: Lineage) -> Iterator[Finding]:
    name = lineage.option("installer").rpartition(":")[2]
    if name and name not in certbot_rules.plugins():
        problem = (
            f"Its installer, {name}, is not installed, so certbot will not reload the service."
        )
        remedy = f"Install that plugin beside certbot, or correct {lineage.source('installer')}."
        yield warning("hook", problem, remedy)


def account_url(lineage: Lineage) -> str:
    """Empty if certbot will register a new account."""
    directory = lineage.directory
    if directory == USUAL_DIRECTORY:  # another one has to be named to certbot, and then counts
        directory = Path(lineage.option("config_dir") or directory)
    folders = certbot_rules.account_folders(directory, lineage.server)
    wanted = lineage.option("account")
    remedy = f"Restore {directory / 'accounts'}, or issue the certificate again."
    for folder in folders:
        try:
            found = [path for path in folder.iterdir() if path.name == wanted or not wanted]
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise FreensError(f"Cannot read {folder}: {error.strerror}.", remedy) from None
        if len(found) > 1:
            problem = f"{folder} holds several accounts, and {lineage.path} names none."
            raise FreensError(problem, "Add a line `account = ID` to its renewalparams.")
        try:
            if found:
                return certbot_rules.account_url(found[0])
        except FreensError as error:
            raise FreensError(error.diagnosis.problem, remedy) from None
    if not wanted and lineage.is_on("agree_tos"):
        return ""
    raise FreensError(f"{folders[0]} does not hold this certificate's account.", remedy)


def judge_server(lineage: Lineage) -> Iterator[Finding]:
    stored = as_text(lineage.stored.get("server")) or certbot_rules.DEFAULT_SERVER
    if lineage.server == stored:
        return
    problem = f"{lineage.source('server')} changes the CA from {stored} to {lineage.server}."
    to_staging = "staging" in lineage.server and "staging" not in stored
    if to_staging and not lineage.is_on("break_my_certs"):
        yield failure("renewal", f"{problem} certbot refuses that.", "Remove that line.")
    else:
        yield warning("renewal", problem, "Remove that line, or issue the certificate again.")


def judge_hooks(lineage: Lineage) -> Iterator[Finding]:
    for name, kind in HOOKS.items():
        if program := missing_program(lineage.option(name)):
            problem = f"Its {kind} hook runs {program}, which is no program."
            yield warning("hook", problem, f"Restore it, or correct {lineage.source(name)}.")


def hook_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise FreensError("A manual hook has an unclosed quote.", "Correct it.") from None


def _shown(word: str) -> str:
    return word.partition("=")[0]  # what is assigned may be the key


def _archive(lineage: Lineage) -> Path:
    usual = lineage.directory / "archive" / lineage.path.stem
    return Path(as_text(lineage.setting("archive_dir")) or usual)


def _versions(archive: Path, kind: str) -> dict[str, Path]:
    return {path.stem.removeprefix(kind): path for path in archive.glob(f"{kind}[0-9]*.pem")}


def _check_reused_key(lineage: Lineage) -> None:
    key = load_pem_private_key(lineage.file("privkey").read_bytes(), password=None)
    actual = {}
    if isinstance(key, rsa.RSAPrivateKey):
        actual = {"key_type": "rsa", "rsa_key_size": str(key.key_size)}
    elif isinstance(key, ec.EllipticCurvePrivateKey):
        actual = {"key_type": "ecdsa", "elliptic_curve": key.curve.name}
    defaults = {"key_type": "rsa", "rsa_key_size": "2048", "elliptic_curve": "secp256r1"}
    for name, value in actual.items():
        if (lineage.option(name) or defaults[name]).lower() != value:
            problem = f"The key is to be reused, but {lineage.source(name)} has another {name}."
            raise FreensError(problem, f"Set it to {value}, or renew once with --new-key.")
