#!/usr/bin/env python3
"""Alternates tpbench's llama3-8b block with torch.compile and cuDNN's attention on one GPU, both sustained."""

import argparse
import importlib
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TOKENS, HIDDEN, FFN = 8192, 4096, 14336
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
HEATING_SECONDS, TIMED_SECONDS, STEPS_PER_SAMPLE = 3.0, 2.0, 10


def tpbench_seconds(binary: Path) -> float:
    command = [str(binary.resolve()), "tp", "--layer", "block", "--model", "llama3-8b"]
    command += ["--regime", "sustained", "--format", "json", "--output", "/dev/null"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return float(report["results"][0]["seconds"]["median"])


def compiled_block(torch: Any) -> Callable[..., Any]:
    """Llama's block, with one GEMM for Q, K and V and one for the gate and up weights."""
    functional = torch.nn.functional
    frequencies = 500_000.0 ** (-torch.arange(0, HEAD_DIM, 2, device="cuda") / HEAD_DIM)
    angles = torch.outer(torch.arange(TOKENS, device="cuda").float(), frequencies).repeat(1, 2)[
        :, None
    ]
    cosine, sine = angles.cos().bfloat16(), angles.sin().bfloat16()

    def rope(heads: Any) -> Any:
        first, second = heads.chunk(2, dim=-1)
        return heads * cosine + torch.cat((-second, first), dim=-1) * sine

    def block(
        x: Any, gain_1: Any, qkv: Any, projection: Any, gain_2: Any, gate_up: Any, down: Any
    ) -> Any:
        packed = functional.linear(functional.rms_norm(x, (HIDDEN,), gain_1, 1e-5), qkv)
        q, k, v = packed.view(1, TOKENS, -1, HEAD_DIM).split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        q, k, v = (heads.transpose(1, 2) for heads in (rope(q), rope(k), v))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + functional.linear(attended.transpose(1, 2).reshape(TOKENS, -1), projection)
        gate, up = functional.linear(
            functional.rms_norm(x, (HIDDEN,), gain_2, 1e-5), gate_up
        ).chunk(2, dim=-1)
        return x + functional.linear(functional.silu(gate) * up, down)

    compiled: Callable[..., Any] = torch.compile(block, fullgraph=True)
    return compiled


def pytorch_sampler() -> Callable[[], float]:
    """Times steps with every gradient, on data like tpbench's."""
    torch = importlib.import_module("torch")
    attention = importlib.import_module("torch.nn.attention")

    def uniform(*size: int, bound: float = 1.0) -> Any:
        return torch.empty(size, device="cuda").uniform_(-bound, bound).bfloat16()

    def weights(outputs: int, inputs: int) -> Any:
        return uniform(outputs, inputs, bound=3 / inputs**0.5)

    of_attention = [
        weights((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN),
        weights(HIDDEN, HEADS * HEAD_DIM),
    ]
    of_mlp = [weights(2 * FFN, HIDDEN), weights(HIDDEN, FFN)]
    inputs = [uniform(TOKENS, HIDDEN), uniform(HIDDEN), *of_attention, uniform(HIDDEN), *of_mlp]
    leaves = [leaf.requires_grad_() for leaf in inputs]
    dy = uniform(TOKENS, HIDDEN)
    block = compiled_block(torch)

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            for _ in range(STEPS_PER_SAMPLE):
                torch.autograd.grad(block(*leaves), leaves, dy)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / STEPS_PER_SAMPLE

    sample()  # compiles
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
        print(f"torch.compile {1e3 * theirs:.2f} ms  tpbench {1e3 * ours:.2f} ms", flush=True)
    print(
        f"tpbench is {statistics.median(ratios):.3f} times as fast ({min(ratios):.3f} to {max(ratios):.3f})"
    )


if __name__ == "__main__":
    main()
