"""Support for the lego ACME client.

`lego-freens` is the script that lego's exec DNS provider calls to add and remove TXT records.
`lego-renew` runs lego with that script to obtain and renew certificates.
"""

from .cli import main

__all__ = ["main"]
