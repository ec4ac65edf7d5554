"""`lego-renew` orders a certificate only when a setting has changed or renewal is due."""

import json
import re
import shutil

import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives.serialization import pkcs12

from ...lab import pki
from ...lab.daemons import Pebble
from ...lab.host import BIN
from ...lab.lego_renew import (
    account_key,
    age,
    configure,
    file,
    reloads,
    renew,
    run_lego_manually,
    status,
    store,
    wrapper,
)
from ...lab.world import ZONE

pytestmark = pytest.mark.on_each_lego

STAGING = "https://staging.example.net/dir"


@pytest.fixture
def issues(lab, host):
    def run(*flags):
        """Run `lego-renew`, assert that it prints nothing, and return True if it renewed."""
        paths = list(host.directory.glob(f"lego/certificates/{ZONE}.crt"))
        before = [path.read_bytes() for path in paths]
        lab.time_passes()
        assert renew(host, *flags).ends(0) == ""
        return [(host.directory / f"lego/certificates/{ZONE}.crt").read_bytes()] != before

    return run


@pytest.fixture
def staging(lab, tmp_path):
    """Run a second CA, whose URL looks like that of a staging server."""
    lab.registrar["example.net."] += ["staging A 127.0.3.9"]
    lab.publish()
    ca = Pebble(tmp_path / "staging", lab.certificate, "127.0.3.9")
    ca.restart()
    yield
    ca.stop()


def pebble_cannot_replace(path):
    """Return True if Pebble 2.10 would refuse an order that replaces this certificate.

    That happens if the certificate's serial number needs a leading zero byte in DER.
    """
    return x509.load_pem_x509_certificate(path.read_bytes()).serial_number.bit_length() % 8 == 0


def key_in(path):
    return x509.load_pem_x509_certificate(path.read_bytes()).public_key()


@pytest.mark.slow
def test_reissues_after_switching_account_and_back(host, issues):
    for extra in ["", "EMAIL=other@example.com", ""]:
        configure(host, ZONE, extra)
        assert [issues(), issues()] == [True, False]


@pytest.mark.parametrize("way", ["setting", "wrapper"])
@pytest.mark.slow
def test_staging_certificate_replaces_production_certificate_only_with_force(
    lab, host, issues, staging, way
):
    configure(host, ZONE)
    assert issues()
    if way == "setting":
        configure(host, ZONE, f"LEGO_SERVER={STAGING}")
        status(host, "-q").ends(1, "will not replace the production certificate")
    else:
        configure(host, ZONE, "unset LEGO_SERVER", lego=wrapper(host, STAGING))
        age(host, 90, 20)
    real = host.lego_certificate.read_bytes()
    lab.time_passes()
    renew(host).ends(
        1,
        "lego.conf: lego-renew will not replace the production certificate",
        f"for {ZONE} with a staging certificate",
        "--force",
    )
    assert (host.lego_certificate.read_bytes(), reloads(host)) == (real, 1)
    assert [issues("--force"), issues()] == [True, False]
    shutil.rmtree(host.directory / "lego/lego-renew")
    configure(host, ZONE)
    assert [issues(), issues()] == [True, False]


@pytest.mark.slow
def test_taken_over_certificate_keeps_its_key_type_formats_and_domains(lab, host, issues):
    run_lego_manually(
        host, "-d", f"www.{ZONE}", "-k", "rsa2048", "--pem", "--pfx", "--pfx.pass=hush"
    )
    configure(host, ZONE)
    renew(host).ends(1, f"would no longer cover www.{ZONE}", "--force")
    configure(host, f"{ZONE} www.{ZONE}", "LEGO_FLAGS='--pfx --pfx.pass=hush'")
    assert [issues(), issues("--force")] == [False, True]
    path = host.lego_certificate
    in_pfx = pkcs12.load_key_and_certificates(path.with_suffix(".pfx").read_bytes(), b"hush")[1]
    assert key_in(path) == key_in(path.with_suffix(".pem")) == in_pfx.public_key()
    assert key_in(path).key_size == 2048
    # lego-renew has now issued the certificate itself, so a domain can be removed without --force.
    configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.pass=hush'")
    assert issues()


