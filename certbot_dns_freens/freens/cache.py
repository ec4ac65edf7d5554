"""What a client remembers: shared between threads, and soon forgotten."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Hashable
from typing import Any, Callable, TypeVar, cast

from .context import Context
from .errors import FreensError, GaveUp

LIFETIME_SECONDS = 45

T = TypeVar("T")


class _Fetch:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.done = threading.Event()
        self.has_value = False
        self.value: Any = None
        self.error: FreensError | None = None
        self.failed_at = -math.inf

    def serves(self, ctx: Context, newer_than: float) -> bool:
        if self.has_value:
            return self.started >= newer_than
        # A failure is not held against a phase that began later.
        return self.failed_at >= max(ctx.started, newer_than)


class Cache:
    """Everything expires together, so no fact outlives those that it was derived from."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._emptied_at = -math.inf
        self._fetches: dict[Hashable, _Fetch] = {}

    def get(
        self, ctx: Context, key: Hashable, fetch: Callable[[], T], newer_than: float = -math.inf
    ) -> T:
        """Threads that ask at once share one fetch. If its caller gives up, another takes over."""
        while True:
            with self._lock:
                shared = self._current().get(key)
                if shared is None or (shared.done.is_set() and not shared.serves(ctx, newer_than)):
                    own = self._fetches[key] = _Fetch()
                    break
            ctx.wait(shared.done)
            if shared.serves(ctx, newer_than):
                if shared.error:
                    raise shared.error.with_traceback(None)
                return cast(T, shared.value)
        try:
            own.value = fetch()
            own.has_value = True
        except FreensError as error:
            if not isinstance(error, GaveUp):
                own.error = error
                own.failed_at = time.monotonic()
            raise
        finally:
            own.done.set()
        return cast(T, own.value)

    def put(self, key: Hashable, value: object) -> None:
        stored = _Fetch()
        stored.value = value
        with self._lock:
            self._current()[key] = stored

    def peek(self, key: Hashable) -> Any:
        """What `put` stored, or None."""
        with self._lock:
            stored = self._current().get(key)
        return stored.value if stored else None

    def _current(self) -> dict[Hashable, _Fetch]:
        if time.monotonic() - self._emptied_at > LIFETIME_SECONDS:
            self._emptied_at = time.monotonic()
            self._fetches = {}
        return self._fetches
