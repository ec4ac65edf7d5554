"""Getting a certificate for a host under `*` does not take that host offline."""

import itertools
import threading
import time
from contextlib import contextmanager

import dns.flags
import dns.message
import dns.rcode
import pytest

from certbot_dns_freens.freens import Challenge, FreensError

from ..lab import network, pki, releases
from ..lab.account import NEVER
from ..lab.daemons import Pebble
from ..lab.host import LEGO
from ..lab.world import ZONE
from .common import NO_WAIT, OTHER, VALUE, names_written, solver

APP, SHOP = f"app.{ZONE}", f"shop.{ZONE}"
AT_APP, AT_SHOP = f"_acme-challenge.{APP}", f"_acme-challenge.{SHOP}"
ADDRESS = "192.0.2.7"
SERVERS = (network.SERVER_A, network.SERVER_B)


@pytest.fixture(autouse=True)
def star(lab):
    lab.account.add(ZONE, f"* A {ADDRESS}")
    lab.publish()


def digests(count):
    return [f"{number:042}x" for number in range(count)]


def addresses(server, name):
    return [item.address for rrset in network.ask(server, name, "A").answer for item in rrset]


@contextmanager
def visitor(*names):
    """Asks both servers all the time, and fails if an answer ever lacks the address."""
    answers = []
    done = threading.Event()

    def visit():
        while not done.wait(0.05):
            answers.extend(addresses(server, name) for server in SERVERS for name in names)

    thread = threading.Thread(target=visit)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    answers += [addresses(network.RESOLVER, name) for name in names]
    assert len(answers) > 4
    assert [answer for answer in answers if answer != [ADDRESS]] == []


def plugin(host, domains):
    output = host.issue(domains).ends(0)
    assert host.names() == set(domains)
    return output


def hook(host, domains):
    output = host.issue_by_hooks(domains).ends(0)
    assert host.names() == set(domains)
    return output


def lego(host, domains):
    lines = f'EMAIL=a@example.com DOMAINS="{" ".join(domains)}" LEGO={LEGO} LEGO_PATH=lego'
    output = host.command("lego-renew", host.write_secret("lego.conf", lines)).ends(0)
    assert pki.names_in(host.lego_certificate) == set(domains)
    return output


CLIENTS = [plugin, hook, lego]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_visitor_always_gets_the_address(lab, host, client):
    lab.account.lag.update(a=0.5, b=1.5)
    hosts = [APP, SHOP, f"a.b.{ZONE}"]
    with visitor(*hosts, f"below.{APP}", f"b.{ZONE}"):
        output = client(host, hosts)
    assert "hides" not in output
    assert "may have cached" not in output
    assert (names_written(lab), lab.account.txt()) == (["*"] * 3, [])


@pytest.mark.parametrize("client", [plugin, hook])
def test_a_name_and_its_own_wildcard_beside_the_apex(lab, host, client):
    with visitor(APP):
        assert "may have cached" not in client(host, [APP, f"*.{APP}", ZONE])
    assert sorted(names_written(lab)) == ["*", "*", "_acme-challenge"]
    assert lab.account.txt() == []


def test_renewing_one_certificate_does_not_hold_up_the_next(lab, host):
    for name in (APP, SHOP):
        host.issue([name, f"www.{name}"], "--cert-name", name).ends(0)
    lab.time_passes()
    lab.account.lag.update(a=5, b=5)
    run = host.certbot("renew", "--force-renewal", "--no-random-sleep-on-renew")
    assert "may have cached" not in run.ends(0)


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
def test_the_wildcard_that_answers_is_the_one_that_is_used(lab, host, records, name, place):
    lab.account.add(ZONE, *records)
    lab.publish()
    before = lab.account.contents()
    with solver() as library:
        assert library.locate(f"_acme-challenge.{name}.{ZONE}") == f"{place}.{ZONE}"
    plugin(host, [f"{name}.{ZONE}"])
    assert (names_written(lab), lab.account.contents()) == ([place], before)


def test_an_alias_from_another_dns_host_that_ends_under_the_wildcard(lab, host):
    lab.registrar["example.com."] += [f"_acme-challenge CNAME _acme-challenge.{APP}."]
    lab.publish()
    with visitor(APP):
        hook(host, ["example.com"])
    assert (names_written(lab), lab.account.txt()) == (["*"], [])


def test_the_owners_txt_records_cause_no_wait_and_are_never_swept(lab, host):
    zone = lab.account.zones[ZONE]
    for text in ("v=spf1 -all", OTHER):  # some services' tokens look just like a challenge's value
        lab.account.create(zone, name="*", type="TXT", content=text, ttl=3600)
    lab.time_passes()
    owners = lab.account.txt()
    assert "may have cached" not in host.present(AT_APP, VALUE, FREENS_TTL=600).ends(0)
    host.command("freens-acme", "check", "--no-probe", APP).ends(0, "holds 1 challenge record.")
    host.command("freens-acme", "sweep", "--delete", "--grace=0").ends(0, f"Deleted *.{ZONE}.")
    assert lab.account.txt() == owners


