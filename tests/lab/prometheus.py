"""Evaluate the Prometheus alert rules in packaging/alerts.yml with promtool."""

import json
import re
import subprocess
from datetime import datetime
from pathlib import Path


def firing(metrics, directory, date=None):
    """Return the names of the alerts that fire after `metrics` stay unchanged for three hours.

    If `date` is given (YYYY-MM-DD), the rules are evaluated as if that were today's date.
    """
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    samples = [line.rpartition(" ") for line in metrics.splitlines() if not line.startswith("#")]
    # promtool's clock starts at 0, so make timestamps relative to when the metrics were written.
    [now] = {int(value) for name, _, value in samples if re.fullmatch(r"\w+_timestamp_\w+", name)}
    series = []
    for name, _, value in samples:
        number = int(value) - now if "_timestamp_" in name else int(value)
        series.append({"series": name, "values": f"{number}+0x200"})
    question = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "3h"}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [question]}
    path = directory / "rules-test.json"
    start = int(datetime.fromisoformat(f"{date}T00:00+00:00").timestamp()) if date else now
    shipped = Path("packaging/alerts.yml").read_text()
    rules = directory / "rules.yml"
    rules.write_text(re.sub(r"\b\d{10}\b", lambda moment: str(int(moment[0]) - start), shipped))
    path.write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    # The promtool test expects no alerts, so its failure message lists every alert that fires.
    run = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    alerts = re.findall(r'alertname="(\w+)"', run.stdout + run.stderr)
    assert bool(alerts) == bool(run.returncode), run.stdout + run.stderr
    return sorted(alerts)
