"""The simulated network delays of the benchmark, and helpers that measure time and memory."""

import re
import statistics
import time

from ..lab import network

RUNS = 5
LAG = {"a": 4, "b": 8}
API_SECONDS, DNS_SECONDS = 0.05, 0.02
# The child process prints its own peak memory use. The value from getrusage would include the
# memory of the parent that it was forked from.
WITH_PEAK_MEMORY = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read()))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def set_up_workload(lab, denied=()):
    lab.reset()
    lab.account.lag.update(LAG)
    lab.api.latency = API_SECONDS
    authorities = [network.ROOT, network.TLD, network.REGISTRAR, network.SERVER_A, network.SERVER_B]
    for address in [network.RESOLVER, *authorities]:

        def delayed(query, address=address):
            time.sleep(DNS_SECONDS)
            if address == network.RESOLVER and query.question[0].name.to_text() in denied:
                return network.denial(query)
            return network.forward(query, address)

        lab.network.impersonate(address, delayed)


def timed(lab, start, denied=()):
    set_up_workload(lab, denied)
    started = time.monotonic()
    process = start()
    process.wait()  # With a timeout, `wait` would poll and make the measurement less exact.
    return time.monotonic() - started, process.ends(0)


def measured(host, *command, env=None):
    return host.command("python", "-c", WITH_PEAK_MEMORY, *command, env=env)


def megabytes(output):
    return int(re.search(r"VmHWM:\s+(\d+)", output)[1]) * 1024 / 1e6


class Figure:
    """Repeated measurements of one quantity, formatted as "median (minimum to maximum)"."""

    def __init__(self, samples):
        self.samples = list(samples)
        self.median = statistics.median(self.samples)

    def __format__(self, spec):
        return f"{self.median:{spec}} ({min(self.samples):{spec}} to {max(self.samples):{spec}})"


def figures(measure):
    """Call `measure` RUNS times, and return one Figure for each number in its result."""
    return [Figure(samples) for samples in zip(*(measure() for _ in range(RUNS)))]


def verdict(met):
    return "met" if met else "MISSED"
