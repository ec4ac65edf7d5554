"""Limits hold on a bad day, and one caller's trouble is not another's.

No test here is about speed. Each bound lies far from both the limit and the fault that it guards.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from certbot_dns_freens.freens import Challenge, FreensError

from ...lab import network
from ...lab.api import Fault
from ..common import NAME, VALUE, many, solver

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
        assert len(lab.api.requests) < 75

        lab.api.reset()
        lab.api.latency = 0.2
        freens.present(many(40), wait=False)
    assert lab.api.most_at_once == 4


@pytest.mark.slow
@pytest.mark.parametrize("wording", ["a bare 429", "nginx's page", "a 500", "a closed connection"])
def test_one_call_in_two_seconds_only_slows_a_call_down(lab, wording):
    lab.api.calls_per_second, lab.api.over_the_limit = 0.5, REFUSALS[wording]
    with solver() as freens:
        freens.present(many(5))
    assert len(lab.account.txt()) == 5


@pytest.mark.slow
def test_a_create_still_gets_its_turn_when_each_listing_would_use_it_up(lab):
    lab.api.calls_per_second, lab.api.over_the_limit = 0.25, REFUSALS["a 500"]
    with solver() as freens:
        freens.present(PAIR)
    assert len(lab.account.txt()) == 1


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
    assert len(lab.api.calls("GET")) == 5  # the last of them met the fault


def test_an_api_that_is_down_from_the_start_does_not_stretch_the_wait(lab):
    lab.api.fail("*", 503)
    with (
        solver(FREENS_PROPAGATION_TIMEOUT="3") as freens,
        pytest.raises(FreensError, match="Gave up after 3 s"),
    ):
        freens.wait([NAME])


@pytest.mark.parametrize(
    "match",
    [
        f"ip daddr {{ {network.SERVER_A}, {network.SERVER_B} }}",
        f"ip daddr {network.REGISTRAR}",
        f"ip daddr != {network.RESOLVER}",
    ],
    ids=["freens", "its parent", "every server"],
)
def test_cancelling_does_not_wait_for_silent_name_servers(lab, pool, match):
    lab.network.drop(match)
    cancel = threading.Event()
    with solver() as freens:
        call = pool.submit(freens.present, PAIR, cancel=cancel)
        time.sleep(0.3)
        cancel.set()
        with pytest.raises(FreensError, match="cancelled"):
            call.result(15)  # one attempt takes up to 2 s, and the run would go on for a minute
    assert lab.api.calls("POST") == []
