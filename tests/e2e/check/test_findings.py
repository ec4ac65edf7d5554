"""`freens-acme check`: each test breaks one thing, and expects a finding about it."""

import json
import os
import pty
import signal
from contextlib import suppress

import dns.message
import dns.rdatatype
import dns.rrset
import pytest

from ...lab import network
from ...lab.account import NEVER
from ...lab.api import KEY
from ...lab.host import BIN
from ...lab.stored import follow
from ...lab.world import FREENS, IDN_ZONE, ZONE
from ..common import APEX_AND_WILDCARD, OTHER, VALUE, challenge_questions, digests, names_written


def check(lab, host, *arguments, status=0, **env):
    """Run `freens-acme check`, and return its findings.

    Also assert that the zones are unchanged, and that no challenge name was sent to the resolver.
    """
    lab.publish()
    before = lab.account.contents()
    run = host.command("freens-acme", "check", "--json", *(arguments or [ZONE]), env=env)
    report = json.loads(run.ends(status))
    assert (report["status"] == "failure") == bool(status)
    assert lab.account.contents() == before
    assert challenge_questions(lab) == []
    return report["findings"]


def problems(findings):
    return [f"{each['status']} {each['step']}" for each in findings if each["status"] != "ok"]


def step(findings, name):
    return next(each for each in findings if each["step"] == name)


@pytest.mark.smoke
def test_check_passes_and_reports_the_propagation_time_of_each_server(lab, host):
    lab.account.lag["b"] = 1.5
    findings = check(lab, host, *APEX_AND_WILDCARD)
    assert problems(findings) == []
    assert [each["step"] for each in findings if each["name"] == ZONE] == [
        *["record", "delegation", "server", "server", "leftovers", "wildcard", "caa"]
    ]
    seconds = step(findings, "probe")["seconds"]
    assert seconds["a.freens.ru"] < seconds["b.freens.ru"]
    assert names_written(lab) == ["_acme-challenge"]


def test_check_normalizes_domain_names_and_writes_nothing_with_no_probe(lab, host):
    lab.account.add_zone("пример.рф")
    lab.delegate(IDN_ZONE)
    findings = check(lab, host, "--no-probe", "*.Пример.РФ.", f"{ZONE.upper()},{ZONE}.")
    assert {each["name"] for each in findings} == {None, f"*.{IDN_ZONE}", ZONE}
    assert {request.method for request in lab.api.requests} == {"GET"}


def test_check_reports_a_missing_key_a_wrong_key_and_a_world_readable_file(lab, host):
    assert problems(check(lab, host, status=1, FREENS_CREDENTIALS="")) == ["failure settings"]
    assert problems(check(lab, host, status=1, FREENS_API_KEY=KEY + "x")) == ["failure key"]
    host.credentials.chmod(0o644)
    findings = check(lab, host)
    assert problems(findings) == ["warning file"]
    assert step(findings, "file")["commands"] == [f"chmod 600 {host.credentials}"]


def test_the_printed_fixes_make_check_and_issuance_pass(lab, host):
    lab.delegate(ZONE, [])
    lab.registrar["example.com."] += ['@ CAA 0 issue "other.example.net"']
    lab.publish()
    names = [*APEX_AND_WILDCARD, "example.com"]
    output = host.command("freens-acme", "check", *names).ends(1, "failure delegation")
    pasted = [line for line in output.splitlines() if line.startswith("  ") and line[2] != " "]
    lab.registrar["example.com."] += [line.strip() for line in pasted]
    assert problems(check(lab, host, *names)) == []
    host.issue(names).ends(0)
    assert host.names() == set(names)


