"""`lego.conf`, which is in shell syntax, and the files that it describes."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..freens.credentials import read_secret_file
from ..freens.errors import FreensError
from ..freens.names import parse_domain, show
from .certificate import DAY, Certificate, read_certificate

USUAL_FILE = Path("/etc/freens/lego.conf")
LETS_ENCRYPT_SERVER = "https://acme-v02.api.letsencrypt.org/directory"
READ_SECONDS = 30
MAX_WRAPPER_BYTES = 64 * 1024
# These would move the certificate, or its account, from where the settings say that it is.
RESERVED_FLAGS = r"--?(d|c|domains|csr|filename|cert\.name|path|s|server|m|email|dns)(=.*)?"
WRAPPERS_SERVER = r"""^[^#\n]*(?:\s-s|-server|LEGO_SERVER)[=\s]+["']?(https://[^\s"'$]+)["'\s]"""


class LegoConf:
    def __init__(self, path: Path) -> None:
        self.environ = _evaluate(path)
        for name in ("EMAIL", "DOMAINS"):
            if not self.environ.get(name, "").strip(", "):
                raise FreensError(f"{path} does not set {name}.", f'Add a line {name}="...".')
        typed = self.environ["DOMAINS"].replace(",", " ").split()
        try:
            self.names = tuple(dict.fromkeys(map(parse_domain, typed)))
            self.flags = shlex.split(self.environ.get("LEGO_FLAGS", ""))
        except FreensError as error:
            raise FreensError(f"{path}, DOMAINS: {error}") from None
        except ValueError:
            raise FreensError(f"{path}: LEGO_FLAGS has an unclosed quote.") from None
        for flag in self.flags:
            if re.fullmatch(RESERVED_FLAGS, flag):
                problem = f"{path}: LEGO_FLAGS may not hold {flag.partition('=')[0]}."
                raise FreensError(problem, "Use EMAIL, DOMAINS, LEGO_PATH and LEGO_SERVER.")
        self.domains = list(map(show, self.names))
        self.email = self.environ["EMAIL"]
        self.lego = self.environ.get("LEGO") or "lego"
        self.server = self.environ.get("LEGO_SERVER", "")
        self.reload_hook = self.environ.get("RELOAD_HOOK", "").strip()
        self.directory = Path(self.environ.get("LEGO_PATH") or "/var/lib/lego")
        self.stem = self.domains[0].replace("*", "_")
        # Old versions of lego take capitals, and name their files as the first name is typed.
        self.typed_stem = self.stem
        if typed[0].isascii():
            self.typed_stem = typed[0].rstrip(".").replace("*", "_")

    @property
    def ca(self) -> str:
        """The CA's directory, or an empty string if a wrapper around lego hides it."""
        if self.server:
            return self.server
        script = self._wrapper()
        if not script:
            return LETS_ENCRYPT_SERVER
        named = re.search(WRAPPERS_SERVER, script, re.MULTILINE)
        return named[1] if named else ""

    @property
    def script(self) -> str:
        """The path of `lego-freens`."""
        if named := self.environ.get("EXEC_PATH"):
            return named
        ours = Path(sys.argv[0]).resolve()
        if ours.name in ("lego-renew", "freens-acme"):
            return str(ours.with_name("lego-freens"))
        return str(ours)

    def file(self, extension: str, stem: str = "") -> Path:
        return self.directory / "certificates" / f"{stem or self.stem}{extension}"

    def stored_stem(self) -> str:
        """The spelling that the files have now, which an earlier run may have given capitals."""
        stems = [self.typed_stem, self.stem]
        with suppress(OSError):
            for path in sorted(self.file(".crt").parent.iterdir()):
                if path.name.lower() == f"{self.stem}.crt":
                    stems.append(path.stem)
        for stem in stems:
            path = self.file(".crt", stem)
            if os.path.isfile(path) and not os.path.islink(path):
                return stem
        return self.stem

    def certificate(self) -> Certificate:
        certificate = read_certificate(self.file(".crt", self.stored_stem()))
        days = self.flag_value("--days", "--renew-days")
        if days.isdecimal():
            return replace(certificate, window=int(days) * DAY)
        return certificate

    def flag_value(self, *names: str) -> str:
        for word, following in zip(self.flags, [*self.flags[1:], ""]):
            flag, equals, value = word.partition("=")
            if flag in names:
                return value if equals else following
        return ""

    def _wrapper(self) -> str:
        program = shutil.which(self.lego, path=self.environ.get("PATH"))
        with suppress(OSError), open(program or self.lego, errors="replace") as file:
            if file.read(2) == "#!":
                return file.read(MAX_WRAPPER_BYTES)
        return ""


def _evaluate(path: Path) -> dict[str, str]:
    """Let the shell read it, on standard input, since it may hold a key."""
    text = read_secret_file(str(path), str(path)).text
    try:
        shell = subprocess.run(
            ["/bin/sh", "-eufac", 'eval "$(cat)" >&2; exec env -0', "sh", path],
            input=text.encode(),
            capture_output=True,
            timeout=READ_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise FreensError(f"The shell did not finish {path} in {READ_SECONDS} s.") from None
    if shell.returncode:
        raise FreensError(
            f"The shell cannot read {path}{_suspect(text)}.",
            'Write NAME="value", with the quotes, with no space around the =, and with no '
            "variable that is unset.",
        )
    pairs = (entry.partition("=") for entry in os.fsdecode(shell.stdout).split("\0") if entry)
    return {name: value for name, _, value in pairs}


def _suspect(text: str) -> str:
    """The first line that is no assignment. The shell's own message would quote it."""
    assignment = r"""\s*((export\s+)?\w+=("[^"]*"|'[^']*'|[^\s"'])*\s*)?(#.*)?"""
    for number, line in enumerate(text.split("\n"), start=1):
        if not re.fullmatch(assignment, line):
            return f", perhaps at line {number}"
    return ""
