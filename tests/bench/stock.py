"""A baseline for the benchmark: a FreeNS plugin that uses certbot's standard DNSAuthenticator.

It creates the TXT records one at a time, and then sleeps for a fixed time.
"""

import os

import requests
from certbot.plugins.dns_common import DNSAuthenticator

API = "https://freens.ru/api/v1"


class Authenticator(DNSAuthenticator):
    """A baseline plugin that makes as few API calls as possible, so that the comparison is fair."""

    description = "The benchmark's baseline"

    def more_info(self):
        return self.description

    def _setup_credentials(self):
        self._session = requests.Session()
        self._session.headers["X-API-Key"] = os.environ["FREENS_API_KEY"]
        [self._zone] = self._session.get(f"{API}/domains").json()["domains"]
        self._url = f"{API}/domains/{self._zone['id']}/records"
        self._ids = {}

    def _perform(self, domain, validation_name, validation):
        name = validation_name.removesuffix(f".{self._zone['name']}")
        body = {"name": name, "type": "TXT", "content": validation, "ttl": 60}
        self._session.post(self._url, json=body).raise_for_status()

    def _cleanup(self, domain, validation_name, validation):
        self._ids = self._ids or {
            record["content"]: record["id"]
            for record in self._session.get(self._url).json()["records"]
        }
        self._session.delete(f"{self._url}/{self._ids[validation]}").raise_for_status()
