"""`lego-renew` replaces either all of a certificate's files or none of them."""

import itertools
import os
import shutil
import ssl

import pytest

from ...lab import network, pki
from ...lab.host import BIN, LEGO
from ...lab.lego_renew import account_key, configure, file, renew, status, store
from ...lab.stored import follow, issue_once
from ...lab.world import ZONE

# Runs lego-renew, and interrupts it just before its Nth change to a file.
INTERRUPTED = """
import os, signal, sys
from lego_exec.renew import main
how, countdown = sys.argv[1], int(sys.argv[2])
def interrupt(event, arguments):
    global countdown
    if event in ("os.rename", "os.chown", "shutil.rmtree"):
        countdown -= 1
        if countdown == 0:
            open("interrupted", "w").close()
            if how == "error":
                raise OSError(5, "Input/output error")
            os.kill(os.getpid(), getattr(signal, how))
sys.addaudithook(interrupt)
sys.exit(main(sys.argv[3:]))
"""
# A fake lego that copies the files of an earlier real run, to save the lab a hundred orders.
REPLAY = f"""#!/bin/sh
case $* in *--help*) exec {LEGO} "$@" ;; *days[\\ =]0*) exit ;; esac
echo >>orders
cp issued/* "$LEGO_PATH/certificates/"
"""
# Gives flock the rule of NFS, in every Python process: an exclusive lock needs a file that is open
# for writing, and a shared lock needs a file that is open for reading.
NFS_LOCKS = """
import errno, fcntl, os
def flock(file, operation, real_flock=fcntl.flock):
    wrong_mode = os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY
    if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == wrong_mode:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    real_flock(file, operation)
fcntl.flock = flock
"""
HOOK = """RELOAD_HOOK='cat "$LEGO_CERT_KEY_PATH" "$LEGO_CERT_PATH" >loaded'"""
SETTINGS = f"LEGO_FLAGS=--pem\nPATH=/usr/bin:/bin\nEXEC_PATH={BIN}/lego-freens\n{HOOK}"


def script(host, text):
    path = host.write_secret("wrapper", text)
    path.chmod(0o700)
    return path


def served(host, directory="lego/certificates"):
    return {path.name: path.read_bytes() for path in host.directory.glob(f"{directory}/{ZONE}.*")}


def issue_two(lab, host):
    configure(host, ZONE, SETTINGS)
    renew(host).ends(0)
    shutil.copytree(host.directory / "lego/certificates", host.directory / "issued")
    lab.time_passes()
    renew(host, "--force").ends(0)
    (host.directory / "loaded").unlink()


@pytest.fixture
def sets(lab, host):
    """Return the files of the installed certificate, and those that the fake lego will write."""
    issue_once(lab, host, issue_two)
    configure(host, ZONE, SETTINGS, lego=script(host, REPLAY))
    return served(host), served(host, "issued")


def assert_was_loaded(host, files):
    loaded = host.directory / "loaded"
    assert loaded.read_bytes() == files[f"{ZONE}.key"] + files[f"{ZONE}.crt"]
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(loaded)
    loaded.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM", "error"])
def test_interruption_at_any_step_leaves_matching_files_or_is_repaired(host, sets, how):
    old, new = sets
    root = host.directory
    shutil.copytree(root / "lego", root / "before")
    outcomes = []
    for step in itertools.count(1):
        (root / "interrupted").unlink(missing_ok=True)
        (root / "orders").write_text("")
        host.start(BIN / "python", "-c", INTERRUPTED, how, step, "--force", "lego.conf").wait()
        if not (root / "interrupted").exists():
            break
        # Only SIGKILL can interrupt the replacement between two renames.
        assert served(host) in sets or how == "SIGKILL"
        if (root / "loaded").exists():
            assert_was_loaded(host, new)
        elif served(host) != old or (root / "lego/lego-renew/ready").exists():
            assert renew(host).ends(0) == ""
            assert (served(host), len((root / "orders").read_text())) == (new, 1)
            assert_was_loaded(host, new)
        outcomes.append(served(host) == new)
        shutil.rmtree(root / "lego")
        shutil.copytree(root / "before", root / "lego")
    assert not outcomes[0]
    assert outcomes[-1]
    assert len(outcomes) > 15


