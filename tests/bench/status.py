"""How the time of `check`, `status` and `lego-renew` grows with its input."""

import os
import time

from ..lab.account import NEVER
from ..lab.certbot_directory import add
from ..lab.host import Host
from ..lab.lego_renew import configure, store
from ..lab.nginx import start_nginx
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

    users = {}
    for count in (125, 500):
        (host.directory / str(count)).mkdir()
        users[count] = Host(host.directory / str(count))
        for number in range(count):
            add(users[count], f"n{number}", [f"n{number}.{ZONE}"])

    def status(count):
        lab.reset()
        return seconds(lambda: users[count].command("freens-acme", "status", "--certbot-dir=etc"))

    report("status, by certificates", list(users), status)
    calls = len(lab.api.requests)
    print(f"  {calls} API calls for 500, at most 2: {verdict(calls <= 2)}")


def bench_wildcard(lab, host):
    """Time `status` for one wildcard certificate that nginx serves for every host of the zone."""
    (host.directory / "wildcard").mkdir()
    user = Host(host.directory / "wildcard")
    add(user)
    live = user.directory / "etc/live/site"
    start_nginx(user, ("127.0.0.1:443", "_", live / "fullchain.pem", live / "privkey.pem"))

    def status(count):
        lab.reset()
        # The zone already has the host www.
        lab.account.add(ZONE, *(f"h{number} A 192.0.2.1" for number in range(count - 1)))
        return seconds(lambda: user.command("freens-acme", "status", "--certbot-dir=etc"))

    report("status, by hosts under one wildcard", (250, 1000), status)
    user.stop()


def cpu_seconds(start):
    """Return the CPU time of a program and of all its child processes."""
    before = os.times()
    seconds(start)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def bench_config_files(lab, host):
    users = {}
    for count in (50, 500):
        (host.directory / f"lego-{count}").mkdir()
        user = users[count] = Host(host.directory / f"lego-{count}")
        for name in (f"n{number}.{ZONE}" for number in range(count)):
            configure(user, name).rename(user.directory / f"lego-{name}.conf")
            store(user, name, [name])

    def per_file(count, command, flag=""):
        user = users[count]
        files = [f"{flag}{path}" for path in user.directory.glob("lego-*.conf")]
        return 1000 * cpu_seconds(lambda: user.command(*command, *files)) / count

    for title, *how in [
        ("lego-renew", ["lego-renew"]),
        ("status", ["freens-acme", "status", "-q"], "--lego-conf="),
    ]:
        lab.reset()
        for count in users:  # the first run writes the records
            per_file(count, *how)
        few, many = figures(lambda how=how: [per_file(count, *how) for count in users])
        growth = many.median / few.median
        print(f"{title}, CPU for each config file: {few:.1f} ms of 50; {many:.1f} ms of 500")
        print(f"  {growth:.2f} x, under 1.5: {verdict(growth < 1.5)}")
