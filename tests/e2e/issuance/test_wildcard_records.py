"""Getting a certificate for a host under a wildcard record does not take that host offline."""

import time
from contextlib import nullcontext

import dns.flags
import dns.message
import dns.rdatatype
import pytest

from certbot_dns_freens.freens import Challenge, FreensError

from ...lab import network
from ...lab.account import NEVER
from ...lab.daemons import Pebble
from ...lab.visitors import ADDRESS, SERVERS, addresses, visitor
from ...lab.world import FREENS, ZONE
from ..common import (
    CACHE_WAIT,
    NO_WAIT,
    OTHER,
    VALUE,
    digests,
    hook,
    lego,
    names_written,
    plugin,
    solver,
)

APP, SHOP = f"app.{ZONE}", f"shop.{ZONE}"
AT_APP, AT_SHOP = f"_acme-challenge.{APP}", f"_acme-challenge.{SHOP}"


@pytest.fixture(autouse=True)
def wildcard_record(lab):
    lab.account.add(ZONE, f"* A {ADDRESS}")
    lab.publish()


@pytest.mark.parametrize("client", [pytest.param(plugin, marks=pytest.mark.smoke), hook, lego])
def test_hosts_under_a_wildcard_keep_resolving_during_issuance(lab, host, client):
    lab.account.lag.update(a=0.5, b=1.5)
    hosts = [APP, SHOP, f"a.b.{ZONE}"]
    with visitor(*hosts, f"below.{APP}", f"b.{ZONE}"):
        output = client(host, hosts)
    assert "will stop" not in output
    assert "no longer resolves" not in output
    assert CACHE_WAIT not in output
    assert (names_written(lab), lab.account.txt()) == (["*"] * 3, [])


@pytest.mark.parametrize("client", [plugin, hook])
def test_one_certificate_can_cover_a_host_its_wildcard_and_the_apex(lab, host, client):
    with visitor(APP):
        assert CACHE_WAIT not in client(host, [APP, f"*.{APP}", ZONE])
    assert sorted(names_written(lab)) == ["*", "*", "_acme-challenge"]
    assert lab.account.txt() == []


def test_renewing_one_certificate_does_not_delay_the_next(lab, host):
    for name in (APP, SHOP):
        host.issue([name, f"www.{name}"], "--cert-name", name).ends(0)
    lab.time_passes()
    lab.account.lag.update(a=5, b=5)
    run = host.certbot("renew", "--force-renewal", "--no-random-sleep-on-renew")
    assert CACHE_WAIT not in run.ends(0)


@pytest.mark.parametrize(
    ("records", "name", "place"),
    [
        (["*.b A 192.0.2.8"], "a.b", "*.b"),
        (["*.b A 192.0.2.8"], "x.a.b", "*.b"),
        (["b A 192.0.2.8"], "a.b", "_acme-challenge.a.b"),
        (["app A 192.0.2.8"], "app", "_acme-challenge.app"),
        (["* TXT v=spf1 -all", "* MX 10 mail.example.net."], "app", "*"),
        ([f"_acme-challenge.app CNAME end.{ZONE}"], "app", "*"),
        ([f"_acme-challenge.x.app TXT {OTHER}"], "app", "_acme-challenge.app"),
    ],
    ids=["below", "far below", "no wildcard", "own record", "mail", "alias", "leftover"],
)
def test_record_goes_at_the_wildcard_that_applies_to_the_host(lab, host, records, name, place):
    lab.account.add(ZONE, *records)
    lab.publish()
    before = lab.account.contents()
    with solver() as library:
        assert library.locate(f"_acme-challenge.{name}.{ZONE}") == f"{place}.{ZONE}"
    plugin(host, [f"{name}.{ZONE}"])
    assert (names_written(lab), lab.account.contents()) == ([place], before)