@pytest.mark.slow
def test_full_disk_at_any_step_leaves_matching_files(host, sets):
    old, new = sets
    root = host.directory
    (root / "lego").rename(root / "before")
    (root / "lego").mkdir()
    for pages in itertools.count(9, 2):
        network.run("mount", "-t", "tmpfs", "-o", f"size={4 * pages}k", "small", root / "lego")
        try:
            shutil.copytree(root / "before", root / "lego", dirs_exist_ok=True)
            run = renew(host, "--force")
            has_failed = run.wait() != 0
            run.ends(run.returncode)
            assert served(host) in sets
            if has_failed and not (root / "loaded").exists():
                network.run("mount", "-o", "remount,size=1m", root / "lego")
                renew(host).ends(0)
            if served(host) != old:
                assert_was_loaded(host, new)
        finally:
            network.run("umount", root / "lego")
        if not has_failed:
            break
    assert pages > 20


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("rm $new.key; exit 1", "lego failed"),
        (
            "cp lego/certificates/*.key lego/certificates/*.pem ${new%/*}",
            "and that the key matches the certificate",
        ),
        ("cp server.pem $new.crt; cp server.pem $new.key", f"does not cover the domain {ZONE}"),
        ("cp lego/certificates/* $LEGO_PATH/certificates", "did not write a new certificate"),
    ],
)
def test_invalid_files_from_lego_are_not_installed(host, sets, damage, cause):
    pki.write_certificates(host.directory, ["other.test"])
    script(host, f"{REPLAY}new=$LEGO_PATH/certificates/{ZONE}\n{damage}\n")
    renew(host, "--force").ends(1, "lego.conf: ", cause)
    assert (served(host), (host.directory / "loaded").exists()) == (sets[0], False)


@pytest.mark.parametrize(
    ("flags", "days_left", "cause"),
    [
        ("", -1, "the new certificate has already expired"),
        ("--key-type rsa2048", 5, "does not have the requested key type, rsa2048"),
    ],
)
def test_expired_certificate_or_wrong_key_type_is_not_installed(
    host, sets, flags, days_left, cause
):
    pki.write_certificates(host.directory, [ZONE], left=days_left)
    script(host, f"{REPLAY}for each in $LEGO_PATH/certificates/*; do cp server.pem $each; done\n")
    with (host.directory / "lego.conf").open("a") as conf:
        conf.write(f"LEGO_FLAGS='{flags}'\n")
    renew(host, "--force").ends(1, cause)
    assert (served(host), (host.directory / "loaded").exists()) == (sets[0], False)


@pytest.mark.parametrize("damage", ["rm", "cp lego/certificates/*.pem", "cp issued/*.com.crt"])
def test_invalid_pem_from_lego_is_skipped_and_other_files_are_installed(host, sets, damage):
    old, new = sets
    script(host, f"{REPLAY}{damage} $LEGO_PATH/certificates/{ZONE}.pem\n")
    renew(host, "--force").ends(1, "did not create a valid .pem", "holds an older certificate")
    assert served(host) == new | {f"{ZONE}.pem": old[f"{ZONE}.pem"]}
    assert_was_loaded(host, new)


@pytest.mark.parametrize("command", ["mv $K .", "mv $C .; false", "cp backup/* lego/certificates"])
def test_hook_that_moves_certificate_causes_no_second_order(host, sets, command):
    (host.directory / "backup").mkdir()
    for path in store(host, ZONE, [ZONE], (90, 10)):
        shutil.copy(path, host.directory / "backup")
    hook = f"K=$LEGO_CERT_KEY_PATH C=$LEGO_CERT_PATH; {command}"
    configure(host, ZONE, f"{SETTINGS}\nRELOAD_HOOK='{hook}'", lego=script(host, REPLAY))
    file(host, ".pem").unlink()
    for _ in range(3):
        output = renew(host).ends(1, "RELOAD_HOOK has moved or changed")
    assert (host.directory / "orders").read_text() == "\n"
    configure(host, ZONE, SETTINGS, lego=script(host, REPLAY))
    # The fake lego can only return the same certificate again, which must not look unchanged.
    file(host, ".crt").unlink(missing_ok=True)
    follow(host, output)
    assert (served(host), renew(host).ends(0)) == (sets[1], "")


