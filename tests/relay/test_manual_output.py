"""The sample output on the relay's pages of the manual matches what the relay prints."""

import json
import re

from ..dist import recipes
from ..e2e.common import NAME, VALUE
from ..lab import network
from ..lab.world import ZONE


def without_times(text):
    return re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", "TIME", text)


def assert_matches_sample(output, heading):
    [sample] = recipes.blocks("docs/relay.md", heading, "text")
    assert without_times(output) == without_times(sample)


def test_relay_commands_print_the_manuals_samples(lab, stopped_relay):
    relay = stopped_relay
    assert_matches_sample(relay.grant("web1", ZONE), "Grant a host its names")

    first_line = relay.start().process.output.splitlines(keepends=True)[0]
    first_line = first_line.replace(f" http at {network.RELAY} port 8080,", "")
    first_line = first_line.replace(network.RELAY, "0.0.0.0")
    assert_matches_sample(first_line.replace(str(relay.hosts.parent), "/etc/freens"), "Set it up")

    [sample] = recipes.blocks("docs/relay-clients.md", "Try a secret", "json")
    expected = json.loads(sample)
    expected["domains"][0]["id"] = lab.account.zones[ZONE].id
    assert relay.rest("web1", "GET", "/domains").json() == expected

    relay.command("grant", "web1", f"www.{ZONE}", f"old.{ZONE}", "--add").ends(0)
    output = relay.command("revoke", "web1", f"old.{ZONE}").ends(0)
    assert_matches_sample(output, "Change its names")

    lab.account.add(ZONE, "*.preview A 192.0.2.11")
    output = relay.command("grant", "web1", f"**.preview.{ZONE}", "--add").ends(0)
    assert_matches_sample(output, "Grant a subtree")

    assert relay.change("rest", "web1", True, NAME, VALUE)
    assert relay.change("rest", "web1", False, NAME, VALUE)
    assert_matches_sample(relay.rotate("web1"), "Rotate a secret")
    assert_matches_sample(relay.command("grants").ends(0), "Watch it")
    assert_matches_sample(relay.command("revoke", "web1").ends(0), "Revoke a host")
