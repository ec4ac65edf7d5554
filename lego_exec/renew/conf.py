"""`lego.conf`, which is in shell syntax."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from certbot_dns_freens.certificate import LETS_ENCRYPT_SERVER
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.names import parse_domain, show
from certbot_dns_freens.freens.settings import SAVE_AS_UTF8, exposure, read_file

from .flags import parse_flags
from .pfx import DEFAULT_PASSWORD

USUAL_FILE = Path("/etc/freens/lego.conf")
USUAL_LEGO_PATH = Path("/var/lib/lego")
SCHEDULED = "lego*.conf"
READ_SECONDS = 30
FORMATS = ("pem", "pfx")
SHAPING_FLAGS = ("--preferred-chain", "--profile", "--pfx.format")
SHAPING_SWITCHES = ("--no-bundle", "--must-staple")
OFF = ("false", "f", "0")  # as Go reads a switch
SHELL_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\$\([^)]*\)|\$\{[^}]*\}|`[^`]*`|\\.|[^\s"';&|])*"""
ASSIGNMENTS = rf"^[ \t]*(?:(?:export[ \t]+)?\w+={SHELL_WORD}[ \t;]*|\w+[ \t]+(?==))+([^\n]*)"
SYNTAX = 'Write NAME="value", with the quotes and with no space around the =.'


class LegoConf:
    """The settings of one certificate, as the shell reads them from one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = str(path.resolve())
        self.force_command = shlex.join(["lego-renew", "--force", str(path)])
        text = read_file(path)
        self.environ = _evaluate(text, path)
        holds_key = re.search(r"\bFREENS_API_KEY=[\"']?[^\s\"'$]", text)
        self.exposure = exposure(path) if holds_key else None
        for name in ("EMAIL", "DOMAINS"):
            if not self.environ.get(name, "").strip(", "):
                raise FreensError(f"{path} does not set {name}.", f'Add a line {name}="...".')
        typed = self.environ["DOMAINS"].replace(",", " ").split()
        try:
            self.names = tuple(dict.fromkeys(map(parse_domain, typed)))
        except FreensError as error:
            raise FreensError(f"{path}, DOMAINS: {error}") from None
        try:
            self.flags = parse_flags(self.environ.get("LEGO_FLAGS", ""))
        except FreensError as error:
            raise FreensError(f"{path}: {error}") from None
        self.domains = list(map(show, self.names))
        self.email = self.environ["EMAIL"]
        self.lego = self._path_in("LEGO") or "lego"
        self.server = self.environ.get("LEGO_SERVER", "")
        self.ca = self._find_ca()  # its directory, or empty if a wrapper around lego may hide it
        self.reload_hook = self.environ.get("RELOAD_HOOK", "").strip()
        self.directory = self._find_directory()
        self.stem = stem_of(self.domains[0])
        # Old versions of lego take capitals, and name their files as the first name is typed.
        self.typed_stem = stem_of(typed[0].rstrip(".")) if typed[0].isascii() else self.stem

    @property
    def script(self) -> str:
        """Return the path of `lego-freens`."""
        return self._path_in("EXEC_PATH") or _our_script()

    @property
    def program(self) -> str:
        """Return the path of lego, past any links."""
        return os.path.realpath(shutil.which(self.lego, path=self.environ.get("PATH")) or self.lego)

    @property
    def has_wrapper(self) -> bool:
        """Tell whether lego or our script is run by another, which may give it settings."""
        is_ours = os.path.realpath(self.script) == os.path.realpath(_our_script())
        return _is_script(self.program) or not is_ours

    @property
    def key_type(self) -> str:
        """Return the key type that is asked for, or an empty string."""
        asked = self.flag_value("--key-type") or self.environ.get("LEGO_KEY_TYPE", "")
        return asked.lower()

    @property
    def reuses_key(self) -> bool:
        return bool(self.wants("reuse-key"))

    @property
    def pfx_password(self) -> str:
        given = self.flag_value("--pfx.pass")
        if given is not None:  # an empty one is a password too
            return given
        return self.environ.get("LEGO_PFX_PASSWORD") or DEFAULT_PASSWORD

    @property
    def pfx_format(self) -> str:
        """Return the format that is asked for, or an empty string."""
        return self.flag_value("--pfx.format") or self.environ.get("LEGO_PFX_FORMAT", "")

    @property
    def shaping_hash(self) -> str:
        """Return a hash of the flags that shape the files. It is stored, so its form is fixed."""
        values = [self.flag_value(name) or "" for name in SHAPING_FLAGS]
        values.append(self.pfx_password or DEFAULT_PASSWORD)
        switches = [bool(self.switch(name)) for name in SHAPING_SWITCHES]
        return hashlib.sha256(repr([values, switches]).encode()).hexdigest()

    def flag_value(self, name: str) -> str | None:
        """Return a flag's value, or None if it is not given. As with lego, the last one counts."""
        values = [flag.value or "" for flag in self.flags if flag.name == name]
        return values[-1] if values else None

    def switch(self, name: str) -> bool | None:
        """Return whether a flag that takes no value is on, or None if it is not given."""
        value = self.flag_value(name)
        return None if value is None else value.lower() not in OFF

    def wants(self, name: str) -> bool | None:
        """Return whether a switch or its variable is on, or None if the settings do not say."""
        is_on = self.switch(f"--{name}")
        variable = self.environ.get(f"LEGO_{name.upper().replace('-', '_')}")
        if is_on is None and variable:
            return variable.lower() not in OFF
        return is_on

    def file(self, stem: str, extension: str) -> Path:
        return self.directory / "certificates" / f"{stem}{extension}"

    def _find_ca(self) -> str:
        if self.server:
            return LETS_ENCRYPT_SERVER if self.server == "letsencrypt" else self.server
        return "" if _is_script(self.program) else LETS_ENCRYPT_SERVER

    def _find_directory(self) -> Path:
        """Return LEGO_PATH. A relative one would be one folder by hand, and another by schedule."""
        directory = Path(self._path_in("LEGO_PATH") or USUAL_LEGO_PATH)
        if directory.is_absolute():
            return directory
        starts = [Path(os.path.expanduser("~")), self.path.parent, Path()]
        meant = dict.fromkeys(os.path.abspath(start / directory) for start in starts)
        in_use = [each for each in meant if os.path.isdir(f"{each}/certificates")]
        choices = in_use or [os.path.abspath(directory)]
        lines = [f"LEGO_PATH={shlex.quote(each)}" for each in choices]
        raise FreensError(
            f"{self.path}: LEGO_PATH is relative, so a schedule would use another folder than you.",
            f"Name in full the one that your server reads: {' or '.join(lines)}",
        )

    def _path_in(self, variable: str) -> str:
        return os.path.expanduser(self.environ.get(variable, ""))  # the shell leaves a quoted ~


