"""Tests for `freens-acme records`, `set` and `unset`."""

import contextlib
import json
import signal
import subprocess

import pytest

from ...lab import network
from ...lab.account import NEVER
from ...lab.api import KEY
from ...lab.host import BIN
from ...lab.world import ZONE
from ..common import VALUE

STAR, OLD, NEW = f"*.{ZONE}", ["192.0.2.1", "192.0.2.2"], ["198.51.100.1", "198.51.100.2"]
COPIES_TO = "also copies these records from the wildcard to"


@pytest.fixture
def star(lab):
    lab.account.add(ZONE, *(f"* A {address}" for address in OLD), "* AAAA 2001:DB8:0::1")
    lab.publish()


def acme(host, *arguments, **env):
    return host.command("freens-acme", *arguments, env=env)


def paste(host, output):
    """Run the indented commands in `output` with a shell, as a user who pastes them would."""
    pasted = "\n".join(line for line in output.splitlines() if line.startswith("  "))
    env = {"PATH": f"{BIN}:/usr/bin", "FREENS_CREDENTIALS": host.credentials}
    host.start("/bin/sh", "-ec", pasted, env=env).ends(0)


def served_addresses(name, kind="A", server=network.SERVER_A):
    return sorted(
        item.address for rrset in network.ask(server, name, kind).answer for item in rrset
    )


def writes(lab):
    return [request.method for request in lab.api.requests if request.method != "GET"]


def never_empty_during(run):
    """Check that a name under the wildcard resolves on both name servers until `run` exits."""
    polls = 0
    while run.poll() is None or not polls:
        for server in (network.SERVER_A, network.SERVER_B):
            assert served_addresses(f"any.{ZONE}", server=server)
        polls += 1
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(0.02)
    return run


@pytest.mark.smoke
@pytest.mark.on_old_libraries
def test_set_adds_new_addresses_and_waits_before_removing_old_addresses(lab, host, star):
    lab.account.lag.update(a=0.2, b=1.5)
    others = [line for line in lab.account.contents() if ": * A " not in line]
    acme(host, "set", STAR, "A", *NEW, "--dry-run").ends(0, "Would add", "Would remove")
    assert writes(lab) == []
    output = never_empty_during(acme(host, "set", STAR, "a", *NEW, "--ttl=300")).ends(
        0, f"Added {STAR}. A {NEW[0]}", f"Removed {STAR}. A {OLD[1]}", "for up to 60 s"
    )
    assert served_addresses(STAR) == served_addresses(STAR, server=network.SERVER_B) == NEW
    assert lab.api.calls("DELETE")[0].time >= lab.api.calls("POST")[-1].time + 1.5
    assert output.endswith(f"old address:\n  {ZONE}. A {OLD[0]}\n  www.{ZONE}. A {OLD[0]}\n")
    assert {request.body["ttl"] for request in lab.api.calls("POST")} == {300}
    assert lab.account.contents() == sorted([*others, *(f"{ZONE}: * A {new}" for new in NEW)])

    lab.api.reset()
    acme(host, "set", STAR, "A", *NEW[::-1]).ends(0, "Nothing to change")
    acme(host, "set", STAR, "AAAA", "2001:db8::0:1").ends(0, "Nothing to change")
    assert writes(lab) == []


# `set` makes eight API calls: list the zones, list the records, create two records, list the
# records, delete two records, and list the records again.
@pytest.mark.parametrize("call", range(8))
@pytest.mark.parametrize("stored", [False, True])
def test_set_keeps_name_resolving_when_any_api_call_fails_and_second_run_finishes(
    lab, host, star, call, stored
):
    lab.account.lag.update(a=0.1, b=0.5)
    lab.api.fail("*", 500, after=call, stored=stored)
    never_empty_during(acme(host, "set", STAR, "A", *NEW, FREENS_RETRY_TIMEOUT=0)).ends(1, "500")
    lab.api.reset()
    never_empty_during(acme(host, "set", STAR, "A", *NEW)).ends(0)
    assert served_addresses(STAR) == served_addresses(STAR, server=network.SERVER_B) == NEW


def test_set_continues_after_early_api_error_and_wait_longer_than_retry_timeout(lab, host, star):
    lab.account.lag["b"] = 8
    lab.api.fail("GET", 500, times=1)
    run = acme(host, "set", STAR, "A", NEW[0], FREENS_RETRY_TIMEOUT=1)
    run.await_output("Removed")


