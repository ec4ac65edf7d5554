"""Files that earlier releases stored must still work. Never edit the files in format-*."""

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
from ..common import daily_check, store_unknown_certificate, write_status_ini

STORED = Path(__file__).with_name("format-1")
RECORD = f"lego/lego-renew/_.{ZONE}.json"
FORMAT_4 = STORED.with_name("format-4")
FORMAT_5 = STORED.with_name("format-5")
FORMAT_6 = STORED.with_name("format-6")
FORMAT_7 = STORED.with_name("format-7")
FORMAT_4_FLAGS = "LEGO_FLAGS='--pem --pfx --pfx.pass=hush'"


def store_record(sample, certificate, path):
    """Write a sample issuance record to `path`, with the serial number of `certificate`.

    The samples include no certificate of their own, because it would expire.
    """
    note = json.loads(sample.read_text()) | {"serial": read_certificate(certificate).serial}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(note))


def stored(host, name):
    text = (STORED / name).read_text().replace("@KEY@", KEY)
    return text.replace("@HOME@", str(host.directory)).replace("@BIN@", str(BIN))


@pytest.mark.parametrize("name", ["plugin.conf", "hooks.conf"])
def test_certbot_renews_with_renewal_configuration_and_credentials_of_format_1(lab, host, name):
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
def test_lego_renew_accepts_config_and_directory_of_each_release(lab, host, release, program):
    # Apart from the issuance record, no release has added anything to lego's own files.
    host.lego(f"*.{ZONE}").ends(0)
    first = host.lego_certificate.read_bytes()
    directory = STORED.with_name(f"format-{release}")
    text = (directory / "lego.conf").read_text()
    text = text.replace("LEGO=lego\n", "LEGO=/usr/bin/lego\n")  # lego is not in the test's PATH.
    for default, here in {
        "you@example.com": "lab@example.com",
        "/usr/bin/lego": LEGO if program == "lego" else wrapper(host),
        "/var/lib/lego": host.directory / "lego",
        "/usr/local/bin/lego-freens.pyz": BIN / "lego-freens",
        "/etc/freens/credentials.ini": host.credentials,
        "/etc/freens/reload": "/bin/true",
    }.items():
        text = text.replace(default, str(here))
    if program == "lego":
        text += f"LEGO_SERVER={Pebble.DIRECTORY}\n"
    if release >= 4:  # From format 4 on, the sample leaves EMAIL and DOMAINS empty.
        text += f"EMAIL=lab@example.com DOMAINS='*.{ZONE}'\n"
    conf = host.write_secret("lego.conf", text)
    if release == 3:
        store_record(directory / "note.json", host.lego_certificate, host.directory / RECORD)
    assert host.start(BIN / "lego-renew", conf).ends(0) == ""
    assert host.lego_certificate.read_bytes() == first
    assert host.start(BIN / "freens-acme", "status", "-q", "--lego-conf", conf).ends(0) == ""
    lab.time_passes()
    assert host.start(BIN / "lego-renew", "--force", conf).ends(0) == ""
    assert host.lego_certificate.read_bytes() != first


def issue_with_pem_and_pfx(lab, host):
    configure(host, f"*.{ZONE}", FORMAT_4_FLAGS)
    renew(host).ends(0)


@pytest.mark.parametrize(
    "directory", [FORMAT_4, FORMAT_6, FORMAT_7], ids=["format 4", "format 6", "format 7"]
)
def test_ready_directory_of_older_release_is_installed_without_new_order(lab, host, directory):
    issue_once(lab, host, issue_with_pem_and_pfx)
    configure(host, f"*.{ZONE}", FORMAT_4_FLAGS)
    issued = host.lego_certificate.read_bytes()
    ready = shutil.copytree(directory / "ready", host.directory / "lego/lego-renew/ready")
    store_record(ready / "note.json", host.lego_certificate, ready / "note.json")
    host.lego_certificate.parent.rename(ready / "certificates")
    pem = file(host, ".pem", f"_.{ZONE}")
    # The stems.json of these samples lists the .pem file as not to be replaced.
    if directory != FORMAT_4:
        pem.parent.mkdir()
        pem.write_bytes(issued)
    (host.directory / "reloads").write_text("")
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    assert (host.lego_certificate.read_bytes(), reloads(host)) == (issued, 1)
    assert (pem.read_bytes() == issued) == (directory != FORMAT_4)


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
def test_older_record_causes_no_order_when_pem_and_pfx_were_changed_or_moved(lab, host, sample):
    issue_once(lab, host, issue_with_pem_and_pfx)
    certificate, orders = host.lego_certificate, lab.ca.orders()
    pem = certificate.with_suffix(".pem")
    pem.write_bytes(certificate.with_suffix(".key").read_bytes() + certificate.read_bytes())
    for flags in ("", FORMAT_4_FLAGS):
        store_record(sample, certificate, host.directory / RECORD)
        configure(host, f"*.{ZONE}", flags)
        assert renew(host).ends(0) == ""
        certificate.with_suffix(".pfx").unlink(missing_ok=True)  # A hook may have moved the file.
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    assert lab.ca.orders() == orders
    lab.time_passes()
    assert renew(host, "--force").ends(0) == ""
    assert pem.read_bytes().startswith(certificate.read_bytes())
    assert_pfx_is_fresh(host, b"hush", f"_.{ZONE}")


def test_status_ini_of_format_7_adds_its_endpoints_and_ignores_its_certificates(lab, host, nginx):
    lab.registrar["example.net."] += [f"site A {network.SPARE}"]
    lab.publish()
    files = store_unknown_certificate(host, ["site.example.net"])
    nginx(*((f"{network.SPARE}:{port}", "_", *files) for port in (443, 8443)))
    add(host, "old site", days=(90, -1))
    store(host, "_.old.example.com", ["*.old.example.com"], (90, -1))
    write_status_ini(host, (FORMAT_7 / "status.ini").read_text())
    trust = {"SSL_CERT_FILE": host.directory / "proxy-0/authority.pem"}
    report = json.loads(daily_check(host, "--json", **trust).ends(0))
    assert sorted(report["ignored"]) == ["_.old.example.com", "old site"]
    watched = sorted(each["source"] for each in report["certificates"])
    assert watched == ["site.example.net:443", "site.example.net:8443"]
