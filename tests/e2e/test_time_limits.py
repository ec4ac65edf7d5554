"""Limits hold on a bad day, and one caller's trouble is not another's.

No test here is about speed. Each bound lies far from both the limit and the fault that it guards.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from certbot_dns_freens.freens import Challenge, FreensError

from ..lab import network
from ..lab.account import NEVER
from ..lab.api import Fault
from ..lab.daemons import wait_until
from ..lab.world import ZONE
from .common import NAME, OTHER, STORED, VALUE, many, solver

PAIR = [Challenge(NAME, VALUE)]
REFUSALS = {
    "nginx's page": Fault("*", 503, body=b"<html><h1>503 Service Temporarily Unavailable</h1>"),
    "a bare 429": Fault("*", 429),
    "a 500": Fault("*", 500),
    "a closed connection": Fault("*", "reset"),
    "a 403 in words": Fault("*", 403, body={"error": "Rate limit exceeded"}),
    "a 400 with a time": Fault("*", 400, headers={"Retry-After": "1"}),
}


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.mark.slow
@pytest.mark.parametrize("wording", REFUSALS)
def test_one_call_a_second_only_slows_a_call_down(lab, wording):
    lab.api.calls_per_second, lab.api.over_the_limit = 1, REFUSALS[wording]
    with solver(FREENS_RETRY_TIMEOUT="20") as freens:
        freens.present(many(8))
        assert len(lab.account.txt()) == 8
        freens.cleanup(many(8))
        assert lab.account.txt() == []
        assert len(lab.api.requests) < 50

        lab.api.reset()
        lab.api.latency = 0.2
        freens.present(many(40), wait=False)
    assert lab.api.most_at_once == 4


@pytest.mark.slow
@pytest.mark.parametrize("how", [503, "hang"])
def test_an_api_that_goes_down_does_not_hold_up_the_wait(lab, how):
    lab.account.lag["b"] = 13

    def progress(line):
        if line.startswith("Waiting up to"):
            lab.api.fail("*", how)

    with solver(progress, FREENS_PROPAGATION_TIMEOUT="60") as freens:
        freens.present(PAIR, wait=False)
        started = time.monotonic()
        seconds = freens.wait([NAME])
    assert seconds["b.freens.ru"] <= time.monotonic() - started < 25
    assert len(lab.api.calls("GET")) == 4  # the last of them met the fault


@pytest.mark.parametrize("how", [503, pytest.param("hang", marks=pytest.mark.slow)])
def test_an_api_that_is_down_from_the_start_does_not_stretch_the_wait(lab, how):
    lab.api.fail("*", how)
    message = "Gave up after 3 s" if how == 503 else "After 15 s, FreeNS has not listed"
    with (
        solver(FREENS_PROPAGATION_TIMEOUT="3") as freens,
        pytest.raises(FreensError, match=message),
    ):
        freens.wait([NAME])


def test_a_call_that_shares_a_listing_has_a_budget_of_its_own(lab, pool):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}", f"_acme-challenge TXT {OTHER}")
    lab.api.fail("GET", 500, path="/records")
    with solver(FREENS_RETRY_TIMEOUT="6") as freens:
        first = pool.submit(freens.cleanup, PAIR)
        time.sleep(4)
        second = pool.submit(freens.cleanup, [Challenge(NAME, OTHER)])
        with pytest.raises(FreensError, match="Gave up after 6 s"):
            first.result()
        lab.api.faults.clear()
        second.result()
    assert lab.account.txt() == [STORED]


def test_a_call_goes_on_when_the_one_whose_listing_it_shares_is_cancelled(lab, pool):
    lab.api.fail("GET", "hang", times=1)
    cancel = threading.Event()
    with solver() as freens:
        first = pool.submit(freens.present, many(1), cancel=cancel)
        wait_until(lambda: lab.api.requests, "the first call")
        second = pool.submit(freens.present, PAIR)
        time.sleep(0.5)
        cancel.set()
        with pytest.raises(FreensError, match="cancelled"):
            first.result()
        second.result()
    assert lab.account.txt() == [STORED]


@pytest.mark.parametrize(
    "match",
    [
        f"ip daddr {{ {network.SERVER_A}, {network.SERVER_B} }}",
        f"ip daddr {network.REGISTRAR}",
        f"ip daddr != {network.RESOLVER}",
    ],
    ids=["freens", "its parent", "every server"],
)
@pytest.mark.parametrize("after", [0.3, 1.3], ids=["over udp", "over tcp"])
def test_cancelling_does_not_wait_for_silent_name_servers(lab, pool, match, after):
    lab.network.drop(match)
    cancel = threading.Event()
    with solver() as freens:
        call = pool.submit(freens.present, PAIR, cancel=cancel)
        time.sleep(after)
        cancel.set()
        with pytest.raises(FreensError, match="cancelled"):
            call.result(2.5)  # the questions in flight have 3.7 s or more to go
    assert lab.api.calls("POST") == []


def test_a_hanging_call_does_not_outlast_the_budget_by_its_whole_timeout(lab):
    lab.api.fail("GET", 500, times=1)
    lab.api.fail("GET", "hang")
    with solver(FREENS_RETRY_TIMEOUT="2") as freens, pytest.raises(FreensError) as caught:
        freens.locate(NAME)
    assert "within 30 s" not in str(caught.value)
    assert "Gave up after 2 s" in str(caught.value)


def test_a_challenge_takes_few_threads(lab, monkeypatch):
    started = []
    start = threading.Thread.start

    def counting(thread):
        started.append(thread.name)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", counting)
    lab.account.lag.update(a=NEVER, b=NEVER)
    with solver() as freens:
        freens.present(many(200), wait=False)
        lab.account.catch_up()
        freens.wait(name for name, _ in many(200))
        freens.cleanup(many(200))
    assert 0 < started.count("freens (call)") < 50
