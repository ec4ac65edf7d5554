"""Setting up and running `lego-renew` on a host of the lab."""

import subprocess

from cryptography import x509
from cryptography.hazmat.primitives.serialization import pkcs12

from . import pki
from .daemons import Pebble
from .host import BIN, LEGO, LEGO_RECIPE, is_lego_5
from .world import ZONE


def configure(host, domains, extra="", lego=LEGO):
    hook = host.write_secret("hook", f"#!/bin/sh\necho >>{host.directory}/reloads\n")
    hook.chmod(0o700)
    settings = f"""EMAIL=lab@example.com\nDOMAINS="{domains}"\nLEGO={lego}\nRELOAD_HOOK={hook}
        LEGO_PATH={host.directory}/lego\nFREENS_CREDENTIALS={host.credentials}
        LEGO_SERVER={Pebble.DIRECTORY}\n{extra}\n"""
    return host.write_secret("lego.conf", settings)


def renew(host, *flags):
    return host.start(BIN / "lego-renew", *flags, "lego.conf")


def status(host, *flags, **env):
    return host.start(BIN / "freens-acme", "status", "--lego-conf", "lego.conf", *flags, env=env)


def impatient(host, seconds, *confs, after_challenge=None):
    """Run `lego-renew` so that it stops lego after `seconds` without progress.

    `after_challenge` is the limit that applies from the first challenge on, if that differs.
    """
    program = f"import sys, lego_exec.renew.lego_process as run; run.STALL_SECONDS = {seconds}"
    program += f"; run.VALIDATION_STALL_SECONDS = {after_challenge or seconds}"
    program += f"; sys.argv[0] = '{BIN}/lego-renew'"
    program += "; from lego_exec.renew import main; sys.exit(main())"
    return host.start(BIN / "python", "-c", program, *confs)


def age(host, lifetime, left):
    """Replace the certificate and its key with some that no CA would give. Times are in days."""
    both = pki.write_certificates(host.directory, [ZONE], lifetime, left)[1].read_text()
    certificate, mark, key = both.partition("-----BEGIN PRIVATE")
    host.lego_certificate.write_text(certificate)
    host.lego_certificate.with_suffix(".key").write_text(mark + key)


def reloads(host):
    return len((host.directory / "reloads").read_text())


def wrapper(host, server=Pebble.DIRECTORY, flags=""):
    """A script that gives lego its CA. lego 4 takes flags before the action, and lego 5 after."""
    ours = f"--server {server} {flags}"
    arguments = f'"$@" {ours}' if is_lego_5() else f'{ours} "$@"'
    path = host.write_secret("wrapper", f"#!/bin/sh\nexec {LEGO} {arguments}\n")
    path.chmod(0o700)
    return path


def by_hand(host, *flags, first=ZONE):
    """Get a certificate as lego's manual says. The flags are those of lego 4."""
    env = LEGO_RECIPE | {"EXEC_PATH": BIN / "lego-freens", "FREENS_CREDENTIALS": host.credentials}
    env |= {"EXEC_POLLING_INTERVAL": 1, "EXEC_SEQUENCE_INTERVAL": 0}
    usual = ["--server", Pebble.DIRECTORY, "--email", "lab@example.com", "-a", "--path", "lego"]
    usual += ["--dns", "exec", "-d", first]
    arguments = [*usual, *flags, "run"]
    if is_lego_5():
        flags = [each.replace("--pfx.pass", "--pfx.password") for each in flags]
        flags = [each.replace("--filename", "--cert.name") for each in flags]
        arguments = ["run", *usual, *flags, "--renew-force", "--no-random-sleep", "--ari-disable"]
    host.start(LEGO, *arguments, env=env).ends(0)


def account_key(host):
    [key] = host.directory.glob("lego/accounts/**/*.key")
    return key


def file(host, extension, name=ZONE):
    return host.directory / f"lego/certificates/{name}{extension}"


def run(lab, host, *flags):
    """Run `lego-renew` once the CA has forgotten the last challenge."""
    lab.time_passes()
    return renew(host, *flags)


def export_pfx(host, password, name=ZONE):
    chain, key, pfx = (file(host, extension, name) for extension in (".crt", ".key", ".pfx"))
    export = ["openssl", "pkcs12", "-export", "-passout", f"pass:{password}"]
    subprocess.run([*export, "-in", chain, "-inkey", key, "-out", pfx], check=True)


def assert_pfx_is_fresh(host, password, name=ZONE):
    inside = pkcs12.load_key_and_certificates(file(host, ".pfx", name).read_bytes(), password)[1]
    assert inside == x509.load_pem_x509_certificate(file(host, ".crt", name).read_bytes())


def renew_usual(host, *flags):
    """Run `lego-renew` as the schedule does, with `freens/` in place of /etc/freens."""
    program = "import pathlib, sys, lego_exec.renew.conf as conf"
    program += "; conf.DEFAULT_CONFIG_FILE = pathlib.Path('freens/lego.conf')"
    program += f"; sys.argv[0] = '{BIN}/lego-renew'"
    program += "; from lego_exec.renew import main; sys.exit(main())"
    return host.start(BIN / "python", "-c", program, *flags)


def store(host, stem, names, days=(90, 80)):
    """Put a certificate that no CA would give in lego's folder. Return its chain and its key."""
    (host.directory / "lego/certificates").mkdir(parents=True, exist_ok=True)
    both = pki.write_certificates(host.directory, names, *days)[1].read_text()
    certificate, mark, key = both.partition("-----BEGIN PRIVATE")
    file(host, ".crt", stem).write_text(certificate)
    file(host, ".key", stem).write_text(mark + key)
    return file(host, ".crt", stem), file(host, ".key", stem)
