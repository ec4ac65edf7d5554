"""`grant`, `revoke`, and the file that they keep."""

import base64
import os

import pytest

from ..e2e.common import NAME, VALUE
from ..lab.api import KEY
from ..lab.world import ZONE


def is_known(relay, name):
    return relay.rest(name, "GET", "/domains").ok


def test_the_file_is_private_and_keeps_comments_and_other_hosts(idle):
    idle.hosts.unlink()
    idle.grant("Web1", f"*.{ZONE}", ZONE.upper())
    secret = idle.secrets["Web1"]
    assert len(base64.b64decode(secret, validate=True)) == 32
    assert idle.hosts.read_text().endswith(f"[web1]\nsecret = {secret}\nnames =\n    {ZONE}\n")
    assert idle.hosts.stat().st_mode & 0o777 == 0o600
    idle.hosts.write_text(idle.hosts.read_text() + "# web2 is in the cellar\n")
    idle.hosts.chmod(0o640)
    with open(os.devnull, "w") as nowhere:
        for run in [idle.command("grant", f"h{n}", ZONE, stdout=nowhere) for n in range(4)]:
            run.ends(0)
    idle.command("revoke", "web1").ends(0)
    idle.command("revoke", "web1").ends(1, "has no host web1")
    text = idle.hosts.read_text()
    assert (text.count("[h"), "cellar" in text, secret in text, KEY in text) == (
        4,
        True,
        False,
        False,
    )
    assert idle.hosts.stat().st_mode & 0o777 == 0o640


def test_a_secret_that_cannot_be_printed_replaces_nothing(idle):
    idle.grant("web1", ZONE)
    before = idle.hosts.read_text()
    with open("/dev/full", "w") as full:
        idle.command("grant", "web1", ZONE, "--replace", stdout=full).ends(
            1, "Cannot write the output"
        )
    assert idle.hosts.read_text() == before
    assert list(idle.hosts.parent.glob(".hosts*")) == []


def test_a_new_grant_ends_the_old_secret_at_once(relay):
    relay.secrets["old"] = relay.secrets["web1"]
    assert "replaces the earlier secret" in relay.grant("web1", ZONE)
    assert (is_known(relay, "web1"), is_known(relay, "old")) == (True, False)


def test_a_damaged_file_grants_nothing_new_and_undoes_no_revocation(relay):
    relay.grant("web2", ZONE)
    assert is_known(relay, "web2")
    relay.secrets["new"] = "n" * 43 + "="
    kept = relay.hosts.read_text().partition("[web2]")[0]
    relay.hosts.write_text(f"{kept}[new]\nsecret = {relay.secrets['new']}\nnames = {ZONE}\noops\n")
    assert [is_known(relay, name) for name in ("web1", "web2", "new")] == [True, False, False]
    assert "hosts.ini, line 11, is out of place" in relay.process.output
    before = relay.hosts.read_text()
    relay.command("grant", "web3", ZONE).ends(1, "line 11")
    assert relay.hosts.read_text() == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[web1]\n", "", "line 3, is out of place"),
        ("secret =", "secrit =", "web1: It needs `secret = `"),
        ("=\nnames", "\nnames", "must be 32 bytes or more"),
        (ZONE, "https://x", "Item 1 of names"),
        (
            "names =",
            f"old_secret = {'o' * 43}=\nold_secret_until = 2030-01-31\nnames =",
            "its zone",
        ),
        ("[web1]", "[web 1]", "section 1"),
        ("names =", "names =\n[web1]\n", "repeats an earlier one"),
    ],
)
def test_the_relay_does_not_start_on_a_damaged_file(idle, old, new, cause):
    idle.grant("web1", ZONE)
    idle.hosts.write_text(idle.hosts.read_text().replace(old, new))
    idle.command("serve", "--http", "127.0.0.1:8080").ends(1, cause)


@pytest.mark.parametrize(("title", "cause"), [("WEB1", "repeats"), ("web2", "the same secret")])
def test_a_copied_section_needs_its_own_name_and_secret(idle, title, cause):
    idle.grant("web1", ZONE)
    text = idle.hosts.read_text()
    idle.hosts.write_text(text + text.replace("[web1]", f"[{title}]"))
    idle.command("serve", "--http", "127.0.0.1:8080").ends(1, cause)


def test_the_file_as_windows_saves_it(lab, idle):
    idle.grant("web1", ZONE)
    text = idle.hosts.read_text().replace(f"\n    {ZONE}", f' "*.{ZONE.upper()}., x.org" ; стенд')
    idle.hosts.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert idle.start().change("httpreq", "web1", True, NAME, VALUE)


def test_a_wildcard_cname_is_no_alias(lab, idle):
    lab.registrar["example.com."] += [f"* CNAME www.{ZONE}."]
    lab.account.add(ZONE, f"* CNAME www.{ZONE}")
    lab.publish()
    idle.command("grant", "web1", "shop.example.com").ends(
        1, "through a * CNAME, which is no alias"
    )
    assert f"at {NAME}," in idle.grant("web1", ZONE)
    reply = idle.start().httpreq("web1", "present", {"fqdn": f"www.{ZONE}.", "value": VALUE})
    assert (reply.status_code, "* CNAME, which is no alias" in reply.text) == (403, True)


def test_an_alias_into_another_hosts_name_is_warned_of(lab, idle):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME {NAME}."]
    lab.publish()
    idle.grant("web1", ZONE)
    assert "each can get the other's certificate" in idle.grant("web2", "example.com")


def test_an_alias_that_ends_at_a_wildcard_is_not_granted(lab, idle):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME *.{ZONE}."]
    lab.publish()
    idle.command("grant", "web1", "example.com").ends(1, "a wildcard", "a name of its own")
    assert idle.hosts.read_text() == ""


def test_a_name_whose_wildcard_covers_another_hosts_name_is_warned_of(idle):
    idle.grant("bank", f"bank.{ZONE}")
    assert f"*.{ZONE}, which covers bank.{ZONE}, of bank" in idle.grant("web", ZONE)
    assert f"web can get a certificate for *.{ZONE}" in idle.grant("shop", f"**.shop.{ZONE}")
    assert "warning" not in idle.grant("deep", f"a.b.{ZONE}")
