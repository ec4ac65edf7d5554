"""Subtree grants (`**.NAME`), and TXT records that the relay writes at a wildcard."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..e2e.common import CACHE_WAIT, VALUE, digests, hook, names_written, plugin
from ..lab import network
from ..lab.account import NEVER
from ..lab.api import KEY, NO_RETRY_SOON
from ..lab.daemons import wait_until
from ..lab.host import BIN
from ..lab.visitors import ADDRESS, addresses, visitor
from ..lab.world import ZONE
from .common import PROTOCOLS, certbot_rfc2136, lego_httpreq

PREVIEW = f"preview.{ZONE}"
PR = f"pr-1.{PREVIEW}"


def at(domain):
    return f"_acme-challenge.{domain}"


@pytest.fixture
def relay(lab, stopped_relay):
    lab.account.add(ZONE, f"* A {ADDRESS}", f"*.preview A {ADDRESS}")
    lab.publish()
    assert "from resolving" not in stopped_relay.grant("web1", f"**.{PREVIEW}")
    yield stopped_relay.start()
    stopped_relay.stop()


@pytest.mark.parametrize("client", [plugin, hook, lego_httpreq, certbot_rfc2136])
def test_new_subdomains_get_certificates_and_keep_resolving(lab, host, relay, client):
    domains = [PR, f"a.b.{PREVIEW}"]
    with visitor(*domains):
        if client in (plugin, hook):
            relay.credentials("web1")
            output = client(host, domains)
            assert "will stop" not in output
            assert "no longer resolves" not in output
            assert CACHE_WAIT not in output
        else:
            client(relay, host, domains)
    assert (names_written(lab), lab.account.txt()) == (["*.preview"] * 2, [])


def test_check_passes_inside_the_subtree_and_fails_outside(host, relay):
    relay.credentials("web1")
    host.command("freens-acme", "check", PR, PREVIEW).ends(0, "removed again", "0 warnings")
    host.command("freens-acme", "check", f"x{PREVIEW}").ends(1, "does not let this host write")


@pytest.mark.parametrize("granted", [f"app.{ZONE}", f"**.app.{ZONE}"])
def test_name_under_an_ungranted_wildcard_works_after_the_suggested_commands(
    lab, host, relay, granted
):
    app = f"app.{ZONE}"
    printed = relay.grant("web2", granted)
    assert not relay.change("rest", "web2", True, f"*.{ZONE}", VALUE)
    reply = relay.httpreq("web2", "present", {"fqdn": at(app), "value": VALUE})
    assert (reply.status_code, "freens-acme set" in reply.text) == (403, True)
    relay.credentials("web2")
    host.command("freens-acme", "check", "--no-probe", app).ends(1, f"because it would stop {app}")
    assert lab.api.calls("POST") == []

    commands = [line for line in printed.splitlines() if line.startswith("  freens-acme set")]
    # The refusal refers to the relay's log, so the log must have the commands too.
    assert [command.strip() in relay.process.output for command in commands[:2]] == [True, True]
    env = {"PATH": BIN, "FREENS_API_KEY": KEY}
    host.start("/bin/sh", "-ec", "\n".join(commands[:2]), env=env).ends(0)
    with visitor(app):
        output = plugin(host, [app])
    assert "from resolving" not in output
    assert "no longer resolves" not in output
    assert lab.account.txt() == []


def test_allow_hiding_applies_only_when_it_is_set_on_the_relay(lab, host, stopped_relay):
    lab.account.add(ZONE, f"* A {ADDRESS}")
    lab.publish()
    stopped_relay.grant("web1", f"app.{ZONE}")
    allowed = {"FREENS_ALLOW_HIDING": "yes"}
    stopped_relay.start(FREENS_API_KEY=KEY).credentials("web1")
    host.present(at(f"app.{ZONE}"), VALUE, **allowed).ends(
        1, f"The TXT record would stop the DNS wildcard from resolving app.{ZONE}."
    )
    stopped_relay.stop()
    stopped_relay.start(FREENS_API_KEY=KEY, FREENS_CREDENTIALS="", **allowed)
    host.present(at(f"app.{ZONE}"), VALUE).ends(0)
    assert f"Those names resolve through the wildcard *.{ZONE}" in stopped_relay.process.output
    warning = (
        f"web1: Creating the TXT record {at('app')}.{ZONE} will stop app.{ZONE} and its subdomains"
    )
    assert warning in stopped_relay.process.output


def test_relay_writes_nowhere_else_when_freens_refuses_the_wildcard_record(lab, relay):
    lab.api.fail("POST", 400, name="*.preview")
    assert relay.httpreq("web1", "present", {"fqdn": at(PR), "value": VALUE}).status_code == 502
    assert names_written(lab) == ["*.preview"]


def test_concurrent_requests_do_not_exceed_the_value_limit_of_a_wildcard(lab, relay):
    def present(value):
        return relay.change("httpreq", "web1", True, at(f"n{value[-3:]}.{PREVIEW}"), value)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(present, digests(70))) == 64
    assert names_written(lab) == ["*.preview"] * 64


def test_cname_from_another_zone_blocks_writing_at_the_wildcard(lab, host, relay):
    lab.account.add_zone("other.example.com", f"* CNAME lb.{PREVIEW}")
    relay.stop()  # Restart the relay, which caches the list of zones for 30 seconds.
    relay.start()
    assert not relay.change("httpreq", "web1", True, at(PR), VALUE)
    relay.credentials("web1")
    host.command("freens-acme", "check", "--no-probe", PR).ends(1, f"because it would stop {PR}")
    lab.account.add(ZONE, f"lb.preview A {ADDRESS}")
    assert relay.change("httpreq", "web1", True, at(PR), VALUE)
    assert names_written(lab) == ["*.preview"]


@pytest.mark.parametrize("granted", [f"app.a.{ZONE}", f"**.a.{ZONE}", f"**.{ZONE}"])
def test_no_host_may_write_at_the_target_of_a_wildcard_cname(lab, host, relay, granted):
    app = f"app.a.{ZONE}"
    lab.account.add(ZONE, f"*.a CNAME a.{ZONE}", f"a A {ADDRESS}")
    lab.publish()
    output = relay.grant("web2", granted)
    assert f"at a.{ZONE}," not in output
    reply = relay.httpreq("web2", "present", {"fqdn": at(app), "value": VALUE})
    assert f"The TXT record would stop the DNS wildcard from resolving {app}." in reply.text
    assert not relay.change("rfc2136", "web2", True, f"a.{ZONE}", VALUE)
    relay.credentials("web2")
    host.present(at(app), VALUE).ends(1, f"because it would stop {app}")
    assert lab.api.calls("POST") == []


def test_other_zones_are_fetched_once_for_many_requests(lab, relay):
    for number in range(29):
        lab.account.add_zone(f"z{number}.example.com", served=False)
    relay.stop()
    lab.api.reset()
    relay.start()

    def present(value):
        return relay.change("httpreq", "web1", True, at(f"n{value[-3:]}.{PREVIEW}"), value)

    with ThreadPoolExecutor(20) as pool:
        assert all(pool.map(present, digests(20)))
    assert len(lab.account.txt()) == 20
    # Expect 29 API requests for the other zones every 30 seconds, and two for each value.
    assert len(lab.api.requests) < 110


def test_unreadable_zone_fails_healthz_only_when_a_host_has_a_subtree(lab, stopped_relay):
    lab.account.add_zone("other.example.com")
    stopped_relay.grant("web2", ZONE)
    lab.api.fail("GET", 403, path=f"/{lab.account.zones['other.example.com'].id}/records")
    relay = stopped_relay.start()
    assert relay.health() == (200, "")
    relay.grant("web1", f"**.{PREVIEW}")
    assert relay.httpreq("web1", "present", {"fqdn": at(PR), "value": VALUE}).status_code == 502
    status, cause = relay.health()
    assert status == 503
    assert "refuses hosts that have a **.NAME grant" in cause
    lab.api.faults.clear()
    wait_until(lambda: relay.health() == (200, ""), "the relay to list the zone again")
    assert relay.change("httpreq", "web1", True, at(PR), VALUE)


def test_record_listing_omits_the_address_records_in_a_subtree(lab, relay):
    lab.account.add(ZONE, *(f"n{number}.preview A {ADDRESS}" for number in range(1500)))
    path = f"/domains/{lab.account.zones[ZONE].id}/records"
    assert relay.rest("web1", "GET", path).json() == {"records": []}


def test_grant_and_revoke_explain_overlaps_and_invalid_subtrees(lab, relay):
    overlap = (
        "The grants of hosts {0} and {1} overlap. Host {0} is granted {3} and all its subdomains. "
        "Host {1} is granted {2}."
    )
    assert overlap.format("web1", "web2", PR, PREVIEW) in relay.grant("web2", PR)
    output = relay.grant("all", f"**.{ZONE}")
    assert overlap.format("all", "web1", f"**.{PREVIEW}", ZONE) in output
    assert overlap.format("all", "web2", PR, ZONE) in output
    assert f"grant '**.{ZONE}'" in relay.grant("web3", f"*.{ZONE}")
    relay.command("grant", "web4", "**.example.net").ends(1, "is not in any zone")
    relay.command("grant", "web4", f"**.*.{ZONE}").ends(2, "is not a domain name")
    relay.command("revoke", "web1", PR).ends(
        1, ". An entry that starts with `**.`", "revoked only as a whole"
    )


def test_overlap_warning_names_the_subtree_that_covers_each_domain(lab, relay):
    relay.grant("web2", f"a.one.{ZONE}", f"b.two.{ZONE}")
    output = relay.grant("web3", f"**.one.{ZONE}", f"**.two.{ZONE}")
    for domain, base in [("a.one", "one"), ("b.two", "two")]:
        warning = (
            f"Host web3 is granted {base}.{ZONE} and all its subdomains. "
            f"Host web2 is granted {domain}.{ZONE}."
        )
        assert warning in output


def test_subtree_of_a_parent_domain_includes_the_zone(lab, host, relay):
    relay.grant("web1", "**.example.com")
    certbot_rfc2136(relay, host, [f"app.{ZONE}"])
    assert names_written(lab) == ["*"]


def domains_validated_by(lab, value, domains):
    """Return the domains for which a CA would now find `value` in the challenge record."""
    lab.time_passes()
    return {name for name in domains if value in network.ask(network.RESOLVER, at(name)).to_text()}


@pytest.mark.parametrize(
    ("aliases", "name", "validated"),
    [
        ([f"{at('a.preview')} CNAME {at(ZONE)}"], "a", None),
        ([f"{at('a.preview')} CNAME www.{PREVIEW}"], "a", None),
        ([f"{at('a.preview')} CNAME {at('b')}.{PREVIEW}"], "a", {"a", "b"}),
        ([f"{at('www')} CNAME {at('a')}.{PREVIEW}"], "a", None),
        ([f"{at('www')} CNAME {at('a')}.{PREVIEW}"], "b", None),
        ([f"{at('www')} CNAME x.{ZONE}", f"x CNAME {at('a')}.{PREVIEW}"], "a", None),
        ([f"*.www CNAME x.{PREVIEW}"], "a", None),
    ],
    ids=[
        "out of the subtree",
        "to a host name",
        "within the subtree",
        "into the subtree",
        "into a sibling name",
        "into the subtree by two CNAMEs",
        "into the subtree from a wildcard",
    ],
)
def test_cname_never_lets_a_host_validate_a_name_outside_its_grant(
    lab, relay, aliases, name, validated
):
    lab.account.add(ZONE, *aliases)
    lab.publish()
    assert relay.change("httpreq", "web1", True, at(f"{name}.{PREVIEW}"), VALUE) == bool(validated)
    domains = [f"a.{PREVIEW}", f"b.{PREVIEW}", ZONE, f"www.{ZONE}", f"x.www.{ZONE}"]
    assert domains_validated_by(lab, VALUE, domains) == {
        f"{each}.{PREVIEW}" for each in validated or ()
    }
    assert relay.change("httpreq", "web1", False, at(f"{name}.{PREVIEW}"), VALUE)
    assert lab.account.txt() == []


@pytest.mark.parametrize("alias", [at("www"), "*.www"])
def test_logged_grant_command_allows_a_name_that_another_domain_points_to(lab, relay, alias):
    lab.account.add(ZONE, f"{alias} CNAME {at(PR)}", f"pr-1.preview A {ADDRESS}")
    lab.publish()
    assert not relay.change("httpreq", "web1", True, at(PR), VALUE)
    relay.process.await_output(f"the requested domain with `freens-acme grant web1 {PR} --add`")
    relay.command("grant", "web1", PR, "--add").ends(0, "can also get certificates for")
    assert relay.change("httpreq", "web1", True, at(PR), VALUE)


def test_random_requests_never_validate_a_name_outside_the_grant(lab, relay):
    """Check each result by querying the lab's authoritative name server, as a CA would."""
    lab.registrar["example.com."] += [f"_acme-challenge CNAME {at('far.lab')}.{ZONE}."]
    lab.account.add(ZONE, f"*.lab A {ADDRESS}", f"{at('out.preview')} CNAME {at('shop')}.{ZONE}")
    lab.account.add(ZONE, f"shop A {ADDRESS}", f"*.shop CNAME shop.{ZONE}")
    lab.account.add(ZONE, f"*.c.preview CNAME shop.{ZONE}")
    lab.account.add_zone("other.example.com", f"* CNAME lb.lab.{ZONE}")
    lab.publish()
    relay.grant("web2", f"**.lab.{ZONE}", f"**.app.{ZONE}")
    relay.grant("web3", "example.com", f"shop.{ZONE}", PR)
    labels = ["preview", "pr-1.preview", "x.y.preview", "out.preview", "xpreview", "lab", "a.lab"]
    labels += ["far.lab", "app", "a.app", "shop", "www", "new", "a.shop", "a.c.preview"]
    domains = [ZONE, "example.com", *(f"{label}.{ZONE}" for label in labels)]
    allowed = {
        "web1": {name for name in domains if f".{name}".endswith(f".{PREVIEW}")},
        "web2": {name for name in domains if f".{name}".endswith((f".lab.{ZONE}", f".app.{ZONE}"))},
        # This includes the names that share a CNAME target with web3's names. `grant` warns about
        # those names.
        "web3": {"example.com", f"far.lab.{ZONE}", f"shop.{ZONE}", f"out.{PREVIEW}", PR},
    }
    secrets = {}
    for name in allowed:
        secrets[name] = {"expired": relay.secrets[name]}
        for age in ("old", "new"):
            relay.rotate(name)
            secrets[name][age] = relay.secrets[name]
    lab.account.lag.update(a=NEVER, b=NEVER)
    wildcards = [f"*.{ZONE}", f"*.{PREVIEW}", f"*.lab.{ZONE}", at(f"*.{PREVIEW}")]
    names = [*(at(name) for name in domains if name != "example.com"), *wildcards]

    hosts = [name for name in domains if addresses(network.SERVER_A, name)]

    def validated_domains(value):
        def ask(domain):
            name = at(f"far.lab.{ZONE}" if domain == "example.com" else domain)
            return network.ask(network.SERVER_A, name).to_text()

        return {domain for domain in domains if value in ask(domain)}

    pick = random.Random(1).choice
    for _ in range(250):
        name, age = pick(list(allowed)), pick(["new", "new", "old", "old", "expired"])
        fqdn = pick(names)
        protocol = "rest" if "*" in fqdn else pick(PROTOCOLS)
        before = lab.account.txt()
        with relay.using(name, secrets[name][age]):
            relay.change(protocol, name, pick([True, True, False]), fqdn, name.ljust(43, "v"))
        if lab.account.txt() != before:
            assert age != "expired"
            lab.account.catch_up()
            assert [name for name in hosts if not addresses(network.SERVER_A, name)] == []
            for each, granted in allowed.items():
                assert validated_domains(each.ljust(43, "v")) <= granted
    assert {"*.preview", "_acme-challenge.lab", "_acme-challenge.shop"} <= set(names_written(lab))
    assert "shop" not in names_written(lab)
    assert lab.api.calls("DELETE")


@pytest.mark.parametrize("kept", [PR, f"**.{PR}"])
def test_a_retry_does_not_write_at_the_wildcard_of_a_revoked_subtree(lab, relay, kept):
    relay.command("grant", "web1", kept, "--add").ends(0)
    lab.api.fail("POST", 502, headers=NO_RETRY_SOON)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(relay.httpreq, "web1", "present", {"fqdn": at(PR), "value": VALUE})
        wait_until(lambda: lab.api.calls("POST"), "the first attempt")
        relay.command("revoke", "web1", f"**.{PREVIEW}").ends(0)
        lab.api.faults.clear()
    assert reply.result().status_code == 403
    assert [record for record in lab.account.zones[ZONE].history if record.type == "TXT"] == []
