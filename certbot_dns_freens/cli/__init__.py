"""`freens-acme`: its arguments. The commands are in the other files."""

from __future__ import annotations

import argparse
import ipaddress
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, TypeVar

from dns.name import Name

from .. import __version__, command, console
from ..checks.caa import LETS_ENCRYPT
from ..freens.errors import FreensError
from ..freens.names import Endpoint, parse_domain, parse_endpoint, parse_name, show
from ..freens.settings import DEFAULT_CREDENTIALS

DAY = 86400
REPEATED: dict[str, Any] = {"action": "append", "default": []}
DEFAULT_HOSTS_FILE = Path("/etc/freens/hosts.ini")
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
    args = _parser().parse_args(namespace=argparse.Namespace(credentials=None, verbose=False))
    # Some libraries warn as they load, which cron would mail every day.
    warnings.simplefilter("ignore")
    return command.run(lambda: _run(args), verbose=args.verbose)


def _run(args: argparse.Namespace) -> int:
    # Only the chosen command is loaded: a hook starts twice for every name.
    module = import_module(f".{args.module}", __name__)
    try:
        return int(module.run(args))
    except console.ReaderGone:
        # A command that was to change something has to say that it stopped.
        if args.command not in ("check", "status", "records", "grants"):
            raise
        return 1


def _parser() -> argparse.ArgumentParser:
    # Accepted before the command or after it. SUPPRESS keeps one from erasing the other.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--version", action="version", version=f"freens-acme {__version__}")
    text = f"the credentials file (default: $FREENS_CREDENTIALS, or {DEFAULT_CREDENTIALS})"
    _option(shared, "--credentials FILE", str, text)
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
    _record_commands(add)
    hook = add("certbot-hook", "act as certbot's manual auth or cleanup hook", "hook")
    hook.add_argument("stage", choices=["auth", "cleanup"], help="which of the two")
    _relay_commands(add)
    return parser


def _option(
    parser: argparse.ArgumentParser, usage: str, parse: Callable[[str], Any], text: str, **more: Any
) -> None:
    """Add an option that takes a value. `usage` is its flag and its placeholder: `--ttl N`."""
    flag, placeholder = usage.split()
    if more.get("default"):
        text += " (default: %(default)s)"
    parser.add_argument(flag, metavar=placeholder, type=parse, help=text, **more)


