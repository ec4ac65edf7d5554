"""`lego-renew` changes only its own files, and orders no certificate that it cannot use."""

import pytest

from ...lab import pki
from ...lab.host import BIN, is_lego_5, lego_has_flag
from ...lab.lego_renew import (
    assert_pfx_is_fresh,
    configure,
    file,
    renew,
    run,
    status,
)
from ...lab.world import ZONE

pytestmark = pytest.mark.on_each_lego

WWW = f"www.{ZONE}"


def test_backup_of_config_is_skipped_and_renamed_config_keeps_its_certificate(lab, host):
    backup = configure(host, ZONE).rename(host.directory / "a.conf")
    conf = configure(host, f"{ZONE} {WWW}")
    renew(host).ends(0)
    renew(host, backup).ends(1, "a.conf has the same main domain")
    for flags in ([], ["--force"]):
        host.start(BIN / "lego-renew", *flags, backup).ends(1, "a.conf has the same main domain")
    renamed = conf.rename(host.directory / "lego-site.conf")
    host.start(BIN / "lego-renew", backup, renamed).ends(1, "a.conf has the same main domain")
    assert lab.ca.orders() == 1

    renamed.write_text(backup.read_text())
    lab.time_passes()
    host.start(BIN / "lego-renew", renamed).ends(0)
    assert pki.names_in(file(host, ".crt")) == {ZONE}


@pytest.mark.parametrize(
    ("settings", "password"),
    [
        ("LEGO_FLAGS='--pfx --pfx.pass='", b""),
        ("LEGO_FLAGS='-pfx --pfx.pass=old -pfx.pass new'", b"new"),
        ("LEGO_FLAGS='--pfx.pass=a#b\N{NO-BREAK SPACE}--pfx'", b"a#b"),
        ("LEGO_PFX=true LEGO_PFX_PASSWORD='a b'", b"a b"),
    ],
)
@pytest.mark.on_old_libraries
def test_each_way_to_set_pfx_password_works_with_one_order(lab, host, settings, password):
    configure(host, ZONE, settings)
    assert renew(host).ends(0) == ""
    assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, password)
    assert lab.ca.orders() == 1


def test_missing_exec_path_is_reported_before_any_order(lab, host):
    configure(host, ZONE, "EXEC_PATH=/none")
    renew(host).ends(1, "script /none was not found or is not executable")
    assert lab.ca.orders() == 0


@pytest.mark.slow
def test_renewal_works_after_domains_are_reordered_and_restored(lab, host):
    for domains in (f"{ZONE} {WWW}", f"{WWW} {ZONE}", f"{ZONE} {WWW}"):
        configure(host, domains)
        run(lab, host).ends(0)
    before = file(host, ".crt").read_bytes()
    assert run(lab, host, "--force").ends(0) == ""
    assert file(host, ".crt").read_bytes() != before
    assert lab.ca.orders() == 3


@pytest.mark.slow
def test_reuse_key_keeps_key_or_refuses_to_order(lab, host):
    reuse = "LEGO_FLAGS=--reuse-key"
    configure(host, ZONE, reuse)
    renew(host).ends(0)
    key = file(host, ".key").read_bytes()
    configure(host, f"{WWW} {ZONE}", reuse)
    assert run(lab, host).ends(0) == ""
    assert pki.names_in(file(host, ".crt")) == {ZONE, WWW}

    refusal = ["will not renew the certificate, because --reuse-key", "cannot be reused", "--force"]
    configure(host, f"{WWW} {ZONE}", f"{reuse} LEGO_KEY_TYPE=rsa2048")
    run(lab, host).ends(1, *refusal)
    configure(host, f"{WWW} {ZONE}", f"{reuse} EMAIL=other@example.com")
    if is_lego_5():  # lego 5 can register a new account during a renewal.
        assert run(lab, host).ends(0) == ""
    else:
        run(lab, host).ends(1, *refusal)
    assert lab.ca.orders() == 2 + is_lego_5()
    assert file(host, ".key").read_bytes() == key

    configure(host, ZONE, reuse)
    if lego_has_flag("--force-cert-domains"):
        run(lab, host).ends(0)
        assert file(host, ".key").read_bytes() == key
    else:
        cause = f"can reuse a key only if no domain is removed, but {WWW} was removed from DOMAINS"
        status(host, "-q").ends(1, cause)
        run(lab, host).ends(1, cause)
        assert file(host, ".key").read_bytes() == key
        run(lab, host, "--force").ends(0)
    assert pki.names_in(file(host, ".crt")) == {ZONE}


@pytest.mark.parametrize("line", ["unset LEGO_PATH", "LEGO_PATH='~/x'", "LEGO_PATH=/proc/x"])
def test_status_creates_no_directory_when_it_runs_lego_help(host, line):
    configure(host, ZONE, f"LEGO_FLAGS=--reuse-key\n{line}")
    output = status(host, "-q", HOME=host.directory).ends(1, "No such file")
    assert "does not support the flag" not in " ".join(output.split())
    assert [path for path in host.directory.iterdir() if path.is_dir()] == []


def test_python_module_can_run_lego_renew(host):
    conf = configure(host, ZONE)
    assert host.start(BIN / "python", "-m", "lego_exec", "renew", conf).ends(0) == ""
    assert pki.names_in(file(host, ".crt")) == {ZONE}
