"""Limit the total time of a blocking call."""

from __future__ import annotations

import threading
from concurrent.futures import Future, wait
from typing import Callable, TypeVar

from ..freens.deadline import TICK_SECONDS, Deadline

T = TypeVar("T")


def call_with_time_limit(action: Callable[[], T], seconds: float, deadline: Deadline) -> T:
    """Return the result of `action`, or raise `TimeoutError` if it takes longer than `seconds`.

    `action` runs in a background thread. This function stops waiting for the thread after
    `seconds`, or when `deadline` is cancelled.

    A thread is needed because a socket timeout cannot limit the total time of a DNS lookup, or of a
    response that arrives one byte at a time.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:  # noqa: BLE001 (`outcome.result()` raises it again)
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    limit = Deadline(seconds)
    while not wait([outcome], TICK_SECONDS).done:
        deadline.check()
        if limit.seconds_left <= 0:
            raise TimeoutError
    return outcome.result()