@pytest.mark.slow
def test_a_change_of_flags_takes_effect_at_the_next_run(host, issues):
    configure(host, ZONE)
    assert issues()
    path = host.lego_certificate
    for flags, is_delivered in {
        "--key-type ec384": lambda: key_in(path).key_size == 384,
        "--pem": lambda: key_in(path.with_suffix(".pem")).key_size == 384,
        "--no-bundle": lambda: path.with_suffix(".pem").read_text().count("BEGIN CERT") == 1,
    }.items():
        configure(host, ZONE, f'LEGO_FLAGS="{flags}"')
        assert [issues(), is_delivered(), issues()] == [True, True, False]


@pytest.mark.parametrize("record", ["kept", "lost"])
@pytest.mark.slow
def test_files_of_earlier_main_domain_are_renewed_too(lab, host, issues, record):
    configure(host, ZONE)
    assert issues()
    if record == "lost":
        shutil.rmtree(host.directory / "lego/lego-renew")
    configure(host, f"www.{ZONE} {ZONE}")
    assert [issues(), issues(), issues("--force")] == [True, False, True]
    for extension in ("crt", "key"):
        files = host.directory.glob(f"lego/certificates/*{ZONE}.{extension}")
        old, new = (path.read_bytes() for path in files)
        assert old == new
    # A new config file gets the files of its main domain, but needs --force to remove a domain from
    # them.
    backup = configure(host, ZONE).rename(host.directory / "lego-two.conf")
    configure(host, f"www.{ZONE} {ZONE}")
    host.start(BIN / "lego-renew", backup).ends(1, f"would no longer cover www.{ZONE}")
    assert not issues("--force")
    lab.time_passes()
    host.start(BIN / "lego-renew", "--force", backup).ends(0)
    assert pki.names_in(file(host, ".crt")) == {ZONE}
    assert not issues()


def test_days_flag_as_long_as_lifetime_is_ignored_with_warning(host, issues):
    configure(host, ZONE)
    assert issues()
    configure(host, ZONE, 'LEGO_FLAGS="--days 45"')
    age(host, 45, 44)
    renew(host).ends(0, "warning: The flag --days", "default renewal window")
    status(host, "-q").ends(0, "default renewal window")
    assert reloads(host) == 1


def test_domain_with_capital_letters_is_renewed_under_both_file_names(host, issues):
    configure(host, ZONE)
    assert issues()
    # lego 4.9 keeps the capital letters in its file names.
    for path in list(host.directory.glob("lego/certificates/*")):
        path.rename(path.with_name(path.name.replace("dev.ex", "Dev.Ex")))
    shutil.rmtree(host.directory / "lego/lego-renew")
    spelled = host.directory / "lego/certificates/Dev.Example.com.crt"
    first = spelled.read_bytes()
    configure(host, "Dev.Example.com")
    assert status(host, "-q").ends(0) == renew(host).ends(0) == ""
    assert spelled.read_bytes() == first
    assert issues("--force")
    assert first != spelled.read_bytes() == spelled.with_name(f"{ZONE}.crt").read_bytes()


@pytest.mark.smoke
def test_hook_runs_in_shell_and_is_retried_until_it_succeeds(host, issues):
    hook = """test -e 'is fixed' && echo "$LEGO_CERT_DOMAIN  $LEGO_HOOK_CERT_PATH" >>"a log\""""
    configure(host, ZONE, "RELOAD_HOOK='" + hook.replace("'", "'\\''") + "'")
    renew(host).ends(1, "RELOAD_HOOK failed with exit status 1")
    first = host.lego_certificate.read_bytes()
    renew(host).ends(1, "RELOAD_HOOK failed")
    status(host, "-q").ends(1, "has not succeeded since")
    (host.directory / "is fixed").touch()
    assert [issues(), issues(), host.lego_certificate.read_bytes()] == [False, False, first]
    assert (host.directory / "a log").read_text() == f"{ZONE}  {host.lego_certificate}\n"
    assert status(host, "-q").ends(0) == ""


@pytest.mark.parametrize(
    ("days", "flags", "is_due"),
    [
        *[((1, 0.52), "", False), ((1, 0.48), "", True)],
        *[((90, 40), "--days 45", True), ((90, 25), "--days=20", False)],
        *[((90, 40), "--renew-days 45", True), ((90, 20), "--renew-days 10", False)],
    ],
)
def test_certificate_is_renewed_only_inside_renewal_window(host, issues, days, flags, is_due):
    configure(host, ZONE, f'LEGO_FLAGS="{flags}"')
    assert issues()
    age(host, *days)
    assert issues() == is_due
    assert status(host, "-q").ends(0) == ""


