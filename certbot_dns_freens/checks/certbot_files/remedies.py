"""The commands that mend, move or retire one of certbot's certificates."""

from __future__ import annotations

import shlex

from .lineage import PLUGIN, USUAL_DIRECTORY, Lineage


def moving_command(lineage: Lineage) -> str:
    """Return the command of docs/moving-in.md. `certonly` would drop the key and the hooks."""
    command = ["certbot", "renew", "--cert-name", lineage.path.stem, "--authenticator", PLUGIN]
    command += ["--preferred-challenges", "dns", "--force-renewal", "--no-random-sleep-on-renew"]
    if lineage.directory != USUAL_DIRECTORY:
        command += ["--config-dir", str(lineage.directory)]
    return shlex.join(command)
