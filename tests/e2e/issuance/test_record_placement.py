"""The zone and the name at which a challenge's TXT record is created, including through CNAMEs."""

import dns.flags
import dns.message
import dns.rdatatype
import dns.rrset
import pytest

from ...lab import network
from ...lab.world import FREENS, IDN_ZONE, ZONE
from ..common import NAME, NO_WAIT, STORED, VALUE, challenge_questions, names_written


def present_and_clean_up(lab, host, name, expected, **env):
    """Assert that a challenge is created at `expected` ("ZONE: NAME"), and then removed."""
    output = host.present(name, VALUE, **env).ends(0, "a.freens.ru is up to date")
    assert lab.account.txt() == [f"{expected} TXT {VALUE}"]
    host.cleanup(name, VALUE, **env).ends(0)
    assert lab.account.txt() == []
    assert challenge_questions(lab) == []
    return output


def assert_refused(lab, host, name, *phrases, **env):
    host.present(name, VALUE, **env).ends(1, *phrases)
    assert lab.api.calls("POST") == []


@pytest.mark.parametrize("order", [1, -1])
def test_record_goes_in_the_most_specific_zone_that_matches_whole_labels(lab, host, order):
    lab.account.reset()
    for zone in ["example.com", "v.example.com", ZONE][::order]:
        lab.account.add_zone(zone)
    lab.delegate("example.com")
    lab.publish()
    present_and_clean_up(
        lab, host, f"_ACME-Challenge.App.{ZONE.upper()}.", f"{ZONE}: _acme-challenge.app"
    )


@pytest.mark.parametrize("apex_is_empty", [False, True])
def test_the_challenge_name_can_be_the_zone(lab, host, apex_is_empty):
    zone = "_acme-challenge.example.com"
    lab.api.apex_is_empty = apex_is_empty
    lab.account.add_zone(zone)
    lab.delegate(zone)
    lab.publish()
    present_and_clean_up(lab, host, zone, f"{zone}: @")


@pytest.mark.parametrize("listed_as", ["пример.рф", IDN_ZONE, "ПРИМЕР.РФ"])
def test_idn_zone_is_found_in_either_spelling_and_invalid_zone_names_are_ignored(
    lab, host, listed_as
):
    for name in ["", "bad..name", "x" * 99, "\\999", listed_as]:
        lab.account.add_zone(name, served=name == listed_as)
    lab.delegate(IDN_ZONE)
    lab.publish()
    present_and_clean_up(
        lab, host, "_acme-challenge.тест.пример.рф", f"{listed_as}: _acme-challenge.xn--e1aybc"
    )


def test_present_accepts_a_name_that_does_not_start_with_acme_challenge(lab, host):
    present_and_clean_up(
        lab, host, f"_abc234._acme-challenge.{ZONE}", f"{ZONE}: _abc234._acme-challenge"
    )


