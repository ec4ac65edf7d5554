"""`lego-renew`: get the certificate that lego.conf describes, or renew it if it is due."""

from __future__ import annotations

import argparse
import fcntl
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from certbot_dns_freens import __version__, command
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.renewal.certificate import read_certificate
from certbot_dns_freens.renewal.lego_conf import USUAL_FILE, LegoConf

from .provider import USED_RECORDS

LETS_ENCRYPT_HOST = "acme-v02.api.letsencrypt.org"
RECIPE = {
    "LEGO_DISABLE_CNAME_SUPPORT": "true",
    "LEGO_DNS_PROPAGATION_DISABLE_RNS": "true",
    "LEGO_DNS_PROPAGATION_DISABLE_ANS": "true",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lego-renew",
        description="Get the certificate that CONFIG describes, or renew it if it is due, with "
        "lego 4 or 5. Without a terminal, it prints only what needs a person.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lego-renew {__version__}")
    parser.add_argument("--force", action="store_true", help="renew even if it is not due")
    parser.add_argument(
        "config",
        metavar="CONFIG",
        nargs="?",
        type=Path,
        default=USUAL_FILE,
        help="the settings, in shell syntax (default: %(default)s)",
    )
    given = parser.parse_args(arguments)
    return command.run(lambda: _renew(LegoConf(given.config), force=given.force))


def _renew(conf: LegoConf, *, force: bool) -> int:
    try:
        conf.directory.mkdir(parents=True, exist_ok=True)
        with (
            (conf.directory / "renew.lock").open("w") as lock,
            tempfile.TemporaryDirectory() as used,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _run(_command_line(conf, force=force), _environment(conf, used))
    except BlockingIOError:
        raise FreensError(f"lego-renew: another run is using {conf.directory}") from None
    except OSError as error:
        problem = f"Cannot use {error.filename}: {error.strerror}."
        raise FreensError(problem, "Check LEGO, LEGO_PATH and EXEC_PATH in lego.conf.") from None


def _environment(conf: LegoConf, used: str) -> dict[str, str]:
    ours = Path(sys.argv[0]).resolve()
    script = conf.environ.get("EXEC_PATH") or str(
        ours.with_name("lego-freens") if ours.name == "lego-renew" else ours
    )
    quick = {"EXEC_POLLING_INTERVAL": "1"}
    # The script of this release pauses by itself, and only where names share a record.
    if _output(conf, script, "--version").split()[-1:] == [__version__]:
        quick |= {"EXEC_SEQUENCE_INTERVAL": "0", USED_RECORDS: used}
    return {**quick, **conf.environ, **RECIPE, "EXEC_PATH": script}


def _command_line(conf: LegoConf, *, force: bool) -> list[str]:
    lego = conf.environ.get("LEGO") or "lego"
    shared = ["--accept-tos", "--email", conf.email, "--path", str(conf.directory), "--dns", "exec"]
    shared += ["--server", conf.server] if conf.server else []
    shared += [word for domain in conf.domains for word in ("--domains", domain)]

    def hook(flag: str) -> list[str]:
        return [flag, program] if (program := conf.environ.get("RELOAD_HOOK")) else []

    def known_flags(*action: str) -> set[str]:
        return set(re.findall(r"--[\w.-]+", _output(conf, lego, *action, "--help")))

    # The timer and the cron entry have already waited a random time.
    known = {"run": known_flags("run")}
    if "--deploy-hook" in known["run"]:
        _refuse_unmigrated(conf, lego)
        own = ["--no-random-sleep", "--force-cert-domains", *["--renew-force"] * force]
        return [lego, "run", *shared, *own, *hook("--deploy-hook"), *conf.flags]

    # The script has asked every server. lego's own check fails if one of them is silent.
    newer = "--dns.propagation-disable-ans"
    shared.append(newer if newer in known_flags() else "--dns.disable-cp")
    known["renew"] = known_flags("renew")
    if (due := _due(conf)) is None:
        action, own = "run", hook("--run-hook")
    else:  # whole days are too coarse for a short life. With 0, the CA may still ask for renewal
        days = "99999" if force or time.time() >= due else "0"
        action, own = "renew", ["--no-random-sleep", "--days", days, *hook("--renew-hook")]
    # lego 4 takes some flags before the action, some after it, and some with one action alone.
    place = shared
    for word in conf.flags:
        if word.startswith("-"):
            takers = [each for each, flags in known.items() if word.partition("=")[0] in flags]
            place = own if action in takers else [] if takers else shared
        place.append(word)
    return [lego, *shared, action, *own]


def _due(conf: LegoConf) -> float | None:
    """When to renew, or None if lego 4 has to start afresh."""
    host = urlsplit(conf.server).netloc.replace(":", "_") or LETS_ENCRYPT_HOST
    if (conf.directory / "accounts" / host / conf.email / "account.json").exists():
        with suppress(FreensError):
            certificate = read_certificate(conf.certificate_path)
            if set(certificate.names) == set(conf.names):
                return certificate.due
    return None


def _refuse_unmigrated(conf: LegoConf, lego: str) -> None:
    if any(conf.directory.glob("accounts/*/*/keys/*.key")):
        migrate = shlex.join([lego, "migrate", "--path", str(conf.directory)])
        raise FreensError(
            f"{conf.directory} is laid out for lego 4, so lego 5 would make a new account.",
            f"Back it up, and run `{migrate}`.",
        )


def _output(conf: LegoConf, *line: str) -> str:
    return subprocess.run(line, env=conf.environ, capture_output=True, errors="replace").stdout


def _run(line: Sequence[str], environ: Mapping[str, str]) -> int:
    hidden = None if command.is_terminal() else subprocess.PIPE
    errors = hidden and subprocess.STDOUT
    with subprocess.Popen(
        line, env=environ, stdout=hidden, stderr=errors, errors="replace"
    ) as lego:
        try:
            output = lego.communicate()[0] or ""
        finally:
            lego.terminate()  # if we are told to stop. Its script then removes its own record
    # lego exits 0 after our warnings, and after a failed clean-up.
    if output and (lego.returncode or re.search(r"\b(warning|error): ", output)):
        print(output, end="", file=sys.stderr)
    return lego.returncode if lego.returncode >= 0 else 128 - lego.returncode
