"""The same config file and LEGO_PATH work with both lego 4 and lego 5.

To test another build of lego, set the environment variable LEGO to its path.
"""

import re
import subprocess

import pytest
from cryptography import x509

from ...dist import recipes
from ...lab import pki
from ...lab.daemons import Pebble
from ...lab.host import BIN, LEGO, LEGO_4, is_lego_5, lego_has_flag
from ...lab.lego_renew import (
    account_key,
    assert_pfx_is_fresh,
    configure,
    file,
    renew,
    run,
    status,
)
from ...lab.world import ZONE

pytestmark = pytest.mark.on_each_lego

HMAC = "-" + "k" * 42 + "A"


@pytest.fixture
def lego_5(lab):
    if not is_lego_5():
        pytest.skip("this test needs LEGO set to the path of lego 5")


def accounts(host):
    return {path: path.read_bytes() for path in host.directory.glob("lego/accounts/**/*.key")}


def public_key(host):
    return x509.load_pem_x509_certificate(file(host, ".crt").read_bytes()).public_key()


def fail_to_reach_the_ca(lab, host):
    record = f"ca A {lab.ca.address}"
    lab.registrar["example.net."].remove(record)
    lab.publish()
    renew(host).ends(1, "ca.example.net", "lego failed")
    lab.registrar["example.net."].append(record)
    lab.publish()


def test_issuance_succeeds_after_first_run_could_not_reach_ca(lab, host):
    configure(host, ZONE)
    fail_to_reach_the_ca(lab, host)
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    assert pki.names_in(file(host, ".crt")) == {ZONE}


def test_account_known_to_ca_is_kept_when_its_registration_was_not_saved(lab, host):
    configure(host, ZONE)
    renew(host).ends(0)
    keys = accounts(host)
    [path] = host.directory.glob("lego/accounts/*/*/account.json")
    path.write_text('{"id": "lab@example.com", "email": "lab@example.com", "registration": null}')
    assert run(lab, host, "--force").ends(0) == ""
    assert accounts(host) == keys


def test_registered_account_is_kept_when_ca_says_it_does_not_exist(lab, host):
    configure(host, ZONE)
    renew(host).ends(0)
    keys = accounts(host)
    lab.ca.restart()
    run(lab, host, "--force").ends(1, "accountDoesNotExist")
    assert accounts(host) == keys


def test_account_with_failed_registration_is_moved_and_new_account_is_registered(lab, host):
    configure(host, ZONE)
    renew(host).ends(0)
    [key] = accounts(host).values()
    [path] = host.directory.glob("lego/accounts/*/*/account.json")
    path.write_text('{"id": "lab@example.com", "email": "lab@example.com", "registration": null}')
    lab.ca.restart()
    assert run(lab, host, "--force").ends(0) == ""
    [aside] = host.directory.glob("lego/unregistered-*/**/*.key")
    assert (aside.read_bytes(), key in accounts(host).values()) == (key, False)


def test_account_key_is_kept_when_account_json_is_empty(lab, host):
    configure(host, ZONE)
    renew(host).ends(0)
    keys = accounts(host)
    next(host.directory.glob("lego/accounts/*/*/account.json")).write_text("")
    assert (run(lab, host, "--force").ends(0), accounts(host)) == ("", keys)


def test_account_of_lego_4_is_kept_after_failed_manual_run_of_lego_5(lab, host, lego_5):
    configure(host, ZONE, lego=LEGO_4)
    renew(host).ends(0)
    [key] = accounts(host).values()
    flags = ["--server", Pebble.DIRECTORY, "--email", "lab@example.com", "--path", "lego"]
    host.start(LEGO, "run", *flags, "--dns", "none", "-d", ZONE).ends(1)
    keys = set(accounts(host).values())
    assert len(keys) == 2
    configure(host, ZONE)
    assert run(lab, host, "--force").ends(0) == ""
    assert list(accounts(host).values()) == [key]
    assert {path.read_bytes() for path in host.directory.glob("lego/unreg*/**/*.key")} == keys


