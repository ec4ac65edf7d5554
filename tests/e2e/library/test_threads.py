"""Tests of one Solver that is shared by many threads, or reused for many calls."""

import gc
import threading
import time
from concurrent import futures

import pytest

from certbot_dns_freens.freens import Challenge, FreensError

from ...lab import network
from ...lab.account import NEVER
from ...lab.daemons import wait_until
from ...lab.world import ZONE
from ..common import NAME, STORED, VALUE, many, solver

PAIR = [Challenge(NAME, VALUE)]


@pytest.fixture
def pool():
    with futures.ThreadPoolExecutor(20) as pool:
        yield pool


def test_twenty_threads_share_four_connections(lab, pool):
    lab.api.latency = 0.2
    with solver() as freens:
        list(pool.map(lambda challenge: freens.present([challenge]), many(20)))
        assert len(lab.account.txt()) == 20
        list(pool.map(lambda challenge: freens.cleanup([challenge]), many(20)))
    assert lab.account.txt() == []
    assert lab.api.most_at_once == len({request.connection for request in lab.api.requests}) == 4


def test_twenty_threads_with_the_same_challenge_create_one_record(lab, pool):
    lab.api.latency = 0.05
    with solver() as freens:
        list(pool.map(lambda _: freens.present(PAIR, wait=False), range(20)))
    assert lab.account.txt() == [STORED]


def test_retry_after_in_one_thread_delays_the_other_threads(lab, pool):
    lab.api.fail("POST", 429, times=1, headers={"Retry-After": "2"})
    lines = []
    with solver(progress=lines.append) as freens:
        first = pool.submit(freens.present, PAIR)
        wait_until(lambda: any("429" in line for line in lines), "the refusal")
        before = len(lab.api.requests)
        freens.present(many(1))
        first.result()
    assert lab.api.requests[before].time >= lab.api.calls("POST")[0].time + 2


def test_next_call_does_not_reuse_zones_delegations_outages_or_rate_limits(lab):
    elsewhere = "_acme-challenge.new.example.com"
    lab.api.fail("POST", 429, times=1)
    with solver(FREENS_PROPAGATION_TIMEOUT="1") as freens:
        lab.network.drop(f"ip daddr != {network.RESOLVER}")
        assert set(freens.present(PAIR).values()) == {None}
        lab.network.reset()
        lab.account.add_zone("new.example.com")
        lab.delegate("new.example.com")
        lab.delegate(ZONE, [])
        lab.publish()

        assert freens.locate(elsewhere) == elsewhere
        with pytest.raises(FreensError, match="is not delegated"):
            freens.locate(NAME)
        lab.api.latency = 0.2
        freens.present([Challenge(f"n{n}.{elsewhere}", VALUE) for n in range(8)], wait=False)
    assert lab.api.most_at_once > 1


@pytest.mark.parametrize("in_the_account", [False, True])
def test_cleanup_removes_the_old_record_after_a_cname_changes(lab, in_the_account):
    name = NAME if in_the_account else "_acme-challenge.example.com"

    def point_at(target):
        lab.registrar["example.com."][2:] = [f"_acme-challenge CNAME {target}.{ZONE}."]
        for record in lab.account.zones[ZONE].records():
            if record.type == "CNAME":
                lab.account.delete(record)
        lab.account.add(ZONE, f"_acme-challenge CNAME {target}.{ZONE}")
        lab.publish()

    point_at("first")
    with solver() as freens:
        assert freens.locate(name) == f"first.{ZONE}"
        assert lab.api.calls("POST") == []
        freens.present([Challenge(name, VALUE)])
        point_at("second")
        assert freens.locate(name) == f"second.{ZONE}"
        freens.cleanup([Challenge(name, VALUE)])
    assert lab.account.txt() == []


def test_rollback_keeps_the_record_of_a_concurrent_call_for_the_same_challenge(lab, pool):
    lab.account.lag["b"] = NEVER
    lines, cancel = [], threading.Event()
    with solver(progress=lines.append) as freens:
        first = pool.submit(freens.present, PAIR, cancel=cancel)
        wait_until(lambda: any("a.freens.ru is up to date" in line for line in lines), "the wait")
        second = pool.submit(freens.present, PAIR, wait=False)
        # Give the second call time to find the existing record and rely on it.
        futures.wait([second], timeout=2)
        cancel.set()
        with pytest.raises(FreensError, match="cancelled"):
            first.result(30)
        second.result(30)
    assert lab.account.txt() == [STORED]


def test_rollback_keeps_the_record_of_an_earlier_successful_call(lab):
    lab.account.lag["b"] = NEVER
    with solver(FREENS_PROPAGATION_TIMEOUT="2") as freens:
        freens.present(PAIR, wait=False)
        with pytest.raises(FreensError, match="still missing"):
            freens.present(PAIR)
    assert lab.account.txt() == [STORED]


@pytest.mark.parametrize("stuck", ["lag", "silence", "api"])
def test_close_cancels_rolls_back_and_stops_all_threads(lab, pool, stuck):
    lab.account.lag["b"] = NEVER
    if stuck == "silence":
        lab.network.drop(f"ip daddr {network.SERVER_B}")
    if stuck == "api":
        lab.api.fail("GET", "hang", times=1)
    freens, earlier = solver(FREENS_HTTP_TIMEOUT="3"), set(threading.enumerate())

    def solver_threads():
        return [t for t in set(threading.enumerate()) - earlier if t.name.startswith("freens")]

    call = pool.submit(freens.present, PAIR)
    wait_until(lambda: lab.api.calls("GET" if stuck == "api" else "POST"), "the run")
    time.sleep(1.5)  # Wait until the DNS client has fallen back to TCP.
    assert solver_threads()
    freens.close()
    assert solver_threads() == []
    with pytest.raises(FreensError, match="cancelled"):
        call.result(30)
    assert lab.account.txt() == []


def test_cleanup_still_works_after_close(lab):
    with solver() as freens:
        freens.present(PAIR)
    with freens:
        freens.cleanup(PAIR)
    assert lab.account.txt() == []


def test_repeated_calls_do_not_leak_objects(lab):
    def objects_after(challenges):
        for challenge in challenges:
            freens.present([challenge], wait=False)
            freens.cleanup([challenge])
        gc.collect()
        kinds = (type(each).__module__ for each in gc.get_objects())
        return sum(str(kind).startswith(("certbot_dns_freens", "dns.name")) for kind in kinds)

    lab.account.lag.update(a=NEVER, b=NEVER)
    with solver() as freens:
        challenges = many(70)
        assert objects_after(challenges[:10]) + 20 > objects_after(challenges[10:])


@pytest.mark.parametrize("line", ["Adding", "retrying", "is up to date"])
def test_present_rolls_back_when_the_progress_callback_exits(lab, line):
    def progress(text):
        if line in text:
            raise SystemExit

    lab.account.lag["b"] = NEVER
    lab.api.fail("POST", 500, times=1, stored=True)
    with solver(progress) as freens, pytest.raises(SystemExit):
        freens.present(many(3))
    assert lab.account.txt() == []
