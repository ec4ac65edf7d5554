"""Tests of `lego-renew` with hooks, several config files, and manual runs of lego."""

import re
import shutil

import pytest

from ...lab import pki
from ...lab.api import KEY
from ...lab.certbot_directory import add
from ...lab.host import BIN, LEGO
from ...lab.lego_renew import (
    configure,
    file,
    reloads,
    renew,
    renew_default_configs,
    run,
    run_lego_manually,
    status,
    store,
)
from ...lab.stored import by_lego_renew, issue_once
from ...lab.world import ZONE

WWW = f"www.{ZONE}"


def test_config_does_not_overwrite_files_of_main_domain_of_another_config(lab, host):
    run_lego_manually(host)
    first = [file(host, extension).read_bytes() for extension in (".crt", ".key")]
    mail = configure(host, f"{WWW} {ZONE}").rename(host.directory / "lego-mail.conf")
    configure(host, ZONE, "LEGO_FLAGS=--reuse-key")
    lab.time_passes()
    assert host.start(BIN / "lego-renew", mail).ends(0) == renew(host).ends(0) == ""
    assert [file(host, extension).read_bytes() for extension in (".crt", ".key")] == first
    assert pki.names_in(file(host, ".crt", WWW)) == {ZONE, WWW}
    assert status(host, "-q").ends(0) == ""


def test_certificate_of_separately_run_config_is_not_overwritten(lab, host):
    app = configure(host, ZONE).rename(host.directory / "app.conf")
    host.start(BIN / "lego-renew", app).ends(0)
    key = file(host, ".key").read_bytes()
    configure(host, f"{WWW} {ZONE}")
    assert run(lab, host).ends(0) == ""
    assert pki.names_in(file(host, ".crt", WWW)) == {ZONE, WWW}

    configure(host, ZONE, "LEGO_FLAGS='-k rsa2048'")
    for _ in range(2):
        renew(host).ends(1, f"belongs to another config file, {app}")
    assert (file(host, ".key").read_bytes(), lab.ca.orders()) == (key, 2)
    app.unlink()
    assert run(lab, host).ends(0) == ""


def test_config_symlink_can_be_pointed_to_new_copy(lab, host):
    issue_once(lab, host, by_lego_renew)
    for release in ("1.conf", "2.conf"):
        configure(host, ZONE).rename(host.directory / release)
        (host.directory / "lego.conf").symlink_to(release)
        assert renew(host).ends(0) == ""
        (host.directory / "lego.conf").unlink()


@pytest.mark.parametrize("other", ["lego's", "certbot's", "none"])
def test_symlink_target_is_updated_unless_it_belongs_to_another_certificate(lab, host, other):
    issue_once(lab, host, by_lego_renew)
    targets = [file(host, extension) for extension in (".crt", ".key")]
    if other == "certbot's":
        add(host, names=[ZONE])
        targets = [host.directory / f"etc/live/site/{kind}.pem" for kind in ("cert", "privkey")]
    elif other == "none":
        targets = store(host, "site", [WWW])
    for extension, target in zip((".crt", ".key"), targets):
        file(host, extension, WWW).symlink_to(target)
    before = [path.read_bytes() for path in targets]
    configure(host, WWW)
    assert run(lab, host, "--force").ends(0) == ""
    assert pki.names_in(file(host, ".crt", WWW)) == {WWW}
    is_kept = [path.read_bytes() == content for path, content in zip(targets, before)]
    assert is_kept == [other != "none"] * 2


def test_files_of_earlier_main_domain_are_updated_without_order_after_manual_lego_run(lab, host):
    for domains in (ZONE, f"{WWW} {ZONE}"):
        configure(host, domains, "LEGO_FLAGS=--pem")
        run(lab, host).ends(0)
    lab.time_passes()
    run_lego_manually(host, "-d", ZONE, "--pem", first=WWW)
    status(host, "-q").ends(
        0,
        f"/certificates/{ZONE}.crt and its private key) is out of date",
        "To update the copy, run: lego-renew lego.conf",
    )
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    for extension in (".crt", ".key", ".pem"):
        assert file(host, extension).read_bytes() == file(host, extension, WWW).read_bytes()
    assert (lab.ca.orders(), reloads(host)) == (3, 3)

    file(host, ".key").write_bytes(store(host, "backup", [ZONE])[1].read_bytes())
    assert renew(host).ends(0) == ""
    assert file(host, ".key").read_bytes() == file(host, ".key", WWW).read_bytes()
    assert (lab.ca.orders(), reloads(host)) == (3, 4)


