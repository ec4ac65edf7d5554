"""The relay reports failures accurately, and recovers once their cause is fixed."""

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
    def has_expected_health():
        time.sleep(0.2)
        found, text = relay.health()
        return found == code and cause in text

    wait_until(has_expected_health, f"/healthz to say {code} {cause}", 60)


def has_no_client():
    query = ["ss", "-Htn", "state", "established", "state", "close-wait", f"sport = :{PLAIN}"]
    return not subprocess.check_output(query)


def present(relay, value=VALUE):
    return relay.httpreq("web1", "present", {"fqdn": NAME, "value": value})


def test_repeated_health_checks_make_at_most_one_api_request(lab, relay):
    await_health(relay, 200)
    before = len(lab.api.requests)
    assert {relay.health() for _ in range(50)} == {(200, "")}
    assert len(lab.api.requests) <= before + 1


@pytest.mark.slow
@pytest.mark.parametrize("fix", ["at FreeNS", "in the credentials file"])
def test_healthz_reports_rejected_api_key_until_it_is_fixed(lab, host, relay, fix):
    await_health(relay, 200)
    original, lab.api.key = lab.api.key, "another"
    await_health(relay, 503, "rejected the relay's API key")
    if fix == "at FreeNS":
        lab.api.key = original
    else:
        host.write_secret("freens.ini", "dns_freens_api_key = another\n")
    await_health(relay, 200)
    assert present(relay).ok


def test_truncated_zone_list_is_requested_again(lab, stopped_relay):
    stopped_relay.grant("web1", ZONE)
    lab.api.fail("GET", "cut, with no length", times=3, path="/domains")
    assert present(stopped_relay.start()).ok
    assert lab.api.faults[0].times == 0


@pytest.mark.parametrize(
    ("fault", "code", "phrase"),
    [("key", 1, "rejected the relay's API key"), ("hosts", 1, "is empty"), ("outage", 0, "")],
)
def test_status_on_a_host_fails_at_once_only_for_permanent_relay_errors(
    lab, host, stopped_relay, fault, code, phrase
):
    stopped_relay.grant("web1", ZONE)
    add(host, names=[ZONE])
    if fault == "key":
        lab.api.key = "another"
    elif fault == "outage":
        lab.api.fail("*", 503)
    stopped_relay.start(FREENS_API_KEY=KEY, FREENS_CREDENTIALS="", FREENS_RETRY_TIMEOUT=0)
    stopped_relay.credentials("web1")
    if fault == "hosts":
        stopped_relay.hosts.write_text("")
    assert bool(status(host, "-q", FREENS_RETRY_TIMEOUT=0).ends(code, phrase)) == bool(code)


def test_healthz_reports_api_outage_as_soon_as_a_request_fails(lab, relay):
    await_health(relay, 200)
    lab.api.fail("*", 404)
    assert present(relay).status_code == 502
    wait_until(lambda: relay.health()[0] == 503, "the outage to show", 20)


def test_unwritable_state_file_is_reported_and_blocks_only_new_records(lab, host, stopped_relay):
    directory = host.directory / "state"
    directory.mkdir()
    stopped_relay.grant("web1", ZONE)
    relay = stopped_relay.start(flags=["--state", directory / "file"])
    assert present(relay, OTHER).ok
    network.run("mount", "-t", "tmpfs", "-o", "ro", "full", directory)
    try:
        reply = present(relay)
        await_health(relay, 503, "cannot write its state file")
        assert (reply.status_code, "state file" in reply.text) == (503, True)
        assert "error: Could not complete a request from host web1 at " in relay.process.output
        assert "Read-only file system" in relay.process.output
        assert relay.change("httpreq", "web1", False, NAME, OTHER)
        assert lab.account.txt() == []
    finally:
        network.run("umount", directory)
    await_health(relay, 200)
    assert present(relay).ok


