"""Whether CAA records let a CA issue for a name (RFC 8659, and RFC 8657's parameters).

Let's Encrypt reads them more strictly than the RFCs ask; its rules are in Boulder's va/caa.go.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, Callable

from dns.name import Name

from ..freens.diagnosis.dead_ends import extended
from ..freens.diagnosis.delegation import unanswered
from ..freens.diagnosis.findings import (
    Finding,
    failure,
    from_error,
    mark_transient,
    notice,
    ok,
    warning,
)
from ..freens.dns_client import DnsClient
from ..freens.dns_facts import Lookup, names_of
from ..freens.errors import FreensError, Misplaced, Unanswered
from ..freens.names import ancestors, base_of, show

LETS_ENCRYPT = "letsencrypt.org"
CRITICAL = 128
TAKEN_FOR_CRITICAL = 1  # by Boulder, since so many people mean it that way
KNOWN_TAGS = {b"issue", b"issuewild", b"iodef", b"issuemail", b"issuevmc"}
VERDICTS = ("ok", "warning", "failure")

CaNames = Callable[[], Sequence[str]]  # called only where there are records to judge


def inspect(
    dns: DnsClient, domain: Name, ca_names: CaNames, account: str | None, zones: Collection[Name]
) -> Finding:
    """Judge the CAA records at a domain, or at the nearest name above it that has any.

    `zones` are those of the FreeNS account.
    """
    for name in ancestors(base_of(domain)):
        chain: tuple[Name, ...] = (name,)
        lookup = dns.lookup(name, "CAA")
        while aliases := lookup.found("CNAME"):
            try:
                chain = extended(chain, aliases[0].target)
            except Misplaced as error:
                return from_error("caa", error)
            lookup = dns.lookup(chain[-1], "CAA")
        if lookup.error:
            return _check_no_answer(lookup)
        if records := lookup.found("CAA"):
            finding = _check_by_any_name(lookup.name, records, ca_names, domain, account)
            return _past_alias(finding, chain) if _leads_away(chain, zones) else finding
    return ok("caa", "no CAA records, so any CA may issue")


def _check_by_any_name(
    owner: Name, records: list[Any], ca_names: CaNames, domain: Name, account: str | None
) -> Finding:
    """Return the best verdict among the CA's names, since a record may allow any of them."""
    _, values = _restrictions(records, wildcard=domain.is_wild())
    try:
        names = ca_names()
    except FreensError as error:
        if not values:  # no CA is named, so the verdict is the same for all
            return judge(owner, records, "", wildcard=domain.is_wild())
        found = error.diagnosis
        problem = f"Cannot tell whether CAA at {show(owner)} allows this CA: {found.problem}."
        if isinstance(error, Unanswered):
            return mark_transient(warning("caa", problem, found.remedy))
        return notice("caa", problem, found.remedy)
    mentioned = [name for name in names if name in map(_issuer, values)]
    findings = [
        judge(owner, records, name, wildcard=domain.is_wild(), account=account)
        for name in mentioned or names[:1]
    ]
    return min(findings, key=lambda finding: VERDICTS.index(finding.status))


def _leads_away(chain: tuple[Name, ...], zones: Collection[Name]) -> bool:
    """Tell whether aliases end at a name that is not plainly the owner's too."""
    alias, target = chain[0], chain[-1]
    is_near = target.is_subdomain(alias.parent()) or alias.is_subdomain(target)
    return not is_near and not any(name in zones for name in ancestors(target))


def _past_alias(finding: Finding, chain: tuple[Name, ...]) -> Finding:
    """Name the CNAME. The records at its target are often a platform's, and not the owner's."""
    if finding.status != "failure":
        return finding
    alias, target = show(chain[0]), show(chain[-1])
    return failure(
        "caa",
        f"{alias} is a CNAME that leads to {target}, and {finding.diagnosis.problem}",
        f"Replace that CNAME with address records, or take {alias} out of the certificate. "
        f"Only the owner of {target} can change its CAA.",
    )


def _restrictions(records: list[Any], *, wildcard: bool) -> tuple[str, list[str]]:
    """Return the tag that applies to a name, and the values of the records that have it."""
    has_issuewild = any(record.tag.lower() == b"issuewild" for record in records)
    tag = "issuewild" if wildcard and has_issuewild else "issue"
    relevant = [record for record in records if record.tag.lower() == tag.encode()]
    return tag, [record.value.decode("latin-1") for record in relevant]


def _issuer(value: str) -> str:
    return value.partition(";")[0].strip(" \t").lower()


