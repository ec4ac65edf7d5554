"""Test the manual's Traefik recipe with a real Traefik, which `make compat` provides."""

import os
import socket
import ssl

import pytest
from cryptography import x509

from ..dist import recipes
from ..e2e.common import names_written
from ..lab import network
from ..lab.daemons import wait_until
from ..lab.relay import URL
from ..lab.visitors import ADDRESS, visitor
from ..lab.world import ZONE

TRAEFIK = os.environ.get("TRAEFIK")


def is_served(name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    plain = socket.create_connection((network.SPARE, 443))
    with context.wrap_socket(plain, server_hostname=name) as secured:
        certificate = x509.load_der_x509_certificate(secured.getpeercert(binary_form=True))
    return "Pebble" in certificate.issuer.rfc4514_string()


@pytest.mark.on_each_traefik
@pytest.mark.skipif(not TRAEFIK, reason="the TRAEFIK environment variable is not set")
def test_traefik_gets_certificates_with_previous_secret_and_a_name_server_down(
    lab, host, stopped_relay
):
    def for_lab(text):
        for directory in ("/etc/traefik", "/var/lib/traefik"):
            text = text.replace(directory, str(host.directory))
        text = text.replace("https://relay.dev.example.com:8443", URL)
        # The lab's own servers use port 443 on other addresses.
        return text.replace('":443"', f"{network.SPARE}:443")

    [variables] = map(for_lab, recipes.blocks("docs/relay-clients.md", "Traefik", "ini"))
    static, sites = map(for_lab, recipes.blocks("docs/relay-clients.md", "Traefik", "yaml"))
    lab.account.add(ZONE, f"* A {ADDRESS}")
    lab.account.lag.update(a=2, b=4)
    lab.publish()
    stopped_relay.grant("web1", f"**.{ZONE}")
    relay = stopped_relay.start()
    host.write_secret("relay.secret", relay.secrets["web1"] + "\n")
    host.write_secret("traefik.yml", f"{static}global:\n  checkNewVersion: false\n")
    host.write_secret("sites.yml", sites)
    first, second = f"pr-123.preview.{ZONE}", f"pr-124.preview.{ZONE}"
    with visitor(first, second):
        env = dict(line.split("=", 1) for line in variables.splitlines())
        host.start(TRAEFIK, "--configFile=traefik.yml", env=env)
        wait_until(lambda: is_served(first), "the first certificate", 150)

        relay.rotate("web1")
        lab.network.drop(f"ip daddr {network.SERVER_B}")
        host.write_secret("sites.yml", sites.replace("pr-123", "pr-124"))
        wait_until(lambda: is_served(second), "the second certificate", 150)
    relay.command("grants").ends(0, "still in use")
    assert (names_written(lab), lab.account.txt()) == (["*", "*"], [])
