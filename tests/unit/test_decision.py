import dns.name
import pytest
from hypothesis import given
from hypothesis import strategies as st

from certbot_dns_freens.relay.decision import Change, check_change, may_use_wildcard
from certbot_dns_freens.relay.grants import Grant
from certbot_dns_freens.relay.refusals import Refusal

DIGEST = "d" * 43


def name(text):
    return dns.name.from_text(text.replace("@", "_acme-challenge"), dns.name.from_text("z.test"))


GRANT = Grant("web1", "secret", ((name("@.www"),), (name("@.m"), name("end"))), (name("p"),))


def is_allowed(*change):
    try:
        check_change(GRANT, Change(*change))
    except Refusal:
        return False
    return True


@pytest.mark.parametrize("text", ["@.www", "@.m", "end", "@.p", "@.a.p", "@.a.b.p"])
def test_a_granted_name_takes_digests_and_nothing_else(text):
    assert is_allowed(True, name(text), DIGEST)
    assert is_allowed(False, name(text), None)
    assert not is_allowed(True, name(text), f"{DIGEST}x")
    assert not is_allowed(True, name(text), DIGEST, "A")


@pytest.mark.parametrize(
    "text", ["@", "www", "@.a.www", "@.end", "p", "a.p", "*.p", "@.*.p", "@.xp", "x.@.p", "@.a\\.p"]
)
def test_any_other_name_takes_nothing(text):
    assert not is_allowed(True, name(text), DIGEST)
    assert not is_allowed(False, name(text), None)


@given(st.lists(st.sampled_from(["p", "xp", "www", "a"]), max_size=3))
def test_a_wildcard_is_used_only_inside_a_subtree_and_above_no_foreign_alias(labels):
    wildcard = name(".".join(["*", *labels]))
    assert may_use_wildcard(GRANT, wildcard, []) == (labels[-1:] == ["p"])
    assert not may_use_wildcard(GRANT, wildcard, [name(".".join(["@", "x", *labels]))])