def test_another_runs_value_at_the_wildcard_is_outwaited(lab, host):
    lab.account.add(ZONE, f"* TXT {OTHER}")
    lab.publish()
    host.present(AT_APP, VALUE, FREENS_PROPAGATION_TIMEOUT=3).ends(0, "Another run's value")


def answer_only_one_label_from_wildcards(lab):
    for server in SERVERS:

        def answer(query, server=server):
            if is_from_a_wildcard(lab, query):
                response = dns.message.make_response(query)
                response.flags |= dns.flags.AA
                response.set_rcode(dns.rcode.NXDOMAIN)
                return response
            return network.forward(query, server)

        lab.network.impersonate(server, answer)


def answer_no_txt_from_wildcards(lab, servers=SERVERS[1:], is_hidden=None):
    for server in servers:

        def answer(query, server=server):
            response = network.forward(query, server)
            if (is_hidden or is_from_a_wildcard)(lab, query):
                response.answer.clear()
            return response

        lab.network.impersonate(server, answer)


def is_from_a_wildcard(lab, query):
    name = query.question[0].name.to_text().removesuffix(f".{ZONE}.")
    return name.startswith("_acme") and not any(f" {name} " in each for each in lab.account.txt())


def make_the_wildcard_a_cname(lab):
    lab.account.delete(lab.account.zones[ZONE].records()[-1])
    lab.account.add(ZONE, f"* CNAME www.{ZONE}")
    lab.publish()


def fill_the_wildcard(lab):
    lab.account.add(ZONE, *(f"* TXT {number} {'x' * 220}" for number in range(16)))
    lab.publish()


FALLBACKS = {
    "cname": make_the_wildcard_a_cname,
    "refused": lambda lab: lab.api.fail("POST", 422, name="*"),
    "firewall": lambda lab: lab.api.fail("POST", 403, name="*", body=b"<html>Blocked</html>"),
    "denied": answer_only_one_label_from_wildcards,
    "no txt": answer_no_txt_from_wildcards,
    "large": fill_the_wildcard,
}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("fault", FALLBACKS)
def test_each_fallback_ends_with_a_certificate_and_nothing_left(lab, host, fault, client):
    FALLBACKS[fault](lab)
    before = lab.account.contents()
    domains = [APP, SHOP] if client is not lego else [APP]
    output = " ".join(client(host, domains).split())
    for domain in domains:
        assert f"hides {domain}" in output
    assert lab.account.contents() == before


@pytest.mark.parametrize("fault", ["never served", "always 500"])
def test_a_wildcard_that_fails_slowly_is_given_up_too(lab, host, fault):
    if fault == "always 500":
        lab.api.fail("POST", 500, name="*")
    else:
        answer_no_txt_from_wildcards(lab, SERVERS, lambda _, ask: ask.question[0].name.is_wild())
    limits = {"FREENS_RETRY_TIMEOUT": 2, "FREENS_PROPAGATION_TIMEOUT": 4}
    host.issue([APP], env=limits).ends(0, "Using the challenge name instead", f"hides {APP}")
    assert lab.account.txt() == []


def test_a_server_that_lags_or_an_outage_is_no_reason_to_hide_the_host(lab, host):
    lab.account.lag.update(b=NEVER)
    host.present(AT_APP, VALUE, FREENS_PROPAGATION_TIMEOUT=3).ends(1, "still missing on b.")
    lab.api.fail("POST", 503)
    host.present(AT_APP, VALUE, FREENS_RETRY_TIMEOUT=1).ends(1, "HTTP 503")
    assert (set(names_written(lab)), lab.account.txt()) == ({"*"}, [])


@pytest.mark.slow
def test_a_server_that_is_only_slow_is_no_reason_to_hide_the_host(lab, host):
    def slowly(query):
        if is_from_a_wildcard(lab, query):
            time.sleep(0.9)
        return network.forward(query, network.SERVER_B)

    lab.network.impersonate(network.SERVER_B, slowly)
    pairs = [(f"_acme-challenge.n{value[-3:]}.{ZONE}", value) for value in digests(60)]
    host.command("lego-freens", "present", *itertools.chain(*pairs)).ends(0)
    assert set(names_written(lab)) == {"*"}


