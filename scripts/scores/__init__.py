"""The parts of score-predictions.py, and what they share."""

import csv
import json
import subprocess
from pathlib import Path
from typing import Any

TEMPLATE = Path(__file__).resolve().parents[2] / "results" / "h200-suite.json"


def rows_of(file: Path) -> list[dict[str, str]]:
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


def template() -> dict[str, Any]:
    """A real report, for a machine's figures to be written into."""
    report: dict[str, Any] = json.loads(TEMPLATE.read_text())
    return report | {"scaling": [], "findings": []}


def ask(binary: Path, arguments: list[str]) -> dict[str, Any]:
    """The report that tpbench prints for `arguments`."""
    command = [str(binary.resolve()), *arguments, "--format=json"]
    ran = subprocess.run(command, check=False, capture_output=True, text=True)
    # A plan in which nothing fits has status 2, and a report all the same.
    if not ran.stdout:
        raise RuntimeError(f"{' '.join(command)}: {ran.stderr}")
    report: dict[str, Any] = json.loads(ran.stdout)
    return report
