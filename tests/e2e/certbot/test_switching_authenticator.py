"""Switching a certbot certificate to FreeNS must change only its authenticator."""

import os
import re
import shlex
from pathlib import Path

import configobj
import pytest

from ...lab.world import ZONE
from ..common import status

pytestmark = pytest.mark.on_each_certbot

UNCHANGED_OPTIONS = ["rsa_key_size", "reuse_key", "pre_hook", "post_hook", "installer", "server"]


def documented_command():
    """Return the `certbot renew` command in docs/moving-in.md, for the lab's certificate."""
    text = Path("docs/moving-in.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(r"^certbot renew .*", text, re.MULTILINE)[0].replace(ZONE, "lab"))


@pytest.mark.parametrize("authenticator", ["manual", "webroot"])
def test_switching_authenticator_keeps_key_hooks_installer_and_ca(lab, host, authenticator):
    flags = ["--key-type=rsa", "--rsa-key-size=4096", "--reuse-key", "--installer=null"]
    flags += [f"--{kind}-hook=/bin/echo {kind} >>ran" for kind in ("pre", "deploy", "post")]
    host.issue_by_hooks([ZONE], *flags).ends(0)
    conf = configobj.ConfigObj(str(host.directory / "etc/renewal/lab.conf"))
    before = conf["renewalparams"]
    del before["manual_auth_hook"], before["manual_cleanup_hook"]
    if authenticator == "webroot":
        before.update(
            {"authenticator": "webroot", "pref_challs": ["http-01"], "webroot_path": ["/srv"]}
        )
    conf.write()
    key = host.certificate.with_name("privkey.pem").read_bytes()
    first = host.certificate.read_bytes()
    if authenticator == "manual":
        status(host).ends(1, "certbot cannot renew it", shlex.join(documented_command()))

    env = {"FREENS_CREDENTIALS": host.credentials}
    lab.time_passes()
    host.certbot(*documented_command()[1:], env=env).ends(0)
    assert host.certificate.read_bytes() != first
    assert host.certificate.with_name("privkey.pem").read_bytes() == key
    after = configobj.ConfigObj(conf.filename)["renewalparams"]
    assert after["authenticator"] == "dns-freens"
    assert {name: after[name] for name in UNCHANGED_OPTIONS} == {
        name: before[name] for name in UNCHANGED_OPTIONS
    }
    assert status(host, "-q").ends(0) == ""

    (host.directory / "ran").unlink()
    lab.time_passes()
    host.certbot("renew", "-q", "--force-renewal", "--no-random-sleep-on-renew").ends(0)
    assert os.listdir(host.directory / "etc/renewal") == ["lab.conf"]
    assert (host.directory / "ran").read_text().split() == ["pre", "deploy", "post"]
    assert host.certificate.with_name("privkey.pem").read_bytes() == key
