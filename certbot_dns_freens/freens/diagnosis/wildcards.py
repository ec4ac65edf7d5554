"""Messages about challenge records that would take a host name offline.

For example, app.example.com might resolve only through the wildcard DNS record *.example.com. While
_acme-challenge.app.example.com exists, that wildcard no longer applies to app.example.com. The
module `freens.wildcards` explains this DNS rule.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable

from dns.name import Name

from ..errors import Diagnosis
from ..names import is_address, show
from ..records import ADDRESS_TYPES, Record, record_line
from ..wildcards import WildcardConflict
from .leftovers import sweep_command


def explain_wildcard_refusal(conflict: WildcardConflict, reason: str) -> Diagnosis:
    """Explain that a challenge record was not created, because a host name would go offline.

    For example, app.example.com might resolve only through the wildcard DNS record *.example.com.
    Creating _acme-challenge.app.example.com would stop app.example.com from resolving.

    The usual workaround is to add the TXT record to the name *.example.com itself. `reason` says
    why that workaround is not possible.
    """
    problem = (
        f"{_describe_outage(conflict, 'would stop')} The TXT record cannot be created at the "
        f"wildcard instead, because {reason}."
    )
    return explain_wildcard_failure(conflict, problem)


def explain_wildcard_failure(conflict: WildcardConflict, problem: str, lead: str = "") -> Diagnosis:
    """List the user's options after the wildcard workaround has failed.

    A challenge record can stop app.example.com from matching the wildcard DNS record *.example.com.
    The workaround is to add the TXT record to *.example.com itself.

    `problem` says why the workaround failed. `lead` is optional advice to print before the options.
    """
    host = show(conflict.hosts[-1])
    remedy = (
        f"{lead}You have three options. (1) Request a wildcard certificate for "
        f"{show(conflict.wildcard)}, if that covers your domain. (2) Set "
        f"`dns_freens_allow_hiding = yes`, and accept that {host} stops resolving for up to an "
        f"hour at each renewal. (3) Give {host} its own DNS records:"
    )
    return with_records(problem, remedy, conflict.copies)


def explain_wildcard_outage(conflict: WildcardConflict, zone: Name) -> Diagnosis:
    """Return a warning that a challenge record stops a host name from resolving.

    For example, app.example.com might resolve only through the wildcard DNS record *.example.com.
    While _acme-challenge.app.example.com exists, app.example.com does not resolve.

    There are two cases:

    - An earlier run did not delete its challenge record, so the host name is already offline. The
      warning gives the command that deletes the record.
    - The challenge record does not exist yet. The user has enabled the setting `allow_hiding`,
      which allows the record even though the host name will go offline. The warning lists the DNS
      records that the user can add to keep the host name online.
    """
    if conflict.is_already_offline:
        return Diagnosis(
            f"{show(conflict.hosts[0])} is offline now, because a challenge record was left behind "
            f"under that name. While the record exists, the wildcard {show(conflict.wildcard)} "
            "does not apply to the name.",
            "`sweep --delete` waits ten minutes before it deletes anything, in case a validation "
            "is in progress. To delete the challenge record, run:",
            commands=[sweep_command(zone)],
        )
    problem = f"{_describe_outage(conflict, 'will stop')} The outage can last up to an hour."
    return with_records(problem, "To prevent the outage, add these records:", conflict.copies)


def with_records(problem: str, remedy: str, records: Iterable[Record]) -> Diagnosis:
    """Return a diagnosis that asks the user to add some DNS records.

    If `records` includes A or AAAA records, the diagnosis also has `freens-acme set` commands that
    add those address records. Records of other types are listed after the commands, as shell
    comments.
    """
    lines = []
    comments = []
    addresses: dict[tuple[str, str], list[str]] = {}
    for record in records:
        line = record_line(record.name, record.type, record.data)
        lines.append(line)
        if record.type in ADDRESS_TYPES and is_address(record.content):
            addresses.setdefault((show(record.name), record.type), []).append(record.content)
        else:
            comments.append(f"# and add in FreeNS: {line}")
    commands = [shlex.join(["freens-acme", "set", *key, *each]) for key, each in addresses.items()]
    return Diagnosis(problem, remedy, lines, commands + comments if commands else ())


def _describe_outage(conflict: WildcardConflict, verb: str) -> str:
    return (
        f"A TXT record at {show(conflict.name)} {verb} {show(conflict.hosts[0])} and its "
        f"subdomains from resolving, because the wildcard {show(conflict.wildcard)} does not apply "
        "to a name that has records under it."
    )
