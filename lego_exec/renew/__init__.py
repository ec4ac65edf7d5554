"""`lego-renew`, which runs lego with our script and installs the result. Start at `cli.py`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec


def main(arguments: Sequence[str] | None = None) -> int:
    # The single file cannot carry it, since it is compiled.
    if not find_spec("cryptography"):
        print(
            "error: lego-renew needs Python's cryptography package, which is not installed. "
            "No certificate was renewed. To install the package, run:\n"
            "  apt-get install python3-cryptography",
            file=sys.stderr,
        )
        return 1
    warnings.simplefilter("ignore")  # a library's warning would reach the owner at every run
    from . import cli

    return cli.main(arguments)
