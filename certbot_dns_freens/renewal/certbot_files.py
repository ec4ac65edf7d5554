"""The certificates in certbot's renewal files that use our plugin or our hook."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import configobj  # certbot's own reader, which comes with it

from ..freens.credentials import read_secret_file
from ..freens.diagnosis.findings import failure, warning
from ..freens.errors import FreensError
from .certificate import DAY, read_certificate
from .job import Job

USUAL_DIRECTORY = Path("/etc/letsencrypt")
UNITS = {"hour": DAY / 24, "day": DAY, "week": 7 * DAY, "month": 30 * DAY, "year": 365 * DAY}


def certbot_jobs(directory: Path) -> Iterator[Job]:
    try:
        names = sorted(os.listdir(directory / "renewal"))
    except OSError as error:
        problem = f"Cannot read {directory / 'renewal'}: {error.strerror}."
        finding = failure("renewal", problem, "Check the path, and run this as certbot's user.")
        yield Job("certbot", directory.name, str(directory), findings=[finding])
        return
    for path in (directory / "renewal" / name for name in names if name.endswith(".conf")):
        words = ["certbot", "renew", "--cert-name", path.stem]
        words += ["--config-dir", str(directory)] * (directory != USUAL_DIRECTORY)
        job = Job("certbot", path.stem, str(path), shlex.join(words))
        try:
            if not _fill(job, path):
                continue
        except FreensError as error:
            remedy = "certbot cannot renew it like this. Restore the file, or issue it again."
            job.findings.append(failure("renewal", error.diagnosis.problem, remedy))
        yield job


def _fill(job: Job, path: Path) -> bool:
    """Returns whether the certificate renews through us."""
    try:
        lines = read_secret_file(str(path), str(path)).text.splitlines()
        stored = configobj.ConfigObj(lines, interpolation=False, raise_errors=True)
        options = stored["renewalparams"]
        authenticator = str(options["authenticator"])
        hook = shlex.split(_text(options, "manual_auth_hook")) if authenticator == "manual" else []
    except configobj.ConfigObjError as error:  # its message quotes the line, which may hold a key
        raise FreensError(f"{path}, line {error.line_number}, is damaged.") from None
    except (KeyError, TypeError, ValueError):
        raise FreensError(f"{path} is damaged: it names no usable authenticator.") from None
    if authenticator.endswith("dns-freens"):  # old certbots put the package's name first
        job.credentials = _text(options, "dns_freens_credentials") or None
    elif "certbot-hook" in hook:
        _read_hook(job, hook)
    else:
        return False
    job.server = _text(options, "server")
    if _text(options, "autorenew") == "False":
        job.findings.append(warning("renewal", "autorenew is off.", f"Remove that line of {path}."))
    usual = path.parents[1] / "live" / path.stem / "cert.pem"
    certificate = read_certificate(Path(_text(stored, "cert") or usual))
    notice = re.fullmatch(rf"(\d+) *({'|'.join(UNITS)})?s?", _text(stored, "renew_before_expiry"))
    seconds = int(notice[1]) * UNITS[notice[2] or "day"] if notice else None
    job.certificate, job.names = replace(certificate, notice=seconds), certificate.names
    return True


def _read_hook(job: Job, words: list[str]) -> None:
    job.environ = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word))
    for word, following in zip(words, [*words[1:], ""]):
        flag, equals, value = word.partition("=")
        if flag.startswith("--c") and "--credentials".startswith(flag):
            job.credentials = value if equals else following


def _text(section: Any, name: str) -> str:
    value = section.get(name, "")
    return "" if value == "None" else ",".join(value) if isinstance(value, list) else str(value)
