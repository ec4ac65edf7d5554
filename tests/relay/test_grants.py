"""Changing a grant with no outage, and what `grants` tells of it."""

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


def works(relay, secret):
    """Whether it adds a record, for each protocol."""
    with relay.using("web1", secret):
        return [relay.change(protocol, "web1", True, NAME, VALUE) for protocol in PROTOCOLS]


def hosts(relay):
    run = relay.command("grants", "--json", env={"FREENS_CREDENTIALS": "/none"})
    return {each["host"]: each for each in json.loads(run.ends(0))["hosts"]}


def test_names_come_and_go_while_the_secret_and_the_comments_stay(lab, relay):
    text = relay.hosts.read_text().replace(f"{ZONE}\n", f"{ZONE}  # the shop's\n; spare\n")
    relay.hosts.write_text(text)
    run = relay.command("grant", "web1", f"shop.{ZONE}", "--add", stdout=subprocess.PIPE)
    assert run.stdout.read() == b""
    run.ends(0)
    assert relay.change("httpreq", "web1", True, NAME, VALUE)
    assert relay.change("httpreq", "web1", True, SHOP, OTHER)
    relay.command("revoke", "web1", f"shop.{ZONE}", "no.example.com").ends(1, "nothing was revoked")
    relay.command("revoke", "web1", f"*.SHOP.{ZONE}.").ends(0, f"web1 now has: {ZONE}.")
    assert not relay.change("httpreq", "web1", True, SHOP, VALUE)
    wait_until(lambda: lab.account.txt() == [STORED], "the revoked name's record to go")
    assert "# the shop's\n; spare\n" in relay.hosts.read_text()
    relay.command("grant", "web2", ZONE, "--add").ends(1, "has no host web2")


def test_a_request_in_progress_outlives_every_change_that_spares_it(lab, relay):
    lab.api.fail("POST", 503)
    with ThreadPoolExecutor() as pool:
        change = pool.submit(relay.change, "httpreq", "web1", True, NAME, VALUE)
        wait_until(lambda: lab.api.calls("POST"), "the first try")
        relay.command("grant", "web1", f"shop.{ZONE}", "--add").ends(0)
        relay.command("revoke", "web1", f"shop.{ZONE}").ends(0)
        relay.rotate("web1")
        lab.api.faults.clear()
    assert change.result()


def test_a_host_is_replaced_only_on_request_and_the_losses_are_named(idle):
    idle.grant("web1", ZONE, f"shop.{ZONE}", f"a.b.{ZONE}", f"**.c.{ZONE}")
    before = idle.hosts.read_text()
    idle.command("grant", "WEB1", f"www.{ZONE}").ends(1, "--add", "--replace")
    idle.command("grant", "web1", ZONE, "--add", "--replace").ends(2, "not allowed with")
    assert idle.hosts.read_text() == before
    output = idle.grant("web1", ZONE, f"**.b.{ZONE}")
    assert f"It took away shop.{ZONE}, **.c.{ZONE}." in output


def test_the_old_secret_works_in_every_protocol_until_the_overlap_ends(relay):
    first = relay.secrets["web1"]
    relay.rotate("web1")
    second = relay.secrets["web1"]
    assert works(relay, first) == [True] * 3
    wait_until(lambda: hosts(relay)["web1"]["uses_old_secret"], "the old secret's use to show")
    relay.command("grants").ends(0, "still in use; works until")
    assert works(relay, second) == [True] * 3
    wait_until(lambda: not hosts(relay)["web1"]["uses_old_secret"], "the new secret's use to show")

    assert "before the last rotation has now ended" in relay.rotate("web1", "--overlap=2")
    assert relay.rest("web1", "GET", "/domains").ok
    wait_until(lambda: hosts(relay)["web1"]["old_secret_until"] is None, "the overlap to end")
    for secret in (first, second):
        with relay.using("web1", secret):
            assert relay.rest("web1", "GET", "/domains").status_code == 401
            assert relay.httpreq("web1", "present", {}).status_code == 401
            assert relay.send(relay.update("web1")) == "PeerBadSignature"
    wait_until(
        lambda: "overlap has ended" in relay.command("grants").ends(0), "the refusal to show"
    )


@pytest.mark.parametrize("way", [["revoke", "web1"], ["grant", "web1", ZONE, "--replace"]])
def test_revoking_or_granting_anew_ends_both_secrets(relay, way):
    first = relay.secrets["web1"]
    relay.rotate("web1")
    relay.command(*way, stdout=subprocess.DEVNULL).ends(0)
    for secret in (first, relay.secrets["web1"]):
        with relay.using("web1", secret):
            assert relay.rest("web1", "GET", "/domains").status_code == 401


def test_a_rotation_that_cannot_be_printed_changes_nothing(idle):
    idle.grant("web1", ZONE)
    before = idle.hosts.read_text()
    with open("/dev/full", "w") as full:
        idle.command("rotate", "web1", stdout=full).ends(1, "Cannot write the output")
    assert idle.hosts.read_text() == before


def test_grants_tells_what_each_host_did_also_after_a_restart(host, relay):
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
    assert web1["last_refusal"]["reason"] == f"{SHOP}: That name is not in this host's grant."
    assert [(each["name"], each["value"]) for each in web1["records"]] == [(NAME, VALUE)]
    relay.command("grants").ends(0, "live records 1", f'{NAME}. TXT "{VALUE}"')


@pytest.mark.parametrize("fact", ["challenged_at", "known_since"])
@pytest.mark.parametrize(
    ("days", "late_from"), [(31, 4), (34, 3), (44, 3), (47, 2), (61, 2), (66, 0)]
)
def test_a_shipped_rule_tells_of_a_host_that_has_stopped(host, relay, fact, days, late_from):
    state = host.directory / "hosts.ini.state"
    wait_until(lambda: "web1" in state.read_text(), "the relay to note the host")
    relay.stop()
    then = time.time() - days * 86400
    state.write_text(re.sub(f'"{fact}": [^,]+', f'"{fact}": {then}', state.read_text()))
    relay.start()
    metrics = relay.command("grants", "--prometheus").ends(0)
    # The last certificate is one of 90 days on the first two dates, then of 64, and then of 45.
    for number, date in enumerate(["2027-01-01", "2027-03-01", "2027-05-01", "2028-05-01"]):
        alerts = ["RelayHostHasStoppedRenewing"] if number >= late_from else []
        assert prometheus.firing(metrics, host.directory, date) == alerts, date
