"""Waiting until the CA may be asked: for the name servers first, and then for the CA's cache."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress

from dns.name import Name

from .api import Account
from .diagnosis.delegation import still_missing
from .diagnosis.wildcards import wildcard_failed
from .dns_client import DnsClient
from .dns_facts import names_of
from .errors import FreensError, counted
from .names import is_digest, show
from .placement import Placement, Values
from .polling import Lagging, Poll, SecondsByServer, Target
from .records import PROBE_PREFIX, WILDCARD_TTL, Entry
from .settings import Settings

FIXED_WAIT_SECONDS = 60  # if no server can be asked. FreeNS is reported to publish within a minute
RELIST_SECONDS = 3


class Propagation:
    """One wait for the values of some placements, polled at the names that the CA will ask for."""

    def __init__(self, account: Account, dns: DnsClient, values: Values) -> None:
        self._account = account
        self._dns = dns
        self._started = time.monotonic()
        self._targets: dict[Placement, Target] = {}
        self._entries: set[Entry] = set()
        for each in _newest_last(values):
            wanted = set(values[each])
            self._targets[each] = Target(
                each.zone.name, each.name, "TXT", each.servers, each.route, wanted
            )
            self._entries.update(map(each.entry, wanted))

    def wait(
        self, own_values: Collection[str] | None = None, own_counts: Counter[Name] | None = None
    ) -> SecondsByServer:
        """Wait for the servers, and then for the CA. By default, all values are this order's."""
        seconds = self.wait_for_servers(self._account.settings.propagation_timeout, own_values)
        if own_counts is None:
            own_counts = Counter(each.name for each in self._entries if is_for_a_ca(each.content))
        self._wait_for_ca_cache(own_counts)
        return seconds

    def wait_for_servers(
        self, timeout: int, own_values: Collection[str] | None = None
    ) -> SecondsByServer:
        """Poll until every server shows every value.

        If `own_values` is given, any other value may be withdrawn by its owner meanwhile.
        """
        targets = list(self._targets.values())
        if not (targets and timeout):
            return {}
        records = counted(len(self._entries), "record")
        servers = names_of(server for target in targets for server in target.servers)
        progress = self._account.progress
        progress(f"Waiting up to {timeout} s for {records} on {servers}")

        def on_report() -> None:
            if own_values is not None:
                self._drop_withdrawn(own_values)

        try:
            return Poll(self._dns, targets, progress).run(timeout, FIXED_WAIT_SECONDS, on_report)
        except Lagging as lagging:
            raise self._explain(lagging, timeout) from None

    def _wait_for_ca_cache(self, own_counts: Counter[Name]) -> None:
        """Wait until the CA has dropped any value of another order, and then for `min_wait`.

        `own_counts` says how many values this order has at each record name.
        """
        settings = self._account.settings
        wanted = {each: target.wanted for each, target in self._targets.items()}
        seen = {each: target.seen for each, target in self._targets.items()}
        if shared := names_shared_with_other_orders(wanted, seen, own_counts):
            detours = {each.detour for each in self._targets}
            ttl = WILDCARD_TTL if detours.issuperset(shared) else settings.ttl
            waited = time.monotonic() - self._started
            self._wait_until(
                waited + ca_cache_seconds(ttl, settings.propagation_timeout - waited),
                f"A TXT value from another certificate request was found at {show(shared[0])}, "
                "and the CA may have cached it. Waiting {} more for the CA's DNS cache to expire",
            )
        elif any(each.has_shared_answer for each in self._targets):
            # Another certificate's order may have ended just now, and left no trace in the zone.
            self._wait_until(
                ca_cache_seconds(WILDCARD_TTL, settings.propagation_timeout),
                "Waiting {} more, because the CA may have cached older TXT records "
                "at the target of the wildcard CNAME record",
            )
        least = settings.min_wait
        self._wait_until(least, f"Waiting {{}} more, to reach the minimum wait of {least} s")

    def _wait_until(self, seconds: float, message: str) -> None:
        """Sleep until the whole wait has lasted for so many seconds. `{}` stands for the pause."""
        pause = self._started + seconds - time.monotonic()
        if pause > 0:
            self._account.progress(message.replace("{}", f"{pause:.0f} s"))
            self._account.deadline.sleep(pause)

    def _drop_withdrawn(self, own_values: Collection[str]) -> None:
        # One short try: the next report will do, and the wait must not depend on the API.
        deadline = self._account.deadline.child(RELIST_SECONDS)
        account = Account(self._account.http, deadline, retry_seconds=0)
        with suppress(FreensError):
            for placement, target in self._targets.items():
                listed = placement.values(account.listing(placement.zone))
                target.wanted = target.wanted & listed.union(own_values)

    def _explain(self, lagging: Lagging, timeout: int) -> FreensError:
        target = lagging.target
        placement = next(each for each in self._targets if self._targets[each] is target)
        what = f"the TXT record at {show(placement.name)} is still missing"
        error = still_missing(what, timeout, lagging.servers, placement.zone, placement.route)
        if not error.diagnosis.records:  # A longer wait would not fix a wrong delegation.
            error = FreensError(error.diagnosis.problem, timeout_remedy(self._account.settings))
        if placement.is_at_wildcard and placement.hiding and not target.wanted <= target.seen:
            wildcard = show(placement.record_name)
            lead = (
                f"{error.diagnosis.remedy} Another possible cause is that FreeNS does not serve "
                f"TXT records at {wildcard}. "
            )
            return error.of(wildcard_failed(placement.hiding, error.diagnosis.problem, lead))
        return error


def timeout_remedy(settings: Settings) -> str:
    """Return the advice for records that did not appear within the propagation timeout."""
    option = settings.option("propagation_timeout")
    return f"Try again later, or raise the propagation timeout with {option}."


def ca_cache_seconds(ttl: int, limit: float) -> float:
    """Return how long to wait, up to `limit`, after the CA may have read another value at a name.

    It keeps that answer for its TTL, and would fail our challenge by it.
    """
    return min(ttl + 1, limit)


def _newest_last(values: Values) -> list[Placement]:
    """Put last those with new records, since the last of each zone is watched most closely."""
    listed_before = []
    just_created = []
    for placement, own in values.items():
        if placement.missing(own):
            just_created.append(placement)
        else:
            listed_before.append(placement)
    return listed_before + just_created


def names_shared_with_other_orders(
    wanted: Mapping[Placement, set[str]],
    seen: Mapping[Placement, set[str]],
    own_counts: Counter[Name],
) -> list[Name]:
    """Return the record names that have held more dns-01 values than this order has there.

    A value counts if it is listed, or if a server still showed it. At a wildcard only listed ones
    count: a deleted one was for another name, and the CA caches by the name that it asks for.
    """
    all_wanted = set().union(*wanted.values())
    found: dict[Name, set[str]] = {}
    for placement in wanted:
        name = placement.record_name
        if name not in found:
            found[name] = placement.values(placement.listing)
        found[name] |= wanted[placement]
        # In a subtree, a relay may have used a wildcard without saying so.
        if not (placement.is_at_wildcard or placement.zone.is_in_subtree(placement.name)):
            # Until a name exists, a wildcard answers for it with values that are listed elsewhere.
            found[name] |= seen[placement] - placement.listing.texts - all_wanted
    return [name for name in found if sum(map(is_for_a_ca, found[name])) > own_counts[name]]


def is_for_a_ca(value: str) -> bool:
    """Tell whether a CA may read a value: it is a dns-01 digest, and not the probe of `check`."""
    return is_digest(value) and not value.startswith(PROBE_PREFIX)
