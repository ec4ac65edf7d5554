"""The `service` fixture: the lab's fake FreeNS, or the real FreeNS if pytest is given --live."""

import os
import secrets
import time
from contextlib import closing

import dns.name
import pytest
import requests

from certbot_dns_freens.freens import Solver, load_settings
from certbot_dns_freens.freens.deadline import Deadline
from certbot_dns_freens.freens.dns_client import DnsClient
from certbot_dns_freens.freens.dns_facts import FREENS_SERVERS, rdata

from ..lab.api import KEY
from ..lab.world import ZONE


class Service:
    """Access to one FreeNS zone. A test's records all contain a random label, for later cleanup."""

    def __init__(self, environ, zone, pause):
        self.settings = load_settings(environ=environ)
        self.zone = dns.name.from_text(zone)
        self.label = f"conformance-{secrets.token_hex(6)}"
        self._pause = pause
        self.headers_seen = set()
        self.domains = self.call("GET", "/domains").json()["domains"]
        [zone_id] = [
            domain["id"]
            for domain in self.domains
            if dns.name.from_text(domain["name"]) == self.zone
        ]
        self.records_path = f"/domains/{zone_id}/records"

    def name(self, prefix):
        return f"{prefix}.{self.label}.{self.zone}"

    def solver(self):
        return Solver(self.settings)

    def call(self, method, path, body=None, key=None):
        """Send an API request directly. Our API client would hide the behaviour being tested."""
        time.sleep(self._pause)
        response = requests.request(
            method,
            self.settings.api_url + path,
            json=body,
            headers={"X-API-Key": key or self.settings.api_key},
            timeout=30,
            allow_redirects=False,
        )
        self.headers_seen |= {name.lower() for name in response.headers}
        return response

    def create(self, name, value):
        body = {"name": name, "type": "TXT", "content": value, "ttl": 60}
        return self.call("POST", self.records_path, body)

    def own_records(self):
        records = self.call("GET", self.records_path).json()["records"]
        return [r for r in records if self.label in f"{r['name']} {r['content']}"]

    def served(self, name):
        """Return a list with the set of TXT values that each FreeNS name server has for `name`."""
        name = dns.name.from_text(name)

        def values(server):
            with closing(DnsClient(self.settings, Deadline())) as client:
                answer = client.ask_server(server, self.zone, name, "TXT").answer
            return {item.strings[0].decode() for item in rdata(answer, name, "TXT")}

        return [values(server) for server in FREENS_SERVERS]

    def await_values(self, name, values):
        deadline = time.monotonic() + 180
        while (served := self.served(name)) != [values, values]:
            assert time.monotonic() < deadline, f"{name} still has {served}"
            time.sleep(self._pause + 0.1)

    def remove_own_records(self):
        for record in self.own_records():
            self.call("DELETE", f"{self.records_path}/{record['id']}")
        assert self.own_records() == []


@pytest.fixture
def service(request):
    if not request.config.getoption("live"):
        request.getfixturevalue("lab").account.lag.update(a=0.1, b=0.5)
        service = Service({"FREENS_API_KEY": KEY}, ZONE, pause=0)
    elif os.environ.get("FREENS_API_KEY") and os.environ.get("FREENS_TEST_ZONE"):
        service = Service(os.environ, os.environ["FREENS_TEST_ZONE"], pause=1)
    else:
        pytest.skip("set FREENS_API_KEY and FREENS_TEST_ZONE to test the live service")
    yield service
    service.remove_own_records()
