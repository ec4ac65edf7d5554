"""`freens-acme sweep` deletes leftover challenge records, and no other records."""

import pytest

from ...lab.stored import follow
from ...lab.world import ZONE
from ..common import NAME, OTHER, STORED, VALUE

LEFTOVERS = [f"_acme-challenge TXT {VALUE}", f"_ACME-challenge.www TXT {OTHER}"]
USER_RECORDS = [
    "_acme-challenge TXT a-note",
    f"_acme-challenge TXT {VALUE}x",
    f"_acme-challenge SPF {VALUE}",
    f"verification TXT {VALUE}",
    f"x._acme-challenge TXT {VALUE}",
    f"_acme-challenge2 TXT {VALUE}",
]


def sweep(host, *arguments):
    return host.command("freens-acme", "sweep", *arguments)


@pytest.mark.smoke
def test_sweep_lists_leftovers_and_deletes_only_those_with_delete(lab, host):
    lab.api.quotes_txt = True
    lab.account.add(ZONE, *USER_RECORDS)
    before = lab.account.contents()
    lab.account.add(ZONE, *LEFTOVERS)
    lab.account.add_zone("_acme-challenge.example.com", f"@ TXT {VALUE}")
    sweep(host).ends(0, f'{NAME}. TXT "{VALUE}"', "Found 3 challenge records")
    assert lab.api.calls("DELETE") == []
    assert sweep(host, "--delete", "--grace", "0").ends(0).count("Deleted _acme-challenge.") == 3
    assert lab.account.contents() == before


def test_sweep_keeps_records_that_were_created_during_the_grace_period(lab, host):
    lab.account.add(ZONE, *LEFTOVERS)
    run = sweep(host, "--delete", "--grace", "3")
    run.await_output("Waiting 3 s")
    lab.account.delete(lab.account.zones[ZONE].records()[-2])
    lab.account.add(ZONE, LEFTOVERS[0], f"_acme-challenge.new TXT {VALUE}")
    assert run.ends(0, f"Deleted _acme-challenge.www.{ZONE}.").count("Deleted") == 1
    assert lab.account.txt() == [STORED, f"{ZONE}: _acme-challenge.new TXT {VALUE}"]


def test_sweep_does_not_wait_when_there_are_no_leftovers(host):
    assert sweep(host, "--delete").ends(0) == "Found no challenge records.\n"


def test_sweep_changes_only_the_zones_on_the_command_line(lab, host):
    lab.account.add(ZONE, LEFTOVERS[0])
    lab.account.add_zone("пример.рф", *LEFTOVERS)
    sweep(host, ZONE, f"www.{ZONE}", "--delete", "--grace=0").ends(1, f"www.{ZONE} is not a zone")
    sweep(host, "Пример.рф.", "--delete", "--grace=0").ends(0)
    assert lab.account.txt() == [STORED]


def test_sweep_reports_a_failed_deletion_and_deletes_the_other_records(lab, host):
    lab.account.add(ZONE, *LEFTOVERS)
    [stuck] = [each for each in lab.account.zones[ZONE].records() if each.content == VALUE]
    lab.api.fail("DELETE", 400, path=f"/{stuck.id}")
    sweep(host, "--delete", "--grace=0").ends(1, "Deleted _acme-challenge.www", "Clean-up failed")
    assert lab.account.txt() == [STORED]


def test_sweep_uses_the_zone_setting_unless_zones_are_given(lab, host):
    lab.account.add(ZONE, LEFTOVERS[0])
    lab.account.add_zone("other.example.com", *LEFTOVERS)
    env = {"FREENS_ZONE": "other.example.com"}
    host.command("freens-acme", "sweep", "--delete", "--grace=0", env=env).ends(0)
    assert lab.account.txt() == [STORED]
    host.command("freens-acme", "sweep", ZONE, env=env).ends(0, "Found 1")


def test_sweep_reports_an_unreadable_zone_and_cleans_the_other_zones(lab, host):
    lab.account.add_zone("other.example.com", *LEFTOVERS)
    lab.api.fail("GET", 404, path=f"/{lab.account.zones[ZONE].id}/records")
    sweep(host, "--delete", "--grace=0").ends(1, f"Cannot list the records of {ZONE}", "Deleted")
    assert lab.account.txt() == []


def test_sweep_keeps_a_record_whose_ttl_is_not_the_default_or_the_setting(lab, host):
    for name, ttl in [("_acme-challenge.cdn", 3600), ("_acme-challenge", 120)]:
        lab.account.create(lab.account.zones[ZONE], name=name, type="TXT", content=VALUE, ttl=ttl)
    sweep(host, "--delete", "--grace=0").ends(
        0, f"Kept {NAME}.", "Found no challenge records that are safe to delete automatically"
    )
    run = host.command("freens-acme", "sweep", "--delete", "--grace=0", env={"FREENS_TTL": 120})
    run.ends(0, f"Kept _acme-challenge.cdn.{ZONE}.", f"Deleted {NAME}.")
    assert lab.account.txt() == [f"{ZONE}: _acme-challenge.cdn TXT {VALUE}"]
    host.command("freens-acme", "check", "--no-probe", ZONE).ends(0, "0 warnings")
    follow(host, run.output)
    assert lab.account.txt() == []
