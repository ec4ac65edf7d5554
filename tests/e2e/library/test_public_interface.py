"""Tests of the library's public interface, called in the test process against the lab."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from certbot_dns_freens.freens import Challenge, FreensError

from ...lab.account import NEVER
from ...lab.world import ZONE
from ..common import NAME, OTHER, STORED, VALUE, many, solver

NO_DNS = {"FREENS_NAMESERVERS": "a.freens.ru", "FREENS_PROPAGATION_TIMEOUT": "0"}


@pytest.mark.smoke
def test_hundred_names_need_few_requests_on_four_connections(lab):
    lab.api.latency = 0.02
    lab.account.lag["b"] = 1
    challenges = many(100)
    with solver() as freens:
        seconds = freens.present(challenges + challenges[:5])
        assert all(lab.served("b", name) == {value} for name, value in challenges)
        assert len(lab.account.txt()) == 100
        freens.cleanup(challenges)
    assert list(seconds) == ["a.freens.ru", "b.freens.ru"]
    assert seconds["b.freens.ru"] > 0
    assert lab.account.txt() == []
    assert len(lab.api.requests) == 203
    assert lab.api.most_at_once == len({request.connection for request in lab.api.requests}) == 4
    assert lab.resolver.questions().count(".") == 1


def test_present_succeeds_under_a_strict_rate_limit(lab):
    lab.api.calls_per_second = 2
    with solver() as freens:
        freens.present(many(8))
    assert len(lab.account.txt()) == 8


def test_name_outside_the_account_stops_the_batch_before_any_write(lab):
    with solver() as freens, pytest.raises(FreensError, match="is not in any zone"):
        freens.present([*many(3), Challenge("_acme-challenge.example.net", VALUE)])
    assert lab.api.calls("POST") == []


def test_one_rejected_record_rolls_back_the_whole_batch(lab):
    lab.api.fail("POST", 422, name="_acme-challenge.n20")
    with solver() as freens, pytest.raises(FreensError, match="HTTP 422"):
        freens.present(many(30))
    assert lab.api.calls("DELETE")
    assert lab.account.txt() == []


@pytest.mark.parametrize("status", [401, 404, 503, None])
def test_errors_can_be_pickled(lab, status):
    if status:
        lab.api.fail("GET", status)
    with solver(FREENS_RETRY_TIMEOUT="0") as freens, pytest.raises(FreensError) as caught:
        freens.locate("_acme-challenge.example.net")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is type(caught.value)
    assert str(copy) == str(caught.value)
    assert copy.diagnosis.remedy == caught.value.diagnosis.remedy


def test_rollback_keeps_a_value_that_existed_before(lab):
    lab.account.add(ZONE, f"_acme-challenge TXT {VALUE}")
    lab.account.lag["b"] = NEVER
    with (
        solver(FREENS_PROPAGATION_TIMEOUT="1") as freens,
        pytest.raises(FreensError, match="missing"),
    ):
        freens.present([Challenge(NAME, VALUE), Challenge(NAME, OTHER)])
    assert lab.account.txt() == [STORED]


def test_cleanup_warns_when_the_created_record_is_not_listed(lab, caplog):
    lab.api.page_size = 2
    with solver() as freens:
        freens.present([Challenge(NAME, VALUE)])
        freens.cleanup([Challenge(NAME, VALUE)])
    assert f'"{VALUE}" was created, but FreeNS does not list it' in caplog.text


@pytest.mark.parametrize(
    "challenge",
    [
        *((NAME, value) for value in ["", 'a"b', "a\nb", "a\\b", "я", "x" * 256]),
        *((name, VALUE) for name in ["", ".", "@", f"*.{ZONE}", f"a b.{ZONE}", f"a..{ZONE}"]),
    ],
    ids=lambda challenge: repr(challenge)[:45],
)
def test_invalid_challenge_is_rejected_before_any_request(running_lab, challenge):
    running_lab.api.reset()
    with solver() as freens, pytest.raises(FreensError, match=r"cannot be used|not a domain name"):
        freens.present([Challenge(*challenge)])
    assert running_lab.api.requests == []


labels = st.lists(st.sampled_from(["v", "dev", "Dev", "_x"]), max_size=3).map(
    lambda chosen: ".".join([*chosen, "example.com"])
)


@settings(max_examples=60)
@given(zones=st.lists(labels, min_size=1, max_size=5, unique_by=str.lower), name=labels)
def test_record_is_created_in_the_most_specific_zone(lab, zones, name):
    lab.account.reset()
    lab.account.lag.update(a=NEVER, b=NEVER)
    for zone in zones:
        lab.account.add_zone(zone)
    holders = [zone for zone in zones if f".{name}".lower().endswith(f".{zone}".lower())]
    with solver(**NO_DNS) as freens:
        if not holders:
            with pytest.raises(FreensError, match="is not in any zone"):
                freens.present([Challenge(name, VALUE)])
            return
        freens.present([Challenge(name, VALUE)])
    zone = max(holders, key=len)
    relative = name.lower()[: -len(zone)].rstrip(".") or "@"
    assert lab.account.txt() == [f"{zone}: {relative} TXT {VALUE}"]


pairs = st.tuples(st.sampled_from(["a", "A", "b.a"]), st.sampled_from(["one", "One", "-two"]))
steps = st.tuples(
    st.sampled_from(["present", "cleanup"]), st.lists(pairs, max_size=3), st.booleans()
)


@settings(max_examples=40)
@given(sequence=st.lists(steps, max_size=6), quotes=st.booleans(), refuses=st.booleans())
def test_any_sequence_of_present_and_cleanup_behaves_like_set_operations(
    lab, sequence, quotes, refuses
):
    lab.account.add_zone(ZONE, "a TXT theirs", "a A 192.0.2.1")
    lab.account.lag.update(a=NEVER, b=NEVER)
    lab.api.quotes_txt, lab.api.refuses_twins = quotes, refuses
    expected = set(lab.account.contents())
    with solver(**NO_DNS) as one_host, solver(**NO_DNS) as another:
        for action, chosen, on_another in sequence:
            call = getattr(another if on_another else one_host, action)
            call(Challenge(f"{name}.{ZONE}", value) for name, value in chosen)
            lines = {f"{ZONE}: {name.lower()} TXT {value}" for name, value in chosen}
            expected = expected | lines if action == "present" else expected - lines
            assert lab.account.contents() == sorted(expected)
