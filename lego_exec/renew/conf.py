"""`lego.conf`, which is in shell syntax."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from certbot_dns_freens.certificate import LETS_ENCRYPT_SERVER
from certbot_dns_freens.files import content_of, real_path
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.names import parse_domain, show
from certbot_dns_freens.freens.settings import SAVE_AS_UTF8, exposure, read_file
from certbot_dns_freens.freens.threads import memoized

from .flags import read_flags

DEFAULT_CONFIG_FILE = Path("/etc/freens/lego.conf")
DEFAULT_LEGO_PATH = Path("/var/lib/lego")
CONFIG_FILE_PATTERN = "lego*.conf"
READ_SECONDS = 30
DEFAULT_PFX_PASSWORD = "changeit"  # lego's
SHAPING_FLAGS = ("--preferred-chain", "--profile")
SHAPING_SWITCHES = ("--no-bundle", "--must-staple")
OFF = ("false", "f", "0")  # as Go reads a switch
SHELL_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\$\([^)]*\)|\$\{[^}]*\}|`[^`]*`|\\.|[^\s"';&|])*"""
ASSIGNMENTS = rf"^[ \t]*(?:(?:export[ \t]+)?\w+={SHELL_WORD}[ \t;]*|\w+[ \t]+(?==))+([^\n]*)"
SYNTAX = 'Write each setting as NAME="value", with the quotes and with no spaces around the = sign.'


class LegoConf:
    """The settings of one certificate, as the shell reads them from one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = str(real_path(path))
        self.force_command = shlex.join(["lego-renew", "--force", str(path)])
        text = read_file(path)
        self.environ = evaluate(text, path)
        holds_key = re.search(r"\bFREENS_API_KEY=[\"']?[^\s\"'$]", text)
        self.exposure = exposure(path) if holds_key else None
        for name in ("EMAIL", "DOMAINS"):
            if not self.environ.get(name, "").strip(", "):
                problem = f"The config file {path} does not set {name}, which is required."
                example = "you@example.com" if name == "EMAIL" else "example.com www.example.com"
                raise FreensError(problem, f'Add a line such as {name}="{example}".')
        typed = self.environ["DOMAINS"].replace(",", " ").split()
        try:
            self.names = tuple(dict.fromkeys(map(parse_domain, typed)))
        except FreensError as error:
            raise FreensError(f"DOMAINS in {path} is invalid: {error}") from None
        try:
            self.flags = read_flags(self.environ)
        except FreensError as error:
            raise FreensError(f"{path}: {error}") from None
        self.domains = list(map(show, self.names))
        self.email = self.environ["EMAIL"]
        self.lego = self._path_in("LEGO") or "lego"
        self.program = shutil.which(self.lego, path=self.environ.get("PATH")) or self.lego
        self.is_wrapped = content_of(Path(self.program), 2) == b"#!"
        self.script = self._path_in("EXEC_PATH") or _our_script()  # lego-freens
        self.has_our_script = real_path(self.script) == real_path(_our_script())
        self.server = self.environ.get("LEGO_SERVER", "")
        self.ca = self.server  # its directory, or empty if a wrapper around lego may hide it
        if self.server == "letsencrypt" or not (self.server or self.is_wrapped):
            self.ca = LETS_ENCRYPT_SERVER
        self.reload_hook = self.environ.get("RELOAD_HOOK", "").strip()
        self.directory = self._find_directory()
        self.folder = real_path(self.directory / "certificates")  # to tell who shares it
        self.stem = stem_of(self.domains[0])
        # Old versions of lego take capitals, and name their files as the first name is typed.
        self.typed_stem = stem_of(typed[0].rstrip(".")) if typed[0].isascii() else self.stem

    @property
    def shaping(self) -> list[str]:
        """Return the flags that shape the certificate, in the form in which they are recorded."""
        values = {name: self.flag_value(name) for name in SHAPING_FLAGS}
        words = [f"{name}={value}" for name, value in values.items() if value]
        return words + [name for name in SHAPING_SWITCHES if self.switch(name)]

    @property
    def pfx_password(self) -> str:
        given = self.flag_value("--pfx.pass")
        return DEFAULT_PFX_PASSWORD if given is None else given  # an empty one is a password too

    @property
    def extra_formats(self) -> dict[str, str]:
        """Return the side files that are asked for, each with a hash of its settings."""
        digests = {"pem": "", "pfx": pfx_digest(self.pfx_password, self.flag_value("--pfx.format"))}
        return {name: digest for name, digest in digests.items() if self.switch(f"--{name}")}

    def flag_value(self, name: str) -> str | None:
        """Return a flag's value, or None if it is not given. As with lego, the last one counts."""
        values = [flag.value or "" for flag in self.flags if flag.name == name]
        return values[-1] if values else None

    def switch(self, name: str) -> bool | None:
        """Return whether a flag that takes no value is on, or None if it is not given."""
        value = self.flag_value(name)
        return None if value is None else value.lower() not in OFF

    def file(self, stem: str, extension: str) -> Path:
        return self.directory / "certificates" / f"{stem}{extension}"

    def _find_directory(self) -> Path:
        """Return LEGO_PATH. A relative one would be one folder by hand, and another by schedule."""
        directory = Path(self._path_in("LEGO_PATH") or DEFAULT_LEGO_PATH)
        if directory.is_absolute():
            return directory
        starts = [Path(os.path.expanduser("~")), self.path.parent, Path()]
        meant = dict.fromkeys(os.path.abspath(start / directory) for start in starts)
        in_use = [each for each in meant if os.path.isdir(f"{each}/certificates")]
        choices = in_use or [os.path.abspath(directory)]
        lines = [f"LEGO_PATH={shlex.quote(each)}" for each in choices]
        raise FreensError(
            f"LEGO_PATH in {self.path} is a relative path, so the timer or cron job could use a "
            "different directory than you do.",
            "Set it to the absolute path of the directory that your server reads certificates "
            f"from: {' or '.join(lines)}",
        )

    def _path_in(self, variable: str) -> str:
        return os.path.expanduser(self.environ.get(variable, ""))  # the shell leaves a quoted ~


