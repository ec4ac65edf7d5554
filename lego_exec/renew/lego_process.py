"""Run lego as a subprocess with a time limit, and report its errors.

Since version 4.21, lego sleeps for as long as the CA's `Retry-After` header says. After a rate
limit, this sleep can last for days, and would delay the renewal of all other certificates.

So lego is killed when it has made no progress for too long. Two things count as progress:

- lego prints a message that is not about a retry.
- lego is running the `lego-freens` script.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from certbot_dns_freens import console
from certbot_dns_freens.console import logger
from certbot_dns_freens.files import read_bytes_or_empty
from certbot_dns_freens.freens.errors import printable

from ..provider import CHALLENGE_LOG, error_log_path, read_challenge_log
from .conf import LegoConf

# How long lego may go without progress. Rate limits strike before the first challenge, so that
# limit is short. After the first challenge, lego polls silently while a slow CA validates.
STALL_SECONDS = 4 * 60
VALIDATION_STALL_SECONDS = 20 * 60
# A second order is placed only if the first failed within this time. If the second order then
# stalls at a rate limit, the two together still take less than five minutes.
QUICK_FAILURE_SECONDS = 50
MAX_CAUSE_LINES = 8
RATE_LIMITED = "acme: error: 429"
# Matches an error response from the CA. lego uses the second wording for an HTTP 5xx status.
CA_ERROR = r"acme: error: \d|unexpected HTTP status"
# The start of a message in lego's default log format, and in lego 5's `text` and `json` formats.
MESSAGE_START = r'(?m)^(?:(?:time=)?\d{4}[/-]\d\d[/-]\d\d[ T]\S+ |(?=\{"time":))'
SLOW_CA_REMEDY = "If the CA is slow, allow more time with --cert.timeout SECONDS in LEGO_FLAGS."
WAITS = ("--dns.propagation-wait", "--ari-wait-to-renew-duration", "--cert.timeout")
WAITING_VARIABLES = ("EXEC_POLLING_INTERVAL", "EXEC_SEQUENCE_INTERVAL")
UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1}


@dataclass
class LegoResult:
    """The exit status and the output of one run of lego."""

    status: int = 0  # The status is negative if lego was killed by a signal.
    output: str = ""
    has_challenged: bool = False
    # The errors of `lego-freens`, and the message about a time limit, if any.
    script_errors: str = ""
    began: float = field(default_factory=time.monotonic)

    @property
    def has_started_order(self) -> bool:
        """Return True if lego began to order a certificate.

        The result is False if lego only checked whether renewal is due.
        """
        return self.has_challenged or "Trying renewal" in self.output

    @property
    def messages(self) -> list[str]:
        """Return lego's output, split into log messages."""
        return re.split(MESSAGE_START, self.output.strip())

    @property
    def may_order_again(self) -> bool:
        """Return True if lego failed, and it is safe to request the certificate again immediately.

        That is safe only if the CA cannot be working on the failed request any more:

        - lego stopped before it sent the order, or
        - the CA rejected the order, for a reason other than a rate limit.

        It is not safe after a timeout, because the CA might still issue the certificate.

        To limit the total run time, also return False if lego took more than 50 seconds to fail.
        """
        is_limited = (
            RATE_LIMITED in self.output or time.monotonic() > self.began + QUICK_FAILURE_SECONDS
        )
        # A CA that reuses an authorization accepts the order without a challenge.
        was_accepted = self.has_challenged or "Validations succeeded" in self.output
        if self.status <= 0 or is_limited or was_accepted:
            return False
        has_ordered = re.search("Obtaining (bundled )?SAN certificate", self.output)
        return not has_ordered or bool(re.search(CA_ERROR, self.messages[-1]))

    def log_cause(self, conf: LegoConf) -> None:
        """Log why lego failed: lego's last log message, and any errors from `lego-freens`."""
        messages = self.messages
        # After a rate limit, lego repeats the request with a nonce that was already used. Its last
        # message is then a badNonce error, so show the rate limit error instead.
        refusals = [each for each in messages if RATE_LIMITED in each]
        last = refusals[-1] if refusals and "badNonce" in messages[-1] else messages[-1]
        # This message from lego would only repeat the errors of `lego-freens`.
        if self.script_errors and "error presenting token" in last:
            last = ""
        lines = last.splitlines()[:MAX_CAUSE_LINES] + self.script_errors.splitlines()
        if "time limit exceeded" in last and re.search("Wait(ing)? for certificate", self.output):
            lines.append(f"The CA did not issue the certificate in time. {SLOW_CA_REMEDY}")
        if cause := dict.fromkeys(printable(line.expandtabs(2)) for line in lines):
            logger.error("%s: %s", conf.path, "\n".join(cause))


