"""Tests for the times at which a certificate becomes due and overdue for renewal."""

import pytest

from certbot_dns_freens.certificate import DAY, Certificate


@pytest.mark.parametrize(
    ("lifetime", "traits", "due", "overdue"),
    [
        (90, {}, 30, 22.5),
        (45, {}, 15, 11.25),
        (10, {}, 5, 2.5),
        (1, {}, 0.5, 0.25),
        (90, {"window": 10 * DAY}, 10, 7.5),
        (90, {"window": 60 * DAY}, 60, 22.5),
    ],
)
def test_due_and_overdue_times_depend_on_lifetime_and_renewal_window(
    lifetime, traits, due, overdue
):
    certificate = Certificate((), 1000 * DAY, (1000 + lifetime) * DAY, **traits)
    left = [(certificate.expires - time) / DAY for time in (certificate.due, certificate.overdue)]
    assert left == pytest.approx([due, overdue])
