#!/usr/bin/env python3
"""Predicts each layer of a measured report from another report that holds none, and prints the errors."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

FLAGS = ["layer", "tokens", "hidden", "ffn", "activation", "dtype", "kernel", "regime", "overlap"]
FLAGS += ["chunks", "comm_sms", "comm", "emulate_ranks", "sequence_parallel"]
FLAGS += ["seq_len", "heads", "kv_heads", "head_dim", "norm", "rope"]


def predicted_seconds(binary: Path, rates: Path, result: dict[str, Any]) -> float:
    params = {key: value for key, value in result["params"].items() if key in FLAGS}
    if "emulate_ranks" not in params:
        params["ranks"] = result["rank_count"]
    flags = [f"--{key.replace('_', '-')}={str(value).lower()}" for key, value in params.items()]
    command = [str(binary.resolve()), "predict", str(rates), *flags, "--format", "json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return float(report["results"][0]["seconds"]["median"])


def layers(report: Path) -> list[dict[str, Any]]:
    results = json.loads(report.read_text())["results"]
    return [one for one in results if "layer" in one["params"] and one["status"] == "passed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("rates", type=Path, help="from tpbench --skip tp,scale")
    parser.add_argument("measured", type=Path, nargs="+", help="from tpbench tp")
    arguments, errors = parser.parse_args(), []
    if layers(arguments.rates):
        parser.error(f"{arguments.rates} holds layers: run the suite with --skip tp,scale")
    for result in (result for report in arguments.measured for result in layers(report)):
        real = result["seconds"]["median"]
        error = predicted_seconds(arguments.binary, arguments.rates, result) / real - 1
        errors.append(abs(error))
        print(f"{result['case']:84} {1e3 * real:8.2f} ms {error:+7.1%}", flush=True)
    print(f"{len(errors)} steps: mean error {statistics.mean(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