@pytest.mark.on_old_libraries
def test_present_follows_a_cname_chain_in_and_out_of_the_account(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME first.{ZONE}."]
    lab.account.add(ZONE, "First CNAME hop.example.net")
    lab.registrar["example.net."] += [f"hop CNAME last.{ZONE}."]
    lab.publish()
    present_and_clean_up(lab, host, "_acme-challenge.example.com", f"{ZONE}: last")


def test_present_follows_a_cname_from_another_freens_account(lab, host):
    lab.account.add_zone("main.example.com", f"_acme-challenge CNAME main.{ZONE}", listed=False)
    lab.delegate("main.example.com")
    lab.publish()
    present_and_clean_up(lab, host, "_acme-challenge.main.example.com", f"{ZONE}: main")


def test_present_follows_the_public_cname_and_ignores_an_undelegated_zone(lab, host):
    lab.account.add_zone("example.com")
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    lab.publish()
    present_and_clean_up(lab, host, "_acme-challenge.example.com", f"{ZONE}: main")


def test_present_does_not_follow_a_wildcard_cname_for_the_apex(lab, host):
    lab.account.add(ZONE, "* CNAME lb.example.net")
    lab.publish()
    assert "warning" not in present_and_clean_up(lab, host, NAME, f"{ZONE}: _acme-challenge")


def test_a_cname_loop_is_an_error(lab, host):
    lab.account.add(ZONE, "_acme-challenge CNAME hop.example.net")
    lab.registrar["example.net."] += [f"hop CNAME {NAME}."]
    lab.publish()
    assert_refused(lab, host, NAME, f"CNAME loop: {NAME} -> hop.example.net -> {NAME}")


def test_ten_aliases_work_and_eleven_are_refused(lab, host):
    lab.account.add(ZONE, *(f"c{hop} CNAME c{hop + 1}.{ZONE}" for hop in range(11)))
    lab.publish()
    assert_refused(lab, host, f"c0.{ZONE}", "more than 10 CNAME records")
    present_and_clean_up(lab, host, f"c1.{ZONE}", f"{ZONE}: c11")


def test_endless_referrals_are_refused(lab, host):
    name = "_acme-challenge." + "x." * 30 + "deep.example.com."
    depth = iter(range(5, 99))

    def refer(query):
        response, question = dns.message.make_response(query), query.question[0]
        if question.rdtype == dns.rdatatype.SOA:
            response.flags |= dns.flags.AA
        else:
            child = question.name.split(next(depth))[1]
            response.authority.append(
                dns.rrset.from_text(child, 60, "IN", "NS", "far.example.net.")
            )
        return response

    lab.network.respond(network.SPARE, refer)
    lab.registrar["example.net."] += [f"far A {network.SPARE}"]
    lab.delegate("deep.example.com", ["far.example.net."])
    lab.publish()
    assert_refused(lab, host, name, "the limit of 16 referrals")


# A registrar produces the second name if the user forgets the final dot of a.freens.ru.
@pytest.mark.parametrize("server", ["old.example.net.", "a.freens.ru.example.com."])
def test_zone_delegated_elsewhere_is_refused_and_the_ns_records_are_printed(lab, host, server):
    lab.move_to_old_provider(ZONE)
    lab.delegate(ZONE, [server])
    lab.publish()
    assert_refused(lab, host, NAME, "delegated to", f"{ZONE}. NS a.freens.ru.")
    host.cleanup(NAME, VALUE).ends(0, "Nothing to remove")


def test_missing_delegation_is_reported_although_a_wildcard_cname_matches(lab, host):
    lab.delegate(ZONE, [])
    lab.registrar["example.com."] += ["* CNAME lb.example.net."]
    lab.publish()
    assert_refused(lab, host, NAME, "is not delegated", f"{ZONE}. NS b.freens.ru.")


@pytest.mark.parametrize("server", ["old.example.net.", "a.freens.ru."])
def test_a_subzone_delegated_out_of_the_account_is_refused(lab, host, server):
    lab.account.add(ZONE, f"sub NS {server}")
    lab.old_provider.serve({f"sub.{ZONE}.": []})
    if server in FREENS:
        lab.account.add_zone(f"sub.{ZONE}", listed=False)
    lab.publish()
    assert_refused(
        lab,
        host,
        f"_acme-challenge.sub.{ZONE}",
        f"because the name is delegated to other name servers by `sub.{ZONE}. NS",
        "The delegated zone may be at another DNS provider",
    )


def test_a_zone_that_freens_does_not_serve_is_refused(lab, host):
    lab.account.add_zone(ZONE, served=False, active=False)
    lab.publish()
    assert_refused(lab, host, NAME, "do not serve that zone", "REFUSED", "is_active")


def test_an_inactive_zone_that_is_served_works(lab, host):
    lab.account.zones[ZONE].active = False
    present_and_clean_up(lab, host, NAME, f"{ZONE}: _acme-challenge")


def test_name_server_with_a_freens_ip_address_counts_as_freens(lab, host):
    lab.registrar["example.com."] += [f"ns1 A {network.SERVER_A}"]
    lab.registrar["example.net."] += [f"ns2 A {network.SERVER_B}"]
    lab.delegate(ZONE, ["ns1.example.com.", "ns2.example.net."])
    lab.publish()
    output = host.present(NAME, VALUE).ends(
        0, "ns1.example.com is up to date", "ns2.example.net is up to date"
    )
    assert "warning" not in output


def test_timeout_reports_the_other_providers_server_in_a_mixed_delegation(lab, host):
    lab.move_to_old_provider(ZONE, also=FREENS)
    lab.publish()
    run = host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=2)
    run.ends(1, "missing on old.example.net.", "so that only these remain")
    assert lab.account.txt() == []


