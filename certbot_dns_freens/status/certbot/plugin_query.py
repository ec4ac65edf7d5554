"""What the certbot that will renew says of its plugins and of `cli.ini`."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...files import is_snap
from ...freens.errors import Diagnosis
from ..executables import search_path
from .lineage import PLUGIN

CERTBOT_SECONDS = 60
WRONG_USAGE = 2
# What the sandbox of the daily check makes a program say, which the renewal does not meet.
SANDBOXED = re.compile(
    "Read-only file system|Operation not permitted|Permission denied|no new privileges"
)
BUILT_IN = frozenset({"manual", "null", "standalone", "webroot"})  # it does not list them all


@dataclass(frozen=True)
class Certbot:
    """certbot's answer."""

    program: str
    plugins: frozenset[str] | None = None  # None if it did not tell
    fault: Diagnosis | None = None  # why it does not start

    def has(self, plugin: str) -> bool | None:
        """Return whether it can load a plugin, or None if that is not known."""
        if plugin in BUILT_IN:
            return True
        if self.plugins is not None:
            return plugin in self.plugins
        return False if plugin == PLUGIN and is_snap(self.program) else None


def ask_certbot(cli_files: Sequence[Path]) -> Certbot:
    """Have the host's certbot list its plugins, which also makes it read each `cli.ini`."""
    program = shutil.which("certbot", path=search_path())
    if not program:  # it may be in a container
        return Certbot("certbot")
    # It finds the usual files by itself, and takes only one more.
    question = [program, "plugins", *(f"--config={path}" for path in cli_files[-1:])]
    answer = _run(question)
    if answer is None:
        return Certbot(program)
    if answer.returncode == 0:
        names = re.findall(r"(?m)^\* (?:\S+:)?(\S+)", answer.stdout)
        return Certbot(program, frozenset(names) or None)  # with `quiet` set, it lists none
    if answer.returncode == WRONG_USAGE and cli_files:
        problem = (
            f"certbot does not accept an option in {' or '.join(map(str, cli_files))}, so it "
            "cannot renew any certificate."
        )
    elif is_snap(program) or SANDBOXED.search(answer.stderr):
        return Certbot(program)
    else:
        problem = f"{program} fails to start, so it cannot renew any certificate."
    # What it has said is not shown, since it may quote a secret from cli.ini.
    fault = Diagnosis(
        problem, "To see certbot's error message, run:", commands=[shlex.join(question)]
    )
    return Certbot(program, fault=fault)


def _run(command: list[str]) -> subprocess.CompletedProcess[str] | None:
    """Run certbot in folders of its own, so that it locks nothing. Return None if it is slow."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [f"--{kind}-dir={scratch}" for kind in ("config", "work", "logs")]
            return subprocess.run(
                [*command, *folders],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=CERTBOT_SECONDS,
            )
    except subprocess.TimeoutExpired:
        return None
    except OSError as error:  # as when its Python has gone
        return subprocess.CompletedProcess(command, 1, "", str(error))
