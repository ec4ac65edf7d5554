"""`freens-acme`: its arguments. Each command has a file of its own."""

from __future__ import annotations

import argparse
from importlib import import_module
from pathlib import Path
from typing import Callable, TypeVar

from dns.name import Name

from .. import __version__, command
from ..freens import FreensError
from ..freens.face import DEFAULT_CREDENTIALS, LETS_ENCRYPT, parse_domain, parse_name, show

T = TypeVar("T")


def main() -> int:
    given = _parser().parse_args(namespace=argparse.Namespace(credentials=None, verbose=False))
    # Only the chosen command is loaded: a hook starts twice for every name.
    module = import_module(f".{given.module}", __name__)
    return command.run(lambda: module.run(given), verbose=given.verbose)


def _parser() -> argparse.ArgumentParser:
    # Accepted before the command or after it. SUPPRESS keeps one from erasing the other.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--version", action="version", version=f"freens-acme {__version__}")
    shared.add_argument(
        "--credentials",
        metavar="FILE",
        help=f"the credentials file (default: $FREENS_CREDENTIALS, or {DEFAULT_CREDENTIALS})",
    )
    shared.add_argument("--verbose", action="store_true", help="log each API call and DNS question")
    parser = argparse.ArgumentParser(
        prog="freens-acme", description="Tools for dns-01 through FreeNS.", parents=[shared]
    )
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )

    def add(name: str, summary: str, module: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(
            name, help=summary, description=description, parents=[shared], allow_abbrev=False
        )
        subparser.set_defaults(module=module or name, refuse=subparser.error)
        return subparser

    check = add("check", "rehearse issuance, with no CA involved")
    check.add_argument(
        "names", metavar="NAME", nargs="+", type=_domains, help="as you would give it to certbot"
    )
    check.add_argument(
        "--ca",
        metavar="DOMAIN",
        type=_ca,
        default=LETS_ENCRYPT,
        help="the CA's name in CAA records (default: %(default)s)",
    )
    check.add_argument("--no-probe", action="store_true", help="write no test record")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")

    status = add("status", "tell whether this host's certificates will renew")
    status.add_argument(
        "--certbot-dir",
        metavar="DIR",
        type=Path,
        help="certbot's folder (default: /etc/letsencrypt)",
    )
    status.add_argument(
        "--lego-conf",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a file of lego-renew; may be repeated (default: /etc/freens/lego*.conf)",
    )
    status.add_argument(
        "--ca",
        metavar="DOMAIN",
        type=_ca,
        default=LETS_ENCRYPT,
        help="the name in CAA records of a CA that is not Let's Encrypt",
    )
    formats = status.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the findings as JSON")
    formats.add_argument(
        "--prometheus", action="store_true", help="print metrics for node_exporter"
    )
    status.add_argument("-q", "--quiet", action="store_true", help="print only what needs a person")

    sweep = add("sweep", "list or delete the records that killed runs left behind")
    sweep.add_argument("zones", metavar="ZONE", nargs="*", type=_name, help="default: all")
    sweep.add_argument("--delete", action="store_true", help="delete what outlasts the grace")
    sweep.add_argument(
        "--grace",
        metavar="SECONDS",
        type=_seconds(0),
        default=600,
        help="time for validations in flight to finish (default: %(default)s)",
    )

    hook = add("certbot-hook", "act as certbot's manual auth or cleanup hook", "hook")
    hook.add_argument("stage", choices=["auth", "cleanup"], help="which of the two")
    return parser


def _argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except FreensError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


_name, _domain = _argument(parse_name), _argument(parse_domain)


def _ca(text: str) -> str:
    return show(_name(text))


def _domains(text: str) -> list[Name]:
    """Like certbot's -d, one argument may hold several names."""
    return [_domain(item) for item in text.replace(",", " ").split() or [""]]


def _seconds(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= 86400:
            raise argparse.ArgumentTypeError(f"give a whole number of seconds, {least} to 86400")
        return int(text)

    return parse
