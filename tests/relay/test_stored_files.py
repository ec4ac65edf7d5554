"""What earlier releases stored still opens. The files in format-* must never be edited."""

import json
import re
import time
from pathlib import Path

from ..e2e.common import NAME, OTHER, VALUE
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


def test_the_hosts_and_state_files_of_the_third_release_open_whole(lab, host, idle):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME _acme-challenge.{ZONE}."]
    lab.account.add(ZONE, "*.preview A 192.0.2.7")
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}", f"*.preview TXT {OTHER}")
    lab.publish()
    for name in ("hosts.ini", "hosts.ini.state"):
        text = (STORED.with_name("format-3") / name).read_text()
        # As if it had just been written, so that nothing has expired.
        text = re.sub(r'"made_at": [0-9.]+', f'"made_at": {time.time()}', text)
        host.write_secret(name, re.sub(r"until = \d+", "until = 2999", text))
    idle.secrets = {"web1": "1" * 42 + "A=", "web2": "3" * 42 + "A="}
    relay = idle.start()
    web1, web2 = json.loads(relay.command("grants", "--json").ends(0))["hosts"]
    assert (web1["names"], web1["uses_old_secret"]) == ([f"example.com -> {NAME}"], True)
    assert (web2["names"], bool(web2["last_refusal"])) == ([f"**.preview.{ZONE}"], True)
    time.sleep(1.5)  # the relay reviews each record when it starts
    assert len(lab.account.txt()) == 2
    assert relay.change("httpreq", "web1", False, "_acme-challenge.example.com", VALUE)
    assert relay.change("rfc2136", "web2", False, f"_acme-challenge.a.preview.{ZONE}", OTHER)
    assert lab.account.txt() == []


def test_a_record_name_that_cannot_be_read_is_damage(host, idle):
    text = (STORED.with_name("format-3") / "hosts.ini.state").read_text()
    host.write_secret("hosts.ini.state", text.replace("*.preview", "*..preview"))
    idle.command("grants").ends(1, "hosts.ini.state is damaged")
