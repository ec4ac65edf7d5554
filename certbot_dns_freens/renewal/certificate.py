"""A certificate's names and dates, and when it should be renewed."""

from __future__ import annotations

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dns.name import Name

from ..freens.errors import FreensError
from ..freens.names import parse_domain

DAY = 86400


@dataclass(frozen=True)
class Certificate:
    names: tuple[Name, ...]
    begins: float
    expires: float
    notice: float | None = None  # seconds before expiry, if the client is told when to renew

    @property
    def due(self) -> float:
        """With a third of its life left, or half of a short one, as certbot and lego reckon."""
        lifetime = self.expires - self.begins
        usual = lifetime / (3 if lifetime > 10.5 * DAY else 2)
        return self.expires - (usual if self.notice is None else self.notice)

    @property
    def overdue(self) -> float:
        """Late enough that a working schedule has had its tries, whatever the lifetime."""
        return self.expires - min(
            (self.expires - self.begins) / 4, (self.expires - self.due) * 0.75
        )


def read_certificate(path: Path) -> Certificate:
    try:
        if path.stat().st_size == 0:  # a pipe or a device too, which would never end
            raise ValueError
        # The standard library's only way to read a file; the single-file script has no other.
        fields: dict[str, Any] = vars(ssl)["_ssl"]._test_decode_cert(str(path))
        names = [parse_domain(name) for kind, name in fields["subjectAltName"] if kind == "DNS"]
        begins, expires = (ssl.cert_time_to_seconds(fields[f]) for f in ("notBefore", "notAfter"))
    except (ssl.SSLError, ValueError, KeyError, FreensError):
        raise FreensError(f"Cannot read {path}: it is not a PEM certificate with names.") from None
    except OSError as error:
        raise FreensError(f"Cannot read {path}: {error.strerror}.") from None
    return Certificate(tuple(names), begins, expires)