def test_unreachable_ca_is_reported_only_when_renewal_is_due(lab, host, issues):
    configure(host, ZONE)
    assert issues()
    lab.registrar["example.net."].remove(f"ca A {lab.ca.address}")
    lab.publish()
    assert not issues()
    renew(host, "--force").ends(1, "ca.example.net")


def test_lego_5_ari_check_is_silent_and_ari_is_disabled_after_account_change(host, issues):
    """A fake lego 5 records its command line, so this test also runs where lego 5 is missing."""
    configure(host, ZONE)
    assert issues()
    key = account_key(host)
    key.rename(str(key).replace("/keys/", "/"))  # `lego migrate` moves the key like this.
    script = '#!/bin/sh\n[ "$2" = --help ] && exec echo --deploy-hook\necho "$*" >>asked\nexit 1\n'
    host.write_secret("lego5", script).chmod(0o700)
    asked = host.directory / "asked"
    idle = "--renew-days=0"
    forced = "--force-cert-domains --renew-force"
    without_ari = "--force-cert-domains --renew-force --ari-disable"
    for extra, flags, code, endings in [
        ("", [], 0, [idle]),
        ("", ["--force"], 1, [forced, without_ari]),
        ("EMAIL=other@example.com", [], 1, [without_ari]),
    ]:
        configure(host, ZONE, extra, lego="./lego5")
        asked.write_text("")
        assert bool(renew(host, *flags).ends(code)) == bool(code)
        lines = asked.read_text().splitlines()
        assert [re.search("-sleep (.*) --key-type", line)[1] for line in lines] == endings


@pytest.mark.skipif(not Pebble.NEWER, reason="Pebble 2.4 has no ARI")
def test_renewal_succeeds_when_ca_rejects_ari_replaces_field(host, issues):
    configure(host, ZONE, "EMAIL=other@example.com")
    assert issues()
    [path] = host.directory.glob("lego/lego-renew/*.json")
    serial = json.loads(path.read_text())["serial"]
    others = {each: each.read_bytes() for each in host.directory.glob("lego/certificates/*")}
    configure(host, ZONE)
    assert issues()
    # Restore the other account's certificate, and make the record say that this account issued it.
    for each, content in others.items():
        each.write_bytes(content)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"serial": serial}))
    assert [issues(), issues("--force"), issues()] == [False, True, False]


def test_renewal_that_fails_at_challenge_is_not_retried_in_same_run(lab, host, issues):
    configure(host, f"{ZONE} www.{ZONE}")
    assert issues()
    lab.api.fail("POST", 400, times=1)
    lab.time_passes()
    renew(host, "--force").ends(1, "HTTP 400")
    assert reloads(host) == 1


@pytest.mark.skipif(not Pebble.NEWER, reason="Pebble 2.4 has no ARI")
def test_early_renewal_requested_by_ca_is_made_and_its_failure_is_reported(lab, host, issues):
    configure(host, f"{ZONE} www.{ZONE}")
    assert [issues(), issues()] == [True, False]
    while pebble_cannot_replace(host.lego_certificate):
        assert issues("--force")
    reloaded = reloads(host)
    window = {"start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z"}
    pem = host.lego_certificate.read_text()
    body = {"Certificate": pem, "ARIResponse": json.dumps({"suggestedWindow": window})}
    requests.post("https://ca.example.net:15000/set-renewal-info/", json=body).raise_for_status()
    lab.api.fail("POST", 400, times=1)
    lab.time_passes()
    renew(host).ends(1, "HTTP 400")
    # With the wrong account key, lego can read the CA's renewal advice, but its order is refused.
    key = account_key(host)
    good = key.read_bytes()
    key.write_bytes(host.lego_certificate.with_suffix(".key").read_bytes())
    renew(host).ends(1, "urn:ietf:params:acme:error", "lego failed")
    key.write_bytes(good)
    assert [issues(), issues(), reloads(host)] == [True, False, reloaded + 1]


def test_refusal_to_drop_many_domains_explains_the_force_command(host):
    store(host, ZONE, [ZONE, *(f"customer{number}.{ZONE}" for number in range(99))])
    configure(host, ZONE)
    renew(host).ends(1, "Or, to renew with fewer domains, run: lego-renew --force lego.conf")
