"""The relay can read files from earlier releases. Never edit the samples in `format-*`."""

import json
import re
import time
from pathlib import Path

from ..e2e.common import NAME, OTHER, VALUE
from ..lab.world import ZONE

STORED = Path(__file__).with_name("format-2")


def test_relay_reads_hosts_and_state_files_of_format_2(lab, host, stopped_relay):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}", f"main TXT {OTHER}")
    lab.publish()
    stopped_relay.secrets = {"web1": "1" * 42 + "A=", "web2.example": "2" * 42 + "A="}
    for name in ("hosts.ini", "hosts.ini.state"):
        host.write_secret(name, (STORED / name).read_text())
    relay = stopped_relay.start()
    listed = json.loads(relay.command("grants", "--json").ends(0))["hosts"]
    assert [(each["names"], len(each["records"])) for each in listed] == [
        ([ZONE, f"shop.{ZONE}"], 1),
        ([f"example.com -> main.{ZONE}", ZONE], 1),
    ]
    assert not relay.change("httpreq", "web2.example", False, NAME, VALUE)
    assert relay.change("rest", "web1", False, NAME, VALUE)
    assert relay.change("rfc2136", "web2.example", False, "_acme-challenge.example.com", OTHER)
    assert lab.account.txt() == []


def test_relay_reads_hosts_and_state_files_of_format_3(lab, host, stopped_relay):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME _acme-challenge.{ZONE}."]
    lab.account.add(ZONE, "*.preview A 192.0.2.7")
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}", f"*.preview TXT {OTHER}")
    lab.publish()
    for name in ("hosts.ini", "hosts.ini.state"):
        text = (STORED.with_name("format-3") / name).read_text()
        # Update the timestamps, so that no record or secret has expired.
        text = re.sub(r'"made_at": [0-9.]+', f'"made_at": {time.time()}', text)
        host.write_secret(name, re.sub(r"until = \d+", "until = 2999", text))
    stopped_relay.secrets = {"web1": "1" * 42 + "A=", "web2": "3" * 42 + "A="}
    relay = stopped_relay.start()
    web1, web2 = json.loads(relay.command("grants", "--json").ends(0))["hosts"]
    assert (web1["names"], web1["uses_old_secret"]) == ([f"example.com -> {NAME}"], True)
    assert (web2["names"], bool(web2["last_refusal"])) == ([f"**.preview.{ZONE}"], True)
    time.sleep(1.5)  # Give the relay time to check each record after it starts.
    assert len(lab.account.txt()) == 2
    assert relay.change("httpreq", "web1", False, "_acme-challenge.example.com", VALUE)
    assert relay.change("rfc2136", "web2", False, f"_acme-challenge.a.preview.{ZONE}", OTHER)
    assert lab.account.txt() == []


def test_invalid_record_name_in_state_file_is_reported_as_damage(host, stopped_relay):
    text = (STORED.with_name("format-3") / "hosts.ini.state").read_text()
    host.write_secret("hosts.ini.state", text.replace("*.preview", "*..preview"))
    stopped_relay.command("grants").ends(1, "hosts.ini.state is damaged")
