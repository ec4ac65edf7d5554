"""Wait until it is safe to ask the CA to validate the challenges.

Two things must happen first. The authoritative name servers must publish the TXT records, and any
older answer in the CA's DNS cache must expire.

Suppose that two machines both request a certificate for app.example.com. The CA validates the first
machine's challenge, and caches the TXT records of _acme-challenge.app.example.com. If the second
machine asked for validation now, the CA would use the cached answer and reject the challenge. So if
the second machine finds another TXT value in the zone, it waits for the TTL to expire.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress

from dns.name import Name

from .api import Account
from .diagnosis.delegation import propagation_timeout_error
from .diagnosis.wildcards import explain_wildcard_failure
from .dns_client import DnsClient
from .dns_facts import names_of
from .errors import FreensError, counted
from .names import is_digest, show
from .placement import Placement, Values
from .polling import Lagging, Poll, SecondsByServer, Target
from .records import PROBE_PREFIX, WILDCARD_TTL, Entry
from .settings import Settings

# How long to wait if no name server can be queried. FreeNS is reported to publish records within a
# minute.
FIXED_WAIT_SECONDS = 60
RELIST_SECONDS = 3


class Propagation:
    """Waits for a set of challenge TXT values to appear at the names that the CA will query."""

    def __init__(self, account: Account, dns: DnsClient, values: Values) -> None:
        self._account = account
        self._dns = dns
        self._started = time.monotonic()
        self._targets: dict[Placement, Target] = {}
        self._entries: set[Entry] = set()
        for each in _newest_last(values):
            wanted = set(values[each])
            self._targets[each] = Target(
                each.zone.name, each.name, "TXT", each.servers, each.zone_delegation, wanted
            )
            self._entries.update(map(each.entry, wanted))

    def wait(
        self, own_values: Collection[str] | None = None, own_counts: Counter[Name] | None = None
    ) -> SecondsByServer:
        """Wait until the CA can see the challenges' TXT values.

        There are two steps:

        1. Wait until the name servers publish the values.
        2. If another certificate order uses the same DNS name, the CA might have cached that
           order's values. Wait until that cache has expired.

        The optional arguments are for a caller that also waits for the values of other ACME
        clients:

        - `own_values`: the values that certainly belong to the caller. See `wait_for_servers`.
        - `own_counts`: the number of challenges that the caller has at each name. If a name has
          more values than that, another order is using the name.
        """
        seconds = self.wait_for_servers(self._account.settings.propagation_timeout, own_values)
        if own_counts is None:
            own_counts = Counter(
                each.name for each in self._entries if is_real_challenge_value(each.content)
            )
        self._wait_for_ca_cache(own_counts)
        return seconds

    def wait_for_servers(
        self, timeout: int, own_values: Collection[str] | None = None
    ) -> SecondsByServer:
        """Poll until every name server returns the expected TXT values.

        Raise an error if that takes longer than `timeout` seconds.

        Some callers wait for all the TXT values at a name, including those of other ACME clients.
        Such a caller lists its own values in `own_values`. If another client deletes its value from
        FreeNS, this method then stops waiting for that value.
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
                self._drop_deleted_values(own_values)

        try:
            return Poll(self._dns, targets, progress).run(timeout, FIXED_WAIT_SECONDS, on_report)
        except Lagging as lagging:
            raise self._timeout_error(lagging, timeout) from None

    def _wait_for_ca_cache(self, own_counts: Counter[Name]) -> None:
        """Sleep until the CA's cached DNS answers have expired.

        This is needed if another certificate order has used the same DNS name, because the CA might
        have cached that order's TXT records.

        `own_counts` gives the number of challenges that the current order has at each name. If a
        name has more dns-01 values than that, the extra values belong to another order.

        If the user has set `min_wait`, the total wait is at least that many seconds.
        """
        settings = self._account.settings
        wanted = {each: target.wanted for each, target in self._targets.items()}
        seen = {each: target.seen for each, target in self._targets.items()}
        if shared := names_shared_with_other_orders(wanted, seen, own_counts):
            fallback_names = {each.fallback_name for each in self._targets}
            ttl = WILDCARD_TTL if fallback_names.issuperset(shared) else settings.ttl
            waited = time.monotonic() - self._started
            self._wait_until(
                waited + ca_cache_seconds(ttl, settings.propagation_timeout - waited),
                f"The DNS name {show(shared[0])} had a TXT value from another certificate "
                "request, and the CA may still see that value instead of the new one. Waiting {} "
                "more for the CA's DNS cache to expire",
            )
        elif names := [each.record_name for each in self._targets if each.has_shared_answer]:
            # An order for another host under the same wildcard CNAME may have just finished and
            # removed its records. That cannot be detected, so always wait.
            self._wait_until(
                ca_cache_seconds(WILDCARD_TTL, settings.propagation_timeout),
                "Waiting {} more, because the CA may have cached the old TXT records of "
                f"{show(names[0])}",
            )
        min_wait = settings.min_wait
        self._wait_until(
            min_wait, f"Waiting {{}} more for DNS propagation (the minimum wait is {min_wait} s)"
        )

    def _wait_until(self, seconds: float, message: str) -> None:
        """Sleep until `seconds` have passed since this object was created.

        Before sleeping, report `message`, with `{}` replaced by the remaining time. Do nothing if
        no time remains.
        """
        pause = self._started + seconds - time.monotonic()
        if pause > 0:
            self._account.progress(message.replace("{}", f"{pause:.0f} s"))
            self._account.deadline.sleep(pause)

    def _drop_deleted_values(self, own_values: Collection[str]) -> None:
        """Stop waiting for TXT values that another ACME client has deleted from FreeNS.

        Some callers wait for every TXT value at a name, including the values of other ACME clients.
        Once such a value is deleted, the name servers might never return it.

        `own_values` lists this client's own values, which are always waited for.
        """
        # Try once with a short timeout, because the wait must not depend on the API. The next
        # progress report tries again.
        deadline = self._account.deadline.child(RELIST_SECONDS)
        account = Account(self._account.http, deadline, retry_seconds=0)
        with suppress(FreensError):
            for placement, target in self._targets.items():
                listed = placement.values(account.zone_records(placement.zone))
                target.wanted = target.wanted & listed.union(own_values)

    def _timeout_error(self, lagging: Lagging, timeout: int) -> FreensError:
        target = lagging.target
        placement = next(each for each in self._targets if self._targets[each] is target)
        what = f"the TXT record at {show(placement.name)} is still missing"
        remedy = timeout_remedy(self._account.settings)
        error = propagation_timeout_error(
            what, timeout, lagging.servers, placement.zone, placement.zone_delegation, remedy
        )
        if error.diagnosis.records:  # The delegation is wrong, and these NS records fix it.
            return error
        if placement.is_at_wildcard and placement.conflict and not target.wanted <= target.seen:
            wildcard = show(placement.record_name)
            lead = (
                f"{error.diagnosis.remedy} Another possible cause is that FreeNS does not serve "
                f"TXT records at {wildcard}. "
            )
            return error.of(
                explain_wildcard_failure(placement.conflict, error.diagnosis.problem, lead)
            )
        return error


