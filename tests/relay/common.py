"""Names and clients that the relay's tests share."""

import socket

from ..lab import network
from ..lab.relay import DNS_PORT, URL
from ..lab.world import ZONE

PROTOCOLS = ["rest", "httpreq", "rfc2136"]
SHOP = f"_acme-challenge.shop.{ZONE}"
THIRD = "c" * 43


def connect(port):
    return socket.create_connection((network.RELAY, port), timeout=30)


def lego_httpreq(relay, host, domains, mode=""):
    env = {"ENDPOINT": URL, "USERNAME": "web1", "PASSWORD": relay.secrets["web1"], "MODE": mode}
    env = {f"HTTPREQ_{name}": value for name, value in {**env, "POLLING_INTERVAL": 1}.items()}
    host.lego(*domains, provider="httpreq", env=env).ends(0)
    return host.lego_certificate


def certbot_rfc2136(relay, host, domains):
    lines = {"server": network.RELAY, "port": DNS_PORT, "name": "web1", "algorithm": "HMAC-SHA512"}
    lines["secret"] = relay.secrets["web1"]
    host.write_secret("rfc.ini", "".join(f"dns_rfc2136_{k} = {v}\n" for k, v in lines.items()))
    flags = ["--dns-rfc2136-credentials=rfc.ini", "--dns-rfc2136-propagation-seconds=3"]
    host.certonly(domains, "-n", "-a", "dns-rfc2136", *flags).ends(0)
    return host.certificate
