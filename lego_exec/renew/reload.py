"""Running RELOAD_HOOK. lego would split it at its spaces, and would never try it again."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile

from certbot_dns_freens import console
from certbot_dns_freens.freens.errors import FreensError

from .stored import StoredCertificate

HOOK_SECONDS = 120  # as lego allows
PATHS = {"CERT_PATH": ".crt", "CERT_KEY_PATH": ".key", "ISSUER_CERT_PATH": ".issuer.crt"}
PATHS |= {"CERT_PEM_PATH": ".pem", "CERT_PFX_PATH": ".pfx"}


def run_reload_hook(stored: StoredCertificate) -> None:
    conf = stored.conf
    if not conf.reload_hook:
        return
    # A file, since a service that the hook starts would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        hook = subprocess.Popen(
            ["/bin/sh", "-c", conf.reload_hook],
            env=conf.environ | _variables(stored),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            outcome = f"failed with exit status {hook.wait(HOOK_SECONDS)}"
        except subprocess.TimeoutExpired:
            outcome = f"did not finish in {HOOK_SECONDS} seconds"
        finally:
            if hook.poll() is None:
                os.killpg(hook.pid, signal.SIGKILL)
                hook.wait()
        if hook.returncode or console.is_terminal():
            output.seek(0)
            print(output.read(), end="", file=sys.stderr)
    if hook.returncode:
        raise FreensError(
            f"RELOAD_HOOK {outcome}, so a service may still be serving the old certificate.",
            f"Fix RELOAD_HOOK in {conf.path}. lego-renew runs the hook again each time it is run, "
            "until the hook succeeds.",
        )


def _variables(stored: StoredCertificate) -> dict[str, str]:
    """Return what lego gives a hook, under the names of lego 4 and of lego 5."""
    conf = stored.conf
    facts = {
        "ACCOUNT_EMAIL": conf.email,
        "CERT_DOMAIN": conf.domains[0],
        "CERT_DOMAINS": ",".join(conf.domains),
        "CERT_NAME": conf.domains[0],
        "CERT_NAME_SANITIZED": conf.stem,
        "CERT_KEY_TYPE": stored.record.key_type.upper(),
    }
    for name, extension in PATHS.items():
        if stored.file(extension).exists():
            facts[name] = str(stored.file(extension))
    variables = {f"LEGO_HOOK_{name}": text for name, text in facts.items()}
    for name in facts.keys() & {"ACCOUNT_EMAIL", "CERT_DOMAIN", *PATHS}:
        variables[f"LEGO_{name}"] = facts[name]
    return variables
