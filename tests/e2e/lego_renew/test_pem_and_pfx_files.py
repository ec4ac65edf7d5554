"""The settings say which `.pem` and `.pfx` files are written. Stale ones are reported."""

import os
import shutil
import subprocess

import pytest

from ...lab import network
from ...lab.host import lego_knows
from ...lab.lego_renew import (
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
from ...lab.stored import by_lego_renew, follow, issue_once
from ...lab.world import ZONE

BOTH = "LEGO_FLAGS='--pem --pfx'"


def with_both(lab, host):
    configure(host, ZONE, BOTH)
    renew(host).ends(0)


def assert_pem_is_legos(host):
    chain, key, pem = (file(host, each).read_bytes() for each in (".crt", ".key", ".pem"))
    assert pem == chain + key


@pytest.mark.on_each_lego
def test_a_pfx_that_is_no_longer_asked_for_is_left_and_reported_once_it_is_stale(lab, host):
    configure(host, ZONE, "LEGO_FLAGS='--pem --pfx --pfx.pass mine'")
    renew(host).ends(0)
    first = file(host, ".pfx").read_bytes()
    configure(host, ZONE)
    assert (run(lab, host).ends(0), lab.ca.orders()) == ("", 1)
    os.utime(file(host, ".pfx"), (1, 1))  # as if months had passed
    assert "--force" not in run(lab, host, "--force").ends(1, ".pfx holds an older certificate")
    assert (file(host, ".pfx").read_bytes(), reloads(host)) == (first, 2)
    assert_pem_is_legos(host)
    status(host, "-q").ends(0, "holds an older certificate")

    configure(host, ZONE, "LEGO_FLAGS=--pfx=false")
    assert renew(host).ends(0) == ""
    configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.pass mine'")
    assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, b"mine")


def test_the_owners_files_are_left_alone(lab, host):
    issue_once(lab, host, with_both)
    export_pfx(host, "changeit")
    file(host, ".pem").write_bytes(
        file(host, ".key").read_bytes() + file(host, ".crt").read_bytes()
    )
    owners = {path: path.read_bytes() for path in (file(host, ".pem"), file(host, ".pfx"))}
    configure(host, ZONE, "unset LEGO_SERVER", lego=wrapper(host, flags="--pem --pfx"))
    assert renew(host).ends(0) == ""
    run(lab, host, "--force").ends(1, ".pem holds an older", ".pfx holds an older")
    assert {path: path.read_bytes() for path in owners} == owners
    for path in owners:
        path.unlink()
    assert renew(host).ends(0) == ""


@pytest.mark.parametrize(("flags", "password"), [("--pfx", "changeit"), ("", "other")])
@pytest.mark.on_each_lego
def test_a_hook_may_write_the_pfx(lab, host, flags, password):
    export = f"{shutil.which('openssl')} pkcs12 -export -passout pass:{password}"
    files = '-in "$LEGO_CERT_PATH" -inkey "$LEGO_CERT_KEY_PATH" -out "${LEGO_CERT_PATH%crt}pfx"'
    configure(host, ZONE, f"LEGO_FLAGS={flags} RELOAD_HOOK='{export} {files}'")
    assert renew(host).ends(0) == run(lab, host).ends(0) == ""
    assert run(lab, host, "--force").ends(0) == status(host, "-q").ends(0) == ""
    assert_pfx_is_fresh(host, password.encode())
    assert lab.ca.orders() == 2


def test_asking_for_them_takes_one_order_although_the_hook_moves_them_away(lab, host):
    issue_once(lab, host, by_lego_renew)
    before = lab.ca.orders()
    hook = """RELOAD_HOOK='mv "$LEGO_CERT_PEM_PATH" "$LEGO_CERT_PFX_PATH" .'"""
    for password, orders in [("a", 1), ("a", 1), ("b", 2)]:
        configure(host, ZONE, f"{BOTH} LEGO_PFX_PASSWORD={password} {hook}")
        assert (run(lab, host).ends(0), lab.ca.orders() - before) == ("", orders)
    assert status(host, "-q").ends(0) == ""
    assert len(list(host.directory.glob(f"{ZONE}.p??"))) == 2


@pytest.mark.parametrize("trouble", ["mounted", "without its key", "dead link", "restored"])
def test_one_that_is_not_written_stops_nothing_and_is_reported_until_it_is(lab, host, trouble):
    issue_once(lab, host, with_both)
    configure(host, ZONE, BOTH)
    path, first = file(host, ".pem"), file(host, ".crt").read_bytes()
    backup = path.read_bytes()
    cause = {"without its key": "has no private key", "dead link": "is a link that leads nowhere"}
    cause = f"{path} {cause.get(trouble, 'holds an older certificate')}"
    if trouble == "mounted":
        network.run("mount", "--bind", path, path)
    elif trouble == "without its key":
        path.write_bytes(first)
    elif trouble == "dead link":
        path.unlink()
        path.symlink_to(host.directory / "gone/site.pem")
    try:
        run(lab, host, "--force").ends(int(trouble != "restored"))
        orders = lab.ca.orders()
        if trouble == "restored":
            path.write_bytes(backup)
        output = renew(host).ends(1, cause)
    finally:
        subprocess.run(["umount", "--quiet", path])
    assert (file(host, ".crt").read_bytes() != first, lab.ca.orders()) == (True, orders)
    assert_pfx_is_fresh(host, b"changeit")

    if trouble in ("without its key", "dead link"):
        assert not path.exists() or path.read_bytes() == first
        path.unlink()
    lab.time_passes()
    follow(host, output)
    assert_pem_is_legos(host)


@pytest.mark.on_each_lego
def test_a_pfx_keeps_its_format_or_is_left_and_reported(lab, host):
    by_hand(host)
    export_pfx(host, "changeit")  # OpenSSL 3 writes what lego calls SHA256
    configure(host, ZONE, "LEGO_FLAGS=--pfx")
    assert (renew(host).ends(0), lab.ca.orders()) == ("", 1)
    if lego_knows("--pfx.format"):
        run(lab, host, "--force").ends(0)
        opening = ["openssl", "pkcs12", "-noout", "-passin", "pass:changeit", "-in"]
        assert subprocess.run([*opening, file(host, ".pfx")]).returncode == 0
    else:
        export = file(host, ".pfx").read_bytes()
        run(lab, host, "--force").ends(1, "needs the format SHA256")
        assert (reloads(host), file(host, ".pfx").read_bytes()) == (1, export)
        configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.format RC2'")
        assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, b"changeit")


@pytest.mark.on_old_libraries
@pytest.mark.on_each_lego
@pytest.mark.parametrize("flags", ["--pfx.format PBMAC1", "--pfx.pass=🔑"])
def test_a_pfx_that_lego_cannot_make_costs_neither_the_certificate_nor_an_order(lab, host, flags):
    configure(host, ZONE, f"LEGO_FLAGS='--pfx {flags}'")
    is_made = "PBMAC1" in flags and lego_knows("PBMAC1")
    phrases = [] if is_made else ["needs the format PBMAC1" if "PBMAC1" in flags else "emoji"]
    for _ in range(2):
        run(lab, host).ends(len(phrases), *phrases)
    assert (file(host, ".pfx").exists(), reloads(host), lab.ca.orders()) == (is_made, 1, 1)
