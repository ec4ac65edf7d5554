"""The relay's hosts file, and the `grant` and `revoke` commands that edit it."""

import base64
import os

import pytest

from ..e2e.common import NAME, VALUE
from ..lab.api import KEY
from ..lab.world import ZONE


def is_known(relay, name):
    return relay.rest(name, "GET", "/domains").ok


def test_hosts_file_is_private_and_edits_keep_comments_and_other_hosts(stopped_relay):
    stopped_relay.hosts.unlink()
    stopped_relay.grant("Web1", f"*.{ZONE}", ZONE.upper())
    secret = stopped_relay.secrets["Web1"]
    assert len(base64.b64decode(secret, validate=True)) == 32
    assert stopped_relay.hosts.read_text().endswith(
        f"[web1]\nsecret = {secret}\nnames =\n    {ZONE}\n"
    )
    assert stopped_relay.hosts.stat().st_mode & 0o777 == 0o600
    stopped_relay.hosts.write_text(stopped_relay.hosts.read_text() + "# web2 is in the cellar\n")
    stopped_relay.hosts.chmod(0o640)
    with open(os.devnull, "w") as nowhere:
        for run in [
            stopped_relay.command("grant", f"h{n}", ZONE, stdout=nowhere) for n in range(4)
        ]:
            run.ends(0)
    stopped_relay.command("revoke", "web1").ends(0)
    stopped_relay.command("revoke", "web1").ends(1, "Host web1 is not listed")
    text = stopped_relay.hosts.read_text()
    assert (text.count("[h"), "cellar" in text, secret in text, KEY in text) == (
        4,
        True,
        False,
        False,
    )
    assert stopped_relay.hosts.stat().st_mode & 0o777 == 0o640


def test_grant_changes_nothing_when_the_secret_cannot_be_printed(stopped_relay):
    stopped_relay.grant("web1", ZONE)
    before = stopped_relay.hosts.read_text()
    with open("/dev/full", "w") as full:
        stopped_relay.command("grant", "web1", ZONE, "--replace", stdout=full).ends(
            1, "Cannot write the output"
        )
    assert stopped_relay.hosts.read_text() == before
    assert list(stopped_relay.hosts.parent.glob(".hosts*")) == []


def test_replace_invalidates_the_previous_secret_immediately(relay):
    relay.secrets["old"] = relay.secrets["web1"]
    assert "now has a new secret" in relay.grant("web1", ZONE)
    assert (is_known(relay, "web1"), is_known(relay, "old")) == (True, False)


