"""Every alarm can be ended: by the owner's word if it is a certificate's, or else by its remedy.

The tests of the remedies end the certificates' alarms with the commands that are printed.
"""

import json
import shutil

import pytest

from ...lab.certbot_directory import SERVER, add
from ...lab.lego_renew import file, store
from ...lab.stored import age_certbots, follow, from_lets_encrypt, install_certbot, issue_once
from ...lab.world import FREENS, ZONE
from ..common import (
    daily_check,
    digests,
    put_certbots,
    put_elsewhere,
    put_legos,
    schedule_lego,
    write_status_ini,
)
from ..damage import cli_ini, edit, write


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
    by_hook = "authenticator = manual\nmanual_auth_hook = "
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
        "manual_auth_hook in": {"options": f"{by_hook}/none certbot-hook auth"},
        "Cannot tell what": {"top": "renew_before_expiry = soon"},
        "at every run": {"top": "renew_before_expiry = 1 year"},
        "lead outside": {"top": "archive_dir = /none"},
        "is damaged": {"top": "["},
        "Other users can read": {"options": with_key(open_file)},
        "rejected the API key": {"options": with_key(wrong_key)},
        "Cannot read /none.ini": {"options": with_key("/none.ini")},
        "is in no zone": {"names": ["example.net"]},
        "already covers it": {"names": [f"www.{ZONE}", f"*.{ZONE}"]},
        "Put `env` before it": {"options": f"{by_hook}A=b certbot-hook auth"},
        "unclosed quote": {"options": f"{by_hook}certbot-hook it's"},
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


def damaged_certbots(host):
    def copy(source, target):
        return lambda root: shutil.copy(root / source, root / target)

    def in_place_of_link(link):
        return lambda root: (root / link).resolve().replace(root / link)

    faults = {
        "has no line for chain": edit(r"^chain.*", "", "etc/renewal/d0.conf"),
        "holds another certificate": copy("etc/live/d0/cert.pem", "etc/live/d1/cert.pem"),
        "not a certificate and its key": write("etc/live/d2/privkey.pem", "junk"),
        "is a plain file": in_place_of_link("etc/live/d3/cert.pem"),
        "set archive_dir": edit(r"\A", "archive_dir = etc/archive/d0", "etc/renewal/d4.conf"),
        "is not UTF-8": lambda root: (root / "etc/renewal/d5.conf").write_bytes(b"\xff"),
        "no usable authenticator": write("etc/renewal/d6.conf", ""),
        "choose dns-01": edit("dns-01", "http-01", "etc/renewal/d7.conf"),
        "does not hold": edit("= one", "= lost", "etc/renewal/d8.conf"),
    }
    for number, damage in enumerate(faults.values()):
        add(host, f"d{number}", [f"d{number}.{ZONE}"])
        damage(host.directory)
    (host.directory / "etc/live/alias").symlink_to("d0")
    (host.directory / "etc/renewal/alias.conf").write_text("[")
    phrases = {f"d{number}": phrase for number, phrase in enumerate(faults)}
    return phrases | {"alias": "set this one aside"}


def damaged_legos(host):
    names = {label: f"{label}.{ZONE}" for label in ("open", "staple", "reload", "copy", "ready")}
    for name in names.values():
        put_legos(host, name, 80, True)
    schedule_lego(host, names["open"], names["open"], "FREENS_API_KEY=a").chmod(0o644)
    must_staple = f"LEGO_SERVER={SERVER} LEGO_MUST_STAPLE=true"
    schedule_lego(host, names["staple"], names["staple"], must_staple)
    schedule_lego(host, names["ready"], names["ready"], f"LEGO_PATH={host.directory}/ready")
    (host.directory / "ready/lego-renew/ready").mkdir(parents=True)
    records = host.directory / "lego/lego-renew"
    records.mkdir()
    (records / f"{names['reload']}.json").write_text('{"is_reloaded": false}')
    store(host, f"was.{ZONE}", [names["copy"]])
    (records / f"was.{ZONE}.json").write_text(json.dumps({"first": names["copy"]}))
    for label, account in {"keyless": "{}", "account": "{"}.items():
        names[label] = f"{label}.{ZONE}"
        store(host, names[label], [names[label]])
        schedule_lego(host, label, names[label], f"EMAIL={label}")
        folder = host.directory / "lego/accounts/ca.example.net" / label
        folder.mkdir(parents=True)
        (folder / "account.json").write_text(account)
    phrases = {
        "open": "Other users can read",
        "staple": "refuses to issue",
        "reload": "has not worked since",
        "copy": "under an earlier first name",
        "ready": "not been installed completely",
        "keyless": "has lost its key",
        "account": "account.json is damaged",
    }
    return {names[label]: phrase for label, phrase in phrases.items()}


