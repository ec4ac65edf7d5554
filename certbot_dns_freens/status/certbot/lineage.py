"""Read a certificate's options from its renewal configuration file and from certbot's cli.ini.

An option in cli.ini overrides the same option in every renewal configuration file. For example, if
cli.ini has `staging=true`, certbot uses the staging CA and ignores the `server` option in
renewal/NAME.conf.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import configargparse  # certbot uses the same two parsers, and installs them as dependencies.
import configobj

from ...certificate import LETS_ENCRYPT_SERVER
from ...freens.diagnosis.findings import Finding
from ...freens.errors import FreensError
from ...freens.settings import read_file
from ..description import host_finding

DEFAULT_CONFIG_DIR = Path("/etc/letsencrypt")
PLUGIN = "dns-freens"
KINDS = ("cert", "privkey", "chain", "fullchain")
STAGING_SERVER = "https://acme-staging-v02.api.letsencrypt.org/directory"
# The options that have a different name in a renewal configuration file than in cli.ini.
STORED_NAMES = {
    "deploy_hook": "renew_hook",
    "preferred_challenges": "pref_challs",
    "test_cert": "staging",
}
PLUGIN_FLAGS = ("webroot", "standalone", "manual", "nginx", "apache")


@dataclass(frozen=True)
class Override:
    """The value of an option in cli.ini, and the path of that cli.ini file."""

    value: Any
    path: Path


class Lineage:
    """A certificate's renewal configuration file, combined with the options from cli.ini.

    "Lineage" is certbot's term for a certificate together with all its renewed versions.
    """

    def __init__(self, directory: Path, path: Path, overrides: dict[str, Override]) -> None:
        self.directory = directory
        self.path = path
        self.overrides = overrides
        text = read_file(path)
        if "\N{REPLACEMENT CHARACTER}" in text:
            raise FreensError(f"The renewal configuration file {path} is not UTF-8 text.")
        lines = text.splitlines()
        try:
            self._top = configobj.ConfigObj(lines, interpolation=False, raise_errors=True)
        except configobj.ConfigObjError as error:
            # Do not show the error's text. It quotes the line, which may contain an API key.
            problem = (
                f"The renewal configuration file {path} has a syntax error on line "
                f"{error.line_number}."
            )
            raise FreensError(problem) from None
        section = self._top.get("renewalparams")
        self.stored: dict[str, Any] = section if isinstance(section, dict) else {}
        if "authenticator" not in self.stored:
            problem = (
                f"The renewal configuration file {path} is damaged: it has no authenticator "
                "option under [renewalparams]."
            )
            raise FreensError(problem)

    def setting(self, name: str) -> str:
        """Return a value from the top of the renewal configuration file, above [renewalparams].

        An example of `name` is "archive_dir". Return "" if the value is not set.
        """
        return as_text(self._top.get(name))

    def file(self, kind: str) -> Path:
        """Return the path of the certificate's "cert", "privkey", "chain" or "fullchain" file."""
        default = self.directory / "live" / self.path.stem / f"{kind}.pem"
        return Path(self.setting(kind) or default)

    def option(self, name: str) -> str:
        """Return the value of a certbot option, or "" if the option is not set.

        cli.ini takes priority over the [renewalparams] section of the renewal configuration file.
        """
        if name in self.overrides:
            return as_text(self.overrides[name].value)
        return as_text(self.stored.get(name))

    def is_on(self, name: str) -> bool:
        return _is_true(self.option(name))

    def source(self, name: str) -> Path:
        """Return the file that sets an option: cli.ini or the renewal configuration file."""
        return self.overrides[name].path if name in self.overrides else self.path

    def mark_if_shared(self, name: str, finding: Finding) -> Finding:
        """Mark a problem as affecting all certificates, if the problem is caused by cli.ini.

        `finding` is the problem, and `name` is the certbot option that caused it. If cli.ini does
        not set that option, return `finding` unchanged.
        """
        return host_finding(finding) if name in self.overrides else finding

    def describe_option(self, name: str) -> str:
        """Return a phrase that gives a certbot option and the file where the option is set.

        An example is "The option dry-run in /etc/letsencrypt/cli.ini". The option is spelled as in
        that file, with hyphens or with underscores.
        """
        spelled = name.replace("_", "-") if name in self.overrides else name
        return f"The option {spelled} in {self.source(name)}"

    @property
    def archive(self) -> Path:
        return Path(self.setting("archive_dir") or self.directory / "archive" / self.path.stem)

    @property
    def authenticator(self) -> str:
        # Old certbot versions store the name as PACKAGE:PLUGIN.
        return self.option("authenticator").rpartition(":")[2]

    @property
    def server(self) -> str:
        return self.option("server") or LETS_ENCRYPT_SERVER

    @property
    def stored_server(self) -> str:
        return as_text(self.stored.get("server")) or LETS_ENCRYPT_SERVER


def cli_files(directory: Path) -> list[Path]:
    """Return certbot's cli.ini files that exist, lowest precedence first."""
    # Include the cli.ini in `directory`, because a certbot in a container may see that directory as
    # /etc/letsencrypt.
    user_directory = Path(
        os.environ.get("XDG_CONFIG_HOME", "~/.config"), "letsencrypt"
    ).expanduser()
    directories = dict.fromkeys([DEFAULT_CONFIG_DIR, user_directory, directory.absolute()])
    return [parent / "cli.ini" for parent in directories if (parent / "cli.ini").is_file()]


def read_overrides(paths: list[Path]) -> dict[str, Override]:
    """Read cli.ini files, and return their options by name.

    Each name is converted to the name that a renewal configuration file uses. For example,
    "deploy-hook" becomes "renew_hook".
    """
    overrides = {}
    for path in paths:
        for flag, value in _read_cli_file(path).items():
            name = flag.lstrip("-").replace("-", "_")
            name = STORED_NAMES.get(name, name)
            overrides[name] = Override(value, path)
            if not _is_true(as_text(value)):
                continue
            if name in PLUGIN_FLAGS:
                overrides["authenticator"] = Override(name, path)
            elif name == "staging":
                overrides["server"] = Override(STAGING_SERVER, path)
            elif name.startswith("no_"):
                overrides[name.removeprefix("no_")] = Override("False", path)
    return overrides


def _read_cli_file(path: Path) -> dict[str, Any]:
    lines = read_file(path).splitlines()
    try:
        return dict(configargparse.DefaultConfigFileParser().parse(lines))
    except configargparse.ConfigFileParserException:
        # Do not show the error's text. It quotes the line, which may contain a secret.
        problem = f"The file {path} has a line that certbot cannot read."
        remedy = "Each line must be a comment, an option name, or `name = value`."
        raise FreensError(problem, remedy) from None


def as_text(value: Any) -> str:
    if value in (None, "None"):
        return ""
    if isinstance(value, list):  # configobj turns a value that contains a comma into a list.
        return ",".join(value)
    return str(value)


def _is_true(text: str) -> bool:
    return text.lower() in ("true", "yes", "on", "1")
