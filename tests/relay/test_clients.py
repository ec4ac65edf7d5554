"""Real ACME clients get certificates through the relay, without the FreeNS API key."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import dns.query
import pytest

from ..e2e.common import APEX_AND_WILDCARD, NAME, OTHER, STORED, VALUE
from ..lab import network, pki
from ..lab.daemons import Pebble, wait_until
from ..lab.host import BIN
from ..lab.relay import DNS_PORT, URL
from ..lab.world import ZONE
from .common import certbot_rfc2136, lego_httpreq


def plugin(relay, host, domains):
    relay.credentials("web1")
    host.issue(domains).ends(0)
    return host.certificate


def script(relay, host, domains):
    relay.credentials("web1")
    host.lego(*domains).ends(0)
    return host.lego_certificate


def lego_httpreq_raw(relay, host, domains):
    return lego_httpreq(relay, host, domains, "RAW")


def lego_rfc2136(relay, host, domains):
    env = {"NAMESERVER": f"{network.RELAY}:{DNS_PORT}", "TSIG_KEY": "web1"}
    env |= {"TSIG_SECRET": relay.secrets["web1"], "TSIG_ALGORITHM": "hmac-sha256."}
    host.lego(*domains, provider="rfc2136", env={f"RFC2136_{k}": v for k, v in env.items()}).ends(0)
    return host.lego_certificate


def acme_sh(relay, host, domains):
    program = os.path.realpath(shutil.which("acme.sh"))
    env = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH")}
    # acme.sh saves the secret in HOME, so HOME must be outside the directory that is checked for
    # leaks.
    env |= {"HOME": host.directory.with_name(f"{host.directory.name}-home")}
    env |= {"ACMEPROXY_ENDPOINT": URL, "ACMEPROXY_USERNAME": "web1"}
    env |= {"ACMEPROXY_PASSWORD": relay.secrets["web1"]}
    flags = ["--issue", "--server", Pebble.DIRECTORY, "--dns", "dns_acmeproxy", "--dnssleep", "3"]
    flags += [word for domain in domains for word in ("-d", domain)]
    host.start("/bin/sh", program, *flags, "--cert-file", "cert.pem", env=env).ends(0)
    return host.directory / "cert.pem"


@pytest.mark.parametrize(
    "client",
    [
        *(pytest.param(client, marks=pytest.mark.smoke) for client in (plugin, lego_httpreq)),
        lego_httpreq_raw,
        pytest.param(certbot_rfc2136, marks=pytest.mark.smoke),
        acme_sh,
        *(pytest.param(client, marks=pytest.mark.slow) for client in (script, lego_rfc2136)),
    ],
)
def test_client_gets_certificate_for_apex_and_wildcard(lab, host, relay, client):
    host.credentials.unlink()
    assert pki.names_in(client(relay, host, APEX_AND_WILDCARD)) == set(APEX_AND_WILDCARD)
    assert len(lab.api.calls("POST")) == 2
    assert lab.account.txt() == []


@pytest.mark.parametrize("client", [plugin, certbot_rfc2136])
def test_client_gets_certificate_through_cname_at_another_dns_provider(lab, host, relay, client):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME hop.{ZONE}."]
    lab.account.add(ZONE, f"hop CNAME main.{ZONE}")
    lab.publish()
    output = relay.grant("web1", "example.com")
    assert f"at main.{ZONE}, to get certificates for example.com" in output
    assert pki.names_in(client(relay, host, ["example.com"])) == {"example.com"}
    assert lab.account.txt() == []


def test_check_and_status_work_with_only_the_hosts_secret(lab, host, relay):
    lab.account.add(ZONE, "* A 192.0.2.7")
    lab.publish()
    relay.grant("web1", ZONE, f"www.{ZONE}", f"app.{ZONE}")
    plugin(relay, host, [ZONE])
    host.command("freens-acme", "check", ZONE, f"www.{ZONE}").ends(0, "removed again", "0 warnings")
    host.command("freens-acme", "check", f"app.{ZONE}").ends(1, f"because it would stop app.{ZONE}")
    host.command("freens-acme", "check", f"shop.{ZONE}").ends(
        1, "changed its _acme-challenge CNAME record, run `freens-acme grant HOST DOMAIN --add`"
    )
    host.command("freens-acme", "set", ZONE, "A", "192.0.2.9").ends(
        1, "cannot be changed through a relay"
    )
    status = [BIN / "freens-acme", "status", "-q", "--certbot-dir=etc"]
    assert host.start(*status).ends(0) == ""
    lab.account.add(ZONE, f"_acme-challenge CNAME elsewhere.{ZONE}")
    host.start(*status).ends(1, "changed its _acme-challenge CNAME record")
    relay.command("revoke", "web1").ends(0)
    assert "FreeNS rejected" not in host.start(*status).ends(
        1, "The relay refused this host's secret"
    )


@pytest.mark.parametrize("send_query", [dns.query.udp, dns.query.tcp])
def test_overlapping_retries_of_cert_manager_updates_all_succeed(lab, relay, send_query):
    def message(value, action):
        update = relay.update("web1", ZONE)
        if action == "add":
            update.add("_acme-challenge", 60, "TXT", value)
        else:
            update.delete("_acme-challenge", "TXT", value)
        return update

    lab.api.latency = 0.25
    with ThreadPoolExecutor() as pool:
        for values, action, left in [([VALUE, OTHER], "add", 2), ([OTHER], "remove", 1)]:
            messages = [message(value, action) for value in values * 3]
            assert set(pool.map(lambda each: relay.send(each, send_query), messages)) == {"NOERROR"}
            assert len(lab.account.txt()) == left
    assert lab.account.txt() == [STORED]


def test_retried_removal_succeeds_when_the_api_still_lists_the_record(lab, relay):
    assert relay.change("rfc2136", "web1", True, NAME, VALUE)
    stale = {"records": [{"id": 1, "name": "_acme-challenge", "type": "TXT", "content": VALUE}]}
    lab.api.latency = 1
    with ThreadPoolExecutor() as pool:
        first = pool.submit(relay.change, "rfc2136", "web1", False, NAME, VALUE)
        wait_until(lambda: lab.api.calls("DELETE"), "the first removal")
        lab.api.latency = 2
        lab.api.fail("GET", 200, body=stale, times=1)
        assert relay.change("rfc2136", "web1", False, NAME, VALUE)
    assert first.result()


def test_httpreq_accepts_caddy_field_names_and_returns_both_fields(lab, relay):
    reply = relay.httpreq("web1", "present", {"FQDN": f"{NAME.upper()}.", "Value": VALUE})
    assert json.loads(reply.text) == {"fqdn": f"{NAME.upper()}.", "value": VALUE}
    assert lab.account.txt() == [STORED]
