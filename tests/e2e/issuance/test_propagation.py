"""Tests of the wait for DNS propagation, on networks that block, intercept or lose queries."""

import itertools
import re
import time

import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import pytest

from certbot_dns_freens.freens import Challenge

from ...lab import network
from ...lab.account import NEVER
from ...lab.world import ZONE
from ..common import NAME, OTHER, STORED, VALUE, challenge_questions, many, solver

NOT_THE_RESOLVER = f"ip daddr != {network.RESOLVER}"
BOTH_SERVERS = f"ip daddr {{ {network.SERVER_A}, {network.SERVER_B} }}"


def assert_waits_for_slower_server(lab, host, **env):
    lab.account.lag["b"] = 3
    output = host.present(NAME, VALUE, **env).ends(0, "b.freens.ru is up to date")
    assert lab.served("a", NAME) == lab.served("b", NAME) == {VALUE}
    assert "warning" not in output
    assert challenge_questions(lab) == []


def start_router(lab, *, claims_authority=False):
    """Start a caching DNS router, and return the list in which it records the queried names."""
    asked = []

    def answer(query):
        asked.append(query.question[0].name.to_text())
        query.flags |= dns.flags.RD
        response = network.forward(query, network.RESOLVER)
        if claims_authority:
            response.flags |= dns.flags.AA
        return response

    lab.network.respond(network.ROUTER, answer)
    return asked


@pytest.mark.slow
def test_certbot_warns_and_waits_a_minute_when_port_53_is_blocked(lab, host):
    lab.network.drop(NOT_THE_RESOLVER)
    lab.account.lag["b"] = 55
    host.issue([ZONE]).ends(
        0, "Allow outgoing UDP and TCP traffic to port 53", "Waiting a fixed 60 s"
    )
    assert lab.api.calls("DELETE")[0].time - lab.api.calls("POST")[0].time >= 60
    assert challenge_questions(lab) == []
    assert lab.account.txt() == []


@pytest.mark.parametrize(
    ("match", "claims_authority"),
    [(NOT_THE_RESOLVER, False), (NOT_THE_RESOLVER, True), (BOTH_SERVERS, False)],
)
def test_intercepting_router_is_never_asked_for_the_challenge_name(
    lab, host, match, claims_authority
):
    asked = start_router(lab, claims_authority=claims_authority)
    lab.network.redirect(match, network.ROUTER)
    run = host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=2)
    run.ends(0, "a DNS cache intercepted the query to", "Waiting a fixed 2 s")
    assert time.monotonic() - lab.api.calls("POST")[0].time >= 2
    assert lab.account.txt() == [STORED]
    host.cleanup(NAME, VALUE).ends(0)
    assert asked
    assert [name for name in asked if "_acme" in name] == challenge_questions(lab) == []


def test_present_succeeds_when_firewall_refuses_every_query(lab, host):
    def refuse(query):
        response = dns.message.make_response(query)
        response.set_rcode(dns.rcode.REFUSED)
        return response

    lab.network.respond(network.ROUTER, refuse)
    lab.network.redirect(NOT_THE_RESOLVER, network.ROUTER)
    host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=1).ends(0, "Waiting a fixed 1 s")


def test_intercepting_router_is_not_asked_for_the_challenge_name_with_nameservers_setting(
    lab, host
):
    asked = start_router(lab)
    lab.network.redirect(NOT_THE_RESOLVER, network.ROUTER)
    env = {"FREENS_PROPAGATION_TIMEOUT": 2, "FREENS_NAMESERVERS": "a.freens.ru"}
    host.present(NAME, VALUE, **env).ends(0, "Cannot confirm that the records are published")
    assert set(asked) == {f"{ZONE}."}


def test_wait_uses_tcp_when_only_udp_is_intercepted(lab, host):
    asked = start_router(lab)
    lab.network.redirect(f"{NOT_THE_RESOLVER} meta l4proto udp", network.ROUTER)
    assert_waits_for_slower_server(lab, host)
    assert [name for name in asked if "_acme" in name] == []


