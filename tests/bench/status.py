"""How the time of `check`, `status` and `lego-renew` grows with its input."""

import os
import time

from ..lab.account import NEVER
from ..lab.certbot_directory import add
from ..lab.host import Host
from ..lab.lego_renew import configure, store
from ..lab.world import ZONE
from .workload import figures, verdict


def seconds(start):
    started = time.monotonic()
    run = start()
    run.wait()
    run.ends(0)
    return time.monotonic() - started


def report(title, sizes, once):
    small, large = figures(lambda: [once(size) for size in sizes])
    growth = large.median / small.median
    print(f"{title}: {small:.2f} s for {sizes[0]:,}; {large:.2f} s for {sizes[1]:,}")
    print(f"  {growth:.1f} x the time for 4 x the input, at most 4.4: {verdict(growth <= 4.4)}")


def bench(lab, host):
    def check(count):
        lab.reset()
        lab.account.lag.update(a=NEVER, b=NEVER)
        lab.account.add(ZONE, *(f"_acme-challenge.old{n} TXT {n:043}" for n in range(count)))
        names = [f"n{number}.{ZONE}" for number in range(count)]
        return seconds(lambda: host.command("freens-acme", "check", "--no-probe", *names))

    report("check, with as many leftovers as names", (1000, 4000), check)

    owners = {}
    for count in (125, 500):
        (host.directory / str(count)).mkdir()
        owners[count] = Host(host.directory / str(count))
        for number in range(count):
            add(owners[count], f"n{number}", [f"n{number}.{ZONE}"])

    def status(count):
        lab.reset()
        return seconds(lambda: owners[count].command("freens-acme", "status", "--certbot-dir=etc"))

    report("status, by certificates", list(owners), status)
    calls = len(lab.api.requests)
    print(f"  {calls} API calls for 500, at most 2: {verdict(calls <= 2)}")


def cpu_seconds(start):
    """The CPU time of a program, with that of all that it starts."""
    before = os.times()
    seconds(start)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def bench_settings_files(lab, host):
    owners = {}
    for count in (50, 500):
        (host.directory / f"lego-{count}").mkdir()
        owner = owners[count] = Host(host.directory / f"lego-{count}")
        for name in (f"n{number}.{ZONE}" for number in range(count)):
            configure(owner, name).rename(owner.directory / f"lego-{name}.conf")
            store(owner, name, [name])

    def per_file(count, command, flag=""):
        owner = owners[count]
        files = [f"{flag}{path}" for path in owner.directory.glob("lego-*.conf")]
        return 1000 * cpu_seconds(lambda: owner.command(*command, *files)) / count

    for title, *how in [
        ("lego-renew", ["lego-renew"]),
        ("status", ["freens-acme", "status", "-q"], "--lego-conf="),
    ]:
        lab.reset()
        for count in owners:  # the first run writes the records
            per_file(count, *how)
        few, many = figures(lambda how=how: [per_file(count, *how) for count in owners])
        growth = many.median / few.median
        print(f"{title}, CPU for each settings file: {few:.1f} ms of 50; {many:.1f} ms of 500")
        print(f"  {growth:.2f} x, under 1.5: {verdict(growth < 1.5)}")
