"""Every alert of `status` can be cleared.

An alert about a certificate is cleared by ignoring the certificate in status.ini. Any other alert
is cleared by following its advice. test_suggested_fixes.py tests the advice for certificates.
"""

import json
import shutil

import pytest

from ...lab.certbot_directory import SERVER, add
from ...lab.lego_renew import file, store
from ...lab.stored import (
    age_certbot_certificate,
    follow,
    from_lets_encrypt,
    install_certbot,
    issue_once,
)
from ...lab.world import FREENS, ZONE
from ..common import (
    daily_check,
    digests,
    store_certbot_certificate,
    store_lego_certificate,
    store_unknown_certificate,
    write_lego_config,
    write_status_ini,
)
from ..damage import cli_ini, edit, write


@pytest.mark.parametrize("has_hook", [True, False])
def test_suggested_command_clears_failed_reload_alert(host, has_hook):
    add(host)
    marker = host.directory / "reload-failed"
    hook = host.write_secret("hook", f"#!/bin/sh\nrm {marker}\n")
    hook.chmod(0o700)
    marker.write_text(f" nginx\n{hook}\n" if has_hook else "")
    follow(host, daily_check(host, "-q").ends(1, "The last reload of"))
    assert daily_check(host, "-q").ends(0) == ""


def misconfigured_certbot_certificates(host):
    """Store a certbot certificate for each fault. Return the expected text by certificate name."""
    freens_options = f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}\n"
    by_hook = "authenticator = manual\nmanual_auth_hook = "
    open_file = host.write_secret("open.ini", host.credentials.read_text())
    open_file.chmod(0o644)
    wrong_key = host.write_secret("wrong.ini", "dns_freens_api_key = revoked\n")
    with_key = "authenticator = dns-freens\ndns_freens_credentials = {}".format
    faults = {
        "Renewal is overdue": {"days": (90, 10)},
        "has expired": {"days": (90, -1), "options": "authenticator = webroot"},
        "Browsers do not trust": {
            "options": f"{freens_options}server = https://staging.example.net/dir"
        },
        "autorenew option is off": {"options": f"{freens_options}autorenew = False"},
        "refuses to issue": {"options": f"{freens_options}must_staple = True"},
        "must be a whole number": {
            "options": f"{freens_options}dns_freens_propagation_seconds = x"
        },
        "deploy hook /none was not found": {"options": f"{freens_options}renew_hook = /none"},
        "is not installed": {"options": f"{freens_options}installer = gone"},
        "cannot load the plugin": {"options": "authenticator = dns-gone"},
        "--manual and no --manual-auth-hook": {"options": "authenticator = manual"},
        "manual_auth_hook in": {"options": f"{by_hook}/none certbot-hook auth"},
        "Cannot interpret the value": {"top": "renew_before_expiry = soon"},
        "on every run": {"top": "renew_before_expiry = 1 year"},
        "do not point into": {"top": "archive_dir = /none"},
        "has a syntax error": {"top": "["},
        "Other users can read": {"options": with_key(open_file)},
        "rejected the API key": {"options": with_key(wrong_key)},
        "Cannot read /none.ini": {"options": with_key("/none.ini")},
        "is not in any zone": {"names": ["example.net"]},
        "already covers it": {"names": [f"www.{ZONE}", f"*.{ZONE}"]},
        "Put `env` before the assignment": {"options": f"{by_hook}A=b certbot-hook auth"},
        "unclosed quote": {"options": f"{by_hook}certbot-hook it's"},
    }
    for number, fault in enumerate(faults.values()):
        add(host, f"c{number}", **{"names": [f"c{number}.{ZONE}"]} | fault)
    return {f"c{number}": phrase for number, phrase in enumerate(faults)}


def misconfigured_lego_certificates(host):
    faults = {
        "Cannot run /none": "LEGO=/none",
        "Set EXEC_PATH": "EXEC_PATH=/none",
        "does not support the flag": "LEGO_FLAGS=--no-such-flag",
        "/none in RELOAD_HOOK was not found": "RELOAD_HOOK=/none",
        "default renewal window": "LEGO_FLAGS=--days=90",
        "key type differs": "LEGO_KEY_TYPE=rsa2048",
        "will not replace the production certificate": "LEGO_SERVER=https://staging.example.net/dir",
        "that could reveal the private key": "LEGO_PEM=true",
    }
    for number, line in enumerate(faults.values()):
        store_lego_certificate(host, f"l{number}.{ZONE}", 80, False)
        write_lego_config(host, number, f"l{number}.{ZONE}", line)
    file(host, ".json", f"l6.{ZONE}").write_text('{"certUrl": "https://ca.example.net/1"}')
    file(host, ".pem", f"l7.{ZONE}").touch()
    write_lego_config(host, "0-copy", f"l0.{ZONE}")
    write_lego_config(host, "slip", ZONE, "EMAIL=")
    others = {"lego-0-copy.conf": "lego-renew skips", "lego-slip.conf": "does not set EMAIL"}
    return {f"l{number}.{ZONE}": phrase for number, phrase in enumerate(faults)} | others


