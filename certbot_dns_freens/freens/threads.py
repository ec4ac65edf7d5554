"""Background calls that can be abandoned."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Callable, TypeVar

T = TypeVar("T")


def spawn(function: Callable[..., T], *arguments: object) -> Future[T]:
    """Start a call on a daemon thread.

    A thread pool would not do: Python joins its workers at exit, so one stuck socket would
    hold up a process that has been told to stop.
    """
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:  # noqa: BLE001 (raised again by future.result)
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
