"""Tests of the config file and the command line of `lego-renew`, with the real lego."""

import fcntl
import json
import re
from pathlib import Path

import pytest
from cryptography import x509

from ...lab import network, pki
from ...lab.api import KEY
from ...lab.daemons import Pebble, wait_until
from ...lab.host import BIN, LEGO, is_lego_5, lego_has_flag
from ...lab.lego_renew import configure, reloads, renew, renew_default_configs, status
from ...lab.world import IDN_ZONE, ZONE


@pytest.mark.on_each_lego
@pytest.mark.slow
def test_changed_domains_and_revocation_each_cause_new_certificate(lab, host):
    configure(host, f"*.{ZONE}")
    status(host, "-q").ends(1, "missing files, run: lego-renew lego.conf")
    assert renew(host).ends(0) == renew(host).ends(0) == status(host, "-q").ends(0) == ""
    assert reloads(host) == 1

    configure(host, f"*.{ZONE} www.{ZONE}")
    status(host, "-q").ends(0, "differ from DOMAINS")
    lab.time_passes()
    assert renew(host).ends(0) == ""
    assert pki.names_in(host.lego_certificate) == {f"*.{ZONE}", f"www.{ZONE}"}

    configure(host, f"*.{ZONE}")
    flags = ["--server", Pebble.DIRECTORY, "--email", "lab@example.com", "--path", "lego"]
    if is_lego_5():
        host.start(LEGO, "certificates", "revoke", *flags, "--cert.name", f"*.{ZONE}").ends(0)
    else:
        host.start(LEGO, *flags, "-d", f"*.{ZONE}", "revoke").ends(0)
    lab.time_passes()
    assert renew(host).ends(0) == ""
    assert pki.names_in(host.lego_certificate) == {f"*.{ZONE}"}
    assert reloads(host) == 3


@pytest.mark.on_each_lego
@pytest.mark.smoke
def test_lego_flags_are_passed_to_lego_in_any_order(lab, host):
    configure(host, ZONE, 'LEGO_FLAGS="--reuse-key --key-type rsa2048 --no-bundle"')
    renew(host).ends(0)
    pem = host.lego_certificate.read_bytes()
    assert x509.load_pem_x509_certificate(pem).public_key().key_size == 2048
    assert pem.count(b"BEGIN CERTIFICATE") == 1
    key = host.lego_certificate.with_suffix(".key").read_bytes()
    lab.time_passes()
    assert renew(host, "--force").ends(0) == ""
    assert (host.lego_certificate.with_suffix(".key").read_bytes(), reloads(host)) == (key, 2)