def usual_files() -> list[Path]:
    """Return the files that need not be named, less the sample until it is filled in."""
    return [path for path in sorted(USUAL_FILE.parent.glob(SCHEDULED)) if not _is_blank(path)]


def usual_folders() -> list[Path]:
    """Return the default LEGO_PATH and that of each usual file, even a blank or a faulty one."""
    folders = [USUAL_LEGO_PATH]
    for path in sorted(USUAL_FILE.parent.glob(SCHEDULED)):
        with suppress(FreensError):
            named = _evaluate(read_file(path), path).get("LEGO_PATH", "")
            folders.append(Path(os.path.expanduser(named)))
    return [folder for folder in folders if folder.is_absolute()]


def _is_blank(path: Path) -> bool:
    """Tell whether the sample's DOMAINS="" still stands. Any other empty value is a mistake."""
    with suppress(FreensError):
        text = read_file(path)
        return 'DOMAINS=""' in text and _evaluate(text, path).get("DOMAINS") == ""
    return False


def with_neighbours(confs: Sequence[LegoConf]) -> list[LegoConf]:
    """Return these settings, and all others in sight that may share a LEGO_PATH with them."""
    known = {conf.identity: conf for conf in confs}
    # Reading a file runs it, so a stranger's file in a shared folder is not read.
    trusted = {0, os.geteuid(), *(conf.path.lstat().st_uid for conf in confs)}
    for folder in {USUAL_FILE.parent, *(conf.path.parent for conf in confs)}:
        for path in folder.glob(SCHEDULED):
            with suppress(FreensError, OSError):
                if os.path.realpath(path) not in known and path.lstat().st_uid in trusted:
                    known[os.path.realpath(path)] = LegoConf(path)
    return list(known.values())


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


def _is_script(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"#!"
    return False


def _evaluate(text: str, path: Path) -> dict[str, str]:
    """Return the environment that the file sets up. No message quotes it: it may hold a key."""
    # The shell would run what follows an assignment as a command.
    for found in re.finditer(ASSIGNMENTS, text, re.MULTILINE | re.DOTALL):
        if found[1] and not found[1].startswith("#"):
            line = text.count("\n", 0, found.start()) + 1
            raise FreensError(f"{path}, line {line}: this is not one value.", SYNTAX)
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
        remedy = f"{SYNTAX} Use no variable that is unset. {SAVE_AS_UTF8}"
        raise FreensError(f"The shell cannot read {path}.", remedy)
    pairs = (entry.partition("=") for entry in os.fsdecode(shell.stdout).split("\0") if entry)
    return {name: value for name, _, value in pairs}
