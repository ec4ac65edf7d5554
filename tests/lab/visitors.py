"""Check that host names keep resolving while a test runs."""

import threading
from contextlib import contextmanager

from certbot_dns_freens.freens.dns_facts import rdata

from . import network

ADDRESS = "192.0.2.7"
SERVERS = (network.SERVER_A, network.SERVER_B)


def addresses(server, name):
    return [item.address for item in rdata(network.ask(server, name, "A").answer, None, "A")]


@contextmanager
def visitor(*names):
    """Keep querying both name servers for `names`, and fail if any answer is not ADDRESS."""
    answers = []
    done = threading.Event()

    def visit():
        while True:
            answers.extend(addresses(server, name) for server in SERVERS for name in names)
            if done.wait(0.05):
                return

    thread = threading.Thread(target=visit)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    answers += [addresses(network.RESOLVER, name) for name in names]
    assert len(answers) > len(names)
    assert [answer for answer in answers if answer != [ADDRESS]] == []