def timeout_remedy(settings: Settings) -> str:
    """Return the advice for records that did not appear within the propagation timeout."""
    option = settings.option("propagation_timeout")
    return f"Try again later, or raise the propagation timeout with {option}."


def ca_cache_seconds(ttl: int, limit: float) -> float:
    """Return how many seconds to wait until a DNS answer in the CA's cache has expired.

    `ttl` is the TTL of the answer. `limit` is the longest wait that the caller accepts.
    """
    return min(ttl + 1, limit)


def _newest_last(values: Values) -> list[Placement]:
    """Return the locations of the TXT records, with the newly created records last."""
    # Polling checks the last record of each zone most often. Only a new record can show that a name
    # server is up to date.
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
    """Return the DNS names at which another certificate order also has a TXT value.

    Suppose that the current order has one challenge at _acme-challenge.example.com, but that name
    has two dns-01 values. The second value must come from another order.

    The function looks for such extra values in the FreeNS zone, and in the DNS answers in `seen`.

    - `wanted`: the values that the plugin has been waiting for at each name.
    - `seen`: the values that the name servers have returned for each name.
    - `own_counts`: the number of challenges that the current order has at each name.
    """
    all_wanted = set().union(*wanted.values())
    found: dict[Name, set[str]] = {}
    for placement in wanted:
        name = placement.record_name
        if name not in found:
            found[name] = placement.values(placement.zone_records)
        found[name] |= wanted[placement]
        # A value that was deleted from FreeNS also counts if a name server still returned it.
        # Records with a wildcard name are an exception: their deleted values were for other
        # challenge names, and the CA caches answers by the name that it queried. If a relay allows
        # this client a whole subtree of names, the relay may have used a wildcard name without
        # telling the client, so the exception applies there too.
        if not (placement.is_at_wildcard or placement.zone.is_in_subtree(placement.name)):
            # Until the challenge name exists, a wildcard answers for it. So ignore values that
            # belong to other names in the zone.
            found[name] |= seen[placement] - placement.zone_records.texts - all_wanted
    return [
        name for name in found if sum(map(is_real_challenge_value, found[name])) > own_counts[name]
    ]


def is_real_challenge_value(value: str) -> bool:
    """Return True if `value` is a real dns-01 value, not a test value from `freens-acme check`."""
    return is_digest(value) and not value.startswith(PROBE_PREFIX)
