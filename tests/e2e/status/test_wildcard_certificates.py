"""`status` finds a wildcard certificate that is served only under the names of real hosts."""

import json
import re
import signal

import pytest

from ...lab import network
from ...lab.certbot_directory import add
from ...lab.host import BIN
from ...lab.lego_renew import configure, store
from ...lab.world import ZONE
from ..common import (
    APEX_AND_WILDCARD,
    daily_check,
    status,
    store_certbot_certificate,
    store_unknown_certificate,
    write_status_ini,
)

HTTPS = "127.0.0.1:443"
REJECTING_SITE = f"server {{ listen {HTTPS} ssl default_server; ssl_reject_handshake on; }}"
NOT_SEEN = "not seen on this host's web and mail ports, which is normal if you use it elsewhere."


@pytest.fixture(params=["dummy certificate", "ssl_reject_handshake"])
def default_site(request, lab):
    if request.param == "ssl_reject_handshake":
        return REJECTING_SITE
    return (HTTPS, "_", lab.certificate, lab.certificate)


def store_wildcard(host, days_left):
    return store_certbot_certificate(host, "site", days_left, True, APEX_AND_WILDCARD)


@pytest.mark.smoke
def test_status_fails_until_proxy_with_old_wildcard_is_reloaded(lab, host, nginx, default_site):
    lab.account.add(ZONE, "app A 192.0.2.1", "git A 192.0.2.1")
    proxy = nginx(default_site, (HTTPS, f"app.{ZONE} git.{ZONE}", *store_wildcard(host, 10)))
    store_wildcard(host, 89)
    status(host, "-q").ends(1, f"older certificate for app.{ZONE}", "port 443", "1 failure")
    proxy.send_signal(signal.SIGHUP)
    proxy.await_output("exited with code 0")
    status(host).ends(0, "It is served on port 443", "0 failures, 0 warnings")


@pytest.mark.parametrize("record", ["app AAAA 2001:db8::1", f"app CNAME www.{ZONE}", "own zone"])
def test_status_fails_when_proxy_serves_expired_copy_of_legos_wildcard(
    lab, host, nginx, default_site, record
):
    if record == "own zone":
        lab.account.add_zone(f"app.{ZONE}", "@ A 192.0.2.1")
    else:
        lab.account.add(ZONE, record)
    configure(host, f"*.{ZONE}")
    store(host, f"_.{ZONE}", [f"*.{ZONE}"])
    nginx(
        default_site,
        (HTTPS, f"app.{ZONE}", *store_unknown_certificate(host, [f"*.{ZONE}"], (90, -1))),
    )
    run = host.command("freens-acme", "status", "-q", "--lego-conf=lego.conf")
    run.ends(
        1,
        f"different certificate for app.{ZONE}, and that certificate was not renewed in time",
        "1 failure",
    )


def test_status_is_quiet_when_covered_hosts_have_other_valid_certificates(
    lab, host, nginx, default_site
):
    """The expired certificate is for a host two levels down, which the wildcard does not cover."""
    lab.account.add(ZONE, "own A 192.0.2.1", "proxy A 192.0.2.1", "a.deep A 192.0.2.1")
    store_wildcard(host, 80)
    nginx(
        default_site,
        (HTTPS, f"own.{ZONE}", *store_certbot_certificate(host, f"own.{ZONE}", 40, True)),
        (HTTPS, f"proxy.{ZONE}", *store_unknown_certificate(host, [f"proxy.{ZONE}"])),
        (HTTPS, f"a.deep.{ZONE}", *store_unknown_certificate(host, [f"a.deep.{ZONE}"], (90, -1))),
    )
    assert status(host, "-q").ends(0) == ""
    assert len(lab.api.requests) == 2


def test_valid_certificate_for_one_host_does_not_replace_an_unmanaged_wildcard(lab, host, nginx):
    add(host, "apex", [ZONE])
    store_certbot_certificate(host, "old", 10, False, [f"*.{ZONE}"])
    nginx(REJECTING_SITE, (HTTPS, f"www.{ZONE}", *store_unknown_certificate(host, [f"www.{ZONE}"])))
    status(host, "-q").ends(0, "is overdue", "0 failures, 1 warning")


@pytest.mark.parametrize("layout", ["only a * record", "tied to one address"])
def test_summary_says_not_seen_when_served_names_cannot_be_discovered(
    lab, host, nginx, default_site, layout
):
    """The user then adds `served =`, as the manual says, and the old certificate is found."""
    address = network.SPARE if layout == "tied to one address" else "127.0.0.1"
    lab.account.add(ZONE, f"{'app' if layout == 'tied to one address' else '*'} A {address}")
    lab.publish()
    nginx(default_site, (f"{address}:443", f"app.{ZONE}", *store_wildcard(host, 10)))
    store_wildcard(host, 89)
    add(host, "other", ["example.org"], options="authenticator = webroot")
    lines = daily_check(host).ends(0).splitlines()
    assert [line.endswith(f" The certificate was {NOT_SEEN}") for line in lines[:2]] == [True, True]
    daily_check(host, "--all").ends(0, f"- served The certificate was {NOT_SEEN}")
    assert daily_check(host, "-q").ends(0) == ""
    write_status_ini(host, f"served = app.{ZONE}\n")
    daily_check(host, "-q").ends(1, "overdue", f"app.{ZONE}:443")


def test_status_requests_at_most_1000_hosts_and_says_so(lab, host, nginx):
    lab.account.add(ZONE, *(f"h{number:04} A 192.0.2.1" for number in range(1000)))
    expired = store_unknown_certificate(host, [f"*.{ZONE}"], (90, -1))
    nginx(
        REJECTING_SITE,
        (HTTPS, f"h0999.{ZONE}", *store_wildcard(host, 80)),
        (HTTPS, f"www.{ZONE}", *expired),
    )
    findings = json.loads(status(host, "--json").ends(0))["findings"]
    [limit] = [each for each in findings if each.get("can_wait")]
    assert "covers 1001 names in the DNS zone" in limit["message"]
    assert "first 1000" in limit["message"]
    assert NOT_SEEN not in status(host, "--all").ends(0)


@pytest.mark.slow
def test_status_stays_under_80_mb_for_certificates_with_100_names(host, nginx):
    sites = []
    for number in range(5):
        names = [f"n{each}.c{number}.{ZONE}" for each in range(100)]
        files = store_certbot_certificate(host, f"c{number}", 80, True, names)
        for port in (443, 465, 993, 995):
            sites.append((f"127.0.0.1:{port}", f"*.c{number}.{ZONE}", *files))
    nginx(*sites)
    program = (
        "import pathlib, sys; from certbot_dns_freens.cli import main; code = main(); "
        "print(pathlib.Path('/proc/self/status').read_text()); sys.exit(code)"
    )
    output = host.start(BIN / "python", "-c", program, "status", "--certbot-dir=etc").ends(0)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) < 80 * 1024
    assert output.count("served on ports 443, 465, 993, 995") == 5