@pytest.mark.slow
def test_renewal_pauses_only_between_challenges_that_use_same_dns_name(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME _acme-challenge.{ZONE}."]
    lab.publish()
    configure(host, f"example.com a.{ZONE} b.{ZONE} *.{ZONE}")
    host.credentials.chmod(0o644)  # The warning about this makes lego-renew show lego's output.
    output = renew(host).ends(0)
    assert len(pki.names_in(host.lego_certificate)) == 4
    assert output.count("An earlier challenge for this certificate used the same DNS name") == 1
    assert re.search("sequence: wait.*[ =]0s", output)


@pytest.mark.slow
@pytest.mark.on_each_lego
def test_certificate_is_issued_despite_unreachable_name_server_and_chain_of_two_cnames(lab, host):
    lab.registrar["example.com."] += ["_acme-challenge CNAME hop.example.net."]
    lab.registrar["example.net."] += [f"hop CNAME main.{ZONE}."]
    lab.publish()
    lab.network.drop(f"ip daddr {network.SERVER_B}")
    configure(host, "example.com")
    renew(host).ends(0, "Could not check the records on the name server b.freens.ru")
    assert pki.names_in(host.lego_certificate) == {"example.com"}


def test_warning_is_shown_when_challenge_stops_host_from_resolving(lab, host):
    lab.account.add(ZONE, f"* CNAME www.{ZONE}")
    configure(host, f"app.{ZONE}", "FREENS_ALLOW_HIDING=yes")
    renew(host).ends(0, f"will stop app.{ZONE} and its subdomains from resolving")


def test_lego_5_gets_punycode_domains_and_is_not_run_on_account_of_lego_4(host):
    """A fake lego 5 records its command line, so this test also runs where lego 5 is missing."""
    script = '#!/bin/sh\n[ "$2" = --help ] && exec echo --deploy-hook\necho "$*" >asked\n'
    host.write_secret("lego5", script).chmod(0o700)
    configure(host, "*.Пример.рф", lego="./lego5")
    renew(host, "--force").ends(1, "did not write a new certificate")
    asked = (host.directory / "asked").read_text()
    assert asked.startswith("run ")
    assert f"--domains *.{IDN_ZONE} --no-random-sleep --force-cert-domains --renew-force" in asked
    keys = host.directory / "lego/accounts/ca.example.net/lab@example.com/keys"
    keys.mkdir(parents=True)
    (keys / "lab@example.com.key").touch()
    (keys.parent / "account.json").touch()
    renew(host).ends(1, f"run: ./lego5 migrate --path {host.directory}/lego")
    assert (host.directory / "asked").read_text() == asked


def test_second_process_for_same_lego_path_fails(lab, host):
    configure(host, ZONE)
    (host.directory / "lego").mkdir()
    with (host.directory / "lego/renew.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        renew(host).ends(1, "Another lego-renew process is using")


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_config_with_bom_and_crlf_is_read_in_any_locale(host, locale):
    conf = configure(host, f"{ZONE}, *.{ZONE}", "# имена")
    conf.write_bytes(conf.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    env = {"LC_ALL": locale, "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    [certificate] = json.loads(status(host, "--json", **env).ends(1))["certificates"]
    assert certificate["names"] == [ZONE, f"*.{ZONE}"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("FREENS_API_KEY= hunter2", "line 8"),
        ("DOMAINS=a.example.com b.example.com", "with the quotes"),
        ("DOMAINS=https://example.com", "is not a domain name"),
        ("RELOAD_HOOK=sudo /usr/bin/touch ran", "line 8"),
        ("export RELOAD_HOOK=true&&>ran", "line 8"),
        ("EMAIL = hunter2", "line 8"),
        ('EMAIL="hunter2', "line 8"),
        ('LEGO_FLAGS="--renew-hook x"', "RELOAD_HOOK"),
        ("LEGO_FLAGS=--renew-force", "must not contain --renew-force"),
        ("LEGO_FLAGS=--post-hook=hunter2", "must not contain --post-hook"),
        ("LEGO_DEPLOY_HOOK=hunter2", "LEGO_DEPLOY_HOOK must not be set"),
        ("EMAIL=", "does not set EMAIL"),
        ('LEGO_FLAGS="--filename x"', "must not contain --filename"),
        ("LEGO=/none", "Cannot run /none"),
        ('LEGO_FLAGS="--preferred-chain ISRG hunter2"', "neither a flag nor the value of a flag"),
    ],
)
def test_config_mistake_is_reported_without_showing_values(host, line, cause):
    configure(host, ZONE, line)
    assert "hunter2" not in renew(host).ends(1, cause)
    assert not (host.directory / "ran").exists()


def test_valid_shell_assignments_are_accepted(host):
    extra = f"""A=1; B="two
        lines, x=y z" C=$(echo a b) # why\nD=${{E:-x y}}\nunset A\nDOMAINS=www.\\\n{ZONE}"""
    configure(host, ZONE, extra)
    [certificate] = json.loads(status(host, "--json").ends(1))["certificates"]
    assert certificate["names"] == [f"www.{ZONE}"]


def test_tilde_is_expanded_and_world_readable_config_with_api_key_gets_warning(host):
    conf = configure(host, ZONE, f"LEGO_PATH='~/.lego'\nFREENS_API_KEY='{KEY}'")
    conf.chmod(0o644)
    run = host.start(BIN / "lego-renew", conf, env={"HOME": host.directory})
    run.ends(0, f"chmod 600 {conf}")
    assert (host.directory / f".lego/certificates/{ZONE}.crt").exists()
    status(host, "-q", HOME=host.directory).ends(0, "chmod 600 lego.conf")


def test_default_configs_are_renewed_even_when_other_configs_fail(lab, host):
    files = {"lego-a": "nowhere.example.net", "lego-bad": "a..b", "lego-two": f"www.{ZONE}"}
    files |= {"lego-www": f"www.{ZONE} {ZONE}", "lego": ZONE}
    config_directory = host.directory / "freens"
    config_directory.mkdir()
    for name, domains in files.items():
        configure(host, domains).rename(config_directory / f"{name}.conf")

    renew_default_configs(host).ends(
        1, "lego-a.conf: lego failed", "DOMAINS in freens/lego-bad.conf", "same main domain"
    )
    paths = [host.directory / f"lego/certificates/{name}.crt" for name in (ZONE, f"www.{ZONE}")]
    assert list(map(pki.names_in, paths)) == [{ZONE}, {f"www.{ZONE}"}]
    lab.time_passes()
    assert (renew_default_configs(host, "--force").ends(0), reloads(host)) == ("", 3)


def is_script_running():
    return any(path.read_text() == "lego-freens\n" for path in Path("/proc").glob("[0-9]*/comm"))


@pytest.mark.on_each_lego
def test_sigterm_during_validation_leaves_no_txt_record(lab, host):
    # lego sleeps for this interval after it has created the TXT record.
    configure(host, ZONE, "EXEC_POLLING_INTERVAL=60")
    run = renew(host)
    wait_until(lambda: lab.served("b", f"_acme-challenge.{ZONE}"), "the record", 60)
    wait_until(lambda: not is_script_running(), "the script to hand over to lego")
    run.terminate()
    run.ends(1, "Interrupted")
    assert lab.account.txt() == []


@pytest.mark.on_each_lego
def test_lego_variable_acts_as_its_flag_and_empty_variable_is_ignored(lab, host):
    configure(host, ZONE, 'LEGO_SERVER="" LEGO_EAB="" LEGO_NO_BUNDLE=true LEGO_KEY_TYPE=EC384')
    assert renew(host).ends(0) == ""
    assert host.lego_certificate.read_text().count("BEGIN CERTIFICATE") == 1
    configure(host, ZONE, "unset LEGO_SERVER\nLEGO_FLAGS='--no-bundle -k ec384'")
    assert (renew(host).ends(0), lab.ca.orders()) == ("", 1)


@pytest.mark.on_each_lego
def test_propagation_flags_of_lego_are_accepted(host):
    flags = (
        "--dns.propagation-wait 1s" if lego_has_flag("--dns.propagation") else "--dns.disable-cp"
    )
    configure(host, ZONE, f'LEGO_FLAGS="{flags}"')
    assert (renew(host).ends(0), reloads(host)) == ("", 1)
