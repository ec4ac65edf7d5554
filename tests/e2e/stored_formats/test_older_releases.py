"""What earlier releases stored still works. The files in format-* must never be edited."""

import json
import shutil
from pathlib import Path

import pytest

from certbot_dns_freens.certificate import read_certificate

from ...lab import network
from ...lab.api import KEY
from ...lab.certbot_directory import add
from ...lab.daemons import Pebble
from ...lab.host import BIN, LEGO
from ...lab.lego_renew import (
    assert_pfx_is_fresh,
    configure,
    file,
    reloads,
    renew,
    status,
    store,
    wrapper,
)
from ...lab.stored import issue_once
from ...lab.world import ZONE
from ..common import daily_check, put_elsewhere, write_status_ini

STORED = Path(__file__).with_name("format-1")
NOTE = f"lego/lego-renew/_.{ZONE}.json"
FORMAT_4 = STORED.with_name("format-4")
FORMAT_5 = STORED.with_name("format-5")
FORMAT_6 = STORED.with_name("format-6")
FORMAT_7 = STORED.with_name("format-7")
FORMAT_4_FLAGS = "LEGO_FLAGS='--pem --pfx --pfx.pass=hush'"


def store_note(sample, certificate, path):
    """Store a sample as the note of this certificate. A sample certificate would expire."""
    note = json.loads(sample.read_text()) | {"serial": read_certificate(certificate).serial}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(note))


def stored(host, name):
    text = (STORED / name).read_text().replace("@KEY@", KEY)
    return text.replace("@HOME@", str(host.directory)).replace("@BIN@", str(BIN))


@pytest.mark.parametrize("name", ["plugin.conf", "hooks.conf"])
def test_certbots_renewal_file_and_the_credentials(lab, host, name):
    host.issue([ZONE]).ends(0)
    host.write_secret("freens.ini", stored(host, "freens.ini"))
    (host.directory / "etc/renewal/lab.conf").write_text(stored(host, name))
    host.start(BIN / "freens-acme", "status", "--all", "--certbot-dir=etc").ends(
        0, f"names: {ZONE}", "key"
    )
    first = host.certificate.read_bytes()
    lab.time_passes()
    assert host.renew().ends(0) == ""
    assert host.certificate.read_bytes() != first


@pytest.mark.parametrize("program", ["lego", "wrapper"])
@pytest.mark.parametrize("release", [1, 2, 3, 4, 5, 6, 7])
def test_lego_conf_its_folder_and_its_note_are_taken_over(lab, host, release, program):
    host.lego(f"*.{ZONE}").ends(0)  # no release added to lego's own files, but for the note
    first = host.lego_certificate.read_bytes()
    folder = STORED.with_name(f"format-{release}")
    text = (folder / "lego.conf").read_text()
    text = text.replace("LEGO=lego\n", "LEGO=/usr/bin/lego\n")  # the test has no PATH with lego
    for usual, here in {
        "you@example.com": "lab@example.com",
        "/usr/bin/lego": LEGO if program == "lego" else wrapper(host),
        "/var/lib/lego": host.directory / "lego",
        "/usr/local/bin/lego-freens.pyz": BIN / "lego-freens",
        "/etc/freens/credentials.ini": host.credentials,
        "/etc/freens/reload": "/bin/true",
    }.items():
        text = text.replace(usual, str(here))
    if program == "lego":
        text += f"LEGO_SERVER={Pebble.DIRECTORY}\n"
    if release >= 4:  # its sample is blank
        text += f"EMAIL=lab@example.com DOMAINS='*.{ZONE}'\n"
    conf = host.write_secret("lego.conf", text)
    if release == 3:
        store_note(folder / "note.json", host.lego_certificate, host.directory / NOTE)
    assert host.start(BIN / "lego-renew", conf).ends(0) == ""
    assert host.lego_certificate.read_bytes() == first
    assert host.start(BIN / "freens-acme", "status", "-q", "--lego-conf", conf).ends(0) == ""
    lab.time_passes()
    assert host.start(BIN / "lego-renew", "--force", conf).ends(0) == ""
    assert host.lego_certificate.read_bytes() != first


def with_side_files(lab, host):
    configure(host, f"*.{ZONE}", FORMAT_4_FLAGS)
    renew(host).ends(0)


@pytest.mark.parametrize(
    "folder", [FORMAT_4, FORMAT_6, FORMAT_7], ids=["format 4", "format 6", "format 7"]
)
def test_a_ready_folder_is_installed_with_no_new_order(lab, host, folder):
    issue_once(lab, host, with_side_files)
    configure(host, f"*.{ZONE}", FORMAT_4_FLAGS)
    issued = host.lego_certificate.read_bytes()
    ready = shutil.copytree(folder / "ready", host.directory / "lego/lego-renew/ready")
    store_note(ready / "note.json", host.lego_certificate, ready / "note.json")
    host.lego_certificate.parent.rename(ready / "certificates")
    pem = file(host, ".pem", f"_.{ZONE}")
    if folder != FORMAT_4:  # its list has the .pem as a file to leave
        pem.parent.mkdir()
        pem.write_bytes(issued)
    (host.directory / "reloads").write_text("")
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    assert (host.lego_certificate.read_bytes(), reloads(host)) == (issued, 1)
    assert (pem.read_bytes() == issued) == (folder != FORMAT_4)


@pytest.mark.on_each_lego
@pytest.mark.parametrize(
    "sample",
    [
        FORMAT_4 / "note.json",
        FORMAT_5 / "record.json",
        FORMAT_6 / "record.json",
        FORMAT_7 / "record.json",
    ],
    ids=["format 4", "format 5", "format 6", "format 7"],
)
def test_a_record_with_side_files_opens_with_no_order_whatever_became_of_them(lab, host, sample):
    issue_once(lab, host, with_side_files)
    certificate, orders = host.lego_certificate, lab.ca.orders()
    pem = certificate.with_suffix(".pem")
    pem.write_bytes(certificate.with_suffix(".key").read_bytes() + certificate.read_bytes())
    for flags in ("", FORMAT_4_FLAGS):
        store_note(sample, certificate, host.directory / NOTE)
        configure(host, f"*.{ZONE}", flags)
        assert renew(host).ends(0) == ""
        certificate.with_suffix(".pfx").unlink(missing_ok=True)  # as a hook may move it
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    assert lab.ca.orders() == orders
    lab.time_passes()
    assert renew(host, "--force").ends(0) == ""
    assert pem.read_bytes().startswith(certificate.read_bytes())
    assert_pfx_is_fresh(host, b"hush", f"_.{ZONE}")


def test_status_ini_of_format_7_adds_its_endpoints_and_ignores_its_certificates(lab, host, nginx):
    lab.registrar["example.net."] += [f"site A {network.SPARE}"]
    lab.publish()
    files = put_elsewhere(host, ["site.example.net"])
    nginx(*((f"{network.SPARE}:{port}", "_", *files) for port in (443, 8443)))
    add(host, "old site", days=(90, -1))
    store(host, "_.old.example.com", ["*.old.example.com"], (90, -1))
    write_status_ini(host, (FORMAT_7 / "status.ini").read_text())
    trust = {"SSL_CERT_FILE": host.directory / "proxy-0/authority.pem"}
    report = json.loads(daily_check(host, "--json", **trust).ends(0))
    assert sorted(report["ignored"]) == ["_.old.example.com", "old site"]
    watched = sorted(each["source"] for each in report["certificates"])
    assert watched == ["site.example.net:443", "site.example.net:8443"]
