"""The relay's authorization rules, tested without a network.

In the test data, `%` stands for `_acme-challenge`.
"""

import random

import dns.name
import pytest

from certbot_dns_freens.freens.http import MAX_QUOTED_CHARACTERS
from certbot_dns_freens.freens.names import ancestors, below, challenge_name, is_challenge_name
from certbot_dns_freens.freens.records import Record, Zone, ZoneRecords
from certbot_dns_freens.relay.decision import (
    AccountSnapshot,
    Change,
    Request,
    challenge_names,
    check_change,
    decide,
)
from certbot_dns_freens.relay.permissions import Grant
from certbot_dns_freens.relay.refusals import Refusal

from .zones import DIGEST, ZONE, name, zone_records

OTHER_ZONE = Zone(2, dns.name.from_text("y.test"), True)
ZONES = {zone.name: zone for zone in (ZONE, OTHER_ZONE)}
GRANT = Grant("web1", "secret", ((name("%.www"),), (name("%.m"), name("end"))), (name("p"),))


def is_allowed(*change):
    try:
        check_change(GRANT, Change(*change))
    except Refusal:
        return False
    return True


@pytest.mark.parametrize("text", ["%.www", "%.m", "end", "%.p", "%.a.p", "%.a.b.p"])
def test_granted_name_accepts_only_txt_records_with_a_digest(text):
    assert is_allowed(True, name(text), DIGEST)
    assert is_allowed(False, name(text), None)
    assert not is_allowed(True, name(text), f"{DIGEST}x")
    assert not is_allowed(True, name(text), DIGEST, "A")


@pytest.mark.parametrize(
    "text", ["%", "www", "%.a.www", "%.end", "p", "a.p", "*.p", "%.*.p", "%.xp", "x.%.p", "%.a\\.p"]
)
def test_name_outside_the_grant_accepts_no_change(text):
    assert not is_allowed(True, name(text), DIGEST)
    assert not is_allowed(False, name(text), None)


def record_for(grant, records_by_zone, asked, value=DIGEST, allow_hiding=False):
    """Return the record that the relay would write, or raise `Refusal`."""
    resolved_names = {}
    for source in challenge_names(grant, asked):
        end = source
        for _ in range(10):
            targets = [
                each for listed in records_by_zone.values() for each in listed.aliases.get(end, [])
            ]
            end = targets[0] if targets else end
        resolved_names[source] = end
    snapshot = AccountSnapshot(ZONES, records_by_zone, [], allow_hiding)
    return decide(grant, Request(asked, value, resolved_names), snapshot).entry


def request(*arguments, **options):
    """Return the record that the relay would write, or None if it would refuse the request."""
    try:
        return record_for(*arguments, **options)
    except Refusal:
        return None


@pytest.mark.parametrize(
    ("here", "elsewhere", "asked", "written"),
    [
        ([], [], "%.www", "%.www"),
        (["* A 1"], [], "%.www", None),
        (["* A 1", "www A 1"], [], "%.www", "%.www"),
        (["* A 1"], [], "%.a.p", None),
        (["*.p A 1"], [], "%.a.p", "*.p"),
        (["*.p CNAME www"], [], "%.a.p", None),
        (["*.p CNAME p", "p A 1"], [], "%.a.p", None),
        (["*.p A 1"], ["* CNAME lb.p.z.test."], "%.a.p", None),
        (["*.p A 1"], ["% CNAME *.p.z.test."], "%.a.p", None),
        (["*.p A 1", "lb.p A 1"], ["* CNAME lb.p.z.test."], "%.a.p", "*.p"),
        ([], ["%.x CNAME hop", "hop CNAME %.a.p.z.test."], "%.a.p", None),
        (["%.m CNAME end"], [], "%.m", "end"),
        (["%.m CNAME moved"], [], "%.m", None),
    ],
)
def test_decide_chooses_the_record_name_or_refuses(here, elsewhere, asked, written):
    records_by_zone = {ZONE: zone_records(here), OTHER_ZONE: zone_records(elsewhere, OTHER_ZONE)}
    entry = request(GRANT, records_by_zone, name(asked))
    assert (entry and entry.name) == (written and name(written))


@pytest.mark.parametrize(
    ("records", "asked", "cause"),
    [
        ([], "%.shop", "is not granted"),
        (["%.m CNAME moved"], "%.m", "records for this name changed"),
        (["%.a.p CNAME www"], "%.a.p", "may not write TXT records at its target"),
        (["%.shop CNAME %.a.p"], "%.a.p", "would also validate another domain"),
    ],
)
def test_host_with_a_long_name_can_print_the_whole_grant_command(records, asked, cause):
    grant = Grant(f"{'w' * 63}.{'x' * 63}.example.com", "secret", GRANT.chains, GRANT.subtrees)
    records_by_zone = {ZONE: zone_records(records), OTHER_ZONE: zone_records([], OTHER_ZONE)}

    def authorize():
        check_change(grant, Change(True, name(asked), DIGEST))
        record_for(grant, records_by_zone, name(asked))

    with pytest.raises(Refusal, match=cause) as refused:
        authorize()
    printed = refused.value.reason[:MAX_QUOTED_CHARACTERS]
    assert printed.endswith("DOMAIN --add` on the relay's server.")


