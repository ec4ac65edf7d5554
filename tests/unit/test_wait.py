"""Tests of when a name server counts as ready, and when to wait for the CA's DNS cache."""

from collections import Counter

import pytest

from certbot_dns_freens.freens.polling import STREAK, QueryQueue, Target
from certbot_dns_freens.freens.propagation import names_shared_with_other_orders
from certbot_dns_freens.freens.records import PROBE_PREFIX

from .zones import ZONE, name, place

OWN_VALUE, OTHER_VALUE = "o" * 43, "t" * 43
PROBE = PROBE_PREFIX.ljust(43, "p")


@pytest.mark.parametrize(
    ("text", "records", "seen", "waits"),
    [
        ("%", [], [], False),
        ("%", [f"% TXT {OWN_VALUE}"], [], False),
        ("%", [f"% TXT {OTHER_VALUE}"], [], True),
        ("%", [], [OTHER_VALUE], True),
        ("%", ["% TXT a-note"], ["a-note"], False),
        ("%", [f"% TXT {PROBE}"], [PROBE], False),
        ("%", [f"%.www TXT {OTHER_VALUE}"], [], False),
        ("%", ["* A 1", f"* TXT {OTHER_VALUE}"], [OTHER_VALUE], False),
        ("%.app", ["* A 1", f"* TXT {OTHER_VALUE}"], [], True),
        ("%.app", ["* A 1"], [OTHER_VALUE], False),
    ],
)
def test_value_from_another_order_requires_waiting_for_the_ca_cache(text, records, seen, waits):
    placement = place(text, records)
    counts = Counter([placement.record_name])
    shared = names_shared_with_other_orders(
        {placement: {OWN_VALUE}}, {placement: {OWN_VALUE, *seen}}, counts
    )
    assert shared == [placement.record_name] * waits


@pytest.mark.parametrize(("names", "waits"), [(1, True), (2, False)])
def test_listed_values_count_as_own_up_to_the_number_of_names_in_the_order(names, waits):
    placement = place("%", [f"% TXT {OWN_VALUE}", f"% TXT {OTHER_VALUE}"])
    values = {placement: {OWN_VALUE, OTHER_VALUE}}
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
def test_query_queue_requires_consecutive_correct_answers(records, answers, still_needed):
    """In `answers`, "y" has the record, "n" lacks the record, and "?" is no answer."""
    targets = [Target(ZONE.name, name(f"n{n}"), "TXT", (), None, set()) for n in range(records)]
    queue = QueryQueue(targets)
    for answer in answers:
        queue.record([{"y": True, "n": False, "?": None}[answer]])
    assert len(queue.queries) == still_needed
