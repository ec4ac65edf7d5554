import functools
import os
import shlex
import sys

import pytest
from hypothesis import HealthCheck, settings

from .lab import network
from .lab.host import BIN, Host
from .lab.world import Lab

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

why_unavailable = functools.cache(network.why_unavailable)


def pytest_addoption(parser):
    parser.addoption("--live", action="store_true", help="run the conformance tests against FreeNS")


def pytest_collection_modifyitems(items):
    # Slow tests mostly wait, so they start first. Each worker takes two tests at the start, and
    # alternating them gives it one slow test and one that uses the CPU.
    slow = [item for item in items if item.get_closest_marker("slow")]
    for place, item in enumerate(slow):
        items.remove(item)
        items.insert(2 * place, item)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config, specs):
    if not config.getoption("live") and not why_unavailable():
        for spec in specs:
            spec.python = shlex.join([str(network.SEAL), sys.executable])


@pytest.fixture(scope="session")
def running_lab(tmp_path_factory):
    if not network.is_sealed():
        reason = why_unavailable() or "with -n0, start pytest through tests/lab/seal"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The lab cannot run: {reason}")
    lab = Lab(tmp_path_factory.mktemp("lab"))
    for python in {sys.executable, BIN / "python"}:
        lab.trust_in(python)
    # Tests that call the library run in this process.
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("FREENS_"):
            del os.environ[name]
    return lab


@pytest.fixture
def lab(running_lab):
    running_lab.reset()
    return running_lab


@pytest.fixture
def host(lab, tmp_path):
    host = Host(tmp_path)
    yield host
    host.stop()
    assert host.leaks() == []
