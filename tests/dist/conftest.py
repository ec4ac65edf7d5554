"""A fresh Debian system for each test, inside the lab. `tests/dist/run` prepares its base."""

import os
import re
import shutil
from pathlib import Path

import pytest

from ..lab import network
from ..lab.api import KEY

# The only two programs replaced: nobody is at the keyboard, and no systemd is running.
EDITOR = '#!/bin/sh\ncase $1 in *.ini) cat /key >"$1" ;; esac\n'
SYSTEMCTL = '#!/bin/sh\necho "$*" >>/systemctl.log\n'


class Machine:
    def __init__(self, lab, host, directory):
        self._lab, self._host = lab, host
        self.root = directory / "root"
        network.run("cp", "-RP", "--preserve=timestamps", os.environ["DEBIAN_ROOT"], self.root)
        for name in ("dev", "proc"):
            network.run("mount", "--rbind", f"/{name}", self.root / name)
        self.write("etc/resolv.conf", lab.network.resolv_conf.read_text())
        self.write("key", f"dns_freens_api_key = {KEY}\n")
        self.write("usr/bin/editor", EDITOR)
        self.write("usr/bin/systemctl", SYSTEMCTL)
        self.write("systemctl.log", "")

    def write(self, name, text):
        path = self.root / name
        path.unlink(missing_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def start(self, *command, env):
        bundles = self.root.glob("opt/*/lib/*/site-packages/certifi/cacert.pem")
        for bundle in [self.root / "etc/ssl/certs/ca-certificates.crt", *bundles]:
            shutil.copyfile(self._lab.authority_pem, bundle)
        self._lab.resolver.restart()  # time has passed
        return self._host.start(shutil.which("chroot"), self.root, *command, env=env)

    def shell(self, script):
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
        env |= {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": "/wheels", "DEBIAN_FRONTEND": "noninteractive"}
        # The .pyz has a CA list of its own inside.
        env["REQUESTS_CA_BUNDLE"] = "/etc/ssl/certs/ca-certificates.crt"
        return self.start("/bin/sh", "-ec", f"cd /checkout\n{script}", env=env).ends(0)

    def follow(self, page, *headings):
        """Run the shell blocks under these headings of a page, or all of them, as written."""
        for heading in headings or [None]:
            for block in code_blocks(page, "sh", heading):
                self.shell(block)

    def reloads(self):
        return (self.root / "systemctl.log").read_text().splitlines().count("reload nginx")


def code_blocks(page, language, heading=None):
    text = Path(page).read_text()
    if heading:
        text = re.split(r"\n#+ ", text.partition(f"# {heading}\n")[2])[0]
    blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert blocks, f"{page} has no recipe under {heading}"
    return blocks


@pytest.fixture
def machine(lab, host, tmp_path_factory):
    machine = Machine(lab, host, tmp_path_factory.mktemp("machine"))
    yield machine
    places = "/etc /var/log /var/lib/le* /checkout"
    holders = machine.shell(f'grep -rlsF "$(cut -d" " -f3 /key)" {places} || true')
    assert holders.split() == ["/etc/freens/credentials.ini"]
