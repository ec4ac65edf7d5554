"""The relay's figures."""

import http.server
import json
import shutil
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..lab import network
from ..lab.account import NEVER
from ..lab.relay import PLAIN, Relay
from ..lab.world import ZONE
from .workload import API_SECONDS, megabytes, set_up_workload, verdict

NAME = f"_acme-challenge.{ZONE}"
PROTOCOLS = ["rest", "httpreq", "rfc2136"]


def start_stand_in(lab):
    """httpreq straight into the account, at the cost of one API call."""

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
    """So that it remembers nothing, as is usual when a renewal comes."""
    if relay.process:
        relay.process.terminate()
        relay.process.ends(0)
    relay.start()


def bench_lego(lab, host, relay):
    def seconds(address):
        # lego asks its resolver for the record too early, and the lab's CA shares that cache.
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

    start_stand_in(lab)
    pairs = [(seconds(network.SPARE), seconds(network.RELAY)) for _ in range(5)]
    direct, ours = map(statistics.median, zip(*pairs))
    print(f"lego httpreq: {ours:.1f} s through the relay, {direct:.1f} s to a stand-in")
    print(f"  {ours / direct:.2f} x, at most 1.1: {verdict(ours <= 1.1 * direct)}")
    print("  each pair:", ", ".join(f"{b:.1f}/{a:.1f}" for a, b in pairs))


def bench_slow_api(lab, relay):
    def seconds(*change):
        started = time.monotonic()
        assert relay.change(*change)
        return time.monotonic() - started

    set_up_workload(lab)
    lab.api.latency = 0.25
    restart(relay)
    slowest = max(seconds("rfc2136", "h0", adds, NAME, "x" * 43) for adds in (True, False))
    print(f"cert-manager's messages: at most {slowest:.2f} s; under 2 s: {verdict(slowest < 2)}")

    def issue(number):
        record = (f"_acme-challenge.n{number}.{ZONE}", f"{number:043}")
        return sum(seconds(PROTOCOLS[number % 3], f"h{number}", a, *record) for a in (True, False))

    with ThreadPoolExecutor(20) as pool:
        took = max(pool.map(issue, range(20)))
    at_once = lab.api.most_at_once
    print(f"20 hosts: {took:.1f} s, {at_once} calls at once: {verdict(took < 10 and at_once <= 4)}")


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
            lab.account.catch_up()  # or the stand-in's own history would slow it down
            peaks.append(megabytes(Path(f"/proc/{relay.process.pid}/status").read_text()))
    early, half, end = peaks[1], peaks[9], peaks[-1]
    print(
        f"relay memory: {early:.1f}, {half:.1f} and {end:.1f} MB at 1, 5 and 10 thousand requests"
    )
    print(
        f"  under 80 MB, and within 2 MB over the second half: {verdict(end < min(80, half + 2))}"
    )


def bench(lab, host):
    lab.reset()
    relay = Relay(lab, host)
    for number in range(20):
        relay.grant(f"h{number}", ZONE, f"n{number}.{ZONE}")
    bench_lego(lab, host, relay)
    bench_slow_api(lab, relay)
    bench_memory(lab, relay)
