"""Add and remove N challenge records, and print the elapsed time and CPU time in seconds."""

import sys
import time

from certbot_dns_freens.freens import Challenge, Solver, load_settings

started, cpu = time.monotonic(), time.process_time()
count, zone = int(sys.argv[1]), sys.argv[2]
challenges = [Challenge(f"_acme-challenge.n{n}.{zone}", f"{n:043}") for n in range(count)]
with Solver(load_settings()) as solver:
    assert None not in solver.present(challenges).values()
    solver.cleanup(challenges)
print(time.monotonic() - started, time.process_time() - cpu)