def default_config_files() -> list[Path]:
    """Return the files that need not be named, less the sample until it is filled in."""
    return [
        path
        for path in sorted(DEFAULT_CONFIG_FILE.parent.glob(CONFIG_FILE_PATTERN))
        if not is_blank(path)
    ]


def is_blank(path: Path) -> bool:
    """Tell whether the sample's DOMAINS="" still stands. Any other empty value is a mistake."""
    with suppress(FreensError):
        text = read_file(path)
        return 'DOMAINS=""' in text and evaluate(text, path).get("DOMAINS") == ""
    return False


def pfx_digest(password: str, pfx_format: str | None) -> str:
    """Return the hash under which the issuance record stores a .pfx file's password and format."""
    return hashlib.sha256(repr([password, pfx_format]).encode()).hexdigest()


def stem_of(domain: str) -> str:
    """Return the name that lego gives a certificate's files."""
    return domain.replace("*", "_")


def _our_script() -> str:
    """Return the path of the `lego-freens` that came with this program."""
    ours = Path(sys.argv[0]).resolve()
    if ours.name in ("lego-renew", "freens-acme"):
        return str(ours.with_name("lego-freens"))
    if ours.name == "__main__.py":  # python -m lego_exec
        folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        return shutil.which("lego-freens", path=folders) or "lego-freens"
    return str(ours)


@memoized  # it starts a shell, which may run the owner's commands
def evaluate(text: str, path: Path) -> dict[str, str]:
    """Return the environment that the file sets up. No message quotes it: it may hold a key."""
    # The shell would run what follows an assignment as a command.
    for found in re.finditer(ASSIGNMENTS, text, re.MULTILINE | re.DOTALL):
        if found[1] and not found[1].startswith("#"):
            line = text.count("\n", 0, found.start()) + 1
            problem = f"{path}, line {line}: this line is not a valid variable assignment."
            raise FreensError(problem, SYNTAX)
    try:
        shell = subprocess.run(
            ["/bin/sh", "-eufac", 'eval "$(cat)" >&2; exec env -0', "sh", path],
            input=text.encode(),
            capture_output=True,
            timeout=READ_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise FreensError(
            f"The shell did not finish reading the config file {path} in {READ_SECONDS} seconds.",
            "Check whether a command in the file hangs.",
        ) from None
    if shell.returncode:
        problem = (
            f"The shell cannot read the config file {path}. The file has a syntax error, uses a "
            "variable that is not set, or runs a command that fails."
        )
        raise FreensError(problem, f"{SYNTAX} {SAVE_AS_UTF8}")
    pairs = (entry.partition("=") for entry in os.fsdecode(shell.stdout).split("\0") if entry)
    return {name: value for name, _, value in pairs}
