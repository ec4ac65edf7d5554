"""Bare Debian systems, booted with systemd inside the lab. `tests/dist/run` prepares their base."""

import fcntl
import os
import re
import secrets
import shutil
import signal
from pathlib import Path

import pytest
import requests

from ..lab import network
from ..lab.api import KEY
from ..lab.daemons import wait_until
from . import recipes

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# The only two programs replaced: nobody is at the keyboard, and mail has nowhere to go.
# The .pyz has a CA list of its own inside, so it has to be told of the lab's.
EDITOR = f"""#!/bin/sh
case $1 in *.ini) cat /key >"$1" ;;
*.conf) echo REQUESTS_CA_BUNDLE={BUNDLE} >>"$1"
sed -i 's/^EMAIL=""/EMAIL=you@example.com/; s/^DOMAINS=""/DOMAINS="*.dev.example.com"/' "$1" ;; esac
"""
NEVER = "[Timer]\nOnCalendar=\nOnCalendar=2099-01-01\n"
SENDMAIL = '#!/bin/sh\nmkdir -p /mail && cat >"/mail/$(date +%s%N)"\n'
# Each system gets a control group of its own, below the one that the tests run in.
BOOT = """
mount -t cgroup2 none /sys/fs/cgroup
group=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/$1
mkdir "$group"
trap 'find "$group" -depth -type d -delete' EXIT
sh -c 'echo $$ >"$0/cgroup.procs" && exec "$@"' "$group" systemd-nspawn --quiet --boot \\
    --keep-unit --register=no --resolv-conf=off --timezone=off --link-journal=no \\
    --console=passive -M "$1" -D "$2"
"""


