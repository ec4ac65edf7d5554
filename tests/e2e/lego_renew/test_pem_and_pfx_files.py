"""The config file decides which `.pem` and `.pfx` files are written. Outdated ones are reported."""

import json
import os
import shutil
import subprocess

import pytest

from ...lab import network
from ...lab.host import BIN, lego_has_flag
from ...lab.lego_renew import (
    assert_pfx_is_fresh,
    configure,
    export_pfx,
    file,
    reloads,
    renew,
    run,
    run_lego_manually,
    status,
    wrapper,
)
from ...lab.stored import by_lego_renew, follow, issue_once
from ...lab.world import ZONE

BOTH = "LEGO_FLAGS='--pem --pfx'"
WWW = f"www.{ZONE}"
NO_PASSWORD = (
    ".pfx, because lego-renew cannot open the file. The file probably has a password that "
    "lego-renew does not know."
)
# Opens the .pfx file with lego's default password, and encrypts it with AES and a new password.
REENCRYPT = """
import os, pathlib, sys
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, pkcs12
path = pathlib.Path(os.environ["LEGO_CERT_PFX_PATH"])
contents = pkcs12.load_key_and_certificates(path.read_bytes(), b"changeit")
encryption = BestAvailableEncryption(sys.argv[1].encode())
path.write_bytes(pkcs12.serialize_key_and_certificates(None, *contents, encryption))
"""


def issue_with_pem_and_pfx(lab, host):
    configure(host, ZONE, BOTH)
    renew(host).ends(0)


def assert_pem_is_current(host):
    chain, key, pem = (file(host, each).read_bytes() for each in (".crt", ".key", ".pem"))
    assert pem == chain + key


@pytest.mark.on_each_lego
def test_pfx_is_kept_after_flag_is_removed_and_is_reported_when_outdated(lab, host):
    configure(host, ZONE, "LEGO_FLAGS='--pem --pfx --pfx.pass mine'")
    renew(host).ends(0)
    first = file(host, ".pfx").read_bytes()
    configure(host, ZONE)
    assert (run(lab, host).ends(0), lab.ca.orders()) == ("", 1)
    os.utime(file(host, ".pfx"), (1, 1))  # Make the file older than the next certificate.
    assert "--force" not in run(lab, host, "--force").ends(
        1,
        ".pfx holds an older certificate",
        "To make lego-renew ignore .pfx files, put --pfx=false",
    )
    assert (file(host, ".pfx").read_bytes(), reloads(host)) == (first, 2)
    assert_pem_is_current(host)
    status(host, "-q").ends(0, "holds an older certificate")

    configure(host, ZONE, "LEGO_FLAGS=--pfx=false")
    assert renew(host).ends(0) == ""
    configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.pass mine'")
    assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, b"mine")


def test_pem_and_pfx_that_user_created_are_not_overwritten(lab, host):
    issue_once(lab, host, issue_with_pem_and_pfx)
    export_pfx(host, "changeit")
    file(host, ".pem").write_bytes(
        file(host, ".key").read_bytes() + file(host, ".crt").read_bytes()
    )
    user_files = {path: path.read_bytes() for path in (file(host, ".pem"), file(host, ".pfx"))}
    configure(host, ZONE, "unset LEGO_SERVER", lego=wrapper(host, flags="--pem --pfx"))
    assert renew(host).ends(0) == ""
    run(lab, host, "--force").ends(1, ".pem holds an older", ".pfx holds an older")
    assert {path: path.read_bytes() for path in user_files} == user_files
    for path in user_files:
        path.unlink()
    assert renew(host).ends(0) == ""


@pytest.mark.parametrize(("flags", "password"), [("--pfx", "changeit"), ("", "other")])
@pytest.mark.on_each_lego
def test_pfx_that_hook_exports_causes_no_error_or_extra_order(lab, host, flags, password):
    export = f"{shutil.which('openssl')} pkcs12 -export -passout pass:{password}"
    files = '-in "$LEGO_CERT_PATH" -inkey "$LEGO_CERT_KEY_PATH" -out "${LEGO_CERT_PATH%crt}pfx"'
    configure(host, ZONE, f"LEGO_FLAGS={flags} RELOAD_HOOK='{export} {files}'")
    assert renew(host).ends(0) == run(lab, host).ends(0) == ""
    assert run(lab, host, "--force").ends(0) == status(host, "-q").ends(0) == ""
    assert_pfx_is_fresh(host, password.encode())
    assert lab.ca.orders() == 2


def test_requesting_pem_and_pfx_causes_one_order_even_if_hook_moves_them(lab, host):
    issue_once(lab, host, by_lego_renew)
    before = lab.ca.orders()
    hook = """RELOAD_HOOK='mv "$LEGO_CERT_PEM_PATH" "$LEGO_CERT_PFX_PATH" .'"""
    for password, orders in [("a", 1), ("a", 1), ("b", 2)]:
        configure(host, ZONE, f"{BOTH} LEGO_PFX_PASSWORD={password} {hook}")
        assert (run(lab, host).ends(0), lab.ca.orders() - before) == ("", orders)
    assert status(host, "-q").ends(0) == ""
    assert len(list(host.directory.glob(f"{ZONE}.p??"))) == 2


