"""Benchmarks of the relay's speed and memory use."""

import http.server
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from certbot_dns_freens.relay.permissions import new_secret

from ..lab import network
from ..lab.account import NEVER
from ..lab.relay import PLAIN, Relay
from ..lab.world import ZONE
from .workload import API_SECONDS, figures, megabytes, set_up_workload, verdict

NAME = f"_acme-challenge.{ZONE}"
HOSTS = 100
PROTOCOLS = ["rest", "httpreq", "rfc2136"]


def start_baseline_server(lab):
    """Start a minimal server for lego's httpreq provider, to compare the relay with.

    The server changes the fake account directly, and takes as long as one API call.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            value = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["value"]
            time.sleep(API_SECONDS)
            with lab.account.lock:
                zone = lab.account.zones[ZONE]
                if self.path == "/present":
                    lab.account.create(zone, name="_acme-challenge", type="TXT", content=value)
                else:
                    lab.account.delete(next(r for r in zone.records() if r.content == value))
            self.send_response_only(200)
            self.end_headers()

    server = http.server.ThreadingHTTPServer((network.SPARE, PLAIN), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def restart(relay):
    """Restart the relay to empty its caches, which are normally empty when a renewal starts."""
    if relay.process:
        relay.stop()
    relay.start()


def bench_lego(lab, host, relay):
    def seconds(address):
        # lego looks the record up before it exists. Keep that query away from the lab's resolver,
        # because the CA uses the same cache and would get the negative answer.
        set_up_workload(lab, denied=[f"{NAME}."])
        restart(relay)
        shutil.rmtree(host.directory / "lego", ignore_errors=True)
        env = {"HTTPREQ_ENDPOINT": f"http://{address}:{PLAIN}", "HTTPREQ_USERNAME": "h0"}
        env["HTTPREQ_PASSWORD"] = relay.secrets["h0"]
        started = time.monotonic()
        run = host.lego(ZONE, f"*.{ZONE}", provider="httpreq", env=env)
        run.wait()
        run.ends(0)
        return time.monotonic() - started

    start_baseline_server(lab)
    direct, ours = figures(lambda: (seconds(network.SPARE), seconds(network.RELAY)))
    ratio = ours.median / direct.median
    print(f"lego httpreq: {ours:.1f} s through the relay, {direct:.1f} s with a baseline server")
    print(f"  {ratio:.2f} x, at most 1.1: {verdict(ratio <= 1.1)}")


def seconds_for(relay, *change):
    started = time.monotonic()
    assert relay.change(*change)
    return time.monotonic() - started


def peak_megabytes(relay):
    return megabytes(Path(f"/proc/{relay.process.pid}/status").read_text())


def slow_api(lab, relay):
    set_up_workload(lab)
    lab.api.latency = 0.25
    restart(relay)


def bench_cert_manager(lab, relay):
    def once():
        slow_api(lab, relay)
        return [max(seconds_for(relay, "rfc2136", "h0", a, NAME, "x" * 43) for a in (True, False))]

    [slowest] = figures(once)
    print(f"slowest cert-manager update: {slowest:.2f} s; under 2 s: {verdict(slowest.median < 2)}")


def bench_hundred(lab, relay):
    def issue(number):
        record = (f"_acme-challenge.n{number}.{ZONE}", f"{number:043}")
        for adds in (True, False):
            assert relay.change(PROTOCOLS[number % 3], f"h{number}", adds, *record)

    def once():
        slow_api(lab, relay)
        started = time.monotonic()
        with ThreadPoolExecutor(HOSTS) as pool:
            list(pool.map(issue, range(HOSTS)))
        took = time.monotonic() - started
        return took, len(lab.api.requests), lab.api.most_at_once, peak_megabytes(relay)

    took, calls, at_once, memory = figures(once)
    print(f"{HOSTS} hosts: {took:.1f} s, {calls:.0f} calls, {at_once:.0f} at once, {memory:.0f} MB")
    is_met = took.median < 15 and max(at_once.samples) <= 4 and memory.median < 80
    print(f"  under 15 s, at most 4 at once, under 80 MB: {verdict(is_met)}")


def bench_large_file(lab, relay):
    usual = relay.hosts.read_text()
    lab.reset()
    restart(relay)

    def seconds_to_read(count):
        added = {f"big{number}": new_secret() for number in range(count - HOSTS)}
        relay.host.write_secret("draft", usual + sections(added)).rename(relay.hosts)
        started = time.monotonic()
        relay.secrets["last"] = added.popitem()[1]
        assert relay.rest("last", "GET", "/domains").ok
        return time.monotonic() - started

    small, large = figures(lambda: (seconds_to_read(1000), seconds_to_read(4000)))
    growth = large.median / small.median
    print(f"a changed hosts file is read in {small:.2f} s for 1,000 hosts, {large:.2f} s for 4,000")
    print(f"  under 0.5 s, and at most 4.4 x: {verdict(small.median < 0.5 and growth <= 4.4)}")
    relay.hosts.write_text(usual)


def bench_subtree(lab, relay):
    lab.reset()
    lab.account.add(
        ZONE, *(f"n{number}.p A 192.0.2.1" for number in range(1500)), "*.p A 192.0.2.1"
    )
    lab.publish()
    relay.grant("tree", f"**.p.{ZONE}")
    restart(relay)

    def seconds_to_list(name):
        started = time.monotonic()
        assert relay.rest(name, "GET", f"/domains/{lab.account.zones[ZONE].id}/records").ok
        return time.monotonic() - started

    one, tree = figures(lambda: (seconds_to_list("h0"), seconds_to_list("tree")))
    print(f"listing records: {one:.3f} s for one name, {tree:.3f} s for a subtree of 1,500 names")


def sections(secrets):
    return "".join(
        f"\n[{host}]\nsecret = {secret}\nnames =\n    n{host[1:]}.{ZONE}\n"
        for host, secret in secrets.items()
    )


def bench_memory(lab, relay):
    def issue(number):
        record = (f"_acme-challenge.n{number % 20}.{ZONE}", f"{number:043}")
        for adds in (True, False):
            assert relay.change(PROTOCOLS[number % 3], f"h{number % 20}", adds, *record)

    lab.reset()
    lab.account.lag.update(a=NEVER, b=NEVER)
    restart(relay)
    peaks = []
    with ThreadPoolExecutor(4) as pool:
        for first in range(0, 5000, 250):
            list(pool.map(issue, range(first, first + 250)))
            # Discard the history of deleted records, which would slow the fake API down.
            lab.account.catch_up()
            peaks.append(peak_megabytes(relay))
    early, half, end = peaks[1], peaks[9], peaks[-1]
    print(
        f"relay memory: {early:.1f}, {half:.1f} and {end:.1f} MB at 1, 5 and 10 thousand requests"
    )
    print(
        f"  under 80 MB, and within 2 MB over the second half: {verdict(end < min(80, half + 2))}"
    )


def set_up(lab, host):
    lab.reset()
    relay = Relay(lab, host)
    relay.secrets = {f"h{number}": new_secret() for number in range(HOSTS)}
    relay.hosts.write_text(sections(relay.secrets).replace("names =", f"names = {ZONE}"))
    return relay


def bench_clients(lab, host):
    relay = set_up(lab, host)
    bench_lego(lab, host, relay)
    bench_cert_manager(lab, relay)
    relay.stop()


def bench_load(lab, host):
    relay = set_up(lab, host)
    bench_hundred(lab, relay)
    bench_large_file(lab, relay)
    bench_subtree(lab, relay)
    relay.stop()


def bench_endurance(lab, host):
    relay = set_up(lab, host)
    bench_memory(lab, relay)
    relay.stop()
