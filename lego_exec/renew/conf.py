"""Read a config file of `lego-renew`, such as /etc/freens/lego.conf.

A config file describes one certificate with shell variables:

    EMAIL="you@example.com"
    DOMAINS="example.com *.example.com"

The file is run by /bin/sh, so it may use other variables and command substitution. The first entry
in DOMAINS is the certificate's main domain.
"""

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
from certbot_dns_freens.files import read_bytes_or_empty, real_path
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.names import parse_domain, show
from certbot_dns_freens.freens.settings import SAVE_AS_UTF8, permissions_warning, read_file
from certbot_dns_freens.freens.threads import memoized

from .flags import read_flags

DEFAULT_CONFIG_FILE = Path("/etc/freens/lego.conf")
DEFAULT_LEGO_PATH = Path("/var/lib/lego")
CONFIG_FILE_PATTERN = "lego*.conf"
READ_SECONDS = 30
DEFAULT_PFX_PASSWORD = "changeit"  # lego uses this password if --pfx.pass is not given.
# These flags change the certificate or its chain, so a change to them needs a new certificate.
CERTIFICATE_FLAGS = ("--preferred-chain", "--profile")
CERTIFICATE_SWITCHES = ("--no-bundle", "--must-staple")
FALSE_VALUES = ("false", "f", "0")  # Go reads these values of a boolean flag as false.
SHELL_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\$\([^)]*\)|\$\{[^}]*\}|`[^`]*`|\\.|[^\s"';&|])*"""
# Matches the variable assignments at the start of a line. Group 1 is the rest of the line.
ASSIGNMENTS = rf"^[ \t]*(?:(?:export[ \t]+)?\w+={SHELL_WORD}[ \t;]*|\w+[ \t]+(?==))+([^\n]*)"
SYNTAX_ADVICE = (
    'Write each setting as NAME="value", with the quotes and with no spaces around the = sign.'
)


class LegoConf:
    """The settings of one certificate, read from a `lego-renew` config file.

    The constructor raises `FreensError` if the file cannot be read or has an invalid setting.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = str(real_path(path))  # Issuance records refer to the file by this path.
        self.force_command = shlex.join(["lego-renew", "--force", str(path)])
        text = read_file(path)
        self.environ = evaluate(text, path)
        holds_key = re.search(r"\bFREENS_API_KEY=[\"']?[^\s\"'$]", text)
        self.permissions_warning = permissions_warning(path) if holds_key else None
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
        # LEGO may be a wrapper script, which can give lego options that are not in this file.
        self.is_wrapped = read_bytes_or_empty(Path(self.program), 2) == b"#!"
        self.script = self._path_in("EXEC_PATH") or _bundled_script()
        self.uses_bundled_script = real_path(self.script) == real_path(_bundled_script())
        self.server = self.environ.get("LEGO_SERVER", "")
        # `ca` is the CA's ACME directory URL. It is empty if a wrapper script may choose the CA.
        self.ca = self.server
        if self.server == "letsencrypt" or not (self.server or self.is_wrapped):
            self.ca = LETS_ENCRYPT_SERVER
        self.reload_hook = self.environ.get("RELOAD_HOOK", "").strip()
        self.directory = self._find_directory()
        # Symlinks are resolved, to detect config files that share the directory.
        self.certificates_directory = real_path(self.directory / "certificates")
        self.stem = stem_of(self.domains[0])
        # Old versions of lego keep capital letters in file names, as in Example.com.crt.
        self.typed_stem = stem_of(typed[0].rstrip(".")) if typed[0].isascii() else self.stem

    @property
    def certificate_flags(self) -> list[str]:
        """Return the configured flags that affect the certificate or its chain, such as --profile.

        The list is saved when a certificate is issued, so that a later run can see that the user
        has changed one of these flags.
        """
        values = {name: self.flag_value(name) for name in CERTIFICATE_FLAGS}
        words = [f"{name}={value}" for name, value in values.items() if value]
        return words + [name for name in CERTIFICATE_SWITCHES if self.switch(name)]

    @property
    def pfx_password(self) -> str:
        given = self.flag_value("--pfx.pass")
        # An empty string is a valid password.
        return DEFAULT_PFX_PASSWORD if given is None else given

    @property
    def extra_formats(self) -> dict[str, str]:
        """Return the optional file formats that are enabled ("pem", "pfx"), as the keys of a dict.

        Each value is a hash of that format's settings, so that a later run can detect a change. For
        "pfx", the settings are the password and the encryption format. "pem" has no settings, so
        its value is an empty string.
        """
        digests = {"pem": "", "pfx": pfx_digest(self.pfx_password, self.flag_value("--pfx.format"))}
        return {name: digest for name, digest in digests.items() if self.switch(f"--{name}")}

    def flag_value(self, name: str) -> str | None:
        """Return the value of a lego flag, or None if the flag is not set.

        If the flag is given more than once, the last value is used, as lego does.
        """
        values = [flag.value or "" for flag in self.flags if flag.name == name]
        return values[-1] if values else None

    def switch(self, name: str) -> bool | None:
        """Return the value of a boolean lego flag such as --pem, or None if the flag is not set."""
        value = self.flag_value(name)
        return None if value is None else value.lower() not in FALSE_VALUES

    def file(self, stem: str, extension: str) -> Path:
        """Return a path in LEGO_PATH/certificates.

        For example, `file("example.com", ".crt")` returns LEGO_PATH/certificates/example.com.crt.
        """
        return self.directory / "certificates" / f"{stem}{extension}"

    def _find_directory(self) -> Path:
        """Return LEGO_PATH, or raise an error if it is a relative path.

        A relative path depends on the working directory, which differs between a manual run and the
        timer or cron job. The error suggests the absolute paths that the user may have meant.
        """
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
        # The shell does not expand a quoted ~, so it is expanded here.
        return os.path.expanduser(self.environ.get(variable, ""))


def default_config_files() -> list[Path]:
    """Return the config files that are used by default: /etc/freens/lego*.conf.

    A sample config file that the user has not filled in yet is left out.
    """
    return [
        path
        for path in sorted(DEFAULT_CONFIG_FILE.parent.glob(CONFIG_FILE_PATTERN))
        if not is_blank(path)
    ]


def is_blank(path: Path) -> bool:
    """Return True if the user has not filled in this sample config file yet.

    The file counts as blank only if it contains the exact text DOMAINS="". A file with
    DOMAINS="$EMPTY_VARIABLE" is not blank. The empty variable is probably a mistake, which
    `lego-renew` should report.
    """
    with suppress(FreensError):
        text = read_file(path)
        return 'DOMAINS=""' in text and evaluate(text, path).get("DOMAINS") == ""
    return False


def pfx_digest(password: str, pfx_format: str | None) -> str:
    """Return one SHA-256 hash of two .pfx settings: the password and the encryption format.

    `lego-renew` saves the hash when a certificate is issued. If a later run computes a different
    hash, the user has changed --pfx.pass or --pfx.format in the config file.
    """
    return hashlib.sha256(repr([password, pfx_format]).encode()).hexdigest()


def stem_of(domain: str) -> str:
    """Return the file name, without extension, that lego uses for this domain's certificate.

    For example, the certificate for *.example.com is stored in _.example.com.crt.
    """
    return domain.replace("*", "_")


def _bundled_script() -> str:
    """Return the path of the `lego-freens` script that was installed with this program."""
    program = Path(sys.argv[0]).resolve()
    if program.name in ("lego-renew", "freens-acme"):
        return str(program.with_name("lego-freens"))
    if program.name == "__main__.py":  # python -m lego_exec
        search_path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        return shutil.which("lego-freens", path=search_path) or "lego-freens"
    return str(program)


@memoized  # Each file is run only once, because it may contain the user's own commands.
def evaluate(text: str, path: Path) -> dict[str, str]:
    """Run a config file's text in /bin/sh, and return the resulting environment variables.

    Error messages give `path` but never quote the text, because the text may contain an API key.
    """
    # Reject a line such as `DOMAINS=a.com b.com`, where the shell would run `b.com` as a command.
    for found in re.finditer(ASSIGNMENTS, text, re.MULTILINE | re.DOTALL):
        if found[1] and not found[1].startswith("#"):
            line = text.count("\n", 0, found.start()) + 1
            problem = f"{path}, line {line}: this line is not a valid variable assignment."
            raise FreensError(problem, SYNTAX_ADVICE)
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
        raise FreensError(problem, f"{SYNTAX_ADVICE} {SAVE_AS_UTF8}")
    pairs = (entry.partition("=") for entry in os.fsdecode(shell.stdout).split("\0") if entry)
    return {name: value for name, _, value in pairs}