@pytest.mark.parametrize("trouble", ["mounted", "without its key", "broken symlink", "restored"])
def test_pem_that_cannot_be_written_is_reported_and_does_not_stop_renewal(lab, host, trouble):
    issue_once(lab, host, issue_with_pem_and_pfx)
    configure(host, ZONE, BOTH)
    path, first = file(host, ".pem"), file(host, ".crt").read_bytes()
    backup = path.read_bytes()
    cause = {
        "without its key": (
            "was not overwritten, because that could reveal the private key to other users"
        ),
        "broken symlink": "is a broken symlink",
    }
    cause = f"{path} {cause.get(trouble, 'holds an older certificate')}"
    if trouble == "mounted":
        network.run("mount", "--bind", path, path)
    elif trouble == "without its key":
        path.write_bytes(first)
    elif trouble == "broken symlink":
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

    if trouble in ("without its key", "broken symlink"):
        assert not path.exists() or path.read_bytes() == first
        path.unlink()
    lab.time_passes()
    follow(host, output)
    assert_pem_is_current(host)


@pytest.mark.on_each_lego
def test_pfx_keeps_its_format_or_is_reported_when_lego_lacks_that_format(lab, host):
    run_lego_manually(host)
    export_pfx(host, "changeit")  # OpenSSL 3 writes the format that lego calls SHA256.
    configure(host, ZONE, "LEGO_FLAGS=--pfx")
    assert (renew(host).ends(0), lab.ca.orders()) == ("", 1)
    if lego_has_flag("--pfx.format"):
        run(lab, host, "--force").ends(0)
        opening = ["openssl", "pkcs12", "-noout", "-passin", "pass:changeit", "-in"]
        assert subprocess.run([*opening, file(host, ".pfx")]).returncode == 0
    else:
        export = file(host, ".pfx").read_bytes()
        run(lab, host, "--force").ends(
            1, "the installed lego does not support the .pfx format SHA256"
        )
        assert (reloads(host), file(host, ".pfx").read_bytes()) == (1, export)
        configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.format RC2'")
        assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, b"changeit")


@pytest.mark.on_old_libraries
@pytest.mark.on_each_lego
@pytest.mark.parametrize("flags", ["--pfx.format PBMAC1", "--pfx.pass=🔑"])
def test_unsupported_pfx_settings_do_not_stop_issuance_or_repeat_order(lab, host, flags):
    configure(host, ZONE, f"LEGO_FLAGS='--pfx {flags}'")
    is_made = "PBMAC1" in flags and lego_has_flag("PBMAC1")
    phrases = (
        [] if is_made else ["not support the .pfx format PBMAC1" if "PBMAC1" in flags else "emoji"]
    )
    for _ in range(2):
        run(lab, host).ends(len(phrases), *phrases)
    assert (file(host, ".pfx").exists(), reloads(host), lab.ca.orders()) == (is_made, 1, 1)


def reencrypting_hook(host, password):
    script = host.write_secret("reencrypt.py", REENCRYPT)
    return f"RELOAD_HOOK='{BIN}/python {script} {password}'"


@pytest.mark.on_old_libraries
@pytest.mark.on_each_lego
@pytest.mark.parametrize("origin", ["lego by hand", "taken over by 0.7", "password removed"])
def test_pfx_with_its_own_password_is_kept_until_the_password_is_configured(lab, host, origin):
    with_password = "LEGO_FLAGS='--pfx --pfx.pass mine'"
    if origin == "password removed":
        configure(host, ZONE, with_password)
        renew(host).ends(0)
    else:
        run_lego_manually(host, "--pfx", "--pfx.pass=mine")
    # Release 0.7 recorded such a file as having the default password.
    if origin == "taken over by 0.7":
        configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.pass changeit'")
        renew(host).ends(0)
        [record] = host.directory.glob("lego/lego-renew/*.json")
        assert "pfx" in json.loads(record.read_text())["asked"]
    pfx, certificate = file(host, ".pfx").read_bytes(), file(host, ".crt").read_bytes()

    configure(host, ZONE, "LEGO_FLAGS=--pfx")
    run(lab, host).ends(1, NO_PASSWORD, "new file, and add --pfx.pass PASSWORD to LEGO_FLAGS")
    status(host, "-q").ends(0, NO_PASSWORD)
    for flags in (["--force"], ["--force"], []):
        run(lab, host, *flags).ends(1, NO_PASSWORD)
    assert (file(host, ".pfx").read_bytes(), lab.ca.orders()) == (pfx, 3)
    assert file(host, ".crt").read_bytes() != certificate

    configure(host, ZONE, with_password)
    assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, b"mine")


