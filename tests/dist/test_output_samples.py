"""The manual's samples of output are what the programs really print.

A sample is a `text` block that follows a comment such as `<!-- output: status-ok -->`. In a
sample, a line with only `...` stands for any number of lines that were left out.
"""

import re
from pathlib import Path

import pytest

from ..lab.api import KEY
from ..lab.world import ZONE
from . import recipes
from .common import CERTBOT

pytestmark = pytest.mark.slow

SAMPLE = re.compile(r"<!-- output: (\S+) -->\n```text\n(.*?)```", re.DOTALL)
DATE = r"\d{4}-\d\d-\d\d"
DURATION = r"\b\d+(?:\.\d+)? s\b"
CHECK = f"freens-acme check {ZONE} '*.{ZONE}'"


def normalize(text):
    """Remove what depends on the date and on timing, including where the lines are wrapped."""
    text = re.sub(DURATION, "DURATION", re.sub(DATE, "DATE", text))
    text = re.sub(r"[ab]\.freens\.ru (is up to date|served it)", r"SERVER \1", text)
    return " ".join(text.split())


def assert_matches(sample, output):
    parts = [re.escape(normalize(part)) for part in re.split(r"(?m)^\.\.\.$", sample)]
    if not re.fullmatch(".*".join(parts), normalize(output)):
        assert sample == output  # This fails, and makes pytest show the differences.


def alert_mail(machine):
    """Run the daily check, which is expected to fail, and return the mail that it sends."""
    machine.shell("hostname server1; systemctl start freens-status", 1)
    machine.shell("while systemctl list-jobs | grep -q freens; do sleep 0.1; done")
    [mail] = machine.root.glob("mail/*")
    return mail.read_text()


def test_output_samples_in_the_manual_match_the_real_output(lab, boot, tmp_path):
    machine = boot(is_installed=True)
    outputs = {"check-ok": machine.shell(CHECK)}
    [commands] = recipes.blocks(CERTBOT, "Get a certificate")
    outputs["issuance"] = machine.shell(commands[commands.index("certbot certonly") :])
    machine.follow("README.md", "Serve it")
    outputs["status-ok"] = machine.shell("freens-acme status")
    machine.shell(f"freens-acme set app.{ZONE} A 192.0.2.10")
    outputs["set-dry-run"] = machine.shell(f"freens-acme set app.{ZONE} A 192.0.2.20 --dry-run")

    lab.api.key = "revoked"
    outputs["status-failure"] = machine.shell("freens-acme status", 1)
    outputs["alert-mail"] = alert_mail(machine)
    lab.api.key = KEY
    lab.delegate(ZONE, [])
    lab.publish()
    outputs["check-failure"] = machine.shell(CHECK, 1)

    for name, output in outputs.items():  # Copy from these files when a message has changed.
        (tmp_path / f"{name}.txt").write_text(output)
    pages = [Path("README.md"), *Path("docs").glob("*.md")]
    samples = [found for page in pages for found in SAMPLE.findall(page.read_text())]
    assert {name for name, _ in samples} == outputs.keys()
    for name, sample in samples:
        assert_matches(sample, outputs[name])
