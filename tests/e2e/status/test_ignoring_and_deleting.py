"""`status` suggests ignoring or deleting a certificate only when that is safe."""

import re

import pytest

from ...lab.certbot_directory import add
from ...lab.host import BIN
from ...lab.stored import commands_in, follow
from ...lab.world import ZONE
from ..common import (
    DAILY_CHECK,
    UNPRIVILEGED,
    daily_check,
    status,
    store_certbot_certificate,
    store_lego_certificate,
    write_lego_config,
    write_status_ini,
)

APP = f"app.{ZONE}"
ABANDONED_ZONE = "ended.example.com"


def ignore_lines(output):
    return re.findall(r"(?m)^ +(ignore = .*)", output)


def test_suggested_ignore_line_does_not_silence_a_certificate_of_the_same_name(host):
    """The site has moved from lego to certbot, and the user ignores lego's old certificate."""
    old_chain, _ = store_lego_certificate(host, APP, 10, False)
    store_certbot_certificate(host, APP, 80, True)
    [line] = ignore_lines(daily_check(host, "-q").ends(0, "1 warning"))
    assert line == f"ignore = {old_chain}"
    write_status_ini(host, f"{line}\n")
    assert daily_check(host, "-q").ends(0) == ""
    store_certbot_certificate(host, APP, -1, True)
    daily_check(host, "-q").ends(1, "has expired", "1 failure, 0 warnings")


def test_ambiguous_ignore_entry_ignores_nothing_and_lists_the_paths(host):
    old_chain, _ = store_lego_certificate(host, APP, -1, False)
    store_certbot_certificate(host, APP, -1, True)
    write_status_ini(host, f"ignore = {APP}\n")
    output = daily_check(host, "-q").ends(1, f'"{APP}" matches 2 certificates', "has expired")
    lines = [f"ignore = {host.directory}/etc/renewal/{APP}.conf", f"ignore = {old_chain}"]
    assert ignore_lines(output)[:2] == lines
    write_status_ini(host, "\n".join(lines))
    assert daily_check(host, "-q").ends(0) == ""


@pytest.mark.parametrize("name", ["old site", "it's", "site#2", "Site"])
def test_suggested_ignore_line_works_for_unusual_certificate_names(host, name):
    add(host, "site")
    add(host, name, days=(90, 10))
    [line] = ignore_lines(daily_check(host, "-q").ends(1))
    write_status_ini(host, f"{line}\n")
    daily_check(host).ends(
        0, f'"{name}" is on the ignore list', 'ok Certificate "site"', "0 failures, 0 warnings"
    )


@pytest.mark.parametrize("days_left", [80, 10])
def test_status_does_not_suggest_ignore_for_a_rejected_api_key(lab, host, days_left):
    add(host, days=(90, days_left))
    lab.api.key = "another"
    output = daily_check(host, "-q").ends(1, "rejected the API key")
    assert "ignore" not in output.replace(str(host.directory), "")
    assert commands_in(output)[True] == []


@pytest.mark.parametrize(
    "private", ["etc/live", "etc/archive", "etc/renewal/site.conf", "freens.ini"]
)
def test_status_does_not_suggest_ignore_when_the_user_forgot_sudo(host, private):
    add(host)
    (host.directory / private).chmod(0)
    run = host.start(*UNPRIVILEGED, BIN / "python", "-c", DAILY_CHECK, BIN / "freens-acme", "-q")
    assert "ignore" not in run.ends(1, "Permission denied").replace(str(host.directory), "")


def test_status_does_not_suggest_ignore_when_it_does_not_read_status_ini(host):
    add(host, days=(90, 10))
    assert "status.ini" not in status(host, "-q").ends(1, "overdue")


@pytest.mark.parametrize("store_certificate", [store_certbot_certificate, store_lego_certificate])
@pytest.mark.parametrize("remains", ["nothing", "the delegation", "the zone"])
def test_status_shows_how_to_delete_certificate_of_abandoned_domain(
    lab, host, store_certificate, remains
):
    add(host)
    if remains == "the delegation":
        lab.delegate(ABANDONED_ZONE)
    elif remains == "the zone":
        lab.account.add_zone(ABANDONED_ZONE)
    lab.publish()
    chain, _ = store_certificate(host, ABANDONED_ZONE, 80, True)
    follow(host, daily_check(host, "-q").ends(1), deleting=True)
    assert not chain.exists()
    daily_check(host).ends(0, "1 certificate: 0 failures, 0 warnings")


@pytest.mark.parametrize("fault", ["one of two domains is gone", "the API fails"])
def test_status_does_not_suggest_deleting_a_certificate_that_is_still_needed(lab, host, fault):
    if fault == "the API fails":
        add(host)
        lab.api.fail("GET", 400, path="/records")
    else:
        add(host, names=[ABANDONED_ZONE, ZONE])
    assert commands_in(status(host, "-q").ends(1))[True] == []


def test_status_does_not_suggest_deleting_a_certificate_that_was_never_issued(host):
    write_lego_config(host, "typo", "typo.example.com")
    output = daily_check(host, "-q").ends(1, "is not in any zone")
    assert commands_in(output)[True] == []


def test_served_certificate_of_abandoned_domain_gets_advice_but_no_delete_command(host, nginx):
    nginx(("127.0.0.1:443", "_", *store_certbot_certificate(host, ABANDONED_ZONE, 80, True)))
    output = status(host, "-q").ends(1, "docs/monitoring.md#remove-a-site")
    assert "rm -r" not in output


@pytest.mark.parametrize("backup", ["site-old", "a-site", "site.old", "z-site"])
@pytest.mark.parametrize("backup_options", ["webroot", "dns-freens"])
def test_backup_of_a_renewal_file_does_not_hide_a_revoked_key(host, backup, backup_options):
    """The backup dates from when the site used webroot, or another credentials file."""
    revoked = host.write_secret("revoked.ini", "dns_freens_api_key = revoked\n")
    options = f"authenticator = dns-freens\ndns_freens_credentials = {revoked}"
    path = add(host, options=options, top=f"archive_dir = {host.directory}/etc/archive/site")
    old_text = path.read_text().replace("dns-freens", backup_options)
    path.with_name(f"{backup}.conf").write_text(old_text.replace("revoked.ini", "freens.ini"))
    status(host, "-q").ends(1, "rejected the API key", "1 certificate: 1 failure")
