"""Messages about challenge records that would take a website offline.

Suppose that app.example.com gets its address from the wildcard DNS record *.example.com. If any
subdomain of app.example.com has a record, the wildcard no longer applies to app.example.com (RFC
4592). So creating _acme-challenge.app.example.com would leave app.example.com without an address.

The plugin's workaround is to create the TXT record at *.example.com, where the CA also finds it.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable

from dns.name import Name

from ..errors import Diagnosis, numbered
from ..names import is_address, show
from ..records import ADDRESS_TYPES, Record, record_line
from ..wildcards import WildcardConflict
from .leftovers import sweep_command


def explain_wildcard_refusal(conflict: WildcardConflict, name: Name, reason: str) -> Diagnosis:
    """Build the error for a challenge record that cannot be created without causing an outage.

    A record at _acme-challenge.app.example.com can stop the wildcard *.example.com from answering
    for app.example.com (RFC 4592). The usual workaround is to create the TXT record at
    *.example.com instead. Call this function if the workaround is not possible.

    - `conflict`: describes the domain that would stop resolving.
    - `name`: where the workaround would create the TXT record.
    - `reason`: why the TXT record cannot be created at `name`.
    """
    place = show(name)
    if name != conflict.wildcard:
        place += " (where the wildcard's CNAME leads)"
    problem = (
        f"Cannot create the TXT record {show(conflict.name)}, because it would stop "
        f"{show(conflict.hosts[0])} and its subdomains from resolving. {_explain_cause(conflict)} "
        f"This tool normally creates the TXT record at {place} instead, but {reason}."
    )
    return explain_wildcard_failure(conflict, problem)


def explain_wildcard_failure(conflict: WildcardConflict, problem: str, lead: str = "") -> Diagnosis:
    """Return the error text `problem`, followed by three ways to solve a wildcard conflict.

    A wildcard conflict arises if app.example.com gets its address from the DNS record
    *.example.com. A wildcard does not apply to a name that has records below it (RFC 4592). So
    creating _acme-challenge.app.example.com would stop app.example.com from resolving.

    The user can request a wildcard certificate, accept a short outage, or give app.example.com its
    own DNS records. `lead` is optional text to print before these three options.
    """
    host = show(conflict.hosts[0])
    fixes = [
        f"If a certificate for {show(conflict.wildcard)} covers your domain, request that instead.",
        f"To accept an outage of {host} for up to an hour at each renewal, set "
        "`dns_freens_allow_hiding = yes` in the file with your FreeNS API key.",
        f"Give {host} and its subdomains their own copies of the wildcard's records:",
    ]
    remedy = f"{lead}Choose one of these fixes: {numbered(fixes)}"
    return with_records(problem, remedy, conflict.copies)


def explain_wildcard_outage(
    conflict: WildcardConflict, zone: Name, credentials: str | None = None
) -> Diagnosis:
    """Return a warning that a challenge record stops a host name from resolving.

    For example, once _acme-challenge.app.example.com exists, *.example.com no longer answers for
    app.example.com. The advice in the warning depends on the case:

    - If an old challenge record has already caused the outage, give the command that deletes the
      old record. `credentials` is the credentials file for that command, if the user gave one.
    - If the challenge record does not exist yet, list the DNS records that would keep the host
      online.
    """
    if conflict.is_already_offline:
        return Diagnosis(
            f"{show(conflict.hosts[0])} no longer resolves. The name depends on the wildcard "
            f"{show(conflict.wildcard)}, but a leftover challenge record below the name stops the "
            "wildcard from matching (RFC 4592).",
            "Delete the challenge record with the command below. The command first waits ten "
            "minutes, in case a validation is in progress:",
            commands=[sweep_command(zone, credentials)],
        )
    problem = (
        f"Creating the TXT record {show(conflict.name)} will stop {show(conflict.hosts[0])} and "
        f"its subdomains from resolving for up to an hour. {_explain_cause(conflict)}"
    )
    remedy = "To prevent the outage, give those names their own copies of the wildcard's records:"
    return with_records(problem, remedy, conflict.copies)


def with_records(problem: str, remedy: str, records: Iterable[Record]) -> Diagnosis:
    """Return a message that asks the user to add some DNS records.

    For A and AAAA records, the message shows `freens-acme set` commands that the user can paste
    into a shell. Other records are only listed, because the user has to add them by hand.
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
            comments.append(f"# Also add this record by hand in FreeNS: {line}")
    commands = [shlex.join(["freens-acme", "set", *key, *each]) for key, each in addresses.items()]
    return Diagnosis(problem, remedy, lines, commands + comments if commands else ())


def describe_avoided_outage(conflict: WildcardConflict, fallback_name: Name) -> str:
    """Return text that tells the user why a TXT record is created at an unusual name.

    Suppose that app.example.com gets its address from the wildcard record *.example.com. A record
    at _acme-challenge.app.example.com would make the name app.example.com exist, so the wildcard
    would stop answering for it (RFC 4592). To avoid that outage, the plugin creates the TXT record
    at a "fallback name", normally *.example.com itself. The CA still finds the record, because the
    wildcard answers its query for the `_acme-challenge` name.
    """
    route = "The CA's query for the usual name gets the wildcard's TXT record"
    if fallback_name != conflict.wildcard:
        route = f"The CA will follow the wildcard's CNAME record to {show(fallback_name)}"
    return (
        f"A record at {show(conflict.name)} would stop {show(conflict.hosts[0])} from resolving "
        f"through the wildcard {show(conflict.wildcard)} (RFC 4592). {route}, so validation still "
        "works."
    )


def _explain_cause(conflict: WildcardConflict) -> str:
    """Return text that says why a challenge record would take a domain offline."""
    return (
        f"Those names resolve through the wildcard {show(conflict.wildcard)}. A wildcard stops "
        "matching a name once a record is added below that name (RFC 4592)."
    )
