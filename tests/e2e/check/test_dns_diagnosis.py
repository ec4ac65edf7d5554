"""`freens-acme check` and issuance report the same, correct cause for each DNS fault.

Each fault is a function that breaks the lab's DNS. It returns the phrases to expect in the message,
and a function that follows the suggested fix as a user would.
"""

import json
from typing import Callable, NamedTuple

import dns.dnssec
import dns.message
import dns.name
import dns.rcode
import dns.rdatatype
import dns.rrset
import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519

from ...lab import network
from ...lab.world import FREENS, ZONE
from ..common import VALUE, challenge_questions

NONEXISTENT_SERVERS = ["ns1.freens.ru.", "ns2.freens.ru."]
STALE_DS = f"DS 4242 13 2 {'ab' * 32}"


class Case(NamedTuple):
    phrases: list
    # Applies the suggested fix. Its argument is the list of records that the finding printed.
    fix: Callable
    domain: str = ZONE
    # True if this host cannot be sure of the fault, so issuance only warns and lets the CA try.
    issuance_continues: bool = False


def delete_records(lab, kind, zone=ZONE):
    for record in lab.account.zones[zone].records():
        if record.type == kind:
            lab.account.delete(record)


def replace_in(zone_file):
    def fix(records):
        replaced = {tuple(record.split()[:2]) for record in records}
        zone_file[:] = [r for r in zone_file if tuple(r.split()[:2]) not in replaced] + records

    return fix


def behind_an_alias(lab, case):
    """Return the same case for a domain whose challenge name is a CNAME to the broken name."""
    lab.registrar["example.net."] += [f"_acme-challenge CNAME _acme-challenge.{case.domain}."]
    return case._replace(domain="example.net")


def nonexistent_servers(lab):
    lab.delegate(ZONE, NONEXISTENT_SERVERS)
    phrases = [
        "ns1.freens.ru, ns2.freens.ru",
        "name servers that do not exist",
        "In the parent zone example.com",
    ]
    return Case(phrases, replace_in(lab.registrar["example.com."]))


def nonexistent_servers_behind_an_alias(lab):
    return behind_an_alias(lab, nonexistent_servers(lab))


def nonexistent_servers_for_the_parent_zone(lab):
    lab.delegate("example.com", NONEXISTENT_SERVERS)
    phrases = [
        "zone example.com from its name servers",
        "has no address",
        "At the registrar of example.com",
    ]
    return Case(phrases, lambda _: lab.delegate("example.com", ["ns.example.net."]))


def old_ns_record_to_a_dead_server(lab, server="old.example.net."):
    lab.account.add(ZONE, f"_acme-challenge NS {server}")
    lab.old_provider.stop()
    phrases = [f"_acme-challenge.{ZONE}. NS {server}", "delete that NS record in FreeNS"]
    return Case(phrases, lambda _: delete_records(lab, "NS"))


def old_ns_record_to_a_nonexistent_server(lab):
    return old_ns_record_to_a_dead_server(lab, "gone.example.net.")


def old_ns_record_behind_an_alias(lab):
    return behind_an_alias(lab, old_ns_record_to_a_dead_server(lab, "a.freens.ru."))


def freens_does_not_answer(lab):
    lab.network.drop(f"ip daddr {{ {network.SERVER_A}, {network.SERVER_B} }}")
    phrases = [
        "(a.freens.ru, b.freens.ru) do not answer",
        'the parent zone "example.com" did answer.',
    ]
    return Case(phrases, lambda _: lab.network.reset(), issuance_continues=True)


def parent_zone_does_not_answer(lab):
    lab.network.drop(f"ip daddr {network.REGISTRAR}")
    phrases = [
        "servers of example.com (ns.example.net) do not answer",
        'the parent zone "com" did answer.',
    ]
    return Case(phrases, lambda _: lab.network.reset(), issuance_continues=True)


