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
from urllib.parse import urlsplit

from certbot_dns_freens.certificate import LETS_ENCRYPT_SERVER
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.names import parse_domain, show
from certbot_dns_freens.freens.settings import SAVE_AS_UTF8, exposure, read_file

from .pfx import DEFAULT_PASSWORD

USUAL_FILE = Path("/etc/freens/lego.conf")
READ_SECONDS = 30
FORMATS = ("pem", "pfx")
SHAPING_FLAGS = ("--preferred-chain", "--profile", "--pfx.format")
SHAPING_SWITCHES = ("--no-bundle", "--must-staple")
OFF = ("false", "f", "0")  # as Go reads a switch
# These would move the certificate or its account, or reload a service before it is installed.
RESERVED_FLAGS = (
    r"--?(d|c|domains|csr|filename|cert\.name|path|s|server|m|email|dns|(run|renew|deploy)-hook)"
)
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
            self.flags = _split_flags(self.environ.get("LEGO_FLAGS", ""))
        except FreensError as error:
            raise FreensError(f"{path}, DOMAINS: {error}") from None
        except ValueError:
            raise FreensError(f"{path}: LEGO_FLAGS has an unclosed quote.") from None
        for flag in self.flag_names:
            if re.fullmatch(RESERVED_FLAGS, flag):
                remedy = "Use EMAIL, DOMAINS, LEGO_PATH, LEGO_SERVER and RELOAD_HOOK."
                raise FreensError(f"{path}: LEGO_FLAGS may not hold {flag}.", remedy)
        self.domains = list(map(show, self.names))
        self.email = self.environ["EMAIL"]
        self.lego = self._path_in("LEGO") or "lego"
        self.server = self.environ.get("LEGO_SERVER", "")
        self.ca = self._find_ca()  # its directory, or empty if a wrapper around lego may hide it
        self.reload_hook = self.environ.get("RELOAD_HOOK", "").strip()
        self.directory = Path(self._path_in("LEGO_PATH") or "/var/lib/lego").absolute()
        self.stem = stem_of(self.domains[0])
        # Old versions of lego take capitals, and name their files as the first name is typed.
        self.typed_stem = stem_of(typed[0].rstrip(".")) if typed[0].isascii() else self.stem

    @property
    def script(self) -> str:
        """Return the path of `lego-freens`."""
        if named := self._path_in("EXEC_PATH"):
            return named
        ours = Path(sys.argv[0]).resolve()
        if ours.name in ("lego-renew", "freens-acme"):
            return str(ours.with_name("lego-freens"))
        if ours.name == "__main__.py":  # python -m lego_exec
            folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
            return shutil.which("lego-freens", path=folders) or "lego-freens"
        return str(ours)

    @property
    def key_type(self) -> str:
        """Return the key type that is asked for, or an empty string."""
        asked = self.flag_value("--key-type", "-k") or self.environ.get("LEGO_KEY_TYPE", "")
        return asked.lower()

    @property
    def pfx_password(self) -> str:
        given = self.flag_value("--pfx.pass", "--pfx.password")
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

    @property
    def flag_names(self) -> list[str]:
        return [word.partition("=")[0] for word in self.flags if word.startswith("-")]

    def flag_value(self, *names: str) -> str | None:
        """Return a flag's value, or None if it is not given. As with lego, the last one counts."""
        found = None
        for word, following in zip(self.flags, [*self.flags[1:], ""]):
            flag, equals, value = word.partition("=")
            if long_form(flag) in map(long_form, names):
                found = value if equals else following
        return found

    def switch(self, name: str) -> bool | None:
        """Return whether a flag that takes no value is on, or None if it is not given."""
        is_on = None
        for word in self.flags:
            flag, _, value = word.partition("=")
            if long_form(flag) == name:
                is_on = value.lower() not in OFF
        return is_on

    def wants_format(self, name: str) -> bool | None:
        """Return whether a further format is turned on, or None if the settings do not say."""
        is_on = self.switch(f"--{name}")
        if is_on is None and name == "pfx" and self.environ.get("LEGO_PFX"):
            return self.environ["LEGO_PFX"].lower() not in OFF
        return is_on

    def file(self, stem: str, extension: str) -> Path:
        return self.directory / "certificates" / f"{stem}{extension}"

    def accounts(self) -> list[Path]:
        """Return the folders of the accounts that lego may use with these settings."""
        host = urlsplit(self.ca).netloc.replace(":", "_")  # none in a short name, as lego 5 takes
        folders = [each / self.email for each in sorted(self.directory.glob("accounts/*"))]
        folders = [each for each in folders if host in ("", each.parent.name)]
        return [each for each in folders if (each / "account.json").exists()]

    def _find_ca(self) -> str:
        if self.server:
            return LETS_ENCRYPT_SERVER if self.server == "letsencrypt" else self.server
        program = shutil.which(self.lego, path=self.environ.get("PATH"))
        with suppress(OSError), open(program or self.lego, "rb") as file:
            if file.read(2) == b"#!":
                return ""
        return LETS_ENCRYPT_SERVER

    def _path_in(self, variable: str) -> str:
        return os.path.expanduser(self.environ.get(variable, ""))  # the shell leaves a quoted ~


def usual_files() -> list[Path]:
    """Return the files that need not be named, less the sample until it is filled in."""
    return [path for path in sorted(USUAL_FILE.parent.glob("lego*.conf")) if not _is_blank(path)]


def _is_blank(path: Path) -> bool:
    with suppress(FreensError):
        text = read_file(path)
        return re.findall(r"(?m)^\s*(?:export\s+)?DOMAINS=(\S*)", text) == ['""']
    return False


def long_form(flag: str) -> str:
    """Return a flag with two dashes, since lego takes any with one too."""
    return re.sub(r"^-(?!-)", "--", flag)


def stem_of(domain: str) -> str:
    """Return the name that lego gives a certificate's files."""
    return domain.replace("*", "_")


def _split_flags(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace += "\N{NO-BREAK SPACE}"  # as a line copied from a web page may have
    lexer.whitespace_split = True
    lexer.commenters = ""
    return list(lexer)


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
