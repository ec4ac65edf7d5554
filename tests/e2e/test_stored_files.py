"""What the first release stored still works. The files in format-1 must never be edited."""

from pathlib import Path

import pytest

from ..lab.api import KEY
from ..lab.host import BIN, LEGO
from ..lab.world import ZONE

STORED = Path(__file__).with_name("format-1")


def stored(host, name):
    text = (STORED / name).read_text().replace("@KEY@", KEY)
    return text.replace("@HOME@", str(host.directory)).replace("@BIN@", str(BIN))


@pytest.mark.parametrize("name", ["plugin.conf", "hooks.conf"])
def test_certbots_renewal_file_and_the_credentials(lab, host, name):
    host.issue([ZONE]).ends(0)
    host.write_secret("freens.ini", stored(host, "freens.ini"))
    (host.directory / "etc/renewal/lab.conf").write_text(stored(host, name))
    host.start(BIN / "freens-acme", "status", "--certbot-dir=etc").ends(0, f"names: {ZONE}", "key")
    first = host.certificate.read_bytes()
    lab.time_passes()
    assert host.renew().ends(0) == ""
    assert host.certificate.read_bytes() != first


def test_lego_conf_and_what_the_first_lego_renew_made_with_it(lab, host):
    text = stored(host, "lego.conf")
    for usual, here in {
        "/usr/bin/lego": LEGO,
        "/var/lib/lego": host.directory / "lego",
        "/usr/local/bin/lego-freens.pyz": BIN / "lego-freens",
        "/etc/freens/credentials.ini": host.credentials,
        "/etc/freens/reload": "/bin/true",
    }.items():
        text = text.replace(usual, str(here))
    conf = host.write_secret("lego.conf", text)
    env = {"PATH": "/usr/bin:/bin"}
    host.start(STORED / "lego-renew", conf, env=env).ends(0)
    first = host.lego_certificate.read_bytes()
    for program in (BIN / "lego-renew", Path("packaging/lego-renew").absolute()):
        assert host.start(program, conf, env=env).ends(0) == ""
    assert host.lego_certificate.read_bytes() == first
    assert host.start(BIN / "freens-acme", "status", "-q", "--lego-conf", conf).ends(0) == ""
    lab.time_passes()
    assert host.start(program, "--force", conf, env=env).ends(0) == ""
    assert host.lego_certificate.read_bytes() != first