def alias_into_an_unregistered_domain(lab):
    lab.account.add(ZONE, "_acme-challenge CNAME acme.gone.net")
    phrases = [f"_acme-challenge.{ZONE} is an alias (CNAME) of acme.gone.net", "not registered"]
    return Case([*phrases, "delete that CNAME"], lambda _: delete_records(lab, "CNAME"))


def alias_into_a_deleted_zone(lab):
    lab.delegate("gone.example.com")
    lab.registrar["example.com."] += ["_acme-challenge.example.com. CNAME x.gone.example.com."]
    phrases = [
        "example.com is an alias (CNAME) of x.gone.example.com",
        "Cannot get an answer for the zone gone.example.com",
    ]
    return Case(phrases, replace_in(lab.registrar["example.com."]), "example.com")


def expired_domain(lab):
    lab.delegate("example.com", [])
    phrases = ["example.com is not registered, or is suspended", "renew it at its registrar"]
    return Case(phrases, lambda _: lab.delegate("example.com", ["ns.example.net."]))


def expired_domain_outside_the_account(lab):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    return expired_domain(lab)._replace(domain="example.com")


def domain_at_another_provider(lab):
    lab.account.add_zone("example.com", served=False)
    phrases = [
        "You can keep that DNS provider, and redirect just the challenges to FreeNS.",
        "This is safer than moving the whole domain (see docs/zone.md#move-a-whole-domain).",
    ]
    return Case(phrases, replace_in(lab.registrar["example.com."]), "example.com")


def domain_at_another_provider_and_no_other_zone(lab):
    case = domain_at_another_provider(lab)
    del lab.account.zones[ZONE]

    def fix(records):
        lab.account.add_zone("acme.example.com")
        case.fix(records)

    return case._replace(
        phrases=[
            "Add the zone acme.example.com to your FreeNS account. (2) At the DNS provider of "
            "example.com, add the NS records below, which delegate acme.example.com to FreeNS."
        ],
        fix=fix,
    )


def subdomain_at_another_provider(lab):
    lab.move_to_old_provider(ZONE)
    phrases = [
        "delegated to old.example.net",
        f"First copy the records of {ZONE}",
        "In the parent zone example.com",
    ]
    return Case(phrases, replace_in(lab.registrar["example.com."]))


def parents_provider_also_serves_the_zone(lab):
    lab.delegate(ZONE, [])
    lab.registrar[f"{ZONE}."] = []

    def fix(records):
        del lab.registrar[f"{ZONE}."]
        lab.registrar["example.com."] += records

    return Case(
        [
            "Instead, the DNS provider of example.com serves its own copy of the zone.",
            f"delete the other provider's copy of {ZONE}.",
        ],
        fix,
    )


def working_subzone_elsewhere(lab):
    elsewhere = ["@ NS old.example.net."]
    lab.account.add(ZONE, "sub NS old.example.net.")
    lab.old_provider.serve({f"sub.{ZONE}.": elsewhere})

    def fix(records):
        lab.old_provider.serve({f"sub.{ZONE}.": elsewhere + records})

    return Case(
        [f"is delegated to other name servers by `sub.{ZONE}. NS", "add the CNAME record below"],
        fix,
        f"sub.{ZONE}",
    )


def ds_record_of_an_unsigned_zone(lab):
    lab.registrar["example.com."] += [f"dev {STALE_DS}"]
    phrases = [
        f"{ZONE}. {STALE_DS}",
        "SERVFAIL",
        "In the parent zone example.com, delete the DS records",
    ]
    # The parent zone has no DS record, so resolvers may treat this zone as unsigned.
    return Case(phrases, lambda _: lab.registrar["example.com."].pop(), issuance_continues=True)


def ds_record_of_the_parent_zone(lab):
    lab.tlds["com."] += [f"example {STALE_DS}"]
    phrases = [f"example.com. {STALE_DS}", "At the registrar of example.com"]
    return Case(phrases, lambda _: lab.tlds["com."].pop())


