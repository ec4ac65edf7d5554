"""A slow or faulty CA must not block `lego-renew` for long, or make it order on every run."""

import datetime
import shutil

import pytest

from ...lab import pki
from ...lab.ca_proxy import LIMIT_LINK, WRONG_TXT, CaProxy
from ...lab.daemons import wait_until
from ...lab.host import LEGO, is_lego_5, lego_has_flag
from ...lab.lego_renew import configure, file, renew, renew_with_time_limit, run, status
from ...lab.world import ZONE

pytestmark = pytest.mark.on_each_lego

WWW = f"www.{ZONE}"
PROXIED = f"LEGO_SERVER={CaProxy.DIRECTORY}"
# A time limit in seconds. lego's normal pauses while it polls a challenge are shorter than this.
TIME_LIMIT = 25


@pytest.fixture
def ca(lab):
    proxy = CaProxy(lab)
    yield proxy
    proxy.close()


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["34 hours", "a short wait", "no answer"])
def test_rate_limit_or_silent_ca_is_reported_and_next_config_is_renewed(host, ca, trouble):
    ca.retry_after = {"34 hours": 34 * 3600, "a short wait": 21}.get(trouble)
    ca.holds_orders = trouble == "no answer"
    # The wrapper does not use exec, so lego runs as its child process.
    lego = host.write_secret("wrapper", f'#!/bin/sh\n{LEGO} "$@"\nexit $?\n')
    lego.chmod(0o700)
    configure(host, ZONE, PROXIED, lego=lego).rename(host.directory / "first.conf")
    configure(host, WWW)
    phrases = ["lego was stopped"] if ca.holds_orders else ["too many certificates", LIMIT_LINK]
    output = renew_with_time_limit(host, TIME_LIMIT, "first.conf", "lego.conf").ends(
        1, "first.conf", *phrases
    )
    assert "Nonce" not in output
    assert pki.names_in(file(host, ".crt", WWW)) == {WWW}


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["FREENS_MIN_WAIT", "EXEC_POLLING_INTERVAL"])
def test_time_limit_excludes_dns_propagation_and_configured_waits(host, setting):
    configure(host, ZONE, f"{setting}={TIME_LIMIT + 5}")
    assert renew_with_time_limit(host, TIME_LIMIT, "lego.conf").ends(0) == ""


def test_sigterm_reports_last_message_of_lego(host, ca):
    ca.holds_orders = True
    configure(host, ZONE, PROXIED)
    renewal = renew(host)
    wait_until(ca.has_seen_an_order.is_set, "the order", 90)
    renewal.terminate()
    renewal.ends(1, "Obtaining", "Interrupted")


@pytest.mark.parametrize("change", ["adds a name", "backdates the certificate"])
def test_no_second_order_when_ca_adds_domain_or_backdates_certificate(lab, host, ca, change):
    if change == "adds a name":
        ca.added_name = WWW
    else:
        ca.backdating = datetime.timedelta(days=9000)
    configure(host, ZONE, f"{PROXIED} LEGO_FLAGS=--force-cert-domains")
    assert renew(host).ends(0) == run(lab, host).ends(0) == status(host, "-q").ends(0) == ""
    assert (WWW in pki.names_in(file(host, ".crt")), lab.ca.orders()) == (bool(ca.added_name), 1)


def test_ca_that_always_requests_early_renewal_gets_only_one_renewal(lab, host, ca):
    if not lego_has_flag("--ari-disable"):
        pytest.skip("this lego has no ARI")
    ca.always_wants_renewal = True
    configure(host, ZONE, PROXIED)
    assert renew(host).ends(0) == ""
    ca.holds_orders = True  # While renewal is not due, a CA that does not answer is not reported.
    assert renew_with_time_limit(host, 3, "lego.conf").ends(0) == ""
    ca.holds_orders = False
    assert run(lab, host).ends(0) == run(lab, host).ends(0) == ""
    assert lab.ca.orders() == 2


@pytest.mark.slow
def test_slow_validation_gets_the_longer_time_limit(host, ca):
    ca.validation_seconds = TIME_LIMIT + 5
    configure(host, ZONE, PROXIED)
    assert renew_with_time_limit(host, TIME_LIMIT, "lego.conf", after_challenge=140).ends(0) == ""
    assert pki.names_in(file(host, ".crt")) == {ZONE}


def test_lego_is_stopped_when_validation_exceeds_its_time_limit(lab, host, ca):
    ca.validation_seconds = 3600
    configure(host, ZONE, PROXIED)
    renewal = renew_with_time_limit(host, 3600, "lego.conf", after_challenge=8)
    renewal.ends(1, "lego was stopped", "--cert.timeout SECONDS")
    assert lab.account.txt() == []


@pytest.fixture
def authorized(lab, host, ca):
    """Get a first certificate from a CA that needs no challenge for the next one."""
    lab.ca.restart(reuse_authorizations=True)
    configure(host, ZONE, PROXIED)
    renew(host).ends(0)
    yield
    lab.ca.restart()


@pytest.mark.parametrize("trouble", ["slow signing", "failed download", "no answer to the order"])
def test_no_second_order_when_the_ca_has_not_refused_the_first(lab, host, ca, authorized, trouble):
    """The CA may still issue the first certificate, and both would count against its limits."""
    ca.holds_signing = trouble == "slow signing"
    ca.refuses_downloads = trouble == "failed download"
    ca.holds_orders = trouble == "no answer to the order"
    timeout = "--http-timeout 3" if ca.holds_orders else "--cert.timeout 3"
    configure(host, ZONE, f"{PROXIED} LEGO_LOG_LEVEL=error LEGO_FLAGS='{timeout}'")
    output = renew(host, "--force").ends(1, "lego failed")
    assert lab.ca.orders() == 2
    assert ("--cert.timeout SECONDS" in output) or not ca.holds_signing


def test_second_order_is_made_when_the_ca_refuses_the_renewal_order(lab, host, ca, authorized):
    first = file(host, ".crt").read_bytes()
    ca.refuses_next_order = True
    assert renew(host, "--force").ends(0) == ""
    assert file(host, ".crt").read_bytes() != first


def test_renewal_registers_a_new_account_when_the_account_files_are_gone(lab, host):
    """lego 4 fails by itself here, without an answer from the CA, and needs a second attempt."""
    configure(host, ZONE)
    renew(host).ends(0)
    shutil.rmtree(host.directory / "lego/accounts")
    first = file(host, ".crt").read_bytes()
    assert run(lab, host, "--force").ends(0) == ""
    assert file(host, ".crt").read_bytes() != first


@pytest.mark.parametrize(
    "setting",
    ["LEGO_LOG_FORMAT=text", "LEGO_LOG_FORMAT=json", "LEGO_FLAGS='--log.format json'"],
)
def test_failed_validation_is_reported_in_any_log_format(host, ca, setting):
    if "--log" in setting and not is_lego_5():
        pytest.skip("only lego 5 has this flag")
    ca.fails_validation = True
    configure(host, ZONE, f"{PROXIED} {setting}")
    assert "Obtaining" not in renew(host).ends(1, WRONG_TXT)


def test_script_warning_is_reported_at_a_quiet_log_level(host):
    configure(host, ZONE, "LEGO_LOG_LEVEL=error LEGO_LOG_FORMAT=json")
    host.credentials.chmod(0o644)
    renew(host).ends(0, "chmod 600")