def test_pfx_that_the_user_exported_is_kept_when_pfx_flag_is_added_without_password(lab, host):
    issue_once(lab, host, by_lego_renew)
    export_pfx(host, "mine")
    pfx, orders = file(host, ".pfx").read_bytes(), lab.ca.orders()
    configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.format RC2'")
    renew(host).ends(1, NO_PASSWORD)
    assert (file(host, ".pfx").read_bytes(), lab.ca.orders()) == (pfx, orders)

    file(host, ".pfx").unlink()
    assert renew(host).ends(0) == ""
    assert_pfx_is_fresh(host, b"changeit")


def test_pfx_with_unknown_password_under_a_former_main_domain_causes_no_repeat_order(lab, host):
    run_lego_manually(host, "--pfx", "--pfx.pass=mine")
    configure(host, f"{WWW} {ZONE}", "LEGO_FLAGS=--pfx")
    for _ in range(2):
        run(lab, host).ends(1, f"{file(host, '')}{NO_PASSWORD}")
    assert (file(host, ".pfx", WWW).exists(), lab.ca.orders()) == (False, 2)


def test_pfx_with_another_password_is_not_copied_to_a_former_main_domain(lab, host):
    for domains in (ZONE, f"{WWW} {ZONE}"):
        configure(host, domains, "LEGO_FLAGS='--pfx --pfx.pass mine'")
        run(lab, host).ends(0)
    pfx = file(host, ".pfx").read_bytes()
    lab.time_passes()
    run_lego_manually(host, "-d", ZONE, "--pfx", first=WWW)
    output = renew(host).ends(1, f"{file(host, '.pfx')} holds an older certificate")
    assert file(host, ".pfx").read_bytes() == pfx
    lab.time_passes()
    follow(host, output)
    assert_pfx_is_fresh(host, b"mine")


@pytest.mark.on_each_lego
def test_pfx_with_the_default_password_is_taken_over_and_renewed(lab, host):
    run_lego_manually(host, "--pfx")
    configure(host, ZONE, "LEGO_FLAGS=--pfx")
    assert (renew(host).ends(0), lab.ca.orders()) == ("", 1)
    assert run(lab, host, "--force").ends(0) == ""
    assert_pfx_is_fresh(host, b"changeit")


@pytest.mark.on_each_lego
def test_hook_that_reencrypts_the_pfx_keeps_working_with_the_suggested_format(lab, host):
    """The hook changes the cipher and the password. Debian's lego can write only RC2."""
    hook = reencrypting_hook(host, "other")
    configure(host, ZONE, f"LEGO_FLAGS=--pfx {hook}")
    assert renew(host).ends(0) == run(lab, host).ends(0) == ""
    if lego_has_flag("--pfx.format"):
        assert run(lab, host, "--force").ends(0) == ""
    else:
        configure(host, ZONE, "LEGO_FLAGS=--pfx")
        os.utime(file(host, ".pfx"), (1, 1))  # Make the file older than the next certificate.
        run(lab, host, "--force").ends(
            1,
            "the installed lego does not support the .pfx format SHA256",
            "with --pfx.format in LEGO_FLAGS (all versions support RC2).",
        )
    configure(host, ZONE, f"LEGO_FLAGS='--pfx --pfx.format RC2' {hook}")
    for flags in ([], ["--force"]):
        assert run(lab, host, *flags).ends(0) == ""
        assert_pfx_is_fresh(host, b"other")
    assert (status(host, "-q").ends(0), lab.ca.orders()) == ("", 4)


def test_hook_that_reencrypts_a_taken_over_pfx_works_once_its_password_is_configured(lab, host):
    run_lego_manually(host)
    export_pfx(host, "other")
    hook = reencrypting_hook(host, "other")
    configure(host, ZONE, f"LEGO_FLAGS='--pfx --pfx.format RC2' {hook}")
    renew(host).ends(1, NO_PASSWORD, "RELOAD_HOOK or another program expects a certain password")
    configure(host, ZONE, f"LEGO_FLAGS='--pfx --pfx.format RC2 --pfx.pass changeit' {hook}")
    assert run(lab, host).ends(0) == run(lab, host, "--force").ends(0) == ""
    assert_pfx_is_fresh(host, b"other")


@pytest.mark.parametrize("extension", [".pem", ".pfx"])
def test_deleted_file_is_reported_when_there_is_no_hook(lab, host, extension):
    issue_once(lab, host, issue_with_pem_and_pfx)
    configure(host, ZONE, f"{BOTH} RELOAD_HOOK=")
    path, orders = file(host, extension), lab.ca.orders()
    path.unlink()
    status(host, "-q").ends(0, f"{path} is missing")
    output = renew(host).ends(1, f"{path} is missing")
    assert lab.ca.orders() == orders
    follow(host, output)
    assert_pem_is_current(host)
    assert_pfx_is_fresh(host, b"changeit")

    path.unlink()
    configure(host, ZONE, f"LEGO_FLAGS=-{extension.replace('.', '-')}=false RELOAD_HOOK=")
    assert renew(host).ends(0) == ""
