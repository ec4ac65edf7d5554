"""Times as text, always in UTC."""

from __future__ import annotations

import time


def timestamp(seconds: float) -> str:
    """For programs and files."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def minute(seconds: float) -> str:
    """For sentences."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
