"""`status` checks certbot's stored certificates, and reports as text, JSON or metrics.

The tests write the certificates directly, without running certbot.
"""

import datetime
import ipaddress
import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from ...lab import network, prometheus
from ...lab.api import KEY
from ...lab.certbot_directory import ACCOUNT_URL, add
from ...lab.host import BIN
from ...lab.world import ZONE
from ..common import APEX_AND_WILDCARD, UNPRIVILEGED, challenge_questions, status


@pytest.mark.smoke
def test_status_passes_on_healthy_host_and_writes_nothing(lab, host):
    add(host)
    add(host, "other", ["example.org"], (90, 50), "authenticator = webroot")
    status(host).ends(
        0,
        'Certificate "other" is renewed by certbot with the webroot authenticator '
        "instead of FreeNS, so its renewal was not checked",
        "2 certificates: 0 failures",
    )
    status(host, "--all").ends(
        0, f"names: {ZONE}, *.{ZONE}", "expires", "renewal is due", "0 failures"
    )
    assert status(host, "-q").ends(0) == ""
    report = json.loads(status(host, "--json").ends(0))
    assert next(iter(report)) == "status"
    assert (report["status"], report["unchecked"]) == ("ok", ["other"])
    assert [each["names"] for each in report["certificates"]] == [APEX_AND_WILDCARD]
    assert {request.method for request in lab.api.requests} == {"GET"}
    assert challenge_questions(lab) == []
    assert lab.ca.log.read_text() == ""


def revoked_key(lab):
    lab.api.key = "another"
    return ["rejected the API key", "Check that the configured API key matches"]


def removed_delegation(lab):
    lab.delegate(ZONE, [])
    return ["is not delegated", f"{ZONE}. NS a.freens.ru."]


def new_caa_record(lab):
    lab.registrar["example.com."] += ['@ CAA 0 issue "other.example.net"']
    return ['example.com. CAA 0 issue "letsencrypt.org"']


def new_ds_record(lab):
    lab.registrar["example.com."] += [f"dev DS 1 13 2 {'ab' * 32}"]
    return ["delete the DS records"]


@pytest.mark.smoke
@pytest.mark.parametrize("fault", [revoked_key, removed_delegation, new_caa_record, new_ds_record])
def test_status_reports_key_or_dns_problem_once_with_its_fix(lab, host, fault):
    add(host)
    phrases = fault(lab)
    lab.publish()
    output = status(host, "-q").ends(1, 'Certificate "site" (expiry date', *phrases, "1 failure")
    assert "\nok " not in output


@pytest.mark.parametrize(
    ("days", "top", "is_overdue"),
    [
        *[((90, 25), "", False), ((90, 22), "", True), ((90, -1), "", True)],
        *[((45, 12), "", False), ((45, 11), "", True), ((6, 2), "", False), ((6, 1.4), "", True)],
        ((90, 9), "renew_before_expiry = 10 days", False),
        ((90, 5), "renew_before_expiry = 1 week", True),
        ((90, 9), "renew_before_expiry = 1 Week 3 Days", False),
        ((90, 9), "renew_before_expiry = 240h", False),
        *[((180, 40), "version = 2.9.0", False), ((180, 22), "version = 2.9.0", True)],
        ((180, 40), "version = 5.0.0", True),
    ],
)
def test_overdue_date_depends_on_lifetime_and_renewal_window(host, days, top, is_overdue):
    add(host, days=days, top=top)
    phrases = ["expiry", "certbot renew --cert-name site"] * is_overdue
    status(host, "-q").ends(int(is_overdue), *phrases)


def test_status_uses_each_certificates_own_api_key_before_the_environment(host):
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
        ("renewal/bad.conf", f"[renewalparams\n{KEY}", "has a syntax error on line 1"),
        ("renewal/bad.conf", "", "has no authenticator option"),
        ("renewal/bad.conf", "\0\0\0", "has a syntax error on line 1"),
        ("live/bad/cert.pem", "-----BEGIN CERTIFICATE-----\nAAAA", "not a PEM certificate"),
        ("live/bad/cert.pem", None, "No such file"),
    ],
)
def test_status_reports_damaged_file_and_checks_other_certificates(host, file, content, cause):
    add(host, "bad")
    add(host, "good")
    (host.directory / "etc" / file).unlink()
    if content is not None:
        host.write_secret(f"etc/{file}", content)
    status(host, "--all").ends(
        1, cause, "good (certbot", "b.freens.ru is authoritative", "1 failure"
    )


