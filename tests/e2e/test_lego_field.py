"""What owners do around `lego-renew`: hooks, further settings files, and lego by hand."""

import re
import shutil
import subprocess

import pytest

from ..lab import network, pki
from ..lab.api import KEY
from ..lab.host import BIN, LEGO, lego_knows
from ..lab.lego_renew import (
    assert_pfx_is_fresh,
    by_hand,
    configure,
    export_pfx,
    file,
    reloads,
    renew,
    renew_usual,
    run,
    status,
)
from ..lab.world import ZONE

WWW = f"www.{ZONE}"


def exporting_hook(password):
    """A RELOAD_HOOK that writes the .pfx anew, with OpenSSL 3's modern cipher."""
    export = f"{shutil.which('openssl')} pkcs12 -export -passout pass:{password}"
    files = '-in "$LEGO_CERT_PATH" -inkey "$LEGO_CERT_KEY_PATH" -out "${LEGO_CERT_PATH%crt}pfx"'
    return f"RELOAD_HOOK='{export} {files}'"


@pytest.mark.parametrize("password", ["changeit", "other"])
@pytest.mark.on_each_lego
def test_a_hook_may_rework_the_pfx(lab, host, password):
    configure(host, ZONE, f"LEGO_FLAGS=--pfx {exporting_hook(password)}")
    assert renew(host).ends(0) == run(lab, host).ends(0) == status(host, "-q").ends(0) == ""
    configure(host, ZONE, "LEGO_FLAGS=--pfx")
    assert run(lab, host, "--force").ends(0) == ""
    assert_pfx_is_fresh(host, b"changeit")
    assert lab.ca.orders() == 2


@pytest.mark.on_each_lego
def test_a_pfx_that_a_hook_exports_stops_nothing_in_a_folder_that_is_taken_over(lab, host):
    by_hand(host)
    export_pfx(host, "changeit")
    configure(host, ZONE, exporting_hook("changeit"))
    assert run(lab, host, "--force").ends(0) == status(host, "-q").ends(0) == ""
    assert_pfx_is_fresh(host, b"changeit")
    assert lab.ca.orders() == 2


def test_a_doubtful_pfx_is_reported_past_a_renewal_until_its_password_is_given(lab, host):
    by_hand(host, "--pfx", "--pfx.pass=hush")
    first = file(host, ".pfx").read_bytes()
    configure(host, ZONE)
    run(lab, host, "--force").ends(1, "Cannot tell whether lego made", "--pfx.pass")
    assert (reloads(host), file(host, ".pfx").read_bytes()) == (1, first)
    status(host, "-q").ends(0, "Cannot tell whether lego made")
    configure(host, ZONE, "LEGO_FLAGS=--pfx.pass=hush")
    assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, b"hush")


@pytest.mark.parametrize("trouble", ["mounted", "without its key", "emoji"])
def test_a_side_file_that_cannot_be_written_is_left_and_reported_until_it_can(lab, host, trouble):
    configure(host, ZONE, "LEGO_FLAGS='--pem --pfx'")
    renew(host).ends(0)
    path = file(host, ".pfx" if trouble == "emoji" else ".pem")
    if trouble == "mounted":
        network.run("mount", "--bind", path, path)
        cause = f"Cannot replace {path}"
    elif trouble == "emoji":
        configure(host, ZONE, "LEGO_FLAGS='--pem --pfx --pfx.pass=🔑'")
        cause = "emoji"
    else:
        path.write_bytes(file(host, ".crt").read_bytes())
        cause = f"{path}, which no longer has one"
    first = path.read_bytes()
    try:
        run(lab, host, "--force").ends(1, cause)
        run(lab, host).ends(1, cause)
        status(host, "-q").ends(0, cause)
    finally:
        subprocess.run(["umount", "--quiet", path])
    assert (lab.ca.orders(), reloads(host), path.read_bytes()) == (2, 2, first)

    configure(host, ZONE, "LEGO_FLAGS='--pem --pfx'")
    if trouble == "without its key":
        path.unlink()
    assert run(lab, host).ends(0) == ""
    assert_pfx_is_fresh(host, b"changeit")
    assert file(host, ".pem").read_bytes().startswith(file(host, ".crt").read_bytes())


def test_a_second_file_that_runs_first_leaves_the_first_names_files_alone(lab, host):
    by_hand(host)
    first = [file(host, extension).read_bytes() for extension in (".crt", ".key")]
    mail = configure(host, f"{WWW} {ZONE}").rename(host.directory / "lego-mail.conf")
    configure(host, ZONE, "LEGO_FLAGS=--reuse-key")
    lab.time_passes()
    assert host.start(BIN / "lego-renew", mail).ends(0) == renew(host).ends(0) == ""
    assert [file(host, extension).read_bytes() for extension in (".crt", ".key")] == first
    assert pki.names_in(file(host, ".crt", WWW)) == {ZONE, WWW}
    assert status(host, "-q").ends(0) == ""


