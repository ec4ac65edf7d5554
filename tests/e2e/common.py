import functools
import shlex
import subprocess

from certbot_dns_freens.freens import Challenge, Solver, load_settings

from ..lab import pki
from ..lab.api import KEY
from ..lab.certbot_directory import add
from ..lab.host import BIN, LEGO
from ..lab.lego_renew import configure, store
from ..lab.world import ZONE

NAME = f"_acme-challenge.{ZONE}"
VALUE = "LoqXcYV8q5ONbJQxbmR7SCTNo3tiAXDfowyjxAjEuX0"
OTHER = "-" + "b" * 42
STORED = f"{ZONE}: _acme-challenge TXT {VALUE}"
NO_WAIT = {"FREENS_PROPAGATION_TIMEOUT": "0"}
APEX_AND_WILDCARD = [ZONE, f"*.{ZONE}"]


def solver(progress=lambda line: None, **env):
    return Solver(load_settings(environ={"FREENS_API_KEY": KEY, **env}), progress=progress)


def many(count):
    return [Challenge(f"_acme-challenge.n{number}.{ZONE}", VALUE) for number in range(count)]


def names_written(lab):
    return [request.body["name"] for request in lab.api.calls("POST")]


def challenge_questions(lab):
    return [name for name in lab.resolver.questions() if "_acme-challenge" in name]


def digests(count):
    return [f"{number:042}x" for number in range(count)]


def plugin(host, domains):
    output = host.issue(domains).ends(0)
    assert host.names() == set(domains)
    return output


def hook(host, domains):
    output = host.issue_by_hooks(domains).ends(0)
    assert host.names() == set(domains)
    return output


def lego(host, domains):
    lines = f'EMAIL=a@example.com DOMAINS="{" ".join(domains)}" LEGO={LEGO}'
    lines += f" LEGO_PATH={host.directory}/lego"
    output = host.command("lego-renew", host.write_secret("lego.conf", lines)).ends(0)
    assert pki.names_in(host.lego_certificate) == set(domains)
    return output


def status(host, *flags, **env):
    """Start `status`. Unless the test has a PATH of its own, certbot's answer is a recording."""
    env.setdefault("PATH", _recorded_certbot(host.directory.parent))
    return host.start(BIN / "freens-acme", "status", "--certbot-dir", "etc", *flags, env=env)


@functools.cache
def _recorded_certbot(directory):
    folder = directory / "recorded"
    folders = [f"--{kind}-dir={folder}" for kind in ("config", "work", "logs")]
    listing = subprocess.check_output([BIN / "certbot", "plugins", *folders], text=True)
    (folder / "certbot").write_text(f"#!/bin/sh\necho {shlex.quote(listing)}\n")
    (folder / "certbot").chmod(0o700)
    return f"{folder}:/usr/bin:/bin"


# Runs `status` with the host's own folders in place of the usual ones.
DAILY_CHECK = """
import pathlib, sys
from certbot_dns_freens.status.certbot import lineage
from certbot_dns_freens.status import status_ini
from lego_exec.renew import conf
here = pathlib.Path.cwd()
lineage.DEFAULT_CONFIG_DIR, status_ini.STATUS_INI = here / "etc", here / "freens/status.ini"
conf.DEFAULT_CONFIG_FILE, conf.DEFAULT_LEGO_PATH = here / "freens/lego.conf", here / "lego"
from certbot_dns_freens.status import discovery
discovery.FAILED_RELOAD = here / "reload-failed"
from certbot_dns_freens.cli import main
sys.argv[:2] = sys.argv[1], "status"
sys.exit(main())
"""


def daily_check(host, *flags, **env):
    """Start `status` with no place named. `freens/` stands for /etc/freens."""
    env.setdefault("PATH", _recorded_certbot(host.directory.parent))
    return host.start(BIN / "python", "-c", DAILY_CHECK, BIN / "freens-acme", *flags, env=env)


def write_status_ini(host, content):
    (host.directory / "freens").mkdir(exist_ok=True)
    host.write_secret("freens/status.ini", content)


def schedule_lego(host, name, domains, extra=""):
    """Write a settings file where the daily check finds it."""
    (host.directory / "freens").mkdir(exist_ok=True)
    return configure(host, domains, extra).rename(host.directory / f"freens/lego-{name}.conf")


def put_certbots(host, name, left, is_managed, names=None):
    renewal_file = add(host, name, names or [name], (90, left))
    if not is_managed:
        renewal_file.unlink()
    return [host.directory / f"etc/live/{name}/{kind}.pem" for kind in ("fullchain", "privkey")]


def put_legos(host, name, left, is_managed, names=None):
    if is_managed:
        schedule_lego(host, name, name)
    return store(host, name, names or [name], (90, left))


def put_elsewhere(host, names, days=(90, 80)):
    """Make a certificate that `status` knows nothing of, as a proxy has."""
    folder = host.directory / f"proxy-{len(list(host.directory.glob('proxy-*')))}"
    folder.mkdir()
    return [pki.write_certificates(folder, names, *days)[1]] * 2