def troubled_zones(lab, host):
    """Give each fault of the DNS a zone, and a certificate that is near its renewal."""
    allowed = '@ CAA 0 issue "letsencrypt.org{}"'.format
    faults = {
        "does not let": ['@ CAA 0 issue "other.test"'],
        "counts as critical": ['@ CAA 128 unknown "tag"'],
        "refuses: a parameter": [allowed("; flaw")],
        "admits only other": [allowed("; accounturi=https://ca.example.net/1")],
        "is a CNAME that leads to": ["www CNAME platform.example.net"],
        "loop": ["www CNAME loop.example.net"],
        "would hide": ["* CNAME lb.example.net"],
        "already holds 10 values": [f"_acme-challenge.www TXT {each}" for each in digests(10)],
        "Look at it in your account": [],
        "a.freens.ru alone": [],
        "which does not exist": [],
        "which is not FreeNS": [],
        "has a DS record": [],
        "do not serve it": [],
        "Issuance will go on without it": [],
        "gave no usable answer": [],
    }
    zones = {phrase: f"z{number}.example.com" for number, phrase in enumerate(faults)}
    for phrase, zone in zones.items():
        lab.account.add_zone(zone, *faults[phrase])
        lab.delegate(zone)
        add(host, zone, [f"www.{zone}"], (90, 35))
    lab.registrar["example.net."] += ['platform CAA 0 issue "other.test"', "loop CNAME loop"]
    lab.account.zones[zones["Look at it in your account"]].active = False
    lab.delegate(zones["a.freens.ru alone"], FREENS[:1])
    lab.delegate(zones["which does not exist"], [*FREENS, "ns1.freens.ru."])
    lab.delegate(zones["which is not FreeNS"], [*FREENS, "ns.example.net."])
    lab.registrar["example.com."] += [f"{zones['has a DS record']}. DS 4242 13 2 {'ab' * 32}"]
    lab.account.zones[zones["do not serve it"]].served = False
    lab.delegate(zones["gave no usable answer"], ["old.example.net."])
    lab.delegate(zones["Issuance will go on without it"], [*FREENS, "old.example.net."])
    lab.old_provider.stop()
    lab.publish()

    # These turn on the certificate's own settings too.
    hiding = host.write_secret("hiding.ini", f"{host.credentials.read_text()}allow_hiding = yes")
    variants = {
        "hides www": ("would hide", f"dns_freens_credentials = {hiding}"),
        "did not answer": ("does not let", "server = https://old.example.net/dir"),
    }
    for number, (phrase, (fault, line)) in enumerate(variants.items()):
        options = f"authenticator = dns-freens\n{line}"
        add(host, f"v{number}", [f"www.{zones[fault]}"], (90, 35), options)
        zones[phrase] = f"v{number}"
    pinned = zones["admits only other"]
    store(host, f"new.{pinned}", [f"new.{pinned}"])
    schedule_lego(host, "new", f"new.{pinned}", f"LEGO_SERVER={SERVER}")
    zones["Restore the account"] = f"new.{pinned}"
    return {zone: phrase for phrase, zone in zones.items()}


def troubled_sites(host, nginx):
    """Serve what is older, overdue or no longer renewed, on this host and at other endpoints."""
    served = {name: put_certbots(host, f"{name}.{ZONE}", 25, True) for name in ("old", "proxy")}
    served["proxy"] = put_elsewhere(host, [f"proxy.{ZONE}"], (90, -1))
    served["copy"] = put_certbots(host, f"copy.{ZONE}", -1, False)
    sites = [("127.0.0.1:443", f"{name}.{ZONE}", *files) for name, files in served.items()]
    endpoints = {"not for 127": (90, 80), "does not trust": (90, 80)}
    endpoints |= {"valid only from": (90, 91), "Renewal is overdue": (90, 10)}
    phrases = {"127.0.0.1": "refused"}
    for number, (phrase, days) in enumerate(endpoints.items(), start=1):
        address = f"127.0.8.{number}"
        phrases[address] = phrase
        sites.append((f"{address}:8443", "_", *put_elsewhere(host, ["elsewhere.test"], days)))
    nginx(*sites)
    write_status_ini(host, "".join(f"served = {address}:8443\n" for address in phrases))
    put_certbots(host, f"old.{ZONE}", 89, True)
    put_legos(host, f"left.{ZONE}", 10, False)
    phrases |= {f"old.{ZONE}": "an older", f"proxy.{ZONE}": "an overdue"}
    return phrases | {f"copy.{ZONE}": "has expired, and has no", f"left.{ZONE}": "no settings file"}