def test_unreadable_chain_of_unmanaged_certificate_does_not_stop_other_checks(host):
    """OpenSSL loads a "TRUSTED CERTIFICATE" file, but `status` cannot parse it."""
    add(host, "copy").unlink()
    fullchain = host.directory / "etc/live/copy/fullchain.pem"
    fullchain.write_text(fullchain.read_text().replace(" CERTIFICATE", " TRUSTED CERTIFICATE"))
    add(host)
    status(host).ends(0, 'ok Certificate "site"', "2 certificates: 0 failures")


def test_unreadable_directory_in_live_does_not_stop_other_checks(host):
    add(host)
    link = host.directory / "etc/live/unreadable"
    link.symlink_to("a" * 300)  # This name is too long for the file system.
    status(host).ends(0, 'ok Certificate "site"', "1 certificate: 0 failures")
    link.unlink()  # The search for leaked secrets, which runs after each test, cannot read it.


def test_status_fails_when_there_is_nothing_to_monitor(host):
    status(host, "-q").ends(1, "Cannot read etc/renewal")
    add(host, options="authenticator = webroot")
    status(host, "-q").ends(1, "nothing to monitor")


def test_status_lists_the_zone_once_for_100_certificates(lab, host):
    for number in range(100):
        add(host, f"n{number}", [f"n{number}.{ZONE}"])
    assert status(host, "-q").ends(0) == ""
    assert len(lab.api.requests) == 2


def test_ca_flag_does_not_apply_to_lets_encrypt_certificates(lab, host):
    lab.account.add(ZONE, '@ CAA 0 issue "other.test"')
    lab.publish()
    freens_options = (
        f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}\nserver = "
    )
    add(host, "a", options=freens_options + "https://acme-v02.api.letsencrypt.org/directory")
    add(host, "b", options=freens_options + "https://acme.other.test/")
    report = json.loads(status(host, "--json", "--ca", "other.test").ends(1))
    assert [each["status"] for each in report["certificates"]] == ["failure", "ok"]


def test_metrics_and_alert_rules_pass_promtool(host):
    add(host, "site")
    add(host, "od\\d'é", days=(90, 3))
    metrics = status(host, "--prometheus").ends(1, "freens_status_ok 0")
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    subprocess.run(["promtool", "check", "rules", "packaging/alerts.yml"], check=True)
    samples = [line for line in metrics.splitlines() if line.startswith("freens_certificate_fail")]
    assert [line[-1] for line in samples] == ["1", "0"]
    assert 'certificate="od\\\\d\'é"' in samples[0]


def test_status_checks_every_domain_of_a_certificate(host):
    add(host, names=[ZONE, "example.net"])
    status(host, "-q").ends(1, "_acme-challenge.example.net is not in any zone")


def test_metrics_include_expiry_and_renewal_due_times(host):
    add(host, days=(90, 80))
    samples = re.findall(
        r"_(\w+)_timestamp_seconds{.*} (\d+)", status(host, "--prometheus").ends(0)
    )
    days = {name.split("_")[-1]: round((int(at) - time.time()) / 86400) for name, at in samples}
    assert days == {"expiry": 80, "due": 50}


def api_is_down(lab):
    lab.api.fail("*", 503)
    return "HTTP 503"


def listing_is_down(lab):
    lab.api.fail("GET", 502, path="/records")
    return "HTTP 502"


def one_server_is_down(lab):
    lab.network.drop(f"ip daddr {network.SERVER_B}")
    return "cannot query the name server b.freens.ru"


def one_server_has_lost_the_zone(lab):
    lab.network.redirect(f"ip daddr {network.SERVER_B}", network.TLD)
    return "b.freens.ru does not serve"


def both_servers_are_down(lab):
    lab.network.drop(f"ip daddr {{ {network.SERVER_A}, {network.SERVER_B} }}")
    return "do not answer. Validation will fail"


def port_53_is_blocked(lab):
    lab.network.drop(f"ip daddr != {network.RESOLVER}")
    return "This host cannot query"


