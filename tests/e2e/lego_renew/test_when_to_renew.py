"""`lego-renew` issues when something has changed or renewal is due, and at no other time."""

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
    by_hand,
    configure,
    file,
    reloads,
    renew,
    status,
    wrapper,
)
from ...lab.world import ZONE

pytestmark = pytest.mark.on_each_lego

STAGING = "https://staging.example.net/dir"


@pytest.fixture
def issues(lab, host):
    def run(*flags):
        """Whether a quiet run brings a new certificate."""
        paths = list(host.directory.glob(f"lego/certificates/{ZONE}.crt"))
        before = [path.read_bytes() for path in paths]
        lab.time_passes()
        assert renew(host, *flags).ends(0) == ""
        return [(host.directory / f"lego/certificates/{ZONE}.crt").read_bytes()] != before

    return run


@pytest.fixture
def staging(lab, tmp_path):
    """A second CA."""
    lab.registrar["example.net."] += ["staging A 127.0.3.9"]
    lab.publish()
    ca = Pebble(tmp_path / "staging", lab.certificate, "127.0.3.9")
    ca.restart()
    yield
    ca.stop()


def is_lost_on_pebble(path):
    """Pebble 2.10 lets no order replace a certificate whose serial needs a sign byte in DER."""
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
def test_a_staging_certificate_replaces_a_real_one_only_by_force(lab, host, issues, staging, way):
    configure(host, ZONE)
    assert issues()
    if way == "setting":
        configure(host, ZONE, f"LEGO_SERVER={STAGING}")
        status(host, "-q").ends(1, "would replace the production certificate")
    else:
        configure(host, ZONE, "unset LEGO_SERVER", lego=wrapper(host, STAGING))
        age(host, 90, 20)
    real = host.lego_certificate.read_bytes()
    lab.time_passes()
    renew(host).ends(1, "lego.conf: A staging certificate", "--force")
    assert (host.lego_certificate.read_bytes(), reloads(host)) == (real, 1)
    assert [issues("--force"), issues()] == [True, False]
    shutil.rmtree(host.directory / "lego/lego-renew")
    configure(host, ZONE)
    assert [issues(), issues()] == [True, False]


@pytest.mark.slow
def test_a_folder_made_by_hand_keeps_its_key_type_its_formats_and_its_names(lab, host, issues):
    by_hand(host, "-d", f"www.{ZONE}", "-k", "rsa2048", "--pem", "--pfx", "--pfx.pass=hush")
    configure(host, ZONE)
    renew(host).ends(1, f"would no longer cover www.{ZONE}", "--force")
    configure(host, f"{ZONE} www.{ZONE}", "LEGO_FLAGS='--pfx --pfx.pass=hush'")
    assert [issues(), issues("--force")] == [False, True]
    path = host.lego_certificate
    in_pfx = pkcs12.load_key_and_certificates(path.with_suffix(".pfx").read_bytes(), b"hush")[1]
    assert key_in(path) == key_in(path.with_suffix(".pem")) == in_pfx.public_key()
    assert key_in(path).key_size == 2048
    configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.pass=hush'")  # now that we have issued it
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


@pytest.mark.parametrize("note", ["kept", "lost"])
@pytest.mark.slow
def test_the_old_paths_stay_fresh_when_another_name_is_put_first(lab, host, issues, note):
    configure(host, ZONE)
    assert issues()
    if note == "lost":
        shutil.rmtree(host.directory / "lego/lego-renew")
    configure(host, f"www.{ZONE} {ZONE}")
    assert [issues(), issues(), issues("--force")] == [True, False, True]
    for extension in ("crt", "key"):
        files = host.directory.glob(f"lego/certificates/*{ZONE}.{extension}")
        old, new = (path.read_bytes() for path in files)
        assert old == new
    # A first name is for the file that has it first, but only --force takes a name from its files.
    backup = configure(host, ZONE).rename(host.directory / "lego-two.conf")
    configure(host, f"www.{ZONE} {ZONE}")
    host.start(BIN / "lego-renew", backup).ends(1, f"would no longer cover www.{ZONE}")
    assert not issues("--force")
    lab.time_passes()
    host.start(BIN / "lego-renew", "--force", backup).ends(0)
    assert pki.names_in(file(host, ".crt")) == {ZONE}
    assert not issues()


def test_a_window_as_long_as_the_certificate_is_warned_of_and_not_used(host, issues):
    configure(host, ZONE)
    assert issues()
    configure(host, ZONE, 'LEGO_FLAGS="--days 45"')
    age(host, 45, 44)
    renew(host).ends(0, "warning: --days", "default renewal window")
    status(host, "-q").ends(0, "default renewal window")
    assert reloads(host) == 1


