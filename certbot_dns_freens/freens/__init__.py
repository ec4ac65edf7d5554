"""A library that publishes dns-01 challenges in FreeNS. Only the names in `__all__` are public."""

from .errors import FreensError
from .records import Challenge
from .settings import Settings, load_settings
from .solver import Solver

__all__ = ["Challenge", "FreensError", "Settings", "Solver", "load_settings"]