def test_only_the_wildcard_that_is_refused_is_given_up(lab):
    lab.account.add(ZONE, f"*.b A {ADDRESS}")
    lab.publish()
    lab.api.fail("POST", 400, name="*.b")
    with solver() as library:
        library.present([Challenge(AT_APP, VALUE), Challenge(f"_acme-challenge.a.b.{ZONE}", OTHER)])
    assert lab.account.txt() == [
        f"{ZONE}: * TXT {VALUE}",
        f"{ZONE}: _acme-challenge.a.b TXT {OTHER}",
    ]


def test_a_later_wait_moves_its_own_value_and_cannot_move_anothers(lab):
    answer_no_txt_from_wildcards(lab)
    with solver() as first, solver() as second:
        first.present([Challenge(AT_APP, VALUE)], wait=False)
        with pytest.raises(FreensError, match="is not answered from"):
            second.wait([AT_APP])
        first.wait([AT_APP])
    assert lab.account.txt() == [f"{ZONE}: _acme-challenge.app TXT {VALUE}"]


def test_past_64_values_the_rest_fall_back_and_no_branch_is_split(lab, host):
    domains = [f"n{number}.{ZONE}" for number in range(63)] + [f"a.b.{ZONE}", f"c.b.{ZONE}"]
    domains += [APP, SHOP]
    checked = host.command("freens-acme", "check", "--no-probe", *domains).ends(0)
    assert " ".join(checked.split()).count("from the wildcard") == 3
    challenges = list(map(Challenge, (f"_acme-challenge.{name}" for name in domains), digests(67)))
    with solver() as library:
        library.present(challenges)
        for name, value in challenges:
            answer = network.ask(network.RESOLVER, name)
            assert value in answer.to_text()
            assert len(answer.to_wire(max_size=65535)) <= 4096
        library.cleanup(challenges)
    plain = sorted(name.partition(".")[2] for name in names_written(lab) if name != "*")
    assert (plain, lab.account.txt()) == (["a.b", "c.b", "shop"], [])


@pytest.mark.on_each_lego
@pytest.mark.skipif(not Pebble.NEWER, reason="Pebble 2.4 reads only 512 bytes of an answer")
def test_a_certificate_for_more_hosts_than_the_wildcard_can_hold(lab, host):
    assert "hides" in plugin(host, [f"n{number}.{ZONE}" for number in range(70)])
    assert (names_written(lab).count("*"), lab.account.txt()) == (64, [])


def test_a_long_order_by_hooks_does_not_fill_the_wildcard_within_a_branch(lab, host):
    lab.account.add(ZONE, *(f"* TXT {value}" for value in digests(63)))
    lab.publish()
    order = ",".join([*(f"n{number}.{ZONE}" for number in range(63)), APP, f"*.{APP}"])
    for value in (VALUE, OTHER):
        env = {"CERTBOT_DOMAIN": APP, "CERTBOT_VALIDATION": value, "CERTBOT_ALL_DOMAINS": order}
        host.command("freens-acme", "certbot-hook", "auth", env=env | NO_WAIT).ends(0)
    assert names_written(lab) == ["_acme-challenge.app"] * 2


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
def test_clean_up_finds_the_value_after_the_zone_has_changed(lab, host, change):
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


@pytest.mark.parametrize("release", [releases.FIRST, releases.SECOND])
def test_clean_up_finds_what_an_earlier_release_made(lab, host, release):
    host.present(AT_APP, VALUE, **releases.environment(release, host.directory)).ends(0, "hides")
    host.cleanup(AT_APP, VALUE).ends(0)
    assert (names_written(lab), lab.account.txt()) == (["_acme-challenge.app"], [])


def test_check_and_status_warn_only_where_a_host_will_be_hidden(lab, host):
    plugin(host, [APP])
    with visitor(APP):
        host.command("freens-acme", "check", APP).ends(0, f"* in zone {ZONE}", "0 warnings")
        assert host.command("freens-acme", "status", "-q", "--certbot-dir=etc").ends(0) == ""
        lab.api.fail("POST", 400, name="*")
        host.command("freens-acme", "check", APP).ends(0, "HTTP 400", f"hides {APP}", "1 warning")
    assert lab.account.txt() == []


def test_several_pairs_share_one_call_and_one_wait(lab, host):
    pairs = [AT_APP, VALUE, AT_APP, OTHER, f"_acme-challenge.{ZONE}.", VALUE]
    started = host.command("lego-freens", "present", *pairs).ends(0, "for 3 records")
    assert (started.count("Waiting"), len(lab.account.txt())) == (1, 3)
    host.command("lego-freens", "cleanup", *pairs[:-1]).ends(2, "usage")
    host.command("lego-freens", "cleanup", *pairs).ends(0)
    assert lab.account.txt() == []
    host.command("lego-freens", "present", *pairs, "nowhere.example.org", VALUE).ends(1)
    assert len(lab.api.calls("POST")) == 3