@pytest.mark.parametrize("ending", ["signal", "timeout", "silence", "another client"])
def test_set_keeps_old_address_when_new_address_is_not_confirmed(lab, host, star, ending):
    lab.account.lag["b"] = NEVER
    if ending == "silence":
        lab.network.drop(f"ip daddr {{ {network.SERVER_A}, {network.SERVER_B} }}")
    limit = 2 if ending in ("timeout", "silence") else 60
    run = acme(host, "set", STAR, "A", NEW[0], FREENS_PROPAGATION_TIMEOUT=limit)
    if limit == 60:
        run.await_output("a.freens.ru is up to date")
    if ending == "signal":
        run.send_signal(signal.SIGTERM)
    if ending == "another client":
        lab.api.fail("GET", 200, body={"records": []})
        lab.account.catch_up()
    output = run.ends(1, "To finish the change, run the same command again")
    if ending == "timeout":
        assert "timeout with the environment variable FREENS_PROPAGATION_TIMEOUT" in output
    assert writes(lab) == ["POST"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([STAR, "A", "192.0.2.256"], 2, "needs an IPv4 address"),
        ([STAR, "A", NEW[0], "::1"], 2, "needs an IPv4 address"),
        ([STAR, "AAAA", "fe80::1%eth0"], 2, "needs an IPv6 address"),
        ([STAR, "MX", NEW[0]], 2, "invalid choice"),
        ([STAR, "A", NEW[0], "--ttl=59"], 2, "60 to 86400"),
        (["www.example.com", "A", NEW[0]], 1, "is not in any zone of your FreeNS account"),
        ([f"shop.{ZONE}", "A", NEW[0]], 1, "has a CNAME"),
        ([f"x.sub.{ZONE}", "A", NEW[0]], 1, "delegates that name to other name servers"),
    ],
)
def test_set_rejects_invalid_request_without_changing_records(lab, host, arguments, status, cause):
    lab.account.add(ZONE, "shop CNAME lb.example.net", "sub NS old.example.net.")
    acme(host, "set", *arguments).ends(status, cause)
    assert writes(lab) == []


def test_unset_removes_one_record_type_and_succeeds_when_wildcard_then_answers(lab, host, star):
    lab.account.lag["b"] = 1
    acme(host, "unset", STAR, "AAAA").ends(0, f"Removed {STAR}. AAAA 2001:db8::1")
    assert (served_addresses(STAR, "AAAA", network.SERVER_B), served_addresses(STAR)) == ([], OLD)
    acme(host, "unset", f"www.{ZONE}", "A", FREENS_PROPAGATION_TIMEOUT=20).ends(0, "Removed")
    acme(host, "unset", f"www.{ZONE}", "A").ends(0, "Nothing to change")
    assert writes(lab) == ["DELETE", "DELETE"]


def test_set_warns_but_succeeds_when_zone_is_not_delegated(lab, host):
    lab.delegate(ZONE, [])
    lab.publish()
    acme(host, "set", ZONE, "A", NEW[0]).ends(0, "is not delegated")
    assert served_addresses(ZONE) == NEW[:1]


@pytest.mark.parametrize(
    ("kind", "address", "kept"), [("AAAA", "2001:db8::2", OLD), ("A", NEW[0], ["2001:db8::1"])]
)
def test_set_copies_wildcard_addresses_of_other_type_to_new_name(host, star, kind, address, kept):
    name = f"a.b.{ZONE}"
    other = "A" if kind == "AAAA" else "AAAA"
    acme(host, "set", name, kind, address).ends(
        0, f"{COPIES_TO} {name}: {other} {kept[0]}", f"'*.{name}'"
    )
    assert (served_addresses(name, kind), served_addresses(name, other)) == ([address], kept)
    assert (served_addresses(f"b.{ZONE}"), served_addresses(f"b.{ZONE}", "AAAA")) == (
        OLD,
        ["2001:db8::1"],
    )


def test_set_of_new_wildcard_keeps_parent_address_and_prints_commands_for_other_records(host, star):
    output = acme(host, "set", f"*.preview.{ZONE}", "A", NEW[0]).ends(
        0, "To keep the records, add these copies to the zone:"
    )
    assert served_addresses(f"preview.{ZONE}") == OLD
    paste(host, output)
    below = f"x.preview.{ZONE}"
    assert (served_addresses(below), served_addresses(below, "AAAA")) == (NEW[:1], ["2001:db8::1"])


def suggested_commands(output):
    """Return the commands in the notes at the end of the output of `set`."""
    notes = output.partition("Note: ")[2]
    return [line.strip() for line in notes.splitlines() if line.startswith("  ")]


