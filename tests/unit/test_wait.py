"""When a server counts as ready, and when the CA's cache has to be waited out."""

from collections import Counter

import pytest

from certbot_dns_freens.freens.polling import STREAK, Backlog, Target
from certbot_dns_freens.freens.propagation import names_shared_with_other_orders
from certbot_dns_freens.freens.records import PROBE_PREFIX

from .zones import ZONE, name, place

OURS, THEIRS = "o" * 43, "t" * 43
PROBE = PROBE_PREFIX.ljust(43, "p")


@pytest.mark.parametrize(
    ("text", "records", "seen", "waits"),
    [
        ("%", [], [], False),
        ("%", [f"% TXT {OURS}"], [], False),
        ("%", [f"% TXT {THEIRS}"], [], True),
        ("%", [], [THEIRS], True),
        ("%", ["% TXT a-note"], ["a-note"], False),
        ("%", [f"% TXT {PROBE}"], [PROBE], False),
        ("%", [f"%.www TXT {THEIRS}"], [], False),
        ("%", ["* A 1", f"* TXT {THEIRS}"], [THEIRS], False),
        ("%.app", ["* A 1", f"* TXT {THEIRS}"], [], True),
        ("%.app", ["* A 1"], [THEIRS], False),
    ],
)
def test_another_orders_value_means_a_wait_for_the_cas_cache(text, records, seen, waits):
    placement = place(text, records)
    counts = Counter([placement.record_name])
    shared = names_shared_with_other_orders({placement: {OURS}}, {placement: {OURS, *seen}}, counts)
    assert shared == [placement.record_name] * waits


@pytest.mark.parametrize(("names", "waits"), [(1, True), (2, False)])
def test_listed_values_are_the_orders_own_up_to_the_number_of_its_names(names, waits):
    placement = place("%", [f"% TXT {OURS}", f"% TXT {THEIRS}"])
    values = {placement: {OURS, THEIRS}}
    assert (
        bool(names_shared_with_other_orders(values, values, Counter({name("%"): names}))) == waits
    )


@pytest.mark.parametrize(
    ("records", "answers", "still_needed"),
    [
        (1, "", STREAK),
        (3, "", 2 + STREAK),
        (1, "nnyy", STREAK - 2),
        (1, "yy?", STREAK - 2),
        (1, "yyyn", STREAK),
        (3, "yn", 1 + STREAK),
        (3, "yyyyn", 3 * STREAK),
    ],
)
def test_a_record_that_comes_and_goes_needs_a_streak_of_answers(records, answers, still_needed):
    targets = [Target(ZONE.name, name(f"n{n}"), "TXT", (), None, set()) for n in range(records)]
    backlog = Backlog(targets)
    for answer in answers:
        backlog.record([{"y": True, "n": False, "?": None}[answer]])
    assert len(backlog.questions) == still_needed
