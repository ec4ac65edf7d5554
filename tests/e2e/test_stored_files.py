"""What earlier releases stored still works. The files in format-* must never be edited."""

import json
import shutil
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import pkcs12

from certbot_dns_freens.certificate import read_certificate

from ..lab.api import KEY
from ..lab.daemons import Pebble
from ..lab.host import BIN, LEGO
from ..lab.lego_renew import (
    assert_pfx_is_fresh,
    configure,
    export_pfx,
    reloads,
    renew,
    status,
    wrapper,
)
from ..lab.world import ZONE

STORED = Path(__file__).with_name("format-1")
NOTE = f"lego/lego-renew/_.{ZONE}.json"
FORMAT_4 = STORED.with_name("format-4")
FORMAT_5 = STORED.with_name("format-5")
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
@pytest.mark.parametrize("release", [1, 2, 3, 4, 5])
def test_lego_conf_its_folder_and_its_note_are_taken_over(lab, host, release, program):
    host.lego(f"*.{ZONE}").ends(0)  # no release added to lego's own files, but for the note
    first = host.lego_certificate.read_bytes()
    folder = STORED.with_name(f"format-{release}")
    text = (folder / "lego.conf").read_text()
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


@pytest.mark.on_each_lego
@pytest.mark.parametrize("maker", ["lego", "owner"])
def test_of_the_formats_in_a_note_of_format_4_only_legos_stay_fresh(lab, host, maker):
    configure(host, f"*.{ZONE}", FORMAT_4_FLAGS)
    renew(host).ends(0)
    certificate = host.lego_certificate
    pem, pfx = certificate.with_suffix(".pem"), certificate.with_suffix(".pfx")
    store_note(FORMAT_4 / "note.json", certificate, host.directory / NOTE)
    if maker == "owner":  # that note lists any file that it saw
        pem.write_bytes(certificate.read_bytes())
        pfx.write_bytes(b"an export")
    first = certificate.read_bytes()
    configure(host, f"*.{ZONE}", "LEGO_FLAGS=--pfx.pass=hush")
    assert renew(host).ends(0) == ""
    assert certificate.read_bytes() == first
    lab.time_passes()
    assert renew(host, "--force").ends(0) == ""
    if maker == "owner":
        assert pem.read_bytes() == first
        assert pfx.read_bytes() == b"an export"
    else:
        assert pem.read_bytes().startswith(certificate.read_bytes())
        in_pfx = pkcs12.load_key_and_certificates(pfx.read_bytes(), b"hush")[1]
        assert in_pfx.serial_number == int(read_certificate(certificate).serial, 16)


def test_a_ready_folder_of_format_4_is_installed_with_no_new_order(lab, host):
    configure(host, f"*.{ZONE}", FORMAT_4_FLAGS)
    renew(host).ends(0)
    issued = host.lego_certificate.read_bytes()
    ready = shutil.copytree(FORMAT_4 / "ready", host.directory / "lego/lego-renew/ready")
    store_note(ready / "note.json", host.lego_certificate, ready / "note.json")
    host.lego_certificate.parent.rename(ready / "certificates")
    assert renew(host).ends(0) == ""
    assert host.lego_certificate.read_bytes() == issued
    assert reloads(host) == 2
    assert status(host, "-q").ends(0) == ""


@pytest.mark.on_each_lego
@pytest.mark.parametrize(
    ("sample", "flags"),
    [
        (FORMAT_4 / "note.json", FORMAT_4_FLAGS),
        (FORMAT_5 / "record.json", "LEGO_FLAGS=--pfx.pass=hush"),
    ],
    ids=["format 4", "format 5"],
)
def test_files_that_a_hook_has_reworked_stay_legos_at_no_order(lab, host, sample, flags):
    configure(host, f"*.{ZONE}", FORMAT_4_FLAGS)
    renew(host).ends(0)
    certificate = host.lego_certificate
    store_note(sample, certificate, host.directory / NOTE)
    pem = certificate.with_suffix(".pem")
    pem.write_bytes(certificate.with_suffix(".key").read_bytes() + certificate.read_bytes())
    export_pfx(host, "the hook's", f"_.{ZONE}")
    configure(host, f"*.{ZONE}", flags)
    assert renew(host).ends(0) == status(host, "-q").ends(0) == ""
    assert lab.ca.orders() == 1
    lab.time_passes()
    assert renew(host, "--force").ends(0) == ""
    assert pem.read_bytes().startswith(certificate.read_bytes())
    assert_pfx_is_fresh(host, b"hush", f"_.{ZONE}")
