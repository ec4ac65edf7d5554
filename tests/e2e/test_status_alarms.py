"""Which certificates raise an alarm, and that every alarm can be ended."""

import itertools
import json
import shutil

import pytest

from ..lab import network, pki
from ..lab.certbot_folder import add
from ..lab.lego_renew import file, store
from ..lab.stored import (
    age_certbots,
    commands_in,
    follow,
    from_lets_encrypt,
    install_certbot,
    issue_once,
)
from ..lab.world import ZONE
from .common import daily_check, schedule_lego, status, write_status_ini

DAYS_LEFT = {"fresh": 60, "overdue": 10, "expired": -1}
# By claimed, served and replaced. "Replaced" is a fresh certificate for its name on another port.
VERDICTS = {
    (True, True, True): ("ok", "failure", "failure"),
    (True, True, False): ("ok", "failure", "failure"),
    (True, False, True): ("ok", "failure", "failure"),
    (True, False, False): ("ok", "failure", "failure"),
    (False, True, True): ("ok", "failure", "failure"),
    (False, True, False): ("ok", "failure", "failure"),
    (False, False, True): ("ok", "ok", "ok"),
    (False, False, False): ("ok", "warning", "ok"),
}


def put_certbots(host, name, left, is_claimed, names=None):
    renewal_file = add(host, name, names or [name], (90, left))
    if not is_claimed:
        renewal_file.unlink()
    return [host.directory / f"etc/live/{name}/{kind}.pem" for kind in ("fullchain", "privkey")]


def put_legos(host, name, left, is_claimed, names=None):
    if is_claimed:
        schedule_lego(host, name, name)
    return store(host, name, names or [name], (90, left))


def put_elsewhere(host, names, days=(90, 80)):
    """Make a certificate that `status` knows nothing of, as a proxy has."""
    folder = host.directory / f"proxy-{len(list(host.directory.glob('proxy-*')))}"
    folder.mkdir()
    return [pki.write_certificates(folder, names, *days)[1]] * 2


def verdicts(run):
    run.wait()
    report = json.loads(run.ends(run.returncode))
    found = {each["name"]: each["status"] for each in report["certificates"]}
    return found | dict.fromkeys(report["unchecked"], "ok")


@pytest.mark.parametrize("put", [put_certbots, put_legos])
def test_claimed_served_and_replaced_by_age(lab, host, nginx, put):
    sites = [(f"127.0.0.1:{port}", "_", lab.certificate, lab.certificate) for port in (443, 993)]
    expected = {}
    for (row, results), age in itertools.product(VERDICTS.items(), DAYS_LEFT):
        is_claimed, is_served, is_replaced = row
        name = f"claimed-{is_claimed:d}-served-{is_served:d}-replaced-{is_replaced:d}-{age}.{ZONE}"
        expected[name] = dict(zip(DAYS_LEFT, results))[age]
        files = put(host, name, DAYS_LEFT[age], is_claimed)
        if is_served:
            sites.append(("127.0.0.1:993", name, *files))
        if is_replaced:
            sites.append(("127.0.0.1:443", name, *put_elsewhere(host, [name])))
    nginx(*sites)
    assert verdicts(daily_check(host, "--json")) == expected

    # What is served is not offered for deletion, and the other warning ends with its command.
    output = daily_check(host, "-q").ends(1)
    [retiring] = commands_in(output)[True]
    assert "claimed-0-served-0-replaced-0-overdue" in retiring
    follow(host, output, retiring=True)
    assert "warning" not in verdicts(daily_check(host, "--json")).values()