@pytest.mark.parametrize(
    ("fault", "stops_renewal"),
    [
        (api_is_down, True),
        (listing_is_down, True),
        (one_server_has_lost_the_zone, True),
        (both_servers_are_down, True),
        (one_server_is_down, False),
        (port_53_is_blocked, False),
    ],
)
def test_outage_alerts_from_a_week_before_renewal_only_if_it_stops_the_renewal(
    lab, host, fault, stops_renewal
):
    add(host, days=(90, 38))
    phrase = fault(lab)
    quick = {"FREENS_RETRY_TIMEOUT": 1}
    quiet, whole, metrics = (
        status(host, *flags, **quick) for flags in (["-q"], [], ["--prometheus"])
    )
    assert quiet.ends(0) == ""
    assert ("only a warning for now" in " ".join(whole.ends(0, phrase).split())) == stops_renewal
    assert '"can_wait": true' in status(host, "--json", **quick).ends(0)
    assert set(re.findall(r'severity="(\w+)"', metrics.ends(0))) == {"notice"}
    add(host, days=(90, 36))
    near = status(host, "-q", **quick)
    if stops_renewal:
        near.ends(1, phrase)
    else:
        assert near.ends(0) == ""


def test_status_fails_until_caa_accounturi_matches_certificates_account(lab, host):
    add(host)
    lab.account.add(ZONE, f'@ CAA 0 issue "letsencrypt.org; accounturi={ACCOUNT_URL}0"')
    lab.publish()
    output = status(host, "-q").ends(
        1, "allows only specific letsencrypt.org accounts", "is not one of them"
    )
    [fix] = [line.split(maxsplit=1)[1] for line in output.splitlines() if " CAA 0 " in line]
    lab.account.add(ZONE, f"@ {fix}")
    lab.publish()
    assert status(host, "-q").ends(0) == ""


def test_check_rejects_name_covered_by_wildcard_only_for_lets_encrypt(host):
    names = [f"www.{ZONE}", f"*.{ZONE}", ZONE, f"a.www.{ZONE}"]
    check = ["freens-acme", "check", "--no-probe", *names]
    host.command(*check).ends(1, f"does not allow www.{ZONE} in this certificate", "1 failure")
    host.command(*check, "--ca", "other.test").ends(0)


def test_status_reports_each_credentials_file_that_has_the_revoked_key(lab, host):
    for name in "ab":
        path = host.write_secret(f"{name}.ini", "dns_freens_api_key = revoked\n")
        add(host, name, options=f"authenticator = dns-freens\ndns_freens_credentials = {path}")
    findings = json.loads(status(host, "--json").ends(1))["findings"]
    fixes = {each["name"]: each["fix"] for each in findings if each["step"] == "key"}
    assert [f"/{name}.ini, line 1" in fixes[name] for name in "ab"] == [True, True]
    assert len(lab.api.requests) == 1


@pytest.mark.parametrize("name", ["cert1.pem", "privkey1.pem"])
def test_status_reports_unreadable_file_as_permission_error(host, name):
    add(host)
    (host.directory / "etc/archive/site" / name).chmod(0)
    run = host.start(*UNPRIVILEGED, BIN / "freens-acme", "status", "--certbot-dir=etc")
    run.ends(1, "Permission denied")
    (host.directory / "etc/archive/site" / name).chmod(0o600)


@pytest.mark.parametrize(
    "ca", ["acme-staging-v02.api.letsencrypt.org", "dv.acme-v02.test-api.pki.goog"]
)
def test_status_warns_about_staging_certificate(host, ca):
    freens_options = f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}\n"
    add(host, options=f"{freens_options}server = https://{ca}/directory")
    status(host, "-q").ends(0, "Browsers do not trust")


@pytest.mark.parametrize(
    ("trouble", "alerts"),
    [
        ("none", []),
        ("outage", []),
        ("open file", ["CertificateNeedsAttention"]),
        ("revoked key", ["CertificateWillNotRenew"]),
        ("site down", ["FreshCertificateIsNotServed"]),
    ],
)
def test_each_quiet_alert_fires_a_prometheus_rule_and_fails_the_systemd_unit(
    lab, host, trouble, alerts
):
    add(host)
    flags = []
    if trouble == "outage":
        api_is_down(lab)
    elif trouble == "open file":
        host.credentials.chmod(0o644)
    elif trouble == "revoked key":
        revoked_key(lab)
    elif trouble == "site down":
        flags = ["--served", "127.0.0.1:1"]
    env = {"FREENS_RETRY_TIMEOUT": 0, "PATH": BIN}
    metrics = status(host, "--prometheus", *flags, **env)
    metrics.wait()
    assert prometheus.firing(metrics.output, host.directory) == alerts

    unit = Path("packaging/systemd/freens-status.service").read_text()
    line = re.search("ExecStart=/bin/sh -c '(.*)'", unit)[1]
    line = line.replace("$$", "$").replace("%%", "%").replace("\\\\", "\\")
    line = line.replace("--quiet", " ".join(["--quiet", "--certbot-dir=etc", *flags]))
    assert bool(host.start("/bin/sh", "-c", line, env=env).ends(len(alerts))) == bool(alerts)


