"""`lego-renew` changes only what is its own, and orders nothing that it would throw away."""

import subprocess

import pytest

from ..lab import pki
from ..lab.host import BIN, is_lego_5, lego_knows
from ..lab.lego_renew import (
    assert_pfx_is_fresh,
    by_hand,
    configure,
    export_pfx,
    file,
    reloads,
    renew,
    run,
    status,
    wrapper,
)
from ..lab.world import ZONE

pytestmark = pytest.mark.on_each_lego

WWW = f"www.{ZONE}"


def test_a_backup_takes_no_name_and_a_renamed_file_keeps_its_certificate(lab, host):
    backup = configure(host, ZONE).rename(host.directory / "a.conf")
    conf = configure(host, f"{ZONE} {WWW}")
    renew(host).ends(0)
    renew(host, backup).ends(1, "a.conf has the same first name")
    host.start(BIN / "lego-renew", backup).ends(1, f"DOMAINS lacks {WWW}", f"issued for {conf}")
    renamed = conf.rename(host.directory / "lego-site.conf")
    host.start(BIN / "lego-renew", backup, renamed).ends(1, "a.conf has the same first name")
    assert lab.ca.orders() == 1

    renamed.write_text(backup.read_text())
    lab.time_passes()
    host.start(BIN / "lego-renew", renamed).ends(0)
    assert pki.names_in(file(host, ".crt")) == {ZONE}


@pytest.mark.slow
def test_the_owners_files_are_left_alone(lab, host):
    configure(host, ZONE)
    renew(host).ends(0)
    subprocess.run(
        ["openssl", "x509", "-in", file(host, ".crt"), "-out", file(host, ".pem")], check=True
    )
    export_pfx(host, "mine")
    copy = file(host, ".crt").with_name("copy.crt")
    copy.write_bytes(file(host, ".crt").read_bytes())
    owners = {path: path.read_bytes() for path in (file(host, ".pem"), file(host, ".pfx"), copy)}
    assert run(lab, host, "--force").ends(0) == ""
    assert status(host, "-q").ends(0) == ""

    configure(host, ZONE, "unset LEGO_SERVER", lego=wrapper(host, flags="--pem --pfx"))
    assert run(lab, host, "--force").ends(0) == ""

    configure(host, ZONE, "LEGO_FLAGS=--pem")
    run(lab, host, "--force").ends(1, f"would replace {file(host, '.pem')}", "Move it away")
    run(lab, host).ends(1, "Move it away")
    status(host, "-q").ends(0, "Move it away")
    assert lab.ca.orders() == 4
    assert {path: path.read_bytes() for path in owners} == owners
    file(host, ".pem").unlink()
    run(lab, host).ends(0)
    assert "PRIVATE KEY" in file(host, ".pem").read_text()


def test_an_export_in_a_folder_that_is_taken_over_is_left_alone_once_the_owner_says_so(lab, host):
    by_hand(host)
    export_pfx(host, "mine")
    export = file(host, ".pfx").read_bytes()
    configure(host, ZONE)
    renew(host).ends(1, "--pfx=false")
    configure(host, ZONE, "LEGO_FLAGS=--pfx=false")
    assert renew(host).ends(0) == ""
    assert run(lab, host, "--force").ends(0) == ""
    assert file(host, ".pfx").read_bytes() == export


def test_a_pfx_keeps_its_format_or_is_left_and_reported(lab, host):
    by_hand(host)
    export_pfx(host, "changeit")  # OpenSSL 3 writes what lego calls SHA256
    configure(host, ZONE)
    if lego_knows("--pfx.format"):
        run(lab, host, "--force").ends(0)
        assert_pfx_is_fresh(host, b"changeit")
        opening = [
            "openssl",
            "pkcs12",
            "-in",
            file(host, ".pfx"),
            "-noout",
            "-passin",
            "pass:changeit",
        ]
        assert subprocess.run(opening).returncode == 0
    else:
        export = file(host, ".pfx").read_bytes()
        run(lab, host, "--force").ends(1, "needs the format SHA256")
        assert (lab.ca.orders(), reloads(host)) == (2, 1)
        assert file(host, ".pfx").read_bytes() == export
        configure(host, ZONE, "LEGO_FLAGS=--pfx=false")
        assert run(lab, host).ends(0) == ""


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
def test_each_way_to_give_the_password_takes_one_order(lab, host, settings, password):
    configure(host, ZONE, settings)
    assert renew(host).ends(0) == ""
    assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, password)
    assert lab.ca.orders() == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [("LEGO_FLAGS='--pfx --pfx.pass=🔑'", "emoji"), ("EXEC_PATH=/none", "/none is no program")],
)
def test_what_would_fail_afterwards_is_refused_before_the_order(lab, host, settings, cause):
    configure(host, ZONE, settings)
    renew(host).ends(1, cause)
    assert lab.ca.orders() == 0


@pytest.mark.slow
def test_it_renews_after_the_names_have_changed_places_and_back(lab, host):
    for domains in (f"{ZONE} {WWW}", f"{WWW} {ZONE}", f"{ZONE} {WWW}"):
        configure(host, domains)
        run(lab, host).ends(0)
    before = file(host, ".crt").read_bytes()
    assert run(lab, host, "--force").ends(0) == ""
    assert file(host, ".crt").read_bytes() != before
    assert lab.ca.orders() == 3


@pytest.mark.slow
def test_a_reused_key_stays_or_the_order_is_refused(lab, host):
    reuse = "LEGO_FLAGS=--reuse-key"
    configure(host, ZONE, reuse)
    renew(host).ends(0)
    key = file(host, ".key").read_bytes()
    configure(host, f"{WWW} {ZONE}", reuse)
    assert run(lab, host).ends(0) == ""
    assert pki.names_in(file(host, ".crt")) == {ZONE, WWW}

    configure(host, f"{WWW} {ZONE}", f"{reuse} LEGO_KEY_TYPE=rsa2048")
    run(lab, host).ends(1, "cannot keep the key", "--force")
    configure(host, f"{WWW} {ZONE}", f"{reuse} EMAIL=other@example.com")
    if is_lego_5():  # it can register as it renews
        assert run(lab, host).ends(0) == ""
    else:
        run(lab, host).ends(1, "cannot keep the key", "--force")
    assert lab.ca.orders() == 2 + is_lego_5()
    assert file(host, ".key").read_bytes() == key

    configure(host, ZONE, reuse)
    if lego_knows("--force-cert-domains"):
        run(lab, host).ends(0)
        assert file(host, ".key").read_bytes() == key
    else:
        status(host, "-q").ends(1, f"would then keep {WWW}")
        run(lab, host).ends(1, f"would then keep {WWW}")
        assert file(host, ".key").read_bytes() == key
        run(lab, host, "--force").ends(0)
    assert pki.names_in(file(host, ".crt")) == {ZONE}


@pytest.mark.parametrize("line", ["unset LEGO_PATH", "LEGO_PATH='~/x'", "LEGO_PATH=/proc/x"])
def test_asking_lego_for_its_flags_makes_no_folder(host, line):
    configure(host, ZONE, f"LEGO_FLAGS=--reuse-key\n{line}")
    assert "does not know" not in status(host, "-q", HOME=host.directory).ends(1, "No such file")
    assert [path for path in host.directory.iterdir() if path.is_dir()] == []


def test_it_runs_as_a_module_too(host):
    conf = configure(host, ZONE)
    assert host.start(BIN / "python", "-m", "lego_exec", "renew", conf).ends(0) == ""
    assert pki.names_in(file(host, ".crt")) == {ZONE}