@pytest.mark.parametrize("put", [put_certbots, put_legos])
def test_what_is_served_for_a_name_decides(lab, host, nginx, put):
    sites = [("127.0.0.1:443", "_", lab.certificate, lab.certificate)]  # overdue, for other names

    def case(label, left, is_claimed, served, days=(90, 80), names=()):
        name = f"{label}.{ZONE}"
        put(host, name, left, is_claimed, [name, *names])
        sites.append(("127.0.0.1:443", name, *put_elsewhere(host, served or [name], days)))
        return name

    expected = {
        case("proxy", 85, True, None, (90, 60)): "ok",
        case("yearly", 85, True, None, (398, 40)): "ok",
        case("late-proxy", 85, True, None, (90, 10)): "failure",
        case("lapsed", -5, False, None, (90, -1)): "failure",
        case("a.under", 10, False, [f"*.under.{ZONE}"]): "ok",
        case("wild", 10, False, [f"wild.{ZONE}", f"*.w.{ZONE}"], names=[f"*.w.{ZONE}"]): "ok",
        case("half", 10, False, None, names=[f"mail.{ZONE}"]): "warning",
    }
    nginx(*sites)
    assert verdicts(daily_check(host, "--json")) == expected


def test_a_certificate_that_is_served_is_not_offered_for_deletion(host, nginx):
    add(host)
    add(host, "webroot", [f"www.{ZONE}"], (90, 10), "authenticator = webroot")
    assert commands_in(status(host, "-q").ends(1))[True] != []
    live = host.directory / "etc/live/webroot"
    nginx(("127.0.0.1:443", "_", live / "fullchain.pem", live / "privkey.pem"))
    assert commands_in(status(host, "-q").ends(1))[True] == []


def test_a_backup_is_silent_while_the_renewed_one_is_served(host, nginx):
    add(host, days=(90, 20))
    shutil.copytree(host.directory / "etc/live/site", host.directory / "etc/live/site.bak", True)
    add(host)
    schedule_lego(host, "site", ZONE)
    store(host, ZONE, [ZONE])
    store(host, f"{ZONE}.old", [ZONE], (90, 20))
    output = daily_check(host, "-q").ends(0, "site.bak is overdue", f"{ZONE}.old.crt is overdue")
    assert "archive/site " not in f"{commands_in(output)[True]} "
    live = host.directory / "etc/live/site"
    nginx(("127.0.0.1:443", "_", live / "fullchain.pem", live / "privkey.pem"))
    assert daily_check(host, "-q").ends(0) == ""


def test_status_ini_adds_endpoints_and_they_are_something_to_watch(lab, host, nginx):
    lab.registrar["example.net."] += [f"site A {network.SPARE}"]
    lab.publish()
    nginx((f"{network.SPARE}:443", "_", *put_elsewhere(host, ["site.example.net"])))
    trust = {"SSL_CERT_FILE": host.directory / "proxy-0/authority.pem"}
    daily_check(host, "-q").ends(1, "nothing is being watched", "`served = HOST`")
    write_status_ini(host, "served = site.example.net\n")
    daily_check(host, **trust).ends(0, "ok site.example.net:443", "0 failures, 0 warnings")

    write_status_ini(host, "served = site.example.net, site.example.net:1\n")
    add(host)
    daily_check(host, **trust).ends(1, "affects site.example.net:1.", "3 certificates")
    assert daily_check(host, "-q", "--certbot-dir=etc").ends(0) == ""


def test_an_ignored_certificate_is_never_ok_and_has_no_gauge(lab, host):
    add(host, "site")
    add(host, "old site", days=(90, -1))
    write_status_ini(host, "ignore = site, old site, typo\n")
    assert daily_check(host, "-q").ends(0) == ""
    output = daily_check(host).ends(0, "- site: ignored", "- old site: ignored", "listed as typo")
    assert "ok " not in output
    assert 'certificate="' not in daily_check(host, "--prometheus").ends(0)
    report = json.loads(daily_check(host, "--json").ends(0))
    assert (report["certificates"], report["ignored"]) == ([], ["old site", "site"])
    assert lab.api.requests == []


