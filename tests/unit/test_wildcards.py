"""Whether a TXT record goes at the challenge name or at a wildcard, given the zone's records."""

import pytest

from certbot_dns_freens.freens.diagnosis.wildcards import (
    describe_avoided_outage,
    explain_wildcard_refusal,
)
from certbot_dns_freens.freens.preflight import preview_refusals, wildcard_refusals

from .zones import DIGEST, name, place


@pytest.mark.parametrize(
    ("records", "text", "fix"),
    [
        (["* A 1"], "_acme-challenge.app", ["app A 1", "*.app A 1"]),
        (["* A 1", "* AAAA 2"], "_x.app", ["app A 1", "app AAAA 2", "*.app A 1", "*.app AAAA 2"]),
        (["* A 1"], "_acme-challenge.a.b", ["b A 1", "*.b A 1", "a.b A 1", "*.a.b A 1"]),
        (["* A 1", "*.b A 2"], "_acme-challenge.a.b", ["a.b A 2", "*.a.b A 2"]),
        (["* A 1"], "alias-target", ["alias-target A 1", "*.alias-target A 1"]),
        # The records are suggested even if a leftover has already taken the host offline.
        (["* A 1", f"_acme-challenge.a TXT {'x' * 43}"], "_acme-challenge.a", ["a A 1", "*.a A 1"]),
        (["* A 1"], "_acme-challenge", []),
        (["* A 1"], "@", []),
        (["* A 1", "app TXT hello"], "_acme-challenge.app", []),
        (["* A 1", "deep.app A 2"], "_acme-challenge.app", []),
        (["* A 1", "b A 2"], "_acme-challenge.a.b", []),
        (["www A 1"], "_acme-challenge.app", []),
    ],
)
def test_suggested_records_keep_the_hosts_under_a_wildcard_resolving(records, text, fix):
    conflict = place(text, records).conflict
    printed = explain_wildcard_refusal(conflict, conflict.wildcard, "").records if conflict else []
    assert [line.replace(".z.test.", "") for line in printed] == fix


@pytest.mark.parametrize(
    ("records", "text", "record_name"),
    [
        ([], "%.app", "%.app"),
        (["* A 1"], "%", "%"),
        (["* A 1"], "%.app", "*"),
        (["* A 1"], "%.a.b", "*"),
        (["* A 1"], "alias-target", "*"),
        (["* MX 1"], "%.app", "*"),
        (["* A 1", "app A 2"], "%.app", "%.app"),
        (["* A 1", "*.b A 2"], "%.x.a.b", "*.b"),
        (["* A 1", "b A 2"], "%.a.b", "%.a.b"),
        (["* A 1", f"* TXT {DIGEST}"], "%.app", "*"),
        (["* A 1", f"%.shop TXT {DIGEST}"], "%.app", "*"),
        (["* A 1", f"%.app TXT {DIGEST}"], "%.app", "%.app"),
        (["* CNAME x", f"%.x.app TXT {DIGEST}"], "%.app", "%.app"),
        ([f"* TXT {DIGEST}"], "%.app", "%.app"),
    ],
)
def test_record_goes_at_the_wildcard_only_to_keep_a_host_resolving(records, text, record_name):
    placement = place(text, records)
    assert (placement.record_name, preview_refusals([placement])) == (name(record_name), {})
    assert place(text, records, allow_hiding=True).record_name == name(text)


@pytest.mark.parametrize(
    ("records", "count", "reason"),
    [
        (["* A 1"], 64, None),
        (["* A 1"], 65, "would then have 65 TXT values,"),
        (["* A 1", f"* TXT {DIGEST}"], 64, "would then have 65 TXT values,"),
        (["* A 1", *(f"* TXT {n}{'x' * 220}" for n in range(16))], 1, "3,584 bytes"),
        (["* CNAME x"], 1, "your wildcard is of type CNAME, so it cannot have TXT records"),
    ],
)
def test_all_challenges_at_a_wildcard_are_refused_if_it_is_full_or_a_cname(records, count, reason):
    placements = [place(f"%.n{number}", records) for number in range(count)]
    refusals = preview_refusals([*placements, place("%", records)])
    assert list(refusals) == (placements if reason else [])
    for refusal in refusals.values():
        assert reason in refusal.problem
        assert "dns_freens_allow_hiding = yes" in refusal.remedy


def test_value_that_is_not_a_dns_01_digest_is_refused_at_a_wildcard():
    [refusal] = wildcard_refusals({place("%.app", ["* A 1"]): ["v=spf1"]}).values()
    assert refusal.problem.endswith(
        "this tool writes only dns-01 digests (43 base64url characters) at that name, and the "
        "given TXT value has another format."
    )


def test_refusal_prints_each_fix_on_its_own_line_and_names_one_host():
    conflict = place("%.a.b", ["* A 192.0.2.1"]).conflict
    problem, *fixes = str(explain_wildcard_refusal(conflict, conflict.wildcard, "")).split("\n")[:4]
    assert "would stop b.z.test and its subdomains from resolving" in problem
    assert "from resolving. Those names resolve through the wildcard *.z.test. " in problem
    assert fixes[0].startswith("(1) If a certificate for *.z.test ")
    assert fixes[1].startswith("(2) To accept an outage of b.z.test for up to")
    assert fixes[2].startswith("(3) Give b.z.test and its subdomains")


@pytest.mark.parametrize(
    ("fallback_name", "route", "location"),
    [
        (
            "*",
            "The CA's query for the usual name gets the wildcard's TXT record",
            "*.z.test",
        ),
        (
            "lb",
            "The CA will follow the wildcard's CNAME record to lb.z.test",
            "lb.z.test (where the wildcard's CNAME leads)",
        ),
    ],
)
def test_messages_say_how_the_ca_finds_a_record_at_another_name(fallback_name, route, location):
    conflict = place("%.app", ["* A 1"]).conflict
    assert describe_avoided_outage(conflict, name(fallback_name)).endswith(
        f"wildcard *.z.test (RFC 4592). {route}, so validation still works."
    )
    assert explain_wildcard_refusal(conflict, name(fallback_name), "REASON").problem.endswith(
        "wildcard *.z.test. A wildcard stops matching a name once a record is added below that "
        f"name (RFC 4592). This tool normally creates the TXT record at {location} instead, but "
        "REASON."
    )
