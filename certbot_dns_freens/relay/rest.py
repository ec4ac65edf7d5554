"""FreeNS's own REST API, filtered: for our plugin and script, and cert-manager's webhook."""

from __future__ import annotations

import re
from http import HTTPStatus
from typing import Any

from ..freens.names import read_name, show
from ..freens.records import Record, Zone
from .decision import Change
from .grants import Grant
from .refusals import Refusal
from .request import HostRequest

PREFIX = "/api/v1/"
ROUTE = re.compile(rf"{PREFIX}domains(?:/([0-9]{{1,20}})/records(?:/([0-9]{{1,20}}))?)?")


def answer(request: HostRequest, method: str, path: str, body: dict[str, Any]) -> dict[str, Any]:
    route = ROUTE.fullmatch(path)
    if not route:
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such endpoint.")
    zone_id, record_id = route.groups()
    zones = {zone.id: zone for zone in request.zones()}
    if method == "GET" and not zone_id:
        return {"domains": [_listed_zone(zone, request.grant) for zone in zones.values()]}
    if zone_id:
        zone = zones.get(int(zone_id))
        if zone is None:
            raise Refusal(HTTPStatus.FORBIDDEN, "That zone is not in this host's grant.")
        if method == "GET" and not record_id:
            return {"records": list(map(_listed_record, request.records(zone)))}
        if method == "POST" and not record_id:
            request.apply([_addition(zone, body)])
            return {}
        if method == "DELETE" and record_id:
            request.delete(zone, int(record_id))
            return {}
    raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "That endpoint does not take this method.")


def _addition(zone: Zone, body: dict[str, Any]) -> Change:
    if all(isinstance(body.get(field), str) for field in ("name", "type", "content")):
        name = read_name(body["name"] or "@", zone.name)
        if name is not None:
            return Change(True, name, body["content"], body["type"].upper())
    raise Refusal(HTTPStatus.BAD_REQUEST, "Send name, type and content, as strings.")


def _listed_zone(zone: Zone, grant: Grant) -> dict[str, Any]:
    """Our own fields let `check` and `status` see that a name has not been granted."""
    listed = {"id": zone.id, "name": show(zone.name), "is_active": zone.active}
    ends = sorted({show(chain[-1]) for chain in grant.chains if chain[-1].is_subdomain(zone.name)})
    if not grant.subtrees:
        return listed | {"relay_grants": ends}
    # A host of version 0.2 would refuse every name that `relay_grants` does not spell out.
    return listed | {"relay_names": ends, "relay_subtrees": list(map(show, grant.subtrees))}


def _listed_record(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "domain_id": record.zone.id,
        "name": show(record.name.relativize(record.zone.name)),
        "type": record.type,
        "content": record.content,
        "ttl": record.ttl,
        "priority": record.priority,
    }
