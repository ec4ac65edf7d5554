"""`lego-renew`, which runs lego with our script and installs the result. Start at `cli.py`."""

from .cli import main

__all__ = ["main"]
