"""`make bench`. Arguments pick parts. The method is in docs/performance.md."""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ..lab.api import KEY
from ..lab.host import BIN, LEGO, Host
from ..lab.world import ZONE, Lab
from . import relay
from .workload import LAG, measured, megabytes, timed, verdict

RUNS = 3
HERE = Path(__file__).parent


def bench_certbot(lab, host, title, domains, target):
    def seconds(start, runs=RUNS, denied=()):
        def afresh():
            shutil.rmtree(host.directory / "etc", ignore_errors=True)
            return start()

        return statistics.median(timed(lab, afresh, denied)[0] for _ in range(runs))

    empty_hook = ["-n", "--manual", "--preferred-challenges=dns", "--manual-auth-hook=/bin/true"]
    stock_way = ["-n", "-a", "stock", "--stock-propagation-seconds=60"]
    stock_env = {"PYTHONPATH": f"{HERE}:{host.directory}", "FREENS_API_KEY": KEY}
    lab.ca.restart(accept_everything=True)
    floor = seconds(lambda: host.certonly(domains, *empty_hook)) + LAG["b"]
    lab.ca.restart()
    stock = seconds(lambda: host.certonly(domains, *stock_way, env=stock_env), runs=1)
    if len(domains) == 2:
        denied = seconds(lambda: host.issue(domains), denied=["com."])
        print(f"certbot, {title}, behind a resolver that denies com. NS: {denied:.2f} s")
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
    print(f"  at most 40 MB: {verdict(memory <= 40)}")


def bench_lego_renew(lab, host):
    lab.reset()
    names = " ".join(f"n{number}.{ZONE}" for number in range(5))
    settings = f'EMAIL=a@example.com DOMAINS="{names}" LEGO={LEGO} LEGO_PATH=renewed'
    host.write_secret("lego.conf", settings)
    started = time.monotonic()
    host.command("lego-renew", "lego.conf").ends(0)
    took = time.monotonic() - started
    print(f"lego-renew, five names, no lag: {took:.1f} s; under 60 s: {verdict(took < 60)}")


def main(directory, chosen):
    sys.stdout.reconfigure(line_buffering=True)
    lab, host = Lab(directory), Host(directory)
    lab.trust_in(sys.executable)
    metadata = directory / "stock-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: stock\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[certbot.plugins]\nstock = stock:Authenticator\n")
    hundred = [f"n{number}.{ZONE}" for number in range(100)]
    parts = {
        "two": lambda *on: bench_certbot(*on, "apex and wildcard", [ZONE, f"*.{ZONE}"], 1.08),
        "hundred": lambda *on: bench_certbot(*on, "100 names", hundred, 1.25),
        "present": bench_present,
        "library": bench_library,
        "lego-renew": bench_lego_renew,
        "relay": relay.bench,
    }
    for part in chosen or parts:
        parts[part](lab, host)
    lab.reset()  # or lagging changes would be published into a folder that has gone


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch), sys.argv[1:])
