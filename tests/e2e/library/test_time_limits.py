"""Tests that time limits and cancellation work under rate limits and outages.

These tests do not measure speed. Each time bound is well above the expected duration, and well
below the duration if the limit did not work.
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
RATE_LIMIT_RESPONSES = {
    "an nginx 503 page": Fault(
        "*", 503, body=b"<html><h1>503 Service Temporarily Unavailable</h1>"
    ),
    "a 429 without Retry-After": Fault("*", 429),
    "a 500": Fault("*", 500),
    "a closed connection": Fault("*", "reset"),
    "a 403 with a rate limit message": Fault("*", 403, body={"error": "Rate limit exceeded"}),
    "a 400 with Retry-After": Fault("*", 400, headers={"Retry-After": "1"}),
}


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.mark.slow
@pytest.mark.parametrize("response", RATE_LIMIT_RESPONSES)
def test_present_and_cleanup_succeed_under_a_limit_of_one_request_a_second(lab, response):
    lab.api.calls_per_second, lab.api.over_the_limit = 1, RATE_LIMIT_RESPONSES[response]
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
@pytest.mark.parametrize(
    "response", ["a 429 without Retry-After", "an nginx 503 page", "a 500", "a closed connection"]
)
def test_present_succeeds_under_a_limit_of_one_request_in_two_seconds(lab, response):
    lab.api.calls_per_second, lab.api.over_the_limit = 0.5, RATE_LIMIT_RESPONSES[response]
    with solver() as freens:
        freens.present(many(5))
    assert len(lab.account.txt()) == 5


@pytest.mark.slow
def test_create_succeeds_when_listing_before_each_retry_would_use_the_whole_rate_limit(lab):
    lab.api.calls_per_second, lab.api.over_the_limit = 0.25, RATE_LIMIT_RESPONSES["a 500"]
    with solver() as freens:
        freens.present(PAIR)
    assert len(lab.account.txt()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", [503, "hang"])
def test_wait_is_not_delayed_when_the_api_goes_down(lab, how):
    lab.account.lag["b"] = 13

    def progress(line):
        if line.startswith("Waiting up to"):
            lab.api.fail("*", how)

    with solver(progress, FREENS_PROPAGATION_TIMEOUT="60") as freens:
        freens.present(PAIR, wait=False)
        started = time.monotonic()
        seconds = freens.wait([NAME])
    assert seconds["b.freens.ru"] <= time.monotonic() - started < 25
    assert len(lab.api.calls("GET")) == 5  # The last request is the one that failed.


def test_wait_stops_retrying_the_api_at_the_propagation_timeout(lab):
    lab.api.fail("*", 503)
    with (
        solver(FREENS_PROPAGATION_TIMEOUT="3") as freens,
        pytest.raises(FreensError, match=r"retries \(3 s\) has run out"),
    ):
        freens.wait([NAME])


@pytest.mark.parametrize(
    "match",
    [
        f"ip daddr {{ {network.SERVER_A}, {network.SERVER_B} }}",
        f"ip daddr {network.REGISTRAR}",
        f"ip daddr != {network.RESOLVER}",
    ],
    ids=["freens", "parent zone", "every server"],
)
def test_cancelling_does_not_wait_for_silent_name_servers(lab, pool, match):
    lab.network.drop(match)
    cancel = threading.Event()
    with solver() as freens:
        call = pool.submit(freens.present, PAIR, cancel=cancel)
        time.sleep(0.3)
        cancel.set()
        with pytest.raises(FreensError, match="cancelled"):
            # One DNS attempt takes up to 2 s. Without cancellation, the call would take a minute.
            call.result(15)
    assert lab.api.calls("POST") == []
