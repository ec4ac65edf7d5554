"""A simulated user's machine, which runs the real programs with an almost empty environment."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from . import pki
from .api import KEY
from .daemons import Pebble, wait_until

# Set PRODUCT_BIN or LEGO to run the same tests against another installation or another lego.
BIN = Path(os.environ.get("PRODUCT_BIN") or Path(sys.executable).parent)
LEGO_4 = shutil.which("lego")
LEGO = os.environ.get("LEGO") or LEGO_4

LEGO_DNS_ENV = {"LEGO_DISABLE_CNAME_SUPPORT": "true", "LEGO_DNS_PROPAGATION_DISABLE_RNS": "true"}

# Some certbot versions print these warnings at start-up, even with --quiet and without our plugin.
THIRD_PARTY_WARNING = re.compile(
    r".*/(certbot|acme|josepy)/.*Warning: (DSA|pkg_resources) is deprecated.*\n  .*\n"
)


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as output:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            super().__init__(list(map(str, command)), start_new_session=True, **defaults | options)

    @property
    def output(self):
        return THIRD_PARTY_WARNING.sub("", self._log.read_text())

    def await_output(self, text):
        wait_until(lambda: self.poll() is not None or text in self.output, repr(text))
        assert text in self.output, self.output

    def ends(self, status, *phrases, seconds=150):
        """Wait for the process to exit, check its exit status and output, and return the output.

        The output must contain each of `phrases`, ignoring line wrapping, and no traceback.
        """
        self.wait(seconds)
        assert self.returncode == status, f"status {self.returncode}:\n{self.output}"
        assert "Traceback" not in self.output, self.output
        unwrapped = " ".join(self.output.split())
        for phrase in phrases:
            assert phrase in unwrapped, f"{phrase!r} is not in:\n{self.output}"
        return self.output


class Host:
    def __init__(self, directory):
        self.directory = directory
        self.processes = []
        self._secret_files = set()
        self.secrets = [KEY[4:16]]
        self.credentials = self.write_secret("freens.ini", f"dns_freens_api_key = {KEY}\n")
        self.certificate = directory / "etc/live/lab/cert.pem"

    def write_secret(self, name, content):
        path = self.directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o600)
        self._secret_files.add(path)
        return path

    def start(self, *command, env=None, **options):
        log = self.directory / f"output-{len(self.processes)}"
        options.setdefault("cwd", self.directory)
        environment = {name: str(value) for name, value in (env or {}).items()}
        self.processes.append(Process(command, log, env=environment, **options))
        return self.processes[-1]

    def command(self, name, *arguments, env=None, **options):
        """Start an installed program, such as `freens-acme`, with the lab's credentials file."""
        env = {"FREENS_CREDENTIALS": self.credentials, **(env or {})}
        return self.start(BIN / name, *arguments, env=env, **options)

    def present(self, name, value, **env):
        return self.command("lego-freens", "present", name, value, env=env)

    def cleanup(self, name, value, **env):
        return self.command("lego-freens", "cleanup", name, value, env=env)

    def certbot(self, *arguments, **options):
        directories = [
            f"--{kind}-dir={self.directory / name}"
            for kind, name in [("config", "etc"), ("work", "work"), ("logs", "logs")]
        ]
        return self.start(BIN / "certbot", *arguments, *directories, **options)

    def certonly(self, domains, *arguments, **options):
        return self.certbot(
            *["certonly", "--server", Pebble.DIRECTORY, "--cert-name", "lab", "--agree-tos"],
            *["--register-unsafely-without-email", "-d", ",".join(domains), *arguments],
            **options,
        )

    def issue(self, domains, *arguments, **options):
        plugin = ["--authenticator", "dns-freens", "--dns-freens-credentials", "freens.ini"]
        return self.certonly(domains, "-n", *plugin, *arguments, **options)

    def issue_by_hooks(self, domains, *arguments):
        hook = f"{BIN}/freens-acme --credentials {self.credentials} certbot-hook"
        return self.certonly(
            domains,
            *["-n", "--manual", "--preferred-challenges", "dns", *arguments],
            *["--manual-auth-hook", f"{hook} auth", "--manual-cleanup-hook", f"{hook} cleanup"],
        )

    def renew(self, **options):
        arguments = ["renew", "-q", "--force-renewal", "--no-random-sleep-on-renew"]
        return self.certbot(*arguments, cwd="/", **options)

    def lego(self, *domains, renew=False, env=None, provider="exec"):
        flags = ["--server", Pebble.DIRECTORY, "--email", "lab@example.com", "--accept-tos"]
        flags += ["--path", self.directory / "lego", "--dns", provider]
        flags += [f"--domains={domain}" for domain in domains]
        renewal = ["--no-random-sleep"]
        # For one serial number in 256, Pebble 2.10 rejects an ARI order to replace the certificate.
        if lego_has_flag("--ari-disable"):
            renewal.append("--ari-disable")
        if is_lego_5():
            arguments = ["run", *flags, *["--renew-force", *renewal] * renew]
        elif renew:
            arguments = [*flags, "renew", "--days", "9999", *renewal]
        else:
            arguments = [*flags, "run"]
        ours = {"EXEC_PATH": BIN / "lego-freens", "FREENS_CREDENTIALS": self.credentials}
        quick = {"EXEC_POLLING_INTERVAL": 1}
        return self.start(LEGO, *arguments, env=ours | LEGO_DNS_ENV | quick | (env or {}))

    @property
    def lego_certificate(self):
        [path] = [
            p for p in self.directory.glob("lego/certificates/*.crt") if "issuer" not in p.name
        ]
        return path

    def names(self):
        return pki.names_in(self.certificate)

    def leaks(self):
        """Return the output, log and stored files that contain part of the API key or a secret."""
        return [
            path
            for path in self.directory.rglob("*")
            if path.is_file()
            and path not in self._secret_files
            and any(secret.lower().encode() in path.read_bytes().lower() for secret in self.secrets)
        ]

    def stop(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, 9)
                process.wait()


def is_lego_5():
    # Some builds report their version as "dev", so look for a flag that was added in lego 5.
    return lego_has_flag("--deploy-hook")


@functools.cache
def lego_has_flag(flag):
    """Return True if lego's help mentions `flag`."""
    env = {"LEGO_PATH": "/"}  # Without this, even `lego --help` creates a .lego directory.
    helps = [[LEGO, *action, "--help"] for action in ([], ["run"], ["renew"])]
    runs = [subprocess.run(command, env=env, capture_output=True, text=True) for command in helps]
    return any(flag in run.stdout for run in runs)
