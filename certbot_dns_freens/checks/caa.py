"""Check whether CAA records allow a CA to issue for a domain (RFC 8659 and RFC 8657).

Let's Encrypt parses CAA records more strictly than the RFCs require. Its rules are in the file
va/caa.go of Boulder, its CA software.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, Callable

from dns.name import Name

from ..freens.diagnosis.delegation import explain_failed_lookup
from ..freens.diagnosis.findings import (
    Finding,
    failure,
    from_error,
    mark_transient,
    notice,
    ok,
    warning,
)
from ..freens.diagnosis.misplaced import extend_chain
from ..freens.dns_client import DnsClient
from ..freens.dns_facts import Lookup, names_of
from ..freens.errors import FreensError, Misplaced, Unanswered
from ..freens.names import ancestors, base_of, show

LETS_ENCRYPT = "letsencrypt.org"
CRITICAL = 128
# Boulder also treats flag 1 as critical, because many people use it with that meaning.
BOULDER_CRITICAL = 1
KNOWN_TAGS = {b"issue", b"issuewild", b"iodef", b"issuemail", b"issuevmc"}
STATUSES_BEST_FIRST = ("ok", "warning", "failure")

# Returns the CA's names in CAA records. It may use the network, so it is called only if the domain
# has CAA records.
CaNames = Callable[[], Sequence[str]]


def inspect(
    dns: DnsClient, domain: Name, ca_names: CaNames, account: str | None, zones: Collection[Name]
) -> Finding:
    """Check whether CAA records allow a CA to issue a certificate for `domain`.

    If the domain has no CAA records, use the closest parent domain that has CAA records.

    - `ca_names`: a function that returns the CA's names in CAA records, such as "letsencrypt.org".
    - `account`: the URL of the ACME account, if it is known.
    - `zones`: the zones of the FreeNS account.
    """
    for name in ancestors(base_of(domain)):
        chain: tuple[Name, ...] = (name,)
        lookup = dns.lookup(name, "CAA")
        while aliases := lookup.found("CNAME"):
            try:
                chain = extend_chain(chain, aliases[0].target)
            except Misplaced as error:
                return from_error("caa", error)
            lookup = dns.lookup(chain[-1], "CAA")
        if lookup.error:
            return _explain_no_answer(lookup)
        if records := lookup.found("CAA"):
            finding = _check_by_any_name(lookup.name, records, ca_names, domain, account)
            return (
                _explain_third_party_caa(finding, chain)
                if _ends_at_third_party(chain, zones)
                else finding
            )
    return ok("caa", "There are no CAA records, so any CA may issue certificates.")


def _check_by_any_name(
    owner: Name, records: list[Any], ca_names: CaNames, domain: Name, account: str | None
) -> Finding:
    """Check whether the CAA records allow a CA to issue a certificate for `domain`.

    A CA can have several issuer domain names, such as sectigo.com and comodoca.com. It is enough
    that the records list one of those names.

    `owner` is the DNS name where the records were found. `domain` is the name to be certified.
    """
    _, values = _restrictions(records, wildcard=domain.is_wild())
    try:
        names = ca_names()
    except FreensError as error:
        # The records name no CA, so the result is the same for every CA.
        if not values:
            return check_records(owner, records, "", wildcard=domain.is_wild())
        found = error.diagnosis
        problem = (
            f"Cannot tell whether the CAA records at {show(owner)} allow this certificate's CA: "
            f"{found.problem}."
        )
        if isinstance(error, Unanswered):
            return mark_transient(warning("caa", problem, found.remedy))
        return notice("caa", problem, found.remedy)
    mentioned = [name for name in names if name in map(_issuer, values)]
    findings = [
        check_records(owner, records, name, wildcard=domain.is_wild(), account=account)
        for name in mentioned or names[:1]
    ]
    return min(findings, key=lambda finding: STATUSES_BEST_FIRST.index(finding.status))


def _ends_at_third_party(chain: tuple[Name, ...], zones: Collection[Name]) -> bool:
    """Return True if a CNAME chain ends at a domain that probably belongs to someone else.

    An example is a CNAME from shop.example.com to a hosting platform at cdn.example.net.

    The user is assumed to own the domain where the chain starts (here, example.com), and all the
    FreeNS zones in `zones`.
    """
    alias, target = chain[0], chain[-1]
    is_near = target.is_subdomain(alias.parent()) or alias.is_subdomain(target)
    return not is_near and not any(name in zones for name in ancestors(target))


def _explain_third_party_caa(finding: Finding, chain: tuple[Name, ...]) -> Finding:
    """Reword a failed CAA check when a CNAME points to someone else's domain.

    For example, shop.example.com might point to a hosting platform. The CAA records of the platform
    apply, and the user cannot change them. The new message explains this, and suggests replacing
    the CNAME record.
    """
    if finding.status != "failure":
        return finding
    alias, target = show(chain[0]), show(chain[-1])
    return failure(
        "caa",
        f"{alias} is a CNAME that points to {target}, so the CAA records of {target} apply. "
        f"{finding.diagnosis.problem}",
        f"Replace that CNAME with address records, or remove {alias} from the certificate. "
        f"Only the owner of {target} can change its CAA records.",
    )


def _restrictions(records: list[Any], *, wildcard: bool) -> tuple[str, list[str]]:
    """Return the CAA tag that applies ("issue" or "issuewild"), and the values with that tag."""
    has_issuewild = any(record.tag.lower() == b"issuewild" for record in records)
    tag = "issuewild" if wildcard and has_issuewild else "issue"
    relevant = [record for record in records if record.tag.lower() == tag.encode()]
    return tag, [record.value.decode("latin-1") for record in relevant]


def _issuer(value: str) -> str:
    return value.partition(";")[0].strip(" \t").lower()


def check_records(
    owner: Name, records: list[Any], ca: str, *, wildcard: bool, account: str | None = None
) -> Finding:
    """Check whether CAA records allow a CA to issue a certificate with dns-01.

    - `owner`: the DNS name where the records were found.
    - `ca`: the CA's name in CAA records, such as "letsencrypt.org".
    - `wildcard`: True for a wildcard certificate.
    - `account`: the URL of the ACME account. Pass None if the account is unknown, or an empty
      string if a new account will be registered.
    """
    policy = f"The CAA policy at {show(owner)}"
    at_provider = f"At the DNS provider of {show(owner)}"
    critical = CRITICAL
    if ca == LETS_ENCRYPT:
        critical |= BOULDER_CRITICAL
    for record in records:
        if record.flags & critical and record.tag.lower() not in KNOWN_TAGS:
            return failure(
                "caa",
                f"The record `{owner} CAA {record.to_text()}` has an unknown tag, and its flag "
                f"{record.flags} marks it as critical. The CA will refuse to issue certificates.",
                "Remove that record, or set its flag to 0.",
            )
    tag, values = _restrictions(records, wildcard=wildcard)
    if not values:
        return ok("caa", f"{policy} allows any CA to issue for this domain.")

    grants = [value for value in values if _issuer(value) == ca]
    usable = [grant for grant in grants if "dns-01" in _methods(grant.lower())]
    well_formed = [grant for grant in usable if not _syntax_error(grant, ca)]
    accounts = [dict(_parameters(grant)).get("accounturi") for grant in well_formed or usable]
    # The suggested record must keep an existing restriction to one ACME account.
    limit = f"; accounturi={accounts[0]}" if accounts and all(accounts) else ""
    fix = [f'{owner} CAA 0 {tag} "{ca}{limit}"']
    if not usable:
        action = "use the dns-01 challenge" if grants else "issue certificates"
        problem = f"{policy} does not let {ca} {action} for this domain."
        return failure("caa", problem, f"{at_provider}, add this record:", fix)
    if not well_formed:
        problem_start = f'A CAA record at {show(owner)} has the value "{usable[0]}", which {ca}'
        syntax_error = _syntax_error(usable[0], ca)
        remedy = f"{at_provider}, replace that record with:"
        if ca == LETS_ENCRYPT:
            return failure("caa", f"{problem_start} refuses: {syntax_error}.", remedy, fix)
        return warning("caa", f"{problem_start} may refuse: {syntax_error}.", remedy, fix)
    if limit and account is not None and _canonical(account) not in map(_canonical, accounts):
        restriction = f"{policy} allows only specific {ca} accounts (accounturi)"
        if not account:
            return failure(
                "caa",
                f"{restriction}. No ACME account was found for this certificate, so the next "
                "renewal will register a new account, and the CA will refuse to issue.",
                "Restore an allowed ACME account from a backup. Or let the renewal register the "
                "new account, and then add a CAA record that allows that account.",
            )
        problem = f"{restriction}, and the ACME account of this certificate is not one of them."
        fix = [f'{owner} CAA 0 {tag} "{ca}; accounturi={account}"']
        return failure("caa", problem, f"{at_provider}, add this record:", fix)
    if limit and account is None:
        problem = f"{policy} allows only specific {ca} accounts."
        return warning(
            "caa", problem, "Check that the accounturi parameter is the URL of your ACME account."
        )
    return ok("caa", f"{policy} allows the CA {ca} to issue certificates.")


def _explain_no_answer(lookup: Lookup) -> Finding:
    if lookup.port_53_blocked:
        return explain_failed_lookup(lookup, "caa", "The CAA records were not checked.")
    zone_cut = lookup.zone_cut
    finding = failure(
        "caa",
        f"The name servers of {show(zone_cut.name)} ({names_of(zone_cut.servers[:4])}) gave no "
        f"usable answer for the CAA records of {show(lookup.name)}: {lookup.error}. "
        "The CA will refuse to issue if its own CAA query fails too.",
        "Name servers must answer CAA queries even if there are no CAA records. "
        "If the problem continues, contact the DNS provider.",
    )
    return mark_transient(finding)


def _canonical(account: str | None) -> str:
    """Convert a Let's Encrypt ACMEv1 account URL to the equivalent ACMEv2 URL.

    Let's Encrypt treats both as the same account. Any other URL is returned unchanged.
    """
    old = "https://acme-v01.api.letsencrypt.org/acme/reg/"
    return (account or "").replace(old, "https://acme-v02.api.letsencrypt.org/acme/acct/")


def _parameters(value: str) -> list[tuple[str, str]]:
    pairs = (part.partition("=") for part in value.split(";")[1:])
    return [(tag.strip(" \t").lower(), text.strip(" \t")) for tag, _, text in pairs]


def _methods(value: str) -> list[str]:
    """Return the methods in the `validationmethods` parameter of a CAA value.

    Without that parameter, all methods are allowed. The result is then ["dns-01"], the only method
    that this plugin uses.
    """
    lists = [text for tag, text in _parameters(value) if tag == "validationmethods"]
    return [method.strip() for method in ",".join(lists or ["dns-01"]).split(",")]


def _syntax_error(value: str, ca: str) -> str:
    """Return a description of the first syntax error in a CAA value, or "" if there is none."""
    issuer, *parts = (part.strip(" \t") for part in value.split(";"))
    if issuer != ca and ca == LETS_ENCRYPT:
        return "the CA's domain name must be in lower case"
    if parts == [""]:
        return ""
    if "" in parts:
        return "a semicolon has no parameter after it"
    if not all("=" in part for part in parts):
        return "one of its parameters has no equals sign"
    tags = [tag for tag, _ in _parameters(value)]
    if not all(re.fullmatch("[a-z0-9]*", tag) for tag in tags):
        return "a parameter's name may contain only letters and digits"
    if not all(re.fullmatch("[!-~]*", text) for _, text in _parameters(value)):
        return "a parameter's value must be printable ASCII with no spaces"
    if tags.count("validationmethods") > 1 or tags.count("accounturi") > 1:
        return "a parameter is given twice"
    methods = _methods(value)
    before = methods[: methods.index("dns-01")] if "dns-01" in methods else None
    if before is None or not all(re.fullmatch("[A-Za-z0-9-]+", method) for method in before):
        return "validationmethods must include dns-01 in lower case, and list only method names"
    return ""