def ds_record_of_the_zone_with_the_alias(lab):
    lab.tlds["net."] += [f"example {STALE_DS}"]
    return behind_an_alias(
        lab, Case([f"example.net. {STALE_DS}"], lambda _: lab.tlds["net."].pop())
    )


def check(host, domain, status):
    run = host.command("freens-acme", "check", "--json", "--no-probe", domain)
    findings = json.loads(run.ends(status))["findings"]
    return [finding for finding in findings if finding["status"] != "ok"]


@pytest.mark.parametrize(
    "fault",
    [
        *[
            nonexistent_servers,
            nonexistent_servers_behind_an_alias,
            nonexistent_servers_for_the_parent_zone,
        ],
        *[old_ns_record_to_a_dead_server, old_ns_record_to_a_nonexistent_server],
        *[old_ns_record_behind_an_alias, freens_does_not_answer, parent_zone_does_not_answer],
        *[alias_into_an_unregistered_domain, alias_into_a_deleted_zone],
        *[expired_domain, expired_domain_outside_the_account],
        *[domain_at_another_provider, domain_at_another_provider_and_no_other_zone],
        *[
            subdomain_at_another_provider,
            parents_provider_also_serves_the_zone,
            working_subzone_elsewhere,
        ],
        *[
            ds_record_of_an_unsigned_zone,
            ds_record_of_the_parent_zone,
            ds_record_of_the_zone_with_the_alias,
        ],
    ],
)
def test_check_and_issuance_report_the_cause_and_the_suggested_fix_works(lab, host, fault):
    case = fault(lab)
    lab.publish()
    name = f"_acme-challenge.{case.domain}"
    issuing = host.present(name, VALUE, FREENS_PROPAGATION_TIMEOUT=1)
    found = next(each for each in check(host, case.domain, 1) if each["status"] == "failure")
    assert found.keys() == {"name", "step", "status", "message", "fix", "records"}
    message = f"{found['message']} {found['fix']}"
    assert [phrase for phrase in case.phrases if phrase not in message] == [], message
    assert "port 53" not in issuing.ends(
        int(not case.issuance_continues), message, *found["records"]
    )
    assert len(lab.api.calls("POST")) == case.issuance_continues
    assert challenge_questions(lab) == []

    delete_records(lab, "TXT", *[] if ZONE in lab.account.zones else ["example.com"])
    case.fix(found["records"])
    lab.publish()
    assert check(host, case.domain, 0) == []
    host.present(name, VALUE).ends(0, "b.freens.ru is up to date")
    # Query the resolver that the CA uses.
    answer = network.ask(network.RESOLVER, name).answer
    assert answer[-1][0].strings == (VALUE.encode(),)


def test_check_warns_about_one_nonexistent_name_server(lab, host):
    lab.delegate(ZONE, [FREENS[0], NONEXISTENT_SERVERS[1]])
    lab.publish()
    [found] = check(host, ZONE, 0)
    assert "ns2.freens.ru, does not exist" in found["message"]
    host.present(f"_acme-challenge.{ZONE}", VALUE).ends(0, "has no address", "Continuing, because")
    replace_in(lab.registrar["example.com."])(found["records"])
    delete_records(lab, "TXT")
    lab.publish()
    assert check(host, ZONE, 0) == []


@pytest.mark.parametrize("denied", ["com.", ".", "a.freens.ru."])
def test_resolver_that_filters_some_names_does_not_change_the_result(lab, host, denied):
    lab.network.deny(lambda name: name == denied)
    lab.delegate(ZONE, [FREENS[0]])
    lab.publish()
    host.present(f"_acme-challenge.{ZONE}", VALUE).ends(0, "a.freens.ru is up to date")
    lab.delegate(ZONE, [])
    lab.publish()
    assert "is not delegated" in check(host, ZONE, 1)[0]["message"]


