"""A host and its relay can be upgraded separately: each works with release 0.7 of the other."""

import os
import subprocess
from pathlib import Path

import pytest

from ..e2e.common import APEX_AND_WILDCARD, NAME, VALUE, status
from ..lab.api import KEY
from ..lab.certbot_directory import add
from ..lab.world import ZONE
from .common import SHOP

RELEASE_0_7 = "e83c436"
REPOSITORY = Path(__file__).parents[2]


class Versions:
    """The environments that make either the host or the relay run release 0.7."""

    def __init__(self, old_side, source):
        self._source = source
        self.is_relay_old = old_side == "relay"
        old = {"PYTHONPATH": source}
        self.relay_env, self.host_env = (old, {}) if self.is_relay_old else ({}, old)

    def assert_old_code_ran(self, host_module):
        """Check that release 0.7 ran on the old side, and not on the other side.

        Python writes a module's bytecode when it first imports the module, and each test has a
        fresh copy of the release. `host_module` is a module that only the host imports.
        """

        def was_imported(module):
            path = self._source / module
            return any(path.parent.glob(f"__pycache__/{path.name}.*.pyc"))

        assert was_imported("certbot_dns_freens/relay/web") == self.is_relay_old
        assert was_imported(host_module) != self.is_relay_old


@pytest.fixture(params=["host", "relay"], ids=["0.7 host", "0.7 relay"])
def versions(request, tmp_path_factory):
    command = ["git", "archive", RELEASE_0_7, "certbot_dns_freens", "lego_exec"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        reason = f"This test needs the git history: {archive.stderr.decode()}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    source = tmp_path_factory.mktemp("release-0.7")
    subprocess.run(["tar", "--extract"], cwd=source, input=archive.stdout, check=True)
    return Versions(request.param, source)


def start(relay, versions, *domains):
    """Start the relay with a grant for web1, and leave the host with only web1's secret."""
    relay.grant("web1", *domains, env=versions.relay_env)
    settings = {"FREENS_API_KEY": KEY, "FREENS_CREDENTIALS": "", "FREENS_RETRY_TIMEOUT": 0}
    relay.start(**settings, **versions.relay_env)
    relay.credentials("web1")


def test_certbot_and_check_succeed(lab, host, stopped_relay, versions):
    start(stopped_relay, versions, ZONE)
    host.issue(APEX_AND_WILDCARD, env=versions.host_env).ends(0)
    assert host.names() == set(APEX_AND_WILDCARD)
    host.command("freens-acme", "check", ZONE, env=versions.host_env).ends(0, "0 warnings")
    assert (len(lab.api.calls("POST")), lab.account.txt()) == (3, [])
    versions.assert_old_code_ran("certbot_dns_freens/authenticator")


def test_host_reports_each_refusal(lab, host, stopped_relay, versions):
    """The host quotes the relay's reason to its end, although it limits the length of a quote."""
    lab.account.add(ZONE, "* A 192.0.2.7")
    lab.publish()
    start(stopped_relay, versions, ZONE, f"app.{ZONE}")

    def present(name, **env):
        return host.present(name, VALUE, **env, **versions.host_env)

    present(SHOP).ends(1, SHOP, "freens-acme grant")
    # With this setting the host sends the request, so the refusal comes from the relay.
    run = present(f"_acme-challenge.app.{ZONE}", FREENS_ALLOW_HIDING="yes")
    end = (
        "The wildcard cannot be used."
        if versions.is_relay_old
        else "The relay's log explains how to fix this with `freens-acme set`."
    )
    run.ends(1, "HTTP 403", "`freens-acme set`", end)
    stopped_relay.command("revoke", "web1", env=versions.relay_env).ends(0)
    assert "FreeNS rejected" not in present(NAME).ends(1, "HTTP 401", "this host's secret")
    assert lab.api.calls("POST") == []
    versions.assert_old_code_ran("lego_exec/__init__")


@pytest.mark.parametrize(
    ("fault", "code", "phrases"),
    [
        ("rejected key", 1, ["HTTP 502", "FreeNS rejected the relay's"]),
        ("empty hosts file", 1, ["HTTP 503", "hosts file", "is empty"]),
        ("outage", 0, ["HTTP 502", "to FreeNS failed"]),
    ],
    ids=["rejected key", "empty hosts file", "outage"],
)
def test_status_fails_at_once_only_if_the_relays_operator_must_act(
    lab, host, stopped_relay, versions, fault, code, phrases
):
    """All three faults give a 5xx status. The host tells them apart by a sentence in the reply."""
    add(host, names=[ZONE])
    start(stopped_relay, versions, ZONE)
    if fault == "rejected key":
        lab.api.key = "another"
    elif fault == "outage":
        lab.api.fail("*", 503)
    else:
        stopped_relay.hosts.write_text("")
    output = status(host, FREENS_RETRY_TIMEOUT=0, **versions.host_env).ends(code, *phrases)
    if versions.is_relay_old:  # The host is the current release.
        text = " ".join(output.split())
        assert ("The relay's administrator must fix this." in text) == bool(code)
        assert ("Try again later." in text) != bool(code)
    versions.assert_old_code_ran("certbot_dns_freens/cli/status")