def explanation(domains, alias, target):
    return (
        f"would also validate {domains}, which the host's grant does not include. This is because "
        f"{alias} is an alias (CNAME) of {target}"
    )


@pytest.mark.parametrize(
    ("records", "asked", "logged"),
    [
        (["%.m CNAME moved"], "%.m", "run `freens-acme grant web1 m.z.test --add`."),
        (["%.a.p CNAME www"], "%.a.p", "run `freens-acme grant web1 a.p.z.test --add`."),
        (
            ["%.shop CNAME %.a.p"],
            "%.a.p",
            explanation("shop.z.test", "_acme-challenge.shop.z.test", "_acme-challenge.a.p.z.test"),
        ),
        (
            ["%.shop CNAME hop", "hop CNAME %.a.p"],
            "%.a.p",
            explanation("shop.z.test", "_acme-challenge.shop.z.test", "_acme-challenge.a.p.z.test"),
        ),
        (
            ["*.p A 1", "%.shop CNAME lb.p"],
            "%.a.p",
            explanation("shop.z.test", "_acme-challenge.shop.z.test", "lb.p.z.test"),
        ),
        (
            ["*.p A 1", "*.shop CNAME lb.p"],
            "%.a.p",
            explanation("subdomains of shop.z.test", "*.shop.z.test", "lb.p.z.test"),
        ),
    ],
)
def test_log_has_the_real_names_but_host_is_not_told_about_other_domains(records, asked, logged):
    records_by_zone = {ZONE: zone_records(records), OTHER_ZONE: zone_records([], OTHER_ZONE)}
    with pytest.raises(Refusal) as refused:
        record_for(GRANT, records_by_zone, name(asked))
    assert logged in refused.value.log_message
    assert "shop" not in refused.value.reason


def test_allow_hiding_lets_the_relay_write_at_the_challenge_name():
    records_by_zone = {ZONE: zone_records(["* A 1"])}
    assert request(GRANT, records_by_zone, name("%.www"), allow_hiding=True).name == name("%.www")


def resolver(records):
    """Return a function that resolves names by RFC 4592, without using the product's code."""
    existing = {above for record in records for above in ancestors(record.name)}.union(ZONES)

    def resolve(asked, kind):
        for _ in range(10):
            encloser = next(above for above in ancestors(asked) if above in existing)
            owner = asked if encloser == asked else below(encloser, "*")
            found = [record for record in records if record.name == owner]
            aliases = [record.target for record in found if record.type == "CNAME"]
            if not aliases:
                return {record.content for record in found if record.type == kind}
            asked = aliases[0]
        return set()

    return resolve


@pytest.mark.parametrize("seed", range(10))
def test_random_requests_never_validate_ungranted_names_or_change_addresses(seed):
    chance = random.Random(seed)
    labels = ["@", "p", "a.p", "b.p", "x.a.p", "q", "a.q"]
    domains = [name(label, zone) for label in labels for zone in ZONES.values()]
    challenges = list(map(challenge_name, domains))
    wildcards = [below(domain, "*") for domain in domains]
    written = 0
    for _ in range(12):
        contents = dict.fromkeys(chance.sample(domains + wildcards, 8), ("A", "1"))
        for owner in chance.sample(challenges + wildcards, 3):
            contents[owner] = ("CNAME", chance.choice(domains + challenges + wildcards).to_text())
        zone_of = {owner: ZONES[owner.split(3)[1]] for owner in contents}
        records = [Record(zone_of[owner], 0, owner, *rest) for owner, rest in contents.items()]
        before = resolver(records)
        grant = Grant("web1", "secret", (), tuple(chance.sample(domains, 2)))
        for number, asked in enumerate(chance.sample(challenges, 10)):
            records_by_zone = {
                z: ZoneRecords(r for r in records if r.zone == z) for z in ZONES.values()
            }
            value = f"{number:043}"
            if entry := request(grant, records_by_zone, asked, value):
                written += 1
                assert entry.name.is_wild() or is_challenge_name(entry.name)
                records.append(Record(entry.zone, 0, entry.name, "TXT", value))
                after = resolver(records)
                validated = [each for each in challenges if value in after(each, "TXT")]
                assert asked in validated or not after(asked, "TXT")
                assert [each for each in validated if not grant.covers(each.parent())] == []
                assert [each for each in domains if after(each, "A") != before(each, "A")] == []
    assert written > 5