def test_invalid_hosts_file_adds_no_host_but_deleted_hosts_are_refused(relay):
    relay.grant("web2", ZONE)
    assert is_known(relay, "web2")
    relay.secrets["new"] = "n" * 43 + "="
    kept = relay.hosts.read_text().partition("[web2]")[0]
    relay.hosts.write_text(f"{kept}[new]\nsecret = {relay.secrets['new']}\nnames = {ZONE}\noops\n")
    assert [is_known(relay, name) for name in ("web1", "web2", "new")] == [True, False, False]
    assert f"Line 11 of {relay.hosts} has invalid syntax" in relay.process.output
    before = relay.hosts.read_text()
    relay.command("grant", "web3", ZONE).ends(1, "Line 11")
    assert relay.hosts.read_text() == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[web1]\n", "", "Line 3 of {path} has invalid syntax"),
        ("secret =", "secrit =", "[web1]: The section needs a `secret = ` line"),
        ("=\nnames", "\nnames", "must be at least 32 bytes"),
        (ZONE, "https://x", "Item 1 of the `names` setting"),
        (
            "names =",
            f"old_secret = {'o' * 43}=\nold_secret_until = 2030-01-31\nnames =",
            "with a time zone",
        ),
        ("[web1]", "[web 1]", "section 1"),
        ("names =", "names =\n[web1]\n", "repeats an earlier section"),
    ],
)
def test_relay_does_not_start_with_an_invalid_hosts_file(stopped_relay, old, new, cause):
    stopped_relay.grant("web1", ZONE)
    stopped_relay.hosts.write_text(stopped_relay.hosts.read_text().replace(old, new))
    stopped_relay.command("serve", "--http", "127.0.0.1:8080").ends(
        1, cause.format(path=stopped_relay.hosts)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_syntax_error_mentions_utf_16_only_for_a_utf_16_file(stopped_relay, encoding):
    stopped_relay.grant("web1", ZONE)
    text = stopped_relay.hosts.read_text()
    stopped_relay.hosts.write_text(f"{text}not a setting\n", encoding=encoding)
    output = stopped_relay.command("serve", "--http", "127.0.0.1:8080").ends(1, "invalid syntax")
    assert ("save it as UTF-8" in output) == (encoding != "utf-8")


@pytest.mark.parametrize(("title", "cause"), [("WEB1", "repeats"), ("web2", "the same secret")])
def test_relay_does_not_start_with_a_duplicate_host_name_or_secret(stopped_relay, title, cause):
    stopped_relay.grant("web1", ZONE)
    text = stopped_relay.hosts.read_text()
    stopped_relay.hosts.write_text(text + text.replace("[web1]", f"[{title}]"))
    stopped_relay.command("serve", "--http", "127.0.0.1:8080").ends(1, cause)


def test_hosts_file_with_bom_crlf_and_quotes_is_accepted(lab, stopped_relay):
    stopped_relay.grant("web1", ZONE)
    text = stopped_relay.hosts.read_text().replace(
        f"\n    {ZONE}", f' "*.{ZONE.upper()}., x.org" ; стенд'
    )
    stopped_relay.hosts.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert stopped_relay.start().change("httpreq", "web1", True, NAME, VALUE)


def test_target_of_a_wildcard_cname_is_neither_granted_nor_writable(lab, stopped_relay):
    lab.registrar["example.com."] += [f"* CNAME www.{ZONE}."]
    lab.account.add(ZONE, f"* CNAME www.{ZONE}")
    lab.publish()
    stopped_relay.command("grant", "web1", "shop.example.com").ends(
        1,
        f"CNAME record. That record sends the challenges of many domains to www.{ZONE}, so",
    )
    assert f"at {NAME}," in stopped_relay.grant("web1", ZONE)
    reply = stopped_relay.start().httpreq(
        "web1", "present", {"fqdn": f"www.{ZONE}.", "value": VALUE}
    )
    assert (reply.status_code, "may have followed a wildcard CNAME" in reply.text) == (403, True)


def test_grant_warns_when_two_hosts_share_a_cname_target(lab, stopped_relay):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME {NAME}."]
    lab.publish()
    stopped_relay.grant("web1", ZONE)
    warning = (
        "Hosts web2 and web1 can get certificates for each other's domains. Host web2 is granted "
        f"example.com, and host web1 is granted {ZONE}. Because of a CNAME record, both domains "
        f"have their TXT records at {NAME}."
    )
    assert warning in stopped_relay.grant("web2", "example.com")


def test_grant_warning_names_the_ungranted_domain_that_shares_the_record(lab, stopped_relay):
    lab.account.add(ZONE, f"_acme-challenge.shop CNAME {NAME}")
    lab.publish()
    warning = (
        f"Host web1 can also get certificates for shop.{ZONE}, which you did not grant. This is "
        f"because _acme-challenge.shop.{ZONE} is an alias (CNAME) of {NAME},"
    )
    assert warning in stopped_relay.grant("web1", ZONE)


def test_grant_refuses_a_cname_that_points_to_a_wildcard(lab, stopped_relay):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME *.{ZONE}."]
    lab.publish()
    stopped_relay.command("grant", "web1", "example.com").ends(
        1, "points to the wildcard", "a name that is not a wildcard"
    )
    assert stopped_relay.hosts.read_text() == ""


def test_grant_warns_when_a_wildcard_certificate_covers_another_hosts_name(stopped_relay):
    stopped_relay.grant("bank", f"bank.{ZONE}")
    assert (
        f"*.{ZONE}. That certificate is also valid for bank.{ZONE}, which is granted to host bank"
    ) in stopped_relay.grant("web", ZONE)
    assert f"web can get a certificate for *.{ZONE}" in stopped_relay.grant(
        "shop", f"**.shop.{ZONE}"
    )
    assert "warning" not in stopped_relay.grant("deep", f"a.b.{ZONE}")