def test_state_file_of_nul_bytes_is_reported_and_deleting_it_helps(host, stopped_relay):
    state = host.directory / "hosts.ini.state"
    state.write_bytes(bytes(4096))
    run = stopped_relay.command("serve", "--http", "127.0.0.1:8080")
    assert "UTF-8" not in run.ends(1, "after a power failure", "Delete the file")
    state.unlink()
    await_health(stopped_relay.start(), 200)


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "cannot read"), ("oops\n", "is invalid"), ("", "is empty")]
)
def test_bad_hosts_file_is_reported_and_no_record_is_deleted(lab, relay, text, cause):
    assert present(relay).ok
    original_content = relay.hosts.read_text()
    relay.hosts.unlink() if text is None else relay.hosts.write_text(text)
    await_health(relay, 503, cause)
    assert present(relay, OTHER).status_code == (401 if text else 503)
    time.sleep(1.5)
    relay.host.write_secret("draft", original_content).rename(relay.hosts)
    await_health(relay, 200)
    assert lab.account.txt() == [STORED]


def test_relay_reloads_files_after_a_temporary_read_error(lab, host, stopped_relay):
    pem = host.directory / "relay.pem"
    shutil.copy(lab.certificate, pem)
    stopped_relay.grant("web1", ZONE)
    relay = stopped_relay.start(pem)
    await_health(relay, 200)
    pid = relay.process.pid
    original = resource.prlimit(pid, resource.RLIMIT_NOFILE)

    def allow_open_files(spare):
        used = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
        free = [number for number in range(999) if number not in used]
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[spare], original[1]))

    wait_until(has_no_client, "the probes' connections to close")
    allow_open_files(0)
    relay.grant("web2", ZONE)
    relay.process.await_output("hosts.ini: Too many open files")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, original)
    assert relay.change("httpreq", "web2", True, NAME, VALUE)

    wait_until(has_no_client, "that connection to close")
    pki.write_certificates(host.directory, ["relay.example.net"])[1].rename(pem)
    # Allow one file descriptor for the connection, and none for the certificate.
    allow_open_files(1)
    with connect(8443):
        relay.process.await_output("continues to use its previous TLS certificate")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, original)
    assert ssl.get_server_certificate((network.RELAY, 8443)) in pem.read_text()


def test_revoke_on_invalid_hosts_file_suggests_an_edit_that_works(relay):
    relay.grant("web2", ZONE)
    assert relay.rest("web2", "GET", "/domains").ok
    relay.hosts.write_text(relay.hosts.read_text().replace("[web1]", "oops\n[web1]"))
    relay.command("revoke", "web2").ends(
        1, "for host web2 is still valid", "delete the [web2] section"
    )
    assert relay.rest("web2", "GET", "/domains").ok
    relay.hosts.write_text(relay.hosts.read_text().partition("[web2]")[0])
    assert [relay.rest(name, "GET", "/domains").ok for name in ("web1", "web2")] == [True, False]


@pytest.mark.slow
def test_records_expire_across_a_restart_and_other_records_are_kept(lab, stopped_relay):
    lab.account.add(ZONE, f"_acme-challenge.a CNAME end.{ZONE}", f"end TXT {THIRD}")
    before = lab.account.txt()
    stopped_relay.grant("web1", ZONE, f"a.{ZONE}")
    relay = stopped_relay.start()
    for value in (VALUE, THIRD):
        assert relay.change("httpreq", "web1", True, f"_acme-challenge.a.{ZONE}", value)
    relay.process.kill()
    relay.process.wait()
    time.sleep(8)
    relay.start(flags=["--record-lifetime=8"])
    assert present(relay, OTHER).ok
    relay.process.await_output(
        "Removed a record that host web1 had created, because the record has expired: "
        f'end.{ZONE}. TXT "{VALUE}"'
    )
    assert len(lab.account.txt()) == 2
    wait_until(lambda: lab.account.txt() == before, "the newer record to expire")


def test_relay_removes_records_of_host_revoked_while_it_was_stopped(lab, relay):
    assert present(relay).ok
    relay.stop()
    relay.command("revoke", "web1").ends(0)
    lab.api.fail("DELETE", 400, times=1)
    relay.start()
    wait_until(lambda: not lab.account.txt(), "the second attempt to remove the record")


