"""A host under a `*` CNAME gets its certificate, by a value at the CNAME's target."""

import pytest

from certbot_dns_freens.freens import FreensError

from ...lab import network
from ...lab.certbot_directory import add
from ...lab.host import BIN
from ...lab.stored import follow
from ...lab.visitors import ADDRESS, visitor
from ...lab.world import ZONE
from ..common import (
    NO_WAIT,
    OTHER,
    VALUE,
    digests,
    hook,
    lego,
    names_written,
    plugin,
    solver,
    status,
)

WWW = f"www.{ZONE}"
AT_WWW = f"_acme-challenge.{WWW}"
ELSEWHERE = "other.example.com"
SPF = "v=spf1 -all"


@pytest.fixture(autouse=True)
def zones(lab):
    lab.account.add_zone(ZONE, f"@ A {ADDRESS}", f"@ TXT {SPF}", "@ NS a.freens.ru.")
    lab.account.add_zone(ELSEWHERE, f"lb A {ADDRESS}")
    lab.delegate(ELSEWHERE)


def point_wildcard(lab, target=ZONE, *records):
    lab.account.add(ZONE, f"* CNAME {target}", *records)
    lab.publish()


def shorten_the_wait(host):
    with host.credentials.open("a") as file:
        file.write("dns_freens_propagation_timeout = 10\n")


@pytest.mark.on_each_lego
@pytest.mark.parametrize("client", [plugin, hook, lego])
@pytest.mark.slow
def test_an_apex_and_www_are_issued_and_stay_as_they_were(lab, host, client):
    point_wildcard(lab)
    shorten_the_wait(host)
    lab.account.lag.update(a=0.5, b=1.5)
    before = lab.account.contents()
    with visitor(WWW, ZONE):
        client(host, [ZONE, WWW])
    assert sorted(names_written(lab)) == ["@", "_acme-challenge"]
    assert lab.account.contents() == before


@pytest.mark.slow
def test_the_next_certificate_outwaits_what_the_ca_has_cached_of_the_target(lab, host):
    point_wildcard(lab)
    host.issue([WWW], env={"FREENS_PROPAGATION_TIMEOUT": 5}).ends(0)
    lab.account.catch_up()
    assert len(network.ask(network.RESOLVER, ZONE).answer[0]) == 2  # the SPF record, and the value
    host.issue([f"shop.{ZONE}"], "--cert-name", "shop").ends(0)


@pytest.mark.parametrize(
    ("target", "records", "place"),
    [
        ("@", [], ZONE),
        (f"lb.{ELSEWHERE}", [], f"lb.{ELSEWHERE}"),
        (f"hop.{ZONE}", [f"hop CNAME lb.{ELSEWHERE}"], f"lb.{ELSEWHERE}"),
        (f"x.pool.{ZONE}", [f"*.pool A {ADDRESS}"], f"*.pool.{ZONE}"),
        (f"x.pool.{ZONE}", [f"*.pool CNAME {ZONE}"], ZONE),
    ],
)
def test_every_command_knows_where_the_target_leads(lab, host, target, records, place):
    point_wildcard(lab, target, *records)
    before = lab.account.contents()
    with solver() as library:
        assert library.locate(AT_WWW) == place
    with visitor(WWW):
        host.command("freens-acme", "check", WWW).ends(0, f"goes at {place},", "0 warnings")
        for value in (VALUE, OTHER):
            host.present(AT_WWW, value, FREENS_TTL=600, **NO_WAIT).ends(0)
        lab.time_passes()
        assert VALUE in network.ask(network.RESOLVER, AT_WWW).to_text()
    host.cleanup(AT_WWW, VALUE).ends(0, "Removed 1")
    host.command("freens-acme", "check", "--no-probe", WWW).ends(0, "contains 1 challenge record")
    zone = ELSEWHERE if ELSEWHERE in place else ZONE
    output = host.command("freens-acme", "sweep", zone, "--delete", "--grace=0").ends(0)
    if place.startswith("*"):
        assert f"Deleted {place}." in output
    else:
        follow(host, output, {"PATH": BIN})
    assert lab.account.contents() == before


def test_sweep_keeps_all_at_the_target_and_its_command_removes_only_that_value(lab, host):
    point_wildcard(lab, ZONE, f"@ TXT {VALUE}")  # the owner's token, of the very same shape
    before = lab.account.contents()
    host.present(AT_WWW, OTHER, **NO_WAIT).ends(0)  # as a killed run leaves it
    sweep = ["sweep", "--delete", "--grace=0", "--credentials", host.credentials]
    output = host.start(BIN / "freens-acme", *sweep).ends(0, f'Kept {ZONE}. TXT "{VALUE}"')
    assert lab.api.calls("DELETE") == []
    [command] = [line for line in output.splitlines() if line.endswith(f" {OTHER}")]
    host.start("/bin/sh", "-c", command, env={"PATH": f"{BIN}:/usr/bin"}).ends(0, "Removed 1")
    assert lab.account.contents() == before


@pytest.mark.parametrize(
    ("target", "records"),
    [
        ("lb.example.net", []),
        (f"hop.{ZONE}", ["hop CNAME lb.example.net"]),
        (f"loop.{ZONE}", []),
        (f"missing.{ELSEWHERE}", []),
        (f"_x.pool.{ZONE}", [f"*.pool A {ADDRESS}"]),
        (f"lb.sub.{ZONE}", ["sub NS old.example.net."]),
    ],
)
def test_a_target_that_is_no_name_of_the_account_is_refused(lab, target, records):
    point_wildcard(lab, target, *records)
    with solver() as library, pytest.raises(FreensError, match=f"would hide {WWW}"):
        library.locate(AT_WWW)


def test_the_targets_own_records_stay_and_count_against_the_limit(lab, host):
    point_wildcard(lab, ZONE, f"unrelated TXT {VALUE}")
    lab.account.create(lab.account.zones[ZONE], name="@", type="TXT", content=OTHER, ttl=3600)
    lab.time_passes()
    host.command("freens-acme", "sweep").ends(0, "No challenge records")
    lab.account.add(ZONE, *(f"@ TXT {value}" for value in digests(62)))
    host.present(AT_WWW, VALUE).ends(1, f"{ZONE} would hold 65 TXT values")
    assert lab.api.calls("POST") == []


def test_clean_up_finds_the_value_once_the_host_has_records_of_its_own(lab, host):
    point_wildcard(lab)
    host.present(AT_WWW, VALUE, **NO_WAIT).ends(0)
    lab.account.add(ZONE, f"www A {ADDRESS}")
    host.cleanup(AT_WWW, VALUE).ends(0, "Removed 1")


@pytest.mark.parametrize(("wildcard", "place"), [(f"CNAME {ZONE}", "@"), (f"A {ADDRESS}", "*")])
def test_status_tells_of_a_crowd_there_and_its_remedy_works(lab, host, wildcard, place):
    lab.account.add(ZONE, f"* {wildcard}")
    lab.publish()
    add(host, names=[WWW])
    assert status(host, "-q").ends(0) == ""
    lab.account.add(ZONE, *(f"{place} TXT {value}" for value in digests(10)))
    assert "by hand" not in status(host, "-q").ends(
        0, "already has 10 TXT records", "sweep --delete"
    )
    output = host.command("freens-acme", "sweep", "--delete", ZONE, "--grace=0").ends(0)
    if place == "@":
        follow(host, output, {"PATH": BIN})
    assert [line for line in lab.account.txt() if line.endswith(tuple(digests(10)))] == []
    assert status(host, "-q").ends(0) == ""