def test_check_shows_a_cname_chain_and_fails_on_a_loop(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME x.{ZONE}."]
    findings = check(lab, host, "example.com")
    chain = f"_acme-challenge.example.com -> x.{ZONE}"
    assert step(findings, "alias")["message"] == f"The CA will follow the CNAME chain {chain}."
    expected = f'The TXT record will have the name "x" in zone {ZONE}.'
    assert step(findings, "record")["message"] == expected
    lab.account.add(ZONE, "x CNAME _acme-challenge.example.com")
    assert problems(check(lab, host, "example.com", status=1)) == ["failure record"]


def test_check_fails_when_the_zone_is_also_delegated_to_another_provider(lab, host):
    lab.move_to_old_provider(ZONE, also=FREENS)
    findings = check(lab, host, status=1)
    assert problems(findings) == ["failure delegation", "warning probe"]
    assert "old.example.net" in step(findings, "delegation")["message"]
    assert step(findings, "delegation")["records"] == [f"{ZONE}. NS {name}" for name in FREENS]


def test_check_warns_when_the_zone_is_delegated_to_only_one_server(lab, host):
    lab.delegate(ZONE, FREENS[:1])
    assert problems(check(lab, host)) == ["warning delegation"]


def test_check_warns_when_the_zone_is_inactive(lab, host):
    lab.account.zones[ZONE].active = False
    assert problems(check(lab, host)) == ["warning zone"]


def test_check_warns_when_a_name_server_is_down(lab, host):
    lab.network.drop(f"ip daddr {network.SERVER_B}")
    findings = check(lab, host, FREENS_PROPAGATION_TIMEOUT=2)
    assert problems(findings) == ["warning server", "warning probe"]
    assert step(findings, "probe")["seconds"]["b.freens.ru"] is None


def test_check_fails_when_a_name_server_is_not_authoritative(lab, host):
    lab.network.redirect(f"ip daddr {network.SERVER_B}", network.REGISTRAR)
    assert problems(check(lab, host, "--no-probe", ZONE, status=1)) == ["failure server"]


@pytest.mark.parametrize("intercepted", [False, True])
def test_check_warns_when_port_53_is_closed_or_intercepted(lab, host, intercepted):
    match = f"ip daddr != {network.RESOLVER}"
    lab.network.redirect(match, network.RESOLVER) if intercepted else lab.network.drop(match)
    findings = check(lab, host)
    assert problems(findings) == ["warning delegation", "warning caa", "warning probe"]
    assert ("a DNS cache intercepted" in step(findings, "delegation")["message"]) == intercepted
    assert "port 53" in step(findings, "delegation")["fix"]


@pytest.mark.parametrize("intercepted", [False, True])
@pytest.mark.parametrize("nameservers", ["", "a.freens.ru"])
def test_blocked_port_53_causes_only_warnings_for_an_alias(lab, host, nameservers, intercepted):
    """Issuance continues without port 53, so `status` must get no failure to raise an alert for."""
    lab.registrar["example.com."] += [f"_acme-challenge CNAME x.{ZONE}."]
    lab.publish()
    match = f"ip daddr != {network.RESOLVER}"
    lab.network.redirect(match, network.RESOLVER) if intercepted else lab.network.drop(match)
    arguments = ["check", "--json", "--no-probe", "example.com"]
    run = host.command("freens-acme", *arguments, env={"FREENS_NAMESERVERS": nameservers})
    third = "warning server" if nameservers else "warning delegation"
    assert problems(json.loads(run.ends(0))["findings"]) == ["warning alias", third, "warning caa"]


def test_check_uses_the_caa_records_of_the_closest_parent_domain(lab, host):
    lab.registrar["example.com."] += ['@ CAA 0 issue "letsencrypt.org"', '@ CAA 0 issuewild ";"']
    findings = check(lab, host, f"a.www.{ZONE}", f"*.{ZONE}", status=1)
    [failure] = [each for each in findings if each["status"] != "ok"]
    assert failure["name"] == f"*.{ZONE}"
    assert failure["records"] == ['example.com. CAA 0 issuewild "letsencrypt.org"']

    lab.account.add(ZONE, '@ CAA 0 issue "other.example.net"')
    assert problems(check(lab, host, "--ca", "Other.example.net", f"*.{ZONE}")) == []


def test_caa_follows_the_hosts_cname(lab, host):
    lab.account.add(ZONE, "shop CNAME lb.example.net")
    lab.registrar["example.net."] += ['lb CAA 0 issue ";"']
    findings = check(lab, host, f"shop.{ZONE}", status=1)
    assert problems(findings) == ["failure caa"]
    assert "lb.example.net" in step(findings, "caa")["message"]


def test_caa_check_fails_when_the_host_has_a_cname_loop(lab, host):
    lab.account.add(ZONE, f"shop CNAME lb.{ZONE}", f"lb CNAME shop.{ZONE}")
    findings = check(lab, host, f"shop.{ZONE}", status=1)
    assert problems(findings) == ["failure caa"]
    assert "CNAME loop" in step(findings, "caa")["message"]


def test_check_fails_when_the_top_level_domain_does_not_exist(lab, host):
    findings = check(lab, host, "example.comm", status=1)
    assert "no top-level domain comm" in step(findings, "record")["message"]


def test_check_fails_under_an_external_wildcard_cname_and_keeps_the_host_online(lab, host):
    lab.account.add(ZONE, "* CNAME lb.example.net")
    assert problems(check(lab, host, f"app.{ZONE}", status=1)) == ["failure wildcard"]
    findings = check(lab, host, f"app.{ZONE}", FREENS_ALLOW_HIDING="yes")
    assert problems(findings) == ["warning wildcard"]
    assert f"app.{ZONE}. CNAME lb.example.net." in step(findings, "wildcard")["records"]
    [written] = names_written(lab)
    assert written.startswith("_acme-challenge.probe-")


def test_check_warns_about_leftover_records_and_suggests_sweep(lab, host):
    lab.account.add(ZONE, f"_acme-challenge.www TXT {VALUE}")
    findings = check(lab, host)
    assert problems(findings) == ["warning leftovers"]
    assert step(findings, "leftovers")["commands"] == [f"freens-acme sweep --delete {ZONE}"]


@pytest.mark.parametrize("count", [1, 10])
def test_commands_from_check_delete_leftovers_at_an_alias_target(lab, host, count):
    """`sweep` cannot recognise these records, so `check` prints a command for each of them."""
    lab.account.add(ZONE, f"_acme-challenge CNAME proof.{ZONE}", "proof TXT a-note")
    before = lab.account.contents()
    # The first value starts with a dash, so that it looks like a command-line option.
    values = [f"-{VALUE[1:]}", *digests(count - 1)]
    lab.account.add(ZONE, *(f"proof TXT {value}" for value in values))
    lab.publish()
    output = host.command("freens-acme", "check", "--no-probe", ZONE).ends(0)
    follow(host, output)
    assert lab.account.contents() == before
    assert "freens-acme sweep" not in output
    assert problems(check(lab, host, "--no-probe", ZONE)) == []


def test_user_can_keep_a_token_at_an_alias_target_and_delete_the_leftovers(lab, host):
    """The user's token looks exactly like a challenge, so `sweep --delete` must not touch it."""
    lab.account.add(ZONE, f"_acme-challenge CNAME proof.{ZONE}", f"proof TXT {OTHER}")
    before = lab.account.contents()
    lab.account.add(ZONE, f"proof TXT {VALUE}", f"_acme-challenge.www TXT {VALUE}")
    found = step(check(lab, host, "--no-probe", "--credentials=freens.ini", ZONE), "leftovers")
    sweep, *removals = found["commands"]
    [removal] = [command for command in removals if not command.endswith(OTHER)]
    script = f"{sweep} --grace=0; {removal}"
    host.start("/bin/sh", "-ec", script, env={"PATH": f"{BIN}:/usr/bin"}).ends(0)
    assert lab.account.contents() == before


def test_check_fails_when_a_name_server_never_gets_the_test_record(lab, host):
    lab.account.lag["b"] = NEVER
    findings = check(lab, host, status=1, FREENS_PROPAGATION_TIMEOUT=2)
    assert problems(findings) == ["failure probe"]
    assert "b.freens.ru" in step(findings, "probe")["message"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_check_in_a_terminal_shows_colour_and_progress_and_cleans_up_on_ctrl_c(lab, host, no_color):
    lab.account.lag["b"] = NEVER
    screen, terminal = pty.openpty()
    run = host.command("freens-acme", "check", ZONE, stdout=terminal, env={"NO_COLOR": no_color})
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while b"a.freens.ru is up to date" not in shown:
            shown += os.read(screen, 4096)
    assert len(lab.account.txt()) == 1
    run.send_signal(signal.SIGINT)
    run.ends(1, "Interrupted")
    assert lab.account.txt() == []
    assert (b"\033[32mok" in shown) == (not no_color)


def test_check_in_a_pipe_prints_plain_lines_that_fit_80_columns(lab, host):
    lab.account.add(ZONE, "* CNAME lb.example.net")
    lab.publish()
    run = host.command(
        "freens-acme", "check", f"app.{ZONE}", env={"FREENS_CREDENTIALS": "freens.ini"}
    )
    lines = run.ends(1, "1 failure, 0 warnings").split("\n")
    assert all(line.isprintable() and len(line) < 80 for line in lines)


def test_check_fails_when_a_txt_record_is_served_instead_of_the_cname(lab, host):
    def with_old_value(query):
        response = network.forward(query, network.REGISTRAR)
        [question] = query.question
        if question.rdtype == dns.rdatatype.TXT:
            response.answer = [dns.rrset.from_text(question.name, 60, "IN", "TXT", VALUE)]
        return dns.message.from_wire(response.to_wire())

    lab.registrar["example.com."] += [f"_acme-challenge CNAME x.{ZONE}."]
    lab.network.impersonate(network.REGISTRAR, with_old_value)
    findings = check(lab, host, "example.com", status=1)
    assert problems(findings) == ["failure alias"]
    assert f'_acme-challenge.example.com. TXT "{VALUE}"' in step(findings, "alias")["message"]


def test_check_explains_a_problem_once_when_two_domains_share_it(lab, host):
    lab.delegate(ZONE, [])
    lab.publish()
    run = host.command("freens-acme", "check", *APEX_AND_WILDCARD)
    assert (
        run.ends(1, f"This domain has the same problem as {ZONE} above.", "1 failure,").count(
            "NS a.freens.ru"
        )
        == 1
    )
