#!/usr/bin/env python3
"""Alternates tpbench's llama3-8b MLP with PyTorch eager on one GPU, both sustained."""

import argparse
import importlib
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

TOKENS, HIDDEN, FFN = 8192, 4096, 14336
HEATING_SECONDS, TIMED_SECONDS, STEPS_A_SAMPLE = 3.0, 2.0, 15


def tpbench_seconds(binary: Path) -> float:
    command = [str(binary.resolve()), "tp", "--model", "llama3-8b", "--regime", "sustained"]
    command += ["--format", "json", "--output", "/dev/null"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return float(report["results"][0]["seconds"]["median"])


def pytorch_sampler() -> Callable[[], float]:
    """Times steps as Hugging Face's Llama takes them, on data like tpbench's."""
    torch = importlib.import_module("torch")
    linear, silu = torch.nn.functional.linear, torch.nn.functional.silu
    sides = [(TOKENS, HIDDEN), (TOKENS, HIDDEN), (FFN, HIDDEN), (FFN, HIDDEN), (HIDDEN, FFN)]
    bounds = [1, 1, 3 / HIDDEN**0.5, 3 / HIDDEN**0.5, 3 / FFN**0.5]
    dy, *leaves = (
        torch.empty(size, device="cuda").uniform_(-bound, bound).bfloat16()
        for size, bound in zip(sides, bounds, strict=True)
    )
    x, gate, up, down = (leaf.requires_grad_() for leaf in leaves)

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(STEPS_A_SAMPLE):
            y = linear(silu(linear(x, gate)) * linear(x, up), down)
            torch.autograd.grad(y, leaves, dy)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / STEPS_A_SAMPLE

    return sample


def samples_for(seconds: float, sample: Callable[[], float]) -> list[float]:
    samples, end = [sample()], time.monotonic() + seconds
    while time.monotonic() < end:
        samples.append(sample())
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sample, ratios = pytorch_sampler(), []
    for _ in range(arguments.rounds):
        samples_for(HEATING_SECONDS, sample)
        theirs = statistics.median(samples_for(TIMED_SECONDS, sample))
        ours = tpbench_seconds(arguments.binary)
        ratios.append(theirs / ours)
        print(f"PyTorch {1e3 * theirs:.2f} ms  tpbench {1e3 * ours:.2f} ms", flush=True)
    print(f"tpbench is {statistics.median(ratios):.3f} times as fast")


if __name__ == "__main__":
    main()
