"""Fixtures for the end-to-end tests."""

import functools

import pytest

from ..lab.nginx import start_nginx


@pytest.fixture
def nginx(host):
    """Return a function that starts nginx on the test host with the given sites."""
    return functools.partial(start_nginx, host)
