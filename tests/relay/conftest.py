import pytest

from ..lab.relay import Relay
from ..lab.world import ZONE


@pytest.fixture
def idle(lab, host):
    """A relay that has not been started."""
    return Relay(lab, host)


@pytest.fixture
def relay(idle):
    idle.grant("web1", f"*.{ZONE}")
    yield idle.start()
    idle.stop()