def test_relative_lego_path_is_refused_and_suggested_path_works(lab, host):
    run_lego_manually(host)
    conf = configure(host, ZONE, "LEGO_PATH=lego")
    output = host.start(BIN / "lego-renew", conf, cwd="/").ends(1, "is a relative path")
    configure(host, ZONE, re.search(r"LEGO_PATH=\S+", output)[0])
    assert host.start(BIN / "lego-renew", conf, cwd="/").ends(0) == ""
    assert lab.ca.orders() == 1


def test_sample_config_is_skipped_until_it_is_filled_in(lab, host):
    settings = configure(host, ZONE).read_text().replace("\n", " ")
    (host.directory / "freens").mkdir()
    conf = shutil.copy("packaging/lego.conf", host.directory / "freens/lego.conf")
    assert (renew_default_configs(host).ends(0), lab.ca.orders()) == ("", 0)
    conf.write_text(f"{conf.read_text()}{settings}\n")
    assert (renew_default_configs(host).ends(0), lab.ca.orders()) == ("", 1)
    conf.write_text(f"{settings} DOMAINS=$(true)\n")
    renew_default_configs(host).ends(1, "does not set DOMAINS")
    conf.unlink()
    assert renew_default_configs(host).ends(0) == ""


@pytest.mark.parametrize(
    ("key", "cause"), [("", "No FreeNS API key"), ("x", "rejected the API key")]
)
def test_missing_or_rejected_api_key_is_reported_in_one_line_before_ca_is_contacted(
    lab, host, key, cause
):
    configure(host, " ".join(f"n{number}.{ZONE}" for number in range(20)))
    host.write_secret("freens.ini", f"dns_freens_api_key = {key}\n")
    assert len(renew(host).ends(1, cause).splitlines()) == 1
    assert lab.ca.log.read_text() == ""


def test_api_error_during_key_check_is_ignored_and_idle_run_makes_no_api_request(lab, host):
    configure(host, ZONE)
    lab.api.fail("GET", 503, times=1)
    assert renew(host).ends(0) == ""
    lab.api.reset()
    lab.api.key = f"{KEY}2"
    assert (renew(host).ends(0), lab.api.requests) == ("", [])


@pytest.mark.on_each_lego
def test_cause_of_lego_failure_is_printed_first_and_only_once(lab, host):
    lego = host.write_secret("wrapper", f'#!/bin/sh\nexec {LEGO} "$@"\n')
    # A wrapper may supply the API key, so lego-renew skips its own check and runs lego.
    lego.chmod(0o700)
    configure(host, " ".join(f"n{number}.{ZONE}" for number in range(3)), lego=lego)
    lab.api.key = f"{KEY}2"
    output = renew(host).ends(1, "lego failed")
    assert output.startswith("error: lego.conf: FreeNS rejected the API key")
    assert len(output.splitlines()) < 8
    assert output.count("error: lego.conf: FreeNS rejected") == 1


@pytest.mark.on_each_lego
def test_backup_advice_of_lego_shows_real_accounts_directory(host):
    configure(host, ZONE)
    host.credentials.chmod(0o644)  # The warning about this makes lego-renew show lego's output.
    output = renew(host).ends(0, "secure backup")
    assert re.search(r'directory at \\?"(.*?)\\?"', output)[1] == f"{host.directory}/lego/accounts"


def test_snap_of_lego_is_reported_as_unusable(host):
    snap = host.write_secret("snap", "#!/bin/sh\n")
    snap.chmod(0o700)
    (host.directory / "snap-lego").symlink_to(snap)
    configure(host, ZONE, lego=host.directory / "snap-lego")
    renew(host).ends(1, "is a snap")
