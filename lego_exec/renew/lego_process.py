"""One run of lego, and why it failed.

From 4.21, lego sleeps for as long as a CA's `Retry-After` says, which can be days. So it is stopped
once it has made no progress for a while. Time in our own script is progress.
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
from certbot_dns_freens.files import content_of
from certbot_dns_freens.freens.errors import printable

from ..provider import CHALLENGE_LOG, error_log_beside, read_challenge_log
from .conf import LegoConf

# How long lego may go without progress. Rate limits strike before the first challenge, so that
# limit is short. After the first challenge, lego polls silently while a slow CA validates.
STALL_SECONDS = 4 * 60
VALIDATION_STALL_SECONDS = 20 * 60
QUICK_SECONDS = 50  # with a second try that stalls, this is still under five minutes
MAX_CAUSE_LINES = 8
RATE_LIMITED = "acme: error: 429"
# lego reports an HTTP 5xx answer in the second way after it has repeated the request in vain.
CA_ERROR = r"acme: error: \d|unexpected HTTP status"
# The start of a message in lego's default log format, and in lego 5's `text` and `json` formats.
MESSAGE_START = r'(?m)^(?:(?:time=)?\d{4}[/-]\d\d[/-]\d\d[ T]\S+ |(?=\{"time":))'
SLOW_CA_REMEDY = "If the CA is slow, allow more time with --cert.timeout SECONDS in LEGO_FLAGS."
WAITS = ("--dns.propagation-wait", "--ari-wait-to-renew-duration", "--cert.timeout")
WAITING_VARIABLES = ("EXEC_POLLING_INTERVAL", "EXEC_SEQUENCE_INTERVAL")
UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1}


@dataclass
class Run:
    """The outcome of one run of lego."""

    status: int = 0  # negative for a signal
    output: str = ""
    has_challenged: bool = False
    own_errors: str = ""  # mostly our script's
    began: float = field(default_factory=time.monotonic)

    @property
    def has_begun(self) -> bool:
        """Tell whether it has set about getting a certificate."""
        return self.has_challenged or "Trying renewal" in self.output

    @property
    def messages(self) -> list[str]:
        """Return lego's output, split into log messages."""
        return re.split(MESSAGE_START, self.output.strip())

    @property
    def may_order_again(self) -> bool:
        """Return True if lego failed, and a second attempt cannot waste a certificate.

        That is so if lego stopped before it placed an order, or if the CA answered the order with
        an error other than a rate limit. After a timeout, the CA may still issue the certificate.
        """
        is_limited = RATE_LIMITED in self.output or time.monotonic() > self.began + QUICK_SECONDS
        # A CA that reuses an authorization accepts the order without a challenge.
        was_accepted = self.has_challenged or "Validations succeeded" in self.output
        if self.status <= 0 or is_limited or was_accepted:
            return False
        has_ordered = re.search("Obtaining (bundled )?SAN certificate", self.output)
        return not has_ordered or bool(re.search(CA_ERROR, self.messages[-1]))

    def log_cause(self, conf: LegoConf) -> None:
        """Log why it failed, each line once: lego's last message, and our own errors."""
        messages = self.messages
        # After a rate limit, lego sends the spent nonce again, and ends on the error about that.
        refusals = [each for each in messages if RATE_LIMITED in each]
        last = refusals[-1] if refusals and "badNonce" in messages[-1] else messages[-1]
        if self.own_errors and "error presenting token" in last:  # which only repeats them
            last = ""
        lines = last.splitlines()[:MAX_CAUSE_LINES] + self.own_errors.splitlines()
        if "time limit exceeded" in last and re.search("Wait(ing)? for certificate", self.output):
            lines.append(f"The CA did not issue the certificate in time. {SLOW_CA_REMEDY}")
        if cause := dict.fromkeys(printable(line.expandtabs(2)) for line in lines):
            logger.error("%s: %s", conf.path, "\n".join(cause))


def run_lego(conf: LegoConf, command: list[str], environ: dict[str, str], work: Path) -> Run:
    """Run lego in the folder `work`, and remove any record that it leaves."""
    log = work / "challenges"
    environ = environ | {"EXEC_PATH": conf.script, "LEGO_PATH": str(work), CHALLENGE_LOG: str(log)}
    run = Run()
    # In a group of its own, so that a signal gets past any wrapper.
    with subprocess.Popen(
        command, env=environ, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True
    ) as lego:
        try:
            for chunk in _follow(lego, log, _owners_waits(conf)):
                # What lego says of its folder, such as to back it up, holds for ours.
                text = chunk.decode(errors="replace").replace(str(work), str(conf.directory))
                run.output += text
                if console.is_terminal():
                    console.say(text, end="")
        except TimeoutError:
            problem = "lego was stopped because it waited too long for the CA."
            run.own_errors = f"{problem} {SLOW_CA_REMEDY}\n"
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
    run.own_errors += content_of(error_log_beside(log)).decode(errors="replace")
    return run


def _follow(lego: subprocess.Popen[bytes], log: Path, extra_seconds: float) -> Iterator[bytes]:
    """Yield lego's output as it comes, or raise `TimeoutError` once it has stalled."""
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
    """Return how many seconds lego may now go without progress.

    `log` is the challenge log, which `lego-freens` creates at the first challenge.
    """
    return VALIDATION_STALL_SECONDS if log.exists() else STALL_SECONDS


def _is_script_running(log: Path) -> bool:
    """Return True if `lego-freens` is running. It holds a lock on the challenge log meanwhile."""
    # On NFS, an exclusive lock needs a file that is open for writing.
    with suppress(FileNotFoundError), log.open("r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _owners_waits(conf: LegoConf) -> float:
    """Return the seconds of the waits in the settings. Each is a number, or such as `1h30m`."""
    values = [*map(conf.flag_value, WAITS), *map(conf.environ.get, WAITING_VARIABLES)]
    terms = re.findall(r"(\d+(?:\.\d+)?)(h|m(?!s)|s|\b)", " ".join(filter(None, values)))
    return sum(float(number) * UNIT_SECONDS[unit] for number, unit in terms)


def _clean_up(conf: LegoConf, log: Path, environ: dict[str, str]) -> None:
    """Remove the records that are left. lego asks for no clean-up after a signal."""
    actions = read_challenge_log(log)
    if left := [each for each in actions if actions[each] == "present"]:
        cleanup = [conf.script, "cleanup", *itertools.chain(*left)]
        subprocess.run(cleanup, env=environ, stdout=DEVNULL, check=False)
