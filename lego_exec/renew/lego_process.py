"""One run of lego, and why it failed.

From 4.21, lego sleeps for as long as a CA's `Retry-After` says, which can be days. So it is stopped
once it has made no progress for a while. Time in our own script is progress.
"""

from __future__ import annotations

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

from ..provider import CHALLENGE_LOG, error_log_beside, is_script_running, read_challenge_log
from .conf import LegoConf

STALL_SECONDS = 240
QUICK_SECONDS = 50  # with a second try that stalls, this is still under five minutes
MAX_CAUSE_LINES = 8
RATE_LIMITED = "acme: error: 429"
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
    def was_refused_early(self) -> bool:
        """Tell whether it has failed before its first challenge, and not for a rate limit."""
        is_limited = RATE_LIMITED in self.output or time.monotonic() > self.began + QUICK_SECONDS
        return self.status > 0 and not (self.has_challenged or is_limited)

    def log_cause(self, conf: LegoConf) -> None:
        """Log why it failed, each line once: lego's last message, and our own errors."""
        messages = re.split(r"(?m)^\d{4}[/-]\d\d[/-]\d\d[ T]\S+ ", self.output.strip())
        # After a rate limit, lego sends the spent nonce again, and ends on the error about that.
        refusals = [each for each in messages if RATE_LIMITED in each]
        last = refusals[-1] if refusals and "badNonce" in messages[-1] else messages[-1]
        if self.own_errors and "error presenting token" in last:  # which only repeats them
            last = ""
        lines = last.splitlines()[:MAX_CAUSE_LINES] + self.own_errors.splitlines()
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
            for chunk in _follow(lego, log, STALL_SECONDS + _owners_waits(conf)):
                # What lego says of its folder, such as to back it up, holds for ours.
                text = chunk.decode(errors="replace").replace(str(work), str(conf.directory))
                run.output += text
                if console.is_terminal():
                    console.say(text, end="")
        except TimeoutError:
            run.own_errors = "lego was stopped, since the CA kept it waiting.\n"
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


def _follow(lego: subprocess.Popen[bytes], log: Path, patience: float) -> Iterator[bytes]:
    """Yield lego's output as it comes, or raise `TimeoutError` once it has stalled."""
    assert lego.stdout
    last_progress = time.monotonic()
    while time.monotonic() < last_progress + patience:
        if select.select([lego.stdout], [], [], 1)[0]:
            chunk = os.read(lego.stdout.fileno(), 64 * 1024)
            if not chunk:
                return
            yield chunk
            if b"retry" not in chunk.lower():
                last_progress = time.monotonic()
        elif is_script_running(log):
            last_progress = time.monotonic()
    raise TimeoutError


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
