"""Whether a certificate raises an alert depends on its age, its renewal setup and its use."""

import itertools
import json
import shutil

import pytest

from ...lab import network
from ...lab.certbot_directory import add
from ...lab.host import BIN
from ...lab.lego_renew import store
from ...lab.stored import (
    commands_in,
    follow,
)
from ...lab.world import ZONE
from ..common import (
    UNPRIVILEGED,
    daily_check,
    status,
    store_certbot_certificate,
    store_lego_certificate,
    store_unknown_certificate,
    write_lego_config,
    write_status_ini,
)

DAYS_LEFT = {"fresh": 60, "overdue": 10, "expired": -1}
# The keys are (is managed, is served, is replaced), and the values are the expected statuses for
# the ages in DAYS_LEFT. "Replaced" means that another port serves a fresh certificate for the name.
EXPECTED_STATUSES = {
    (True, True, True): ("ok", "failure", "failure"),
    (True, True, False): ("ok", "failure", "failure"),
    (True, False, True): ("ok", "failure", "failure"),
    (True, False, False): ("ok", "failure", "failure"),
    (False, True, True): ("ok", "failure", "failure"),
    (False, True, False): ("ok", "failure", "failure"),
    (False, False, True): ("ok", "ok", "ok"),
    (False, False, False): ("ok", "warning", "ok"),
}


def statuses_by_name(run):
    run.wait()
    report = json.loads(run.ends(run.returncode))
    found = {each["name"]: each["status"] for each in report["certificates"]}
    return found | dict.fromkeys(report["unchecked"], "ok")


@pytest.mark.parametrize("store_certificate", [store_certbot_certificate, store_lego_certificate])
def test_alert_depends_on_age_and_on_being_managed_served_or_replaced(
    lab, host, nginx, store_certificate
):
    sites = [(f"127.0.0.1:{port}", "_", lab.certificate, lab.certificate) for port in (443, 993)]
    expected = {}
    for (row, results), age in itertools.product(EXPECTED_STATUSES.items(), DAYS_LEFT):
        is_managed, is_served, is_replaced = row
        name = f"managed-{is_managed:d}-served-{is_served:d}-replaced-{is_replaced:d}-{age}.{ZONE}"
        expected[name] = dict(zip(DAYS_LEFT, results))[age]
        files = store_certificate(host, name, DAYS_LEFT[age], is_managed)
        if is_served:
            sites.append(("127.0.0.1:993", name, *files))
        if is_replaced:
            sites.append(("127.0.0.1:443", name, *store_unknown_certificate(host, [name])))
    nginx(*sites)
    assert statuses_by_name(daily_check(host, "--json")) == expected

    # `status` suggests deleting only the certificate that is not served, and that clears its
    # warning.
    output = daily_check(host, "-q").ends(1)
    [delete_command] = commands_in(output)[True]
    assert "managed-0-served-0-replaced-0-overdue" in delete_command
    follow(host, output, deleting=True)
    assert "warning" not in statuses_by_name(daily_check(host, "--json")).values()


@pytest.mark.parametrize("store_certificate", [store_certbot_certificate, store_lego_certificate])
def test_alert_depends_on_the_certificate_that_is_served_for_each_name(
    lab, host, nginx, store_certificate
):
    # The default site has an overdue certificate for other names.
    sites = [("127.0.0.1:443", "_", lab.certificate, lab.certificate)]

    def case(label, days_left, is_managed, served, days=(90, 80), names=()):
        name = f"{label}.{ZONE}"
        store_certificate(host, name, days_left, is_managed, [name, *names])
        sites.append(
            ("127.0.0.1:443", name, *store_unknown_certificate(host, served or [name], days))
        )
        return name

    expected = {
        case("proxy", 85, True, None, (90, 60)): "ok",
        case("yearly", 85, True, None, (398, 40)): "ok",
        case("late-proxy", 85, True, None, (90, 10)): "failure",
        case("expired", -5, False, None, (90, -1)): "failure",
        case("a.under", 10, False, [f"*.under.{ZONE}"]): "ok",
        case("wild", 10, False, [f"wild.{ZONE}", f"*.w.{ZONE}"], names=[f"*.w.{ZONE}"]): "ok",
        case("half", 10, False, None, names=[f"mail.{ZONE}"]): "warning",
    }
    nginx(*sites)
    assert statuses_by_name(daily_check(host, "--json")) == expected