def damaged_certbot_certificates(host):
    def copy(source, target):
        return lambda root: shutil.copy(root / source, root / target)

    def in_place_of_link(link):
        return lambda root: (root / link).resolve().replace(root / link)

    faults = {
        "has no `chain = PATH` line": edit(r"^chain.*", "", "etc/renewal/d0.conf"),
        "fullchain.pem does not match the certificate in": copy(
            "etc/live/d0/cert.pem", "etc/live/d1/cert.pem"
        ),
        "Cannot load the certificate": write("etc/live/d2/privkey.pem", "junk"),
        "is a regular file": in_place_of_link("etc/live/d3/cert.pem"),
        "Set archive_dir": edit(r"\A", "archive_dir = etc/archive/d0", "etc/renewal/d4.conf"),
        "is not UTF-8": lambda root: (root / "etc/renewal/d5.conf").write_bytes(b"\xff"),
        "has no authenticator option": write("etc/renewal/d6.conf", ""),
        "other than dns-01": edit("dns-01", "http-01", "etc/renewal/d7.conf"),
        "ACME account is missing": edit("= one", "= lost", "etc/renewal/d8.conf"),
    }
    for number, damage in enumerate(faults.values()):
        add(host, f"d{number}", [f"d{number}.{ZONE}"])
        damage(host.directory)
    (host.directory / "etc/live/alias").symlink_to("d0")
    (host.directory / "etc/renewal/alias.conf").write_text("[")
    phrases = {f"d{number}": phrase for number, phrase in enumerate(faults)}
    return phrases | {"alias": "disable alias.conf with"}


def damaged_lego_certificates(host):
    names = {label: f"{label}.{ZONE}" for label in ("open", "staple", "reload", "copy", "ready")}
    for label, name in names.items():
        if label != "ready":  # That certificate has a LEGO_PATH of its own.
            store_lego_certificate(host, name, 80, True)
    write_lego_config(host, names["open"], names["open"], "FREENS_API_KEY=a").chmod(0o644)
    must_staple = f"LEGO_SERVER={SERVER} LEGO_MUST_STAPLE=true"
    write_lego_config(host, names["staple"], names["staple"], must_staple)
    write_lego_config(host, names["ready"], names["ready"], f"LEGO_PATH={host.directory}/ready")
    (host.directory / "ready/lego-renew/ready").mkdir(parents=True)
    records = host.directory / "lego/lego-renew"
    records.mkdir()
    (records / f"{names['reload']}.json").write_text('{"is_reloaded": false}')
    store(host, f"was.{ZONE}", [names["copy"]])
    (records / f"was.{ZONE}.json").write_text(json.dumps({"first": names["copy"]}))
    for label, account in {"keyless": "{}", "account": "{"}.items():
        names[label] = f"{label}.{ZONE}"
        store(host, names[label], [names[label]])
        write_lego_config(host, label, names[label], f"EMAIL={label}")
        directory = host.directory / "lego/accounts/ca.example.net" / label
        directory.mkdir(parents=True)
        (directory / "account.json").write_text(account)
    phrases = {
        "open": "Other users can read",
        "staple": "refuses to issue",
        "reload": "has not succeeded since",
        "copy": ".crt and its private key) is out of date",
        "ready": "has not finished installing",
        "keyless": "/keyless is missing",
        "account": "account.json is damaged",
    }
    return {names[label]: phrase for label, phrase in phrases.items()}