@pytest.mark.parametrize(
    ("name", "parents"),
    [("*.b", ["b"]), ("app.b", ["b"]), ("*.c.b", ["b", "c.b"])],
    ids=["wildcard", "host", "two levels"],
)
def test_set_prints_command_that_points_parent_name_to_new_address(lab, host, name, parents):
    """`*` points to host a, and the user sets a name below b.ZONE to the address of host b.

    b.ZONE gets a copy of host a's address, which may not be what the user wants.
    """
    lab.account.add(ZONE, f"* A {OLD[0]}")
    lab.publish()
    parents = [f"{parent}.{ZONE}" for parent in parents]
    output = acme(host, "set", f"{name}.{ZONE}", "A", *NEW).ends(0, f"{COPIES_TO} {parents[0]}: A ")
    assert [served_addresses(parent) for parent in parents] == [OLD[:1]] * len(parents)
    assert suggested_commands(output) == [
        f"freens-acme set {parent} A {NEW[0]} {NEW[1]}" for parent in parents
    ]
    assert "records unchanged" not in output
    paste(host, output.partition("Note: ")[2])
    assert [served_addresses(parent) for parent in parents] == [NEW] * len(parents)
    assert (served_addresses(f"app.{parents[-1]}"), served_addresses(f"other.{ZONE}")) == (
        NEW,
        OLD[:1],
    )


def test_command_for_parent_name_repeats_options_and_mentions_other_type(lab, host, star):
    credentials = host.write_secret("second account.ini", host.credentials.read_text())
    arguments = ["set", f"*.b.{ZONE}", "A", NEW[0], "--ttl=300", "--credentials", credentials]
    output = acme(host, *arguments).ends(
        0,
        f"If b.{ZONE} should use the new IPv4 addresses too, run this command, which leaves its "
        "AAAA records unchanged:",
    )
    [command] = suggested_commands(output)
    env = {"PATH": str(BIN), "FREENS_CREDENTIALS": "/dev/null"}
    host.start("/bin/sh", "-ec", command, env=env).ends(0, "with a TTL of 300 s")
    assert (served_addresses(f"b.{ZONE}"), served_addresses(f"b.{ZONE}", "AAAA")) == (
        NEW[:1],
        ["2001:db8::1"],
    )


@pytest.mark.parametrize(
    ("name", "addresses"), [("*.b", OLD), ("b", NEW)], ids=["same addresses", "the name itself"]
)
def test_set_suggests_no_command_when_name_already_has_new_address(host, star, name, addresses):
    output = acme(host, "set", f"{name}.{ZONE}", "A", *addresses).ends(
        0,
        f"{COPIES_TO} b.{ZONE}:",
        f"Note: b.{ZONE} has been getting its addresses from the wildcard {STAR}.",
        "the wildcard no longer applies to that name",
    )
    assert suggested_commands(output) == []


def test_set_does_not_add_aaaa_record_when_copying_a_record_fails(lab, host, star):
    lab.api.fail("POST", 400, times=1)
    acme(host, "set", f"app.{ZONE}", "AAAA", "2001:db8::2").ends(1)
    assert [request.body["type"] for request in lab.api.calls("POST")] == ["A"]


@pytest.mark.parametrize("creates", range(6))
def test_commands_printed_after_set_fails_halfway_restore_every_address(lab, host, star, creates):
    name = f"a.b.{ZONE}"
    lab.api.fail("POST", 400, after=2 + creates)
    output = acme(host, "set", name, "A", *NEW).ends(
        1, "To finish the change, run the same command again"
    )
    assert len(lab.api.calls("POST")) == creates + 1
    lab.api.faults.clear()
    acme(host, "set", name, "A", *NEW).ends(0)
    paste(host, output.partition("error:")[2])
    assert (served_addresses(name), served_addresses(name, "AAAA")) == (NEW, ["2001:db8::1"])
    assert (served_addresses(f"b.{ZONE}"), served_addresses(f"b.{ZONE}", "AAAA")) == (
        OLD,
        ["2001:db8::1"],
    )


def test_set_refuses_aaaa_under_wildcard_cname_until_name_has_ipv4_address(lab, host):
    lab.account.add(ZONE, f"* CNAME www.{ZONE}")
    acme(host, "set", f"app.{ZONE}", "AAAA", "2001:db8::2").ends(1, f"set app.{ZONE} A ADDRESS")
    assert writes(lab) == []
    acme(host, "set", f"app.{ZONE}", "A", NEW[0]).ends(0)
    acme(host, "set", f"app.{ZONE}", "AAAA", "2001:db8::2").ends(0)


def test_unset_warns_about_hosts_that_will_stop_resolving(lab, host, star):
    below = f"the names that depend on the wildcard {STAR} will"
    acme(host, "unset", STAR, "AAAA").ends(0, f"{below} have no IPv6 address.")
    acme(host, "unset", STAR, "A", "--dry-run").ends(0, f"{below} stop resolving.")
    assert "After this change" not in acme(host, "unset", f"www.{ZONE}", "A").ends(0)