def test_cleanup_works_after_the_delegation_has_gone(lab, host):
    host.present(NAME, VALUE).ends(0)
    lab.delegate(ZONE, [])
    lab.publish()
    host.cleanup(NAME, VALUE).ends(0)
    assert lab.account.txt() == []


def test_the_zone_setting_confines_writes_to_that_zone(lab, host):
    lab.account.add_zone("other.example.com")
    lab.delegate("other.example.com")
    lab.publish()
    assert_refused(
        lab,
        host,
        NAME,
        "is not in the zone other.example.com, which is the only zone",
        FREENS_ZONE="other.example.com",
    )
    assert_refused(
        lab, host, NAME, "not in your FreeNS account", "FREENS_ZONE", FREENS_ZONE="none.example.com"
    )
    present_and_clean_up(
        lab, host, NAME, f"{ZONE}: _acme-challenge", FREENS_ZONE="Dev.Example.com."
    )


def test_the_nameservers_setting_replaces_the_delegation(lab, host):
    lab.delegate(ZONE, [])
    lab.publish()
    run = host.present(NAME, VALUE, FREENS_NAMESERVERS=f"a.freens.ru, {network.SERVER_B}:5353")
    run.ends(0, "a.freens.ru is up to date", f"{network.SERVER_B}:5353 is up to date")
    assert lab.account.txt() == [STORED]


def test_allow_hiding_warns_about_the_outage_before_creating_the_record(lab, host):
    lab.account.add(ZONE, "* A 192.0.2.7")
    lab.publish()
    name = f"_acme-challenge.app.{ZONE}"
    output = host.present(name, VALUE, FREENS_ALLOW_HIDING="yes").ends(
        0, f"will stop app.{ZONE}", f"wildcard *.{ZONE}"
    )
    assert output.index("warning") < output.index("Adding")
    assert names_written(lab) == ["_acme-challenge.app"]
    assert not network.ask(network.SERVER_A, f"app.{ZONE}", "A").answer


def test_name_server_under_a_similar_domain_does_not_count_as_freens(lab, host):
    lab.old_provider.serve({f"{ZONE}.": []})
    lab.tlds["ru."] += ["evilfreens NS ns.example.net."]
    lab.registrar["evilfreens.ru."] = [f"a A {network.OLD_PROVIDER}"]
    lab.delegate(ZONE, ["a.evilfreens.ru."])
    lab.publish()
    assert_refused(lab, host, NAME, "delegated to a.evilfreens.ru, not to FreeNS", **NO_WAIT)


def test_glue_from_outside_the_parents_zone_is_ignored(lab, host):
    def with_false_glue(query):
        response = network.forward(query, network.REGISTRAR)
        response.additional = [
            dns.rrset.from_text(server, 60, "IN", "A", network.OLD_PROVIDER) for server in FREENS
        ]
        return dns.message.from_wire(response.to_wire())

    lab.old_provider.serve({f"{ZONE}.": []})
    lab.network.impersonate(network.REGISTRAR, with_false_glue)
    present_and_clean_up(lab, host, NAME, f"{ZONE}: _acme-challenge", FREENS_PROPAGATION_TIMEOUT=5)


@pytest.mark.parametrize("listed_as", ["straße.example.com", "xn--strae-oqa.example.com"])
@pytest.mark.on_old_libraries
def test_idn_with_a_sharp_s_is_not_converted_to_ss(lab, host, listed_as):
    lab.account.add_zone("strasse.example.com")
    lab.account.add_zone(listed_as)
    for zone in ("strasse.example.com", "xn--strae-oqa.example.com"):
        lab.delegate(zone)
    lab.publish()
    present_and_clean_up(
        lab, host, "_acme-challenge.Straße.example.com", f"{listed_as}: _acme-challenge"
    )


def test_cleanup_follows_a_cname_after_the_target_zone_is_undelegated(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    lab.account.add(ZONE, f"main TXT {VALUE}")
    lab.delegate(ZONE, [])
    lab.publish()
    host.cleanup("_acme-challenge.example.com", VALUE).ends(0, "Removed 1")
