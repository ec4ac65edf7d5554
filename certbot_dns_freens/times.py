"""Format Unix times as text, always in UTC."""

from __future__ import annotations

import time


def timestamp(seconds: float) -> str:
    """Format a Unix time in ISO 8601, such as 2030-01-31T12:00:00Z, for JSON and stored files."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def minute(seconds: float) -> str:
    """Format a Unix time for use in a message, such as 2030-01-31 12:00 UTC."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))
