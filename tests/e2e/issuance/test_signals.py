"""Tests that send a signal while challenge records are being created.

Whenever the signal arrives, either the run succeeds, or each record is removed or reported.
"""

import random
import signal
import time

import pytest

from ...lab import network
from ...lab.world import ZONE
from ..common import NAME, OTHER, VALUE

# A program that uses the library. Unlike the project's commands, it receives a signal as an
# exception.
LIBRARY = """
import os, signal, sys
from certbot_dns_freens.freens import Challenge, Solver, load_settings
signal.signal(signal.SIGTERM, signal.default_int_handler)
solver = Solver(load_settings(), progress=lambda line: print(line, flush=True))
try:
    solver.present([Challenge(*sys.argv[1:])])
except KeyboardInterrupt:
    os._exit(1)
os._exit(0)
"""


def start(host, caller, **env):
    if caller == "library":
        return host.command("python", "-c", LIBRARY, NAME, VALUE, env=env)
    if caller == "script":
        return host.command("lego-freens", "present", NAME, VALUE, f"_x.{ZONE}", OTHER, env=env)
    env |= {"CERTBOT_DOMAIN": ZONE, "CERTBOT_VALIDATION": VALUE}
    return host.command("freens-acme", "certbot-hook", "auth", env=env)


def interrupt(lab, run, trigger_text, seconds, number):
    """Send signal `number` to the run, `seconds` after it prints `trigger_text`.

    Then check the records that remain, and delete them for the next run.
    """
    run.await_output(trigger_text)
    time.sleep(seconds)
    run.send_signal(number)
    if run.wait(90):
        assert [line for line in lab.account.txt() if line[-43:] not in run.output] == []
    else:  # The run succeeded, so the ACME client will validate and then clean up.
        values = {VALUE, *([OTHER] if OTHER in run.args else [])}
        assert {line[-43:] for line in lab.account.txt()} == values
    assert "Traceback" not in run.output
    for record in lab.account.zones[ZONE].records():
        if record.type == "TXT":
            lab.account.delete(record)
    lab.account.catch_up()


@pytest.mark.slow
@pytest.mark.parametrize("caller", ["script", "hook"])
def test_signal_at_random_moments_leaves_no_unreported_record(lab, host, caller):
    rng = random.Random(1)
    lab.api.latency = 0.02
    for trigger_text in [
        "Adding",
        "Waiting",
        "a.freens.ru is up to date",
        "b.freens.ru is up to date",
    ] * 5:
        number = rng.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
        interrupt(lab, start(host, caller), trigger_text, rng.uniform(0, 0.08), number)
    assert lab.api.calls("DELETE")


@pytest.mark.slow
@pytest.mark.parametrize("caller", ["script", "hook", "library"])
def test_signal_while_queries_to_silent_server_are_stopping_leaves_no_unreported_record(
    lab, host, caller
):
    rng = random.Random(2)
    lab.network.drop(f"ip daddr {network.SERVER_B}")
    for _ in range(5):
        run = start(host, caller, FREENS_PROPAGATION_TIMEOUT=2)
        interrupt(lab, run, "Continuing, because", rng.uniform(0, 0.5), signal.SIGTERM)
    assert len(lab.api.calls("POST")) >= 5