class Machine:
    def __init__(self, lab, host, directory, base, has_mailer):
        self._lab, self._host = lab, host
        self.root = directory / "root"
        # Copying and deleting a whole system would take longer than most tests.
        network.run("mount", "-t", "tmpfs", "changes", directory)
        for name in ("root", "upper", "work"):
            (directory / name).mkdir()
        layers = f"lowerdir={base},upperdir={directory}/upper,workdir={directory}/work"
        network.run("mount", "-t", "overlay", "-o", layers, "system", self.root)
        self.write("etc/resolv.conf", lab.network.resolv_conf.read_text())
        self.write("key", f"dns_freens_api_key = {KEY}\n")
        self.write("usr/bin/editor", EDITOR)
        if has_mailer:
            self.write("usr/sbin/sendmail", SENDMAIL)
        # The tests start the services themselves, so no timer may do so in between.
        self.write("etc/systemd/system/timer.d/never.conf", NEVER)
        name = "lab-" + secrets.token_hex(4)
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SYSTEMD_NSPAWN_LOCK": 0}
        self._boot = host.start(
            "unshare", "-m", "sh", "-ec", BOOT, "boot", name, self.root, env=environment
        )
        wait_until(self._find_init, "the system to boot", 90)
        self.shell(
            "until systemctl is-system-running | grep -E 'running|degraded'; do sleep 1; done"
        )

    def _find_init(self):
        assert self._boot.poll() is None, self._boot.output
        self._init = self._boot.pid
        for _ in range(2):  # the shell's child is nspawn, and its child the system's process 1
            children = Path(f"/proc/{self._init}/task/{self._init}/children").read_text().split()
            if not children:
                return False
            self._init = int(children[-1])
        return Path(f"/proc/{self._init}/comm").read_text() == "systemd\n"

    def stop(self, save_as=None):
        os.kill(self._init, signal.SIGKILL)
        self._boot.wait(30)
        if save_as:
            network.run("cp", "-a", self.root, save_as)
        network.run("umount", "--lazy", self.root.parent)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)

    def start(self, *command, env):
        issuer = requests.get("https://ca.example.net:15000/roots/0", timeout=30).text
        bundles = self.root.glob("opt/*/lib/*/site-packages/certifi/cacert.pem")
        for bundle in [self.root / BUNDLE[1:], *bundles]:
            bundle.write_text(self._lab.authority_pem.read_text() + issuer)
        self._lab.time_passes()
        enter = [
            shutil.which("nsenter"),
            "--target",
            self._init,
            "--mount",
            "--pid",
            "--uts",
            "--ipc",
            "--root",
            "--wd",
        ]
        return self._host.start(*enter, *command, env=env)

    def shell(self, script, status=0):
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
        env |= {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": "/wheels", "PIP_COMPILE": 0}
        env |= {"DEBIAN_FRONTEND": "noninteractive", "REQUESTS_CA_BUNDLE": BUNDLE}
        return self.start("/bin/sh", "-ec", f"cd /checkout\n{script}", env=env).ends(
            status, seconds=400
        )

    def follow(self, page, *headings, variables=""):
        """Run the shell blocks under these headings as they are written. Questions get Enter."""
        for heading in headings:
            assert recipes.blocks(page, heading), f"{page} has no recipe under {heading}"
            for block in recipes.blocks(page, heading):
                self.shell(f"{variables}\necho | {{\n{block}}}")
            recipes.note_followed(page, heading)

    def hide_systemd(self):
        self.shell("mv /run/systemd/system /run/systemd/hidden")

    def run_job(self, name, status=0):
        """Run a job as its schedule would, and return the mails that this has brought."""
        # Debian's own entry for certbot stands down under systemd.
        if name != "certbot" and (self.root / f"etc/cron.d/{name}").exists():
            printed = self.run_cron_entry(name).ends(status)
            return self.mails() + ([f"From cron: {printed}"] if printed else [])
        self.shell(f"systemctl is-active --quiet {name}.timer")
        self.shell(f"systemctl start {name}", status)
        return self.mails()

    def run_cron_entry(self, name, **changes):
        lines = (self.root / f"etc/cron.d/{name}").read_text().splitlines()
        variables = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
        [command] = [line.split(maxsplit=6)[6] for line in lines if line[:1].isdigit()]
        assert "%" not in command  # cron would cut the line there
        bare = {"HOME": "/root", "LOGNAME": "root", "SHELL": "/bin/sh"}
        env = bare | variables | {"MAX_DELAY": "0"} | changes
        return self.start("/bin/sh", "-c", command, env=env)

    def mails(self):
        """The messages since the last call, once systemd has no more to send."""
        self.shell("while systemctl list-jobs | grep -q freens; do sleep 0.1; done")
        messages = []
        for path in sorted(self.root.glob("mail/*")):
            messages.append(" ".join(path.read_text().split()))
            path.unlink()
        return messages

    def log_in(self):
        """What a login at a terminal shows."""
        self.write("root/.profile", "echo logged in; exit\n")
        screen = self.shell("script --quiet --command 'login -f root' /dev/null")
        assert "logged in" in screen
        return screen

    def follow_login_line(self, job, status):
        """Run the command that a login shows for a job."""
        command = re.search(f"{job} needs attention. As root, run: (.*)", self.log_in())[1]
        return " ".join(self.shell(command.strip(), status).split())


@pytest.fixture
def boot(lab, host, tmp_path_factory):
    # So that the manual's own addresses lead to these systems, which share the lab's network.
    network.run("ip", "route", "replace", "local", "192.0.2.0/24", "dev", "lo")
    machines = []

    def installed_base():
        """A system on which the script has run and the key is stored. The workers share it."""
        base = Path(f"{os.environ['DEBIAN_ROOT']}-installed")
        with base.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not base.exists():
                machine = boot(has_mailer=False)
                machine.shell("packaging/install && editor /etc/freens/credentials.ini")
                machines.pop().stop(save_as=base)
        return base

    def boot(has_mailer=True, is_installed=False):
        base = installed_base() if is_installed else os.environ["DEBIAN_ROOT"]
        machines.append(Machine(lab, host, tmp_path_factory.mktemp("machine"), base, has_mailer))
        return machines[-1]

    yield boot
    places = "/etc /var/log /var/lib/le* /var/lib/freens* /checkout"
    search = f'grep -rlsF "$(cut -d" " -f3 /key)" {places} || true'
    try:
        holders = {path for machine in machines for path in machine.shell(search).split()}
    finally:
        for machine in machines:
            machine.stop()
    assert holders <= {"/etc/freens/credentials.ini"}
