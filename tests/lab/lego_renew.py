"""Setting up and running `lego-renew` on a host of the lab."""

from . import pki
from .daemons import Pebble
from .host import BIN, LEGO, LEGO_RECIPE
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


def age(host, lifetime, left):
    """Replace the certificate and its key with some that no CA would give. Times are in days."""
    both = pki.write_certificates(host.directory, [ZONE], lifetime, left)[1].read_text()
    certificate, mark, key = both.partition("-----BEGIN PRIVATE")
    host.lego_certificate.write_text(certificate)
    host.lego_certificate.with_suffix(".key").write_text(mark + key)


def reloads(host):
    return len((host.directory / "reloads").read_text())


def wrapper(host, server=Pebble.DIRECTORY):
    text = f'#!/bin/sh\nexec {LEGO} --server {server} "$@"\n'
    path = host.write_secret("wrapper", text)
    path.chmod(0o700)
    return path


def by_hand(host, *flags):
    """Get a certificate as lego's manual says."""
    env = LEGO_RECIPE | {"EXEC_PATH": BIN / "lego-freens", "FREENS_CREDENTIALS": host.credentials}
    env |= {"EXEC_POLLING_INTERVAL": 1, "EXEC_SEQUENCE_INTERVAL": 0}
    usual = ["--server", Pebble.DIRECTORY, "--email", "lab@example.com", "-a", "--path", "lego"]
    host.start(LEGO, *usual, "--dns", "exec", "-d", ZONE, *flags, "run", env=env).ends(0)
