"""`lego.conf`, which is in shell syntax, and the certificate that it describes."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from pathlib import Path

from ..freens.credentials import read_secret_file
from ..freens.diagnosis.findings import failure, warning
from ..freens.errors import FreensError
from ..freens.names import parse_domain, show
from .certificate import read_certificate
from .job import Job

USUAL_FILE = Path("/etc/freens/lego.conf")
READ_SECONDS = 30
# These would move the certificate, or its account, from where the settings say that it is.
RESERVED_FLAGS = r"--?(d|domains|csr|filename|cert\.name|path|s|server|m|email|dns)(=.*)?"


class LegoConf:
    def __init__(self, path: Path) -> None:
        self.environ = _evaluate(path)
        for name in ("EMAIL", "DOMAINS"):
            if not self.environ.get(name, "").strip(", "):
                raise FreensError(f"{path} does not set {name}.", f'Add a line {name}="...".')
        typed = self.environ["DOMAINS"].replace(",", " ").split()
        try:
            # lego names its files as the first name is typed, and lego 5 compares only A-labels.
            spelled = {parse_domain(name): name.rstrip(".") for name in typed}
            self.flags = shlex.split(self.environ.get("LEGO_FLAGS", ""))
        except FreensError as error:
            raise FreensError(f"{path}, DOMAINS: {error}") from None
        except ValueError:
            raise FreensError(f"{path}: LEGO_FLAGS has an unclosed quote.") from None
        self.names = tuple(spelled)
        self.domains = [text if text.isascii() else show(name) for name, text in spelled.items()]
        for flag in self.flags:
            if re.fullmatch(RESERVED_FLAGS, flag):
                problem = f"{path}: LEGO_FLAGS may not hold {flag.partition('=')[0]}."
                raise FreensError(problem, "Use EMAIL, DOMAINS, LEGO_PATH and LEGO_SERVER.")
        self.email = self.environ["EMAIL"]
        self.server = self.environ.get("LEGO_SERVER", "")
        self.directory = Path(self.environ.get("LEGO_PATH") or "/var/lib/lego")
        file_name = f"{self.domains[0].replace('*', '_')}.crt"
        self.certificate_path = self.directory / "certificates" / file_name


def lego_job(path: Path) -> Job:
    command = shlex.join(["lego-renew", str(path)])
    job = Job("lego", path.name, str(path), command)
    try:
        conf = LegoConf(path)
    except FreensError as error:
        job.findings.append(failure("renewal", str(error)))
        return job
    job.name, job.names, job.server = conf.domains[0], conf.names, conf.server
    job.environ = {k: v for k, v in conf.environ.items() if os.environ.get(k) != v}
    try:
        job.certificate = read_certificate(conf.certificate_path)
    except FreensError as error:
        job.findings.append(failure("renewal", str(error), f"Run `{command}`."))
        return job
    if set(job.certificate.names) != set(conf.names):
        problem = "The certificate's names differ from DOMAINS."
        job.findings.append(warning("renewal", problem, f"Run `{command}`."))
    return job


def _evaluate(path: Path) -> dict[str, str]:
    """Let the shell read it, on standard input, since it may hold a key."""
    lines = read_secret_file(str(path), str(path)).text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        shell = subprocess.run(
            ["/bin/sh", "-eufac", 'eval "$(cat)" >&2; exec env -0', "sh", path],
            input=lines.encode(),
            capture_output=True,
            timeout=READ_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise FreensError(f"The shell did not finish {path} in {READ_SECONDS} s.") from None
    if shell.returncode:
        # The shell's own message quotes the line. Lines that are no assignment are the suspects.
        fine = r"""\s*((export\s+)?\w+=("[^"]*"|'[^']*'|[^\s"'])*\s*)?(#.*)?"""
        odd = [n for n, line in enumerate(lines.split("\n"), 1) if not re.fullmatch(fine, line)]
        raise FreensError(
            f"The shell cannot read {path}{f', perhaps at line {odd[0]}' if odd else ''}.",
            'Write NAME="value", with the quotes, with no space around the =, and with no '
            "variable that is unset.",
        )
    pairs = (entry.partition("=") for entry in os.fsdecode(shell.stdout).split("\0") if entry)
    return {name: value for name, _, value in pairs}