def test_external_cname_is_followed_when_port_53_is_intercepted(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME _acme-challenge.main.{ZONE}."]
    lab.publish()
    start_router(lab)
    lab.network.redirect(NOT_THE_RESOLVER, network.ROUTER)
    host.present("_acme-challenge.example.com", VALUE, FREENS_PROPAGATION_TIMEOUT=1).ends(0)
    assert lab.account.txt() == [f"{ZONE}: _acme-challenge.main TXT {VALUE}"]
    host.cleanup("_acme-challenge.example.com", VALUE).ends(0)
    assert lab.account.txt() == []
    assert set(challenge_questions(lab)) == {"_acme-challenge.example.com."}


def test_failed_cname_lookup_is_not_reported_as_a_missing_cname(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME _acme-challenge.main.{ZONE}."]
    lab.publish()
    run = host.present("_acme-challenge.example.com", VALUE, FREENS_RESOLVERS=network.SPARE)
    assert "add the CNAME record" not in run.ends(
        1, "might be a CNAME that points to FreeNS, but this could not be checked"
    )
    assert lab.api.calls("POST") == []


def test_present_succeeds_when_the_resolver_is_down(lab, host):
    run = host.present(NAME, VALUE, FREENS_RESOLVERS=network.SPARE, FREENS_PROPAGATION_TIMEOUT=1)
    run.ends(0, "the resolver did not return the list of root name servers", "Waiting a fixed 1 s")


def test_second_resolver_is_used_when_the_first_is_down(lab, host):
    assert_waits_for_slower_server(
        lab, host, FREENS_RESOLVERS=f"{network.SPARE},{network.RESOLVER}:53"
    )


def test_wait_ignores_split_horizon_dns_and_search_domains(lab, host):
    asked = []

    def split_horizon(query):
        name = query.question[0].name.to_text()
        asked.append(name)
        if not name.endswith("example.com."):
            return network.forward(query, network.RESOLVER)
        response = dns.message.make_response(query)
        response.flags |= dns.flags.AA
        response.answer.append(
            dns.rrset.from_text(name, 60, "IN", "CNAME", "intranet.example.com.")
        )
        return response

    lab.network.respond(network.ROUTER, split_horizon)
    lab.network.resolv_conf.write_text(
        f"nameserver {network.ROUTER}\nsearch svc.cluster.local\noptions ndots:5\n"
    )
    assert_waits_for_slower_server(lab, host)
    # The C library resolves these names for the API connection.
    api_host_names = {"freens.ru.", "freens.ru.svc.cluster.local."}
    fallback_queries = {"com.", "tld.root."}  # These are also queried if the root servers are slow.
    assert set(asked) - api_host_names - fallback_queries == {
        ".",
        "ns.root.",
        "ns.example.net.",
        "a.freens.ru.",
        "b.freens.ru.",
    }


@pytest.mark.on_old_libraries
def test_wait_uses_tcp_when_udp_is_blocked(lab, host):
    lab.network.drop(f"{NOT_THE_RESOLVER} meta l4proto udp")
    assert_waits_for_slower_server(lab, host)


def test_wait_survives_udp_packet_loss_without_tcp(lab, host):
    lab.network.drop(f"{NOT_THE_RESOLVER} meta l4proto tcp")
    lab.network.drop(f"{NOT_THE_RESOLVER} meta l4proto udp numgen inc mod 3 0")
    assert_waits_for_slower_server(lab, host)


def test_wait_skips_unreachable_server_addresses(lab, host):
    lab.registrar["freens.ru."] += ["a AAAA 2001:db8::a", "b AAAA 2001:db8::b", "b A 127.0.0.9"]
    lab.publish()
    assert_waits_for_slower_server(lab, host)


def test_wait_lasts_until_every_address_of_a_server_has_the_value(lab, host):
    lab.registrar["freens.ru."] += [f"a A {network.SERVER_B}"]
    lab.delegate(ZONE, ["a.freens.ru."])
    lab.publish()
    lab.account.lag["b"] = 2
    host.present(NAME, VALUE).ends(0)
    assert lab.served("b", NAME) == {VALUE}


@pytest.mark.parametrize("down", ["a", "b"])
@pytest.mark.slow
def test_silent_server_is_skipped_after_ten_seconds(lab, host, down):
    lab.servers[down].stop()
    lab.account.lag[down] = NEVER
    host.present(NAME, VALUE).ends(
        0, f"Could not check the records on the name server {down}.freens.ru", "Continuing, because"
    )
    assert time.monotonic() - lab.api.calls("POST")[0].time >= 10


@pytest.mark.slow
def test_present_fails_when_one_server_is_silent_and_the_other_is_outdated(lab, host):
    lab.network.drop(f"ip daddr {network.SERVER_A}")
    lab.account.lag["b"] = NEVER
    run = host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=12)
    run.ends(1, "Still waiting for b.freens.ru", "missing on b.freens.ru.")
    assert lab.account.txt() == []


def test_non_authoritative_answer_does_not_confirm_the_record(lab, host):
    def answer_without_authority(query):
        response = network.forward(query, network.SERVER_A)
        if query.question[0].rdtype == dns.rdatatype.TXT:
            response.flags &= ~dns.flags.AA
        return response

    lab.network.respond(network.SPARE, answer_without_authority)
    env = {"FREENS_NAMESERVERS": network.SPARE, "FREENS_PROPAGATION_TIMEOUT": 2}
    assert "is up to date" not in host.present(NAME, VALUE, **env).ends(
        0, "gave a non-authoritative"
    )


@pytest.mark.on_old_libraries
@pytest.mark.slow
def test_wait_handles_ninety_old_values_that_do_not_fit_in_udp(lab, host):
    old = {f"{number:043}" for number in range(90)}
    lab.account.add(ZONE, *(f"_acme-challenge TXT {value}" for value in old))
    lab.publish()
    lab.account.lag["b"] = 1
    run = host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=12)
    run.ends(0, "b.freens.ru is up to date", "already has 90 TXT records", f"sweep --delete {ZONE}")
    assert lab.served("b", NAME) == old | {VALUE}
    host.cleanup(NAME, VALUE).ends(0)
    assert len(lab.account.txt()) == 90


