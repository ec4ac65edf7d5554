"""`lego-freens`, the script for lego's exec provider, and `lego-renew`, which runs lego with it."""

from .cli import main

__all__ = ["main"]