def test_a_mistake_in_status_ini_is_named_and_the_certificates_are_still_judged(host):
    add(host, "late", days=(90, 10))
    add(host, "old", days=(90, 10))
    write_status_ini(host, "# mine\nserve = hunter2\nhunter2\nignore = old\n")
    phrases = ["line 2: unknown setting name", "line 3: this is not", "affects late."]
    assert "hunter2" not in daily_check(host, "-q").ends(1, *phrases)


@pytest.mark.parametrize("has_hook", [True, False])
def test_a_failed_reload_ends_with_its_command(host, has_hook):
    add(host)
    marker = host.directory / "reload-failed"
    hook = host.write_secret("hook", f"#!/bin/sh\nrm {marker}\n")
    hook.chmod(0o700)
    marker.write_text(f" nginx\n{hook}\n" if has_hook else "")
    follow(host, daily_check(host, "-q").ends(1, "The last reload of"))
    assert daily_check(host, "-q").ends(0) == ""


def troubled_certbots(host):
    """Store a certificate for each fault, and return the phrase of each by its name."""
    ours = f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}\n"
    hook = "authenticator = manual\nmanual_auth_hook = /none certbot-hook auth"
    open_file = host.write_secret("open.ini", host.credentials.read_text())
    open_file.chmod(0o644)
    wrong_key = host.write_secret("wrong.ini", "dns_freens_api_key = revoked\n")
    with_key = "authenticator = dns-freens\ndns_freens_credentials = {}".format
    faults = {
        "Renewal is overdue": {"days": (90, 10)},
        "has expired": {"days": (90, -1), "options": "authenticator = webroot"},
        "no browser trusts": {"options": f"{ours}server = https://staging.example.net/dir"},
        "autorenew is off": {"options": f"{ours}autorenew = False"},
        "refuses to issue": {"options": f"{ours}must_staple = True"},
        "must be a whole number": {"options": f"{ours}dns_freens_propagation_seconds = x"},
        "deploy hook runs": {"options": f"{ours}renew_hook = /none"},
        "is not installed": {"options": f"{ours}installer = gone"},
        "cannot load the plugin": {"options": "authenticator = dns-gone"},
        "--manual and no hook": {"options": "authenticator = manual"},
        "manual_auth_hook in": {"options": hook},
        "Cannot tell what": {"top": "renew_before_expiry = soon"},
        "at every run": {"top": "renew_before_expiry = 1 year"},
        "lead outside": {"top": "archive_dir = /none"},
        "is damaged": {"top": "["},
        "Other users can read": {"options": with_key(open_file)},
        "rejected the API key": {"options": with_key(wrong_key)},
        "Cannot read /none.ini": {"options": with_key("/none.ini")},
        "is in no zone": {"names": ["example.net"]},
        "already covers it": {"names": [f"www.{ZONE}", f"*.{ZONE}"]},
        "does not let": {"names": [f"caa.{ZONE}"]},
    }
    for number, fault in enumerate(faults.values()):
        add(host, f"c{number}", **{"names": [f"c{number}.{ZONE}"]} | fault)
    return {f"c{number}": phrase for number, phrase in enumerate(faults)}


def troubled_legos(host):
    faults = {
        "Cannot use /none": "LEGO=/none",
        "Correct EXEC_PATH": "EXEC_PATH=/none",
        "does not know": "LEGO_FLAGS=--no-such-flag",
        "RELOAD_HOOK runs": "RELOAD_HOOK=/none",
        "usual window": "LEGO_FLAGS=--days=90",
        "key type differs": "LEGO_KEY_TYPE=rsa2048",
        "would replace a real one": "LEGO_SERVER=https://staging.example.net/dir",
        "has no private key": "LEGO_PEM=true",
    }
    for number, line in enumerate(faults.values()):
        put_legos(host, f"l{number}.{ZONE}", 80, False)
        schedule_lego(host, number, f"l{number}.{ZONE}", line)
    file(host, ".json", f"l6.{ZONE}").write_text('{"certUrl": "https://ca.example.net/1"}')
    file(host, ".pem", f"l7.{ZONE}").touch()
    schedule_lego(host, "0-copy", f"l0.{ZONE}")
    schedule_lego(host, "slip", ZONE, "EMAIL=")
    others = {"lego-0-copy.conf": "is skipped", "lego-slip.conf": "does not set EMAIL"}
    return {f"l{number}.{ZONE}": phrase for number, phrase in enumerate(faults)} | others