def _formats(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--prometheus", action="store_true", help="print metrics")


def _certificate_commands(add: Add) -> None:
    check = add("check", "rehearse issuance, with no CA involved")
    check.add_argument("names", metavar="NAME", nargs="+", type=_domains, help="as for certbot")
    _option(check, "--ca DOMAIN", _ca, "the CA's name in CAA records", default=LETS_ENCRYPT)
    check.add_argument("--no-probe", action="store_true", help="write no test record")
    check.add_argument("--json", action="store_true", help="print JSON")

    status = add("status", "tell whether certificates will be renewed and served")
    _option(status, "--certbot-dir DIR", Path, "certbot's folder (default: /etc/letsencrypt)")
    text = "a file of lego-renew; may be repeated (default: /etc/freens/lego*.conf)"
    _option(status, "--lego-conf FILE", Path, text, **REPEATED)
    text = "the name in CAA records of a CA that is not Let's Encrypt (default: ask that CA)"
    _option(status, "--ca DOMAIN", _ca, text)
    text = "a TLS endpoint to watch, on any machine; may be repeated (default port: 443)"
    _option(status, "--served HOST[:PORT]", _tls_endpoint, text, **REPEATED)
    _formats(status)
    status.add_argument("--all", action="store_true", help="also list every step that passed")
    status.add_argument("-q", "--quiet", action="store_true", help="print only what needs a person")


def _record_commands(add: Add) -> None:
    sweep = add("sweep", "list or delete the records that killed runs left behind", "records")
    records = add("records", "list the records of the account's zones")
    for each in (sweep, records):
        each.add_argument("zones", metavar="ZONE", nargs="*", type=_name, help="default: all")
    sweep.add_argument("--delete", action="store_true", help="delete what outlasts the grace")
    text = "time for validations in flight to finish"
    _option(sweep, "--grace SECONDS", _seconds(0), text, default=600)
    records.add_argument("--json", action="store_true", help="print JSON")

    setting = add("set", "switch a name to these addresses, never leaving it without", "addresses")
    unsetting = add("unset", "remove a name's addresses of one type", "addresses")
    for each in (setting, unsetting):
        each.add_argument("name", metavar="NAME", type=_domain, help="in full; may start with *.")
        each.add_argument("type", type=str.upper, choices=["A", "AAAA"], help="IPv4 or IPv6")
        each.add_argument("--dry-run", action="store_true", help="only say what would change")
    unsetting.set_defaults(addresses=[], ttl=None)
    setting.add_argument("addresses", metavar="ADDRESS", nargs="+", help="all that it should have")
    _option(setting, "--ttl N", _seconds(60), "for new records (default: the ttl setting)")


def _relay_commands(add: Add) -> None:
    grant = add(
        "grant", "print a new relay secret, good only for a host's own names", "change_grants"
    )
    revoke = add("revoke", "end a host's use of the relay, or of some names", "change_grants")
    rotate = add(
        "rotate", "print a host's new secret, while the old one goes on working", "change_grants"
    )
    grants = add("grants", "show the relay's hosts, and what each last did", "list_grants")
    serve = add("serve", "run the relay, which keeps the account's key from the hosts")
    for each in (grant, revoke, rotate):
        each.add_argument("host", metavar="HOST", help="a name of your choice, such as web1")
    text = "all that it may have; **.NAME is a whole subtree"
    grant.add_argument("names", metavar="NAME", nargs="+", help=text)
    ways = grant.add_mutually_exclusive_group()
    ways.add_argument("--add", action="store_true", help="keep its secret and its other names")
    ways.add_argument("--replace", action="store_true", help="end its secret and its other names")
    revoke.add_argument("names", metavar="NAME", nargs="*", help="take only these away")
    rotate.set_defaults(names=[])
    text = "how long the old secret works"
    _option(rotate, "--overlap SECONDS", _seconds(0, 366 * DAY), text, default=DAY)
    _formats(grants)
    for each in (grant, revoke, rotate, grants, serve):
        _option(each, "--hosts FILE", Path, "the hosts file", default=DEFAULT_HOSTS_FILE)
    for each in (grants, serve):
        text = "the relay's note of who made which record (default: the hosts file + .state)"
        _option(each, "--state FILE", Path, text)
    text = "how long a host's record may stay"
    _option(serve, "--record-lifetime SECONDS", _seconds(1, 30 * DAY), text, default=7200)
    _option(serve, "--https ADDR:PORT", _listener, "serve the FreeNS API and httpreq", **REPEATED)
    _option(serve, "--http ADDR:PORT", _listener, "the same on loopback, for a proxy", **REPEATED)
    _option(serve, "--dns ADDR:PORT", _listener, "serve RFC 2136, over UDP and TCP", **REPEATED)
    _option(serve, "--cert FILE", Path, "the chain for --https, read again when it changes")
    _option(serve, "--key FILE", Path, "its private key")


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
        raise argparse.ArgumentTypeError("give a host, like example.com:993") from None


def _listener(text: str) -> Endpoint:
    host, colon, port = text.rpartition(":")
    host = {"": "0.0.0.0", "localhost": "127.0.0.1"}.get(host, host.strip("[]"))
    with suppress(ValueError):
        if colon and port.isdecimal() and 0 < int(port) < 65536:
            return Endpoint(str(ipaddress.ip_address(host)), int(port))
    raise argparse.ArgumentTypeError("give an address and a port, like 0.0.0.0:8443 or [::]:8443")
