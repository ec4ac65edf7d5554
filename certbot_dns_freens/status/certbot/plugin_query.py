"""Run `certbot plugins` to list the installed plugins and to detect errors in cli.ini."""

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
USAGE_ERROR_EXIT_CODE = 2
# Errors that the systemd sandbox of the daily check can cause. Renewals run outside that sandbox,
# so these errors do not mean that certbot is broken.
SANDBOX_ERRORS = re.compile(
    "Read-only file system|Operation not permitted|Permission denied|no new privileges"
)
# These plugins are part of certbot, although `certbot plugins` does not list all of them.
BUILT_IN = frozenset({"manual", "null", "standalone", "webroot"})


@dataclass(frozen=True)
class Certbot:
    """Holds the path of the certbot executable on this machine, and the list of its plugins."""

    program: str
    plugins: frozenset[str] | None = None  # None if certbot did not list its plugins
    startup_error: Diagnosis | None = None  # set if certbot fails to start

    def has_plugin(self, plugin: str) -> bool | None:
        """Return True if certbot can load the plugin, False if it cannot, and None if unknown."""
        if plugin in BUILT_IN:
            return True
        if self.plugins is not None:
            return plugin in self.plugins
        return False if plugin == PLUGIN and is_snap(self.program) else None


def query_certbot(cli_files: Sequence[Path]) -> Certbot:
    """Run `certbot plugins`, and return the list of plugins or the reason why certbot failed.

    certbot reads its cli.ini files when it starts, so running `certbot plugins` also detects
    invalid options in those files.
    """
    program = shutil.which("certbot", path=search_path())
    if not program:  # certbot may run in a container.
        return Certbot("certbot")
    # certbot finds the default cli.ini files by itself, and accepts only one more with --config.
    command = [program, "plugins", *(f"--config={path}" for path in cli_files[-1:])]
    result = _run(command)
    if result is None:
        return Certbot(program)
    if result.returncode == 0:
        names = re.findall(r"(?m)^\* (?:\S+:)?(\S+)", result.stdout)
        return Certbot(program, frozenset(names) or None)  # With `quiet`, certbot lists none.
    if result.returncode == USAGE_ERROR_EXIT_CODE and cli_files:
        problem = (
            f"certbot does not accept an option in {' or '.join(map(str, cli_files))}, so it "
            "cannot renew any certificate."
        )
    elif is_snap(program) or SANDBOX_ERRORS.search(result.stderr):
        return Certbot(program)
    else:
        problem = f"{program} fails to start, so it cannot renew any certificate."
    # Do not show certbot's output, because it may quote a secret from cli.ini.
    startup_error = Diagnosis(
        problem, "To see certbot's error message, run:", commands=[shlex.join(command)]
    )
    return Certbot(program, startup_error=startup_error)


def _run(command: list[str]) -> subprocess.CompletedProcess[str] | None:
    """Run a certbot command, and return its result, or None if the command times out.

    certbot locks its config, work and log directories while it runs. This function gives certbot a
    temporary directory for all three, so that the locks cannot block a renewal that runs at the
    same time.
    """
    try:
        with tempfile.TemporaryDirectory() as scratch:
            options = [f"--{kind}-dir={scratch}" for kind in ("config", "work", "logs")]
            return subprocess.run(
                [*command, *options],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=CERTBOT_SECONDS,
            )
    except subprocess.TimeoutExpired:
        return None
    except OSError as error:  # For example, certbot's Python interpreter has been removed.
        return subprocess.CompletedProcess(command, 1, "", str(error))