def certificates_with_dns_faults(lab, host):
    """Create a zone for each DNS fault, with a certificate that is almost due for renewal."""
    allowed = '@ CAA 0 issue "letsencrypt.org{}"'.format
    faults = {
        "does not let": ['@ CAA 0 issue "other.test"'],
        "marks it as critical": ['@ CAA 128 unknown "tag"'],
        "refuses: one of its parameters": [allowed("; flaw")],
        "allows only specific": [allowed("; accounturi=https://ca.example.net/1")],
        "is a CNAME that points to": ["www CNAME platform.example.net"],
        "loop": ["www CNAME loop.example.net"],
        "would stop www": ["* CNAME lb.example.net"],
        "already has 10 TXT records": [f"_acme-challenge.www TXT {each}" for each in digests(10)],
        "Check the zone in your FreeNS account": [],
        "only one name server, a.freens.ru": [],
        "ns1.freens.ru, does not exist": [],
        "which is not FreeNS": [],
        "DNSSEC is broken": [],
        "do not serve that zone": [],
        "Issuance will continue without": [],
        "gave no usable answer": [],
    }
    zones = {phrase: f"z{number}.example.com" for number, phrase in enumerate(faults)}
    for phrase, zone in zones.items():
        lab.account.add_zone(zone, *faults[phrase])
        lab.delegate(zone)
        add(host, zone, [f"www.{zone}"], (90, 35))
    lab.registrar["example.net."] += ['platform CAA 0 issue "other.test"', "loop CNAME loop"]
    lab.account.zones[zones["Check the zone in your FreeNS account"]].active = False
    lab.delegate(zones["only one name server, a.freens.ru"], FREENS[:1])
    lab.delegate(zones["ns1.freens.ru, does not exist"], [*FREENS, "ns1.freens.ru."])
    lab.delegate(zones["which is not FreeNS"], [*FREENS, "ns.example.net."])
    lab.registrar["example.com."] += [f"{zones['DNSSEC is broken']}. DS 4242 13 2 {'ab' * 32}"]
    lab.account.zones[zones["do not serve that zone"]].served = False
    lab.delegate(zones["gave no usable answer"], ["old.example.net."])
    lab.delegate(zones["Issuance will continue without"], [*FREENS, "old.example.net."])
    lab.old_provider.stop()
    lab.publish()

    # These findings also depend on the certificate's own settings.
    conflict = host.write_secret("hiding.ini", f"{host.credentials.read_text()}allow_hiding = yes")
    variants = {
        "will stop www": ("would stop www", f"dns_freens_credentials = {conflict}"),
        "did not answer": ("does not let", "server = https://old.example.net/dir"),
    }
    for number, (phrase, (fault, line)) in enumerate(variants.items()):
        options = f"authenticator = dns-freens\n{line}"
        add(host, f"v{number}", [f"www.{zones[fault]}"], (90, 35), options)
        zones[phrase] = f"v{number}"
    pinned = zones["allows only specific"]
    store(host, f"new.{pinned}", [f"new.{pinned}"])
    write_lego_config(host, "new", f"new.{pinned}", f"LEGO_SERVER={SERVER}")
    zones["Restore an allowed ACME account"] = f"new.{pinned}"
    return {zone: phrase for phrase, zone in zones.items()}


def badly_served_certificates(host, nginx):
    """Serve outdated, overdue and unmanaged certificates, on local ports and on other endpoints."""
    served = {
        name: store_certbot_certificate(host, f"{name}.{ZONE}", 25, True)
        for name in ("old", "proxy")
    }
    served["proxy"] = store_unknown_certificate(host, [f"proxy.{ZONE}"], (90, -1))
    served["unmanaged"] = store_certbot_certificate(host, f"unmanaged.{ZONE}", -1, False)
    sites = [("127.0.0.1:443", f"{name}.{ZONE}", *files) for name, files in served.items()]
    endpoints = {"not valid for 127": (90, 80), "does not trust": (90, 80)}
    endpoints |= {"not valid yet": (90, 91), "Renewal is overdue": (90, 10)}
    phrases = {"127.0.0.1": "refused"}
    for number, (phrase, days) in enumerate(endpoints.items(), start=1):
        address = f"127.0.8.{number}"
        phrases[address] = phrase
        sites.append(
            (f"{address}:8443", "_", *store_unknown_certificate(host, ["elsewhere.test"], days))
        )
    nginx(*sites)
    write_status_ini(host, "".join(f"served = {address}:8443\n" for address in phrases))
    store_certbot_certificate(host, f"old.{ZONE}", 89, True)
    store_lego_certificate(host, f"left.{ZONE}", 10, False)
    phrases |= {f"old.{ZONE}": "an older", f"proxy.{ZONE}": "certificate was not renewed in time"}
    return phrases | {
        f"unmanaged.{ZONE}": "has expired. certbot will not renew",
        f"left.{ZONE}": "does not belong to any of the lego config files that were checked",
    }


