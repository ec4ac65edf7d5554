"""lego's httpreq in both its modes, which Traefik, Caddy and acme.sh speak too."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from ..freens.errors import FreensError
from ..freens.names import challenge_name, digest_of, parse_domain, parse_name, show
from .decision import Change
from .refusals import Refusal
from .request import HostRequest

PATHS = ("/present", "/cleanup")


def answer(request: HostRequest, method: str, path: str, body: dict[str, Any]) -> dict[str, Any]:
    if method != "POST":
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "Use POST.")
    fields = {key.lower(): text for key, text in body.items() if isinstance(text, str)}
    try:
        if "keyauth" in fields:
            name = challenge_name(parse_domain(fields["domain"]))
            value = digest_of(fields["keyauth"])
        else:
            name, value = parse_name(fields["fqdn"]), fields["value"]
    except (KeyError, UnicodeError, FreensError):
        # No refusal may quote the value: acme.sh would take that for success.
        reason = "Send a domain name and a value: fqdn and value, or domain and keyAuth."
        raise Refusal(HTTPStatus.BAD_REQUEST, reason) from None
    request.apply([Change(path == "/present", name, value)])
    return {"fqdn": fields.get("fqdn", f"{show(name)}."), "value": value}
