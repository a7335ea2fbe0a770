#!/usr/bin/env python3
"""Alternates tpbench's attention or its block with PyTorch's on one GPU, both sustained.

PyTorch runs the fastest attention that is installed, out of cuDNN's and FlashAttention-2, -3 and
-4. Its block is compiled as one graph, and in fp8 it has torchao's tensorwise recipe.
"""

import argparse
import functools
import importlib
import json
import math
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# As in tpbench, a sample spans the window of the GPU's power controller.
HEATING_SECONDS, TIMED_SECONDS, SAMPLE_SECONDS = 3.0, 2.5, 1.0
EPSILON, THETA = 1e-5, 500_000.0

# Causal attention on Q, K and V, each as [sequence, token, head, column].
Attend = Callable[[Any, Any, Any], Any]
# One forward and one backward pass.
Step = Callable[[], Any]
# The `params` of a result of tpbench.
Params = dict[str, Any]


@functools.cache
def torch() -> Any:
    return importlib.import_module("torch")


def built_in(backend: str) -> Attend:
    attention = importlib.import_module("torch.nn.attention")
    attend = torch().nn.functional.scaled_dot_product_attention
    only = getattr(attention.SDPBackend, backend)

    def run(q: Any, k: Any, v: Any) -> Any:
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        with attention.sdpa_kernel(only):
            return attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    return run


def flash_attention_3() -> Attend:
    attend = importlib.import_module("flash_attn_interface").flash_attn_func
    return lambda q, k, v: attend(q, k, v, causal=True)


def flash_attention_4() -> Attend:
    """As two custom operators, since torch.compile cannot trace it."""
    flash = importlib.import_module("flash_attn.cute.interface")
    define = functools.partial(torch().library.custom_op, mutates_args=())
    forward = define(
        "rival::forward",
        lambda q, k, v: flash._flash_attn_fwd(q, k, v, causal=True, return_lse=True)[:2],
        schema="(Tensor q, Tensor k, Tensor v) -> (Tensor, Tensor)",
    )
    backward = define(
        "rival::backward",
        lambda q, k, v, o, d_o, lse: flash._flash_attn_bwd(q, k, v, o, d_o, lse, causal=True),
        schema="(Tensor q, Tensor k, Tensor v, Tensor o, Tensor d_o, Tensor lse) -> (Tensor, Tensor, Tensor)",
    )

    def forward_shapes(q: Any, k: Any, v: Any) -> tuple[Any, Any]:
        sequences, tokens, heads, _ = q.shape
        return q.new_empty(q.shape), q.new_empty((sequences, heads, tokens), dtype=torch().float32)

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs, *output)

    def gradients(ctx: Any, d_o: Any, _: Any) -> Any:
        q, k, v, o, lse = ctx.saved_tensors
        return backward(q, k, v, o, d_o, lse)

    forward.register_fake(forward_shapes)
    backward.register_fake(lambda q, k, v, *_: tuple(torch().empty_like(x) for x in (q, k, v)))
    forward.register_autograd(gradients, setup_context=save)
    return lambda q, k, v: forward(q, k, v)[0]


@functools.cache
def attentions() -> dict[str, Attend]:
    found = {"cudnn": built_in("CUDNN_ATTENTION"), "flash-2": built_in("FLASH_ATTENTION")}
    for name, load in [("flash-3", flash_attention_3), ("flash-4", flash_attention_4)]:
        try:
            found[name] = load()
        except ModuleNotFoundError as error:
            print(f"{name} is left out: {error}")
    return found


def uniform(*size: int, bound: float = 1.0) -> Any:
    return torch().empty(size, device="cuda", dtype=torch().bfloat16).uniform_(-bound, bound)


