"""How the time of `check` and `status` grows with its input."""

import time

from ..lab.account import NEVER
from ..lab.certbot_folder import add
from ..lab.host import Host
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