def run_lego(conf: LegoConf, command: list[str], environ: dict[str, str], work: Path) -> LegoResult:
    """Run a lego command until it exits or stalls, and then remove any TXT records that it left.

    `work` is the directory that lego uses as its LEGO_PATH.
    """
    log = work / "challenges"
    environ = environ | {"EXEC_PATH": conf.script, "LEGO_PATH": str(work), CHALLENGE_LOG: str(log)}
    run = LegoResult()
    # lego gets its own process group, so that a signal reaches it even behind a wrapper script.
    with subprocess.Popen(
        command, env=environ, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True
    ) as lego:
        try:
            for chunk in _read_output(lego, log, _configured_wait_seconds(conf)):
                # lego mentions the temporary work directory, for example in its advice to make a
                # backup. Show the real LEGO_PATH instead.
                text = chunk.decode(errors="replace").replace(str(work), str(conf.directory))
                run.output += text
                if console.is_terminal():
                    console.say(text, end="")
        except TimeoutError:
            problem = (
                "lego was stopped because it waited too long for the CA. You may have reached one "
                "of the CA's rate limits."
            )
            run.script_errors = f"{problem} {SLOW_CA_REMEDY}\n"
            os.killpg(lego.pid, signal.SIGKILL)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(lego.pid, signal.SIGTERM)
            run.log_cause(conf)
            raise
        finally:
            lego.wait()
            _clean_up(conf, log, environ)
    run.status, run.has_challenged = lego.returncode, log.exists()
    run.script_errors += read_bytes_or_empty(error_log_path(log)).decode(errors="replace")
    return run


def _read_output(lego: subprocess.Popen[bytes], log: Path, extra_seconds: float) -> Iterator[bytes]:
    """Yield lego's output as it arrives. Raise `TimeoutError` if lego stops making progress.

    Each of these counts as progress, and restarts the timeout:

    - lego prints a message. Messages about retries do not count.
    - lego is running its DNS script, `lego-freens`.

    `extra_seconds` is added to the timeout.
    """
    assert lego.stdout
    last_progress = time.monotonic()
    while time.monotonic() < last_progress + _stall_limit(log) + extra_seconds:
        if select.select([lego.stdout], [], [], 1)[0]:
            chunk = os.read(lego.stdout.fileno(), 64 * 1024)
            if not chunk:
                return
            yield chunk
            if b"retry" not in chunk.lower():
                last_progress = time.monotonic()
        elif _is_script_running(log):
            last_progress = time.monotonic()
    raise TimeoutError


def _stall_limit(log: Path) -> float:
    """Return how many seconds lego can run without progress before it is killed.

    The limit is longer after the first challenge, because a CA can be slow to validate challenges.
    """
    # The `lego-freens` script creates the file `log` at the first challenge.
    return VALIDATION_STALL_SECONDS if log.exists() else STALL_SECONDS


def _is_script_running(log: Path) -> bool:
    """Return True if `lego-freens` is running. That script locks the file `log` while it runs."""
    # On NFS, an exclusive lock needs a file that is open for writing.
    with suppress(FileNotFoundError), log.open("r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _configured_wait_seconds(conf: LegoConf) -> float:
    """Add up the delays and timeouts in the user's lego settings, and return the total in seconds.

    For example, `--cert.timeout 90` and `--dns.propagation-wait 2m` give 210.
    """
    values = [*map(conf.flag_value, WAITS), *map(conf.environ.get, WAITING_VARIABLES)]
    terms = re.findall(r"(\d+(?:\.\d+)?)(h|m(?!s)|s|\b)", " ".join(filter(None, values)))
    return sum(float(number) * UNIT_SECONDS[unit] for number, unit in terms)


def _clean_up(conf: LegoConf, log: Path, environ: dict[str, str]) -> None:
    """Remove any challenge TXT records that lego has left behind.

    lego does not remove them itself when it is stopped by a signal. `log` is the file in which the
    `lego-freens` script lists the challenges.
    """
    actions = read_challenge_log(log)
    if left := [each for each in actions if actions[each] == "present"]:
        cleanup = [conf.script, "cleanup", *itertools.chain(*left)]
        subprocess.run(cleanup, env=environ, stdout=DEVNULL, check=False)
