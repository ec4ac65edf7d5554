"""`freens-acme status`. Certificates are made directly, except where a client has to run."""

import json
import re
import subprocess
import time

import pytest

from ..lab import pki
from ..lab.api import KEY
from ..lab.host import BIN
from ..lab.world import ZONE
from .common import APEX_AND_WILDCARD, challenge_questions


def add(host, name="site", names=APEX_AND_WILDCARD, days=(90, 80), options=None, top=""):
    """Store a certificate as certbot does, with its lifetime and the days that are left."""
    live = host.directory / "etc/live" / name
    live.mkdir(parents=True, exist_ok=True)
    pki.write_certificates(live, names, *days)[1].rename(live / "cert.pem")
    options = options or f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}"
    path = host.directory / f"etc/renewal/{name}.conf"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{top}\ncert = "{live}/cert.pem"\n[renewalparams]\n{options}\n')
    return path


def status(host, *flags, **env):
    return host.start(BIN / "freens-acme", "status", "--certbot-dir", "etc", *flags, env=env)


def test_a_healthy_host_is_described_or_silent_and_nothing_is_written(lab, host):
    add(host)
    add(host, "other", ["example.org"], (90, 1), "authenticator = webroot")
    status(host).ends(0, f"names: {ZONE}, *.{ZONE}", "expires", "renewal is due", "0 failures")
    assert status(host, "-q").ends(0) == ""
    report = json.loads(status(host, "--json").ends(0))
    assert next(iter(report)) == "status"
    assert report["status"] == "ok"
    assert [each["names"] for each in report["certificates"]] == [APEX_AND_WILDCARD]
    assert {request.method for request in lab.api.requests} == {"GET"}
    assert challenge_questions(lab) == []
    assert lab.ca.log.read_text() == ""


def revoked_key(lab):
    lab.api.key = "another"
    return ["rejected the API key", "Check dns_freens_api_key"]


def removed_delegation(lab):
    lab.delegate(ZONE, [])
    return ["is not delegated", f"{ZONE}. NS a.freens.ru."]


def new_caa_record(lab):
    lab.registrar["example.com."] += ['@ CAA 0 issue "other.example.net"']
    return ['example.com. CAA 0 issue "letsencrypt.org"']


def new_ds_record(lab):
    lab.registrar["example.com."] += [f"dev DS 1 13 2 {'ab' * 32}"]
    return ["delete that DS record"]


@pytest.mark.parametrize("fault", [revoked_key, removed_delegation, new_caa_record, new_ds_record])
def test_a_fault_is_told_once_with_its_remedy(lab, host, fault):
    add(host)
    phrases = fault(lab)
    lab.publish()
    output = status(host, "-q").ends(1, "site (certbot", *phrases, "1 failure")
    assert "\nok " not in output


@pytest.mark.parametrize(
    ("days", "top", "is_overdue"),
    [
        *[((90, 25), "", False), ((90, 22), "", True), ((90, -1), "", True)],
        *[((45, 12), "", False), ((45, 11), "", True), ((6, 2), "", False), ((6, 1.4), "", True)],
        ((90, 9), "renew_before_expiry = 10 days", False),
        ((90, 5), "renew_before_expiry = 1 week", True),
    ],
)
def test_overdue_is_a_share_of_the_lifetime(host, days, top, is_overdue):
    add(host, days=days, top=top)
    phrases = ["overdue", "certbot renew --cert-name site"] * is_overdue
    status(host, "-q").ends(int(is_overdue), *phrases)


def test_each_certificate_is_checked_with_its_own_key_whatever_the_shell_holds(host):
    stale = host.write_secret("stale key.ini", "dns_freens_api_key = revoked\n")
    hook = "authenticator = manual\nmanual_auth_hook = {} certbot-hook auth"
    add(host, "a", options=hook.format(f"freens-acme --credentials={host.credentials}"))
    add(host, "b", options=hook.format(f"freens-acme --credentials '{stale}'"))
    add(host, "c", options=hook.format(f"env 'FREENS_CREDENTIALS={stale}' freens-acme"))
    add(host, "d", options="authenticator = dns-freens")
    report = json.loads(status(host, "--json", FREENS_API_KEY=KEY).ends(1))
    assert [each["status"] for each in report["certificates"]] == ["ok", "failure", "failure", "ok"]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("renewal/bad.conf", f"[renewalparams\n{KEY}", "line 1, is damaged"),
        ("renewal/bad.conf", "", "names no usable authenticator"),
        ("renewal/bad.conf", "\0\0\0", "binary"),
        ("live/bad/cert.pem", "-----BEGIN CERTIFICATE-----\nAAAA", "not a PEM certificate"),
        ("live/bad/cert.pem", None, "No such file"),
    ],
)
def test_one_damaged_file_is_a_finding_and_the_rest_are_checked(host, file, content, cause):
    add(host, "bad")
    add(host, "good")
    (host.directory / "etc" / file).unlink()
    if content is not None:
        host.write_secret(f"etc/{file}", content)
    status(host).ends(1, cause, "good (certbot", "b.freens.ru is authoritative", "1 failure")


def test_nothing_to_watch_is_a_failure(host):
    status(host, "-q").ends(1, "Cannot read etc/renewal")
    add(host, options="authenticator = webroot")
    status(host, "-q").ends(1, "nothing is being watched")


def test_a_hundred_certificates_cost_one_listing(lab, host):
    for number in range(100):
        add(host, f"n{number}", [f"n{number}.{ZONE}"])
    assert status(host, "-q").ends(0) == ""
    assert len(lab.api.requests) == 2


def test_a_host_under_a_wildcard_is_told_of_even_when_quiet(lab, host):
    lab.account.add(ZONE, "* A 192.0.2.7")
    add(host, names=[f"app.{ZONE}"])
    status(host, "-q").ends(0, f"freens-acme set app.{ZONE} A 192.0.2.7")


def test_the_ca_flag_is_for_certificates_that_are_not_lets_encrypts(lab, host):
    lab.account.add(ZONE, '@ CAA 0 issue "other.test"')
    lab.publish()
    ours = f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}\nserver = "
    add(host, "a", options=ours + "https://acme-v02.api.letsencrypt.org/directory")
    add(host, "b", options=ours + "https://acme.other.test/")
    report = json.loads(status(host, "--json", "--ca", "other.test").ends(1))
    assert [each["status"] for each in report["certificates"]] == ["failure", "ok"]


def test_the_metrics_and_the_alerts_pass_promtool(host):
    add(host, "site")
    add(host, "od\\d'é", days=(90, 3))
    metrics = status(host, "--prometheus").ends(1, "freens_status_ok 0")
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    subprocess.run(["promtool", "check", "rules", "packaging/alerts.yml"], check=True)
    samples = [line for line in metrics.splitlines() if line.startswith("freens_certificate_fail")]
    assert [line[-1] for line in samples] == ["1", "0"]
    assert 'certificate="od\\\\d\'é"' in samples[0]


def test_every_name_of_a_certificate_is_checked(host):
    add(host, names=[ZONE, "example.net"])
    status(host, "-q").ends(1, "_acme-challenge.example.net is in no zone")


def test_the_metrics_give_the_expiry_and_the_time_that_renewal_is_due(host):
    add(host, days=(90, 80))
    samples = re.findall(
        r"_(\w+)_timestamp_seconds{.*} (\d+)", status(host, "--prometheus").ends(0)
    )
    days = {name.split("_")[-1]: round((int(at) - time.time()) / 86400) for name, at in samples}
    assert days == {"expiry": 80, "due": 50}