def test_each_run_fails_until_key_file_can_be_replaced(host, sets):
    key = host.lego_certificate.with_suffix(".key")
    key.chmod(0o640)
    network.run("mount", "--bind", key, key)
    try:
        for flags in (["--force"], []):
            renew(host, *flags).ends(1, f"Cannot read or write {key}")
            assert served(host) == sets[0]
        status(host, "-q").ends(1, "has not finished installing its files")
    finally:
        network.run("umount", key)
    renew(host).ends(0)
    assert_was_loaded(host, sets[1])
    assert (key.stat().st_mode & 0o777, (host.directory / "orders").read_text()) == (0o640, "\n")


@pytest.mark.parametrize("lost", ["stems.json", "note.json", "*/*.key", "*/*.issuer.crt"])
def test_incomplete_ready_directory_is_reported_and_other_lego_path_is_renewed(
    lab, host, sets, lost
):
    key = host.lego_certificate.with_suffix(".key")
    network.run("mount", "--bind", key, key)
    renew(host, "--force").ends(1)
    network.run("umount", key)
    ready = host.directory / "lego/lego-renew/ready"
    next(ready.glob(lost)).unlink()
    first = (host.directory / "lego.conf").rename(host.directory / "first.conf")
    configure(host, f"www.{ZONE}", f"LEGO_PATH={host.directory}/other")
    renew(host, first).ends(
        1,
        f"Cannot install the new certificate from the directory {ready}.",
        f"start over, rename {ready} to any other name",
    )
    assert served(host) == sets[0]
    assert (host.directory / f"other/certificates/www.{ZONE}.crt").exists()
    shutil.rmtree(ready)
    host.start(BIN / "lego-renew", "--force", first).ends(0)
    assert served(host) == sets[1]


def test_account_key_is_kept_after_failed_run(lab, host):
    configure(host, ZONE)
    lab.api.fail("POST", 400, times=1)
    renew(host).ends(1)
    key = account_key(host)
    first = key.read_bytes()
    lab.time_passes()
    renew(host).ends(0)
    assert key.read_bytes() == first


def test_empty_account_key_file_is_replaced(lab, host):
    configure(host, ZONE)
    renew(host).ends(0)
    key = account_key(host)
    key.write_text("")
    next(host.directory.glob("lego/accounts/*/*/account.json")).unlink()
    shutil.rmtree(host.directory / "lego/certificates")
    lab.time_passes()
    renew(host).ends(0)
    assert "PRIVATE KEY" in key.read_text()


@pytest.mark.parametrize("directory", ["lego/ssl", "lego/certificates/ssl", "srv/certificates"])
def test_renewal_updates_symlink_targets_that_have_the_same_file_names(host, sets, directory):
    targets = host.directory / directory
    targets.mkdir(parents=True)
    links = [file(host, extension) for extension in (".crt", ".key", ".pem")]
    for link in links:
        link.symlink_to(os.path.relpath(link.rename(targets / link.name), link.parent))
    assert renew(host, "--force").ends(0) == ""
    assert all(link.is_symlink() for link in links)
    assert served(host, directory) == {link.name: sets[1][link.name] for link in links}


@pytest.mark.parametrize("layout", ["directory", "symlink to a directory"])
def test_renewal_does_not_write_through_a_symlink_into_another_lego_path(host, sets, layout):
    other = shutil.copytree(host.directory / "lego", host.directory / "other") / "certificates"
    if layout == "symlink to a directory":
        other.symlink_to(other.rename(other.with_name("ssl")))
    for link in (file(host, extension) for extension in (".crt", ".key", ".pem")):
        link.unlink()
        link.symlink_to(other / link.name)
    assert renew(host, "--force").ends(0) == ""
    assert (served(host), served(host, "other/certificates")) == (sets[1], sets[0])


@pytest.mark.on_each_lego
def test_certificate_is_issued_when_lego_path_is_on_nfs(host):
    (host.directory / "sitecustomize.py").write_text(NFS_LOCKS)
    configure(host, ZONE, "FREENS_MIN_WAIT=3")  # lego-renew tests the lock when lego is silent
    renewal = host.start(BIN / "lego-renew", "lego.conf", env={"PYTHONPATH": host.directory})
    assert renewal.ends(0) == ""
    assert pki.names_in(file(host, ".crt")) == {ZONE}
