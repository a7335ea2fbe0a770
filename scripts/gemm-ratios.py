#!/usr/bin/env python3
"""Measures `best` against `cublas` or `blas` on the sets of shapes that docs/figures.md reports."""

import argparse
import itertools
import json
import math
import os
import random
import statistics
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TOKENS = 8192
# Hidden and feed-forward widths of Llama-3 8B and 70B.
LLAMA = [(4096, 14336), (8192, 28672)]
LAYOUTS = ["nt", "nn", "tn"]
# Below this, a GEMM's time is mostly its launch.
LONG_SECONDS = 10e-6


def llama_flags() -> Iterator[str]:
    """The forward, dX and dW GEMMs of the up and the down projection, at three widths."""
    shards = [(hidden, ffn // width) for hidden, ffn in LLAMA for width in (1, 4, 8)]
    sides = shards + [(outputs, inputs) for inputs, outputs in shards]
    for layout, shape in [("nt", "{t}x{o}x{i}"), ("nn", "{t}x{i}x{o}"), ("tn", "{o}x{i}x{t}")]:
        shapes = ",".join(shape.format(t=TOKENS, i=i, o=o) for i, o in sides)
        yield f"--dtype bf16 --layout {layout} --shape {shapes}"


def drawn_flags(seed: int, count: int, dtype: str) -> Iterator[str]:
    """Shapes in multiples of 8, log-uniform up to 16384: M from 16, N and K from 256. The layouts take turns."""
    generator = random.Random(seed)

    def side(smallest: int) -> int:
        return 8 * round(math.exp(generator.uniform(math.log(smallest), math.log(16384))) / 8)

    shapes = [f"{side(16)}x{side(256)}x{side(256)}" for _ in range(count)]
    for turn, layout in enumerate(LAYOUTS[:count]):
        yield f"--dtype {dtype} --layout {layout} --shape {','.join(shapes[turn :: len(LAYOUTS)])}"


def cpu_flags(seed: int, count: int) -> Iterator[str]:
    """Shapes with sides log-uniform from 16 to 2048. The types and layouts take turns."""
    generator = random.Random(seed)

    def side() -> int:
        return round(math.exp(generator.uniform(math.log(16), math.log(2048))))

    shapes = [f"{side()}x{side()}x{side()}" for _ in range(count)]
    kinds = list(itertools.product(LAYOUTS, ["fp32", "fp64"]))
    for turn, (layout, dtype) in enumerate(kinds[:count]):
        own = ",".join(shapes[turn :: len(kinds)])
        yield f"--device cpu --dtype {dtype} --layout {layout} --shape {own}"


DRAWN_SETS = {"drawn": "bf16"} | {f"drawn-{name}": name for name in ["fp32", "fp64", "tf32", "fp8"]}
FIXED_SETS = {
    "square": ["--dtype bf16 --size 512:8192"],
    "sustained": ["--dtype bf16,fp8 --size 8192 --regime sustained"],
    "llama": list(llama_flags()),
    "ragged": ["--dtype bf16 --shape 4000x4104x4040,16x14336x4096,256x256x65536"],
    "odd": ["--dtype bf16 --shape 8192x768x50257,8192x50257x768"],
    "fp8-tf32": ["--dtype fp8,tf32 --size 4096,8192"],
    "fp32-fp64": ["--dtype fp32,fp64 --size 4096,8192"],
    "fp64-sustained": ["--dtype fp64 --size 4096,8192 --regime sustained"],
}


@dataclass
class Comparison:
    ratio: float
    rival_seconds: float
    library: str


def compare(binary: Path, rival: str, flags: list[str]) -> Iterator[Comparison]:
    command = [str(binary.resolve()), "gemm", "--kernel", f"best,{rival}", *flags]
    command += ["--format", "json", "--output", "/dev/null"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    library = report["results"][-1].get("resolved", {}).get("library", "cuBLAS")
    for result in report["results"]:
        if result["status"] != "passed":
            raise SystemExit(f"{result['case']}: {result['reason']}")
        if result["params"]["kernel"] == "best":
            metrics, seconds = result["metrics"], result["seconds"]["median"]
            ratio, interval = (
                metrics[f"ratio_to_{rival}"],
                metrics.get(f"ratio_to_{rival}_interval"),
            )
            tile = result["resolved"].get("tile", "")
            line = f"  {result['case']:52} {tile:11} {seconds * 1e6:9.2f} us"
            line += f" {metrics['flops_per_second'] / 1e12:8.3f} TFLOP/s  {ratio:.3f}"
            print(
                line + (f" [{interval['low']:.3f}, {interval['high']:.3f}]" if interval else ""),
                flush=True,
            )
            yield Comparison(ratio, seconds * ratio, library)


def summarise(name: str, found: list[Comparison]) -> None:
    if ratios := [comparison.ratio for comparison in found]:
        mean = statistics.geometric_mean(ratios)
        print(
            f"{name}: {len(ratios)} GEMMs, geometric mean {mean:.3f}, lowest {min(ratios):.3f}",
            flush=True,
        )


def compare_on_cpu(binary: Path, flag_sets: list[str], rest: list[str]) -> None:
    """Runs the shapes on one core, and then on all that this process may use."""
    allowed = os.sched_getaffinity(0)
    for name, cpus in [("cpu, one core", {min(allowed)}), ("cpu, all cores", allowed)]:
        os.sched_setaffinity(0, cpus)
        found = [
            one for flags in flag_sets for one in compare(binary, "blas", flags.split() + rest)
        ]
        summarise(name, found)
    print(f"against {found[0].library}")


def main() -> None:
    names = [*DRAWN_SETS, *FIXED_SETS]
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to tpbench.", allow_abbrev=False
    )
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("--sets", nargs="+", choices=[*names, "cpu"], default=names)
    parser.add_argument("--seed", type=int, default=2027, help="of the drawn shapes")
    parser.add_argument("--count", type=int, help="how many shapes to draw; 50, or 24 for cpu")
    arguments, rest = parser.parse_known_args()
    sets = FIXED_SETS | {
        name: list(drawn_flags(arguments.seed, arguments.count or 50, dtype))
        for name, dtype in DRAWN_SETS.items()
    }
    for name in arguments.sets:
        if name == "cpu":
            flag_sets = list(cpu_flags(arguments.seed, arguments.count or 24))
            compare_on_cpu(arguments.binary, flag_sets, rest)
            continue
        found = [
            one
            for flags in sets[name]
            for one in compare(arguments.binary, "cublas", flags.split() + rest)
        ]
        summarise(name, found)
        if name in DRAWN_SETS:
            summarise(
                f"{name}, of 10 us or longer",
                [one for one in found if one.rival_seconds >= LONG_SECONDS],
            )


if __name__ == "__main__":
    main()
