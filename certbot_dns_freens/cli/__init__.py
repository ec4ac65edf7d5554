"""`freens-acme`: its arguments. Each command has a file of its own."""

from __future__ import annotations

import argparse
import ipaddress
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Callable, TypeVar

from dns.name import Name

from .. import __version__, command
from ..checks.caa import LETS_ENCRYPT
from ..freens.errors import FreensError
from ..freens.names import Endpoint, parse_domain, parse_endpoint, parse_name, show
from ..freens.settings import DEFAULT_CREDENTIALS

DAY = 86400
USUAL_HOSTS_FILE = Path("/etc/freens/hosts.ini")
DESCRIPTION = """\
Check and watch certificates that are issued through FreeNS.

everyday use:
  freens-acme check example.com '*.example.com'   would issuance work?
  freens-acme status                              will each certificate renew?
  freens-acme status --served example.com:587     what does that port serve?
  freens-acme sweep --delete                      remove leftover challenges
  freens-acme set www.example.com A 192.0.2.1     switch an address safely"""

T = TypeVar("T")
Add = Callable[..., argparse.ArgumentParser]


def main() -> int:
    given = _parser().parse_args(namespace=argparse.Namespace(credentials=None, verbose=False))
    # Some libraries warn as they load, which cron would mail every day.
    warnings.simplefilter("ignore")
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
        prog="freens-acme",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[shared],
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

    _certificate_commands(add)
    _address_commands(add)
    hook = add("certbot-hook", "act as certbot's manual auth or cleanup hook", "hook")
    hook.add_argument("stage", choices=["auth", "cleanup"], help="which of the two")
    _relay_commands(add)
    return parser


def _certificate_commands(add: Add) -> None:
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

    status = add("status", "tell whether certificates will be renewed and served")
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
    status.add_argument(
        "--served",
        metavar="HOST[:PORT]",
        type=_tls_endpoint,
        action="append",
        default=[],
        help="a TLS endpoint to watch, on any machine; may be repeated (default port: 443)",
    )
    formats = status.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the findings as JSON")
    formats.add_argument(
        "--prometheus", action="store_true", help="print metrics for node_exporter"
    )
    status.add_argument("--all", action="store_true", help="also list every step that passed")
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


def _relay_commands(add: Add) -> None:
    grant = add("grant", "print a new relay secret, good only for a host's own names")
    revoke = add("revoke", "end a host's use of the relay, or of some names", "grant")
    rotate = add("rotate", "print a host's new secret, while the old one goes on working", "grant")
    grants = add("grants", "show the relay's hosts, and what each last did")
    serve = add("serve", "run the relay, which keeps the account's key from the hosts")
    for each in (grant, revoke, rotate):
        each.add_argument("host", metavar="HOST", help="a name of your choice, such as web1")
    grant.add_argument(
        "names", metavar="NAME", nargs="+", help="all that it may have; **.NAME is a whole subtree"
    )
    grant.add_argument("--add", action="store_true", help="keep its secret and its other names")
    revoke.add_argument("names", metavar="NAME", nargs="*", help="take only these away")
    rotate.set_defaults(names=[])
    rotate.add_argument(
        "--overlap",
        metavar="SECONDS",
        type=_seconds(0, 366 * DAY),
        default=DAY,
        help="how long the old secret works (default: %(default)s)",
    )
    formats = grants.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print them as JSON")
    formats.add_argument("--prometheus", action="store_true", help="print metrics")
    for each in (grant, revoke, rotate, grants, serve):
        each.add_argument(
            "--hosts",
            metavar="FILE",
            type=Path,
            default=USUAL_HOSTS_FILE,
            help="the hosts file (default: %(default)s)",
        )
    for each in (grants, serve):
        each.add_argument(
            "--state",
            metavar="FILE",
            type=Path,
            help="the relay's note of who made which record (default: the hosts file + .state)",
        )
    _serve_flags(serve)


def _serve_flags(serve: argparse.ArgumentParser) -> None:
    serve.add_argument(
        "--record-lifetime",
        metavar="SECONDS",
        type=_seconds(1, 30 * DAY),
        default=7200,
        help="how long a host's record may stay (default: %(default)s)",
    )
    for flag, purpose in {
        "--https": "serve the FreeNS API and httpreq",
        "--http": "the same on loopback, for a proxy in front",
        "--dns": "serve RFC 2136 updates, over UDP and TCP",
    }.items():
        serve.add_argument(
            flag, metavar="ADDR:PORT", type=_listener, action="append", default=[], help=purpose
        )
    for flag, purpose in {
        "--cert": "the certificate chain for --https, read again when it changes",
        "--key": "its private key",
    }.items():
        serve.add_argument(flag, metavar="FILE", type=Path, help=purpose)


def _address_commands(add: Add) -> None:
    records = add("records", "list the records of the account's zones")
    records.add_argument("zones", metavar="ZONE", nargs="*", type=_name, help="default: all")
    records.add_argument("--json", action="store_true", help="print them as JSON")
    setting = add("set", "switch a name to these addresses, never leaving it without", "addresses")
    unsetting = add("unset", "remove a name's addresses of one type", "addresses")
    for each in (setting, unsetting):
        each.add_argument("name", metavar="NAME", type=_domain, help="in full; may start with *.")
        each.add_argument("type", type=str.upper, choices=["A", "AAAA"], help="IPv4 or IPv6")
        each.add_argument("--dry-run", action="store_true", help="only say what would change")
    unsetting.set_defaults(addresses=[], ttl=None)
    setting.add_argument("addresses", metavar="ADDRESS", nargs="+", help="all that it should have")
    setting.add_argument(
        "--ttl", metavar="N", type=_seconds(60), help="for new records (default: the ttl setting)"
    )


def _argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except FreensError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


_name = _argument(parse_name)
_domain = _argument(parse_domain)


def _ca(text: str) -> str:
    return show(_name(text))


def _domains(text: str) -> list[Name]:
    """Parse an argument that may hold several names, like certbot's -d."""
    return [_domain(item) for item in text.replace(",", " ").split() or [""]]


def _seconds(least: int, most: int = DAY) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"give a whole number of seconds, {least} to {most}")
        return int(text)

    return parse


def _tls_endpoint(text: str) -> Endpoint:
    try:
        return parse_endpoint(text, default_port=443)
    except (ValueError, FreensError):
        raise argparse.ArgumentTypeError(
            "give a host, like example.com or example.com:993"
        ) from None


def _listener(text: str) -> Endpoint:
    host, colon, port = text.rpartition(":")
    host = {"": "0.0.0.0", "localhost": "127.0.0.1"}.get(host, host.strip("[]"))
    with suppress(ValueError):
        if colon and port.isdecimal() and 0 < int(port) < 65536:
            return Endpoint(str(ipaddress.ip_address(host)), int(port))
    raise argparse.ArgumentTypeError("give an address and a port, like 0.0.0.0:8443 or [::]:8443")
