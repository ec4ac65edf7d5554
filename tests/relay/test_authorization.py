"""What a host may see and change, over every protocol."""

import socket
import time

import dns.flags
import dns.message
import dns.query
import dns.tsig
import dns.update
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from ..e2e.common import NAME, OTHER, STORED, VALUE
from ..lab import network
from ..lab.account import NEVER
from ..lab.api import KEY
from ..lab.daemons import wait_until
from ..lab.relay import DNS_PORT, PLAIN
from ..lab.world import ZONE
from .common import PROTOCOLS, SHOP, THIRD


def writes(lab):
    return [request for request in lab.api.requests if request.method != "GET"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_forbidden_write_reaches_freens(lab, relay, protocol):
    lab.account.add(ZONE, f"_acme-challenge TXT {THIRD}", f"_acme-challenge.m CNAME end.{ZONE}")
    relay.grant("web1", ZONE, f"m.{ZONE}")
    relay.grant("web2", ZONE, f"shop.{ZONE}")
    assert relay.change(protocol, "web2", True, NAME, OTHER)
    assert relay.change(protocol, "web1", True, f"_acme-challenge.m.{ZONE}", VALUE)
    assert relay.change(protocol, "web1", False, f"end.{ZONE}", VALUE)
    assert relay.change(protocol, "web1", True, NAME, THIRD)  # which does not make it web1's
    assert {request.body["ttl"] for request in lab.api.calls("POST")} == {60}
    lab.account.delete(lab.account.zones[ZONE].records()[3])
    lab.account.add(ZONE, f"_acme-challenge.m CNAME {SHOP}")
    lab.api.reset()

    attempts = {
        "not in this host's grant": (True, SHOP, VALUE),
        "not in this host's grant.": (True, f"_acme-challenge.www.{ZONE}", VALUE),
        "which is no alias": (True, f"x.{NAME}", VALUE),
        "not a dns-01 digest": (True, NAME, "v=spf1"),
        "not a dns-01 digest:": (True, NAME, f"{VALUE}x"),
        "not this host's": (False, NAME, OTHER),
        "not this host's.": (False, NAME, THIRD),
        "alias has moved": (True, f"_acme-challenge.m.{ZONE}", VALUE),
        "alias has moved,": (True, f"end.{ZONE}", VALUE),
    }
    if protocol != "httpreq":  # which has no way to name a type
        attempts["Only TXT"] = (True, NAME, "192.0.2.9", "A")
        attempts["Only TXT records"] = (False, f"www.{ZONE}", "192.0.2.1", "A")
    for reason, attempt in attempts.items():
        before = relay.process.output
        assert relay.change(protocol, "web1", *attempt) is False
        [line] = relay.process.output.removeprefix(before).splitlines()
        assert line.startswith("warning: web1 at 127.")
        assert f"refused {attempt[1]}: " in line
        assert reason in line
    assert writes(lab) == []
    relay.command("revoke", "web2").ends(0)
    assert relay.change(protocol, "web2", True, SHOP, VALUE) is False
    relay.process.await_output(f'web2: removed {NAME}. TXT "{OTHER}", since its grant has ended')
    assert [request.method for request in writes(lab)] == ["DELETE"]


def test_any_sequence_of_requests_changes_only_the_hosts_own_granted_digests(lab, relay):
    relay.grant("web2", ZONE.upper(), f"shop.{ZONE}")
    granted = {"web1": {NAME}, "web2": {NAME, SHOP}}
    lab.account.lag.update(a=NEVER, b=NEVER)
    lab.account.add(ZONE, f"_acme-challenge TXT {THIRD}")
    owners = {(NAME, THIRD): "a person"}

    @settings(max_examples=150)
    @given(
        st.sampled_from(PROTOCOLS),
        st.sampled_from(list(granted)),
        st.booleans(),
        st.sampled_from([NAME, NAME, SHOP, f"x.{NAME}", f"_acme-challenge.x.shop.{ZONE}"]),
        st.sampled_from([VALUE, OTHER, THIRD, VALUE[:-1], "=" * 43]),
        st.integers(),
    )
    def step(protocol, host, adds, name, value, _):
        relay.change(protocol, host, adds, name, value)
        if name in granted[host] and value in (VALUE, OTHER, THIRD):
            if adds:
                owners.setdefault((name, value), host)
            elif owners.get((name, value)) == host:
                del owners[name, value]
        expected = [f"{ZONE}: {n.removesuffix(f'.{ZONE}')} TXT {v}" for n, v in owners]
        assert lab.account.txt() == sorted(expected)

    step()
    assert len(lab.api.calls("DELETE")) > 1


def test_listings_show_the_hosts_own_and_little_else(lab, idle):
    lab.account.add_zone("private.example.com")
    lab.account.add(
        ZONE, f"_acme-challenge TXT {THIRD}", "@ TXT hush", "* TXT hush", "db A 10.0.0.1"
    )
    idle.grant("web1", ZONE, f"app.{ZONE}")
    idle.grant("web2", ZONE)
    relay = idle.start()
    assert relay.change("rest", "web1", True, NAME, VALUE)
    assert relay.change("rest", "web2", True, NAME, OTHER)
    [zone] = relay.rest("web1", "GET", "/domains").json()["domains"]
    records = relay.rest("web1", "GET", f"/domains/{zone['id']}/records").json()["records"]
    shown = sorted((record["name"], record["content"]) for record in records)
    assert shown == [("*", ""), ("_acme-challenge", VALUE)]
    private = lab.account.zones["private.example.com"].id
    assert relay.rest("web1", "GET", f"/domains/{private}/records").status_code == 403


def test_only_a_hosts_own_secret_opens_the_relay(lab, relay):
    relay.grant("web2", ZONE)
    for key in ("", KEY, relay.secrets["web1"][:-2]):
        assert relay.http("GET", "/api/v1/domains", headers={"X-API-Key": key}).status_code == 401
    secret = relay.secrets["web1"]
    for login in (None, ("web1", KEY), ("web2", secret), (secret, "web1")):
        assert relay.http("POST", "/present", auth=login, json={}).status_code == 401
    assert relay.change("rest", "web1", True, f"{secret}.{ZONE}", VALUE) is False  # and not logged
    assert relay.http("GET", "/healthz").status_code == 200


def test_a_rejected_account_key_is_not_blamed_on_the_host(lab, relay):
    lab.api.key = "another"
    reply = relay.httpreq("web1", "present", {"fqdn": NAME, "value": VALUE})
    assert (reply.status_code, "the relay's own key" in reply.text) == (502, True)
    update = relay.update("web1")
    update.add(f"{NAME}.", 60, "TXT", VALUE)
    assert relay.send(update) == "SERVFAIL"


@pytest.mark.parametrize("kind", ["TXT", None])
def test_deleting_the_rrset_or_the_name_spares_the_other_hosts_value(lab, relay, kind):
    relay.grant("web2", ZONE)
    assert relay.change("rfc2136", "web2", True, NAME, VALUE)
    assert relay.change("rfc2136", "web1", True, NAME, OTHER)
    update = relay.update("web1", algorithm="hmac-sha512")
    update.delete(f"{NAME}.", *filter(None, [kind]))
    assert relay.send(update) == "NOERROR"
    assert lab.account.txt() == [STORED]


def test_updates_that_change_nothing(lab, relay, monkeypatch):
    def adding(update):
        update.add(f"{NAME}.", 60, "TXT", VALUE)
        return update

    mixed = adding(relay.update("web1"))
    mixed.add(f"{SHOP}.", 60, "TXT", VALUE)
    conditional = adding(relay.update("web1"))
    conditional.absent(f"{NAME}.")
    forged = adding(dns.update.UpdateMessage(ZONE, keyring=dns.tsig.Key("web1", b"x" * 32)))
    assert relay.send(mixed) == relay.send(adding(dns.update.UpdateMessage(ZONE))) == "REFUSED"
    assert relay.send(conditional) == "NOTIMP"
    assert relay.send(adding(relay.update("web1", "example.net"))) == "NOTZONE"
    assert relay.send(forged) == "PeerBadSignature"
    for weak in (dns.tsig.HMAC_MD5, dns.tsig.HMAC_SHA1):
        assert relay.send(adding(relay.update("web1", algorithm=weak))) == "PeerBadKey"
    assert "Set it to hmac-sha256: tsigAlgorithm" in relay.process.output
    with monkeypatch.context() as clock:
        clock.setattr("time.time", lambda: 1e9)
        stale = adding(relay.update("web1")).to_wire()
    with pytest.raises(dns.tsig.PeerBadTime), socket.socket(type=socket.SOCK_DGRAM) as sock:  # noqa: PT012
        sock.sendto(stale, (network.RELAY, DNS_PORT))
        dns.query.receive_udp(sock, keyring=relay.update("web1").keyring)
    assert writes(lab) == []


@pytest.mark.parametrize("way", [dns.query.udp, dns.query.tcp])
def test_it_answers_soa_queries_and_nothing_else(relay, way):
    def ask(name, kind="SOA"):
        return way(dns.message.make_query(name, kind), network.RELAY, 10, DNS_PORT)

    apex, below = ask(ZONE), ask(NAME)
    assert apex.flags & below.flags & dns.flags.AA
    assert (below.answer, below.authority) == ([], apex.answer)
    assert apex.answer[0].name.to_text() == f"{ZONE}."
    signed = dns.message.make_query(ZONE, "SOA")
    signed.use_tsig(relay.update("web1").keyring)
    assert relay.send(signed, way) == "NOERROR"
    for name, kind in [(NAME, "TXT"), ("example.net", "SOA"), (".", "NS")]:
        assert relay.send(dns.message.make_query(name, kind), way) == "REFUSED"


def test_a_relay_killed_in_mid_issuance_still_knows_whose_records_are_whose(lab, idle):
    idle.grant("web1", ZONE)
    idle.grant("web2", ZONE)
    relay = idle.start()
    assert relay.change("httpreq", "web2", True, NAME, VALUE)
    lab.api.fail("POST", "hang", stored=True, times=1)
    update = relay.update("web1")
    update.add(f"{NAME}.", 60, "TXT", OTHER)
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(update.to_wire(), (network.RELAY, DNS_PORT))
    wait_until(lambda: len(lab.account.txt()) == 2, "the record")
    relay.process.kill()
    relay.process.wait()

    relay.start()
    assert relay.change("httpreq", "web1", False, NAME, VALUE) is False
    assert relay.change("rest", "web1", False, NAME, OTHER)
    assert lab.account.txt() == [STORED]


def test_a_name_that_has_lost_its_delegation_cannot_be_written(lab, relay):
    lab.delegate(ZONE, [])
    lab.publish()
    reply = relay.httpreq("web1", "present", {"fqdn": NAME, "value": VALUE})
    assert (reply.status_code, "delegation has gone" in reply.text) == (403, True)
    assert writes(lab) == []


def test_deleting_the_rrset_spares_the_hosts_values_at_its_other_names(lab, relay):
    relay.grant("web1", ZONE, f"shop.{ZONE}")
    assert relay.change("rfc2136", "web1", True, NAME, VALUE)
    assert relay.change("rfc2136", "web1", True, SHOP, OTHER)
    update = relay.update("web1")
    update.delete(f"{SHOP}.", "TXT")
    assert relay.send(update) == "NOERROR"
    assert lab.account.txt() == [STORED]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("times", [1, 99])
def test_a_call_that_hangs_is_answered_before_lego_gives_up(lab, relay, method, times):
    lab.api.fail(method, "hang", times=times)
    login = ("web1", relay.secrets["web1"])
    url = f"http://{network.RELAY}:{PLAIN}/present"
    reply = requests.post(url, json={"fqdn": NAME, "value": VALUE}, auth=login, timeout=29)
    assert reply.status_code == (200 if times == 1 else 502)
    lab.api.faults.clear()
    relay.httpreq("web1", "cleanup", {"fqdn": NAME, "value": VALUE})
    creates = len(lab.api.calls("POST"))
    time.sleep(10)
    assert (len(lab.api.calls("POST")), lab.account.txt()) == (creates, [])