@pytest.mark.slow
def test_record_that_appears_after_its_cleanup_is_removed(lab, relay):
    lab.api.fail("POST", "late", seconds=40)
    assert present(relay).status_code == 502
    for _ in range(2):
        relay.httpreq("web1", "cleanup", {"fqdn": NAME, "value": VALUE})
    wait_until(lab.account.txt, "the record to appear", 60)
    wait_until(lambda: not lab.account.txt(), "the record to be removed", 90)


@pytest.mark.parametrize("protocol", ["http", "dns"])
def test_nothing_is_written_for_clients_that_disconnect_during_an_outage(lab, relay, protocol):
    lab.api.fail("POST", 503, headers=NO_RETRY_SOON)
    with ExitStack() as clients:
        for number in range(10):
            if protocol == "http":
                clients.enter_context(relay.start_present("web1", NAME, f"{number:043}"))
            else:
                update = relay.update("web1")
                update.add(f"{NAME}.", 60, "TXT", f"{number:043}")
                dns.query.send_tcp(clients.enter_context(connect(DNS_PORT)), update)
        wait_until(lambda: lab.api.calls("POST"), "the first attempt")
        time.sleep(1.5)
    lab.api.faults.clear()
    wait_until(
        lambda: relay.process.output.count("host had already disconnected") == 10, "ten refusals"
    )
    assert lab.account.txt() == []


def test_removal_completes_after_the_client_disconnects(lab, relay):
    assert present(relay).ok
    lab.api.latency = 1.5
    update = relay.update("web1")
    update.delete(f"{NAME}.", "TXT")
    with connect(DNS_PORT) as sock:
        dns.query.send_tcp(sock, update)
    wait_until(lambda: not lab.account.txt(), "the record to be removed")


@pytest.mark.parametrize(("names", "code"), [([], 401), ([ZONE], 403)])
def test_revoke_stops_a_request_that_is_retrying(lab, relay, names, code):
    lab.api.fail("POST", 500, headers=NO_RETRY_SOON)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(present, relay)
        wait_until(lambda: lab.api.calls("POST"), "the first attempt")
        relay.command("revoke", "web1", *names).ends(0)
        lab.api.faults.clear()
    assert reply.result().status_code == code
    assert [record for record in lab.account.zones[ZONE].history if record.type == "TXT"] == []


def test_four_busy_hosts_do_not_block_a_fifth_host(lab, relay):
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


def test_cleanup_works_for_a_name_granted_with_two_cname_targets(lab, stopped_relay):
    lab.account.add(ZONE, f"_acme-challenge.shop CNAME second.{ZONE}")
    stopped_relay.grant("web1", f"shop.{ZONE}")
    first = f"names = shop.{ZONE} -> first.{ZONE}"
    stopped_relay.hosts.write_text(stopped_relay.hosts.read_text().replace("names =", first))
    relay = stopped_relay.start()
    assert relay.change("httpreq", "web1", True, SHOP, VALUE)
    assert relay.change("httpreq", "web1", False, SHOP, VALUE)
    assert (len(lab.api.calls("POST")), lab.account.txt()) == (1, [])


def test_serve_accepts_the_dns_and_http_options_twice(stopped_relay):
    stopped_relay.grant("web1", ZONE)
    stopped_relay.start(flags=["--dns=127.0.0.1:5301", "--http=127.0.0.1:8081"])
    for address, port in [("127.0.0.1", 5301), (network.RELAY, DNS_PORT)]:
        assert dns.query.udp(dns.message.make_query(ZONE, "SOA"), address, 10, port).answer
    socket.create_connection(("127.0.0.1", 8081)).close()


@pytest.mark.parametrize("port", [PLAIN, DNS_PORT])
def test_relay_exits_when_a_listener_stops(stopped_relay, port):
    process = stopped_relay.start().process
    handle = os.pidfd_open(process.pid)
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        if os.path.realpath(path).count("socket:"):
            copy = ctypes.CDLL(None).syscall(PIDFD_GETFD, handle, int(path.name), 0)
            with socket.socket(fileno=copy) as sock:
                if sock.type == socket.SOCK_STREAM and sock.getsockname()[1:2] == (port,):
                    sock.shutdown(socket.SHUT_RDWR)
                    break
    os.close(handle)
    process.ends(1, "unexpectedly stopped listening for", f"port {port}.", seconds=30)


