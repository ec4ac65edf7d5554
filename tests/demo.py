"""`make demo`: issue and renew certificates with the real certbot and lego, in the test lab."""

import sys
import tempfile
import time
from pathlib import Path

from .lab import pki
from .lab.daemons import wait_until
from .lab.host import Host
from .lab.world import ZONE, Lab

FORCED = ["--force-renewal", "--no-random-sleep-on-renew"]


def follow(title, process):
    print(f"\n$ {title}", flush=True)
    shown, started = 0, time.monotonic()
    while True:
        finished = process.poll() is not None
        lines = process.output.split("\n")[:-1]
        for line in filter(None, lines[shown:]):
            print(f"  {line}", flush=True)
        shown = len(lines)
        if finished:
            print(f"  ({time.monotonic() - started:.1f} s)")
            assert "warning" not in process.ends(0)
            return
        time.sleep(0.1)


def main(directory):
    print("Starting an isolated test network with DNS servers, a test CA and a fake FreeNS API.")
    print("New DNS records take 1 s to reach a.freens.ru, and 3 s to reach b.freens.ru.")
    print("No network traffic leaves this machine.", flush=True)
    lab = Lab(directory)
    lab.trust_in(sys.executable)
    lab.account.lag.update(a=1, b=3)
    host = Host(directory)

    title = "certbot certonly -a dns-freens --dns-freens-credentials freens.ini"
    follow(f"{title} -d {ZONE} -d '*.{ZONE}'", host.issue([ZONE, f"*.{ZONE}"]))
    follow(
        f"EXEC_PATH=lego-freens lego --dns exec -d '*.www.{ZONE}' run", host.lego(f"*.www.{ZONE}")
    )

    print("\nNow renewing both certificates. This time the resolver answers NXDOMAIN for")
    print("top-level domains such as `com.`, as systemd-resolved does.")
    lab.time_passes()
    lab.network.deny(lambda name: name.count(".") == 1 and name != ".")
    follow("certbot renew --force-renewal", host.certbot("renew", *FORCED))
    follow("lego --dns exec ... renew", host.lego(f"*.www.{ZONE}", renew=True))

    print(f"\ncertbot's certificate: {', '.join(sorted(host.names()))}")
    print(f"lego's certificate:    {', '.join(pki.names_in(host.lego_certificate))}")
    print(f"Validations at the CA: {lab.ca.validations()}")
    created, left = len(lab.api.calls("POST")), len(lab.account.txt())
    print(f"TXT records: {created} created, {left} left behind. The zone now contains:")
    print("".join(f"  {line}\n" for line in lab.account.contents()), end="", flush=True)
    names = [f"_acme-challenge.{ZONE}", f"_acme-challenge.www.{ZONE}"]
    wait_until(
        lambda: not any(lab.served(s, name) for s in "ab" for name in names), "clean servers"
    )
    print("The challenge records are gone from both name servers.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
