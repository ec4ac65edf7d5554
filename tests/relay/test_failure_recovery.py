"""The relay heals, and tells the truth."""

import ctypes
import os
import resource
import shutil
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import dns.message
import dns.query
import dns.rcode
import dns.tsig
import pytest

from certbot_dns_freens.relay.rfc2136 import _find_signature

from ..e2e.common import NAME, OTHER, STORED, VALUE, status
from ..lab import network, pki
from ..lab.api import KEY, NO_RETRY_SOON
from ..lab.certbot_directory import add
from ..lab.daemons import wait_until
from ..lab.relay import DNS_PORT, PLAIN
from ..lab.world import ZONE
from .common import SHOP, THIRD, connect

PIDFD_GETFD = 438


def await_health(relay, code, cause=""):
    def is_so():
        time.sleep(0.2)
        found, text = relay.health()
        return found == code and cause in text

    wait_until(is_so, f"/healthz to say {code} {cause}", 60)


def has_no_client():
    query = ["ss", "-Htn", "state", "established", "state", "close-wait", f"sport = :{PLAIN}"]
    return not subprocess.check_output(query)


def present(relay, value=VALUE):
    return relay.httpreq("web1", "present", {"fqdn": NAME, "value": value})


def test_probes_cost_no_call_each(lab, relay):
    await_health(relay, 200)
    before = len(lab.api.requests)
    assert {relay.health() for _ in range(50)} == {(200, "")}
    assert len(lab.api.requests) <= before + 1


@pytest.mark.slow
@pytest.mark.parametrize("mend", ["at FreeNS", "in the file"])
def test_a_rejected_key_shows_with_no_request_and_clears_once_mended(lab, host, relay, mend):
    await_health(relay, 200)
    usual, lab.api.key = lab.api.key, "another"
    await_health(relay, 503, "rejects the relay's own key")
    if mend == "at FreeNS":
        lab.api.key = usual
    else:
        host.write_secret("freens.ini", "dns_freens_api_key = another\n")
    await_health(relay, 200)
    assert present(relay).ok


def test_a_list_of_zones_that_is_cut_short_is_asked_for_again(lab, idle):
    idle.grant("web1", ZONE)
    lab.api.fail("GET", "cut, with no length", times=3, path="/domains")
    assert present(idle.start()).ok
    assert lab.api.faults[0].times == 0


@pytest.mark.parametrize(
    ("fault", "code", "phrase"),
    [("key", 1, "rejected the relay's own key"), ("hosts", 1, "is empty"), ("outage", 0, "")],
)
def test_a_hosts_status_fails_at_once_only_for_what_waiting_will_not_mend(
    lab, host, idle, fault, code, phrase
):
    idle.grant("web1", ZONE)
    add(host, names=[ZONE])
    if fault == "key":
        lab.api.key = "another"
    elif fault == "outage":
        lab.api.fail("*", 503)
    idle.start(FREENS_API_KEY=KEY, FREENS_CREDENTIALS="", FREENS_RETRY_TIMEOUT=0)
    idle.credentials("web1")
    if fault == "hosts":
        idle.hosts.write_text("")
    assert bool(status(host, "-q", FREENS_RETRY_TIMEOUT=0).ends(code, phrase)) == bool(code)


def test_an_outage_shows_as_soon_as_a_host_has_met_it(lab, relay):
    await_health(relay, 200)
    lab.api.fail("*", 404)
    assert present(relay).status_code == 502
    wait_until(lambda: relay.health()[0] == 503, "the outage to show", 20)


def test_a_state_that_cannot_be_written_is_named_and_stops_only_additions(lab, host, idle):
    folder = host.directory / "state"
    folder.mkdir()
    idle.grant("web1", ZONE)
    relay = idle.start(flags=["--state", folder / "file"])
    assert present(relay, OTHER).ok
    network.run("mount", "-t", "tmpfs", "-o", "ro", "full", folder)
    try:
        reply = present(relay)
        await_health(relay, 503, "cannot write its state file")
        assert (reply.status_code, "state file" in reply.text) == (503, True)
        assert "Read-only file system" in relay.process.output
        assert relay.change("httpreq", "web1", False, NAME, OTHER)
        assert lab.account.txt() == []
    finally:
        network.run("umount", folder)
    await_health(relay, 200)
    assert present(relay).ok


