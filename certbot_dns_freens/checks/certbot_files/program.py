"""What the certbot that will renew says of its plugins and of `cli.ini`."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...freens.errors import Diagnosis
from ..programs import search_path
from .lineage import PLUGIN

CERTBOT_SECONDS = 60
BUILT_IN = frozenset({"manual", "null", "standalone", "webroot"})  # it does not list them all


@dataclass(frozen=True)
class Certbot:
    """certbot's answer."""

    program: str
    plugins: frozenset[str] | None = None  # None if it did not tell
    rejection: Diagnosis | None = None  # of a `cli.ini`

    def has(self, plugin: str) -> bool | None:
        """Return whether it can load a plugin, or None if that is not known."""
        if plugin in BUILT_IN:
            return True
        if self.plugins is not None:
            return plugin in self.plugins
        # A snap does not start inside the sandbox of the daily check.
        is_snap = os.path.basename(os.path.realpath(self.program)) == "snap"
        return False if is_snap and plugin == PLUGIN else None


def ask_certbot(cli_files: Sequence[Path]) -> Certbot:
    """Have the host's certbot list its plugins, which also makes it read each `cli.ini`."""
    program = shutil.which("certbot", path=search_path()) or "certbot"
    # It finds the usual files by itself, and takes only one more.
    question = ["plugins", *(f"--config={path}" for path in cli_files[-1:])]
    listing = _output_of(program, question)
    if listing is not None:
        names = re.findall(r"(?m)^\* (?:\S+:)?(\S+)", listing)
        return Certbot(program, frozenset(names) or None)  # with `quiet` set, it lists none
    if cli_files and _output_of(program, ["--version"]) is not None:
        problem = f"certbot does not accept {' or '.join(map(str, cli_files))}."
        remedy = f"Run `{shlex.join([program, *question])}` to see why."
        return Certbot(program, rejection=Diagnosis(problem, remedy))
    return Certbot(program)


def _output_of(program: str, arguments: list[str]) -> str | None:
    """Run certbot in folders of its own, so that it locks nothing. Return None if it fails."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [f"--{kind}-dir={scratch}" for kind in ("config", "work", "logs")]
            return subprocess.check_output(
                [program, *arguments, *folders],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                errors="replace",
                timeout=CERTBOT_SECONDS,
            )
    except (OSError, subprocess.SubprocessError):
        return None
