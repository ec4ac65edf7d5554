"""Command-line parsing and help text for `freens-acme`.

The subcommands are implemented in the other modules of this package. The man page is generated
from the help text.
"""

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
Check and monitor TLS certificates that are issued with dns-01
challenges through the FreeNS DNS service, and manage the DNS records.

examples:
  freens-acme check example.com '*.example.com'
      Test whether a certificate can be issued for these names.
  freens-acme status
      Check that the certificates on this machine will be renewed.
  freens-acme status --served example.com:587
      Check the certificate that a server presents on port 587.
  freens-acme sweep --delete
      Delete leftover challenge records.
  freens-acme set www.example.com A 192.0.2.1
      Change the address of a name without downtime.

Run `freens-acme COMMAND --help` for the options of a command."""

T = TypeVar("T")
AddCommand = Callable[..., argparse.ArgumentParser]


def main() -> int:
    args = _parser().parse_args(namespace=argparse.Namespace(credentials=None, verbose=False))
    # Some libraries print warnings when they are imported, and cron would mail those every day.
    warnings.simplefilter("ignore")
    return command.run(lambda: _run(args), verbose=args.verbose)


def _run(args: argparse.Namespace) -> int:
    # Import only the chosen command to keep start-up fast: certbot runs a hook twice per domain.
    module = import_module(f".{args.module}", __name__)
    try:
        return int(module.run(args))
    except console.BrokenOutputPipe:
        # A reporting command exits quietly on a broken pipe. A command that makes changes has to
        # report that it stopped early.
        if args.command not in ("check", "status", "records", "grants"):
            raise
        return 1


def _parser() -> argparse.ArgumentParser:
    # These options are accepted both before and after the subcommand. SUPPRESS stops the
    # subcommand's defaults from overwriting a value that was given before the subcommand.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--version", action="version", version=f"freens-acme {__version__}")
    text = (
        "the credentials file, which contains the API key "
        f"(default: $FREENS_CREDENTIALS, or {DEFAULT_CREDENTIALS})"
    )
    _option(shared, "--credentials FILE", str, text)
    shared.add_argument("--verbose", action="store_true", help="log each API call and DNS query")
    parser = argparse.ArgumentParser(
        prog="freens-acme",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[shared],
    )
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )

    def add(name: str, summary: str, details: str, module: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        subparser = commands.add_parser(
            name, help=summary, description=description, parents=[shared], allow_abbrev=False
        )
        subparser.set_defaults(module=module or name, refuse=subparser.error)
        return subparser

    _certificate_commands(add)
    _record_commands(add)
    hook = add(
        "certbot-hook",
        "add or remove a challenge record, as a hook for certbot --manual",
        "Use this command if your certbot cannot load the FreeNS plugin, such as certbot from a "
        "snap. certbot passes the challenge in environment variables.",
        module="hook",
    )
    text = (
        "auth adds the TXT record (for --manual-auth-hook); "
        "cleanup removes it (for --manual-cleanup-hook)"
    )
    hook.add_argument("stage", choices=["auth", "cleanup"], help=text)
    _relay_commands(add)
    return parser


def _option(
    parser: argparse.ArgumentParser, usage: str, parse: Callable[[str], Any], text: str, **more: Any
) -> None:
    """Add an option that takes a value. `usage` is the flag and its metavar, such as "--ttl N"."""
    flag, placeholder = usage.split()
    if more.get("default"):
        text += " (default: %(default)s)"
    parser.add_argument(flag, metavar=placeholder, type=parse, help=text, **more)


def _add_format_options(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the results as JSON")
    text = "print the results as metrics in the Prometheus text format"
    formats.add_argument("--prometheus", action="store_true", help=text)


def _certificate_commands(add: AddCommand) -> None:
    check = add(
        "check",
        "test whether a certificate can be issued for the given names",
        "This checks the API key, the DNS delegation and the CAA records, and then adds and "
        "removes a test TXT record. It does not contact a certificate authority (CA).",
    )
    text = "a domain name for the certificate, as you would pass it to certbot -d"
    check.add_argument("names", metavar="NAME", nargs="+", type=_domains, help=text)
    text = "the domain name that identifies your CA in CAA records"
    _option(check, "--ca DOMAIN", _ca, text, default=LETS_ENCRYPT)
    text = "do not add a test TXT record, so that nothing is changed"
    check.add_argument("--no-probe", action="store_true", help=text)
    check.add_argument("--json", action="store_true", help="print the results as JSON")

    status = add(
        "status",
        "check that certificates will be renewed, and that servers use the renewed certificates",
        "By default, this checks all the certificates that certbot and lego store on this machine. "
        "If you pass --certbot-dir, --lego-conf or --served, the default places are not searched, "
        "and /etc/freens/status.ini is not read.",
    )
    text = "certbot's configuration directory (default: /etc/letsencrypt)"
    _option(status, "--certbot-dir DIR", Path, text)
    text = "a config file of lego-renew; may be repeated (default: /etc/freens/lego*.conf)"
    _option(status, "--lego-conf FILE", Path, text, **REPEATED)
    text = (
        "the domain name that identifies your CA in CAA records; by default, this is detected "
        "automatically; ignored for certificates from Let's Encrypt"
    )
    _option(status, "--ca DOMAIN", _ca, text)
    text = (
        "check the certificate that this TLS server presents; the server can be on any machine; "
        "may be repeated (default port: 443)"
    )
    _option(status, "--served HOST[:PORT]", _tls_endpoint, text, **REPEATED)
    _add_format_options(status)
    status.add_argument("--all", action="store_true", help="also list the checks that passed")
    text = "print only problems that need attention, as in a cron job"
    status.add_argument("-q", "--quiet", action="store_true", help=text)


def _record_commands(add: AddCommand) -> None:
    sweep = add(
        "sweep",
        "list or delete leftover challenge records",
        "Such records remain if a certificate request is interrupted. Without --delete, this "
        "command only lists the records.",
        module="records",
    )
    records = add(
        "records",
        "list the DNS records in your FreeNS account",
        "The table shows the name, TTL, type and content of each record.",
    )
    text = "a DNS zone to look in (default: the dns_freens_zone setting, or all zones)"
    for each in (sweep, records):
        each.add_argument("zones", metavar="ZONE", nargs="*", type=_name, help=text)
    text = "delete the leftover challenge records, after the delay that --grace sets"
    sweep.add_argument("--delete", action="store_true", help=text)
    text = (
        "with --delete, wait this long before deleting, so that validations in progress can finish"
    )
    _option(sweep, "--grace SECONDS", _seconds(0), text, default=600)
    records.add_argument("--json", action="store_true", help="print the records as JSON")

    setting = add(
        "set",
        "set the A or AAAA records of a name without downtime",
        "This adds the new addresses, waits until every authoritative name server returns them, "
        "and then deletes the old addresses of the same type.",
        module="addresses",
    )
    unsetting = add(
        "unset",
        "delete the A or AAAA records of a name",
        "Records of other types are not changed.",
        module="addresses",
    )
    for each in (setting, unsetting):
        text = "the full domain name, such as www.example.com or '*.example.com'"
        each.add_argument("name", metavar="NAME", type=_domain, help=text)
        text = "the record type: A for IPv4, or AAAA for IPv6"
        each.add_argument("type", type=str.upper, choices=["A", "AAAA"], help=text)
        text = "show what would change, but do not change anything"
        each.add_argument("--dry-run", action="store_true", help=text)
    unsetting.set_defaults(addresses=[], ttl=None)
    text = "one or more IP addresses, which replace the name's existing A or AAAA records"
    setting.add_argument("addresses", metavar="ADDRESS", nargs="+", help=text)
    text = "the TTL of new records, in seconds (default: the dns_freens_ttl setting, or 60)"
    _option(setting, "--ttl N", _seconds(60), text)


def _relay_commands(add: AddCommand) -> None:
    grant = add(
        "grant",
        "allow a host to use the relay for the given domain names",
        "Unless you pass --add, this prints a new secret for the host. The host uses the secret in "
        "place of the API key, and can add challenge records only for the names granted to it.",
        module="change_grants",
    )
    revoke = add(
        "revoke",
        "remove a host's access to the relay",
        "If you list domain names, the host loses access only to those names.",
        module="change_grants",
    )
    rotate = add(
        "rotate",
        "create and print a new relay secret for a host",
        "The previous secret keeps working for a limited time, so that you can update the host.",
        module="change_grants",
    )
    grants = add(
        "grants",
        "list the hosts that may use the relay",
        "This shows the domain names and the most recent activity of each host.",
        module="list_grants",
    )
    serve = add(
        "serve",
        "run the relay, which lets other hosts get certificates without your API key",
        "The relay holds the API key, and adds and removes challenge records for the hosts. "
        "At least one of --https, --http and --dns is required, and each may be repeated.",
    )
    text = "the label that identifies the host to the relay, such as web1"
    for each in (grant, revoke, rotate):
        each.add_argument("host", metavar="HOST", help=text)
    text = (
        "a domain name that the host may get certificates for; "
        "'**.example.com' means example.com and every name below it"
    )
    grant.add_argument("names", metavar="NAME", nargs="+", help=text)
    modes = grant.add_mutually_exclusive_group()
    text = "add the domains to an existing host, and keep its secret and its other domains"
    modes.add_argument("--add", action="store_true", help=text)
    text = (
        "give an existing host a new list of domains and a new secret; the old secret stops "
        "working immediately"
    )
    modes.add_argument("--replace", action="store_true", help=text)
    text = "a domain name to remove from the host's grant (default: remove the host completely)"
    revoke.add_argument("names", metavar="NAME", nargs="*", help=text)
    rotate.set_defaults(names=[])
    text = "how long the previous secret keeps working"
    _option(rotate, "--overlap SECONDS", _seconds(0, 366 * DAY), text, default=DAY)
    _add_format_options(grants)
    text = "the file that lists the relay's hosts and their grants"
    for each in (grant, revoke, rotate, grants, serve):
        _option(each, "--hosts FILE", Path, text, default=DEFAULT_HOSTS_FILE)
    text = (
        "the state file, where the relay saves which host added each record "
        "(default: the path of the hosts file, with .state appended)"
    )
    for each in (grants, serve):
        _option(each, "--state FILE", Path, text)
    text = "delete a challenge record after this time if the host has not removed it"
    _option(serve, "--record-lifetime SECONDS", _seconds(1, 30 * DAY), text, default=7200)
    text = (
        "listen on this address for HTTPS requests; the relay offers a FreeNS-compatible API, and "
        "lego's httpreq protocol"
    )
    _option(serve, "--https ADDR:PORT", _listener, text, **REPEATED)
    text = "like --https but without TLS, for use behind a reverse proxy; loopback addresses only"
    _option(serve, "--http ADDR:PORT", _listener, text, **REPEATED)
    text = "listen on this address for dynamic DNS updates (RFC 2136), over UDP and TCP"
    _option(serve, "--dns ADDR:PORT", _listener, text, **REPEATED)
    text = "the certificate chain for --https; the relay reloads the file when it changes"
    _option(serve, "--cert FILE", Path, text)
    _option(serve, "--key FILE", Path, "the private key for the certificate in --cert")


def _argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap `parse`, so that argparse reports a `FreensError` from `parse` as a usage error."""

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
    """Parse a list of domain names separated by commas or spaces, as in certbot's -d option."""
    return [_domain(item) for item in text.replace(",", " ").split() or [""]]


def _seconds(least: int, most: int = DAY) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"must be a whole number of seconds from {least} to {most}"
            )
        return int(text)

    return parse


def _tls_endpoint(text: str) -> Endpoint:
    try:
        return parse_endpoint(text, default_port=443)
    except (ValueError, FreensError):
        raise argparse.ArgumentTypeError(
            "must be a host with an optional port, such as example.com:993"
        ) from None


def _listener(text: str) -> Endpoint:
    host, colon, port = text.rpartition(":")
    host = {"": "0.0.0.0", "localhost": "127.0.0.1"}.get(host, host.strip("[]"))
    with suppress(ValueError):
        if colon and port.isdecimal() and 0 < int(port) < 65536:
            return Endpoint(str(ipaddress.ip_address(host)), int(port))
    raise argparse.ArgumentTypeError(
        "must be an IP address and a port, such as 0.0.0.0:8443 or [::]:8443"
    )
