"""Times as text, always in UTC."""

from __future__ import annotations

import time


def timestamp(seconds: float) -> str:
    """Format a time for programs and files."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def minute(seconds: float) -> str:
    """Format a time for a sentence."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))
