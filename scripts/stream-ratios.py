#!/usr/bin/env python3
"""Alternates `tpbench stream` with a BabelStream binary, and compares their best samples."""

import argparse
import subprocess
from pathlib import Path

KERNELS = ["Copy", "Mul", "Add", "Triad", "Dot"]


def rates(command: list[str]) -> list[float]:
    """Each kernel's MB/s, from output in BabelStream's format."""
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = {words[0]: words for line in output.splitlines() if (words := line.split())}
    return [float(rows[kernel][1]) for kernel in KERNELS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to tpbench.")
    parser.add_argument("babelstream", type=Path)
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("--elements", type=int, default=2**28)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, rest = parser.parse_known_args()
    theirs = [str(arguments.babelstream.resolve()), "-s", str(arguments.elements), "-n", "50"]
    ours = [str(arguments.binary.resolve()), "stream", "--bytes", str(8 * arguments.elements)]
    ours += ["--iterations", "50", "--format", "babelstream", "--output", "/dev/null", *rest]
    rounds = [(rates(ours), rates(theirs)) for _ in range(arguments.rounds)]
    for index, kernel in enumerate(KERNELS):
        own, other = (max(both[side][index] for both in rounds) / 1e3 for side in (0, 1))
        print(f"{kernel:6} tpbench {own:7.1f}  BabelStream {other:7.1f} GB/s  {own / other:.3f}")


if __name__ == "__main__":
    main()