def test_a_state_of_nul_bytes_is_named_and_its_remedy_works(host, idle):
    state = host.directory / "hosts.ini.state"
    state.write_bytes(bytes(4096))
    run = idle.command("serve", "--http", "127.0.0.1:8080")
    assert "UTF-8" not in run.ends(1, "as after a power cut", "Delete it")
    state.unlink()
    await_health(idle.start(), 200)


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "cannot read"), ("oops\n", "is damaged"), ("", "is empty")]
)
def test_a_bad_hosts_file_shows_and_takes_no_record_away(lab, relay, text, cause):
    assert present(relay).ok
    whole = relay.hosts.read_text()
    relay.hosts.unlink() if text is None else relay.hosts.write_text(text)
    await_health(relay, 503, cause)
    assert present(relay, OTHER).status_code == (401 if text else 503)
    time.sleep(1.5)
    relay.host.write_secret("draft", whole).rename(relay.hosts)
    await_health(relay, 200)
    assert lab.account.txt() == [STORED]


def test_files_that_could_not_be_read_for_a_moment_are_read_again(lab, host, idle):
    pem = host.directory / "relay.pem"
    shutil.copy(lab.certificate, pem)
    idle.grant("web1", ZONE)
    relay = idle.start(pem)
    await_health(relay, 200)
    pid = relay.process.pid
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)

    def allow_open_files(spare):
        used = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
        free = [number for number in range(999) if number not in used]
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[spare], usual[1]))

    wait_until(has_no_client, "the probes' connections to close")
    allow_open_files(0)
    relay.grant("web2", ZONE)
    relay.process.await_output("hosts.ini: Too many open files")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    assert relay.change("httpreq", "web2", True, NAME, VALUE)

    wait_until(has_no_client, "that connection to close")
    pki.write_certificates(host.directory, ["relay.example.net"])[1].rename(pem)
    allow_open_files(1)  # for the connection, and no more
    with connect(8443):
        relay.process.await_output("The old certificate stays in use")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    assert ssl.get_server_certificate((network.RELAY, 8443)) in pem.read_text()


def test_revoke_on_a_damaged_file_tells_how_to_end_the_secret_and_that_works(relay):
    relay.grant("web2", ZONE)
    assert relay.rest("web2", "GET", "/domains").ok
    relay.hosts.write_text(relay.hosts.read_text().replace("[web1]", "oops\n[web1]"))
    relay.command("revoke", "web2").ends(1, "of web2 still works", "delete the [web2] section")
    assert relay.rest("web2", "GET", "/domains").ok
    relay.hosts.write_text(relay.hosts.read_text().partition("[web2]")[0])
    assert [relay.rest(name, "GET", "/domains").ok for name in ("web1", "web2")] == [True, False]


@pytest.mark.slow
def test_records_expire_across_a_restart_and_no_other_is_touched(lab, idle):
    lab.account.add(ZONE, f"_acme-challenge.a CNAME end.{ZONE}", f"end TXT {THIRD}")
    before = lab.account.txt()
    idle.grant("web1", ZONE, f"a.{ZONE}")
    relay = idle.start()
    for value in (VALUE, THIRD):
        assert relay.change("httpreq", "web1", True, f"_acme-challenge.a.{ZONE}", value)
    relay.process.kill()
    relay.process.wait()
    time.sleep(8)
    relay.start(flags=["--record-lifetime=8"])
    assert present(relay, OTHER).ok
    relay.process.await_output(f'removed end.{ZONE}. TXT "{VALUE}", since it has expired')
    assert len(lab.account.txt()) == 2
    wait_until(lambda: lab.account.txt() == before, "the newer record to expire")


def test_the_records_of_a_host_that_was_revoked_while_the_relay_was_down_go(lab, relay):
    assert present(relay).ok
    relay.stop()
    relay.command("revoke", "web1").ends(0)
    lab.api.fail("DELETE", 400, times=1)
    relay.start()
    wait_until(lambda: not lab.account.txt(), "the record to go, at the second try")


