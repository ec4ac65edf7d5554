"""Tests for `freens-acme certbot-hook`, which is used when certbot cannot load the plugin."""

import os
import signal

import pytest

from ...lab.account import NEVER
from ...lab.daemons import wait_until
from ...lab.world import ZONE
from ..common import APEX_AND_WILDCARD, NAME, OTHER, STORED, VALUE, challenge_questions


def last_auth_hook(host, domains=ZONE, **env):
    env |= {"CERTBOT_DOMAIN": ZONE, "CERTBOT_VALIDATION": VALUE, "CERTBOT_ALL_DOMAINS": domains}
    env["CERTBOT_REMAINING_CHALLENGES"] = 0
    return host.command("freens-acme", "certbot-hook", "auth", env=env)


@pytest.mark.smoke
def test_certbot_issues_and_renews_five_names_with_one_wait(lab, host):
    lab.account.add_zone("other.example.com")
    lab.delegate("other.example.com")
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    lab.publish()
    lab.account.lag["b"] = 2
    domains = [*APEX_AND_WILDCARD, f"www.{ZONE}", "other.example.com", "example.com"]
    host.issue_by_hooks(domains).ends(0)
    assert host.names() == set(domains)
    log = (host.directory / "logs/letsencrypt.log").read_text()
    assert log.count("Waiting up to") == log.count("Waiting up to 180 s for 5 records") == 1

    assert "another certificate request" not in log

    first = host.certificate.read_bytes()
    lab.time_passes()
    assert host.renew().ends(0) == ""
    assert host.certificate.read_bytes() != first
    assert lab.account.txt() == []
    assert challenge_questions(lab) == []


def test_last_auth_hook_waits_for_records_of_earlier_domains(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.publish()
    lab.account.lag["b"] = NEVER
    host.present(f"_acme-challenge.www.{ZONE}", OTHER, FREENS_PROPAGATION_TIMEOUT=0).ends(0)
    run = last_auth_hook(host, f"www.{ZONE},{ZONE}", FREENS_PROPAGATION_TIMEOUT=2)
    run.ends(1, f"_acme-challenge.www.{ZONE} is still missing on b.freens.ru")
    assert len(lab.account.txt()) == 2


@pytest.mark.slow
def test_auth_hook_stops_waiting_for_txt_value_that_another_host_removes(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.publish()
    lab.account.lag.update(a=NEVER, b=NEVER)
    host.present(NAME, OTHER, FREENS_PROPAGATION_TIMEOUT=0).ends(0)
    run = last_auth_hook(host, FREENS_PROPAGATION_TIMEOUT=30)
    run.await_output("for 2 records")
    host.cleanup(NAME, OTHER).ends(0)
    run.ends(0, "b.freens.ru is up to date")
    assert lab.account.txt() == [STORED]


@pytest.mark.on_each_certbot
def test_terminating_certbot_and_hook_leaves_no_txt_record(lab, host):
    lab.account.lag["b"] = NEVER
    run = host.issue_by_hooks(APEX_AND_WILDCARD)
    wait_until(lambda: len(lab.served("a", NAME)) == 2, "both records")
    os.killpg(run.pid, signal.SIGTERM)
    assert run.wait(30) != 0
    wait_until(lambda: not lab.account.txt(), "the clean-up")


def test_auth_hook_rejects_http_challenge_as_usage_error(lab, host):
    last_auth_hook(host, CERTBOT_TOKEN="token").ends(2, "--preferred-challenges dns")
    assert lab.api.requests == []


def test_last_auth_hook_waits_for_other_domains_even_when_it_fails(lab, host):
    lab.account.lag["b"] = 3
    host.present(f"_acme-challenge.www.{ZONE}", OTHER, FREENS_PROPAGATION_TIMEOUT=0).ends(0)
    lab.api.fail("POST", 400)
    last_auth_hook(host, f"www.{ZONE},{ZONE}").ends(1, "b.freens.ru is up to date", "HTTP 400")
