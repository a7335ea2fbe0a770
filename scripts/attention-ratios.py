#!/usr/bin/env python3
"""Alternates tpbench's attention with PyTorch's on one GPU, both sustained."""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HEAD_DIM = 128
HEATING_SECONDS = 3.0
TIMED_SECONDS = 2.0
FLOP_PER_SAMPLE = 1e14  # about 0.2 s, as in tpbench


@dataclass(frozen=True)
class Race:
    kernel: str
    backend: str  # a member of PyTorch's SDPBackend
    sequences: int
    seq_len: int
    heads: int
    kv_heads: int

    @property
    def forward_flop(self) -> float:
        return 2.0 * self.sequences * self.heads * self.seq_len**2 * HEAD_DIM

    def __str__(self) -> str:
        shape = f"{self.sequences}x{self.seq_len}, {self.heads}/{self.kv_heads} heads"
        return f"{self.kernel} over {self.backend} at {shape}"


RACES = [
    Race("wgmma", "CUDNN_ATTENTION", sequences=1, seq_len=8192, heads=32, kv_heads=8),
    Race("wgmma", "CUDNN_ATTENTION", sequences=4, seq_len=2048, heads=32, kv_heads=8),
    Race("wgmma", "CUDNN_ATTENTION", sequences=1, seq_len=8192, heads=8, kv_heads=1),
    Race("mma", "FLASH_ATTENTION", sequences=1, seq_len=8192, heads=32, kv_heads=8),
]


@dataclass(frozen=True)
class Seconds:
    forward: float
    backward: float

    @property
    def both(self) -> float:
        return self.forward + self.backward

    def rates(self, race: Race) -> str:
        forward = race.forward_flop / self.forward / 1e12
        backward = 2.5 * race.forward_flop / self.backward / 1e12
        return f"{1e3 * self.both:.3f} ms ({forward:.0f} and {backward:.0f} TFLOP/s)"


def tpbench_seconds(binary: Path, race: Race) -> Seconds:
    flags = {
        "kernel": race.kernel,
        "tokens": race.sequences * race.seq_len,
        "seq-len": race.seq_len,
        "heads": race.heads,
        "kv-heads": race.kv_heads,
        "head-dim": HEAD_DIM,
        "dtype": "bf16",
        "regime": "sustained",
        "device": "cuda",
        "format": "json",
        "output": "/dev/null",
    }
    command = [str(binary.resolve()), "attention"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    metrics = report["results"][0]["metrics"]
    return Seconds(metrics["forward_seconds"], metrics["backward_seconds"])


def pytorch_sampler(race: Race) -> Callable[[], Seconds]:
    """Times forward passes and then as many backward passes, on data like tpbench's."""
    torch = importlib.import_module("torch")
    attention = importlib.import_module("torch.nn.attention")

    def uniform(heads: int, rms: float) -> Any:
        size = (race.sequences, race.seq_len, heads, HEAD_DIM)
        return torch.empty(size, device="cuda").uniform_(-rms * 3**0.5, rms * 3**0.5)

    k = uniform(race.kv_heads, 1)
    # Each query leans toward its own key and the next one.
    toward = (k + k.roll(-1, dims=1)).repeat_interleave(race.heads // race.kv_heads, dim=2)
    q = uniform(race.heads, 1.5) + math.log(race.seq_len) / HEAD_DIM**0.5 * toward
    leaves = [
        tensor.bfloat16().transpose(1, 2).requires_grad_()
        for tensor in (q, k, uniform(race.kv_heads, 1))
    ]
    d_o = uniform(race.heads, 1).bfloat16().transpose(1, 2)
    passes = math.ceil(FLOP_PER_SAMPLE / (3.5 * race.forward_flop))

    def sample() -> Seconds:
        start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        with attention.sdpa_kernel(getattr(attention.SDPBackend, race.backend)):
            start.record()
            for _ in range(passes):
                o = torch.nn.functional.scaled_dot_product_attention(
                    *leaves, is_causal=True, enable_gqa=True
                )
            middle.record()
            for _ in range(passes):
                torch.autograd.grad(o, leaves, d_o, retain_graph=True)
            end.record()
        end.synchronize()
        return Seconds(
            start.elapsed_time(middle) / 1e3 / passes, middle.elapsed_time(end) / 1e3 / passes
        )

    return sample


def median_over(seconds: float, sample: Callable[[], Seconds]) -> Seconds:
    samples = [sample()]
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        samples.append(sample())
    return sorted(samples, key=lambda each: each.both)[len(samples) // 2]


def run(binary: Path, race: Race, rounds: int) -> None:
    sample = pytorch_sampler(race)
    ratios = []
    for _ in range(rounds):
        median_over(HEATING_SECONDS, sample)
        theirs = median_over(TIMED_SECONDS, sample)
        ours = tpbench_seconds(binary, race)
        ratios.append(theirs.both / ours.both)
        print(f"  PyTorch {theirs.rates(race)}  tpbench {ours.rates(race)}", flush=True)
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{race}: {statistics.median(ratios):.3f} ({spread})", flush=True)


def main() -> None:
    kernels = sorted({race.kernel for race in RACES})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("--kernel", choices=kernels, nargs="+", default=kernels)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for race in RACES:
        if race.kernel in arguments.kernel:
            run(arguments.binary, race, arguments.rounds)


if __name__ == "__main__":
    main()
