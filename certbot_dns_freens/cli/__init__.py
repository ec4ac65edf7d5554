"""`freens-acme`: its arguments. Each command has a file of its own."""

from __future__ import annotations

import argparse

from .. import __version__, command
from ..freens import FreensError
from ..freens.names import challenge_name, parse_name, show
from . import check, hook, sweep


def main() -> int:
    arguments = _parser().parse_args()
    return command.run(lambda: arguments.run(arguments))


def _parser() -> argparse.ArgumentParser:
    # Accepted before the command or after it. SUPPRESS keeps one from erasing the other.
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--version", action="version", version=f"freens-acme {__version__}")
    shared.add_argument(
        "--credentials",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="the credentials file (default: $FREENS_CREDENTIALS)",
    )
    parser = argparse.ArgumentParser(
        prog="freens-acme", description="Tools for dns-01 through FreeNS.", parents=[shared]
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, parents=[shared], allow_abbrev=False
        )

    checking = add("check", "rehearse issuance, with no CA involved")
    checking.add_argument(
        "names", metavar="NAME", nargs="+", type=_domains, help="as you would give it to certbot"
    )
    checking.add_argument(
        "--ca",
        metavar="DOMAIN",
        type=_name,
        default="letsencrypt.org",
        help="the CA's name in CAA records (default: %(default)s)",
    )
    checking.add_argument("--no-probe", action="store_true", help="write no test record")
    checking.add_argument("--json", action="store_true", help="print the findings as JSON")
    checking.set_defaults(
        run=lambda given: check.run(
            vars(given).get("credentials"),
            [name for names in given.names for name in names],
            ca=given.ca,
            probe=not given.no_probe,
            as_json=given.json,
        )
    )

    sweeping = add("sweep", "list or delete the records that killed runs left behind")
    sweeping.add_argument("zones", metavar="ZONE", nargs="*", type=_name, help="default: all")
    sweeping.add_argument("--delete", action="store_true", help="delete what outlasts the grace")
    sweeping.add_argument(
        "--grace",
        metavar="SECONDS",
        type=_grace,
        default=600,
        help="time for validations in flight to finish (default: %(default)s)",
    )
    sweeping.set_defaults(
        run=lambda given: sweep.run(
            vars(given).get("credentials"), given.zones, delete=given.delete, grace=given.grace
        )
    )

    hooking = add("certbot-hook", "act as certbot's manual auth or cleanup hook")
    hooking.add_argument("stage", choices=["auth", "cleanup"])
    hooking.set_defaults(run=lambda given: hook.run(vars(given).get("credentials"), given.stage))
    return parser


def _name(text: str) -> str:
    try:
        return show(parse_name(text))
    except FreensError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _domains(text: str) -> list[str]:
    """Like certbot's -d, one argument may hold several names."""
    domains = []
    for item in text.replace(",", " ").split() or [""]:
        base = _name(item.removeprefix("*."))
        _name(challenge_name(base))  # it has to fit, too
        domains.append(f"*.{base}" if item.startswith("*.") else base)
    return domains


def _grace(text: str) -> int:
    if not text.isdecimal() or int(text) > 86400:
        raise argparse.ArgumentTypeError("give a whole number of seconds from 0 to 86400")
    return int(text)
