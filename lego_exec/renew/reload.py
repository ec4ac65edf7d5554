"""Run RELOAD_HOOK, the user's shell command that reloads services after a renewal.

lego's own hook flags are not used, because lego splits the command at each space instead of using a
shell, and never retries a hook that has failed.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile

from certbot_dns_freens import console
from certbot_dns_freens.freens.errors import FreensError

from .stored import StoredCertificate

HOOK_SECONDS = 120  # lego has the same time limit for its own hooks.
PATHS = {
    "CERT_PATH": ".crt",
    "CERT_KEY_PATH": ".key",
    "ISSUER_CERT_PATH": ".issuer.crt",
    "CERT_PEM_PATH": ".pem",
    "CERT_PFX_PATH": ".pfx",
}


def run_reload_hook(stored: StoredCertificate) -> None:
    """Run the RELOAD_HOOK command, if one is set. Raise an error if it fails or takes too long."""
    conf = stored.conf
    if not conf.reload_hook:
        return
    # The output goes to a file, because a service that the hook starts would keep a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        hook = subprocess.Popen(
            ["/bin/sh", "-c", conf.reload_hook],
            env=conf.environ | _hook_variables(stored),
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
            f"Fix the problem that the hook reports, or correct RELOAD_HOOK in {conf.path}. "
            "Each run of lego-renew tries the hook again, until the hook succeeds.",
        )


def _hook_variables(stored: StoredCertificate) -> dict[str, str]:
    """Return the environment variables that lego would give a hook, such as LEGO_CERT_PATH.

    The result includes the variables of lego 4 (LEGO_*) and the variables of lego 5 (LEGO_HOOK_*).
    """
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