def test_set_commands_in_wildcard_error_are_safe_to_paste_and_fix_the_error(lab, host, star):
    lab.account.add(ZONE, "* TXT $(touch planted); `touch planted`")
    name = f"_acme-challenge.app.{ZONE}"
    output = host.present(name, "no digest").ends(1, f"would stop app.{ZONE} and its subdomains")
    paste(host, output)
    assert not (host.directory / "planted").exists()
    for each in (f"app.{ZONE}", f"below.app.{ZONE}"):
        assert (served_addresses(each), served_addresses(each, "AAAA")) == (OLD, ["2001:db8::1"])
    assert "warning" not in host.present(name, VALUE).ends(0)
    assert f"{ZONE}: _acme-challenge.app TXT {VALUE}" in lab.account.txt()


def stored(lab):
    return [line.split()[-1] for line in lab.account.contents() if ": * A " in line]


def remove(lab, address):
    for record in lab.account.zones[ZONE].records():
        if (record.name, record.content) == ("*", address):
            lab.account.delete(record)


def test_set_retries_api_errors_both_before_and_after_propagation_wait(lab, host, star):
    lab.account.lag["b"] = 5
    lab.api.fail("GET", 500, times=1)
    run = acme(host, "set", STAR, "A", NEW[0], FREENS_RETRY_TIMEOUT=2)
    run.await_output("Waiting up to")
    lab.api.fail("GET", 500, times=1)
    run.ends(0, "Removed")
    assert [fault.times for fault in lab.api.faults] == [0, 0]


@pytest.mark.parametrize(
    "addresses", [OLD, NEW[:1] * 2], ids=["different addresses", "same address"]
)
def test_concurrent_set_commands_on_one_machine_run_one_at_a_time(lab, host, star, addresses):
    lab.api.latency = 0.5
    runs = [acme(host, "set", STAR, "A", address) for address in addresses]
    output = "".join(never_empty_during(run).ends(0) for run in runs)
    assert output.count("Another command on this machine") == 1
    assert stored(lab) in ([addresses[0]], [addresses[1]])


def test_set_removes_duplicate_record(lab, host, star):
    lab.account.add(ZONE, f"* A {OLD[0]}")
    acme(host, "set", STAR, "A", *OLD, "--dry-run").ends(0, "Would remove a duplicate")
    never_empty_during(acme(host, "set", STAR, "A", *OLD)).ends(0, "Removed a duplicate")
    assert stored(lab) == OLD


def test_set_deletes_nothing_when_another_client_adds_an_address(lab, host, star):
    lab.account.lag["b"] = NEVER
    run = acme(host, "set", STAR, "A", NEW[0])
    run.await_output("Waiting up to")
    lab.account.add(ZONE, f"* A {NEW[1]}")
    lab.account.catch_up()
    run.ends(1, f"Another API client is also changing {STAR}, and has added {NEW[1]}")
    assert stored(lab) == OLD + NEW


@pytest.mark.parametrize("is_refused", [False, True])
def test_set_adds_address_again_when_another_client_deletes_it(lab, host, star, is_refused):
    def other_client(request):
        if request.method == "DELETE":
            remove(lab, OLD[0])

    lab.api.before_answering = other_client
    if is_refused:
        lab.api.fail("POST", 400)
    run = acme(host, "set", STAR, "A", OLD[0], FREENS_PROPAGATION_TIMEOUT=10)
    output = run.ends(int(is_refused), f"Another API client has just removed {OLD[0]}")
    assert (f"{STAR} NOW HAS NO IPv4 ADDRESS" in output) == is_refused
    assert stored(lab) == ([] if is_refused else OLD[:1])


def test_set_mentions_other_record_type_and_warns_about_link_local_address(host, star):
    acme(host, "set", STAR, "A", "169.254.0.7").ends(
        0, "warning: 169.254.0.7 is a link-local address", "also has AAAA records (2001:db8::1)"
    )
    output = acme(host, "set", f"www.{ZONE}", "A", NEW[0]).ends(0)
    assert ("warning" in output, "also has" in output) == (False, False)


def test_set_finishes_change_but_fails_when_output_cannot_be_written(host, star):
    with open("/dev/full", "w") as full:
        run = host.command("freens-acme", "set", STAR, "A", *NEW, stdout=full)
        run.ends(1, "Cannot write the output")
    assert served_addresses(f"any.{ZONE}") == NEW


def test_records_prints_aligned_table_without_control_characters_or_api_key(lab, host):
    lab.account.add_zone("other.example.com", f"note TXT \x1b[2J\n{KEY}" + "x" * 9000)
    assert acme(host, "records", ZONE).ends(0).splitlines() == [
        "NAME                 TTL  TYPE  CONTENT",
        "dev.example.com       60  A     192.0.2.1",
        "www.dev.example.com   60  A     192.0.2.1",
    ]
    lines = acme(host, "records").ends(0, "?[2J?[key]").splitlines()
    assert [line.isprintable() and len(line) < 400 for line in lines] == [True] * 4
    records = json.loads(acme(host, "records", "--json").ends(0))["records"]
    assert records[2]["content"] == "\x1b[2J\n[key]" + "x" * 9000