def test_a_timeout_of_zero_skips_the_wait(lab, host):
    lab.account.lag.update(a=NEVER, b=NEVER)
    assert "Waiting" not in host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=0).ends(0)
    assert lab.account.txt() == [STORED]


def test_names_from_the_dns_are_shown_without_control_characters(lab, host):
    lab.registrar["example.com."] += [r"_acme-challenge CNAME \027[2J\010x.example.net."]
    lab.publish()
    output = host.present("_acme-challenge.example.com", VALUE).ends(1, r"\027[2j\010x.example.net")
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", output)


def test_wait_lasts_until_every_value_at_a_name_is_published(lab):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.publish()
    lab.account.lag.update(a=1, b=1)
    with solver() as freens:
        freens.present([Challenge(NAME, VALUE), Challenge(NAME, OTHER)])
    assert lab.served("a", NAME) == lab.served("b", NAME) == {VALUE, OTHER}


@pytest.mark.slow
def test_fixed_wait_applies_when_only_one_of_two_records_is_confirmed(lab):
    def silent_on_one_name(query):
        return None if b"n1" in query.question[0].name else network.forward(query, network.SERVER_A)

    lab.network.respond(network.SPARE, silent_on_one_name)
    lines = []
    env = {"FREENS_NAMESERVERS": network.SPARE, "FREENS_PROPAGATION_TIMEOUT": "14"}
    with solver(progress=lines.append, **env) as freens:
        assert freens.present(many(2)) == {network.SPARE: None}
    assert (
        "Waiting a fixed 14 s for the records to propagate, because this host cannot check them"
    ) in lines


@pytest.mark.parametrize(("count", "stale_one_in"), [(1, 2), (1, 5), (30, 2)])
def test_wait_includes_a_stale_replica_behind_the_same_address(lab, count, stale_one_in):
    turns = itertools.cycle([network.SERVER_B, *[network.SERVER_A] * (stale_one_in - 1)])
    lab.network.respond(network.SPARE, lambda query: network.forward(query, next(turns)))
    lab.account.lag["b"] = 4
    with solver(FREENS_NAMESERVERS=network.SPARE) as freens:
        freens.present(many(count))
    assert all(lab.served("b", name) == {value} for name, value in many(count))


@pytest.mark.slow
@pytest.mark.parametrize("client", ["plugin", "hooks"])
def test_second_host_waits_for_first_hosts_value_to_expire_from_ca_cache(lab, host, client):
    lab.account.add(ZONE, f"_acme-challenge TXT {OTHER}")
    lab.publish()
    # This simulates the first host's validation, which fills the CA's cache.
    assert network.ask(network.RESOLVER, NAME).answer
    run = (host.issue if client == "plugin" else host.issue_by_hooks)([ZONE, f"*.{ZONE}"])
    run.ends(0, f"{NAME} had a TXT value from another certificate request")
    assert lab.account.txt() == [f"{ZONE}: _acme-challenge TXT {OTHER}"]


@pytest.mark.slow
def test_deleted_value_on_a_slow_server_extends_the_wait_up_to_the_timeout(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {OTHER}")
    lab.publish()
    lab.account.lag["b"] = NEVER
    lab.account.delete(lab.account.zones[ZONE].records()[-1])
    run = host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=15)
    run.await_output("a.freens.ru is up to date")
    lab.account.catch_up()
    run.ends(0, "TXT value from another certificate request")
    assert time.monotonic() - lab.api.calls("POST")[0].time >= 15


def test_probe_record_from_a_recent_check_does_not_extend_the_wait(lab, host):
    lab.account.lag["b"] = 3
    host.command("freens-acme", "check", ZONE).ends(0)
    assert "more" not in host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=30).ends(0)


@pytest.mark.parametrize("closed", [False, True])
def test_min_wait_applies_whether_or_not_servers_can_be_queried(lab, host, closed):
    if closed:
        lab.network.drop(NOT_THE_RESOLVER)
    run = host.present(NAME, VALUE, FREENS_MIN_WAIT=4, FREENS_PROPAGATION_TIMEOUT=2)
    run.ends(0, "the minimum wait is 4 s")
    assert time.monotonic() - lab.api.calls("POST")[0].time >= 4
