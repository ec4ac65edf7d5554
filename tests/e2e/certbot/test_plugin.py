"""Tests of the plugin with the real certbot. `make compat` runs them with several versions."""

import os
import pty
import re
import shlex
import signal

import pytest

from ...lab import network
from ...lab.account import NEVER
from ...lab.api import KEY
from ...lab.world import ZONE
from ..common import APEX_AND_WILDCARD, NAME, challenge_questions, names_written


@pytest.mark.on_each_certbot
@pytest.mark.smoke
def test_certbot_issues_and_renews_apex_and_wildcard_certificate(lab, host):
    lab.account.lag.update(a=0.2, b=2)
    before = lab.account.contents()
    output = host.issue(APEX_AND_WILDCARD).ends(0, "2 records on a.freens.ru, b.freens.ru")
    assert output.count("Waiting up to 180 s") == 1
    assert host.names() == set(APEX_AND_WILDCARD)
    first = host.certificate.read_bytes()

    lab.time_passes()
    assert host.renew().ends(0) == ""
    assert host.certificate.read_bytes() != first
    assert lab.ca.validations() >= 3
    assert lab.account.contents() == before
    assert "." in lab.resolver.questions()
    assert challenge_questions(lab) == []
    host.command("freens-acme", "status", "--certbot-dir=etc").ends(0, "0 failures, 0 warnings")


@pytest.mark.on_each_certbot
def test_highest_verbosity_shows_no_plugin_warning_and_no_api_key(lab, host):
    lab.api.fail("POST", 500, times=1, body={"error": f"key {KEY} is overloaded"})
    output = host.issue([ZONE], "-vvvv", "--debug", env={"PYTHONWARNINGS": "always"}).ends(0)
    plugin_words = (
        "freens",
        "zope.interface.",
        "iauthenticator",
        "ipluginfactory",
        "domain attribute",
    )
    warnings = [line.lower() for line in output.splitlines() if "Warning:" in line]
    assert [line for line in warnings if any(word in line for word in plugin_words)] == []
    assert "deprecated" not in "".join(line for line in output.splitlines() if "dns-freens" in line)


