"""`make bench`. The method is in docs/performance.md."""

import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ..lab import network
from ..lab.api import KEY
from ..lab.host import BIN, Host
from ..lab.world import ZONE, Lab

LAG = {"a": 4, "b": 8}
API_SECONDS, DNS_SECONDS = 0.05, 0.02
RUNS = 3
HERE = Path(__file__).parent
# The kernel's own figure for a child includes the parent that it was forked from.
WITH_PEAK_MEMORY = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read()))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def set_up_workload(lab):
    lab.reset()
    lab.account.lag.update(LAG)
    lab.api.latency = API_SECONDS
    authorities = [network.ROOT, network.TLD, network.REGISTRAR, network.SERVER_A, network.SERVER_B]
    for number, address in enumerate([network.RESOLVER, *authorities], start=1):

        def delayed(query, address=address):
            time.sleep(DNS_SECONDS)
            return network.forward(query, address)

        lab.network.respond(f"127.0.6.{number}", delayed)
        lab.network.redirect(f"ip daddr {address}", f"127.0.6.{number}")


def timed(lab, start):
    set_up_workload(lab)
    started = time.monotonic()
    process = start()
    process.wait()  # with no timeout, which would poll
    return time.monotonic() - started, process.ends(0)


def measured(host, *command):
    return host.command("python", "-c", WITH_PEAK_MEMORY, *command)


def megabytes(output):
    return int(re.search(r"VmHWM:\s+(\d+)", output)[1]) * 1024 / 1e6


def verdict(met):
    return "met" if met else "MISSED"


def bench_certbot(lab, host, title, domains, target):
    def seconds(start, runs=RUNS):
        def afresh():
            shutil.rmtree(host.directory / "etc", ignore_errors=True)
            return start()

        return statistics.median(timed(lab, afresh)[0] for _ in range(runs))

    empty_hook = ["-n", "--manual", "--preferred-challenges=dns", "--manual-auth-hook=/bin/true"]
    stock_way = ["-n", "-a", "stock", "--stock-propagation-seconds=60"]
    stock_env = {"PYTHONPATH": f"{HERE}:{host.directory}", "FREENS_API_KEY": KEY}
    lab.ca.restart(accept_everything=True)
    floor = seconds(lambda: host.certonly(domains, *empty_hook)) + LAG["b"]
    lab.ca.restart()
    stock = seconds(lambda: host.certonly(domains, *stock_way, env=stock_env), runs=1)
    ours = seconds(lambda: host.issue(domains))
    assert host.names() == set(domains)
    assert lab.account.txt() == []
    print(f"certbot, {title}: {ours:.2f} s; floor {floor:.2f} s; stock way {stock:.1f} s")
    print(
        f"  {ours / floor:.2f} x the floor, at most {target:.2f}: {verdict(ours <= target * floor)}"
    )
    calls, limit = len(lab.api.requests), 2 * len(domains) + 4
    connections = len({request.connection for request in lab.api.requests})
    print(
        f"  {calls} API calls, at most {limit}; {lab.api.most_at_once} at once, on {connections} "
        f"connections: {verdict(calls <= limit and lab.api.most_at_once <= 4 >= connections)}"
    )


def bench_present(lab, host):
    command = [BIN / "lego-freens", "present", f"_acme-challenge.{ZONE}", "value"]
    runs = [timed(lab, lambda: measured(host, *command)) for _ in range(RUNS)]
    over = statistics.median(seconds for seconds, _ in runs) - LAG["b"]
    memory = max(megabytes(output) for _, output in runs)
    met = verdict(over <= 1 and memory < 40)
    print(
        f"lego-freens present: the lag + {over:.2f} s, {memory:.0f} MB; at most 1 s, 40 MB: {met}"
    )


def bench_library(lab, host):
    for count in (1, 250, 500, 1000):
        _, output = timed(lab, lambda n=count: measured(host, HERE / "library.py", n, ZONE))
        wall, cpu = map(float, output.split()[:2])
        memory = megabytes(output)
        print(f"library, {count:4} challenges: {wall:.1f} s, CPU {cpu:.2f} s, {memory:.1f} MB")


def main(directory):
    sys.stdout.reconfigure(line_buffering=True)
    lab, host = Lab(directory), Host(directory)
    lab.trust_in(sys.executable)
    metadata = directory / "stock-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: stock\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[certbot.plugins]\nstock = stock:Authenticator\n")
    bench_certbot(lab, host, "apex and wildcard", [ZONE, f"*.{ZONE}"], 1.08)
    bench_certbot(lab, host, "100 names", [f"n{number}.{ZONE}" for number in range(100)], 1.25)
    bench_present(lab, host)
    bench_library(lab, host)
    lab.reset()  # or lagging changes would be published into a folder that has gone


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