def test_cname_from_another_provider_to_a_name_under_the_wildcard_works(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME _acme-challenge.{APP}."]
    lab.publish()
    with visitor(APP):
        hook(host, ["example.com"])
    assert (names_written(lab), lab.account.txt()) == (["*"], [])


def test_users_txt_records_at_the_wildcard_cause_no_wait_and_are_never_swept(lab, host):
    zone = lab.account.zones[ZONE]
    # The verification tokens of some services look exactly like a challenge's TXT value.
    for text in ("v=spf1 -all", OTHER):
        lab.account.create(zone, name="*", type="TXT", content=text, ttl=3600)
    lab.time_passes()
    user_records = lab.account.txt()
    assert CACHE_WAIT not in host.present(AT_APP, VALUE, FREENS_TTL=600).ends(0)
    host.command("freens-acme", "check", "--no-probe", APP).ends(0, "contains 1 challenge record,")
    host.command("freens-acme", "sweep", "--delete", "--grace=0").ends(0, f"Deleted *.{ZONE}.")
    assert lab.account.txt() == user_records


def test_present_waits_when_the_wildcard_has_a_value_from_another_run(lab, host):
    lab.account.add(ZONE, f"* TXT {OTHER}")
    lab.publish()
    host.present(AT_APP, VALUE, FREENS_PROPAGATION_TIMEOUT=8).ends(
        0, "from another certificate request", CACHE_WAIT
    )


def test_timeout_at_a_wildcard_in_a_mixed_delegation_lists_the_ns_records(lab, host):
    lab.move_to_old_provider(ZONE, also=FREENS)
    lab.account.lag.update(a=NEVER, b=NEVER)
    lab.publish()
    output = host.present(AT_APP, VALUE, FREENS_PROPAGATION_TIMEOUT=2).ends(1)
    error = output.partition("error: After 2 s")[2]  # An earlier warning lists the records too.
    assert f"only these remain:\n  {ZONE}. NS a.freens.ru.\n  {ZONE}. NS b.freens.ru." in error


def make_the_wildcard_a_cname(lab):
    lab.account.delete(lab.account.zones[ZONE].records()[-1])
    lab.account.add(ZONE, "* CNAME lb.example.net")
    lab.publish()


def intercept(lab, answer, servers=SERVERS):
    """Make `answer(query, server)` reply to this host's TXT queries to the name servers."""
    for server in servers:

        def respond(query, server=server):
            is_txt = query.question[0].rdtype == dns.rdatatype.TXT
            return (answer if is_txt else network.forward)(query, server)

        lab.network.impersonate(server, respond)


def never_served(query, server):
    response = network.forward(query, server)
    response.answer.clear()
    return response


SETTING = "dns_freens_allow_hiding"
PAGE = b"<html>Blocked</html>"
# For each fault: a function that causes it, and a phrase of the expected error, or None if the run
# should succeed.
FAULTS = {
    "lag": (lambda lab: lab.account.lag.update(a=45, b=45), "raise the propagation timeout"),
    "one server lags": (
        lambda lab: lab.account.lag.update(b=NEVER),
        "still missing on b.freens.ru.",
    ),
    "never served": (lambda lab: intercept(lab, never_served), SETTING),
    "one server does not answer": (lambda lab: intercept(lab, lambda *_: None, SERVERS[1:]), None),
    "port 53 closed": (lambda lab: lab.network.drop(f"ip daddr != {network.RESOLVER}"), None),
    "refused": (lambda lab: lab.api.fail("POST", 422, name="*"), SETTING),
    "always 500": (lambda lab: lab.api.fail("POST", 500, name="*"), SETTING),
    "outage": (lambda lab: lab.api.fail("POST", 503), "HTTP 503"),
    "firewall": (lambda lab: lab.api.fail("POST", 403, times=1, body=PAGE), "returned a web page"),
    "records unreadable": (lambda lab: lab.api.fail("GET", 400, path="/records"), "Cannot list"),
    "paged": (lambda lab: setattr(lab.api, "page_size", 3), None),
    **{
        f"{method} {how}": (lambda lab, fault=(method, how): lab.api.fail(*fault, times=1), None)
        for method, how in [("GET", "cut"), ("POST", 429), ("POST", "reset"), ("POST", "hang")]
    },
    "late response": (lambda lab: lab.api.fail("POST", "late", seconds=0.5), None),
    "error after storing": (
        lambda lab: lab.api.fail("*", 502, times=2, after=2, stored=True),
        None,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_hosts_keep_resolving_during_api_and_dns_faults(lab, fault):
    set_up, phrase = FAULTS[fault]
    set_up(lab)
    challenges = [Challenge(AT_APP, VALUE), Challenge(AT_SHOP, OTHER)]
    limits = {"PROPAGATION": "8", "HTTP": "6", "RETRY": "2" if phrase else "30"}
    env = {f"FREENS_{name}_TIMEOUT": seconds for name, seconds in limits.items()}
    with visitor(APP, SHOP), solver(**env) as library:
        with pytest.raises(FreensError, match=phrase) if phrase else nullcontext():
            library.present(challenges)
        lab.account.publish()
        assert addresses(network.SERVER_A, APP) == [ADDRESS]
        if not phrase:
            lab.api.page_size = None
            library.cleanup(challenges)
    assert set(names_written(lab)) <= {"*"}
    assert lab.account.txt() == []


@pytest.mark.parametrize("client", ["issue", "issue_by_hooks", "lego"])
def test_every_client_fails_when_the_wildcard_is_a_cname_out_of_the_account(lab, host, client):
    make_the_wildcard_a_cname(lab)
    run = getattr(host, client)(APP if client == "lego" else [APP])
    run.ends(
        1,
        f"would stop {APP}",
        f"*.{ZONE} covers your domain",
        SETTING,
        f"{APP}. CNAME lb.example.net.",
    )
    assert lab.api.calls("POST") == []


@pytest.mark.parametrize("remedy", ["own records", "wildcard certificate", "setting"])
def test_each_suggested_fix_for_a_wildcard_cname_works(lab, host, remedy):
    make_the_wildcard_a_cname(lab)
    with solver() as library, pytest.raises(FreensError) as refusal:
        library.locate(AT_APP)
    if remedy == "own records":
        lab.account.add(ZONE, *refusal.value.diagnosis.records)
        for record in lab.account.zones[ZONE].records():
            record.name = record.name.removesuffix(f".{ZONE}.")
    name = f"_acme-challenge.{ZONE}" if remedy == "wildcard certificate" else AT_APP
    env = {"FREENS_ALLOW_HIDING": "yes"} if remedy == "setting" else {}
    output = host.present(name, VALUE, **env).ends(0)
    assert ("will stop" in output) == (remedy == "setting")
    assert "no longer resolves" not in output


def test_an_order_over_the_limit_is_refused_and_64_values_fit_in_an_answer(lab, host):
    domains = [f"n{number}.{ZONE}" for number in range(70)]
    host.issue(domains).ends(1, "TXT values, and this tool allows at most 64", SETTING)
    check = host.command("freens-acme", "check", *domains)
    output = check.ends(1, "TXT values, and this tool allows at most 64")
    assert f'"*" in zone {ZONE}' not in " ".join(output.split())
    assert lab.api.calls("POST") == []
    challenges = list(map(Challenge, (f"_acme-challenge.{name}" for name in domains), digests(64)))
    with solver() as library:
        library.present(challenges)
    answer = network.ask(network.RESOLVER, challenges[0].name)
    assert (len(answer.answer[0]), len(answer.to_wire(max_size=65535)) <= 4096) == (64, True)


@pytest.mark.on_each_lego
@pytest.mark.skipif(not Pebble.NEWER, reason="Pebble 2.4 reads only 512 bytes of an answer")
def test_certificate_is_issued_for_64_hosts_under_one_wildcard(lab, host):
    plugin(host, [f"n{number}.{ZONE}" for number in range(64)])
    assert (names_written(lab), lab.account.txt()) == (["*"] * 64, [])


@pytest.mark.slow
def test_servers_that_cache_whole_answers_only_delay_the_next_certificate(lab, host):
    cache = {}

    def cached(query, server):
        key = (server, query.question[0].name)
        if key not in cache or time.monotonic() > cache[key][0]:
            cache[key] = time.monotonic() + 10, network.forward(query, server)
        response = dns.message.make_response(query)
        response.flags, response.answer = cache[key][1].flags, cache[key][1].answer
        return response

    intercept(lab, cached)
    lab.account.lag.update(a=0.5, b=0.5)
    with visitor(APP, SHOP):
        for name in (APP, SHOP):
            assert CACHE_WAIT not in host.issue([name], "--cert-name", name).ends(0)
    assert names_written(lab) == ["*", "*"]


def test_leftover_that_takes_a_host_offline_is_reported_and_sweep_fixes_it(lab, host):
    lab.account.add(ZONE, f"_acme-challenge.x.app TXT {OTHER}")
    lab.publish()
    phrases = [f"{APP} no longer resolves", f"freens-acme sweep --delete {ZONE}"]
    host.issue([APP], "-q").ends(0, *phrases)
    host.command("freens-acme", "status", "-q", "--certbot-dir=etc").ends(0, *phrases)
    check = ["freens-acme", "check", "--no-probe", "--credentials", host.credentials, APP]
    output = host.command(*check).ends(0, *phrases)
    sweeps = {line.strip() for line in output.splitlines() if "freens-acme sweep" in line}
    assert sweeps == {f"freens-acme sweep --delete {ZONE} --credentials {host.credentials}"}
    host.command("freens-acme", "sweep", "--delete", ZONE, "--grace=0").ends(0)
    lab.time_passes()
    assert addresses(network.RESOLVER, APP) == [ADDRESS]


def test_check_and_status_fail_only_when_issuance_would_fail(lab, host):
    plugin(host, [APP])
    status = ["freens-acme", "status", "-q", "--certbot-dir=etc"]
    with visitor(APP):
        host.command("freens-acme", "check", APP).ends(0, f'"*" in zone {ZONE}', "0 warnings")
        assert host.command(*status).ends(0) == ""
        lab.api.fail("POST", 400, name="*")
        host.command("freens-acme", "check", APP).ends(1, "HTTP 400", SETTING)
    assert lab.account.txt() == []
    make_the_wildcard_a_cname(lab)
    host.command(*status).ends(1, f"would stop {APP}")


@pytest.mark.parametrize(
    "change",
    [
        f"app A {ADDRESS}",
        f"*.app A {ADDRESS}",
        f"_acme-challenge.app CNAME www.{ZONE}",
        f"_acme-challenge.app TXT {VALUE}",
        "no wildcard",
        "no delegation",
    ],
)
def test_cleanup_finds_the_record_after_the_zone_has_changed(lab, host, change):
    host.present(AT_APP, VALUE).ends(0)
    host.present(AT_SHOP, OTHER, **NO_WAIT).ends(0)
    if change == "no wildcard":
        lab.account.delete(lab.account.zones[ZONE].records()[2])
    elif change == "no delegation":
        lab.delegate(ZONE, [])
    else:
        lab.account.add(ZONE, change)
    lab.publish()
    host.cleanup(AT_APP, VALUE).ends(0)
    assert lab.account.txt() == [f"{ZONE}: * TXT {OTHER}"]


def test_script_accepts_several_name_and_value_pairs_and_waits_once(lab, host):
    pairs = [AT_APP, VALUE, AT_APP, OTHER, f"_acme-challenge.{ZONE}.", VALUE]
    started = host.command("lego-freens", "present", *pairs).ends(0, "for 3 records")
    assert started.count("Waiting") == 1
    assert len(lab.account.txt()) == 3
    host.command("lego-freens", "cleanup", *pairs[:-1]).ends(2, "usage")
    host.command("lego-freens", "cleanup", *pairs).ends(0)
    assert lab.account.txt() == []
    host.command("lego-freens", "present", *pairs, "nowhere.example.org", VALUE).ends(1)
    assert len(lab.api.calls("POST")) == 3
