"""Old and new, side by side. The files in format-2 must never be edited."""

import json
from pathlib import Path

import pytest

from ..e2e.common import APEX_AND_WILDCARD, NAME, OTHER, VALUE, names_written
from ..lab import releases
from ..lab.world import ZONE

STORED = Path(__file__).with_name("format-2")


def test_the_hosts_and_state_files_of_the_second_release_open_whole(lab, host, idle):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}", f"main TXT {OTHER}")
    lab.publish()
    idle.secrets = {"web1": "1" * 42 + "A=", "web2.example": "2" * 42 + "A="}
    for name in ("hosts.ini", "hosts.ini.state"):
        host.write_secret(name, (STORED / name).read_text())
    relay = idle.start()
    listed = json.loads(relay.command("grants", "--json").ends(0))["hosts"]
    assert [(each["names"], len(each["records"])) for each in listed] == [
        ([ZONE, f"shop.{ZONE}"], 1),
        ([f"example.com -> main.{ZONE}", ZONE], 1),
    ]
    assert not relay.change("httpreq", "web2.example", False, NAME, VALUE)
    assert relay.change("rest", "web1", False, NAME, VALUE)
    assert relay.change("rfc2136", "web2.example", False, "_acme-challenge.example.com", OTHER)
    assert lab.account.txt() == []


@pytest.mark.parametrize("release", [releases.FIRST, releases.SECOND])
def test_an_old_host_issues_through_the_new_relay(lab, host, relay, release):
    relay.credentials("web1")
    host.issue(APEX_AND_WILDCARD, env=releases.environment(release, host.directory)).ends(0)
    assert (host.names(), lab.account.txt()) == (set(APEX_AND_WILDCARD), [])


def test_a_new_host_issues_through_the_old_relay(lab, host, idle):
    lab.account.add(ZONE, "* A 192.0.2.7")
    lab.publish()
    idle.grant("web1", ZONE, f"app.{ZONE}")
    idle.start(**releases.environment(releases.SECOND, host.directory)).credentials("web1")
    host.issue([ZONE, f"app.{ZONE}"]).ends(0, f"hides app.{ZONE}")
    assert sorted(names_written(lab)) == ["_acme-challenge", "_acme-challenge.app"]
    assert lab.account.txt() == []
