import pytest

from ..lab.relay import Relay
from ..lab.world import ZONE


@pytest.fixture
def stopped_relay(lab, host):
    """Return a relay that has no hosts and has not been started."""
    return Relay(lab, host)


@pytest.fixture
def relay(stopped_relay):
    stopped_relay.grant("web1", f"*.{ZONE}")
    yield stopped_relay.start()
    stopped_relay.stop()
