"""Opening the account and the DNS for one call or one command."""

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
    """Yield the account, on connections of its own."""
    with closing(HttpClient(settings)) as http:
        yield Account(http, Deadline(), progress)


@contextmanager
def open_dns(account: Account) -> Iterator[DnsClient]:
    """Yield a DNS client that has the account's settings, and stops when it does."""
    with closing(DnsClient(account.settings, account.deadline)) as dns:
        yield dns
