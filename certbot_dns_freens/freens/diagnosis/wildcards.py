"""Messages about challenge records that would take a website offline.

Suppose that app.example.com gets its address from the wildcard DNS record *.example.com. If any
subdomain of app.example.com has a record, the wildcard no longer applies to app.example.com (RFC
4592). So creating _acme-challenge.app.example.com would leave app.example.com without an address.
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

    Suppose that app.example.com gets its address from the wildcard record *.example.com. A record
    at _acme-challenge.app.example.com would make the name app.example.com exist, so the wildcard
    would stop answering for it (RFC 4592).

    The usual workaround is to store the TXT record at *.example.com itself. As long as the
    `_acme-challenge` name has no record, the wildcard answers the CA's query for that name. Call
    this function when the workaround is not possible.

    - `conflict`: describes the domain that would stop resolving.
    - `name`: where the workaround would have stored the TXT record.
    - `reason`: why the record cannot be stored there.
    """
    return _explain_workaround(conflict, name, f"is not possible either: {reason}.")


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
        f"If a certificate for {show(conflict.wildcard)} would cover your domain, request that "
        "instead.",
        "If you can accept an outage of up to an hour at each renewal, set "
        "`dns_freens_allow_hiding = yes`.",
        f"Give {host} and its subdomains their own copies of the wildcard's records:",
    ]
    remedy = f"{lead}Choose one of these fixes: {numbered(fixes)}"
    return with_records(problem, remedy, conflict.copies)


def explain_wildcard_outage(conflict: WildcardConflict, zone: Name) -> Diagnosis:
    """Return a warning that a challenge record stops a host name from resolving.

    For example, once _acme-challenge.app.example.com exists, *.example.com no longer answers for
    app.example.com. The advice in the warning depends on the case:

    - If an old challenge record has already caused the outage, give the command that deletes the
      old record.
    - If the challenge record does not exist yet, list the DNS records that would keep the host
      online.
    """
    if conflict.is_already_offline:
        return Diagnosis(
            f"{show(conflict.hosts[0])} no longer resolves, because a challenge record was left "
            f"behind under that name. That record stops the wildcard {show(conflict.wildcard)} "
            f"from applying to {show(conflict.hosts[0])}.",
            "Delete the challenge record with the command below. The command first waits ten "
            "minutes, in case a validation is in progress:",
            commands=[sweep_command(zone)],
        )
    problem = (
        f"The challenge needs the TXT record {show(conflict.name)}. "
        f"{_describe_outage(conflict, verb='will')} The outage can last up to an hour."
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


def explain_failed_workaround(conflict: WildcardConflict, name: Name, cause: str) -> Diagnosis:
    """Build the error for a TXT record that FreeNS failed to create at a wildcard DNS name.

    Suppose that app.example.com gets its address from *.example.com. A record at
    _acme-challenge.app.example.com would make the name app.example.com exist, so the wildcard would
    stop answering for it (RFC 4592). The usual workaround is to store the TXT record at
    *.example.com itself. Call this function if the API rejects that record.

    - `conflict`: describes the domain that would stop resolving.
    - `name`: where the plugin tried to create the record: the wildcard, or its CNAME target.
    - `cause`: the error from the FreeNS API.
    """
    return _explain_workaround(conflict, name, f"has failed. {cause}")


def describe_avoided_outage(conflict: WildcardConflict, fallback_name: Name) -> str:
    """Return text that tells the user why a TXT record is created at an unusual name.

    Suppose that app.example.com gets its address from the wildcard record *.example.com. A record
    at _acme-challenge.app.example.com would make the name app.example.com exist, so the wildcard
    would stop answering for it (RFC 4592). To avoid that outage, the plugin creates the TXT record
    at a "fallback name", normally *.example.com itself. The CA still finds the record, because the
    wildcard answers its query for the `_acme-challenge` name.
    """
    host = show(conflict.hosts[0])
    wildcard = f"the wildcard {show(conflict.wildcard)}"
    if fallback_name != conflict.wildcard:
        wildcard += f", which is a CNAME to {show(fallback_name)}"
    return (
        f"This avoids an outage. {host} resolves only through {wildcard}. A record at the usual "
        f"name would stop the wildcard from answering for {host} (RFC 4592). The CA still finds "
        "the TXT value, because the wildcard also answers the CA's query."
    )


def _describe_outage(conflict: WildcardConflict, verb: str = "would") -> str:
    """Return sentences that explain why a TXT record would take a domain offline."""
    host = show(conflict.hosts[0])
    return (
        f"That record {verb} stop {host} and its subdomains from resolving. They depend on the "
        f"wildcard {show(conflict.wildcard)}, which stops answering for them as soon as any record "
        f"exists below {host} (RFC 4592)."
    )


def _explain_workaround(conflict: WildcardConflict, name: Name, outcome: str) -> Diagnosis:
    """Build the error for a TXT record that could not be stored at a wildcard or its CNAME target.

    `name` is that wildcard or target. `outcome` completes the sentence "The usual workaround ...".
    """
    place = f"{show(name)} itself"
    if name != conflict.wildcard:
        place = f"the wildcard's CNAME target {show(name)}"
    problem = (
        f"Cannot create the TXT record {show(conflict.name)}. {_describe_outage(conflict)} The "
        f"usual workaround, a TXT record at {place}, {outcome}"
    )
    return explain_wildcard_failure(conflict, problem)
