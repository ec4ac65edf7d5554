"""One of certbot's renewal files, with `cli.ini` laid over it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import configargparse  # these two are certbot's own readers, and come with it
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
# The flags of `cli.ini` that have another name in a renewal file.
STORED_NAMES = {
    "deploy_hook": "renew_hook",
    "preferred_challenges": "pref_challs",
    "test_cert": "staging",
}
PLUGIN_FLAGS = ("webroot", "standalone", "manual", "nginx", "apache")


@dataclass(frozen=True)
class Override:
    value: Any
    path: Path


class Lineage:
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
        except configobj.ConfigObjError as error:  # it quotes the line, which may hold a key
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
        """Return one of the lines above the first section, or an empty string."""
        return as_text(self._top.get(name))

    def file(self, kind: str) -> Path:
        usual = self.directory / "live" / self.path.stem / f"{kind}.pem"
        return Path(self.setting(kind) or usual)

    def option(self, name: str) -> str:
        """Return an option as certbot will use it, or an empty string."""
        if name in self.overrides:
            return as_text(self.overrides[name].value)
        return as_text(self.stored.get(name))

    def is_on(self, name: str) -> bool:
        return _is_true(self.option(name))

    def source(self, name: str) -> Path:
        return self.overrides[name].path if name in self.overrides else self.path

    def about(self, name: str, finding: Finding) -> Finding:
        """Return a finding about an option, as a `HostFinding` if cli.ini sets the option."""
        return host_finding(finding) if name in self.overrides else finding

    def line(self, name: str) -> str:
        """Name an option's line, as its file spells it, to start a sentence."""
        spelled = name.replace("_", "-") if name in self.overrides else name
        return f"The option {spelled} in {self.source(name)}"

    @property
    def archive(self) -> Path:
        return Path(self.setting("archive_dir") or self.directory / "archive" / self.path.stem)

    @property
    def authenticator(self) -> str:
        return self.option("authenticator").rpartition(":")[2]  # old certbots name the package too

    @property
    def server(self) -> str:
        return self.option("server") or LETS_ENCRYPT_SERVER

    @property
    def stored_server(self) -> str:
        return as_text(self.stored.get("server")) or LETS_ENCRYPT_SERVER


def cli_files(directory: Path) -> list[Path]:
    """Return the `cli.ini` files, the weakest first. The folder's own is for a container."""
    users = Path(os.environ.get("XDG_CONFIG_HOME", "~/.config"), "letsencrypt").expanduser()
    folders = dict.fromkeys([DEFAULT_CONFIG_DIR, users, directory.absolute()])
    return [folder / "cli.ini" for folder in folders if (folder / "cli.ini").is_file()]


def read_overrides(paths: list[Path]) -> dict[str, Override]:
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
    except configargparse.ConfigFileParserException:  # it quotes the line, which may hold a secret
        problem = f"The file {path} has a line that certbot cannot read."
        remedy = "Each line must be a comment, an option name, or `name = value`."
        raise FreensError(problem, remedy) from None


def as_text(value: Any) -> str:
    if value in (None, "None"):
        return ""
    if isinstance(value, list):  # how configobj reads a comma
        return ",".join(value)
    return str(value)


def _is_true(text: str) -> bool:
    return text.lower() in ("true", "yes", "on", "1")