@pytest.mark.slow
def test_a_create_that_lands_after_its_clean_up_is_removed(lab, relay):
    lab.api.fail("POST", "late", seconds=40)
    assert present(relay).status_code == 502
    for _ in range(2):
        relay.httpreq("web1", "cleanup", {"fqdn": NAME, "value": VALUE})
    wait_until(lab.account.txt, "the record to land", 60)
    wait_until(lambda: not lab.account.txt(), "the record to go", 90)


@pytest.mark.parametrize("protocol", ["http", "dns"])
def test_nothing_is_written_for_clients_that_hang_up_in_an_outage(lab, relay, protocol):
    lab.api.fail("POST", 503, headers=NO_RETRY_SOON)
    with ExitStack() as clients:
        for number in range(10):
            if protocol == "http":
                clients.enter_context(relay.start_present("web1", NAME, f"{number:043}"))
            else:
                update = relay.update("web1")
                update.add(f"{NAME}.", 60, "TXT", f"{number:043}")
                dns.query.send_tcp(clients.enter_context(connect(DNS_PORT)), update)
        wait_until(lambda: lab.api.calls("POST"), "the first try")
        time.sleep(1.5)
    lab.api.faults.clear()
    wait_until(lambda: relay.process.output.count("The client hung up") == 10, "all to end")
    assert lab.account.txt() == []


def test_a_client_that_hangs_up_still_has_its_record_removed(lab, relay):
    assert present(relay).ok
    lab.api.latency = 1.5
    update = relay.update("web1")
    update.delete(f"{NAME}.", "TXT")
    with connect(DNS_PORT) as sock:
        dns.query.send_tcp(sock, update)
    wait_until(lambda: not lab.account.txt(), "the record to go")


@pytest.mark.parametrize(("names", "code"), [([], 401), ([ZONE], 403)])
def test_a_revocation_stops_a_request_that_is_retrying(lab, relay, names, code):
    lab.api.fail("POST", 500, headers=NO_RETRY_SOON)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(present, relay)
        wait_until(lambda: lab.api.calls("POST"), "the first try")
        relay.command("revoke", "web1", *names).ends(0)
        lab.api.faults.clear()
    assert reply.result().status_code == code
    assert [record for record in lab.account.zones[ZONE].history if record.type == "TXT"] == []


def test_four_busy_hosts_leave_room_for_a_fifth(lab, relay):
    for number in range(4):
        relay.grant(f"busy{number}", ZONE)
    await_health(relay, 200)
    lab.api.latency = 0.5
    with ExitStack() as clients:
        for number in range(520):
            clients.enter_context(relay.start_present(f"busy{number % 4}", NAME, f"{number:043}"))
        relay.process.await_output("requests in progress")
        assert relay.health() == (200, "")
        assert present(relay).ok
    assert "Too many connections" not in relay.process.output


def test_a_name_with_two_alias_targets_is_cleaned_up(lab, idle):
    lab.account.add(ZONE, f"_acme-challenge.shop CNAME second.{ZONE}")
    idle.grant("web1", f"shop.{ZONE}")
    first = f"names = shop.{ZONE} -> first.{ZONE}"
    idle.hosts.write_text(idle.hosts.read_text().replace("names =", first))
    relay = idle.start()
    assert relay.change("httpreq", "web1", True, SHOP, VALUE)
    assert relay.change("httpreq", "web1", False, SHOP, VALUE)
    assert (len(lab.api.calls("POST")), lab.account.txt()) == (1, [])


def test_each_listener_may_be_given_twice(idle):
    idle.grant("web1", ZONE)
    idle.start(flags=["--dns=127.0.0.1:5301", "--http=127.0.0.1:8081"])
    for address, port in [("127.0.0.1", 5301), (network.RELAY, DNS_PORT)]:
        assert dns.query.udp(dns.message.make_query(ZONE, "SOA"), address, 10, port).answer
    socket.create_connection(("127.0.0.1", 8081)).close()


@pytest.mark.parametrize("port", [PLAIN, DNS_PORT])
def test_a_listener_that_dies_stops_the_process(idle, port):
    process = idle.start().process
    handle = os.pidfd_open(process.pid)
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        if os.path.realpath(path).count("socket:"):
            copy = ctypes.CDLL(None).syscall(PIDFD_GETFD, handle, int(path.name), 0)
            with socket.socket(fileno=copy) as sock:
                if sock.type == socket.SOCK_STREAM and sock.getsockname()[1:2] == (port,):
                    sock.shutdown(socket.SHUT_RDWR)
                    break
    os.close(handle)
    process.ends(1, f"port {port} has died", seconds=30)


