"""Which records a host may see and change through the relay, in each protocol."""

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
def test_forbidden_changes_are_refused_and_never_reach_freens(lab, relay, protocol):
    lab.account.add(ZONE, f"_acme-challenge TXT {THIRD}", f"_acme-challenge.m CNAME end.{ZONE}")
    relay.grant("web1", ZONE, f"m.{ZONE}")
    relay.grant("web2", ZONE, f"shop.{ZONE}")
    assert relay.change(protocol, "web2", True, NAME, OTHER)
    assert relay.change(protocol, "web1", True, f"_acme-challenge.m.{ZONE}", VALUE)
    assert relay.change(protocol, "web1", False, f"end.{ZONE}", VALUE)
    # The record already exists, so this request must not make web1 its owner.
    assert relay.change(protocol, "web1", True, NAME, THIRD)
    assert {request.body["ttl"] for request in lab.api.calls("POST")} == {60}
    lab.account.delete(lab.account.zones[ZONE].records()[3])
    lab.account.add(ZONE, f"_acme-challenge.m CNAME {SHOP}")
    lab.api.reset()

    attempts = {
        "not granted to this host": (True, SHOP, VALUE),
        "not granted to this host.": (True, f"_acme-challenge.www.{ZONE}", VALUE),
        "may have followed a wildcard CNAME": (True, f"x.{NAME}", VALUE),
        "not a dns-01 digest": (True, NAME, "v=spf1"),
        "not a dns-01 digest.": (True, NAME, f"{VALUE}x"),
        "a record that it did not create": (False, NAME, OTHER),
        "a record that it did not create.": (False, NAME, THIRD),
        f"A CNAME or NS record has changed since you granted m.{ZONE} to this host. The CA now "
        f"looks for the TXT record at {SHOP},": (
            True,
            f"_acme-challenge.m.{ZONE}",
            VALUE,
        ),
        f"If the change is correct, run `freens-acme grant web1 m.{ZONE} --add`.": (
            True,
            f"end.{ZONE}",
            VALUE,
        ),
    }
    if protocol != "httpreq":  # httpreq has no field for the record type.
        attempts["Only TXT"] = (True, NAME, "192.0.2.9", "A")
        attempts["Only TXT records"] = (False, f"www.{ZONE}", "192.0.2.1", "A")
    for reason, attempt in attempts.items():
        before = relay.process.output
        assert relay.change(protocol, "web1", *attempt) is False
        [line] = relay.process.output.removeprefix(before).splitlines()
        assert line.startswith("warning: Refused a request from host web1 at 127.")
        assert f"for the name {attempt[1]}: " in line
        assert reason in line
    assert writes(lab) == []
    relay.command("revoke", "web2").ends(0)
    assert relay.change(protocol, "web2", True, SHOP, VALUE) is False
    relay.process.await_output(
        "Removed a record that host web2 had created, because the record is no longer allowed by "
        f'the host\'s grant: {NAME}. TXT "{OTHER}"'
    )
    assert [request.method for request in writes(lab)] == ["DELETE"]


def test_random_requests_change_only_the_hosts_own_granted_records(lab, relay):
    relay.grant("web2", ZONE.upper(), f"shop.{ZONE}")
    granted = {"web1": {NAME}, "web2": {NAME, SHOP}}
    lab.account.lag.update(a=NEVER, b=NEVER)
    lab.account.add(ZONE, f"_acme-challenge TXT {THIRD}")
    owners = {(NAME, THIRD): "the user"}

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


def test_record_listing_hides_private_data_and_other_hosts_records(lab, stopped_relay):
    lab.account.add_zone("private.example.com")
    lab.account.add(
        ZONE, f"_acme-challenge TXT {THIRD}", "@ TXT hush", "* TXT hush", "db A 10.0.0.1"
    )
    stopped_relay.grant("web1", ZONE, f"app.{ZONE}")
    stopped_relay.grant("web2", ZONE)
    relay = stopped_relay.start()
    assert relay.change("rest", "web1", True, NAME, VALUE)
    assert relay.change("rest", "web2", True, NAME, OTHER)
    [zone] = relay.rest("web1", "GET", "/domains").json()["domains"]
    records = relay.rest("web1", "GET", f"/domains/{zone['id']}/records").json()["records"]
    shown = sorted((record["name"], record["content"]) for record in records)
    assert shown == [("*", ""), ("_acme-challenge", VALUE)]
    private = lab.account.zones["private.example.com"].id
    assert relay.rest("web1", "GET", f"/domains/{private}/records").status_code == 403


