"""Whatever the CA does, lego neither holds the job up nor orders at every run."""

import datetime

import pytest

from ...lab import pki
from ...lab.ca_proxy import LIMIT_LINK, CaProxy
from ...lab.daemons import wait_until
from ...lab.host import LEGO, lego_knows
from ...lab.lego_renew import configure, file, impatient, renew, run, status
from ...lab.world import ZONE

pytestmark = pytest.mark.on_each_lego

WWW = f"www.{ZONE}"
PROXIED = f"LEGO_SERVER={CaProxy.DIRECTORY}"
PATIENCE = 25  # lego's own pauses, as it asks whether a challenge has passed, stay below this


@pytest.fixture
def ca(lab):
    proxy = CaProxy(lab)
    yield proxy
    proxy.close()


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["34 hours", "a short wait", "no answer"])
def test_a_ca_that_makes_lego_wait_is_quoted_and_the_next_file_is_renewed(host, ca, trouble):
    ca.retry_after = {"34 hours": 34 * 3600, "a short wait": 21}.get(trouble)
    ca.holds_orders = trouble == "no answer"
    lego = host.write_secret("wrapper", f'#!/bin/sh\n{LEGO} "$@"\nexit $?\n')  # with no exec
    lego.chmod(0o700)
    configure(host, ZONE, PROXIED, lego=lego).rename(host.directory / "first.conf")
    configure(host, WWW)
    phrases = ["lego was stopped"] if ca.holds_orders else ["too many certificates", LIMIT_LINK]
    output = impatient(host, PATIENCE, "first.conf", "lego.conf").ends(1, "first.conf", *phrases)
    assert "Nonce" not in output
    assert pki.names_in(file(host, ".crt", WWW)) == {WWW}


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["FREENS_MIN_WAIT", "EXEC_POLLING_INTERVAL"])
def test_our_scripts_time_and_the_owners_waits_do_not_count(host, setting):
    configure(host, ZONE, f"{setting}={PATIENCE + 5}")
    assert impatient(host, PATIENCE, "lego.conf").ends(0) == ""


def test_after_term_the_message_has_what_lego_said(host, ca):
    ca.holds_orders = True
    configure(host, ZONE, PROXIED)
    renewal = renew(host)
    wait_until(ca.has_seen_an_order.is_set, "the order", 90)
    renewal.terminate()
    renewal.ends(1, "Obtaining", "Interrupted")


@pytest.mark.parametrize("deed", ["adds a name", "dates it far back"])
def test_what_the_ca_puts_into_a_certificate_brings_no_second_order(lab, host, ca, deed):
    if deed == "adds a name":
        ca.added_name = WWW
    else:
        ca.backdating = datetime.timedelta(days=9000)
    configure(host, ZONE, f"{PROXIED} LEGO_FLAGS=--force-cert-domains")
    assert renew(host).ends(0) == run(lab, host).ends(0) == status(host, "-q").ends(0) == ""
    assert (WWW in pki.names_in(file(host, ".crt")), lab.ca.orders()) == (bool(ca.added_name), 1)


def test_a_ca_that_always_wants_an_early_renewal_gets_one(lab, host, ca):
    if not lego_knows("--ari-disable"):
        pytest.skip("this lego has no ARI")
    ca.always_wants_renewal = True
    configure(host, ZONE, PROXIED)
    assert renew(host).ends(0) == ""
    ca.holds_orders = True  # while nothing is due, a CA that does not answer needs nobody
    assert impatient(host, 3, "lego.conf").ends(0) == ""
    ca.holds_orders = False
    assert run(lab, host).ends(0) == run(lab, host).ends(0) == ""
    assert lab.ca.orders() == 2
