"""What earlier releases stored still works. The files in format-* must never be edited."""

import json
from pathlib import Path

import pytest

from certbot_dns_freens.certificate import read_certificate

from ..lab.api import KEY
from ..lab.daemons import Pebble
from ..lab.host import BIN, LEGO
from ..lab.world import ZONE
from .test_lego_note import wrapper

STORED = Path(__file__).with_name("format-1")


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
@pytest.mark.parametrize("release", [1, 2, 3])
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
    conf = host.write_secret("lego.conf", text)
    if release == 3:
        note = json.loads((folder / "note.json").read_text())
        note["serial"] = read_certificate(host.lego_certificate).serial
        (host.directory / "lego/lego-renew").mkdir()
        (host.directory / f"lego/lego-renew/_.{ZONE}.json").write_text(json.dumps(note))
    assert host.start(BIN / "lego-renew", conf).ends(0) == ""
    assert host.lego_certificate.read_bytes() == first
    assert host.start(BIN / "freens-acme", "status", "-q", "--lego-conf", conf).ends(0) == ""
    lab.time_passes()
    assert host.start(BIN / "lego-renew", "--force", conf).ends(0) == ""
    assert host.lego_certificate.read_bytes() != first
