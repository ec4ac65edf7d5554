"""The source of earlier releases, from git, to run beside today's."""

import subprocess
from pathlib import Path

FIRST, SECOND = "1a84537", "7c54f8c"
CHECKOUT = Path(__file__).parents[2]


def environment(commit, directory):
    """The variables that make our commands and our plugin those of that release."""
    target = directory / f"release-{commit}"
    if not target.exists():
        target.mkdir()
        command = ["git", "-C", CHECKOUT, "archive", commit, "certbot_dns_freens", "lego_exec"]
        subprocess.run(["tar", "-xC", target], input=subprocess.check_output(command), check=True)
    return {"PYTHONPATH": target}