def attention_step(params: Params, attend: Attend) -> Step:
    """On data like tpbench's, where each query leans toward its own key and the next one."""
    heads, kv_heads, head_dim = params["heads"], params["kv_heads"], params["head_dim"]
    tokens = (params["tokens"] // params["seq_len"], params["seq_len"])
    k, v = (uniform(*tokens, kv_heads, head_dim, bound=3**0.5) for _ in range(2))
    toward = (k + k.roll(-1, dims=1)).repeat_interleave(heads // kv_heads, dim=2)
    lean = math.log(params["seq_len"]) / head_dim**0.5
    q = uniform(*tokens, heads, head_dim, bound=1.5 * 3**0.5) + lean * toward
    d_o = uniform(*tokens, heads, head_dim, bound=3**0.5)
    leaves = [leaf.requires_grad_() for leaf in (q, k, v)]
    return lambda: torch().autograd.grad(attend(*leaves), leaves, d_o)


def block_step(params: Params, attend: Attend) -> Step:
    """With one GEMM for Q, K and V and one for the gate and up weights, on data like tpbench's."""
    nn, functional, cat = torch().nn, torch().nn.functional, torch().cat
    tokens, seq_len, hidden, ffn = (params[key] for key in ("tokens", "seq_len", "hidden", "ffn"))
    heads, kv_heads, head_dim = params["heads"], params["kv_heads"], params["head_dim"]
    is_gated, has_rope = params["activation"] == "swiglu", params["rope"]

    def linear(inputs: int, outputs: int) -> Any:
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = nn.Parameter(uniform(outputs, inputs, bound=3 / inputs**0.5))
        return layer

    def norm() -> Any:
        kind = nn.RMSNorm if params["norm"] == "rms" else nn.LayerNorm
        layer = kind(hidden, eps=EPSILON, device="cuda", dtype=torch().bfloat16)
        layer.weight = nn.Parameter(uniform(hidden))
        return layer

    layers = nn.ModuleDict(
        {
            "norm_1": norm(),
            "qkv": linear(hidden, (heads + 2 * kv_heads) * head_dim),
            "projection": linear(heads * head_dim, hidden),
            "norm_2": norm(),
            "up": linear(hidden, 2 * ffn if is_gated else ffn),
            "down": linear(ffn, hidden),
        }
    )
    if params["dtype"] == "fp8":
        importlib.import_module("torchao.float8").convert_to_float8_training(layers)
    frequencies = THETA ** (-torch().arange(0, head_dim, 2, device="cuda") / head_dim)
    angles = torch().arange(seq_len, device="cuda")[:, None, None] * frequencies.repeat(2)
    cosine, sine = angles.cos().bfloat16(), angles.sin().bfloat16()

    def rope(x: Any) -> Any:
        first, second = x.chunk(2, dim=-1)
        return x * cosine + cat((-second, first), dim=-1) * sine

    def block(x: Any) -> Any:
        packed = layers.qkv(layers.norm_1(x)).view(tokens // seq_len, seq_len, -1, head_dim)
        q, k, v = packed.split([heads, kv_heads, kv_heads], dim=2)
        attended = attend(rope(q), rope(k), v) if has_rope else attend(q, k, v)
        x = x + layers.projection(attended.reshape(tokens, -1))
        z = layers.up(layers.norm_2(x))
        if not is_gated:
            return x + layers.down(functional.gelu(z, approximate="tanh"))
        gate, up = z.chunk(2, dim=-1)
        return x + layers.down(functional.silu(gate) * up)

    torch().compiler.reset()
    compiled = torch().compile(block, fullgraph=True, dynamic=False)
    x, dy = uniform(tokens, hidden).requires_grad_(), uniform(tokens, hidden)
    leaves = [x, *layers.parameters()]
    return lambda: torch().autograd.grad(compiled(x), leaves, dy)


def captured(step: Step) -> Step:
    """As a CUDA graph, so that Python's launches take no part of the time."""
    stream, graph = torch().cuda.Stream(), torch().cuda.CUDAGraph()
    torch().cuda.synchronize()
    with torch().cuda.stream(stream):
        step()
        step()
    with torch().cuda.graph(graph, stream=stream):
        step()
    # The step owns the tensors that the graph reads.
    return lambda: (graph.replay(), step)


def seconds_of(step: Step, count: int) -> float:
    start, end = (torch().cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / count


def median_over(seconds: float, step: Step) -> float:
    count = math.ceil(SAMPLE_SECONDS / seconds_of(step, 3))
    samples: list[float] = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        samples.append(seconds_of(step, count))
        count = math.ceil(SAMPLE_SECONDS / samples[-1])
    return statistics.median(samples)


def fastest_attention(params: Params, allowed: list[str]) -> str:
    times = {
        name: median_over(SAMPLE_SECONDS, captured(attention_step(params, attend)))
        for name, attend in attentions().items()
        if name in allowed
    }
    if not times:
        raise SystemExit(f"{' or '.join(allowed)} is not installed")
    print("  " + ", ".join(f"{name} {1e3 * seconds:.3f} ms" for name, seconds in times.items()))
    return min(times, key=lambda name: times[name])


def tpbench(binary: Path, arguments: list[str]) -> Any:
    command = [str(binary.resolve()), *arguments, "--regime", "sustained", "--device", "cuda"]
    command += ["--format", "json", "--output", "/dev/null"]
    results = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)[
        "results"
    ]
    if [result["status"] for result in results] != ["passed"]:
        raise SystemExit(f"`tpbench {' '.join(arguments)}` must give one result that passes")
    return results[0]


def race(binary: Path, arguments: list[str], name: str, step: Step, rounds: int) -> None:
    ratios = []
    for _ in range(rounds):
        median_over(HEATING_SECONDS, step)
        theirs = median_over(TIMED_SECONDS, step)
        ours = tpbench(binary, arguments)["seconds"]["median"]
        ratios.append(theirs / ours)
        print(
            f"  PyTorch with {name} {1e3 * theirs:.3f} ms, tpbench {1e3 * ours:.3f} ms", flush=True
        )
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(
        f"{' '.join(arguments)}: {statistics.median(ratios):.3f} times as fast ({spread})",
        flush=True,
    )


def main() -> None:
    names = ["cudnn", "flash-2", "flash-3", "flash-4"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rival", choices=names, action="append", help="only this attention")
    parser.add_argument("work", choices=["attention", "block"])
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, help="for tpbench, as in --model llama3-8b --dtype fp8"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    is_block = options.work == "block"
    arguments = (["tp", "--layer", "block"] if is_block else ["attention"]) + options.flags
    if not any(flag.startswith("--kernel") for flag in options.flags):
        arguments += ["--kernel", "best"]
    params = tpbench(options.binary, arguments)["params"]
    if params["dtype"] not in ("bf16", "fp8"):
        parser.error("PyTorch's side runs bf16 and fp8")
    name = fastest_attention(params, options.rival or names)
    step = (block_step if is_block else attention_step)(params, attentions()[name])
    race(options.binary, arguments, name, captured(step), options.rounds)


if __name__ == "__main__":
    main()
