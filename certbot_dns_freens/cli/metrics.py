"""Gauges in Prometheus's text format."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from ..freens.errors import printable

Sample = tuple[Mapping[str, str], float]


def gauge(name: str, meaning: str, samples: Iterable[Sample]) -> str:
    lines = [f"# HELP freens_{name} {meaning}", f"# TYPE freens_{name} gauge"]
    for labels, value in samples:
        lines.append(f"freens_{name}{_labels(labels)} {value:.0f}")
    return "\n".join(lines)


def _labels(labels: Mapping[str, str]) -> str:
    pairs = []
    for name, text in labels.items():
        # Printable text is escaped in a label just as it is in JSON.
        pairs.append(f"{name}={json.dumps(printable(text), ensure_ascii=False)}")
    return "{" + ",".join(pairs) + "}" if pairs else ""
