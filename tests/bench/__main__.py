"""`make bench`. Arguments pick parts. The method is in docs/performance.md."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from ..lab.api import KEY, Fault
from ..lab.host import BIN, LEGO, Host
from ..lab.world import ZONE, Lab
from . import relay, status
from .workload import LAG, figures, measured, megabytes, timed, verdict

HERE = Path(__file__).parent


def certbot_seconds(lab, host, start):
    shutil.rmtree(host.directory / "etc", ignore_errors=True)
    return timed(lab, start)[0]


def bench_certbot(lab, host, title, domains, target):
    empty_hook = ["-n", "--manual", "--preferred-challenges=dns", "--manual-auth-hook=/bin/true"]

    def floor_and_ours():
        lab.ca.restart(accept_everything=True)
        floor = certbot_seconds(lab, host, lambda: host.certonly(domains, *empty_hook)) + LAG["b"]
        lab.ca.restart()
        return floor, certbot_seconds(lab, host, lambda: host.issue(domains))

    floor, ours = figures(floor_and_ours)
    assert host.names() == set(domains)
    assert lab.account.txt() == []
    over = ours.median - floor.median
    print(f"certbot, {title}: {ours:.2f} s; floor {floor:.2f} s")
    print(f"  {over:.2f} s over the floor, at most {target:.1f} s: {verdict(over <= target)}")
    calls, limit = len(lab.api.requests), 2 * len(domains) + 3
    connections = len({request.connection for request in lab.api.requests})
    is_met = calls <= limit and lab.api.most_at_once <= 4 and connections <= 4
    print(
        f"  {calls} API calls, at most {limit}; {lab.api.most_at_once} at once, on {connections} "
        f"connections: {verdict(is_met)}"
    )


def bench_stock(lab, host):
    flags = ["-n", "-a", "stock", "--stock-propagation-seconds=60"]
    env = {"PYTHONPATH": f"{HERE}:{host.directory}", "FREENS_API_KEY": KEY}

    def start():
        return host.certonly([ZONE, f"*.{ZONE}"], *flags, env=env)

    [seconds] = figures(lambda: [certbot_seconds(lab, host, start)])
    print(f"certbot, apex and wildcard, the stock way: {seconds:.1f} s")


def bench_present(lab, host):
    def once():
        command = [BIN / "lego-freens", "present", f"_acme-challenge.{ZONE}", "value"]
        seconds, output = timed(lab, lambda: measured(host, *command))
        return seconds - LAG["b"], megabytes(output)

    over, memory = figures(once)
    print(f"lego-freens present: the lag + {over:.2f} s, {memory:.0f} MB")
    print(f"  at most 1 s and 40 MB: {verdict(over.median <= 1 and memory.median < 40)}")


def bench_library(lab, host):
    def once(count):
        _, output = timed(lab, lambda: measured(host, HERE / "library.py", count, ZONE))
        wall, cpu = map(float, output.split()[:2])
        return wall, cpu, megabytes(output)

    _, small_cpu, _, wall, cpu, memory = figures(lambda: once(250) + once(1000))
    growth = cpu.median / small_cpu.median
    print(f"library, 1,000 challenges: {wall:.1f} s, CPU {cpu:.2f} s, {memory:.1f} MB")
    print(f"  {growth:.1f} x the CPU of 250, at most 4.4: {verdict(growth <= 4.4)}")
    print(f"  under 45 MB: {verdict(memory.median < 45)}")


def bench_lego_renew(lab, host):
    names = " ".join(f"n{number}.{ZONE}" for number in range(5))
    settings = f'EMAIL=a@example.com DOMAINS="{names}" LEGO={LEGO} '
    settings += f"LEGO_PATH={host.directory}/renewed"
    host.write_secret("lego.conf", settings)

    def once():
        lab.reset()
        shutil.rmtree(host.directory / "renewed", ignore_errors=True)
        started = time.monotonic()
        host.command("lego-renew", "lego.conf").ends(0)
        return [time.monotonic() - started]

    [took] = figures(once)
    print(f"lego-renew, five names, no lag: {took:.1f} s; under 30 s: {verdict(took.median < 30)}")


def bench_rate_limit(lab, host):
    pairs = [text for n in range(5) for text in (f"_acme-challenge.n{n}.{ZONE}", f"{n:043}")]

    def seconds(code):
        lab.reset()
        lab.api.calls_per_second, lab.api.over_the_limit = 0.5, Fault("*", code)
        started = time.monotonic()
        host.command("lego-freens", "present", *pairs).ends(0)
        return time.monotonic() - started

    for code, took in zip((429, 503), figures(lambda: (seconds(429), seconds(503)))):
        print(f"five names at one call in two seconds, refused with {code}: {took:.1f} s")
        print(f"  under 60 s: {verdict(took.median < 60)}")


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
        "two": lambda *on: bench_certbot(*on, "apex and wildcard", [ZONE, f"*.{ZONE}"], 0.8),
        "hundred": lambda *on: bench_certbot(*on, "100 names", hundred, 3),
        "stock": bench_stock,
        "present": bench_present,
        "library": bench_library,
        "lego-renew": bench_lego_renew,
        "rate-limit": bench_rate_limit,
        "status": status.bench,
        "wildcard": status.bench_wildcard,
        "config-files": status.bench_config_files,
        "relay-clients": relay.bench_clients,
        "relay-load": relay.bench_load,
        "relay-memory": relay.bench_endurance,
    }
    for part in chosen or parts:
        parts[part](lab, host)
    lab.reset()  # Otherwise, delayed changes would be written to the deleted directory.


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch), sys.argv[1:])