def judge(
    owner: Name, records: list[Any], ca: str, *, wildcard: bool, account: str | None = None
) -> Finding:
    """Judge a name's CAA records. `account` is the URL of the one that will order, if known."""
    where = f"CAA at {show(owner)}"
    critical = CRITICAL
    if ca == LETS_ENCRYPT:
        critical |= TAKEN_FOR_CRITICAL
    for record in records:
        if record.flags & critical and record.tag.lower() not in KNOWN_TAGS:
            return failure(
                "caa",
                f"{where} has an unknown tag with flag {record.flags}, which counts as critical "
                f"and forbids issuance: `{owner} CAA {record.to_text()}`.",
                "Remove that record, or set its flag to 0.",
            )
    tag, values = _restrictions(records, wildcard=wildcard)
    if not values:
        return ok("caa", f"{where} does not restrict this name")

    grants = [value for value in values if _issuer(value) == ca]
    usable = [grant for grant in grants if "dns-01" in _methods(grant.lower())]
    sound = [grant for grant in usable if not _flaw(grant, ca)]
    accounts = [dict(_parameters(grant)).get("accounturi") for grant in sound or usable]
    # The remedy must not quietly lift a limit to one account.
    limit = f"; accounturi={accounts[0]}" if accounts and all(accounts) else ""
    fix = [f'{owner} CAA 0 {tag} "{ca}{limit}"']
    if not usable:
        problem = f"{where} does not let {ca} {'use dns-01' if grants else 'issue'} for this name."
        return failure("caa", problem, "Where that name's records are kept, add:", fix)
    if not sound:
        flawed = f'{where} has "{usable[0]}", which {ca}'
        flaw = _flaw(usable[0], ca)
        remedy = "Where that name's records are kept, replace it with:"
        if ca == LETS_ENCRYPT:
            return failure("caa", f"{flawed} refuses: {flaw}.", remedy, fix)
        return warning("caa", f"{flawed} may refuse: {flaw}.", remedy, fix)
    if limit and account is not None and _canonical(account) not in map(_canonical, accounts):
        problem = f"{where} admits only other {ca} accounts than this certificate's."
        if not account:
            return failure(
                "caa", problem, "Restore the account, or add the new one to that record."
            )
        fix = [f'{owner} CAA 0 {tag} "{ca}; accounturi={account}"']
        return failure("caa", problem, "Where that name's records are kept, add:", fix)
    if limit and account is None:
        problem = f"{where} admits only certain {ca} accounts."
        return warning("caa", problem, "Check that accounturi names yours.")
    return ok("caa", f"{where} allows {ca}")


def _check_no_answer(lookup: Lookup) -> Finding:
    if lookup.port_53_blocked:
        return unanswered(lookup, "caa", "CAA was not checked.")
    finding = failure(
        "caa",
        f"The name servers of {show(lookup.cut.name)} ({names_of(lookup.cut.servers[:4])}) gave no "
        f"usable answer for the CAA records of {show(lookup.name)}: {lookup.error}. "
        "The CA will refuse to issue if it sees the same.",
        "They must answer, if only that there are none. If it lasts, tell their operator.",
    )
    return mark_transient(finding)


def _canonical(account: str | None) -> str:
    """Return an account's URL in today's form. Let's Encrypt takes its first form for the same."""
    old = "https://acme-v01.api.letsencrypt.org/acme/reg/"
    return (account or "").replace(old, "https://acme-v02.api.letsencrypt.org/acme/acct/")


def _parameters(value: str) -> list[tuple[str, str]]:
    pairs = (part.partition("=") for part in value.split(";")[1:])
    return [(tag.strip(" \t").lower(), text.strip(" \t")) for tag, _, text in pairs]


def _methods(value: str) -> list[str]:
    lists = [text for tag, text in _parameters(value) if tag == "validationmethods"]
    return [method.strip() for method in ",".join(lists or ["dns-01"]).split(",")]


def _flaw(value: str, ca: str) -> str:
    issuer, *parts = (part.strip(" \t") for part in value.split(";"))
    if issuer != ca and ca == LETS_ENCRYPT:
        return "the issuer must be in lower case"
    if parts == [""]:
        return ""
    if "" in parts:
        return "a ; has no parameter after it"
    if not all("=" in part for part in parts):
        return "a parameter has no ="
    tags = [tag for tag, _ in _parameters(value)]
    if not all(re.fullmatch("[a-z0-9]*", tag) for tag in tags):
        return "a parameter's tag may hold only letters and digits"
    if not all(re.fullmatch("[!-~]*", text) for _, text in _parameters(value)):
        return "a parameter's value may hold no space"
    if tags.count("validationmethods") > 1 or tags.count("accounturi") > 1:
        return "a parameter is given twice"
    methods = _methods(value)
    before = methods[: methods.index("dns-01")] if "dns-01" in methods else None
    if before is None or not all(re.fullmatch("[A-Za-z0-9-]+", method) for method in before):
        return "validationmethods must list dns-01, in lower case, and only names of methods"
    return ""
