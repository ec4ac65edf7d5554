"""What owners do around `lego-renew`: hooks, further settings files, and lego by hand."""

import re
import shutil

import pytest

from ...lab import pki
from ...lab.api import KEY
from ...lab.certbot_directory import add
from ...lab.host import BIN, LEGO
from ...lab.lego_renew import (
    by_hand,
    configure,
    file,
    reloads,
    renew,
    renew_usual,
    run,
    status,
    store,
)
from ...lab.stored import by_lego_renew, issue_once
from ...lab.world import ZONE

WWW = f"www.{ZONE}"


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


def test_a_file_with_a_schedule_of_its_own_keeps_its_first_name(lab, host):
    app = configure(host, ZONE).rename(host.directory / "app.conf")
    host.start(BIN / "lego-renew", app).ends(0)
    key = file(host, ".key").read_bytes()
    configure(host, f"{WWW} {ZONE}")
    assert run(lab, host).ends(0) == ""
    assert pki.names_in(file(host, ".crt", WWW)) == {ZONE, WWW}

    configure(host, ZONE, "LEGO_FLAGS='-k rsa2048'")
    for _ in range(2):
        renew(host).ends(1, f"belongs to {app}")
    assert (file(host, ".key").read_bytes(), lab.ca.orders()) == (key, 2)
    app.unlink()
    assert run(lab, host).ends(0) == ""


def test_a_link_to_the_settings_may_be_pointed_at_a_new_copy(lab, host):
    issue_once(lab, host, by_lego_renew)
    for release in ("1.conf", "2.conf"):
        configure(host, ZONE).rename(host.directory / release)
        (host.directory / "lego.conf").symlink_to(release)
        assert renew(host).ends(0) == ""
        (host.directory / "lego.conf").unlink()


@pytest.mark.parametrize("other", ["lego's", "certbot's", "none"])
def test_a_link_is_written_through_unless_it_leads_to_another_certificate(lab, host, other):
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


def test_the_earlier_names_files_catch_up_with_lego_by_hand_at_no_order(lab, host):
    for domains in (ZONE, f"{WWW} {ZONE}"):
        configure(host, domains, "LEGO_FLAGS=--pem")
        run(lab, host).ends(0)
    lab.time_passes()
    by_hand(host, "-d", ZONE, "--pem", first=WWW)
    status(host, "-q").ends(
        0, "earlier main domain", "To update the copy, run: lego-renew lego.conf"
    )
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    for extension in (".crt", ".key", ".pem"):
        assert file(host, extension).read_bytes() == file(host, extension, WWW).read_bytes()
    assert (lab.ca.orders(), reloads(host)) == (3, 3)

    file(host, ".key").write_bytes(store(host, "backup", [ZONE])[1].read_bytes())
    assert renew(host).ends(0) == ""
    assert file(host, ".key").read_bytes() == file(host, ".key", WWW).read_bytes()
    assert (lab.ca.orders(), reloads(host)) == (3, 4)


def test_a_relative_lego_path_is_refused_with_the_path_to_write(lab, host):
    by_hand(host)
    conf = configure(host, ZONE, "LEGO_PATH=lego")
    output = host.start(BIN / "lego-renew", conf, cwd="/").ends(1, "is a relative path")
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
    conf.unlink()
    assert renew_usual(host).ends(0) == ""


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