def assert_ignoring_ends(host, phrases, *, has_hint, **env):
    """Check that these names alone have an alarm, each with its phrase, and ignore them."""
    report = daily_check(host, "--json", **env)
    report.wait()
    alarms = {}
    for each in json.loads(report.ends(report.returncode))["findings"]:
        if each["status"] != "ok":
            alarms[each["name"]] = f"{alarms.get(each['name'])} {each['message']} {each['fix']}"
    assert alarms.keys() == phrases.keys()
    assert {name: text for name, text in alarms.items() if phrases[name] not in text} == {}
    assert ("ignore = " in daily_check(host, "-q", **env).ends(report.returncode)) == has_hint
    ini = host.directory / "freens/status.ini"
    served = ini.read_text() if ini.exists() else ""
    write_status_ini(host, f"{served}ignore = {', '.join(filter(None, alarms))}\n")
    assert daily_check(host, "-q", **env).ends(0) == ""


def test_each_alarm_ends_when_its_certificate_is_ignored_and_another_still_renews(lab, host, nginx):
    issue_once(lab, host, from_lets_encrypt)
    age_certbots(host, 25)
    phrases = troubled_certbots(host) | damaged_certbots(host)
    phrases |= troubled_legos(host) | damaged_legos(host)
    phrases |= troubled_zones(lab, host) | troubled_sites(host, nginx)
    assert_ignoring_ends(host, phrases, has_hint=True, FREENS_CREDENTIALS=host.credentials)

    aged = host.certificate.read_bytes()
    renewal = "certbot renew -q --no-random-sleep-on-renew --cert-name=lab"
    host.start("/bin/sh", "-c", renewal, env=install_certbot(host)).ends(0)
    assert host.certificate.read_bytes() != aged


@pytest.mark.parametrize(
    ("lines", "phrases"),
    [
        ("staging = true", {"site": "changes the CA"}),
        ("server = https://ca.example.net/dir", {"site": "or issue the certificate again"}),
        ("force-renewal = true", {"site": "at every run"}),
        ("cert-name = other", {"site": "no certificate but that one"}),
        ("dry-run = true", {"site": "saves no certificate"}),
        ("reuse-key = true\nkey-type = rsa", {"site": "another type"}),
        ("webroot = true", {"site": "in place of FreeNS", None: "nothing is being watched"}),
        ("=", {"etc": "cannot read"}),
    ],
    ids=["staging", "server", "force", "name", "dry run", "key", "plugin", "syntax"],
)
def test_an_alarm_of_cli_ini_ends_when_its_certificate_is_ignored(host, lines, phrases):
    add(host)
    cli_ini(lines)(host.directory)
    assert_ignoring_ends(host, phrases, has_hint=False, HOME=host.directory)


def test_the_alarms_of_a_broken_certbot_account_and_api_end_when_ignored(lab, host):
    add(host, days=(90, 35))
    write("etc/accounts/*/*/*/regr.json", "{")(host.directory)
    host.write_secret("certbot", "#!/bin/sh\nexit 1\n").chmod(0o700)
    lab.api.fail("GET", 400)
    daily_check(host, "-q").ends(1, "regr.json is damaged", "HTTP 400")
    assert_ignoring_ends(host, {"site": "fails to start"}, has_hint=False, PATH=host.directory)


@pytest.mark.parametrize(
    "line", ["serve = a.test", "served = a.test:b", 'ignore = "a", "b"', "ignore", "\0"]
)
def test_an_alarm_of_status_ini_ends_with_its_line(host, line):
    add(host)
    write_status_ini(host, f"{line}\n")
    assert "ignore = " not in daily_check(host, "-q").ends(1, "status.ini")
    write_status_ini(host, "")
    assert daily_check(host, "-q").ends(0) == ""


def test_a_staging_certificate_of_legos_can_be_retired(host):
    add(host)
    conf = schedule_lego(host, "trial", ZONE, "LEGO_SERVER=https://staging.example.net/dir")
    store(host, ZONE, [ZONE])
    file(host, ".json").write_text('{"certUrl": "https://staging.example.net/1"}')
    follow(host, daily_check(host, "-q").ends(0, "no browser trusts"), retiring=True)
    assert (conf.exists(), list(host.directory.glob("lego/certificates/*"))) == (False, [])
    assert daily_check(host, "-q").ends(0) == ""