@pytest.mark.parametrize("server", [network.SERVER_A, network.REGISTRAR])
@pytest.mark.parametrize("rcode", [None, dns.rcode.SERVFAIL])
def test_check_fails_when_caa_queries_get_no_answer(lab, host, server, rcode):
    def anything_but_caa(query):
        if query.question[0].rdtype != dns.rdatatype.CAA:
            return network.forward(query, server)
        response = dns.message.make_response(query)
        response.set_rcode(rcode or 0)
        return rcode and response

    lab.network.impersonate(server, anything_but_caa)
    lab.network.impersonate(network.SERVER_B, anything_but_caa)
    lab.delegate(ZONE, FREENS if server == network.SERVER_A else FREENS[:1])
    lab.publish()
    [found] = [each for each in check(host, ZONE, 1) if each["status"] == "failure"]
    assert found["step"] == "caa"
    assert "The CA will refuse to issue if its own CAA query fails too" in found["message"]


@pytest.mark.parametrize(
    ("lifetime", "signer", "fault"),
    [
        (3600, 0, ""),
        (-60, 0, "has expired"),
        (3600, 1, "not signed with the key that its DS record refers to"),
    ],
)
@pytest.mark.on_old_libraries
def test_check_accepts_a_signed_zone_only_with_a_valid_signature(
    lab, host, lifetime, signer, fault
):
    keys = [ed25519.Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2)]
    public = [dns.dnssec.make_dnskey(key.public_key(), "ED25519", flags=257) for key in keys]
    origin = dns.name.from_text(ZONE)
    rrset = dns.rrset.from_rdata(origin, 60, *public)
    signature = dns.dnssec.sign(rrset, keys[signer], origin, public[signer], lifetime=lifetime)

    def signed(query):
        response = network.forward(query, network.SERVER_A)
        if query.question[0].rdtype == dns.rdatatype.DNSKEY:
            response.answer = [rrset, dns.rrset.from_rdata(origin, 60, signature)]
        return response

    for server in (network.SERVER_A, network.SERVER_B):
        lab.network.impersonate(server, signed)
    ds = dns.dnssec.make_ds(origin, public[0], "SHA256")
    lab.registrar["example.com."] += [f"dev {STALE_DS}", f"dev DS {ds}"]
    lab.publish()
    found = check(host, ZONE, int(bool(fault)))
    assert [fault in each["message"] for each in found] == [True] * bool(fault)


@pytest.mark.parametrize("wildcard", ["A 192.0.2.7", "CNAME lb.example.net."])
@pytest.mark.parametrize("domain", ["shop.example.com", "a.shop.example.com"])
def test_suggested_alias_keeps_wildcard_hosts_resolving_at_the_other_provider(
    lab, host, domain, wildcard
):
    lab.registrar["example.com."] += [f"* {wildcard}"]
    lab.registrar["example.net."] += ["lb A 192.0.2.7"]
    lab.publish()
    found = check(host, domain, 1)[0]
    lab.registrar["example.com."] += found["records"]
    lab.publish()
    assert check(host, domain, 0) == []
    for name in (domain, "shop.example.com", f"x.{domain}"):
        assert "192.0.2.7" in network.ask(network.RESOLVER, name, "A").to_text()


def test_check_suggests_only_the_alias_for_a_host_with_its_own_address(lab, host):
    lab.registrar["example.com."] += ["* A 192.0.2.7", "shop A 192.0.2.7"]
    lab.publish()
    assert len(check(host, "shop.example.com", 1)[0]["records"]) == 1


def test_longest_alias_advice_is_not_cut_off_for_a_long_domain_name(lab, host):
    """The advice has all four steps, because there is a wildcard and no delegated FreeNS zone."""
    domain = f"{'a' * 50}.{'b' * 50}.example.com"
    lab.registrar["example.com."] += ["* A 192.0.2.7"]
    lab.account.zones.clear()
    lab.publish()
    fix = check(host, domain, 1)[0]["fix"]
    assert f"(1) At the DNS provider of {domain}, add the first 4 records below." in fix
    assert "(4) " in fix
    assert fix.endswith("where the TXT record will be created.")
