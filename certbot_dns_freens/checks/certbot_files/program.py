"""What certbot itself says of its plugins and its `cli.ini`."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...freens.diagnosis.findings import Finding, warning
from ...freens.errors import FreensError
from .lineage import Lineage

CERTBOT = [sys.executable, "-c", "import sys, certbot.main; sys.exit(certbot.main.main())"]
CERTBOT_SECONDS = 60


def check_cli_files(lineage: Lineage) -> None:
    for path in dict.fromkeys(override.path for override in lineage.overrides.values()):
        if not _accepts_cli_file(path):
            remedy = f"Run `certbot plugins --config {shlex.quote(str(path))}` to see why."
            raise FreensError(f"certbot does not accept {path}.", remedy)


def judge_installer(lineage: Lineage) -> Iterator[Finding]:
    name = lineage.option("installer").rpartition(":")[2]
    if name and name not in _plugins():
        problem = f"Its installer, {name}, is not installed, so certbot will reload nothing."
        remedy = f"Install that plugin beside certbot, or correct {lineage.source('installer')}."
        yield warning("hook", problem, remedy)


@functools.cache
def _accepts_cli_file(path: Path) -> bool:
    """Ask certbot itself, with folders of its own so that it locks and writes nothing of ours."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [f"--{kind}-dir={scratch}" for kind in ("config", "work", "logs")]
            command = [*CERTBOT, "plugins", "--config", os.fspath(path), *folders]
            run = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=CERTBOT_SECONDS
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FreensError(f"Cannot ask certbot about {path}: {error}.") from None
    return run.returncode == 0


@functools.cache
def _plugins() -> set[str]:
    points = [each for found in importlib.metadata.distributions() for each in found.entry_points]
    return {point.name for point in points if point.group == "certbot.plugins"}
