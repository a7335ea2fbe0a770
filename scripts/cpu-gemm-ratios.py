#!/usr/bin/env python3
"""Measures the CPU's `best` GEMM against NumPy's OpenBLAS, as alternating programs on the same cores."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

OPENBLAS = """
import statistics, sys, time
import numpy
size, dtype = int(sys.argv[1]), {"fp32": "float32", "fp64": "float64"}[sys.argv[2]]
a, b, c = numpy.random.default_rng(1).uniform(-1, 1, (3, size, size)).astype(dtype)
times = []
for _ in range(2 + int(sys.argv[3])):
    start = time.perf_counter()
    numpy.matmul(a, b.T, out=c)
    times.append(time.perf_counter() - start)
print(statistics.median(times[2:]))
"""
SAMPLES = "5"


def output_on(cpus: list[int], command: list[str]) -> bytes:
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *command]
    # Settings that would hold OpenBLAS back from its own choice of kernel and threads.
    free = {k: v for k, v in os.environ.items() if not k.startswith(("OPENBLAS_", "OMP_"))}
    return subprocess.run(pinned, check=True, env=free, capture_output=True).stdout


def race(binary: Path, cpus: list[int], size: int, dtype: str) -> tuple[float, float]:
    """The seconds of one product in tpbench, and in OpenBLAS on as many threads."""
    command = [str(binary.resolve()), "gemm", "--device", "cpu", "--kernel", "best"]
    command += ["--size", str(size), "--dtype", dtype, "--iterations", SAMPLES]
    report = json.loads(output_on(cpus, [*command, "--format", "json", "--output", "/dev/null"]))
    result = report["results"][0]
    threads = ["env", f"OPENBLAS_NUM_THREADS={result['resolved']['threads']}"]
    rival = output_on(cpus, [*threads, sys.executable, "-c", OPENBLAS, str(size), dtype, SAMPLES])
    return result["seconds"]["median"], float(rival)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    allowed = sorted(os.sched_getaffinity(0))
    for cpus in (allowed[:1], allowed):
        for dtype in ("fp32", "fp64"):
            rounds = [
                race(arguments.binary, cpus, arguments.size, dtype) for _ in range(arguments.rounds)
            ]
            ours, theirs = (2e-9 * arguments.size**3 / statistics.median(t) for t in zip(*rounds))
            rates = f"best {ours:7.1f}  OpenBLAS {theirs:7.1f} GFLOP/s"
            print(f"{len(cpus):3} CPUs {dtype}  {rates}  {ours / theirs:.3f}", flush=True)


if __name__ == "__main__":
    main()