@pytest.mark.slow
def test_upgrade_to_lego_5_works_after_migration_and_downgrade_is_reported(lab, host, lego_5):
    flags = "--reuse-key --pfx --pfx.pass hush --days 45 --dns.disable-cp --dns-timeout 9"
    configure(host, ZONE, "EMAIL=mistyped@@example.com", lego=LEGO_4)
    renew(host).ends(1, "lego failed")  # The failed run leaves a key with no account.json.
    configure(host, ZONE, f"LEGO_FLAGS='{flags}'", lego=LEGO_4)
    renew(host).ends(0)
    key = public_key(host)

    configure(host, ZONE, f"LEGO_FLAGS='{flags} --ari-enable --dynamic'")
    migrate = renew(host).ends(1, "stored in the format of lego 4").splitlines()[-1]
    host.start("/bin/sh", "-c", f"echo | {migrate}").ends(0)
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    assert run(lab, host, "--force").ends(0) == ""
    assert_pfx_is_fresh(host, b"hush")
    assert (lab.ca.orders(), public_key(host)) == (2, key)

    keys = accounts(host)
    configure(host, ZONE, f"LEGO_FLAGS='{flags}'", lego=LEGO_4)
    status(host, "-q").ends(1, "stored in the format of lego 5")
    renew(host, "--force").ends(1, "stored in the format of lego 5")
    assert accounts(host) == keys


def test_lego_4_is_not_run_on_the_files_of_lego_5(lab, host):
    configure(host, ZONE, lego=LEGO_4)
    renew(host).ends(0)
    key = account_key(host)
    key.rename(str(key).replace("/keys/", "/"))  # `lego migrate` moves the key like this.
    keys = accounts(host)
    renew(host, "--force").ends(1, "stored in the format of lego 5", "correct LEGO")
    assert accounts(host) == keys


@pytest.mark.parametrize(
    "flags",
    [
        f"--kid kid-1 --hmac {HMAC} --pfx.pass -hush --days 45",
        f"--eab.kid=kid-1 --eab.hmac={HMAC} --pfx.password=-hush --renew-days=45 --ari-enable",
    ],
    ids=["lego 4's", "lego 5's"],
)
def test_the_flags_of_either_version_work(lab, host, tmp_path, flags):
    lab.registrar["example.net."] += ["other A 127.0.3.9"]
    lab.publish()
    other = Pebble(tmp_path / "other", lab.certificate, "127.0.3.9", {"kid-1": HMAC})
    other.restart()
    spy = host.write_secret("spy", f'#!/bin/sh\necho "$*" >>arguments\nexec {LEGO} "$@"\n')
    spy.chmod(0o700)
    settings = f"LEGO_SERVER=https://other.example.net/dir LEGO_FLAGS='--eab --pfx {flags}'"
    configure(host, ZONE, settings, lego=spy)
    try:
        assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
        configure(host, ZONE, f"{settings} LEGO_KEY_TYPE=ec384", lego=spy)
        assert run(lab, host).ends(0) == ""
    finally:
        other.stop()
    # Every user of the host can read a command line, so the secret must be there as rarely as
    # possible.
    shown = (host.directory / "arguments").read_text().count(HMAC)
    assert (shown, other.orders()) == (0 if lego_has_flag("LEGO_EAB_HMAC") else 1, 2)
    assert_pfx_is_fresh(host, b"-hush")


def test_reuse_key_keeps_key_when_json_file_of_certificate_is_lost(lab, host):
    configure(host, ZONE, "LEGO_FLAGS=--reuse-key")
    renew(host).ends(0)
    key = file(host, ".key").read_bytes()
    file(host, ".json").unlink()
    assert run(lab, host).ends(0) == run(lab, host, "--force").ends(0) == ""
    assert (lab.ca.orders(), file(host, ".key").read_bytes()) == (2, key)


def test_recipe_for_running_lego_directly_works_and_agrees_with_help_text(host):
    heading = f"lego {5 if is_lego_5() else 4} by hand"
    [recipe] = recipes.blocks("docs/lego.md", heading)
    advice = subprocess.check_output([BIN / "lego-freens", "--help"], text=True)
    assert all(setting in advice for setting in re.findall(r"LEGO_\w+=true|--dns\.\S+", recipe))
    (host.directory / "bin").mkdir()
    (host.directory / "bin/lego").symlink_to(LEGO)
    env = {"PATH": f"{host.directory}/bin:{BIN}", "FREENS_CREDENTIALS": host.credentials}
    host.start("/bin/sh", "-ec", recipe.replace("/var/lib/lego", "lego"), env=env).ends(0)
    assert pki.names_in(host.lego_certificate) == {f"*.{ZONE}"}