def test_summary_has_one_line_per_certificate_and_groups_a_shared_problem(lab, host):
    for number in range(6):
        add(host, f"n{number}", [f"n{number}.{ZONE}"], (90, 80 - number))
    lines = status(host).ends(0, "6 certificates: 0 failures").splitlines()
    assert [line.partition(" expires on")[0] for line in lines[:7]] == [
        *(f'ok      Certificate "n{n}"' for n in range(6)),
        "",
    ]
    lab.api.key = "another"
    first = time.strftime("%Y-%m-%d", time.gmtime(time.time() + 75 * 86400))
    phrases = [
        f'Certificates "n5", "n4", "n3", "n2", "n1", "n0" (earliest expiry date {first}):',
        "Check that the configured API key",
    ]
    output = status(host, "-q").ends(1, *phrases)
    assert output.count("rejected") == 1
    assert len(output.splitlines()) < 14
    assert output.index("Certificates") < output.index("rejected") < output.index("Check")


def test_certificate_is_overdue_despite_future_ari_retry_time(host):
    path = add(host, days=(90, 17))
    asked = datetime.datetime.now() + datetime.timedelta(hours=5)
    path.write_text(f"{path.read_text()}[acme_renewal_info]\nari_retry_after = {asked.isoformat()}")
    status(host, "-q").ends(1, "overdue")


def test_status_fails_for_overdue_certificate_with_another_authenticator(host):
    add(host, "site-0001")
    add(host, "site", [ZONE], (90, 20), "authenticator = webroot")
    status(host, "-q").ends(
        1,
        "overdue",
        'Certificate "site" (expiry date',
        "you can delete it instead: rm -r etc/renewal/site.conf",
    )


def test_status_warns_when_renewal_window_exceeds_lifetime(host):
    add(host, days=(45, 44), top="renew_before_expiry = 60 days")
    status(host, "-q").ends(0, "renew_before_expiry in etc/renewal/site.conf", "on every run")


def test_acme_v1_account_matches_caa_accounturi_of_acme_v2(lab, host):
    add(host)
    [regr] = host.directory.glob("etc/accounts/*/*/*/regr.json")
    regr.write_text(regr.read_text().replace("v02", "v01").replace("acct", "reg"))
    regr.parents[2].rename(str(regr.parents[2]).replace("v02", "v01"))
    lab.account.add(ZONE, f'@ CAA 0 issue "letsencrypt.org; accounturi={ACCOUNT_URL}"')
    lab.publish()
    assert status(host, "-q").ends(0) == ""


def test_status_runs_when_certbot_cannot_be_imported(host):
    add(host)
    (host.directory / "certbot.py").write_text("raise ImportError")
    run = status(host, "-q", PYTHONPATH=host.directory, PATH=BIN)
    run.ends(1, "certbot fails to start", 'Certificate "site" (expiry date', "1 failure")


def test_summary_total_counts_certificates_that_do_not_use_freens(host):
    for name in ("a", "b"):
        add(host, name, options="authenticator = webroot")
    listed = [f'- Certificate "{name}" is renewed by certbot with the webroot' for name in "ab"]
    status(host).ends(1, *listed, "renewal was not checked", "2 certificates: 1 failure")


def test_status_fails_for_expired_ip_address_certificate(host):
    add(host)
    add(host, "ip", [ipaddress.ip_address("192.0.2.1")], (6, -1), "authenticator = webroot")
    status(host, "-q").ends(1, "has expired", 'Certificate "ip" (expiry date')


@pytest.mark.parametrize("line", ["renew-by-default = true", "force-renewal", "force-renewal=no"])
def test_status_warns_when_cli_ini_forces_renewal_on_every_run(host, line):
    add(host, options="authenticator = webroot")
    add(host, "freens")
    (host.directory / "etc/cli.ini").write_text(f"{line}\n")
    output = " ".join(status(host, "-q").ends(0).split())
    warning = f"The option {line.split()[0]} in {host.directory}/etc/cli.ini makes certbot renew"
    assert output.count(warning) == (0 if line.endswith("=no") else 1)
    assert bool(output) == (warning in output)


@pytest.mark.parametrize("command", ["status --all --certbot-dir=etc", "records", f"check {ZONE}"])
def test_command_exits_without_a_message_when_output_pipe_is_closed(host, command):
    add(host)
    reader, writer = os.pipe()
    os.close(reader)
    assert host.command("freens-acme", *command.split(), stdout=writer).ends(1) == ""
    os.close(writer)