def test_each_alarm_ends_when_its_certificate_is_ignored_and_another_still_renews(lab, host, nginx):
    """The tests of the remedies end the same alarms with the commands that are printed."""
    issue_once(lab, host, from_lets_encrypt)
    age_certbots(host, 25)
    lab.account.add(ZONE, 'caa CAA 0 issue "other.test"')
    lab.publish()
    phrases = troubled_certbots(host) | troubled_legos(host)
    served = {name: put_certbots(host, f"{name}.{ZONE}", 25, True) for name in ("old", "proxy")}
    served["proxy"] = put_elsewhere(host, [f"proxy.{ZONE}"], (90, -1))
    served["copy"] = put_certbots(host, f"copy.{ZONE}", -1, False)
    nginx(*(("127.0.0.1:443", f"{name}.{ZONE}", *files) for name, files in served.items()))
    put_certbots(host, f"old.{ZONE}", 89, True)
    put_legos(host, f"left.{ZONE}", 10, False)
    write_status_ini(host, "served = 127.0.0.1:1\n")
    phrases |= {f"old.{ZONE}": "an older", f"proxy.{ZONE}": "an overdue", "127.0.0.1": "refused"}
    phrases |= {f"copy.{ZONE}": "has expired, and has no", f"left.{ZONE}": "no settings file"}

    alarms = {}
    for each in json.loads(daily_check(host, "--json").ends(1))["findings"]:
        if each["status"] != "ok":
            alarms[each["name"]] = f"{alarms.get(each['name'])} {each['message']} {each['fix']}"
    assert {name: phrases.get(name, "?") in text for name, text in alarms.items()} == dict.fromkeys(
        phrases, True
    )
    daily_check(host, "-q").ends(1, "add `ignore = NAME` to")
    write_status_ini(host, f"served = 127.0.0.1:1\nignore = {', '.join(alarms)}\n")
    assert daily_check(host, "-q").ends(0) == ""

    aged = host.certificate.read_bytes()
    renewal = "certbot renew -q --no-random-sleep-on-renew --cert-name=lab"
    host.start("/bin/sh", "-c", renewal, env=install_certbot(host)).ends(0)
    assert host.certificate.read_bytes() != aged


def test_a_staging_certificate_of_legos_can_be_retired(host):
    add(host)
    conf = schedule_lego(host, "trial", ZONE, "LEGO_SERVER=https://staging.example.net/dir")
    store(host, ZONE, [ZONE])
    file(host, ".json").write_text('{"certUrl": "https://staging.example.net/1"}')
    follow(host, daily_check(host, "-q").ends(0, "no browser trusts"), retiring=True)
    assert (conf.exists(), list(host.directory.glob("lego/certificates/*"))) == (False, [])
    assert daily_check(host, "-q").ends(0) == ""


def test_each_settings_file_is_run_once_even_if_it_fails(host):
    for name, last in {"a": "true", "b": "true", "c": "false"}.items():
        schedule_lego(host, name, f"{name}.{ZONE}", f"echo >>{host.directory}/ran-{name}\n{last}")
        store(host, f"{name}.{ZONE}", [f"{name}.{ZONE}"])
    daily_check(host, "-q").ends(1, "The shell cannot read", "affects lego-c.conf.", "1 failure, 0")
    assert [path.read_text() for path in host.directory.glob("ran-*")] == ["\n"] * 3