@pytest.mark.parametrize(
    ("earlier", "later", "flags", "is_handed_over"),
    [
        ("trial.conf", "lego.conf", "", True),
        ("trial.conf", "lego.conf", "--reuse-key", False),
        ("app.conf", "mail.conf", "", False),
    ],
)
def test_a_trials_files_pass_to_the_scheduled_file_and_no_others_do(
    lab, host, earlier, later, flags, is_handed_over
):
    earlier = configure(host, ZONE, f"LEGO_FLAGS={flags}").rename(host.directory / earlier)
    host.start(BIN / "lego-renew", earlier).ends(0)
    first = file(host, ".crt").read_bytes()
    later = configure(host, f"{WWW} {ZONE}").rename(host.directory / later)
    lab.time_passes()
    assert host.start(BIN / "lego-renew", later).ends(0) == ""
    second = file(host, ".crt", WWW).read_bytes()
    assert file(host, ".crt").read_bytes() == (second if is_handed_over else first)


def test_the_earlier_names_files_catch_up_with_lego_by_hand_at_no_order(lab, host):
    for domains in (ZONE, f"{WWW} {ZONE}"):
        configure(host, domains, "LEGO_FLAGS=--pem")
        run(lab, host).ends(0)
    lab.time_passes()
    by_hand(host, "-d", ZONE, "--pem", first=WWW)
    status(host, "-q").ends(0, "earlier first name", "Run `lego-renew lego.conf`")
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    for extension in (".crt", ".key", ".pem"):
        assert file(host, extension).read_bytes() == file(host, extension, WWW).read_bytes()
    assert (lab.ca.orders(), reloads(host)) == (3, 3)


def test_a_relative_lego_path_is_refused_with_the_path_to_write(lab, host):
    by_hand(host)
    conf = configure(host, ZONE, "LEGO_PATH=lego")
    output = host.start(BIN / "lego-renew", conf, cwd="/").ends(1, "LEGO_PATH is relative")
    configure(host, ZONE, re.search(r"LEGO_PATH=\S+", output)[0])
    assert host.start(BIN / "lego-renew", conf, cwd="/").ends(0) == ""
    assert lab.ca.orders() == 1


def test_the_schedule_skips_the_sample_until_any_line_fills_it_in(lab, host):
    settings = configure(host, ZONE).read_text().replace("\n", " ")
    (host.directory / "freens").mkdir()
    conf = shutil.copy("packaging/lego.conf", host.directory / "freens/lego.conf")
    assert (renew_usual(host).ends(0), lab.ca.orders()) == ("", 0)
    conf.write_text(f"{conf.read_text()}{settings}\n")
    assert (renew_usual(host).ends(0), lab.ca.orders()) == ("", 1)
    conf.write_text(f"{settings} DOMAINS=$(true)\n")
    renew_usual(host).ends(1, "does not set DOMAINS")


@pytest.mark.parametrize(
    ("key", "cause"), [("", "No FreeNS API key"), ("x", "rejected the API key")]
)
def test_a_missing_or_rejected_key_is_one_line_before_the_ca_is_asked(lab, host, key, cause):
    configure(host, " ".join(f"n{number}.{ZONE}" for number in range(20)))
    host.write_secret("freens.ini", f"dns_freens_api_key = {key}\n")
    assert len(renew(host).ends(1, cause).splitlines()) == 1
    assert lab.ca.log.read_text() == ""


def test_an_api_that_fails_only_that_look_costs_no_renewal_and_an_idle_run_takes_none(lab, host):
    configure(host, ZONE)
    lab.api.fail("GET", 503, times=1)
    assert renew(host).ends(0) == ""
    lab.api.reset()
    lab.api.key = f"{KEY}2"
    assert (renew(host).ends(0), lab.api.requests) == ("", [])


@pytest.mark.on_each_lego
def test_when_lego_fails_the_cause_comes_first_and_once(lab, host):
    lego = host.write_secret("wrapper", f'#!/bin/sh\nexec {LEGO} "$@"\n')
    lego.chmod(0o700)  # it might supply a key, so lego does get to run
    configure(host, " ".join(f"n{number}.{ZONE}" for number in range(3)), lego=lego)
    lab.api.key = f"{KEY}2"
    output = renew(host).ends(1, "lego failed")
    assert output.startswith("error: lego.conf: FreeNS rejected the API key")
    assert len(output.splitlines()) < 8
    assert output.count("error: lego.conf: FreeNS rejected") == 1


@pytest.mark.on_each_lego
def test_the_folder_that_lego_says_to_back_up_exists(host):
    configure(host, ZONE)
    host.credentials.chmod(0o644)  # the warning makes it show lego's output
    output = renew(host).ends(0, "secure backup")
    assert re.search(r'directory at \\?"(.*?)\\?"', output)[1] == f"{host.directory}/lego/accounts"


def test_legos_snap_is_named_as_the_cause(host):
    snap = host.write_secret("snap", "#!/bin/sh\n")
    snap.chmod(0o700)
    (host.directory / "snap-lego").symlink_to(snap)
    configure(host, ZONE, lego=host.directory / "snap-lego")
    renew(host).ends(1, "is a snap")


@pytest.mark.on_old_libraries
@pytest.mark.on_each_lego
def test_pbmac1_takes_one_order_or_none(lab, host):
    configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.format PBMAC1'")
    if lego_knows("PBMAC1"):
        assert renew(host).ends(0) == run(lab, host).ends(0) == ""
        assert file(host, ".pfx").exists()
        assert lab.ca.orders() == 1
    else:
        renew(host).ends(1, "needs the format PBMAC1")
        assert lab.ca.orders() == 0
