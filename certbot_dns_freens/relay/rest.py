"""FreeNS's own REST API, filtered: for our plugin and script, and cert-manager's webhook."""

from __future__ import annotations

import re
from http import HTTPStatus
from typing import Any

from ..freens.names import read_name, show
from ..freens.records import Record
from .decision import Change, Refusal, Visit

PREFIX = "/api/v1/"


def answer(visit: Visit, method: str, path: str, body: dict[str, Any]) -> dict[str, Any]:
    route = re.fullmatch(
        rf"{PREFIX}domains(?:/([0-9]{{1,20}})/records(?:/([0-9]{{1,20}}))?)?", path
    )
    if not route:
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such endpoint.")
    zones = visit.zones()
    if method == "GET" and not route[1]:
        return {
            "domains": [
                {
                    "id": zone.id,
                    "name": show(zone.name),
                    "is_active": zone.active,
                    # Ours: it lets `check` and `status` see that a name has not been granted.
                    "relay_grants": sorted(map(show, names)),
                }
                for zone, names in zones.items()
            ]
        }
    if route[1]:
        zone = next((zone for zone in zones if zone.id == int(route[1])), None)
        if zone is None:
            raise Refusal(HTTPStatus.FORBIDDEN, "That zone is not in this host's grant.")
        if method == "GET" and not route[2]:
            return {"records": list(map(_listed, visit.records(zone)))}
        if method == "POST" and not route[2]:
            text, kind, value = (body.get(field) for field in ("name", "type", "content"))
            name = read_name(text or "@", zone.name) if isinstance(text, str) else None
            if name is None or not isinstance(kind, str) or not isinstance(value, str):
                raise Refusal(HTTPStatus.BAD_REQUEST, "Send name, type and content, as strings.")
            visit.apply([Change(True, name, value, kind.upper())])
            return {}
        if method == "DELETE" and route[2]:
            visit.delete(zone, int(route[2]))
            return {}
    raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "That endpoint does not take this method.")


def _listed(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "domain_id": record.zone.id,
        "name": show(record.name.relativize(record.zone.name)),
        "type": record.type,
        "content": record.content,
        "ttl": record.ttl,
        "priority": record.priority,
    }
