"""Whether CAA records let a CA issue for a name (RFC 8659, and RFC 8657's parameters)."""

from __future__ import annotations

from typing import Any, Literal

from dns.name import Name

from ..errors import Diagnosis
from ..lookup.authority import Authority, extend_chain
from ..lookup.queries import rdata
from ..names import ancestors, parse_name, show

Status = Literal["ok", "warning", "failure"]

CRITICAL = 128
KNOWN_TAGS = {b"issue", b"issuewild", b"iodef", b"issuemail", b"issuevmc"}


def check_caa(authority: Authority, domain: str, ca: str) -> tuple[Status, Diagnosis]:
    for name in ancestors(parse_name(domain.removeprefix("*."))):
        owner, records = _lookup(authority, name)
        if records:
            return judge(owner, records, ca, wildcard=domain.startswith("*."))
    return "ok", Diagnosis("no CAA records, so any CA may issue")


def judge(owner: Name, records: list[Any], ca: str, *, wildcard: bool) -> tuple[Status, Diagnosis]:
    where = f"CAA at {show(owner)}"
    for record in records:
        if record.flags & CRITICAL and record.tag.lower() not in KNOWN_TAGS:
            return "failure", Diagnosis(
                f"{where} has a critical tag that a CA may not know, which forbids issuance.",
                "Remove this record, or set its flag to 0:",
                (f"{owner} CAA {record.to_text()}",),
            )
    has_issuewild = any(record.tag.lower() == b"issuewild" for record in records)
    tag = "issuewild" if wildcard and has_issuewild else "issue"
    values = [record.value for record in records if record.tag.lower() == tag.encode()]
    if not values:
        return "ok", Diagnosis(f"{where} does not restrict this name")

    grants = [parameters for issuer, parameters in map(_parse, values) if issuer == ca]
    usable = [g for g in grants if "dns-01" in g.get("validationmethods", "dns-01").split(",")]
    if not usable:
        problem = f"{where} does not let {ca} {'use dns-01' if grants else 'issue'} for this name."
        return "failure", Diagnosis(problem, "Add:", (f'{owner} CAA 0 {tag} "{ca}"',))
    if all("accounturi" in grant for grant in usable):
        return "warning", Diagnosis(
            f"{where} admits only certain {ca} accounts.", "Check that accounturi names yours."
        )
    return "ok", Diagnosis(f"{where} allows {ca}")


def _parse(value: bytes) -> tuple[str, dict[str, str]]:
    issuer, *parameters = value.decode("ascii", errors="replace").lower().split(";")
    pairs = (parameter.partition("=") for parameter in parameters)
    return issuer.strip(), {key.strip(): text.strip() for key, _, text in pairs}


def _lookup(authority: Authority, name: Name) -> tuple[Name, list[Any]]:
    chain = [name]
    while True:
        _, response = authority.walk(chain[-1], "CAA")
        answer = response.answer if response else []
        aliases = rdata(answer, chain[-1], "CNAME")
        if not aliases:
            return chain[-1], rdata(answer, chain[-1], "CAA")
        extend_chain(chain, aliases[0].target)