def over_udp(wire):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(10)
        sock.sendto(wire, (network.RELAY, DNS_PORT))
        return sock.recv(4096)


@pytest.mark.on_old_libraries
@pytest.mark.parametrize(("age", "is_accepted"), [(200, True), (400, False), (-400, False)])
def test_tsig_fudge_is_limited_and_the_badtime_reply_is_signed(
    lab, relay, monkeypatch, age, is_accepted
):
    update = relay.update("web1")
    update.add(f"{NAME}.", 60, "TXT", VALUE)
    update.use_tsig(update.keyring, fudge=65535)
    then = int(time.time()) - age
    with monkeypatch.context() as clock:
        clock.setattr("time.time", lambda: then)
        wire = update.to_wire()
    reply = over_udp(wire)
    assert bool(lab.account.txt()) == is_accepted
    if not is_accepted:
        start, _, tsig = _find_signature(reply)
        assert (tsig.error, tsig.time_signed) == (dns.rcode.BADTIME, then)
        assert abs(int.from_bytes(tsig.other, "big") - time.time()) < 60
        unsigned = reply[:10] + bytes(2) + reply[12:start]
        assert dns.tsig.sign(unsigned, update.keyring, tsig, then, update.mac)[0].mac == tsig.mac


@pytest.mark.on_old_libraries
@pytest.mark.parametrize("opcode", [1, 3, 4, 9, 15])
def test_unsupported_dns_opcode_gets_notimp(relay, opcode):
    wire = bytearray(dns.message.make_query(ZONE, "SOA").to_wire())
    wire[2] = opcode << 3
    reply = over_udp(wire)
    assert (reply[2] >> 3 & 15, reply[3] & 15) == (opcode, dns.rcode.NOTIMP)


@pytest.mark.slow
def test_unauthenticated_flood_is_summarized_and_a_hosts_refusal_is_logged(relay):
    for _ in range(1000):
        over_udp(dns.message.make_query("example.net", "A").to_wire())
    assert not relay.change("httpreq", "web1", True, SHOP, VALUE)
    relay.process.await_output("more requests without a valid secret")
    assert f"for the name {SHOP}" in relay.process.output
    assert len(relay.process.output.splitlines()) < 30


def test_relay_started_with_emptied_hosts_file_keeps_records_and_state(lab, relay):
    assert present(relay).ok
    relay.stop()
    relay.hosts.write_text("")
    await_health(relay.start(), 503, "is empty")
    time.sleep(1.5)
    assert lab.account.txt() == [STORED]
    assert "challenged_at" in (relay.host.directory / "hosts.ini.state").read_text()


def test_revoke_removes_the_last_host_from_a_file_without_comments(lab, relay):
    assert present(relay).ok
    relay.hosts.write_text("[" + relay.hosts.read_text().partition("[")[2])
    relay.command("revoke", "web1").ends(0)
    wait_until(lambda: not lab.account.txt(), "the record to be removed")
    assert relay.health() == (200, "")


def test_unreadable_zone_does_not_block_cleanup_in_other_zones(lab, stopped_relay):
    lab.account.add_zone("other.example.com")
    lab.delegate("other.example.com")
    lab.publish()
    stopped_relay.grant("web2", "other.example.com", ZONE)
    relay = stopped_relay.start()
    for name in (NAME, "_acme-challenge.other.example.com"):
        assert relay.change("httpreq", "web2", True, name, VALUE)
    lab.api.fail("GET", 500, path=f"/{lab.account.zones[ZONE].id}/records")
    relay.command("revoke", "web2").ends(0)
    wait_until(lambda: lab.account.txt() == [STORED], "the other zone's record to be removed", 10)


@pytest.mark.parametrize("any_address", ["0.0.0.0", "[::]"])
def test_udp_reply_comes_from_the_address_that_was_queried(stopped_relay, any_address):
    stopped_relay.grant("web1", ZONE)
    stopped_relay.start(flags=[f"--dns={any_address}:5301"])
    query = dns.message.make_query(ZONE, "SOA")
    assert dns.query.udp(query, network.SPARE, 10, 5301, source="127.0.0.1").answer
