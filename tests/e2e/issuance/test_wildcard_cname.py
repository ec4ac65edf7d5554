"""A host under a wildcard CNAME is validated with a TXT record at the target of the CNAME."""

import re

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
def test_apex_and_www_get_a_certificate_and_keep_resolving(lab, host, client):
    point_wildcard(lab)
    shorten_the_wait(host)
    lab.account.lag.update(a=0.5, b=1.5)
    before = lab.account.contents()
    with visitor(WWW, ZONE):
        client(host, [ZONE, WWW])
    assert sorted(names_written(lab)) == ["@", "_acme-challenge"]
    assert lab.account.contents() == before


@pytest.mark.slow
def test_next_certificate_waits_until_the_cas_cached_answer_expires(lab, host):
    point_wildcard(lab)
    host.issue([WWW], env={"FREENS_PROPAGATION_TIMEOUT": 5}).ends(0)
    lab.account.catch_up()
    # The cached answer contains the SPF record and the challenge's TXT value.
    assert len(network.ask(network.RESOLVER, ZONE).answer[0]) == 2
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
def test_all_commands_use_the_final_target_of_the_wildcard_cname(lab, host, target, records, place):
    point_wildcard(lab, target, *records)
    before = lab.account.contents()
    with solver() as library:
        assert library.locate(AT_WWW) == place
    with visitor(WWW):
        host.command("freens-acme", "check", WWW).ends(
            0, f"will be created at {place}, not at", "0 warnings"
        )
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


def test_sweep_keeps_records_at_the_target_and_a_printed_command_deletes_only_one(lab, host):
    # The user's own token has exactly the same format as a challenge.
    point_wildcard(lab, ZONE, f"@ TXT {VALUE}")
    before = lab.account.contents()
    # Leave a challenge record behind, as a killed run would.
    host.present(AT_WWW, OTHER, **NO_WAIT).ends(0)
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
def test_wildcard_cname_is_refused_unless_its_target_exists_in_the_account(lab, target, records):
    point_wildcard(lab, target, *records)
    with solver() as library, pytest.raises(FreensError, match=f"would stop {WWW}"):
        library.locate(AT_WWW)


def test_users_records_at_the_target_are_kept_and_count_towards_the_size_limit(lab, host):
    point_wildcard(lab, ZONE, f"unrelated TXT {VALUE}")
    lab.account.create(lab.account.zones[ZONE], name="@", type="TXT", content=OTHER, ttl=3600)
    lab.time_passes()
    host.command("freens-acme", "sweep").ends(0, "Found no challenge records")
    lab.account.add(ZONE, *(f"@ TXT {value}" for value in digests(62)))
    host.present(AT_WWW, VALUE).ends(
        1,
        f"creates the TXT record at {ZONE} (where the wildcard's CNAME leads) instead,",
        f"but {ZONE} would then have 65 TXT values,",
    )
    assert lab.api.calls("POST") == []


def test_cleanup_finds_the_record_after_the_host_gets_its_own_address(lab, host):
    point_wildcard(lab)
    host.present(AT_WWW, VALUE, **NO_WAIT).ends(0)
    lab.account.add(ZONE, f"www A {ADDRESS}")
    host.cleanup(AT_WWW, VALUE).ends(0, "Removed 1")


@pytest.mark.parametrize(("wildcard", "place"), [(f"CNAME {ZONE}", "@"), (f"A {ADDRESS}", "*")])
def test_status_warns_about_too_many_txt_records_and_its_fix_works(lab, host, wildcard, place):
    lab.account.add(ZONE, f"* {wildcard}")
    lab.publish()
    add(host, names=[WWW])
    assert status(host, "-q").ends(0) == ""
    lab.account.add(ZONE, *(f"{place} TXT {value}" for value in digests(10)))
    report = status(host, "-q").ends(0, "already has 10 TXT records", "sweep --delete")
    assert not re.search(r"by\s+hand|manually", report)
    output = host.command("freens-acme", "sweep", "--delete", ZONE, "--grace=0").ends(0)
    if place == "@":
        follow(host, output, {"PATH": BIN})
    assert [line for line in lab.account.txt() if line.endswith(tuple(digests(10)))] == []
    assert status(host, "-q").ends(0) == ""
