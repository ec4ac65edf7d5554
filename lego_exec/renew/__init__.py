"""The `lego-renew` command, which obtains and renews certificates by running lego.

lego solves the dns-01 challenges with `lego-freens`, this project's script for lego's exec
provider. `lego-renew` decides when to run lego, checks the new certificate, installs its files and
runs the reload hook. To read the code, start with `cli.py` and `renewal.py`.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec


def main(arguments: Sequence[str] | None = None) -> int:
    # The single-file build (lego-freens.pyz) cannot include cryptography, which has compiled code.
    if not find_spec("cryptography"):
        print(
            "error: lego-renew needs Python's cryptography package, which is not installed. "
            "No certificate was renewed. To install the package, run:\n"
            "  apt-get install python3-cryptography",
            file=sys.stderr,
        )
        return 1
    # A library's deprecation warning would otherwise be mailed to the user on every run.
    warnings.simplefilter("ignore")
    from . import cli

    return cli.main(arguments)
