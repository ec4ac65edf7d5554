"""Tests for `lego-freens`, run by lego and run directly. Set LEGO=/path to test another lego."""

import os
import re
import signal
import subprocess
import time

import pytest

from ...lab import pki
from ...lab.account import NEVER
from ...lab.daemons import wait_until
from ...lab.world import ZONE
from ..common import NAME, OTHER, STORED, VALUE, challenge_questions, names_written


@pytest.mark.parametrize("mode", [pytest.param("", marks=pytest.mark.smoke), "RAW"])
def test_lego_issues_and_renews_a_wildcard(lab, host, mode):
    lab.account.lag.update(a=0.2, b=1.5)
    host.lego(f"*.{ZONE}", env={"EXEC_MODE": mode}).ends(0, "b.freens.ru is up to date")
    assert pki.names_in(host.lego_certificate) == {f"*.{ZONE}"}
    first = host.lego_certificate.read_bytes()
    lab.time_passes()
    host.lego(f"*.{ZONE}", renew=True, env={"EXEC_MODE": mode}).ends(0)
    assert host.lego_certificate.read_bytes() != first
    assert len(lab.api.calls("POST")) == lab.ca.validations()
    assert lab.account.txt() == []


def test_lego_issues_when_challenge_name_is_cname_to_freens(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    lab.publish()
    host.lego("example.com").ends(0)
    assert names_written(lab) == ["main"]
    assert lab.account.txt() == []


@pytest.mark.on_each_lego
def test_error_suggests_disabling_cname_support_when_lego_follows_wildcard_cname(lab, host):
    lab.account.add(ZONE, "* CNAME lb.example.net")
    lab.publish()
    run = host.lego(ZONE, env={"LEGO_DISABLE_CNAME_SUPPORT": "false"})
    run.ends(1, "lb.example.net", "setting LEGO_DISABLE_CNAME_SUPPORT=true")
    assert lab.ca.validations() == 0
    lab.time_passes()
    host.lego(ZONE).ends(0)


@pytest.mark.on_each_lego
def test_script_removes_record_when_only_lego_is_killed(lab, host):
    lab.account.lag["b"] = NEVER
    run = host.lego(ZONE)
    wait_until(lambda: lab.served("a", NAME), "the record")
    run.terminate()
    wait_until(lambda: not lab.account.txt(), "the clean-up")
    assert len(lab.api.calls("DELETE")) == 1


def test_present_returns_only_when_both_servers_have_the_value(lab, host):
    lab.account.lag.update(a=0, b=2)
    host.present(f"{NAME}.", OTHER).ends(0)
    assert lab.served("a", NAME) == lab.served("b", NAME) == {OTHER}
    host.cleanup(f"{NAME}.", OTHER).ends(0, "Removed 1 TXT record")
    assert lab.account.txt() == []
    assert challenge_questions(lab) == []


def test_raw_mode_writes_the_digest_and_never_loads_certbot(lab, host):
    arguments = ["-X", "importtime", "-m", "lego_exec", "present", "--", f"*.{ZONE}", "-t", "abc"]
    imports = host.command("python", *arguments).ends(0)
    modules = {line.split("|")[-1].strip().split(".")[0] for line in imports.splitlines()}
    assert "requests" in modules
    assert not modules & {"certbot", "acme", "zope"}
    ours = set(re.findall(r"certbot_dns_freens\.(\w+)", imports))
    assert ours == {"freens", "command", "console", "signals"}
    # The SHA-256 of "abc" is the first example in FIPS 180.
    assert lab.served("a", NAME) == {"ungWv48Bz-pBQUDeXa4iI7ADYaOWF3qctBD_YfIAFa0"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_present_removes_record_on_signal_during_propagation_wait(lab, host, number):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.account.lag["b"] = NEVER
    run = host.present(NAME, OTHER)
    run.await_output("a.freens.ru is up to date")
    lab.api.latency = 0.3
    run.send_signal(number)
    wait_until(lambda: lab.api.calls("DELETE"), "the clean-up")
    run.send_signal(number)
    run.ends(1, "Removed 1 TXT record", "Interrupted")
    assert lab.account.txt() == [STORED]


def test_present_removes_record_on_signal_during_create_request(lab, host):
    lab.api.fail("POST", "late")
    run = host.present(NAME, VALUE)
    wait_until(lambda: lab.api.calls("POST"), "the create")
    run.terminate()
    run.ends(1, "Removed 1 TXT record")
    assert lab.account.txt() == []


def test_cleanup_finishes_despite_signal_and_closed_pipe(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.api.latency = 0.3
    run = host.command("lego-freens", "cleanup", NAME, VALUE, stdout=subprocess.PIPE)
    wait_until(lambda: lab.api.requests, "the first call")
    run.stdout.close()
    os.killpg(run.pid, signal.SIGINT)
    assert run.ends(0) == ""
    assert lab.account.txt() == []


@pytest.mark.parametrize("way", ["signal", "closed pipe"])
def test_present_leaves_no_record_when_stopped_around_time_of_create_request(lab, host, way):
    lab.account.lag.update(a=NEVER, b=NEVER)
    for milliseconds in range(0, 30, 3):
        run = host.command("lego-freens", "present", NAME, VALUE, stdout=subprocess.PIPE)
        assert run.stdout.readline().startswith(b"Adding")
        time.sleep(milliseconds / 1000)
        run.terminate() if way == "signal" else run.stdout.close()
        run.ends(1, "Interrupted", seconds=60)
        assert lab.account.txt() == []
