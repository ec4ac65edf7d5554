"""Constants and helpers that the end-to-end tests of several commands share."""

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
# Every message about waiting for the CA's DNS cache has these words.
CACHE_WAIT = "the CA may"
NO_WAIT = {"FREENS_PROPAGATION_TIMEOUT": "0"}
APEX_AND_WILDCARD = [ZONE, f"*.{ZONE}"]
# The lab's only user is root. This command prefix makes file permissions apply to root too.
UNPRIVILEGED = ["/usr/bin/setpriv", "--bounding-set=-dac_override,-dac_read_search"]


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
    """Start `freens-acme status` on the host's certbot directory.

    Unless the test sets PATH, `status` finds a fast stand-in for certbot. See `_recorded_certbot`.
    """
    env.setdefault("PATH", _recorded_certbot(host.directory.parent))
    return host.start(BIN / "freens-acme", "status", "--certbot-dir", "etc", *flags, env=env)


@functools.cache
def _recorded_certbot(directory):
    """Return a PATH on which `certbot` is a script that replays the output of `certbot plugins`."""
    subdirectory = directory / "recorded"
    options = [f"--{kind}-dir={subdirectory}" for kind in ("config", "work", "logs")]
    listing = subprocess.check_output([BIN / "certbot", "plugins", *options], text=True)
    (subdirectory / "certbot").write_text(f"#!/bin/sh\necho {shlex.quote(listing)}\n")
    (subdirectory / "certbot").chmod(0o700)
    return f"{subdirectory}:/usr/bin:/bin"


# This program runs `status` with its default paths changed to paths in the test host's directory.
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
    """Start `status` on its default locations, as the daily timer does.

    In the host's directory, `freens/` stands for /etc/freens, and `etc/` for /etc/letsencrypt.
    """
    env.setdefault("PATH", _recorded_certbot(host.directory.parent))
    return host.start(BIN / "python", "-c", DAILY_CHECK, BIN / "freens-acme", *flags, env=env)


def write_status_ini(host, content):
    (host.directory / "freens").mkdir(exist_ok=True)
    host.write_secret("freens/status.ini", content)


def write_lego_config(host, name, domains, extra=""):
    """Write a lego config file in the directory that the daily check searches."""
    (host.directory / "freens").mkdir(exist_ok=True)
    return configure(host, domains, extra).rename(host.directory / f"freens/lego-{name}.conf")


def store_certbot_certificate(host, name, days_left, is_managed, names=None):
    """Store a 90-day certificate as certbot does, and return the paths of its chain and key."""
    renewal_file = add(host, name, names or [name], (90, days_left))
    if not is_managed:
        renewal_file.unlink()
    return [host.directory / f"etc/live/{name}/{kind}.pem" for kind in ("fullchain", "privkey")]


def store_lego_certificate(host, name, days_left, is_managed, names=None):
    """Store a 90-day certificate as lego does, and return the paths of its chain and key."""
    if is_managed:
        write_lego_config(host, name, name)
    return store(host, name, names or [name], (90, days_left))


def store_unknown_certificate(host, names, days=(90, 80)):
    """Store a certificate where `status` does not look, and return the paths of its chain and key.

    This stands for a proxy's own certificate. `days` is (lifetime, days left).
    """
    subdirectory = host.directory / f"proxy-{len(list(host.directory.glob('proxy-*')))}"
    subdirectory.mkdir()
    return [pki.write_certificates(subdirectory, names, *days)[1]] * 2
