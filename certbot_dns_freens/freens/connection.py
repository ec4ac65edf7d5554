"""Context managers that open and close the FreeNS API client and the DNS client."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from .api import Account, Progress
from .deadline import Deadline
from .dns_client import DnsClient
from .http import HttpClient
from .settings import Settings


@contextmanager
def open_account(settings: Settings, progress: Progress = lambda line: None) -> Iterator[Account]:
    """Yield an Account with its own HTTP connections, and close the connections afterwards."""
    with closing(HttpClient(settings)) as http:
        yield Account(http, Deadline(), progress)


@contextmanager
def open_dns(account: Account) -> Iterator[DnsClient]:
    """Yield a DNS client that uses the account's settings and deadline. Close it afterwards."""
    with closing(DnsClient(account.settings, account.deadline)) as dns:
        yield dns
