"""Changing a host's names or secret without an outage, and the output of `grants`."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..e2e.common import NAME, OTHER, STORED, VALUE
from ..lab import prometheus
from ..lab.daemons import wait_until
from ..lab.world import ZONE
from .common import PROTOCOLS, SHOP


def try_secret(relay, secret):
    """Try to add a record with `secret` in each protocol, and return which attempts worked."""
    with relay.using("web1", secret):
        return [relay.change(protocol, "web1", True, NAME, VALUE) for protocol in PROTOCOLS]


def hosts(relay):
    run = relay.command("grants", "--json", env={"FREENS_CREDENTIALS": "/none"})
    return {each["host"]: each for each in json.loads(run.ends(0))["hosts"]}


def test_adding_and_revoking_names_keeps_the_secret_and_comments(lab, relay):
    text = relay.hosts.read_text().replace(f"{ZONE}\n", f"{ZONE}  # the shop's\n; spare\n")
    relay.hosts.write_text(text)
    run = relay.command("grant", "web1", f"shop.{ZONE}", "--add", stdout=subprocess.PIPE)
    assert run.stdout.read() == b""
    run.ends(0)
    assert relay.change("httpreq", "web1", True, NAME, VALUE)
    assert relay.change("httpreq", "web1", True, SHOP, OTHER)
    relay.command("revoke", "web1", f"shop.{ZONE}", "no.example.com").ends(1, "Nothing was revoked")
    relay.command("revoke", "web1", f"*.SHOP.{ZONE}.").ends(0, f"now granted to host web1: {ZONE}.")
    assert not relay.change("httpreq", "web1", True, SHOP, VALUE)
    wait_until(lambda: lab.account.txt() == [STORED], "the removal of the revoked name's record")
    assert "# the shop's\n; spare\n" in relay.hosts.read_text()
    relay.command("grant", "web2", ZONE, "--add").ends(1, "Host web2 is not listed")


def test_request_in_progress_survives_unrelated_changes_to_the_grant(lab, relay):
    lab.api.fail("POST", 503)
    with ThreadPoolExecutor() as pool:
        change = pool.submit(relay.change, "httpreq", "web1", True, NAME, VALUE)
        wait_until(lambda: lab.api.calls("POST"), "the first attempt")
        relay.command("grant", "web1", f"shop.{ZONE}", "--add").ends(0)
        relay.command("revoke", "web1", f"shop.{ZONE}").ends(0)
        relay.rotate("web1")
        lab.api.faults.clear()
    assert change.result()


def test_grant_replaces_a_host_only_with_replace_and_lists_removed_names(stopped_relay):
    stopped_relay.grant("web1", ZONE, f"shop.{ZONE}", f"a.b.{ZONE}", f"**.c.{ZONE}")
    before = stopped_relay.hosts.read_text()
    stopped_relay.command("grant", "WEB1", f"www.{ZONE}").ends(1, "--add", "--replace")
    stopped_relay.command("grant", "web1", ZONE, "--add", "--replace").ends(2, "not allowed with")
    assert stopped_relay.hosts.read_text() == before
    output = stopped_relay.grant("web1", ZONE, f"**.b.{ZONE}")
    assert f"can no longer get certificates for shop.{ZONE}, **.c.{ZONE}." in output


def test_previous_secret_works_in_every_protocol_until_it_expires(relay):
    first = relay.secrets["web1"]
    relay.rotate("web1")
    second = relay.secrets["web1"]
    assert try_secret(relay, first) == [True] * 3
    wait_until(lambda: hosts(relay)["web1"]["uses_old_secret"], "the old secret's use to show")
    relay.command("grants").ends(0, "still in use; valid until")
    assert try_secret(relay, second) == [True] * 3
    wait_until(lambda: not hosts(relay)["web1"]["uses_old_secret"], "the new secret's use to show")

    assert "older secret has now been revoked" in relay.rotate("web1", "--overlap=2")
    assert relay.rest("web1", "GET", "/domains").ok
    wait_until(lambda: hosts(relay)["web1"]["old_secret_until"] is None, "the overlap to end")
    for secret in (first, second):
        with relay.using("web1", secret):
            assert relay.rest("web1", "GET", "/domains").status_code == 401
            assert relay.httpreq("web1", "present", {}).status_code == 401
            assert relay.send(relay.update("web1")) == "PeerBadSignature"
    wait_until(
        lambda: "previous secret has expired" in relay.command("grants").ends(0),
        "the refusal to show",
    )


@pytest.mark.parametrize("command", [["revoke", "web1"], ["grant", "web1", ZONE, "--replace"]])
def test_revoke_and_replace_invalidate_both_secrets(relay, command):
    first = relay.secrets["web1"]
    relay.rotate("web1")
    relay.command(*command, stdout=subprocess.DEVNULL).ends(0)
    for secret in (first, relay.secrets["web1"]):
        with relay.using("web1", secret):
            assert relay.rest("web1", "GET", "/domains").status_code == 401


def test_rotate_changes_nothing_when_the_secret_cannot_be_printed(stopped_relay):
    stopped_relay.grant("web1", ZONE)
    before = stopped_relay.hosts.read_text()
    with open("/dev/full", "w") as full:
        stopped_relay.command("rotate", "web1", stdout=full).ends(1, "Cannot write the output")
    assert stopped_relay.hosts.read_text() == before


def test_grants_shows_each_hosts_activity_after_a_restart(host, relay):
    relay.grant("web2", f"shop.{ZONE}", f"**.b.{ZONE}")
    relay.credentials("web2")
    host.command("freens-acme", "check", f"shop.{ZONE}").ends(0, "removed again")
    host.write_secret("freens.ini", f"dns_freens_api_key = {relay.lab.api.key}")
    assert relay.change("rfc2136", "web1", True, NAME, VALUE)
    assert not relay.change("rest", "web1", True, f"{relay.secrets['web1']}.{ZONE}", VALUE)
    assert not relay.change("httpreq", "web1", True, SHOP, VALUE)
    relay.stop()
    relay.start()
    web1, web2 = hosts(relay).values()
    assert web2["names"] == [f"shop.{ZONE}", f"**.b.{ZONE}"]
    assert (web2["last_challenge"], web2["last_refusal"], web2["records"]) == (None, None, [])
    assert web1["last_challenge"].startswith("20")
    assert web1["last_refusal"]["reason"] == (
        f"{SHOP}: The requested name is not granted to this host. To allow the request, run "
        "`freens-acme grant HOST DOMAIN --add` on the relay's server."
    )
    assert [(each["name"], each["value"]) for each in web1["records"]] == [(NAME, VALUE)]
    relay.command("grants").ends(0, "live records 1", f'{NAME}. TXT "{VALUE}"')


@pytest.mark.parametrize("fact", ["challenged_at", "known_since"])
@pytest.mark.parametrize(
    ("days", "late_from"), [(31, 4), (34, 3), (44, 3), (47, 2), (61, 2), (66, 0)]
)
def test_prometheus_rule_fires_for_a_host_that_has_stopped_renewing(
    host, relay, fact, days, late_from
):
    state = host.directory / "hosts.ini.state"
    wait_until(lambda: "web1" in state.read_text(), "the relay to save the host in its state file")
    relay.stop()
    then = time.time() - days * 86400
    state.write_text(re.sub(f'"{fact}": [^,]+', f'"{fact}": {then}', state.read_text()))
    relay.start()
    metrics = relay.command("grants", "--prometheus").ends(0)
    # The host's last certificate has a lifetime of 90 days on the first two dates, 64 days on the
    # third date, and 45 days on the fourth.
    for number, date in enumerate(["2027-01-01", "2027-03-01", "2027-05-01", "2028-05-01"]):
        alerts = ["RelayHostHasStoppedRenewing"] if number >= late_from else []
        assert prometheus.firing(metrics, host.directory, date) == alerts, date