def test_certbot_follows_a_cname_from_the_registrars_zone(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME main.{ZONE}."]
    lab.publish()
    host.issue(["example.com", "*.example.com"]).ends(0)
    assert names_written(lab) == ["main", "main"]
    assert host.names() == {"example.com", "*.example.com"}
    assert lab.account.txt() == []


def test_certbot_works_with_the_api_key_in_the_environment(lab, host):
    run = host.certonly(APEX_AND_WILDCARD, "-n", "-a", "dns-freens", env={"FREENS_API_KEY": KEY})
    run.ends(0, "FREENS_API_KEY", "set the same variable when you run `certbot renew`")
    lab.time_passes()
    host.renew().ends(1, "No FreeNS API key")
    host.renew(env={"FREENS_API_KEY": KEY}).ends(0)


@pytest.mark.on_each_certbot
def test_certbot_prompts_for_the_credentials_file_and_saves_its_path(lab, host):
    keyboard, terminal = pty.openpty()
    run = host.certonly([ZONE], "-a", "dns-freens", stdin=terminal)
    run.await_output("path to your FreeNS credentials")
    os.write(keyboard, f"{KEY}\n".encode())
    run.await_output("Enter the path of the file, not the API key")
    os.write(keyboard, b"freens.ini\n")
    run.ends(0)
    lab.time_passes()
    assert host.renew().ends(0) == ""


def test_propagation_flag_overrides_the_environment_and_is_saved_for_renewal(lab, host):
    env = {"FREENS_PROPAGATION_TIMEOUT": 99}
    run = host.issue(APEX_AND_WILDCARD, "--dns-freens-propagation-seconds", "3", env=env)
    run.ends(0, "up to 3 s")
    first = host.certificate.read_bytes()
    lab.account.lag["b"] = NEVER
    host.renew().ends(1, "After 3 s", "b.freens.ru")
    assert host.certificate.read_bytes() == first
    stored = (host.directory / "etc/renewal/lab.conf").read_text().splitlines()
    assert sorted(line for line in stored if "freens_" in line.partition("=")[0]) == [
        f"dns_freens_credentials = {host.credentials}",
        "dns_freens_propagation_seconds = 3",
    ]


@pytest.mark.parametrize(
    ("in_force", "advice"),
    [
        ("flag", "the certbot option --dns-freens-propagation-seconds"),
        ("variable", "the environment variable FREENS_PROPAGATION_TIMEOUT."),
        ("file", "dns_freens_propagation_timeout in {credentials}."),
    ],
)
def test_timeout_error_names_the_option_in_force(lab, host, in_force, advice):
    """The options with lower precedence are set too. Raising only the named option must help."""

    def issue(seconds):
        values = {"file": 1, "variable": "" if in_force == "file" else 1, in_force: seconds}
        lines = f"dns_freens_api_key = {KEY}\ndns_freens_propagation_timeout = {values['file']}\n"
        host.write_secret("freens.ini", lines)
        flags = [f"--dns-freens-propagation-seconds={seconds}"] if in_force == "flag" else []
        return host.issue([ZONE], *flags, env={"FREENS_PROPAGATION_TIMEOUT": values["variable"]})

    lab.account.lag["b"] = NEVER
    advice = advice.format(credentials=host.credentials)
    issue(3).ends(1, f"raise the propagation timeout with {advice}")
    lab.account.lag["b"] = 0
    lab.account.catch_up()
    issue(40).ends(0, "Waiting up to 40 s")


def test_timeout_error_on_renewal_names_the_saved_option(lab, host):
    # Use several names, because Pebble sometimes reuses an authorization even with reuse off.
    host.issue([*APEX_AND_WILDCARD, f"www.{ZONE}"], "--dns-freens-propagation-seconds=3").ends(0)
    lab.time_passes()
    lab.account.lag["b"] = NEVER
    host.renew().ends(1, "dns_freens_propagation_seconds in the certificate's renewal config")
    lab.account.lag["b"] = 0
    lab.account.catch_up()
    conf = host.directory / "etc/renewal/lab.conf"
    conf.write_text(conf.read_text().replace("seconds = 3", "seconds = 40"))
    renew = ["renew", "--force-renewal", "--no-random-sleep-on-renew"]
    host.certbot(*renew).ends(0, "Waiting up to 40 s")


@pytest.mark.on_each_certbot
def test_host_that_would_stop_resolving_is_reported_even_when_quiet(lab, host):
    lab.account.add(ZONE, "* CNAME lb.example.net")
    lab.publish()
    host.issue([f"app.{ZONE}"], "-q").ends(1, f"would stop app.{ZONE}")
    host.issue([f"app.{ZONE}"], "-q", env={"FREENS_ALLOW_HIDING": "yes"}).ends(0, "will stop app")


def test_negative_propagation_seconds_are_rejected(lab, host):
    host.issue([ZONE], "--dns-freens-propagation-seconds=-1").ends(1, "seconds must be a whole")
    assert lab.api.requests == []


def test_malformed_credentials_line_is_not_logged(host):
    host.write_secret("freens.ini", f"# FreeNS\n{KEY[:-1]}\n")
    host.issue([ZONE]).ends(1, "freens.ini, line 2")


def test_failed_cleanup_keeps_the_certificate_and_is_reported_even_when_quiet(lab, host):
    lab.api.fail("DELETE", 400, times=1)
    output = host.issue([*APEX_AND_WILDCARD, f"www.{ZONE}"], "-q").ends(0, "Clean-up failed")
    [left] = lab.account.txt()
    assert left.split()[-1] in output
    assert len(host.names()) == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.on_each_certbot
def test_a_signal_during_the_wait_removes_the_records(lab, host, number):
    lab.account.lag["b"] = NEVER
    run = host.issue(APEX_AND_WILDCARD)
    run.await_output("a.freens.ru is up to date")
    assert len(lab.account.txt()) == 2
    run.send_signal(number)
    assert run.wait(30) != 0
    assert lab.account.txt() == []
    assert lab.ca.validations() == 0


@pytest.fixture
def _requires_auth_hints(host):
    if host.certbot("--version").ends(0).split()[-1] == "1.12.0":
        pytest.skip("this version of certbot does not show authenticator hints")


@pytest.mark.usefixtures("_requires_auth_hints")
@pytest.mark.parametrize(
    ("limit", "lag", "hints"),
    [
        (
            "180",
            0,
            [
                "incorrect TXT value, try again in a minute",
                "cache to expire before each validation, set dns_freens_min_wait in /",
            ],
        ),
        ("0", NEVER, ["timeout is 0. Raise the timeout with the certbot option --dns-freens-prop"]),
    ],
)
def test_hint_after_failed_validation_depends_on_the_propagation_wait(lab, host, limit, lag, hints):
    network.ask(network.RESOLVER, NAME)  # This makes the CA's resolver cache a negative answer.
    lab.account.lag.update(a=lag, b=lag)
    run = host.issue([ZONE], "--dns-freens-propagation-seconds", limit)
    run.ends(1, *hints, "freens-acme check")
    assert lab.account.txt() == []


@pytest.mark.usefixtures("_requires_auth_hints")
@pytest.mark.on_each_certbot
def test_hint_lists_servers_that_could_not_be_queried(lab, host):
    lab.account.lag.update(a=NEVER, b=NEVER)
    run = host.issue(
        [ZONE], "--dns-freens-propagation-seconds=1", env={"FREENS_NAMESERVERS": "127.0.9.9"}
    )
    run.ends(1, "could not confirm the TXT records on these name servers: 127.0.9.9")


SWITCH_TO_PLUGIN = ["renew", "-a", "dns-freens", "--force-renewal", "--no-random-sleep-on-renew"]


@pytest.fixture
def _reused_authorizations(lab):
    """Make the CA reuse valid authorizations, as Let's Encrypt does for some weeks."""
    lab.ca.restart(reuse_authorizations=True)
    yield
    lab.ca.restart()


@pytest.mark.usefixtures("_reused_authorizations")
@pytest.mark.on_each_certbot
def test_credentials_path_is_saved_when_the_ca_reuses_authorizations(lab, host):
    host.issue_by_hooks([ZONE]).ends(0)
    host.certbot(*SWITCH_TO_PLUGIN, env={"FREENS_CREDENTIALS": "freens.ini"}).ends(0)
    assert lab.ca.validations() == 1
    stored = (host.directory / "etc/renewal/lab.conf").read_text().splitlines()
    assert f"dns_freens_credentials = {host.credentials}" in stored


@pytest.mark.usefixtures("_reused_authorizations")
def test_api_key_given_as_credentials_path_is_not_saved(host):
    host.issue_by_hooks([ZONE]).ends(0)
    host.certbot(*SWITCH_TO_PLUGIN, env={"FREENS_CREDENTIALS": KEY}).ends(0)
    assert host.leaks() == []


# certbot's second order needs the first order's authorizations.
@pytest.mark.usefixtures("_reused_authorizations")
@pytest.mark.on_each_certbot
def test_allow_subset_of_names_drops_a_domain_outside_the_account(lab, host):
    host.issue([ZONE, "example.net"]).ends(1, "is not in any zone")
    host.issue([ZONE, "example.net"], "--allow-subset-of-names").ends(0, "is not in any zone")
    assert (host.names(), lab.account.txt()) == ({ZONE}, [])


def test_allow_subset_of_names_skips_validation_when_no_domain_is_left(lab, host):
    host.issue(["example.net"], "--allow-subset-of-names").ends(1, "None of the requested domains")
    assert lab.ca.validations() == 0


def test_allow_subset_of_names_drops_no_domain_after_an_api_error(lab, host):
    lab.account.add_zone("other.example.com")
    lab.delegate("other.example.com")
    lab.publish()
    lab.api.fail("GET", 400, path=f"/{lab.account.zones[ZONE].id}/records")
    host.issue([ZONE, "other.example.com"], "--allow-subset-of-names").ends(
        1, "Cannot list the records"
    )
    assert lab.ca.validations() == 0


@pytest.mark.on_each_certbot
def test_command_suggested_by_status_switches_a_manual_certificate_to_the_plugin(lab, host):
    host.issue_by_hooks(APEX_AND_WILDCARD, "--key-type=rsa").ends(0)
    conf = host.directory / "etc/renewal/lab.conf"
    # Without hooks, the certificate looks as if it was validated manually.
    conf.write_text(re.sub(r"(?m)^manual_\w+_hook.*\n", "", conf.read_text()))
    host.renew().ends(1)
    status = ["freens-acme", "status", "-q", "--certbot-dir=etc"]
    output = host.command(*status).ends(1, "certbot cannot renew it")
    [line] = [line for line in output.splitlines() if line.startswith("  certbot ")]
    lab.time_passes()
    host.certbot(*shlex.split(line)[1:], env={"FREENS_CREDENTIALS": host.credentials}).ends(0)
    assert host.command(*status).ends(0) == ""
    lab.time_passes()
    assert (host.renew().ends(0), host.names()) == ("", set(APEX_AND_WILDCARD))
    assert [path.name for path in conf.parent.iterdir()] == ["lab.conf"]
