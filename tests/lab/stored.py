"""Real certificates for tests that need only to have one, and what owners then do to them."""

import re
import shutil
import tempfile
from pathlib import Path

from . import pki
from .certbot_directory import SERVER
from .host import BIN
from .lego_renew import configure, renew
from .world import ZONE

NAMES = [ZONE, f"www.{ZONE}"]
_copies = {}


def issue_once(lab, host, issue):
    """Give the host what `issue(lab, host)` leaves: by running it once, then as a copy."""
    key = (issue, lab.ca.starts)  # a CA that has started again has forgotten the account
    if key not in _copies:
        issue(lab, host)
        copy = Path(tempfile.mkdtemp(dir=host.directory.parent))
        _copy(host.directory, copy)
        _copies[key] = copy, host.directory
        lab.time_passes()
        return
    copy, origin = _copies[key]
    _copy(copy, host.directory)
    for path in [*host.directory.glob("etc/renewal/*"), *host.directory.glob("lego/*/*.json")]:
        path.write_text(path.read_text().replace(str(origin), str(host.directory)))


def _copy(source, target):
    for name in ("etc", "lego", "issued"):
        if (source / name).exists():
            shutil.copytree(source / name, target / name, symlinks=True)


def by_plugin(lab, host):
    host.issue(NAMES, "--key-type=rsa").ends(0)


def by_hooks(lab, host):
    host.issue_by_hooks(NAMES).ends(0)


def by_lego_renew(lab, host):
    configure(host, ZONE)
    renew(host).ends(0)


def from_lets_encrypt(lab, host):
    """The lab sends its name on to Pebble."""
    host.issue(NAMES, "--server", SERVER).ends(0)


def age_certbots(host, left, name="lab"):
    """Put in the archive a certificate that no CA would give, with so many of 90 days left."""
    live = host.directory / "etc/live" / name
    chain, both = (
        path.read_text() for path in pki.write_certificates(host.directory, NAMES, 90, left)
    )
    certificate, mark, key = both.partition("-----BEGIN PRIVATE")
    files = {"cert": certificate, "privkey": mark + key, "chain": chain}
    for kind, text in (files | {"fullchain": certificate + chain}).items():
        (live / f"{kind}.pem").write_text(text)


def install_certbot(host, *, is_snap=False):
    """Put a `certbot` on a PATH, and return the environment. The snap sees none of our code."""
    folder = host.directory / "bin"
    folder.mkdir(exist_ok=True)
    start = BIN / "certbot"
    if is_snap:
        [packages] = BIN.parent.glob("lib/python*/site-packages")
        (folder / "packages").mkdir()
        for each in packages.iterdir():
            if not re.search("freens|lego_exec", each.name):
                (folder / "packages" / each.name).symlink_to(each)
        main = f"import sys; sys.path += ['{folder}/packages']; from certbot.main import main"
        start = f'{BIN}/python -IS -c "{main}; sys.exit(main())"'
    folders = f"--work-dir={host.directory}/work --logs-dir={host.directory}/logs"
    folders += f" --config-dir={host.directory}/etc"
    program = folder / ("snap" if is_snap else "program")
    program.write_text(f'#!/bin/sh\necho >>{folder}/starts\nexec {start} {folders} "$@"\n')
    program.chmod(0o700)
    (folder / "certbot").unlink(missing_ok=True)
    (folder / "certbot").symlink_to(program)
    return {"PATH": f"{folder}:/usr/bin:/bin", "HOME": host.directory}


def commands_in(output):
    """The commands that a report has set on lines of their own: to mend, and to retire."""
    mending, _, retiring = output.partition("Or, if nothing reads")
    return [re.findall(r"(?m)^  (\S.*)", part) for part in (mending, retiring)]


def follow(host, output, env=None, *, retiring=False):
    commands = commands_in(output)[retiring]
    assert commands, output
    env = {"PATH": f"{BIN}:/usr/bin:/bin", "FREENS_CREDENTIALS": host.credentials} | (env or {})
    host.start("/bin/sh", "-ec", "\n".join(commands), env=env).ends(0)
