"""`lego-renew` issues when something has changed or renewal is due, and at no other time."""

import json
import os
import shutil
import signal

import pytest
import requests
from cryptography import x509

from ..lab import pki, releases
from ..lab.daemons import Pebble, wait_until
from ..lab.host import BIN, LEGO
from ..lab.world import ZONE
from .test_lego_renew import configure, reloads, renew, status
from .test_stored_files import STORED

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


def wrapper(host, server=Pebble.DIRECTORY):
    text = f'#!/bin/sh\nca={server}\nexec {LEGO} --server {server} "$@"\n'
    path = host.write_secret("wrapper", text)
    path.chmod(0o700)
    return path


@pytest.mark.parametrize("server", [Pebble.DIRECTORY, "$ca"])
def test_a_wrapper_that_names_the_ca_as_the_first_release_needed(host, issues, server):
    path = wrapper(host)
    path.write_text(path.read_text().replace(f"--server {Pebble.DIRECTORY}", f"--server {server}"))
    conf = configure(host, ZONE, f"unset LEGO_SERVER\nEXEC_PATH={BIN}/lego-freens", lego=path)
    host.start(STORED / "lego-renew", conf, env={"PATH": "/usr/bin:/bin"}).ends(0)
    assert [issues(), issues(), issues("--force"), issues()] == [False, False, True, False]
    assert status(host, "-q").ends(0) == ""
    configure(host, ZONE)  # the same CA, with no wrapper
    assert (issues(), reloads(host)) == (False, 2)


def test_a_folder_of_the_second_release_is_taken_over_and_a_lost_note_costs_nothing(host, issues):
    conf = configure(host, ZONE)
    host.command(
        "lego-renew", conf, env=releases.environment(releases.SECOND, host.directory)
    ).ends(0)
    assert [issues(), issues("--force")] == [False, True]
    shutil.rmtree(host.directory / "lego/lego-renew")
    assert (issues(), reloads(host)) == (False, 2)


@pytest.mark.parametrize("note", ["kept", "lost"])
@pytest.mark.parametrize("change", [f"LEGO_SERVER={STAGING}", "EMAIL=other@example.com"])
def test_there_and_back_to_another_ca_or_account(host, issues, staging, change, note):
    for step, extra in enumerate(["", change, ""]):
        configure(host, ZONE, extra)
        if note == "lost":
            shutil.rmtree(host.directory / "lego/lego-renew", ignore_errors=True)
        # Only the note can tell two accounts of one CA apart.
        is_untold = note == "lost" and "EMAIL" in change and step == 2
        assert [issues(), issues()] == [not is_untold, False]
    assert [issues("--force"), issues("--force")] == [True, True]


def test_a_wrapper_that_moves_to_another_ca(host, issues, staging):
    configure(host, ZONE, "unset LEGO_SERVER", lego=wrapper(host))
    assert issues()
    wrapper(host, STAGING)
    status(host, "-q").ends(0, "from another CA")
    assert [issues(), issues()] == [True, False]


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
    renew(host).ends(1, "RELOAD_HOOK failed with status 1")
    first = host.lego_certificate.read_bytes()
    renew(host).ends(1, "RELOAD_HOOK failed")
    status(host, "-q").ends(1, "has not worked since")
    (host.directory / "is mended").touch()
    assert [issues(), issues(), host.lego_certificate.read_bytes()] == [False, False, first]
    assert (host.directory / "a log").read_text() == f"{ZONE}  {host.lego_certificate}\n"
    assert status(host, "-q").ends(0) == ""


def test_a_run_that_is_killed_just_after_issuance_still_owes_its_reload(host, issues):
    script = f'#!/bin/sh\n{LEGO} "$@"\ncase $* in *--domains*) touch done; sleep 99 ;; esac\n'
    slow = host.write_secret("slow", script)
    slow.chmod(0o700)
    configure(host, ZONE, "PATH=/usr/bin:/bin", lego=slow)
    run = renew(host)
    wait_until((host.directory / "done").exists, "lego to finish", 90)
    os.killpg(run.pid, signal.SIGKILL)
    run.wait()
    configure(host, ZONE)
    assert (issues(), reloads(host)) == (False, 1)


@pytest.mark.parametrize(
    ("days", "flags", "is_due"),
    [
        *[((1, 0.99), "", False), ((1, 0.52), "", False), ((1, 0.48), "", True)],
        *[((90, 40), "--days 45", True), ((90, 25), "--days=20", False)],
    ],
)
def test_when_it_is_due(host, issues, days, flags, is_due):
    configure(host, ZONE, f'LEGO_FLAGS="{flags}"')
    assert issues()
    pki.write_certificates(host.directory, [ZONE], *days)[1].rename(host.lego_certificate)
    assert issues() == is_due


def test_a_ca_that_is_out_of_reach_is_told_of_only_when_renewal_is_due(lab, host, issues):
    configure(host, ZONE)
    assert issues()
    lab.registrar["example.net."].remove(f"ca A {lab.ca.address}")
    lab.publish()
    assert not issues()
    renew(host, "--force").ends(1, "ca.example.net")


def test_lego_5_is_quiet_when_idle_and_names_no_predecessor_after_a_change(host, issues):
    """No build of lego 5 is to be had, so this sees only the command line that it would get."""
    configure(host, ZONE)
    assert issues()
    [key] = host.directory.glob("lego/accounts/*/*/keys/*.key")
    key.rename(key.parents[1] / key.name)  # as `lego migrate` does
    script = '#!/bin/sh\n[ "$2" = --help ] && exec echo --deploy-hook\necho "$*" >>asked\nexit 1\n'
    host.write_secret("lego5", script).chmod(0o700)
    asked = host.directory / "asked"
    idle = "--force-cert-domains"
    forced = "--force-cert-domains --renew-force"
    without_ari = "--force-cert-domains --renew-force --ari-disable"
    for extra, flags, code, endings in [
        ("", [], 0, [idle]),
        ("", ["--force"], 1, [forced, without_ari]),
        ("EMAIL=other@example.com", [], 1, [without_ari]),
    ]:
        configure(host, ZONE, extra, lego="./lego5")
        asked.write_text("")
        assert renew(host, *flags).ends(code) == ""
        lines = asked.read_text().splitlines()
        assert [line.partition("--no-random-sleep ")[2] for line in lines] == endings


@pytest.mark.skipif(not Pebble.NEWER, reason="Pebble 2.4 has no ARI")
def test_a_ca_that_refuses_the_predecessor_does_not_stop_the_renewal(host, issues):
    configure(host, ZONE, "EMAIL=other@example.com")
    assert issues()
    [path] = host.directory.glob("lego/lego-renew/*.json")
    serial = json.loads(path.read_text())["serial"]
    others = {file: file.read_bytes() for file in host.directory.glob("lego/certificates/*")}
    configure(host, ZONE)
    assert issues()
    # Another account's certificate, which the note takes for this one's.
    for file, content in others.items():
        file.write_bytes(content)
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
    assert [issues(), issues(), reloads(host)] == [True, False, reloaded + 1]
