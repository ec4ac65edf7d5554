"""A set-up that cannot work fails before validation, suggests a fix, and leaves no records."""

import pytest

from ...lab.account import NEVER
from ...lab.api import KEY
from ...lab.world import ZONE


def missing_key(lab, host):
    host.write_secret("freens.ini", "dns_freens_ttl = 60\n")
    return ZONE, ["No FreeNS API key", "dns_freens_api_key = KEY"]


def wrong_key(lab, host):
    host.write_secret("freens.ini", f"dns_freens_api_key = {KEY}x\n")
    return ZONE, [
        "rejected the API key (HTTP 401: invalid API key [hidden])",
        "Check that the configured API key matches the key in your FreeNS account",
        "freens.ini, line 1: dns_freens_api_key",
    ]


def unknown_zone(lab, host):
    alias = f"_acme-challenge.example.net. CNAME _acme-challenge.example.net.{ZONE}."
    problem = f"is not in any zone of your FreeNS account. The account has only this zone: {ZONE}"
    return "example.net", [problem, alias]


def zone_not_delegated(lab, host):
    lab.delegate(ZONE, [])
    lab.publish()
    return ZONE, ["is not delegated", f"{ZONE}. NS a.freens.ru.", f"{ZONE}. NS b.freens.ru."]


def server_never_updates(lab, host):
    lab.account.lag["b"] = NEVER
    return ZONE, ["is still missing on b.freens.ru.", "raise the propagation timeout"]


@pytest.mark.parametrize("client", ["certbot", "lego"])
@pytest.mark.parametrize(
    "fault", [missing_key, wrong_key, unknown_zone, zone_not_delegated, server_never_updates]
)
def test_issuance_fails_with_advice_before_the_ca_validates(lab, host, client, fault):
    domain, phrases = fault(lab, host)
    env = {"FREENS_PROPAGATION_TIMEOUT": 8}
    run = host.issue([domain], env=env) if client == "certbot" else host.lego(domain, env=env)
    run.ends(1, *phrases)
    assert lab.ca.validations() == 0
    assert lab.account.txt() == []
    assert len(lab.api.calls("POST")) == (fault is server_never_updates)


def test_certbot_suggests_the_credentials_option_when_it_cannot_prompt(host):
    for mode in (["-n"], []):
        host.certonly([ZONE], "-a", "dns-freens", *mode).ends(1, "--dns-freens-credentials")