def test_requests_without_the_hosts_own_secret_get_401(lab, relay):
    relay.grant("web2", ZONE)
    for key in ("", KEY, relay.secrets["web1"][:-2]):
        assert relay.http("GET", "/api/v1/domains", headers={"X-API-Key": key}).status_code == 401
    secret = relay.secrets["web1"]
    for login in (None, ("web1", KEY), ("web2", secret), (secret, "web1")):
        assert relay.http("POST", "/present", auth=login, json={}).status_code == 401
    # The `host` fixture fails the test if this secret appears in the relay's log.
    assert relay.change("rest", "web1", True, f"{secret}.{ZONE}", VALUE) is False
    assert relay.http("GET", "/healthz").status_code == 200


def test_rejected_api_key_gives_502_and_servfail_instead_of_401(lab, relay):
    lab.api.key = "another"
    reply = relay.httpreq("web1", "present", {"fqdn": NAME, "value": VALUE})
    assert (reply.status_code, "the relay's API key" in reply.text) == (502, True)
    update = relay.update("web1")
    update.add(f"{NAME}.", 60, "TXT", VALUE)
    assert relay.send(update) == "SERVFAIL"


@pytest.mark.parametrize("kind", ["TXT", None])
def test_deleting_rrset_or_name_keeps_another_hosts_value(lab, relay, kind):
    relay.grant("web2", ZONE)
    assert relay.change("rfc2136", "web2", True, NAME, VALUE)
    assert relay.change("rfc2136", "web1", True, NAME, OTHER)
    update = relay.update("web1", algorithm="hmac-sha512")
    update.delete(f"{NAME}.", *filter(None, [kind]))
    assert relay.send(update) == "NOERROR"
    assert lab.account.txt() == [STORED]


def test_invalid_dns_updates_are_refused_and_change_nothing(lab, relay, monkeypatch):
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
    assert "use hmac-sha256. The setting is tsigAlgorithm" in relay.process.output
    with monkeypatch.context() as clock:
        clock.setattr("time.time", lambda: 1e9)
        stale = adding(relay.update("web1")).to_wire()
    with pytest.raises(dns.tsig.PeerBadTime), socket.socket(type=socket.SOCK_DGRAM) as sock:  # noqa: PT012
        sock.sendto(stale, (network.RELAY, DNS_PORT))
        dns.query.receive_udp(sock, keyring=relay.update("web1").keyring)
    assert writes(lab) == []


@pytest.mark.parametrize("send_query", [dns.query.udp, dns.query.tcp])
def test_dns_listener_answers_only_soa_queries_for_granted_names(relay, send_query):
    def ask(name, kind="SOA"):
        return send_query(dns.message.make_query(name, kind), network.RELAY, 10, DNS_PORT)

    apex, below = ask(ZONE), ask(NAME)
    assert apex.flags & below.flags & dns.flags.AA
    assert (below.answer, below.authority) == ([], apex.answer)
    assert apex.answer[0].name.to_text() == f"{ZONE}."
    signed = dns.message.make_query(ZONE, "SOA")
    signed.use_tsig(relay.update("web1").keyring)
    assert relay.send(signed, send_query) == "NOERROR"
    for name, kind in [(NAME, "TXT"), ("example.net", "SOA"), (".", "NS")]:
        assert relay.send(dns.message.make_query(name, kind), send_query) == "REFUSED"


def test_relay_remembers_record_owners_after_it_is_killed(lab, stopped_relay):
    stopped_relay.grant("web1", ZONE)
    stopped_relay.grant("web2", ZONE)
    relay = stopped_relay.start()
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


def test_challenge_is_refused_after_the_delegation_is_removed(lab, relay):
    lab.delegate(ZONE, [])
    lab.publish()
    reply = relay.httpreq("web1", "present", {"fqdn": NAME, "value": VALUE})
    assert (reply.status_code, "CNAME or NS records for this name changed" in reply.text) == (
        403,
        True,
    )
    assert writes(lab) == []


def test_deleting_rrset_keeps_the_hosts_values_at_other_names(lab, relay):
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
def test_relay_replies_before_lego_times_out_when_the_api_hangs(lab, relay, method, times):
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
