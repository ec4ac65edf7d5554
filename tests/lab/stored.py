"""Helpers that give a test host real certificates, change them, and run suggested commands."""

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
    """Give the host the certificate files that `issue(lab, host)` creates.

    To save time, `issue` is run only for the first test that needs it. Later tests get a copy.
    """
    # Pebble forgets all accounts when it restarts, so an earlier copy is then of no use.
    key = (issue, lab.ca.starts)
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
    """Obtain a certificate with certbot and the dns-freens plugin."""
    host.issue(NAMES, "--key-type=rsa").ends(0)


def by_hooks(lab, host):
    """Obtain a certificate with certbot's manual hooks."""
    host.issue_by_hooks(NAMES).ends(0)


def by_lego_renew(lab, host):
    configure(host, ZONE)
    renew(host).ends(0)


def from_lets_encrypt(lab, host):
    """Obtain a certificate from Let's Encrypt's URL, which points to Pebble in the lab."""
    host.issue(NAMES, "--server", SERVER).ends(0)


def age_certbot_certificate(host, left, name="lab"):
    """Replace certbot's certificate with a 90-day test certificate that has `left` days left."""
    live = host.directory / "etc/live" / name
    chain, both = (
        path.read_text() for path in pki.write_certificates(host.directory, NAMES, 90, left)
    )
    certificate, mark, key = both.partition("-----BEGIN PRIVATE")
    files = {"cert": certificate, "privkey": mark + key, "chain": chain}
    for kind, text in (files | {"fullchain": certificate + chain}).items():
        (live / f"{kind}.pem").write_text(text)


def install_certbot(host, *, is_snap=False):
    """Install a `certbot` command for the host, and return an environment that has it in PATH.

    With `is_snap`, the command looks like certbot's snap, which cannot import this project's
    plugin.
    """
    directory = host.directory / "bin"
    directory.mkdir(exist_ok=True)
    start = BIN / "certbot"
    if is_snap:
        [packages] = BIN.parent.glob("lib/python*/site-packages")
        (directory / "packages").mkdir()
        for each in packages.iterdir():
            if not re.search("freens|lego_exec", each.name):
                (directory / "packages" / each.name).symlink_to(each)
        main = f"import sys; sys.path += ['{directory}/packages']; from certbot.main import main"
        start = f'{BIN}/python -IS -c "{main}; sys.exit(main())"'
    directory_flags = f"--work-dir={host.directory}/work --logs-dir={host.directory}/logs"
    directory_flags += f" --config-dir={host.directory}/etc"
    program = directory / ("snap" if is_snap else "program")
    program.write_text(
        f'#!/bin/sh\necho >>{directory}/starts\nexec {start} {directory_flags} "$@"\n'
    )
    program.chmod(0o700)
    (directory / "certbot").unlink(missing_ok=True)
    (directory / "certbot").symlink_to(program)
    return {"PATH": f"{directory}:/usr/bin:/bin", "HOME": host.directory}


def commands_in(output):
    """Return two lists of the commands that a report suggests, each on its own indented line.

    The first list has the commands that fix the problem. The second has those that delete the
    certificate.
    """
    fixing, _, deleting = output.partition("If no program uses the certificate")
    return [re.findall(r"(?m)^  (\S.*)", part) for part in (fixing, deleting)]


def follow(host, output, env=None, *, deleting=False):
    """Run the commands that `output` suggests to fix a problem, and assert that they succeed.

    With `deleting`, run the commands that delete the certificate instead.
    """
    commands = commands_in(output)[deleting]
    assert commands, output
    env = {"PATH": f"{BIN}:/usr/bin:/bin", "FREENS_CREDENTIALS": host.credentials} | (env or {})
    host.start("/bin/sh", "-ec", "\n".join(commands), env=env).ends(0)
