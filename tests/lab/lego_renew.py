"""Helpers that configure and run `lego-renew` on a test host in the lab."""

import subprocess

from cryptography import x509
from cryptography.hazmat.primitives.serialization import pkcs12

from . import pki
from .daemons import Pebble
from .host import BIN, LEGO, LEGO_DNS_ENV, is_lego_5
from .world import ZONE


def configure(host, domains, extra="", lego=LEGO):
    """Write the host's lego.conf for these domains, and return its path.

    `extra` holds more lines for the file. The default RELOAD_HOOK only counts how often it is run.
    """
    hook = host.write_secret("hook", f"#!/bin/sh\necho >>{host.directory}/reloads\n")
    hook.chmod(0o700)
    settings = f"""EMAIL=lab@example.com\nDOMAINS="{domains}"\nLEGO={lego}\nRELOAD_HOOK={hook}
        LEGO_PATH={host.directory}/lego\nFREENS_CREDENTIALS={host.credentials}
        LEGO_SERVER={Pebble.DIRECTORY}\n{extra}\n"""
    return host.write_secret("lego.conf", settings)


def renew(host, *flags):
    """Start `lego-renew` for the host's lego.conf, and return the process."""
    return host.start(BIN / "lego-renew", *flags, "lego.conf")


def status(host, *flags, **env):
    """Start `freens-acme status` for the host's lego.conf, and return the process."""
    return host.start(BIN / "freens-acme", "status", "--lego-conf", "lego.conf", *flags, env=env)


def renew_with_time_limit(host, seconds, *confs, after_challenge=None):
    """Run `lego-renew` so that it stops lego after `seconds` without progress.

    `after_challenge` is the limit that applies from the first challenge on, if that differs.
    """
    program = f"import sys, lego_exec.renew.lego_process as run; run.STALL_SECONDS = {seconds}"
    program += f"; run.VALIDATION_STALL_SECONDS = {after_challenge or seconds}"
    program += f"; sys.argv[0] = '{BIN}/lego-renew'"
    program += "; from lego_exec.renew import main; sys.exit(main())"
    return host.start(BIN / "python", "-c", program, *confs)


def age(host, lifetime, left):
    """Replace lego's certificate and key with a test certificate that has the given age.

    The certificate is valid for `lifetime` days in total, of which `left` days remain.
    """
    both = pki.write_certificates(host.directory, [ZONE], lifetime, left)[1].read_text()
    certificate, mark, key = both.partition("-----BEGIN PRIVATE")
    host.lego_certificate.write_text(certificate)
    host.lego_certificate.with_suffix(".key").write_text(mark + key)


def reloads(host):
    """Return how many times the default RELOAD_HOOK has run."""
    return len((host.directory / "reloads").read_text())


def wrapper(host, server=Pebble.DIRECTORY, flags=""):
    """Write a wrapper script that runs lego with this CA and these flags, and return its path."""
    added = f"--server {server} {flags}"
    # lego 4 takes these flags before the subcommand, and lego 5 takes them after it.
    arguments = f'"$@" {added}' if is_lego_5() else f'{added} "$@"'
    path = host.write_secret("wrapper", f"#!/bin/sh\nexec {LEGO} {arguments}\n")
    path.chmod(0o700)
    return path


def run_lego_manually(host, *flags, first=ZONE):
    """Obtain a certificate by running lego directly, without `lego-renew`.

    `first` is the main domain. `flags` use the names of lego 4, and are translated for lego 5.
    """
    env = LEGO_DNS_ENV | {"EXEC_PATH": BIN / "lego-freens", "FREENS_CREDENTIALS": host.credentials}
    env |= {"EXEC_POLLING_INTERVAL": 1, "EXEC_SEQUENCE_INTERVAL": 0}
    common_flags = [
        "--server",
        Pebble.DIRECTORY,
        "--email",
        "lab@example.com",
        "-a",
        "--path",
        "lego",
    ]
    common_flags += ["--dns", "exec", "-d", first]
    arguments = [*common_flags, *flags, "run"]
    if is_lego_5():
        flags = [each.replace("--pfx.pass", "--pfx.password") for each in flags]
        flags = [each.replace("--filename", "--cert.name") for each in flags]
        arguments = [
            "run",
            *common_flags,
            *flags,
            "--renew-force",
            "--no-random-sleep",
            "--ari-disable",
        ]
    host.start(LEGO, *arguments, env=env).ends(0)


def account_key(host):
    [key] = host.directory.glob("lego/accounts/**/*.key")
    return key


def file(host, extension, name=ZONE):
    """Return the path of one of a certificate's files in the host's LEGO_PATH."""
    return host.directory / f"lego/certificates/{name}{extension}"


def run(lab, host, *flags):
    """Start `lego-renew` after the previous challenge has expired from the CA's DNS cache."""
    lab.time_passes()
    return renew(host, *flags)


def export_pfx(host, password, name=ZONE):
    """Write the certificate's .pfx file with `openssl pkcs12 -export`, as a user would."""
    chain, key, pfx = (file(host, extension, name) for extension in (".crt", ".key", ".pfx"))
    export = ["openssl", "pkcs12", "-export", "-passout", f"pass:{password}"]
    subprocess.run([*export, "-in", chain, "-inkey", key, "-out", pfx], check=True)


def assert_pfx_is_fresh(host, password, name=ZONE):
    """Assert that the .pfx file opens with this password and holds the current certificate."""
    inside = pkcs12.load_key_and_certificates(file(host, ".pfx", name).read_bytes(), password)[1]
    assert inside == x509.load_pem_x509_certificate(file(host, ".crt", name).read_bytes())


def renew_default_configs(host, *flags):
    """Start `lego-renew` without a config file argument, as the timer does.

    The host's directory `freens` is used in place of /etc/freens.
    """
    program = "import pathlib, sys, lego_exec.renew.conf as conf"
    program += "; conf.DEFAULT_CONFIG_FILE = pathlib.Path('freens/lego.conf')"
    program += f"; sys.argv[0] = '{BIN}/lego-renew'"
    program += "; from lego_exec.renew import main; sys.exit(main())"
    return host.start(BIN / "python", "-c", program, *flags)


def store(host, stem, names, days=(90, 80)):
    """Write a test certificate to LEGO_PATH as STEM.crt and STEM.key, and return the two paths.

    `days` holds the certificate's total lifetime and its remaining lifetime.
    """
    (host.directory / "lego/certificates").mkdir(parents=True, exist_ok=True)
    both = pki.write_certificates(host.directory, names, *days)[1].read_text()
    certificate, mark, key = both.partition("-----BEGIN PRIVATE")
    file(host, ".crt", stem).write_text(certificate)
    file(host, ".key", stem).write_text(mark + key)
    return file(host, ".crt", stem), file(host, ".key", stem)