def test_status_does_not_suggest_deleting_a_served_certificate(host, nginx):
    add(host)
    add(host, "webroot", [f"www.{ZONE}"], (90, 10), "authenticator = webroot")
    assert commands_in(status(host, "-q").ends(1))[True] != []
    live = host.directory / "etc/live/webroot"
    nginx(("127.0.0.1:443", "_", live / "fullchain.pem", live / "privkey.pem"))
    assert commands_in(status(host, "-q").ends(1))[True] == []


def test_overdue_backup_raises_no_alert_while_renewed_certificate_is_served(host, nginx):
    add(host, days=(90, 20))
    shutil.copytree(host.directory / "etc/live/site", host.directory / "etc/live/site.bak", True)
    add(host)
    write_lego_config(host, "site", ZONE)
    store(host, ZONE, [ZONE])
    store(host, f"{ZONE}.old", [ZONE], (90, 20))
    output = daily_check(host, "-q").ends(0, "site.bak is overdue", f"{ZONE}.old.crt is overdue")
    assert "archive/site " not in f"{commands_in(output)[True]} "
    live = host.directory / "etc/live/site"
    nginx(("127.0.0.1:443", "_", live / "fullchain.pem", live / "privkey.pem"))
    assert daily_check(host, "-q").ends(0) == ""


@pytest.mark.parametrize("mode", [0o000, 0o444, 0o111])
def test_status_does_not_suggest_deleting_an_archive_that_an_unreadable_copy_uses(host, mode):
    add(host)
    add(host, "old", days=(90, 10)).unlink()
    live = host.directory / "etc/live"
    shutil.copytree(live / "old", live / "private", symlinks=True)
    (live / "private").chmod(mode)
    flags = ["-q", "--certbot-dir=etc", "--credentials", host.credentials]
    run = host.start(*UNPRIVILEGED, BIN / "freens-acme", "status", *flags)
    assert "archive/old" not in " ".join(commands_in(run.ends(0, "live/old is overdue"))[True])


def test_status_checks_endpoints_listed_in_status_ini(lab, host, nginx):
    lab.registrar["example.net."] += [f"site A {network.SPARE}"]
    lab.publish()
    nginx((f"{network.SPARE}:443", "_", *store_unknown_certificate(host, ["site.example.net"])))
    trust = {"SSL_CERT_FILE": host.directory / "proxy-0/authority.pem"}
    daily_check(host, "-q").ends(1, "nothing to monitor", "`served = HOST`")
    write_status_ini(host, "served = site.example.net\n")
    daily_check(host, **trust).ends(
        0, "ok The certificate at site.example.net:443", "0 failures, 0 warnings"
    )

    write_status_ini(host, "served = site.example.net, site.example.net:1\n")
    add(host)
    daily_check(host, **trust).ends(
        1, 'Certificate served at "site.example.net:1":', "3 certificates"
    )
    assert daily_check(host, "-q", "--certbot-dir=etc").ends(0) == ""


def test_ignored_certificate_is_not_shown_as_ok_and_has_no_metrics(lab, host):
    add(host, "site")
    add(host, "old site", days=(90, -1))
    write_status_ini(host, "ignore = site, old site, typo\n")
    assert daily_check(host, "-q").ends(0) == ""
    output = daily_check(host).ends(
        0,
        '- Certificate "site" is on the ignore list',
        '- Certificate "old site" is on the ignore list',
        '"typo" matches no certificate',
    )
    assert "ok " not in output
    assert 'certificate="' not in daily_check(host, "--prometheus").ends(0)
    report = json.loads(daily_check(host, "--json").ends(0))
    assert (report["certificates"], report["ignored"]) == ([], ["old site", "site"])
    assert lab.api.requests == []


def test_status_reports_invalid_status_ini_lines_and_still_checks_certificates(host):
    add(host, "late", days=(90, 10))
    add(host, "old", days=(90, 10))
    write_status_ini(host, "# mine\nserve = hunter2\nhunter2\nignore = old\n")
    phrases = [
        "line 2: unknown setting name",
        "line 3: this is not",
        'Certificate "late" (expiry date',
    ]
    assert "hunter2" not in daily_check(host, "-q").ends(1, *phrases)


def test_status_evaluates_each_config_file_once_even_if_it_fails(host):
    for name, last in {"a": "true", "b": "true", "c": "false"}.items():
        write_lego_config(
            host, name, f"{name}.{ZONE}", f"echo >>{host.directory}/ran-{name}\n{last}"
        )
        store(host, f"{name}.{ZONE}", [f"{name}.{ZONE}"])
    daily_check(host, "-q").ends(
        1,
        "The shell cannot read",
        'Certificate configured in "lego-c.conf":',
        "1 failure, 0",
    )
    assert [path.read_text() for path in host.directory.glob("ran-*")] == ["\n"] * 3
