#!/usr/bin/env python3
"""Measures `best` against `cublas` on the sets of shapes that docs/gemm.md reports."""

import argparse
import json
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

TOKENS = 8192
# Hidden and feed-forward widths of Llama-3 8B and 70B.
LLAMA = [(4096, 14336), (8192, 28672)]


def llama_flags() -> Iterator[str]:
    """The forward, dX and dW products of the up and the down projection, at three widths."""
    shards = [(hidden, ffn // width) for hidden, ffn in LLAMA for width in (1, 4, 8)]
    sides = shards + [(outputs, inputs) for inputs, outputs in shards]
    for layout, shape in [("nt", "{t}x{o}x{i}"), ("nn", "{t}x{i}x{o}"), ("tn", "{o}x{i}x{t}")]:
        shapes = ",".join(shape.format(t=TOKENS, i=i, o=o) for i, o in sides)
        yield f"--dtype bf16 --layout {layout} --shape {shapes}"


SETS = {
    "square": ["--dtype bf16 --size 512:8192"],
    "sustained": ["--dtype bf16 --size 8192 --regime sustained"],
    "llama": list(llama_flags()),
    "ragged": ["--dtype bf16 --shape 4000x4104x4040,16x14336x4096,256x256x65536"],
    "fp8-tf32": ["--dtype fp8,tf32 --size 4096,8192"],
    "fp32-fp64": ["--dtype fp32,fp64 --size 4096,8192"],
}


def ratios(binary: Path, flags: list[str]) -> Iterator[float]:
    command = [str(binary.resolve()), "gemm", "--kernel", "best,cublas", *flags]
    command += ["--format", "json", "--output", "/dev/null"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for result in report["results"]:
        if result["status"] != "passed":
            raise SystemExit(f"{result['case']}: {result['reason']}")
        if result["params"]["kernel"] == "best":
            metrics, tile = result["metrics"], result["resolved"]["tile"]
            rate, ratio = metrics["flops_per_second"] / 1e12, metrics["ratio_to_cublas"]
            print(f"  {result['case']:52} {tile:11} {rate:7.1f} TFLOP/s  {ratio:.3f}", flush=True)
            yield ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to tpbench.")
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    arguments, rest = parser.parse_known_args()
    for name in arguments.sets:
        found = [r for flags in SETS[name] for r in ratios(arguments.binary, flags.split() + rest)]
        mean = statistics.geometric_mean(found)
        print(f"{name}: geometric mean {mean:.3f}, lowest {min(found):.3f}", flush=True)


if __name__ == "__main__":
    main()
