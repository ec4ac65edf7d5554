"""Tests with an overloaded or unavailable API. Any record that is not removed must be reported."""

import os
import signal

import pytest

from certbot_dns_freens.freens import Challenge, FreensError

from ...lab.account import NEVER
from ...lab.daemons import wait_until
from ...lab.host import BIN
from ...lab.world import ZONE
from ..common import NAME, NO_WAIT, STORED, VALUE, many, solver

REMAINING_RECORD = f'{NAME}. TXT "{VALUE}"'


@pytest.mark.slow
@pytest.mark.parametrize(("method", "status", "seconds"), [("*", 503, 40), ("POST", 429, 30)])
def test_present_of_fifty_names_survives_an_api_outage(lab, method, status, seconds):
    lab.api.fail(method, status, lasts=seconds)
    lines = []
    with solver(progress=lines.append) as freens:
        freens.present(many(50))
    assert len(lab.account.txt()) == 50
    assert sum(f"HTTP {status}" in line and "Waiting" in line for line in lines) == 1
    assert len(lab.api.requests) < 100


@pytest.mark.slow
def test_twenty_processes_succeed_under_a_limit_of_five_requests_a_second(lab, host):
    lab.api.calls_per_second = 5
    for run in [host.present(name, value, **NO_WAIT) for name, value in many(20)]:
        run.ends(0)
    assert len(lab.account.txt()) == 20


def test_rate_limited_present_succeeds_although_it_outlasts_the_retry_timeout(lab):
    lab.api.calls_per_second = 2
    with solver(FREENS_RETRY_TIMEOUT="4") as freens:
        freens.present(many(6))
    assert len(lab.account.txt()) == 6


@pytest.mark.parametrize("status", [500, 503])
def test_failing_deletes_share_one_retry_timeout_and_are_all_reported(lab, status):
    with solver(FREENS_RETRY_TIMEOUT="2") as freens:
        freens.present(many(40))
        lab.api.fail("DELETE", status)
        with pytest.raises(FreensError, match=r"retries \(2 s\) has run out") as caught:
            freens.cleanup(many(40))
    assert all(f'{name}. TXT "{value}"' in str(caught.value) for name, value in many(40))
    assert len(lab.api.calls("DELETE")) < 40


@pytest.mark.parametrize("way", ["present", "sweep"])
def test_zones_are_listed_four_at_a_time(lab, host, way):
    zones = [f"z{number}.example.com" for number in range(12)]
    for zone in zones:
        lab.account.add_zone(zone)
    lab.api.latency = 0.2
    if way == "sweep":
        host.command("freens-acme", "sweep").ends(0)
    else:
        lab.api.fail("GET", 400, path=f"/{lab.account.zones[zones[-1]].id}/records")
        with solver(FREENS_NAMESERVERS="a.freens.ru") as freens, pytest.raises(FreensError):
            freens.present(Challenge(f"_acme-challenge.{zone}", VALUE) for zone in zones)
    assert {request.method for request in lab.api.requests} == {"GET"}
    assert lab.api.most_at_once == 4


def test_cleanup_reports_the_record_when_listing_zones_fails(lab, host):
    lab.api.fail("GET", 401)
    host.cleanup(NAME, VALUE).ends(1, "rejected the API key", REMAINING_RECORD)


@pytest.mark.parametrize("delete", ["late", "hang"])
def test_signal_during_rollback_does_not_hide_the_original_error(lab, host, delete):
    lab.account.lag["b"] = NEVER
    lab.api.fail("DELETE", delete)
    limits = {"FREENS_HTTP_TIMEOUT": 5, "FREENS_RETRY_TIMEOUT": 1}
    run = host.present(NAME, VALUE, FREENS_PROPAGATION_TIMEOUT=1, **limits)
    wait_until(lambda: lab.api.calls("DELETE"), "the rollback")
    run.send_signal(signal.SIGTERM)
    output = run.ends(1, "still missing on b.freens.ru", "Interrupted")
    assert (REMAINING_RECORD in output) == (lab.account.txt() == [STORED]) == (delete == "hang")


@pytest.mark.parametrize("ending", ["signal", "timeout"])
def test_record_that_may_be_created_after_the_rollback_is_reported(lab, host, ending):
    lab.api.fail("POST", "late", seconds=8)
    run = host.present(
        NAME, VALUE, FREENS_HTTP_TIMEOUT=2, FREENS_RETRY_TIMEOUT=60 * (ending == "signal")
    )
    if ending == "signal":
        wait_until(lambda: lab.api.calls("POST"), "the create request")
        run.terminate()
    assert "Nothing to remove" not in run.ends(
        1,
        "to create a record got no response, so FreeNS might still create that record later",
        REMAINING_RECORD,
    )
    wait_until(lambda: lab.account.txt() == [STORED], "the late record")


@pytest.mark.parametrize("line", ["check --no-probe", "check --json --no-probe", "sweep"])
@pytest.mark.parametrize(("redirect", "cause"), [(">/dev/full", "No space"), (">&-", "closed")])
def test_command_fails_when_its_report_cannot_be_written(host, line, redirect, cause):
    script = f"{BIN}/freens-acme --credentials freens.ini {line} {ZONE} {redirect}"
    host.start("/bin/sh", "-c", script).ends(1, "Cannot write the output", cause)


def test_present_succeeds_when_stdout_is_closed(lab, host):
    run = host.command("lego-freens", "present", NAME, VALUE, preexec_fn=lambda: os.close(1))
    assert run.ends(0) == ""
    assert lab.account.txt() == [STORED]


# The lab runs as root, and task limits do not apply to root. So this script simulates the limit.
FEW_THREADS = """
import itertools, sys, threading, lego_exec
start, count, allowed = threading.Thread.start, itertools.count(), int(sys.argv.pop(1))
def limited(thread):
    if next(count) >= allowed:
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = limited
sys.exit(lego_exec.main())
"""


@pytest.mark.parametrize("allowed", [0, 3, 7])
def test_present_fails_clearly_when_no_thread_can_be_started(lab, host, allowed):
    lab.account.lag["b"] = NEVER
    run = host.command("python", "-c", FEW_THREADS, allowed, "present", NAME, VALUE)
    output = run.ends(1, "Cannot start a thread")
    assert REMAINING_RECORD in output or lab.account.txt() == []