def assert_ignoring_clears_alerts(host, phrases, *, has_hint, **env):
    """Check that exactly the expected certificates have alerts, and that ignoring them clears all.

    `phrases` maps each certificate's name to text that its alerts must contain. `has_hint` says
    whether `status` must suggest an `ignore` line. Notices count as alerts here, although
    `status -q` does not print them.
    """
    report = daily_check(host, "--json", **env)
    report.wait()
    alerts = {}
    for each in json.loads(report.ends(report.returncode))["findings"]:
        if each["status"] != "ok":
            alerts[each["name"]] = f"{alerts.get(each['name'])} {each['message']} {each['fix']}"
    assert alerts.keys() == phrases.keys()
    assert {name: text for name, text in alerts.items() if phrases[name] not in text} == {}
    assert "do not serve" not in alerts.get("z8.example.com", "")  # That zone is only inactive.
    assert ("ignore = " in daily_check(host, "-q", **env).ends(report.returncode)) == has_hint
    ini = host.directory / "freens/status.ini"
    served = ini.read_text() if ini.exists() else ""
    write_status_ini(host, f"{served}ignore = {', '.join(filter(None, alerts))}\n")
    assert daily_check(host, "-q", **env).ends(0) == ""


def test_ignoring_certificates_clears_all_alerts_and_healthy_certificate_renews(lab, host, nginx):
    issue_once(lab, host, from_lets_encrypt)
    age_certbot_certificate(host, 25)
    phrases = misconfigured_certbot_certificates(host) | damaged_certbot_certificates(host)
    phrases |= misconfigured_lego_certificates(host) | damaged_lego_certificates(host)
    phrases |= certificates_with_dns_faults(lab, host) | badly_served_certificates(host, nginx)
    assert_ignoring_clears_alerts(host, phrases, has_hint=True, FREENS_CREDENTIALS=host.credentials)

    aged = host.certificate.read_bytes()
    renewal = "certbot renew -q --no-random-sleep-on-renew --cert-name=lab"
    host.start("/bin/sh", "-c", renewal, env=install_certbot(host)).ends(0)
    assert host.certificate.read_bytes() != aged


@pytest.mark.parametrize(
    ("lines", "phrases"),
    [
        ("staging = true", {"site": "changes the CA"}),
        ("server = https://ca.example.net/dir", {"site": "request it with --server"}),
        ("force-renewal = true", {"site": "on every run"}),
        ("cert-name = other", {"site": "only the certificate with that name"}),
        ("dry-run = true", {"site": "stops certbot from saving"}),
        ("reuse-key = true\nkey-type = rsa", {"site": "a different key type"}),
        ("webroot = true", {"site": "instead of FreeNS", None: "nothing to monitor"}),
        ("=", {"etc": "cannot read"}),
    ],
    ids=["staging", "server", "force", "name", "dry run", "key", "plugin", "syntax"],
)
def test_ignoring_certificate_clears_cli_ini_alert(host, lines, phrases):
    add(host)
    cli_ini(lines)(host.directory)
    assert_ignoring_clears_alerts(host, phrases, has_hint=False, HOME=host.directory)


def test_ignoring_certificate_clears_certbot_account_and_api_alerts(lab, host):
    add(host, days=(90, 35))
    write("etc/accounts/*/*/*/regr.json", "{")(host.directory)
    host.write_secret("certbot", "#!/bin/sh\nexit 1\n").chmod(0o700)
    lab.api.fail("GET", 400)
    daily_check(host, "-q").ends(1, "regr.json is damaged", "HTTP 400")
    assert_ignoring_clears_alerts(
        host, {"site": "fails to start"}, has_hint=False, PATH=host.directory
    )


@pytest.mark.parametrize(
    "line", ["serve = a.test", "served = a.test:b", 'ignore = "a", "b"', "ignore", "\0"]
)
def test_removing_invalid_line_clears_status_ini_alert(host, line):
    add(host)
    write_status_ini(host, f"{line}\n")
    assert "ignore = " not in daily_check(host, "-q").ends(1, "status.ini")
    write_status_ini(host, "")
    assert daily_check(host, "-q").ends(0) == ""


def test_suggested_commands_delete_lego_staging_certificate(host):
    add(host)
    conf = write_lego_config(host, "trial", ZONE, "LEGO_SERVER=https://staging.example.net/dir")
    store(host, ZONE, [ZONE])
    file(host, ".json").write_text('{"certUrl": "https://staging.example.net/1"}')
    output = daily_check(host, "-q").ends(0, "Browsers do not trust", f"ignore = {conf}")
    follow(host, output, deleting=True)
    assert (conf.exists(), list(host.directory.glob("lego/certificates/*"))) == (False, [])
    assert daily_check(host, "-q").ends(0) == ""