def test_capitals_in_domains_work_and_the_files_keep_both_spellings(host, issues):
    configure(host, ZONE)
    assert issues()
    for path in list(host.directory.glob("lego/certificates/*")):  # as lego 4.9 named them
        path.rename(path.with_name(path.name.replace("dev.ex", "Dev.Ex")))
    shutil.rmtree(host.directory / "lego/lego-renew")
    spelled = host.directory / "lego/certificates/Dev.Example.com.crt"
    first = spelled.read_bytes()
    configure(host, "Dev.Example.com")
    assert status(host, "-q").ends(0) == renew(host).ends(0) == ""
    assert spelled.read_bytes() == first
    assert issues("--force")
    assert first != spelled.read_bytes() == spelled.with_name(f"{ZONE}.crt").read_bytes()


def test_the_hook_runs_as_a_shell_would_and_is_tried_until_it_works(host, issues):
    hook = """test -e 'is mended' && echo "$LEGO_CERT_DOMAIN  $LEGO_HOOK_CERT_PATH" >>"a log\""""
    configure(host, ZONE, "RELOAD_HOOK='" + hook.replace("'", "'\\''") + "'")
    renew(host).ends(1, "RELOAD_HOOK failed with exit status 1")
    first = host.lego_certificate.read_bytes()
    renew(host).ends(1, "RELOAD_HOOK failed")
    status(host, "-q").ends(1, "has not succeeded since")
    (host.directory / "is mended").touch()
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
def test_when_it_is_due(host, issues, days, flags, is_due):
    configure(host, ZONE, f'LEGO_FLAGS="{flags}"')
    assert issues()
    age(host, *days)
    assert issues() == is_due
    assert status(host, "-q").ends(0) == ""


def test_a_ca_that_is_out_of_reach_is_told_of_only_when_renewal_is_due(lab, host, issues):
    configure(host, ZONE)
    assert issues()
    lab.registrar["example.net."].remove(f"ca A {lab.ca.address}")
    lab.publish()
    assert not issues()
    renew(host, "--force").ends(1, "ca.example.net")


def test_lego_5_is_quiet_when_idle_and_names_no_predecessor_after_a_change(host, issues):
    """This sees only the command line, for where there is no lego 5."""
    configure(host, ZONE)
    assert issues()
    key = account_key(host)
    key.rename(str(key).replace("/keys/", "/"))  # as `lego migrate` does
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
def test_a_ca_that_refuses_the_predecessor_does_not_stop_the_renewal(host, issues):
    configure(host, ZONE, "EMAIL=other@example.com")
    assert issues()
    [path] = host.directory.glob("lego/lego-renew/*.json")
    serial = json.loads(path.read_text())["serial"]
    others = {each: each.read_bytes() for each in host.directory.glob("lego/certificates/*")}
    configure(host, ZONE)
    assert issues()
    # Another account's certificate, which the note takes for this one's.
    for each, content in others.items():
        each.write_bytes(content)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"serial": serial}))
    assert [issues(), issues("--force"), issues()] == [False, True, False]


def test_a_renewal_that_fails_at_its_challenge_is_not_tried_twice(lab, host, issues):
    configure(host, f"{ZONE} www.{ZONE}")
    assert issues()
    lab.api.fail("POST", 400, times=1)
    lab.time_passes()
    renew(host, "--force").ends(1, "HTTP 400")
    assert reloads(host) == 1


@pytest.mark.skipif(not Pebble.NEWER, reason="Pebble 2.4 has no ARI")
def test_the_ca_can_ask_for_an_early_renewal_and_its_failure_is_told(lab, host, issues):
    configure(host, f"{ZONE} www.{ZONE}")
    assert [issues(), issues()] == [True, False]
    while is_lost_on_pebble(host.lego_certificate):
        assert issues("--force")
    reloaded = reloads(host)
    window = {"start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z"}
    pem = host.lego_certificate.read_text()
    body = {"Certificate": pem, "ARIResponse": json.dumps({"suggestedWindow": window})}
    requests.post("https://ca.example.net:15000/set-renewal-info/", json=body).raise_for_status()
    lab.api.fail("POST", 400, times=1)
    lab.time_passes()
    renew(host).ends(1, "HTTP 400")
    # Now lego gets the CA's directory and its advice, and is refused at the order.
    key = account_key(host)
    good = key.read_bytes()
    key.write_bytes(host.lego_certificate.with_suffix(".key").read_bytes())
    renew(host).ends(1, "urn:ietf:params:acme:error", "lego failed")
    key.write_bytes(good)
    assert [issues(), issues(), reloads(host)] == [True, False, reloaded + 1]