def over_udp(wire):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(10)
        sock.sendto(wire, (network.RELAY, DNS_PORT))
        return sock.recv(4096)


@pytest.mark.on_old_libraries
@pytest.mark.parametrize(("age", "is_taken"), [(200, True), (400, False), (-400, False)])
def test_no_fudge_stretches_the_time_and_the_refusal_can_be_checked(
    lab, relay, monkeypatch, age, is_taken
):
    update = relay.update("web1")
    update.add(f"{NAME}.", 60, "TXT", VALUE)
    update.use_tsig(update.keyring, fudge=65535)
    then = int(time.time()) - age
    with monkeypatch.context() as clock:
        clock.setattr("time.time", lambda: then)
        wire = update.to_wire()
    reply = over_udp(wire)
    assert bool(lab.account.txt()) == is_taken
    if not is_taken:
        start, _, tsig = _find_signature(reply)
        assert (tsig.error, tsig.time_signed) == (dns.rcode.BADTIME, then)
        assert abs(int.from_bytes(tsig.other, "big") - time.time()) < 60
        unsigned = reply[:10] + bytes(2) + reply[12:start]
        assert dns.tsig.sign(unsigned, update.keyring, tsig, then, update.mac)[0].mac == tsig.mac


@pytest.mark.on_old_libraries
@pytest.mark.parametrize("opcode", [1, 3, 4, 9, 15])
def test_any_other_opcode_is_not_implemented(relay, opcode):
    wire = bytearray(dns.message.make_query(ZONE, "SOA").to_wire())
    wire[2] = opcode << 3
    reply = over_udp(wire)
    assert (reply[2] >> 3 & 15, reply[3] & 15) == (opcode, dns.rcode.NOTIMP)


@pytest.mark.slow
def test_a_strangers_flood_is_summed_up_and_a_hosts_refusal_still_shows(relay):
    for _ in range(1000):
        over_udp(dns.message.make_query("example.net", "A").to_wire())
    assert not relay.change("httpreq", "web1", True, SHOP, VALUE)
    relay.process.await_output("more requests without a good secret")
    assert f"refused {SHOP}" in relay.process.output
    assert len(relay.process.output.splitlines()) < 30


def test_a_relay_that_starts_on_an_emptied_hosts_file_drops_nothing(lab, relay):
    assert present(relay).ok
    relay.stop()
    relay.hosts.write_text("")
    await_health(relay.start(), 503, "is empty")
    time.sleep(1.5)
    assert lab.account.txt() == [STORED]
    assert "challenged_at" in (relay.host.directory / "hosts.ini.state").read_text()


def test_revoking_the_last_host_of_a_file_with_no_comments_works(lab, relay):
    assert present(relay).ok
    relay.hosts.write_text("[" + relay.hosts.read_text().partition("[")[2])
    relay.command("revoke", "web1").ends(0)
    wait_until(lambda: not lab.account.txt(), "the record to go")
    assert relay.health() == (200, "")


def test_a_zone_that_cannot_be_listed_keeps_no_other_zones_records(lab, idle):
    lab.account.add_zone("other.example.com")
    lab.delegate("other.example.com")
    lab.publish()
    idle.grant("web2", "other.example.com", ZONE)
    relay = idle.start()
    for name in (NAME, "_acme-challenge.other.example.com"):
        assert relay.change("httpreq", "web2", True, name, VALUE)
    lab.api.fail("GET", 500, path=f"/{lab.account.zones[ZONE].id}/records")
    relay.command("revoke", "web2").ends(0)
    wait_until(lambda: lab.account.txt() == [STORED], "the other zone's record to go", 10)


@pytest.mark.parametrize("everywhere", ["0.0.0.0", "[::]"])
def test_a_udp_reply_comes_from_the_address_that_was_asked(idle, everywhere):
    idle.grant("web1", ZONE)
    idle.start(flags=[f"--dns={everywhere}:5301"])
    query = dns.message.make_query(ZONE, "SOA")
    assert dns.query.udp(query, network.SPARE, 10, 5301, source="127.0.0.1").answer
