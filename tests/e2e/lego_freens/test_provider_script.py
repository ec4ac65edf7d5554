"""`lego-freens`, under the real lego and on its own. `LEGO=/path` picks the build."""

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


@pytest.mark.parametrize("mode", ["", "RAW"])
def test_lego_issues_and_renews_a_wildcard(lab, host, mode):
    lab.account.lag.update(a=0.2, b=1.5)
    host.lego(f"*.{ZONE}", env={"EXEC_MODE": mode}).ends(0, "b.freens.ru is ready")
    assert pki.names_in(host.lego_certificate) == {f"*.{ZONE}"}
    first = host.lego_certificate.read_bytes()
    lab.time_passes()
    host.lego(f"*.{ZONE}", renew=True, env={"EXEC_MODE": mode}).ends(0)
    assert host.lego_certificate.read_bytes() != first
    assert len(lab.api.calls("POST")) == lab.ca.validations()
    assert lab.account.txt() == []


def test_lego_issues_through_an_alias(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    lab.publish()
    host.lego("example.com").ends(0)
    assert names_written(lab) == ["main"]
    assert lab.account.txt() == []


@pytest.mark.on_each_lego
def test_a_wildcard_cname_that_lego_followed_names_the_variable(lab, host):
    lab.account.add(ZONE, "* CNAME lb.example.net")
    lab.publish()
    run = host.lego(ZONE, env={"LEGO_DISABLE_CNAME_SUPPORT": "false"})
    run.ends(1, "lb.example.net", "Set LEGO_DISABLE_CNAME_SUPPORT=true")
    assert lab.ca.validations() == 0
    lab.time_passes()
    host.lego(ZONE).ends(0)


@pytest.mark.on_each_lego
def test_killing_lego_alone_still_removes_the_record(lab, host):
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
def test_a_signal_during_the_wait_removes_the_record(lab, host, number):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.account.lag["b"] = NEVER
    run = host.present(NAME, OTHER)
    run.await_output("a.freens.ru is ready")
    lab.api.latency = 0.3
    run.send_signal(number)
    wait_until(lambda: lab.api.calls("DELETE"), "the clean-up")
    run.send_signal(number)
    run.ends(1, "Removed 1 TXT record", "Interrupted")
    assert lab.account.txt() == [STORED]


def test_a_signal_while_a_create_is_in_flight_leaves_nothing(lab, host):
    lab.api.fail("POST", "late")
    run = host.present(NAME, VALUE)
    wait_until(lambda: lab.api.calls("POST"), "the create")
    run.terminate()
    run.ends(1, "Removed 1 TXT record")
    assert lab.account.txt() == []


def test_cleanup_finishes_through_a_signal_and_a_closed_pipe(lab, host):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.api.latency = 0.3
    run = host.command("lego-freens", "cleanup", NAME, VALUE, stdout=subprocess.PIPE)
    wait_until(lambda: lab.api.requests, "the first call")
    run.stdout.close()
    os.killpg(run.pid, signal.SIGINT)
    assert run.ends(0) == ""
    assert lab.account.txt() == []


@pytest.mark.parametrize("way", ["signal", "closed pipe"])
def test_a_stop_at_any_moment_around_the_create_leaves_no_record(lab, host, way):
    lab.account.lag.update(a=NEVER, b=NEVER)
    for milliseconds in range(0, 30, 3):
        run = host.command("lego-freens", "present", NAME, VALUE, stdout=subprocess.PIPE)
        assert run.stdout.readline().startswith(b"Adding")
        time.sleep(milliseconds / 1000)
        run.terminate() if way == "signal" else run.stdout.close()
        run.ends(1, "Interrupted", seconds=60)
        assert lab.account.txt() == []
