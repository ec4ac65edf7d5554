"""The `boot` fixture, which boots minimal Debian systems with systemd inside the lab.

`tests/dist/run` builds the root file systems. Each booted system gets its own writable overlay on
one of them, and shares the lab's network.
"""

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
# Only two programs are faked. `editor` makes the edits that the manual asks the user to make, and
# `sendmail` saves each message in /mail. The editor also sets REQUESTS_CA_BUNDLE in lego.conf,
# because lego-freens.pyz has its own list of trusted CAs, which does not include the lab's CA.
EDITOR = f"""#!/bin/sh
case $1 in *.ini) cat /key >"$1" ;;
*.conf) echo REQUESTS_CA_BUNDLE={BUNDLE} >>"$1"
sed -i 's/^EMAIL=""/EMAIL=you@example.com/; s/^DOMAINS=""/DOMAINS="*.dev.example.com"/' "$1" ;; esac
"""
NEVER = "[Timer]\nOnCalendar=\nOnCalendar=2099-01-01\n"
SENDMAIL = '#!/bin/sh\nmkdir -p /mail && cat >"/mail/$(date +%s%N)"\n'
# Each system gets its own cgroup, below the cgroup that the tests run in.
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
    """A booted Debian system. Its files are under `root`, and the project is in /checkout."""

    def __init__(self, lab, host, directory, base, has_mailer):
        self._lab, self._host = lab, host
        self.root = directory / "root"
        # Use an overlay, because copying a whole system would take longer than most tests.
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
        # The tests start each job themselves, so stop the timers from also starting the jobs.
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
        for _ in range(2):  # The shell runs systemd-nspawn, which runs the system's init.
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
        """Run a script as root in /checkout, assert its exit status, and return its output."""
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
        env |= {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": "/wheels", "PIP_COMPILE": 0}
        env |= {"DEBIAN_FRONTEND": "noninteractive", "REQUESTS_CA_BUNDLE": BUNDLE}
        return self.start("/bin/sh", "-ec", f"cd /checkout\n{script}", env=env).ends(
            status, seconds=400
        )

    def follow(self, page, *headings, variables=""):
        """Run the `sh` code blocks under the given headings of a page of the manual.

        `variables` is shell code that runs before each block. If a command asks a question, it
        gets an empty line as the answer.
        """
        for heading in headings:
            assert recipes.blocks(page, heading), f"{page} has no recipe under {heading}"
            for block in recipes.blocks(page, heading):
                self.shell(f"{variables}\necho | {{\n{block}}}")
            recipes.note_followed(page, heading)

    def hide_systemd(self):
        """Make scripts believe that the system was not booted with systemd."""
        self.shell("mv /run/systemd/system /run/systemd/hidden")

    def run_job(self, name, status=0):
        """Run a job as its timer or cron entry would, and return the mails that were sent."""
        # Debian's cron entry for certbot does nothing on a system that runs systemd.
        if name != "certbot" and (self.root / f"etc/cron.d/{name}").exists():
            printed = self.run_cron_entry(name).ends(status)
            return self.mails() + ([f"From cron: {printed}"] if printed else [])
        # systemd refuses to start a unit more than five times in ten seconds, which a test can
        # reach on a fast machine. `reset-failed` restarts that count.
        self.shell(f"systemctl is-active --quiet {name}.timer && systemctl reset-failed {name}")
        self.shell(f"systemctl start {name}", status)
        return self.mails()

    def run_cron_entry(self, name, **changes):
        """Start the command of /etc/cron.d/NAME. `changes` overrides variables of that file."""
        lines = (self.root / f"etc/cron.d/{name}").read_text().splitlines()
        variables = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
        [command] = [line.split(maxsplit=6)[6] for line in lines if line[:1].isdigit()]
        assert "%" not in command  # cron treats % as the end of the command.
        bare = {"HOME": "/root", "LOGNAME": "root", "SHELL": "/bin/sh"}
        env = bare | variables | {"MAX_DELAY": "0"} | changes
        return self.start("/bin/sh", "-c", command, env=env)

    def mails(self):
        """Wait for the running jobs to end, and return the mails sent since the last call."""
        self.shell("while systemctl list-jobs | grep -q freens; do sleep 0.1; done")
        messages = []
        for path in sorted(self.root.glob("mail/*")):
            messages.append(" ".join(path.read_text().split()))
            path.unlink()
        return messages

    def log_in(self):
        """Log in as root at a terminal, and return the text on the screen."""
        self.write("root/.profile", "echo logged in; exit\n")
        # Without `exec`, Debian 13's login is not the session leader, and stops before it prints.
        screen = self.shell("script --quiet --command 'exec login -f root' /dev/null")
        assert "logged in" in screen
        return screen

    def follow_login_line(self, job, status):
        """Run the command that the login alert for a job suggests, and return its output."""
        pattern = rf"{job} needs attention\. As root, run: (freens-report .*)"
        command = re.search(pattern, self.log_in())[1]
        return " ".join(self.shell(command.strip(), status).split())


@pytest.fixture
def boot(lab, host, tmp_path_factory):
    """Return a function that boots a Debian system and returns its `Machine`.

    After the test, this fixture checks that the API key was written only to the credentials file.
    """
    # Make the example addresses in the manual reach the booted systems.
    network.run("ip", "route", "replace", "local", "192.0.2.0/24", "dev", "lo")
    machines = []

    def installed_base():
        """Return a root file system in which the project is installed and the API key is stored.

        The first pytest worker that needs this file system builds it, and the others reuse it.
        """
        base = Path(f"{os.environ['DEBIAN_ROOT']}-installed")
        with base.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not base.exists():
                machine = boot(has_mailer=False)
                machine.shell("packaging/install && editor /etc/freens/credentials.ini")
                machines.pop().stop(save_as=base)
        return base

    def boot(has_mailer=True, is_installed=False, debian=12):
        assert debian == 12 or not is_installed, "only Debian 12 has an installed file system"
        variable = {12: "DEBIAN_ROOT", 13: "DEBIAN_13_ROOT"}[debian]
        base = installed_base() if is_installed else os.environ[variable]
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
